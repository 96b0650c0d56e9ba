"""Stalled connections, too many waiting requests, and a disk that is full or read-only."""

import contextlib
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from bench.service import run_api_only, run_service, wait_until
from swishpress.jobs.store import get_candidate_key
from tests.helpers.services import assert_problem_response, wait_for_exit
from tests.helpers.workloads import save_npz

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and tmpfs")]

RELEASED_DATA = Path(__file__).parents[1] / "released/6e3eb1a"
STALL_LOG_MESSAGE = "Closed a connection that stalled"


@pytest.fixture(scope="module")
def limited_api(tmp_path_factory):
    """An API with at most 128 open files, the path of its log, and its jobs' ids by status."""
    data_directory = shutil.copytree(RELEASED_DATA, tmp_path_factory.mktemp("limited-api") / "data")
    with (
        (data_directory / "log").open("w") as log,
        run_api_only(data_directory, log, ["prlimit", "--nofile=64:128"], stall_seconds=0.4) as service,
    ):
        job_ids = {job["status"]: job["id"] for job in service.http.get("/jobs").json()["items"]}
        yield service, data_directory / "log", job_ids


def send_raw_request(service, *lines):
    """Return the open socket on which `lines` were sent."""
    connection = socket.create_connection(("127.0.0.1", service.http.base_url.port), timeout=30)
    connection.sendall("\r\n".join(lines).encode())
    return connection


def test_connection_with_stalled_request_is_closed_but_long_poll_is_not(limited_api):
    service, log_path, job_ids = limited_api
    partial_upload = [
        "POST /compress HTTP/1.1",
        "Host: localhost",
        "Content-Type: multipart/form-data; boundary=x",
        "Content-Length: 9999",
        "",
        "--x",
        'Content-Disposition: form-data; name="model"; filename="m"',
        "",
        "a",
    ]
    connections = [send_raw_request(service, *lines) for lines in ([], ["GET /healthz HTTP/1.1"], partial_upload)]
    assert service.http.get(f"/jobs/{job_ids['queued']}", headers={"Prefer": "wait=1"}).json()["position"] == 1
    for connection in connections:
        with connection, contextlib.suppress(ConnectionResetError):
            assert connection.recv(1) == b""
    assert STALL_LOG_MESSAGE in log_path.read_text()


def test_connection_with_unread_download_is_closed(limited_api):
    service, log_path, job_ids = limited_api
    job_id = job_ids["failed"]
    # Larger than the socket buffers.
    file_size = 2**26
    with contextlib.closing(sqlite3.connect(log_path.with_name("jobs.db"))) as database, database:
        update = "UPDATE jobs SET report = json_set(report, '$.candidates[0].bytes', ?) WHERE id = ?"
        database.execute(update, [file_size, job_id])
    os.truncate(log_path.with_name("store") / get_candidate_key(job_id, 1, 0), file_size)
    initial_count = log_path.read_text().count(STALL_LOG_MESSAGE)
    with send_raw_request(service, f"GET /jobs/{job_id}/candidates/0/model HTTP/1.1", "Host: localhost", "", ""):
        wait_until(lambda: log_path.read_text().count(STALL_LOG_MESSAGE) > initial_count)
    assert service.http.get("/healthz").is_success
    assert "Traceback" not in log_path.read_text()


def test_api_with_too_many_waiters_still_serves_downloads(limited_api):
    service, log_path, job_ids = limited_api
    url = f"/jobs/{job_ids['queued']}"
    long_poll = [f"GET {url} HTTP/1.1", "Host: localhost", "Prefer: wait=600", "", ""]
    with contextlib.ExitStack() as stack:
        for _ in range(150):
            stack.enter_context(send_raw_request(service, *long_poll))
            # Paces the requests: a burst would exceed the file limit before the API could respond to any of them.
            service.http.get(url)
        assert service.download_model({"id": job_ids["succeeded"]})
        assert "preference-applied" not in service.http.get(url, headers={"Prefer": "wait=600"}).headers
        assert_problem_response(service.http.get(f"{url}/events"), 503, "unavailable")
        assert "64 requests are waiting" in log_path.read_text()
    assert wait_until(lambda: "preference-applied" in service.http.get(url, headers={"Prefer": "wait=0"}).headers)


@pytest.fixture
def small_disk(tmp_path):
    """The mount point of a 4 MB file system."""
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", mount_point], capture_output=True).returncode:
        pytest.skip("needs permission to mount a file system")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def fill_disk(mount_point):
    with contextlib.suppress(OSError), (mount_point / "filler").open("ab") as filler:
        filler.write(bytes(2**22))


def test_submit_larger_than_free_space_is_507_and_leaves_no_file(small_disk, tmp_path, regressor):
    large_dataset = save_npz(tmp_path, x=np.zeros((250_000, 8), np.float32))
    with run_service(small_disk) as service:
        assert_problem_response(service.post_job(model=regressor.model, dataset=large_dataset), 507, "storage_full")
        assert service.http.get("/jobs").json()["items"] == []
        assert not [path for path in (small_disk / "store").rglob("*") if path.is_file()]
        assert service.run_job(model=regressor.model, dataset=regressor.dataset)["status"] == "succeeded"


def test_serve_on_full_disk_starts_and_deletes_jobs(small_disk):
    data_directory = shutil.copytree(RELEASED_DATA, small_disk / "data")
    with run_api_only(data_directory) as service:
        job_ids = [job["id"] for job in service.http.get("/jobs").json()["items"]]
        service.http.post(f"/jobs/{job_ids[0]}/cancel")
        wait_until((data_directory / "reserve").exists)
    fill_disk(small_disk)
    with run_service(data_directory, lease_seconds=0.3) as service:

        def get_failed_readiness():
            response = service.http.get("/readyz")
            return response if response.is_error else None

        fill_disk(small_disk)
        assert "is full" in assert_problem_response(wait_until(get_failed_readiness), 503, "unavailable")
        assert service.download_model({"id": job_ids[-1]})
        assert [service.http.delete(f"/jobs/{job_id}").status_code for job_id in job_ids] == [204] * 4
        assert wait_until(lambda: service.http.get("/readyz").is_success)

        # Even a killed supervisor leaves no process running, so the disk can be unmounted.
        descendants = psutil.Process(service.process.pid).children(recursive=True)
        service.process.kill()
        assert not wait_for_exit(descendants, 15)


def test_serve_with_read_only_data_directory_prints_one_line(small_disk):
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    command = [sys.executable, "-m", "swishpress", "serve", "--port=0", f"--data-dir={small_disk}"]
    completed = subprocess.run(command, capture_output=True, text=True)
    (line,) = completed.stderr.splitlines()
    assert completed.returncode == 1
    assert "Read-only file system" in line
    assert "must be writable" in line
