"""One attempt at one job: renew its lease, run it in a child process, and record its result."""

import contextlib
import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from obstore.exceptions import BaseError as StoreError
from sqlalchemy.exc import DBAPIError

from swishpress.api.errors import Code, SwishpressError, is_out_of_space
from swishpress.jobs.backend import Backend
from swishpress.jobs.database import OUTAGE_TIMEOUT_SECONDS
from swishpress.jobs.job import STORAGE_FULL_FAILURE, Failure, JobSummary
from swishpress.jobs.periodic import start_periodic_task
from swishpress.jobs.retry import call_with_retries
from swishpress.jobs.store import get_attempt_prefix, get_candidate_key, get_external_data_key, get_upload_key
from swishpress.jobs.table import Lease
from swishpress_worker.checkpoints import CheckpointSync
from swishpress_worker.job_process import JobProcess, JobProcessDiedError
from swishpress_worker.messages import JobRequest, JobResult
from swishpress_worker.slots import SlotManager, WorkerSlot

_HEARTBEAT_SECONDS = 0.25
_MAX_RETRY_DELAY_SECONDS = 0.5
_CHECKPOINT_POLL_SECONDS = 0.5
# File I/O and hashing are outside `time_budget`, so the deadline is extended by the inputs' size at this rate.
_MIN_IO_BYTES_PER_SECOND = 5e6


class _AttemptAbortedError(Exception):
    """The worker is shutting down, or the attempt's lease was revoked."""


class JobAttempt:
    def __init__(self, backend: Backend, job: JobSummary, shutdown_event: threading.Event) -> None:
        self._backend = backend
        self._job = job
        self._shutdown_event = shutdown_event
        self._lease = Lease(job.id, job.attempt)
        self._progress = job.progress
        self._is_lease_revoked = False
        self._finish_requested = job.finish_requested
        self._logger = logging.LoggerAdapter(
            logging.getLogger("swishpress.worker"), {"job_id": job.id, "attempt": job.attempt}
        )

    def run_in_slot(self, slot_manager: SlotManager, slot: WorkerSlot) -> bool:
        """Return False after a failure that may be caused by this worker and not by the job."""
        backend = self._backend
        self._logger.info("started")
        stop_renewal = threading.Event()
        # In a separate thread, so that the lease does not expire during a long download.
        start_periodic_task(self._renew_lease, _HEARTBEAT_SECONDS, stop_renewal, delay_first_run=True)
        try:
            request = self._build_request(slot_manager, slot)
            checkpoints = CheckpointSync(backend.store, self._lease, request.checkpoint_path)
            result = self._execute_request(request, checkpoints)
            self._record_result(result, checkpoints)
            return result.error is None or result.error.code != Code.STORAGE_FULL
        except _AttemptAbortedError:
            self._logger.info("aborted: %s", "lease revoked" if self._is_lease_revoked else "worker shutting down")
            backend.notify_workers(backend.table.requeue_job(self._lease))
            return True
        except Exception as error:
            # Deleting a job revokes its lease and then removes its files, possibly since the last renewal.
            if backend.table.renew_lease(self._lease, self._progress) is None:
                self._logger.info("aborted: lease revoked")
                return True
            self._record_interruption(error)
            return False
        finally:
            stop_renewal.set()

    def _record_interruption(self, error: Exception) -> None:
        if isinstance(error, JobProcessDiedError):
            self._logger.warning("interrupted: %s", error)
            cause = str(error)
        else:
            self._logger.error("interrupted", exc_info=error)
            cause = "its worker could not read or store its files"
        self._backend.notify_workers(self._backend.table.record_interruption(self._lease, cause))

    def _renew_lease(self) -> None:
        row = self._backend.table.renew_lease(self._lease, self._progress)
        self._is_lease_revoked = row is None
        self._finish_requested = row is not None and row["finish_requested"]

    def _build_request(self, slot_manager: SlotManager, slot: WorkerSlot) -> JobRequest:
        allocation = slot_manager.allocate_resources(slot)
        trains_on_gpu = self._job.kind == "compress" and self._job.options.device != "cpu"
        gpu_index = slot.gpu_index if trains_on_gpu or self._job.options.serving_device == "cuda" else None
        # CUDA maps far more memory than it uses, so a GPU job has no limit unless the operator sets one.
        default_memory_limit = allocation.memory_bytes if gpu_index is None else None
        return JobRequest(
            working_directory=slot.working_directory,
            kind=self._job.kind,
            uploads=self._job.uploads,
            options=self._job.options,
            cpus=allocation.cpus,
            thread_count=allocation.thread_count,
            gpu_index=gpu_index,
            memory_limit_bytes=self._backend.settings.job_memory_bytes or default_memory_limit,
        )

    def _execute_request(self, request: JobRequest, checkpoints: CheckpointSync) -> JobResult:
        try:
            request.working_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._retry_during_outage(lambda: self._download_inputs(request, checkpoints))
            with self._sync_checkpoints(checkpoints):
                result = self._run_job_process(request)
            # The models are stored before the row is updated, so that a finished job always has its files.
            self._retry_during_outage(lambda: self._upload_models(request, result))
        except JobProcessDiedError:
            # A signal to the process group may reach the job's process slightly before the worker.
            self._shutdown_event.wait(_HEARTBEAT_SECONDS)
            self._raise_if_aborted()
            raise
        except SwishpressError as error:
            return JobResult(error=Failure(code=error.code, detail=error.detail))
        except (OSError, StoreError) as error:
            if not is_out_of_space(error):
                raise
            self._delete_uploaded_models()
            return JobResult(error=STORAGE_FULL_FAILURE)
        finally:
            shutil.rmtree(request.working_directory, ignore_errors=True)
        return result

    def _download_inputs(self, request: JobRequest, checkpoints: CheckpointSync) -> None:
        for index, upload in enumerate(self._job.uploads):
            if upload.uri:
                chunks = self._backend.sources.read_object(upload.uri, upload.etag)
            else:
                chunks = self._backend.store.read_object(get_upload_key(self._job.id, index))
            self._write_chunks(chunks, request.get_upload_path(index))
        if source_attempt := checkpoints.download_latest(self._write_chunks):
            self._logger.info("resuming from the checkpoint of attempt %d", source_attempt)

    def _write_chunks(self, chunks: Iterable[bytes], path: Path) -> None:
        with path.open("wb") as file:
            for chunk in chunks:
                self._raise_if_aborted()
                file.write(chunk)

    @contextlib.contextmanager
    def _sync_checkpoints(self, checkpoints: CheckpointSync) -> Iterator[None]:
        """Upload each new checkpoint in the background, and the last one if the search is interrupted."""
        stop_event = threading.Event()
        start_periodic_task(checkpoints.upload_if_changed, _CHECKPOINT_POLL_SECONDS, stop_event, delay_first_run=True)
        try:
            yield
        except (_AttemptAbortedError, JobProcessDiedError):
            try:
                if not self._is_lease_revoked:
                    checkpoints.upload_if_changed()
            except (OSError, StoreError) as error:
                self._logger.warning("could not upload the last checkpoint: %s", error)
            raise
        finally:
            stop_event.set()

    def _upload_models(self, request: JobRequest, result: JobResult) -> None:
        job = self._job
        store = self._backend.store
        for index, candidate in enumerate(result.report.candidates if result.report else ()):
            store.write_object(get_candidate_key(job.id, job.attempt, index), request.get_candidate_path(index))
            if candidate.side_file:
                key = get_external_data_key(job.id, job.attempt, index)
                store.write_object(key, request.get_external_data_path(index))

    def _delete_uploaded_models(self) -> None:
        self._backend.store.delete_prefix(get_attempt_prefix(self._job.id, self._job.attempt))

    def _run_job_process(self, request: JobRequest) -> JobResult:
        io_seconds = sum(upload.bytes for upload in self._job.uploads) / _MIN_IO_BYTES_PER_SECOND
        settings = self._backend.settings
        # A verify job has no `time_budget`, so it gets the largest that a search may have.
        is_verification = self._job.kind == "verify"
        time_budget = settings.max_time_budget if is_verification else self._job.options.time_budget
        timeout = time_budget + settings.grace_seconds + io_seconds
        deadline = time.monotonic() + timeout
        with JobProcess(request) as process:
            while time.monotonic() < deadline:
                if self._shutdown_event.is_set():
                    process.suspend_search()
                self._raise_if_aborted()
                if self._finish_requested:
                    process.request_finish()
                message = process.receive_message(_HEARTBEAT_SECONDS / 2)
                if isinstance(message, JobResult):
                    return message
                self._progress = message or self._progress
        remedy = "Send fewer rows" if is_verification else "Raise time_budget, or send less data"
        raise SwishpressError(Code.LIMIT_EXCEEDED, f"The job was stopped after {timeout:.0f} s. {remedy}.")

    def _record_result(self, result: JobResult, checkpoints: CheckpointSync) -> None:
        if result.traceback:
            self._logger.error("crashed: %s", result.traceback)
        table = self._backend.table
        if self._retry_during_outage(lambda: table.record_result(self._lease, result.error, result.report)):
            self._logger.info("ended: %s", result.error.code if result.error else "succeeded")
            # If this fails, the periodic cleanup deletes them.
            with contextlib.suppress(OSError, StoreError):
                checkpoints.delete_all()
        else:
            self._delete_uploaded_models()

    def _raise_if_aborted(self) -> None:
        if self._shutdown_event.is_set() or self._is_lease_revoked:
            raise _AttemptAbortedError

    def _retry_during_outage[T](self, function: Callable[[], T]) -> T:
        """Retry database and store errors, so that an outage does not count against the job's `max_attempts`."""

        def wait_unless_aborted(seconds: float) -> None:
            self._shutdown_event.wait(seconds)
            self._raise_if_aborted()

        return call_with_retries(
            function,
            is_retryable=lambda error: isinstance(error, DBAPIError | StoreError) and not is_out_of_space(error),
            timeout=OUTAGE_TIMEOUT_SECONDS,
            max_delay=_MAX_RETRY_DELAY_SECONDS,
            on_retry=lambda error: self._logger.warning("waiting for the database or store: %s", error),
            sleep=wait_unless_aborted,
        )
