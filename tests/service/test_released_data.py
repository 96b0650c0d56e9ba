"""Data directories written by released versions open, complete, in this version.

The first three jobs of each directory are succeeded, failed and cancelled, and the last one is queued. 958c63e also has
a search that was interrupted after writing a checkpoint.
"""

import contextlib
import hashlib
import json
import shutil
import sqlite3
import zipfile

import pytest

from bench.service import run_api_only, run_service
from swishpress import Report
from tests.helpers.released_jobs import RELEASED_DIRECTORY, RELEASES
from tests.helpers.services import assert_problem_response

# The form fields of each job that was submitted with an Idempotency-Key, by release and row index.
SUBMITTED_FIELDS = {
    ("6e3eb1a", 3): {"goal": "smallest", "tolerance": 0.2, "time_budget": 1},
    ("958c63e", 3): {"goal": "smallest", "tolerance": 0.1, "time_budget": 60},
    ("958c63e", 4): {
        "goal": "closest",
        "max_bytes": 2500,
        "step_budget": 100,
        "limits": '{"mae": 0.5}',
        "int8": False,
        "metadata": '{"run": "7"}',
    },
}


def copy_release(release, tmp_path):
    """Return a writable copy of the release's data directory, and its job rows in submission order."""
    data_directory = shutil.copytree(RELEASED_DIRECTORY / release, tmp_path / "data")
    with contextlib.closing(sqlite3.connect(data_directory / "jobs.db")) as database:
        database.row_factory = sqlite3.Row
        return data_directory, database.execute("SELECT * FROM jobs ORDER BY number").fetchall()


def assert_contains(actual, expected):
    """Assert that `actual` has all of `expected`. A later version may add keys to any JSON object."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.mark.parametrize("release", RELEASES)
def test_api_with_released_data_serves_every_job_report_and_model(release, tmp_path):
    data_directory, rows = copy_release(release, tmp_path)
    with run_api_only(data_directory) as service:
        jobs = [service.http.get(f"/jobs/{row['id']}?full=true").json() for row in rows]
        assert [job["status"] for job in jobs[:4]] == ["succeeded", "failed", "cancelled", "queued"]
        assert jobs[0]["metadata"] == {"release": release}
        assert jobs[3]["position"] == 1
        for row, job in zip(rows, jobs, strict=True):
            assert_contains(job["options"], json.loads(row["options"]))

        for row, job in zip(rows[:2], jobs[:2], strict=True):
            url = f"/jobs/{job['id']}"
            report = job["report"]
            stored_report = json.loads(row["report"])
            added_fields = {
                "job": {"id": job["id"], "metadata": job["metadata"]},
                "goal": job["options"]["goal"],
                "created_at": stored_report.get("created_at") or job["finished_at"],
            }
            assert_contains(report, stored_report | added_fields)
            assert report["options"]["tolerance"] == job["options"]["tolerance"]
            assert bool(report.get("remedies")) == (job["status"] == "failed")
            assert service.http.get(f"{url}/report").json() == report
            assert Report.model_validate(report).summary in service.http.get(f"{url}/report.html").text
            for candidate in report["candidates"]:
                content = service.http.get(f"{url}/candidates/{candidate['index']}/model").content
                assert hashlib.sha256(content).hexdigest() == candidate["sha256"]


@pytest.mark.parametrize(("release", "row_index"), SUBMITTED_FIELDS)
def test_submit_with_released_idempotency_key_returns_stored_job(release, row_index, tmp_path):
    data_directory, rows = copy_release(release, tmp_path)
    row = rows[row_index]
    uploads = data_directory / "store/jobs" / row["id"] / "uploads"
    fields = {"model": uploads / "0", "dataset": uploads / "1", **SUBMITTED_FIELDS[release, row_index]}
    headers = {"Idempotency-Key": row["idempotency_key"]}
    with run_api_only(data_directory) as service:
        assert service.post_job(headers, **fields).json()["id"] == row["id"]
        assert_problem_response(service.post_job(headers, **fields, trust_labels=True), 422, "invalid_request")


def test_worker_with_released_queued_job_succeeds(tmp_path):
    data_directory, rows = copy_release("6e3eb1a", tmp_path)
    with run_service(data_directory) as service:
        assert service.wait_for_job(rows[3]["id"])["status"] == "succeeded"


def test_worker_with_released_checkpoint_resumes_search(tmp_path):
    data_directory, rows = copy_release("958c63e", tmp_path)
    job_id = rows[3]["id"]
    with zipfile.ZipFile(data_directory / "store/jobs" / job_id / "checkpoints/1/state") as archive:
        state = json.loads(archive.read("state.json"))
    assert any(trial["steps"] for trial in state["trials"])
    # With `finish` requested before the job starts, a search that ignored the checkpoint would train nothing.
    with run_api_only(data_directory) as service:
        service.http.post(f"/jobs/{job_id}/finish").raise_for_status()

    with run_service(data_directory) as service:
        job = service.wait_for_job(job_id)
        assert (job["status"], job["attempt"]) == ("succeeded", 2), job["error"]
        report = service.http.get(f"/jobs/{job_id}/report").json()
        assert service.wait_for_job(rows[4]["id"])["status"] == "succeeded"
    assert_contains(report["trials"][: len(state["trials"])], state["trials"])
    (delivered,) = (candidate for candidate in report["candidates"] if candidate["delivered"])
    assert delivered["trial"] in [saved["trial"] for saved in state["saved"]]
