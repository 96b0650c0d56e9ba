"""Periodic cleanup: expired uploads, checkpoints and results, orphaned files, and GPU jobs that no worker can run."""

import sqlalchemy as sa

from swishpress.jobs.backend import Backend
from swishpress.jobs.database import Now
from swishpress.jobs.disk import restore_reserve
from swishpress.jobs.routing import find_unserved_devices
from swishpress.jobs.schema import jobs, orphan_candidates
from swishpress.jobs.store import get_attempt_prefix, get_checkpoint_prefix, get_job_prefix, get_upload_prefix

# The number of jobs that each step handles in one run.
_BATCH_SIZE = 2000


def run_cleanup(backend: Backend) -> None:
    """Safe to interrupt, and to run from several processes concurrently."""
    if backend.settings.database_url is None:
        restore_reserve(backend.settings.data_dir)
    _delete_expired_working_files(backend)
    _delete_expired_jobs(backend)
    _delete_orphaned_files(backend)
    unserved_devices = find_unserved_devices(backend.worker_registry.list_recent_devices())
    if not backend.settings.wait_for_gpu:
        for device, failure in unserved_devices.items():
            backend.table.fail_queued_jobs(device, failure)


def _delete_expired_working_files(backend: Backend) -> None:
    """Delete the uploads and checkpoints of ended jobs, and the models that their reports do not list."""
    is_expired = jobs.c.uploads_idle_since <= Now() - backend.settings.keep_uploads_seconds
    query = sa.select(jobs.c.id, jobs.c.attempt, jobs.c.report.is_not(None).label("has_report")).where(is_expired)
    for row in backend.database.execute_statement(query.limit(_BATCH_SIZE)):
        backend.store.delete_prefix(get_upload_prefix(row["id"]))
        backend.store.delete_prefix(get_checkpoint_prefix(row["id"]))
        # A report lists only the models of the last attempt.
        last_unlisted_attempt = row["attempt"] - 1 if row["has_report"] else row["attempt"]
        for attempt in range(1, last_unlisted_attempt + 1):
            backend.store.delete_prefix(get_attempt_prefix(row["id"], attempt))
        backend.database.execute_statement(jobs.update().where(jobs.c.id == row["id"]).values(uploads_idle_since=None))


def _delete_expired_jobs(backend: Backend) -> None:
    retention_seconds = backend.settings.keep_results_seconds
    if retention_seconds is None:
        return
    is_expired = jobs.c.finished_at <= Now() - retention_seconds
    for row in backend.database.execute_statement(sa.select(jobs.c.id).where(is_expired).limit(_BATCH_SIZE)):
        backend.delete_job(row["id"])


def _delete_orphaned_files(backend: Backend) -> None:
    """Only job ids that this database recorded are checked, so a wrong `store_url` deletes no other service's files."""
    query = sa.select(orphan_candidates.c.job_id).where(orphan_candidates.c.due <= Now())
    for row in backend.database.execute_statement(query.limit(_BATCH_SIZE)):
        job_id = row["job_id"]
        if not backend.table.get_rows([job_id]):
            backend.store.delete_prefix(get_job_prefix(job_id))
        backend.database.execute_statement(orphan_candidates.delete().where(orphan_candidates.c.job_id == job_id))
