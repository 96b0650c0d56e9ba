from pathlib import Path

from swishpress import Options
from swishpress.jobs.cleanup import run_cleanup
from swishpress.jobs.job import Failure
from swishpress.jobs.schema import jobs
from swishpress.jobs.store import get_candidate_key, get_checkpoint_key, get_upload_key
from swishpress.jobs.table import Lease, Submission


def list_stored_files(data_directory):
    root = data_directory / "store/jobs"
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


def test_run_cleanup_deletes_only_expired_and_orphaned_files(open_backend, tmp_path, monkeypatch):
    backend = open_backend()
    table = backend.table
    table.create_job("a", Submission(Options(), []))
    monkeypatch.setattr("swishpress.jobs.table._ORPHAN_CHECK_DELAY_SECONDS", 0)
    for job_id in ("a", "orphan"):
        table.schedule_orphan_check(job_id)
    for job_id in ("a", "orphan", "foreign"):
        backend.store.write_object(get_upload_key(job_id, 0), Path(__file__))
    backend.store.write_object(get_candidate_key("a", 1, 0), Path(__file__))
    run_cleanup(open_backend(keep_uploads_seconds=0))
    assert list_stored_files(tmp_path) == ["a/attempts/1/0.onnx", "a/uploads/0", "foreign/uploads/0"]

    lease = Lease("a", table.claim_next_job(["auto"]).attempt)
    table.record_result(lease, Failure(code="no_gain", detail=""), None)
    backend.store.write_object(get_checkpoint_key("a", 1), Path(__file__))
    run_cleanup(backend)
    assert len(list_stored_files(tmp_path)) == 4
    run_cleanup(open_backend(keep_uploads_seconds=0, keep_results_seconds=3600))
    assert list_stored_files(tmp_path) == ["foreign/uploads/0"]
    assert table.get_rows(["a"])["a"]["status"] == "failed"

    backend.database.execute_statement(jobs.update().values(finished_at=jobs.c.finished_at - 3601))
    run_cleanup(open_backend(keep_results_seconds=3600))
    assert not table.get_rows(["a"])


def test_run_cleanup_without_recent_gpu_worker_fails_gpu_job(open_backend):
    backend = open_backend()
    backend.table.create_job("a", Submission(Options(device="cuda"), []))
    backend.worker_registry.record_heartbeat("worker", "cuda", ttl_seconds=-60)
    run_cleanup(backend)
    assert backend.table.get_rows(["a"])["a"]["status"] == "queued"
    backend.worker_registry.record_heartbeat("worker", "cuda", ttl_seconds=-1000)
    run_cleanup(backend)
    assert backend.table.get_rows(["a"])["a"]["error"]["code"] == "device_unavailable"
