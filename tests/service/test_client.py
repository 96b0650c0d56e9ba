"""The Python client, against a running service."""

import contextlib
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import swishpress
from bench.harness import compute_output_distance, predict_outputs
from bench.workloads import export_network
from swishpress import Client, SwishpressError
from tests.helpers.services import run_local_http_server
from tests.helpers.tables import write_spark_directory


@pytest.fixture
def client(service):
    with Client(service.url) as client:
        yield client


class ResidualModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 30)
        self.hidden = nn.Linear(30, 30)
        self.last = nn.Linear(30, 2)
        self.drop = nn.Dropout()

    def forward(self, x):
        hidden = nn.functional.silu(self.first(x))
        return self.last(hidden + self.drop(nn.functional.silu(self.hidden(hidden))))


def test_submit_live_module_and_tensor_returns_matching_model(client, regressor, tmp_path):
    torch.manual_seed(0)
    module = ResidualModel()
    updates = []
    job = client.wait(client.submit(module, torch.from_numpy(regressor.x)), progress=updates.append)
    assert module.training
    assert updates[-1].stage == "done"
    expected = module.eval()(torch.from_numpy(regressor.test_x)).detach().numpy()
    actual = predict_outputs(client.download(job, tmp_path / "out.onnx").read_bytes(), regressor.test_x)
    assert compute_output_distance(actual, expected) < 0.01


def test_submit_dataset_in_any_form_gives_same_model(client, regressor, tmp_path):
    frame = pd.DataFrame(regressor.x, columns=list("abcdefgh"), index=np.arange(len(regressor.x))[::-1]).assign(
        Price=regressor.y
    )
    expected = swishpress.compress(regressor.model, regressor.dataset).model
    assert swishpress.compress(regressor.model, frame, target="price").model == expected
    assert swishpress.compress(regressor.model, (frame[list("abcdefgh")], frame["Price"])).model == expected
    job = client.wait(client.submit(regressor.model, {"x": regressor.x, "y": regressor.y}))
    assert client.download(job.id, tmp_path / "out.onnx").read_bytes() == expected


def test_submit_spark_directory_and_json_lines_gives_same_model_as_arrays(client, regressor, tmp_path):
    columns = {"x": regressor.x.tolist(), "y": regressor.y.ravel().tolist()}
    parts = [
        (f"day={day}", {name: values[rows] for name, values in columns.items()})
        for day, rows in enumerate([slice(900), slice(900, None)])
    ]
    directory = write_spark_directory(tmp_path / "table", parts)
    eval_path = tmp_path / "eval.jsonl"
    eval_path.write_text(
        "".join(
            json.dumps({"x": x, "y": y}) + "\n"
            for x, y in zip(regressor.test_x.tolist(), regressor.test_y.tolist(), strict=True)
        )
    )
    expected = swishpress.compress(
        regressor.model, regressor.dataset, eval_dataset=(regressor.test_x, regressor.test_y)
    ).model
    job = client.wait(client.submit(regressor.model, directory, eval_dataset=eval_path))
    assert [upload.name for upload in job.uploads[1:]] == ["table.zip", "eval.jsonl"]
    assert client.download(job, tmp_path / "out.onnx").read_bytes() == expected


def test_submit_model_with_external_data_uploads_only_referenced_files(client, regressor, tmp_path):
    model = export_network(
        regressor.network, regressor.x[:4], tmp_path / "model.onnx", dynamic_shapes=None, external_data=True
    )
    (tmp_path / "unrelated.data").write_text("private")
    job = client.wait(client.submit(model, regressor.dataset))
    assert [upload.name for upload in job.uploads] == ["model.onnx", "data.npz", "model.onnx.data"]


def test_wait_on_missed_unfinished_or_cancelled_job_raises(client, regressor, slow_job_fields, tmp_path):
    missed_job = client.submit(regressor.model, regressor.dataset, rank_ratio=0.03, step_budget=100)
    with pytest.raises(SwishpressError, match="tolerance_not_met") as error_info:
        client.wait(missed_job)
    candidate_path = client.download(missed_job, tmp_path / "candidate.onnx", candidate=0)
    assert candidate_path.stat().st_size == error_info.value.report.compressed.bytes
    with pytest.raises(SwishpressError, match="conflict"):
        client.download(missed_job, tmp_path / "out.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["candidate.onnx"]

    job = client.submit(**slow_job_fields)
    with pytest.raises(TimeoutError):
        client.wait(job, timeout=0.1)
    client.cancel(job)
    with pytest.raises(SwishpressError, match="cancelled"):
        client.wait(job)
    assert next(client.list(status="cancelled")).id == job.id


@contextlib.contextmanager
def run_faulty_proxy(service):
    """A proxy that drops the response to the first POST, and corrupts the first download."""
    faulted_routes = set()

    def handle_proxy_request(request):
        response = service.http.request(
            request.command, request.path, content=request.body, headers=dict(request.headers)
        )
        remaining_routes = {"/compress", "/model"} - faulted_routes
        faulty_route = next((route for route in remaining_routes if request.path.endswith(route)), None)
        faulted_routes.add(faulty_route)
        if faulty_route != "/compress":
            request.send_response(response.status_code)
            request.end_headers()
            request.wfile.write(response.content[::-1] if faulty_route else response.content)

    with run_local_http_server(handle_proxy_request) as url:
        yield url, faulted_routes


def test_retries_after_lost_response_and_corrupt_download_give_one_job_and_intact_file(service, regressor, tmp_path):
    with run_faulty_proxy(service) as (url, faulted_routes), Client(url) as client:
        job = client.wait(client.submit(regressor.model, regressor.dataset, metadata={"through": "proxy"}))
        assert client.download(job, tmp_path / "out.onnx").read_bytes() == service.download_model({"id": job.id})
        assert len(list(client.list(metadata={"through": "proxy"}))) == 1
    assert {"/compress", "/model"} <= faulted_routes


def test_client_with_newer_service_passes_through_unknown_values(service, regressor):
    job = service.run_job(model=regressor.model, dataset=regressor.dataset)
    job |= {"status": "archived", "priority": 3, "error": {"code": "expired", "detail": "Too old.", "since": 1}}
    job["options"] |= {"goal": "greenest", "sparsity": 0.5, "limits": {"joules": 2.0}, "threads": 4096}
    job["uploads"][0]["field"] = "tokenizer"
    job["report"] |= {"verdict": "proven", "carbon": 1}
    job["report"]["candidates"][0] |= {"precision": "int4", "colour": "red"}

    def handle_request(request):
        is_rejected = request.command == "POST"
        request.send_response(409 if is_rejected else 200)
        request.send_header("Content-Type", "application/problem+json" if is_rejected else "application/json")
        request.end_headers()
        if is_rejected:
            body = job["error"]
        elif request.path.startswith("/jobs?"):
            body = {"items": [job], "next": None}
        else:
            body = job
        request.wfile.write(json.dumps(body).encode())

    with run_local_http_server(handle_request) as url, Client(url) as client:
        (summary,) = client.list()
        parsed_job = client.get(job["id"])
        assert (summary.status, summary.options.goal, summary.options.seed) == ("archived", "greenest", 0)
        assert (parsed_job.report.verdict, parsed_job.report.delivered.precision) == ("proven", "int4")
        assert parsed_job.report.compressed.latency[0].batch_size == 1
        assert json.loads(parsed_job.model_dump_json())["error"] == {"code": "expired", "detail": "Too old."}
        for call in (client.wait, client.cancel):
            with pytest.raises(SwishpressError, match="expired: Too old"):
                call(job["id"])


def test_client_for_loopback_url_ignores_proxy(service, monkeypatch):
    proxied_requests = []
    with run_local_http_server(proxied_requests.append) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy)
        with Client(service.url, retry_timeout=0) as client:
            assert list(client.list(metadata={"no": "such"})) == proxied_requests == []
