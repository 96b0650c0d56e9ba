"""Limits on the length of form fields and headers. The API runs without a worker, so accepted jobs stay queued."""

import contextlib
import json
import socket
import sqlite3

import pytest

from bench.service import run_api_only
from swishpress import Client
from swishpress.api.options import LIST_OPTION_NAMES
from swishpress_service.form import CompressForm
from tests.helpers.services import assert_problem_response

FILE_FIELDS = {"model", "model_data", "dataset", "eval_dataset"}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("request-limits")


@pytest.fixture(scope="module")
def api(data_directory):
    with run_api_only(data_directory) as service:
        yield service


@pytest.fixture
def files(tmp_path):
    (tmp_path / "upload").write_bytes(b"content")
    return {"model": tmp_path / "upload", "dataset": tmp_path / "upload"}


@pytest.mark.parametrize("field", sorted(CompressForm.model_fields.keys() - FILE_FIELDS))
def test_submit_with_long_value_in_any_field_is_rejected(api, files, field):
    detail = assert_problem_response(api.post_job(**files, **{field: "1" * 70_000}), 422, "invalid_request")
    assert detail.startswith(f"{field}: ")
    assert "70,000 characters; the limit is" in detail


def test_submit_with_long_metric_name_is_rejected(api, files):
    limits = json.dumps({"recall@0." + "1" * 30_000 + "x": 0.1})
    assert "the limit is 4,096" in assert_problem_response(api.post_job(**files, limits=limits), 422, "invalid_request")


@pytest.mark.parametrize("field", LIST_OPTION_NAMES)
def test_submit_with_too_many_names_is_rejected(api, files, field):
    response = api.post_job(**files, **{field: json.dumps(["a"] * 200_001)})
    assert "200,001 names" in assert_problem_response(response, 422, "invalid_request")


def test_submit_with_too_much_text_in_total_is_rejected(api, files):
    response = api.post_job(**files, features=["a" * 2**20] * 8)
    assert "8,388,608 bytes in total" in assert_problem_response(response, 400, "invalid_request")


def test_client_submit_with_100_000_features_is_accepted(api, files):
    features = [f"sensor_reading_{index}" for index in range(100_000)]
    with Client(api.url) as client:
        job = client.submit(**files, features=features)
        assert client.get(job).options.features == features
        client.delete(job)


def test_get_job_stored_with_options_over_the_limits_succeeds(api, files, data_directory):
    job = api.post_job(**files).json()
    options = job["options"] | {"group": "g" * 5000, "limits": {"recall@0." + "1" * 5000: 0.1}}
    with contextlib.closing(sqlite3.connect(data_directory / "jobs.db")) as database, database:
        database.execute("UPDATE jobs SET options = ? WHERE id = ?", [json.dumps(options), job["id"]])
    assert api.http.get(f"/jobs/{job['id']}").json()["options"] == options
    assert api.http.get("/jobs").json()["items"][0]["options"] == options


@pytest.mark.parametrize("prefix", [b"GET /jobs?", b"GET /jobs HTTP/1.1\r\nHost: localhost\r\nPrefer: "])
def test_request_with_oversized_url_or_header_is_rejected(api, prefix):
    with socket.create_connection(("127.0.0.1", api.http.base_url.port), timeout=30) as connection:
        connection.sendall(prefix.ljust(2**17 + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"
