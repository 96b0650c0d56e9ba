"""The routes, against a running `swishpress serve`."""

import contextlib
import hashlib
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import onnx
import psutil
import pytest
import torch

import swishpress
from bench.cluster import read_metric
from swishpress.jobs.job import Job
from swishpress.jobs.settings import Settings
from swishpress_service.app import create_app
from tests.helpers.services import assert_problem_response

UNKNOWN_JOB_ID = "0" * 32


@pytest.fixture(scope="module")
def finished_job(service, regressor):
    return service.run_job(model=regressor.model, dataset=regressor.dataset)


def test_submit_valid_job_is_accepted_and_ends_with_report(service, regressor):
    response = service.post_job(model=regressor.model, dataset=regressor.dataset, tolerance=0.02, task="Regression")
    job = response.json()
    assert (response.status_code, response.headers["location"]) == (202, f"/jobs/{job['id']}")
    assert (job["status"], job["options"]["tolerance"], job["report"]) == ("queued", 0.02, None)

    job = service.wait_for_job(job["id"])
    assert (job["status"], job["progress"], job["attempt"]) == ("succeeded", {"stage": "done", "fraction": 1}, 1)
    assert service.http.get(f"/jobs/{job['id']}/report").json() == job["report"]
    assert job["report"]["job"] == {"id": job["id"], "metadata": {}}
    assert_problem_response(service.http.post(f"/jobs/{job['id']}/finish"), 409, "conflict")
    assert job["report"]["inputs"][0]["sha256"] == hashlib.sha256(regressor.model.read_bytes()).hexdigest()


def test_submit_same_request_twice_gives_same_model(service, regressor, finished_job):
    repeated_job = service.run_job(model=regressor.model, dataset=regressor.dataset)
    other_seed_job = service.run_job(model=regressor.model, dataset=regressor.dataset, seed=1)
    assert (
        service.download_model(repeated_job)
        == service.download_model(finished_job)
        != service.download_model(other_seed_job)
    )


def test_download_supports_etag_and_ranges(service, finished_job):
    file = service.download_model(finished_job)
    url = f"/jobs/{finished_job['id']}/model"
    etag = f'"{hashlib.sha256(file).hexdigest()}"'
    assert service.http.get(url).headers["etag"] == etag
    assert service.http.get(url, headers={"If-None-Match": etag}).status_code == 304
    for byte_range, expected_content in {
        "10-19": file[10:20],
        "100-": file[100:],
        "-7": file[-7:],
        "0-99999999": file,
    }.items():
        response = service.http.get(url, headers={"Range": f"bytes={byte_range}"})
        assert (response.status_code, response.content) == (206, expected_content)
    assert service.http.get(url, headers={"Range": "bytes=0-9", "If-Range": '"old"'}).content == file
    assert_problem_response(service.http.get(url, headers={"Range": f"bytes={len(file)}-"}), 416, "invalid_request")


def test_job_that_misses_tolerance_has_report_and_candidate_but_no_model(service, regressor):
    job = service.run_job(model=regressor.model, dataset=regressor.dataset, rank_ratio=0.03, step_budget=200)
    url = f"/jobs/{job['id']}"
    assert (job["status"], job["error"]["code"]) == ("failed", "tolerance_not_met")
    assert "reached a tolerance of" in assert_problem_response(service.http.get(f"{url}/model"), 409, "conflict")
    (candidate,) = service.http.get(f"{url}/report").json()["candidates"]
    assert not candidate["delivered"]
    assert hashlib.sha256(service.http.get(f"{url}/candidates/0/model").content).hexdigest() == candidate["sha256"]
    assert_problem_response(service.http.get(f"{url}/candidates/1/model"), 404, "not_found")


def test_job_with_invalid_model_fails_without_affecting_next_job(service, regressor):
    job = service.run_job(model=regressor.dataset, dataset=regressor.dataset)
    assert (job["status"], job["error"]["code"]) == ("failed", "invalid_model")
    assert "/tmp" not in job["error"]["detail"]
    assert_problem_response(service.http.get(f"/jobs/{job['id']}/report"), 409, "conflict")
    assert service.run_job(model=regressor.model, dataset=regressor.dataset)["status"] == "succeeded"


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"tolerence": 1}, "tolerence: no such field; did you mean tolerance?"),
        ({"tolerance": "nan"}, "tolerance: Input should be a finite number"),
        ({"tolerance": [0.1, 0.2]}, "'tolerance' may be given only once"),
        ({"goal": "smallest", "rank_ratio": 0.2}, "rank_ratio is for goal=rank"),
        ({"metadata": "[1]"}, "metadata: send a JSON object"),
        ({"dataset": [], "dataset_uri": "s3://bucket/data.csv"}, "SWISHPRESS_SOURCE_PREFIXES"),
        ({"webhook_url": "http://127.0.0.1:1/hook"}, "SWISHPRESS_WEBHOOK_HOSTS"),
        ({"goal": "best"}, "goal: Input should be 'rank', 'smallest', 'fastest' or 'closest'"),
        ({"model": "model.onnx"}, "model: send a file, not text"),
        ({"dataset": []}, "dataset: send it once, as a file or as dataset_uri"),
        ({"target": "y", "ignore": " Y"}, "a column may be named only once"),
    ],
)
def test_submit_invalid_form_is_422(service, regressor, fields, expected_text):
    response = service.post_job(**{"model": regressor.model, "dataset": regressor.dataset, **fields})
    assert expected_text in assert_problem_response(response, 422, "invalid_request")


def test_submit_over_max_upload_bytes_is_413(service):
    with_length_response = service.http.post("/compress", files={"model": bytes(21_000_000)})
    assert "SWISHPRESS_MAX_UPLOAD_BYTES" in assert_problem_response(with_length_response, 413, "limit_exceeded")
    part_header = b'--x\r\nContent-Disposition: form-data; name="model"; filename="m"\r\n\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    chunked_response = service.http.post("/compress", content=iter([part_header, bytes(21_000_000)]), headers=headers)
    assert_problem_response(chunked_response, 413, "limit_exceeded")


def test_unknown_job_or_route_is_404(service):
    for path in ("", "/model", "/report", "/report.html", "/events", "/candidates/0/model", "/nothing"):
        assert_problem_response(service.http.get(f"/jobs/{UNKNOWN_JOB_ID}{path}"), 404, "not_found")
    assert_problem_response(service.http.post(f"/jobs/{UNKNOWN_JOB_ID}/cancel"), 404, "not_found")
    assert_problem_response(service.http.delete(f"/jobs/{UNKNOWN_JOB_ID}"), 404, "not_found")


def test_list_jobs_with_status_filter_pages_newest_first(service, regressor, finished_job):
    failed_ids = [service.run_job(model=regressor.dataset, dataset=regressor.dataset)["id"] for _ in range(3)]
    listed_jobs = []
    url = "/jobs?status=failed&limit=2"
    while url:
        page = service.http.get(url).json()
        listed_jobs += page["items"]
        url = page["next"]
    assert [job["id"] for job in listed_jobs[:3]] == failed_ids[::-1]
    assert {job["status"] for job in listed_jobs} == {"failed"}
    assert_problem_response(service.http.get("/jobs?status=odd"), 422, "invalid_request")


def test_delete_job_removes_row_and_files(service, regressor, tmp_path_factory):
    job = service.run_job(model=regressor.model, dataset=regressor.dataset)
    files = tmp_path_factory.getbasetemp() / "service/store/jobs" / job["id"]
    assert files.is_dir()
    assert_problem_response(service.http.post(f"/jobs/{job['id']}/cancel"), 409, "conflict")
    assert service.http.delete(f"/jobs/{job['id']}").status_code == 204
    assert not files.exists()
    assert_problem_response(service.http.get(f"/jobs/{job['id']}"), 404, "not_found")


def test_serve_is_ready_and_listens_only_on_loopback(service):
    assert [service.http.get(path).json() for path in ("/healthz", "/readyz")] == [{"status": "ok"}] * 2
    supervisor = psutil.Process(service.process.pid)
    processes = [supervisor, *supervisor.children(recursive=True)]
    connections = [connection for process in processes for connection in process.net_connections("inet")]
    assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}
    listening_ports = {connection.laddr.port for connection in connections if connection.status == "LISTEN"}
    assert listening_ports == {httpx.URL(service.http.base_url).port}


def test_torch_and_onnx_are_loaded_only_below_the_forkserver(service, finished_job):
    roles = {process.cmdline()[3]: process for process in psutil.Process(service.process.pid).children()[1:]}

    def list_loaded_libraries(process):
        return {name for name in ("/torch/", "/onnx/", "/onnxruntime/") if name in str(process.memory_maps())}

    assert (
        list_loaded_libraries(roles["swishpress_service"]) == list_loaded_libraries(roles["swishpress_worker"]) == set()
    )
    assert any(len(list_loaded_libraries(child)) == 3 for child in roles["swishpress_worker"].children())


def test_openapi_file_matches_service(service):
    stored = json.loads((Path(swishpress.__file__).parents[1] / "openapi/openapi.json").read_text())
    assert stored == create_app(Settings()).openapi() == service.http.get("/openapi.json").json(), "run make openapi"
    assert set(stored["components"]["schemas"]["Code"]["enum"]) == set(swishpress.Code)


def test_submit_with_repeated_idempotency_key_returns_same_job(service, regressor):
    def post_with_key(key, **options):
        return service.post_job({"Idempotency-Key": key}, model=regressor.model, dataset=regressor.dataset, **options)

    with ThreadPoolExecutor(4) as pool:
        (job_id,) = {response.json()["id"] for response in pool.map(post_with_key, ["once"] * 4)}
    assert "other files or options" in assert_problem_response(post_with_key("once", seed=1), 422, "invalid_request")
    other_data_response = service.post_job({"Idempotency-Key": "once"}, model=regressor.model, dataset=regressor.model)
    assert_problem_response(other_data_response, 422, "invalid_request")
    assert service.wait_for_job(job_id)["status"] == post_with_key("once").json()["status"] == "succeeded"


def test_poll_and_list_with_large_report_are_truncated_unless_full(service, regressor, tmp_path_factory):
    job = service.run_job(model=regressor.model, dataset=regressor.dataset)
    url = f"/jobs/{job['id']}"
    report = job["report"]
    classes = [f"class {number}" for number in range(5000)]
    report["data"] |= {"classes": classes, "held_out_mask": "A" * 838_000}
    report["compressed"]["quality"] |= dict.fromkeys(classes, 0.5)
    worst_check = report["checks"][0] | {"interval": [0, 9]}
    report["checks"] = [report["checks"][0]] * 500 + [worst_check]
    report["trials"] *= 500
    report["candidates"] = [
        report["candidates"][0] | {"index": index, "role": "tried", "delivered": False} for index in range(99)
    ]
    report["candidates"][-1] |= {"role": "chosen", "delivered": True}
    with contextlib.closing(sqlite3.connect(tmp_path_factory.getbasetemp() / "service/jobs.db")) as database, database:
        stored = json.dumps(report), json.dumps(job["options"] | {"classes": classes}), job["id"]
        database.execute("UPDATE jobs SET report = ?, options = ? WHERE id = ?", stored)

    poll = service.http.get(url)
    page = service.http.get("/jobs?limit=1")
    assert len(poll.content) < 32_000
    assert len(page.content) < 4000
    assert page.json()["items"][0]["abridged"] == ["options.classes"]
    truncated_job = Job.model_validate_json(poll.content)
    assert {"report.data.held_out_mask", "report.checks", "report.candidates"} <= set(truncated_job.abridged)
    assert (truncated_job.report.summary, truncated_job.report.delivered.index) == (report["summary"], 98)
    assert poll.json()["report"]["checks"][0] == worst_check
    assert service.http.get(f"{url}/report").json() == service.http.get(f"{url}?full=true").json()["report"] == report
    with swishpress.Client(service.url) as client:
        full_job = client.wait(job["id"])
    assert (full_job.abridged, full_job.options.classes, full_job.report.data.classes) == ([], classes, classes)
    service.http.delete(url)


def test_submit_with_prefer_wait_returns_finished_job(service, regressor, slow_job_fields):
    response = service.post_job({"Prefer": "wait=30"}, model=regressor.model, dataset=regressor.dataset)
    assert (response.status_code, response.json()["status"]) == (200, "succeeded")
    assert response.headers["preference-applied"] == "wait=30"
    assert "retry-after" not in response.headers
    pending_response = service.post_job({"Prefer": "respond-async, wait=1"}, **slow_job_fields)
    assert (
        pending_response.status_code,
        service.http.get(pending_response.headers["location"]).headers["retry-after"],
    ) == (202, "1")
    service.http.delete(pending_response.headers["location"])


def test_event_stream_reports_progress_until_done(service, regressor):
    response = service.post_job(model=regressor.model, dataset=regressor.dataset, goal="smallest", step_budget=600)
    job_id = response.json()["id"]
    lines = service.http.get(f"/jobs/{job_id}/events").text.splitlines()
    event_names = [line.removeprefix("event: ") for line in lines if line.startswith("event:")]
    jobs = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data:")]
    assert event_names == ["progress"] * (len(event_names) - 1) + ["done"]
    fractions = [job["progress"]["fraction"] for job in jobs]
    assert len(fractions) > 2
    assert fractions == sorted(fractions)
    assert jobs[-1] == service.wait_for_job(job_id)


def test_list_jobs_with_metadata_filter_returns_matching_jobs(service, regressor):
    tags = [{"run": run, "note": "a: 'b' %"} for run in ("1", "2", "2")]
    job_ids = [
        service.run_job(model=regressor.dataset, dataset=regressor.dataset, metadata=json.dumps(tag))["id"]
        for tag in tags
    ]
    first_page = service.http.get("/jobs", params={"metadata": ["run:2", "note:a: 'b' %"], "limit": 1}).json()
    second_page = service.http.get(first_page["next"]).json()
    assert [(job["id"], job["metadata"]) for job in first_page["items"] + second_page["items"]] == [
        (job_ids[2], tags[2]),
        (job_ids[1], tags[1]),
    ]
    assert second_page["next"] is None


def test_job_with_more_threads_than_cores_lowers_threads(service, regressor):
    job = service.run_job(model=regressor.model, dataset=regressor.dataset, threads=256, step_budget=0, tolerance=1)
    report = job["report"]
    assert report["compressed"]["latency"][0]["threads"] <= psutil.cpu_count()
    assert any("threads=256 was lowered" in warning for warning in report["warnings"])


def test_delivered_model_metadata_has_only_source_hash(service, regressor, finished_job):
    metadata = {
        entry.key: entry.value
        for entry in onnx.load_model_from_string(service.download_model(finished_job)).metadata_props
    }
    assert metadata == {"swishpress.source_sha256": hashlib.sha256(regressor.model.read_bytes()).hexdigest()}


@pytest.mark.parametrize("option", ["device", "serving_device"])
def test_submit_cuda_job_without_gpu_worker_is_422(service, regressor, option):
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    assert_problem_response(
        service.post_job(model=regressor.model, dataset=regressor.dataset, **{option: "cuda"}),
        422,
        "device_unavailable",
    )


def test_metrics_count_deleted_job_once_and_logs_have_its_id(service, regressor, finished_job, tmp_path_factory):
    initial_count = read_metric(service, "swishpress_jobs_ended_total")
    job = service.run_job(model=regressor.model, dataset=regressor.dataset)
    service.http.delete(f"/jobs/{job['id']}")
    assert read_metric(service, "swishpress_jobs_ended_total") == initial_count + 1
    assert (read_metric(service, "swishpress_workers"), read_metric(service, "swishpress_queue_depth")) == (1, 0)
    assert read_metric(service, 'swishpress_stage_seconds_sum{stage="tuning"}') >= job["report"]["seconds"]["tuning"]
    log = map(json.loads, (tmp_path_factory.getbasetemp() / "service.log").read_text().splitlines())
    assert {"accepted", "started"} <= {line["message"] for line in log if line.get("job_id") == job["id"]}
