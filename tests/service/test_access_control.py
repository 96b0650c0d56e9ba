"""API keys, the isolation of owners, quotas, and requests from other origins."""

import socket
import subprocess
import sys

import pytest

from bench.service import Service, create_http_client, wait_until
from tests.helpers.services import assert_problem_response, start_running_job

ADA_AUTHORIZATION = "Authorization: Bearer key-of-ada"


def post_headers_only(service, *headers):
    """Send a POST's headers but never its body, and return the start of the response's status line."""
    lines = ["POST /compress HTTP/1.1", "Host: localhost", "Content-Type: multipart/form-data; boundary=x", *headers]
    with socket.create_connection(("127.0.0.1", service.http.base_url.port), timeout=5) as connection:
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        return connection.recv(12).decode()


def test_request_without_valid_key_is_rejected_before_its_body(authenticated_service):
    assert post_headers_only(authenticated_service, "Content-Length: 1000000") == "HTTP/1.1 401"
    assert post_headers_only(authenticated_service, ADA_AUTHORIZATION, f"Content-Length: {2**40}") == "HTTP/1.1 413"
    for key in (None, "ada", "key-of-ad"):
        with create_http_client(authenticated_service.url, key) as http:
            for path in ("/jobs", "/metrics", "/static/../jobs"):
                response = http.get(path)
                assert_problem_response(response, 401, "unauthorized")
                assert response.headers["www-authenticate"] == "Bearer"
            assert {http.get(path).status_code for path in ("/healthz", "/readyz", "/", "/docs")} == {200}


def test_job_of_another_owner_is_not_found(authenticated_service, regressor):
    fields = {"model": regressor.model, "dataset": regressor.dataset}
    ada_job_id = authenticated_service.wait_for_job(
        authenticated_service.post_job({"Idempotency-Key": "shared"}, **fields).json()["id"]
    )["id"]
    requests = [("POST", "/cancel"), ("DELETE", "")]
    requests += [("GET", path) for path in ("", "/model", "/report", "/report.html", "/events", "/candidates/0/model")]
    with create_http_client(authenticated_service.url, "key-of-bob") as bob:
        for method, path in requests:
            assert_problem_response(bob.request(method, f"/jobs/{ada_job_id}{path}"), 404, "not_found")
        bob_job_id = (
            Service(authenticated_service.process, bob).post_job({"Idempotency-Key": "shared"}, **fields).json()["id"]
        )
        assert bob_job_id != ada_job_id
        assert [job["id"] for job in bob.get("/jobs").json()["items"]] == [bob_job_id]


def test_request_from_other_origin_without_keys_is_forbidden(service):
    for headers in (
        {"Host": "pages.example"},
        {"Origin": "https://pages.example"},
        {"Origin": "null"},
        {"X-Forwarded-For": "127.0.0.2"},
        {"Origin": "http://localhost:1"},
    ):
        assert_problem_response(service.http.get("/jobs", headers=headers), 403, "forbidden")
    assert service.http.get("/jobs", headers={"Host": "localhost:9", "Origin": "http://localhost:9"}).status_code == 200


def test_submit_over_queue_quota_is_rejected_for_that_owner_only(authenticated_service, slow_job_fields):
    running_id = start_running_job(authenticated_service, slow_job_fields)
    queued_ids = [
        authenticated_service.post_job({"Idempotency-Key": key}, **slow_job_fields).json()["id"] for key in "ab"
    ]
    response = authenticated_service.post_job(**slow_job_fields)
    assert_problem_response(response, 429, "too_many_jobs")
    assert int(response.headers["retry-after"]) > 0
    assert post_headers_only(authenticated_service, ADA_AUTHORIZATION, "Content-Length: 9") == "HTTP/1.1 429"
    assert authenticated_service.post_job({"Idempotency-Key": "a"}, **slow_job_fields).json()["id"] == queued_ids[0]
    with create_http_client(authenticated_service.url, "key-of-bob") as bob:
        assert (
            bob.delete(
                Service(authenticated_service.process, bob).post_job(**slow_job_fields).headers["location"]
            ).status_code
            == 204
        )
    for job_id in (*queued_ids, running_id):
        authenticated_service.http.delete(f"/jobs/{job_id}")


def test_submit_over_max_time_budget_is_rejected(authenticated_service, slow_job_fields):
    assert "at most 300 seconds" in assert_problem_response(
        authenticated_service.post_job(**slow_job_fields | {"time_budget": 301}), 422, "invalid_request"
    )


def test_upload_with_path_in_its_name_is_stored_by_index_and_expires(
    authenticated_service, regressor, tmp_path_factory
):
    name = "../../<b>$(é)%0d%0a.onnx"
    files = {"model": (name, regressor.model.read_bytes()), "dataset": (name, regressor.dataset.read_bytes())}
    job = authenticated_service.wait_for_job(authenticated_service.http.post("/compress", files=files).json()["id"])
    assert job["uploads"][0]["name"] == job["report"]["inputs"][0]["name"] == name
    (job_directory,) = tmp_path_factory.getbasetemp().glob(f"*/store/jobs/{job['id']}")
    wait_until(lambda: not (job_directory / "uploads").exists(), 10)
    assert (job_directory / "attempts/1/0.onnx").read_bytes() == authenticated_service.download_model(job)


@pytest.mark.slow
def test_api_under_schemathesis_has_no_server_error_and_matches_openapi(authenticated_service, tmp_path):
    arguments = [
        f"{authenticated_service.url}/openapi.json",
        "--checks=not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
        "--header=Authorization: Bearer key-of-bob",
        "--max-examples=10",
        "--seed=0",
        "--phases=examples,coverage,fuzzing",
    ]
    command = [sys.executable, "-m", "schemathesis.cli", "run", *arguments]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout[-4000:]
