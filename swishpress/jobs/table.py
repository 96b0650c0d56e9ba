"""The job table, which is the source of truth for every job. Each state transition is one conditional UPDATE."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from swishpress.api.errors import Code
from swishpress.api.options import Options
from swishpress.api.report import Report
from swishpress.jobs.database import Database, Now, Row
from swishpress.jobs.job import Failure, JobSummary, Status, Upload, infer_job_kind
from swishpress.jobs.routing import get_job_device
from swishpress.jobs.scheduling import select_next_sequence_number, select_queue_positions
from swishpress.jobs.schema import jobs, orphan_candidates, owners, totals
from swishpress.jobs.settings import Settings
from swishpress.progress import Progress

_QUEUED_VALUES = {
    "status": Status.QUEUED,
    "stage": "queued",
    "fraction": 0,
    "best_multiplications": None,
    "lease_until": None,
}
_SELECT_JOBS_BY_ID = jobs.select().where(jobs.c.id.in_(sa.bindparam("ids", expanding=True)))
_QUEUE_POSITIONS = select_queue_positions()
_SELECT_POSITIONS_BY_ID = sa.select(_QUEUE_POSITIONS).where(
    _QUEUE_POSITIONS.c.id.in_(sa.bindparam("ids", expanding=True))
)
_IS_ACTIVE = jobs.c.status.in_([Status.QUEUED, Status.RUNNING])
# Longer than any upload, or any worker's last write, can take.
_ORPHAN_CHECK_DELAY_SECONDS = 6 * 3600


@dataclass(frozen=True)
class Submission:
    """A new job. `fingerprint` is the hash of the whole request, and is needed only with an `idempotency_key`."""

    options: Options
    uploads: list[Upload]
    owner: str = ""
    metadata: Mapping[str, str] | None = None
    webhook_url: str | None = None
    idempotency_key: str | None = None
    fingerprint: str | None = None


@dataclass(frozen=True)
class Lease:
    """A worker's exclusive right to update a job. A later claim, a cancellation or a deletion revokes it."""

    job_id: str
    attempt: int


def build_job_summary(row: Row) -> JobSummary:
    kind = infer_job_kind(upload["field"] for upload in row["uploads"])
    progress = {name: row[name] for name in Progress.model_fields}
    options = Options.model_validate(row["options"])
    explicit_names = row["explicit_options"]
    options = options.replace_explicit_names(
        options.dump_non_default_values() if explicit_names is None else explicit_names
    )
    return JobSummary.model_validate({**row, "kind": kind, "progress": progress, "options": options})


class JobTable:
    """Methods that requeue jobs return their rows, which the caller passes to `Backend.notify_workers`."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings

    def schedule_orphan_check(self, job_id: str) -> None:
        """Have cleanup delete the job's files later, unless the job has a row by then."""
        due = Now() + _ORPHAN_CHECK_DELAY_SECONDS
        self._database.execute_statement(
            self._database.build_upsert(orphan_candidates, {"job_id": job_id, "due": due}, due=due)
        )

    def create_job(self, job_id: str, submission: Submission) -> Row:
        """Raises IntegrityError if the owner has already used `submission.idempotency_key`."""
        submitted_values = {
            **vars(submission),
            "options": submission.options.model_dump(),
            "explicit_options": list(submission.options.dump_explicit_values()),
            "uploads": [upload.model_dump() for upload in submission.uploads],
            "metadata": dict(submission.metadata or {}),
            "device": get_job_device(submission.options),
        }
        insert = jobs.insert().values(
            id=job_id, attempt=0, losses=0, webhook_tries=0, created_at=Now(), **submitted_values, **_QUEUED_VALUES
        )
        with self._database.open_transaction() as connection:
            connection.execute(orphan_candidates.delete().where(orphan_candidates.c.job_id == job_id))
            row = dict(connection.execute(insert.returning(jobs)).mappings().one())
        return self._add_positions([row])[0]

    def get_rows(self, job_ids: Collection[str]) -> dict[str, Row]:
        rows = self._database.execute_statement(_SELECT_JOBS_BY_ID, ids=list(job_ids))
        return {row["id"]: row for row in self._add_positions(rows)}

    def find_by_idempotency_key(self, owner: str, idempotency_key: str) -> Row | None:
        query = jobs.select().where(jobs.c.owner == owner, jobs.c.idempotency_key == idempotency_key)
        return next(iter(self._add_positions(self._database.execute_statement(query))), None)

    def list_jobs(
        self, owner: str, status: Status | None, metadata: Mapping[str, str], cursor: int | None, limit: int
    ) -> tuple[list[Row], int | None]:
        """Return one page of rows, newest first and without reports, and the `cursor` of the next page."""
        query = sa.select(*(column for column in jobs.c if column is not jobs.c.report)).where(jobs.c.owner == owner)
        query = query.where(*(jobs.c.metadata[key].as_string() == value for key, value in metadata.items()))
        if status is not None:
            query = query.where(jobs.c.status == status)
        if cursor is not None:
            query = query.where(jobs.c.number < cursor)
        rows = self._database.execute_statement(query.order_by(jobs.c.number.desc()).limit(limit + 1))
        next_cursor = rows[limit - 1]["number"] if len(rows) > limit else None
        return self._add_positions(rows[:limit]), next_cursor

    def count_queued_jobs(self, owner: str) -> int:
        # Filtering by owner in SQL would scan all of the owner's jobs. Grouping scans only the queued ones.
        query = sa.select(jobs.c.owner, sa.func.count().label("count")).where(jobs.c.status == Status.QUEUED)
        return sum(
            row["count"]
            for row in self._database.execute_statement(query.group_by(jobs.c.owner))
            if row["owner"] == owner
        )

    def list_queued_jobs(self, device: str, limit: int) -> list[Row]:
        query = sa.select(jobs.c.id, jobs.c.device).where(jobs.c.status == Status.QUEUED, jobs.c.device == device)
        return self._database.execute_statement(query.order_by(jobs.c.number).limit(limit))

    def cancel_job(self, job_id: str) -> None:
        self._finalize_jobs((jobs.c.id == job_id) & _IS_ACTIVE, Status.CANCELLED)

    def request_finish(self, job_id: str) -> None:
        self._update_jobs((jobs.c.id == job_id) & _IS_ACTIVE, finish_requested=True)

    def delete_job(self, job_id: str) -> None:
        # A worker may still be writing the job's files.
        self.schedule_orphan_check(job_id)
        self._database.execute_statement(jobs.delete().where(jobs.c.id == job_id))

    def claim_next_job(self, devices: Collection[str]) -> JobSummary | None:
        """Start the first queued job that requests one of `devices`, as a new attempt."""
        positions = select_queue_positions(devices)
        while next_jobs := self._database.execute_statement(sa.select(positions.c.id).where(positions.c.position == 1)):
            claim = (
                jobs.update()
                .where(jobs.c.id == next_jobs[0]["id"], jobs.c.status == Status.QUEUED)
                .values(
                    status=Status.RUNNING,
                    stage="starting",
                    attempt=jobs.c.attempt + 1,
                    lease_until=Now() + self._settings.lease_seconds,
                    started_at=Now(),
                )
            )
            with self._database.open_transaction() as connection:
                row = connection.execute(claim.returning(jobs)).mappings().first()
                # There is no row if another worker claimed the job first.
                if row is not None:
                    last_turn = select_next_sequence_number()
                    owner_row = {"name": row["owner"], "last_turn": last_turn}
                    connection.execute(self._database.build_upsert(owners, owner_row, last_turn=last_turn))
                    return build_job_summary(dict(row))
        return None

    def renew_lease(self, lease: Lease, progress: Progress) -> Row | None:
        """Extend the lease and store `progress`. Return the job's row, or None if the lease was revoked."""
        lease_until = Now() + self._settings.lease_seconds
        return next(iter(self._update_jobs(_matches_lease(lease), lease_until=lease_until, **dict(progress))), None)

    def record_result(self, lease: Lease, error: Failure | None, report: Report | None) -> bool:
        """End the job, and return whether its row holds this attempt's result. Safe to retry after a lost response."""
        if self._finalize_jobs(_matches_lease(lease), Status.FAILED if error else Status.SUCCEEDED, error, report):
            return True
        row = self.get_rows([lease.job_id]).get(lease.job_id)
        return bool(row and row["attempt"] == lease.attempt and row["report"])

    def requeue_job(self, lease: Lease) -> list[Row]:
        """Requeue the job without counting an interruption, because its worker is shutting down."""
        return self._update_jobs(_matches_lease(lease), **_QUEUED_VALUES)

    def record_interruption(self, lease: Lease, cause: str) -> list[Row]:
        return self._requeue_or_fail(_matches_lease(lease), cause)

    def expire_leases(self) -> list[Row]:
        is_expired = (jobs.c.status == Status.RUNNING) & (jobs.c.lease_until < Now())
        return self._requeue_or_fail(is_expired, "its worker stopped responding")

    def fail_queued_jobs(self, device: str, error: Failure) -> None:
        self._finalize_jobs((jobs.c.status == Status.QUEUED) & (jobs.c.device == device), Status.FAILED, error)

    def _add_positions(self, rows: Sequence[Row]) -> list[Row]:
        """Add `position` to each queued row."""
        queued_ids = [row["id"] for row in rows if row["status"] == Status.QUEUED]
        if not queued_ids:
            return list(rows)
        positions = {
            row["id"]: row["position"]
            for row in self._database.execute_statement(_SELECT_POSITIONS_BY_ID, ids=queued_ids)
        }
        # A job with no position has started since its row was read, so it was at position 1.
        return [
            {**row, "position": positions.get(row["id"], 1)} if row["status"] == Status.QUEUED else row for row in rows
        ]

    def _requeue_or_fail(self, condition: sa.ColumnElement[bool], cause: str) -> list[Row]:
        """Count an interruption for each matching job, and fail those that reach `max_attempts`."""
        max_attempts = self._settings.max_attempts
        detail = (
            f"The job was interrupted {max_attempts} time(s), most recently because {cause}. If it ran out of memory, "
            "send fewer rows or give the worker more memory. Otherwise, submit the job again."
        )
        is_exhausted = jobs.c.losses + 1 >= max_attempts
        self._finalize_jobs(condition & is_exhausted, Status.FAILED, Failure(code=Code.WORKER_LOST, detail=detail))
        return self._update_jobs(condition & ~is_exhausted, losses=jobs.c.losses + 1, **_QUEUED_VALUES)

    def _update_jobs(self, condition: sa.ColumnElement[bool], **values: Any) -> list[Row]:
        return self._database.execute_statement(jobs.update().where(condition).values(values).returning(jobs))

    def _finalize_jobs(
        self,
        condition: sa.ColumnElement[bool],
        status: Status,
        error: Failure | None = None,
        report: Report | None = None,
    ) -> int:
        """Give the matching jobs their final `status`, and return their count. Every job ends through this method.

        The metric totals are updated in the same transaction, so each job is counted exactly once.
        """
        update = (
            jobs.update()
            .where(condition)
            .values(
                status=status,
                stage="done",
                fraction=1,
                best_multiplications=None,
                error=error.model_dump(mode="json") if error else None,
                report=report.model_dump_json() if report else None,
                lease_until=None,
                finished_at=Now(),
                uploads_idle_since=Now(),
                webhook_due=sa.case((jobs.c.webhook_url.is_not(None), Now())),
            )
        )
        with self._database.open_transaction() as connection:
            job_count = connection.execute(update).rowcount
            if job_count:
                # Sorted, so that concurrent transactions lock rows in the same order and cannot deadlock.
                for name, increment in sorted(_compute_increments(job_count, status, error, report).items()):
                    row = {"name": name, "value": increment}
                    connection.execute(self._database.build_upsert(totals, row, value=totals.c.value + increment))
        return job_count


def _compute_increments(
    job_count: int, status: Status, error: Failure | None, report: Report | None
) -> dict[str, float]:
    """Return the amount to add to each row of `totals`. A row's name is its metric and labels, separated by spaces."""
    increments: dict[str, float] = {f"ended {status} {error.code if error else ''}": job_count}
    if report:
        for stage, seconds in report.seconds.items():
            increments[f"seconds {stage}"] = seconds
            increments[f"runs {stage}"] = 1
    return increments


def _matches_lease(lease: Lease) -> sa.ColumnElement[bool]:
    return (jobs.c.id == lease.job_id) & (jobs.c.attempt == lease.attempt) & (jobs.c.status == Status.RUNNING)
