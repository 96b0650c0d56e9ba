"""Read job rows from the event loop.

Concurrent reads are batched into one query. That query starts after each of them was requested, so none is stale.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable

from swishpress.api.errors import Code, SwishpressError
from swishpress.jobs.database import Row
from swishpress.jobs.job import Status
from swishpress.jobs.table import JobTable

_MAX_BATCH_SIZE = 500
_MIN_POLL_INTERVAL_SECONDS = 0.02
_MAX_POLL_INTERVAL_SECONDS = 0.25
# Within those bounds, the poll interval is this fraction of the time waited so far.
_POLL_INTERVAL_FRACTION = 0.02
_WARNING_INTERVAL_SECONDS = 10
_logger = logging.getLogger("swishpress.api")


class BatchedJobReader:
    """Polling ends once `is_shutting_down` returns true, so waiters get a response before the server closes."""

    def __init__(self, table: JobTable, is_shutting_down: Callable[[], bool], max_waiter_count: int) -> None:
        self._table = table
        self._is_shutting_down = is_shutting_down
        self._max_waiter_count = max_waiter_count
        self._waiter_count = 0
        self._next_warning_time = 0.0
        self._pending_reads: list[tuple[str, asyncio.Future[Row | None]]] = []
        self._read_task: asyncio.Task[None] | None = None

    async def read_row(self, job_id: str, owner: str) -> Row:
        """Raises `not_found` if the job does not exist, or belongs to another owner."""
        row: Row | None = None
        if job_id.isascii() and job_id.isalnum():
            future = asyncio.get_running_loop().create_future()
            self._pending_reads.append((job_id, future))
            if self._read_task is None or self._read_task.done():
                self._read_task = asyncio.create_task(self._process_pending_reads())
            row = await future
        if row is None or row["owner"] != owner:
            raise SwishpressError(Code.NOT_FOUND, "There is no job with this id. GET /jobs lists yours.")
        return row

    async def _process_pending_reads(self) -> None:
        while self._pending_reads:
            batch = self._pending_reads[:_MAX_BATCH_SIZE]
            del self._pending_reads[:_MAX_BATCH_SIZE]
            try:
                rows = await asyncio.to_thread(self._table.get_rows, {job_id for job_id, _ in batch})
            except Exception as error:
                for _, future in batch:
                    if not future.cancelled():
                        future.set_exception(error)
            else:
                for job_id, future in batch:
                    if not future.cancelled():
                        future.set_result(rows.get(job_id))

    def has_waiter_capacity(self) -> bool:
        """Return whether another request may wait for a job. Each waiter holds a file descriptor."""
        if self._waiter_count < self._max_waiter_count:
            return True
        if time.monotonic() >= self._next_warning_time:
            self._next_warning_time = time.monotonic() + _WARNING_INTERVAL_SECONDS
            _logger.warning(
                "%d requests are waiting for jobs, so further requests get an immediate response. "
                "Raise the open file limit (ulimit -n), or add an API process.",
                self._waiter_count,
            )
        return False

    async def poll_row(self, row: Row, timeout: float) -> AsyncIterator[Row]:
        """Yield `row`, and then its current version periodically, until the job ends or `timeout` seconds pass."""
        start_time = time.monotonic()
        self._waiter_count += 1
        try:
            yield row
            while not Status(row["status"]).is_final and not self._is_shutting_down():
                elapsed = time.monotonic() - start_time
                if elapsed >= timeout:
                    return
                interval = max(_MIN_POLL_INTERVAL_SECONDS, elapsed * _POLL_INTERVAL_FRACTION)
                await asyncio.sleep(min(interval, _MAX_POLL_INTERVAL_SECONDS))
                row = await self.read_row(row["id"], row["owner"])
                yield row
        finally:
            self._waiter_count -= 1
