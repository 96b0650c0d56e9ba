import tempfile
import threading

import pytest

from swishpress import Options
from swishpress.jobs.backend import Backend
from swishpress.jobs.job import Upload
from swishpress.jobs.settings import Settings
from swishpress.jobs.table import Submission
from swishpress_worker import attempt
from swishpress_worker.slots import SlotManager


@pytest.fixture
def backend(tmp_path, monkeypatch):
    """A backend with one queued job, "a", whose upload is not in the store."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    # The attempt must not depend on a heartbeat to learn that its job was deleted.
    monkeypatch.setattr(attempt, "_HEARTBEAT_SECONDS", 3600)
    backend = Backend(Settings(data_dir=tmp_path, broker_url="memory://"))
    backend.table.create_job("a", Submission(Options(), [Upload(field="model", name="model.onnx", bytes=1)]))
    yield backend
    backend.database.engine.dispose()


def run_attempt(backend, job):
    """Return False if the attempt counts toward the worker's backoff."""
    slot_manager = SlotManager(backend.settings, [])
    return attempt.JobAttempt(backend, job, threading.Event()).run_in_slot(slot_manager, slot_manager.slots[0])


def test_attempt_at_job_deleted_after_claim_causes_no_backoff(backend, caplog):
    job = backend.table.claim_next_job(["auto"])
    backend.delete_job("a")
    assert run_attempt(backend, job)
    assert "interrupted" not in caplog.messages


def test_attempt_at_running_job_with_unreadable_upload_causes_backoff(backend):
    assert not run_attempt(backend, backend.table.claim_next_job(["auto"]))
    row = backend.table.get_rows(["a"])["a"]
    assert (row["status"], row["losses"]) == ("queued", 1)
