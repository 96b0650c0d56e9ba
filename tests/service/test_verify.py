"""POST /verify and `Client.verify`."""

import json

import pytest

import swishpress
from bench.workloads import build_swish_mlp, write_mlp_onnx
from swishpress import Client, Code, SwishpressError
from swishpress.cli.parameters import format_flag
from tests.helpers.cli import run_cli
from tests.helpers.services import assert_problem_response, start_running_job


@pytest.fixture(scope="module")
def fields(regressor):
    return {"original": regressor.model, "candidate": regressor.model, "dataset": regressor.dataset}


@pytest.fixture(scope="module")
def untrained_model(tmp_path_factory):
    return write_mlp_onnx(build_swish_mlp(8, 4, 1), tmp_path_factory.mktemp("untrained") / "untrained.onnx")


def test_verify_job_with_good_candidate_succeeds_with_report_and_no_model(service, fields):
    job = service.run_job(**fields, limits='{"mae": 0.1}', goal="")
    assert (job["kind"], job["status"], job["report"]["verdict"]) == ("verify", "succeeded", "confirmed")
    expected = swishpress.verify(*fields.values(), limits={"mae": 0.1})
    assert job["report"]["checks"] == expected.model_dump(mode="json")["checks"]
    assert service.http.get(f"/jobs/{job['id']}/report.html").status_code == 200
    for route in ("model", "candidates/0/model"):
        response = service.http.get(f"/jobs/{job['id']}/{route}")
        assert "no model to download" in assert_problem_response(response, 409, "conflict")


def test_verify_job_with_bad_candidate_fails_with_report(service, fields, untrained_model):
    job = service.run_job(**fields | {"candidate": untrained_model})
    assert (job["status"], job["error"]["code"], job["report"]["verdict"]) == ("failed", "tolerance_not_met", "missed")
    assert job["error"]["detail"] == job["report"]["advice"]


@pytest.mark.parametrize(("name", "value"), [("goal", "rank"), ("time_budget", 300), ("eval_dataset_uri", "s3://a/b")])
def test_verify_request_with_search_option_is_rejected(service, fields, name, value):
    detail = assert_problem_response(service.post_job(**fields, **{name: value}), 422, "invalid_request")
    assert f"{name} is only for a search" in detail


def test_verify_request_without_original_names_field(service, fields):
    response = service.post_job(candidate=fields["candidate"], dataset=fields["dataset"])
    assert "original: send it once" in assert_problem_response(response, 422, "invalid_request")
    response = service.post_job(model=fields["original"], candidate=fields["candidate"], dataset=fields["dataset"])
    assert "Send original." in assert_problem_response(response, 422, "invalid_request")


def test_verify_request_with_idempotency_key_is_matched_by_candidate(service, fields, untrained_model):
    headers = {"Idempotency-Key": "verify-key"}
    job_ids = {service.post_job(headers, **fields).json()["id"] for _ in range(2)}
    assert len(job_ids) == 1
    response = service.post_job(headers, **fields | {"candidate": untrained_model})
    assert "other files or options" in assert_problem_response(response, 422, "invalid_request")
    service.wait_for_job(job_ids.pop())


def test_verify_job_while_queued_counts_against_quota_and_can_be_cancelled(
    authenticated_service, fields, slow_job_fields
):
    service = authenticated_service
    job_ids = [start_running_job(service, slow_job_fields)]
    try:
        while (job := service.post_job(**slow_job_fields).json())["status"] != 429 and len(job_ids) < 20:
            job_ids.append(job["id"])
        assert_problem_response(service.post_job(**fields), 429, "too_many_jobs")
        service.http.delete(f"/jobs/{job_ids.pop()}")
        job = service.post_job(**fields).json()
        assert_problem_response(service.http.post(f"/jobs/{job['id']}/finish"), 409, "conflict")
        assert service.http.post(f"/jobs/{job['id']}/cancel").json()["status"] == "cancelled"
    finally:
        for job_id in reversed(job_ids):
            service.http.delete(f"/jobs/{job_id}")


def test_client_verify_with_live_module_and_arrays_returns_job(service, regressor, untrained_model):
    dataset = (regressor.test_x, regressor.test_y)
    with Client(service.url) as client:
        job = client.wait(client.verify(regressor.network, regressor.model, dataset, metadata={"run": "7"}))
        assert (job.kind, job.report.verdict, job.report.job.metadata) == ("verify", "confirmed", {"run": "7"})
        with pytest.raises(SwishpressError) as error:
            client.wait(client.verify(regressor.model, untrained_model.read_bytes(), dataset))
    assert (error.value.code, error.value.report.verdict) == (Code.TOLERANCE_NOT_MET, "missed")


def test_verify_command_with_url_runs_on_service(service, regressor, untrained_model):
    arguments = ["--dataset", regressor.dataset, "--url", service.url]
    assert run_cli("verify", regressor.model, regressor.model, *arguments, "--strict").exit_code == 0
    result = run_cli("verify", regressor.model, untrained_model, *arguments)
    assert (result.exit_code, "The candidate misses" in result.stdout) == (4, True)
    newest_row = run_cli("jobs", "list", "--url", service.url).stdout.splitlines()[1]
    assert newest_row.split()[-3:] == ["untrained.onnx", "verify", "failed"]


@pytest.mark.parametrize("options", [{}, {"tolerance": 0.01, "seed": 0, "serving_device": "cpu", "batch_size": 2}])
def test_report_options_through_every_interface_are_those_that_caller_set(service, fields, options):
    paths = list(fields.values())
    flags = [text for name, value in options.items() for text in (format_flag(name), value)]
    command = ["verify", *paths[:2], "--dataset", paths[2], "--json", *flags]
    assert swishpress.verify(*paths, group=None, **options).options == options
    assert service.run_job(**fields, group="", **options)["report"]["options"] == options
    for url_flags in ([], ["--url", service.url]):
        assert json.loads(run_cli(*command, *url_flags).stdout)["report"]["options"] == options
