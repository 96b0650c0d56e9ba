"""The connections that every service process holds: the database, the object store and the broker."""

import logging
from collections.abc import Iterable

from sqlalchemy.exc import OperationalError

from swishpress.jobs.database import Database, Row
from swishpress.jobs.disk import release_reserve, translate_startup_errors
from swishpress.jobs.queue import JobQueue
from swishpress.jobs.settings import Settings
from swishpress.jobs.sources import S3Sources
from swishpress.jobs.store import ObjectStore, get_job_prefix
from swishpress.jobs.table import JobTable
from swishpress.jobs.worker_registry import WorkerRegistry

_logger = logging.getLogger("swishpress")


class Backend:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        with translate_startup_errors(settings.data_dir, OperationalError):
            self.database = Database(settings)
            self.store = ObjectStore(settings)
        self.table = JobTable(self.database, settings)
        self.worker_registry = WorkerRegistry(self.database)
        self.sources = S3Sources(settings)
        self.queue = JobQueue(settings)

    def notify_workers(self, rows: Iterable[Row]) -> None:
        """Publish a message for each committed job. If the broker is down, a worker's sweep publishes it later."""
        for row in rows:
            try:
                self.queue.publish_message(row["device"])
            except Exception as error:
                _logger.warning(
                    "Could not publish to the broker; the job stays queued: %s", error, extra={"job_id": row["id"]}
                )
                return

    def delete_job(self, job_id: str) -> None:
        """Cancel the job and delete its files. The row is deleted last, so that a partial failure can be retried."""
        release_reserve(self.settings.data_dir)
        self.table.cancel_job(job_id)
        self.store.delete_prefix(get_job_prefix(job_id))
        self.table.delete_job(job_id)
