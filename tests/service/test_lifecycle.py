"""Finishing, cancelling, stopping and killing jobs, with real processes."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from click.testing import CliRunner

from bench.service import run_service, wait_until
from swishpress import Client
from swishpress.cli import main
from swishpress.jobs.store import get_checkpoint_key
from tests.helpers.services import assert_problem_response, start_running_job, wait_for_exit


@pytest.fixture
def service_log(service, tmp_path_factory):
    """The shared service's log, positioned at its end."""
    with (tmp_path_factory.getbasetemp() / "service.log").open() as stream:
        stream.seek(0, os.SEEK_END)
        yield stream


def read_log_messages(stream):
    return [json.loads(line)["message"] for line in stream if line.startswith("{")]


def test_cancel_running_and_queued_jobs_stops_both(service, slow_job_fields, regressor):
    running_id = start_running_job(service, slow_job_fields)
    queued_id = service.post_job(**slow_job_fields).json()["id"]
    listed_jobs = service.http.get("/jobs?limit=2").json()["items"]
    assert {job["id"]: job.get("position", "absent") for job in listed_jobs} == {running_id: "absent", queued_id: 1}
    assert service.http.get(f"/jobs/{queued_id}").json()["position"] == 1
    assert service.http.post(f"/jobs/{queued_id}/finish").json()["finish_requested"]
    process = service.list_job_processes()[0]
    for job_id in (queued_id, running_id, running_id):
        assert service.http.post(f"/jobs/{job_id}/cancel").json()["status"] == "cancelled"
    assert not wait_for_exit([process], 2)
    assert_problem_response(service.http.post(f"/jobs/{queued_id}/finish"), 409, "conflict")
    assert service.run_job(model=regressor.model, dataset=regressor.dataset)["status"] == "succeeded"
    for job_id, expected_attempt in ((running_id, 1), (queued_id, 0)):
        job = service.wait_for_job(job_id)
        assert (job["status"], job["attempt"]) == ("cancelled", expected_attempt)


def test_delete_of_forty_new_jobs_causes_no_backoff(service, service_log, regressor):
    fields = {"original": regressor.model, "candidate": regressor.model, "dataset": regressor.dataset}
    service.run_job(**fields)
    for _ in range(40):
        job_id = service.post_job(**fields).json()["id"]
        assert service.http.delete(f"/jobs/{job_id}").status_code == 204
    assert service.run_job(**fields)["status"] == "succeeded"
    messages = read_log_messages(service_log)
    assert [message for message in messages if message.startswith(("interrupted", "backing off"))] == []


def test_job_whose_process_is_killed_in_every_attempt_fails_with_exit_status(service, service_log, slow_job_fields):
    job_id = start_running_job(service, slow_job_fields)
    for attempt in (1, 2, 3):
        while service.wait_for_job(job_id, stages=("factorizing", "tuning"))["attempt"] < attempt:
            time.sleep(0.02)
        service.list_job_processes()[0].kill()
    error = service.wait_for_job(job_id)["error"]
    assert error["code"] == "worker_lost"
    assert "died with status -9" in error["detail"]
    assert any(message.startswith("backing off") for message in read_log_messages(service_log))


@pytest.mark.slow
def test_search_after_sigkill_resumes_and_after_sigint_is_requeued(tmp_path, slow_job_fields, regressor):
    with run_service(tmp_path, lease_seconds=1, CELERY_BROKER_URL="memory://") as service:
        finished_job = service.run_job(model=regressor.model, dataset=regressor.dataset)
        finished_model = service.download_model(finished_job)
        search_id = start_running_job(service, slow_job_fields | {"time_budget": 20, "tolerance": 1})
        queued_id = service.post_job(model=regressor.model, dataset=regressor.dataset).json()["id"]
        second_serve = subprocess.run(service.process.args, capture_output=True, text=True, timeout=30)
        assert "Another swishpress serve is using" in second_serve.stderr
        checkpoint_path = tmp_path / "store" / get_checkpoint_key(search_id, 1)
        wait_until(checkpoint_path.exists)
        supervisor = psutil.Process(service.process.pid)
        for process in (supervisor, *supervisor.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    with zipfile.ZipFile(checkpoint_path) as archive:
        saved_trials = json.loads(archive.read("state.json"))["trials"]
    assert saved_trials

    with run_service(tmp_path, max_attempts=2) as service, Client(service.url) as client:
        assert service.download_model(finished_job) == finished_model
        client.finish(search_id)
        job = client.wait(search_id)
        assert (job.attempt, job.finish_requested) == (2, True)
        assert service.wait_for_job(queued_id)["status"] == "succeeded"
        assert job.report.model_dump(mode="json")["trials"][: len(saved_trials)] == saved_trials
        assert client.finish(search_id) == job
        assert wait_until(lambda: not checkpoint_path.parents[1].exists())

        # No periodic checkpoint is due before the signal.
        running_id = start_running_job(service, slow_job_fields | {"time_budget": 3000, "tolerance": 1})
        queued_id = service.post_job(**slow_job_fields).json()["id"]
        shown_multiplications = wait_until(lambda: client.get(running_id).progress.best_multiplications)
        descendants = psutil.Process(service.process.pid).children(recursive=True)
        with ThreadPoolExecutor() as pool:
            long_poll = pool.submit(service.http.get, f"/jobs/{queued_id}", headers={"Prefer": "wait=60"})
            time.sleep(0.2)
            service.process.send_signal(signal.SIGINT)
        assert long_poll.result().json()["status"] == "queued"
        assert service.process.wait(20) == 0
        assert len(descendants) >= 5
        assert not wait_for_exit(descendants, 1)
    with contextlib.closing(sqlite3.connect(tmp_path / "jobs.db")) as database:
        row = database.execute("SELECT status, losses FROM jobs WHERE id = ?", [running_id]).fetchone()
    assert row == ("queued", 0)
    with zipfile.ZipFile(tmp_path / "store" / get_checkpoint_key(running_id, 1)) as archive:
        state = json.loads(archive.read("state.json"))
    saved_trials = [state["trials"][candidate["trial"]] for candidate in state["saved"]]
    assert min(trial["multiplications"] for trial in saved_trials if trial["risk"] <= 1) <= shown_multiplications


def test_finish_during_long_search_delivers_smaller_model(service, slow_job_fields):
    job_id = start_running_job(service, slow_job_fields | {"time_budget": 20_000, "tolerance": 1})
    wait_until(lambda: "best_multiplications" in service.http.get(f"/jobs/{job_id}").json()["progress"])
    assert CliRunner().invoke(main, ["jobs", "finish", job_id, "--url", service.url]).exit_code == 0
    job = service.wait_for_job(job_id, timeout=60)
    assert job["status"] == "succeeded"
    assert job["report"]["compressed"]["multiplications"] < job["report"]["original"]["multiplications"]
    assert "no external data" in assert_problem_response(
        service.http.get(f"/jobs/{job_id}/model_data"), 404, "not_found"
    )
