"""Start the worker: a preloaded forkserver, the periodic tasks, and Celery's thread pool."""

import logging
import os
import queue
import signal
import threading
import time
import uuid
import warnings

import click
from celery import signals

from swishpress.jobs.backend import Backend
from swishpress.jobs.disk import translate_startup_errors
from swishpress.jobs.json_logging import configure_json_logging
from swishpress.jobs.periodic import start_periodic_task
from swishpress.jobs.queue import TASK_NAME, get_queue_name
from swishpress.jobs.routing import CUDA_SERVING, SERVED_DEVICES
from swishpress.jobs.settings import Settings
from swishpress_worker.attempt import JobAttempt
from swishpress_worker.job_process import GpuInventory, GpuUnavailableError, probe_gpus, start_forkserver
from swishpress_worker.slots import SlotManager, WorkerSlot

_SWEEP_INTERVAL_SECONDS = 1.0
_SLOT_CLEANUP_INTERVAL_SECONDS = 60
_REPUBLISH_BATCH_SIZE = 100
_MAX_BACKOFF_SECONDS = 60
_logger = logging.getLogger("swishpress.worker")


class Worker:
    def __init__(self, backend: Backend, gpus: GpuInventory) -> None:
        self._backend = backend
        self._id = uuid.uuid4().hex
        with translate_startup_errors(backend.settings.data_dir):
            self._slot_manager = SlotManager(backend.settings, gpus.uuids)
        self._device = _select_device(gpus, self._slot_manager.slots, requires_gpu=backend.settings.require_gpu)
        self._served_devices = SERVED_DEVICES[self._device]
        self._shutdown_event = threading.Event()
        self._consecutive_failure_count = 0
        self._last_sweep_time = time.time()
        self._free_slots: queue.SimpleQueue[WorkerSlot] = queue.SimpleQueue()
        for slot in self._slot_manager.slots:
            self._free_slots.put(slot)

    def run_until_shutdown(self) -> None:
        celery = self._backend.queue.celery

        @celery.task(name=TASK_NAME)
        def run_next_job() -> None:
            self._run_next_job()

        # Any receiver of this signal stops Celery from configuring logging.
        signals.setup_logging.connect(lambda **_: None, weak=False)
        signals.worker_ready.connect(self._start_periodic_tasks)
        signals.task_received.connect(self._publish_replacement_if_busy)
        signals.worker_shutting_down.connect(lambda **_: self._shutdown_event.set(), weak=False)
        arguments = [
            "--quiet",
            "worker",
            f"--queues={','.join(map(get_queue_name, self._served_devices))}",
            # Prefork processes may not have children, and each job needs a child process that can be killed.
            "--pool=threads",
            f"--concurrency={len(self._slot_manager.slots)}",
            "--without-gossip",
            "--without-mingle",
            "--without-heartbeat",
        ]
        try:
            celery.worker_main(arguments)
        finally:
            self._backend.worker_registry.record_heartbeat(self._id, self._device, ttl_seconds=0)

    def _run_next_job(self) -> None:
        slot = self._free_slots.get()
        try:
            if self._shutdown_event.is_set():
                return
            job = self._backend.table.claim_next_job(self._served_devices)
            if job is None:
                return
            is_healthy = JobAttempt(self._backend, job, self._shutdown_event).run_in_slot(self._slot_manager, slot)
            self._consecutive_failure_count = 0 if is_healthy else self._consecutive_failure_count + 1
            # A faulty worker fails jobs quickly, so without a backoff it would claim most of the queue.
            failure_count = self._consecutive_failure_count
            backoff_seconds = min(max(0, failure_count - 1) ** 2, _MAX_BACKOFF_SECONDS)
            if backoff_seconds:
                _logger.warning("backing off for %d s after %d interrupted jobs", backoff_seconds, failure_count)
                self._shutdown_event.wait(backoff_seconds)
        finally:
            self._free_slots.put(slot)

    def _start_periodic_tasks(self, **_: object) -> None:
        # On SIGHUP, Celery would re-execute the worker and abandon its running jobs.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        _logger.info("ready: %d job(s) at a time, on %s", len(self._slot_manager.slots), self._device)
        start_periodic_task(self._send_heartbeat, self._backend.settings.lease_seconds / 3, self._shutdown_event)
        start_periodic_task(self._slot_manager.clear_free_slots, _SLOT_CLEANUP_INTERVAL_SECONDS, self._shutdown_event)
        start_periodic_task(self._requeue_stalled_jobs, _SWEEP_INTERVAL_SECONDS, self._shutdown_event)

    def _send_heartbeat(self) -> None:
        self._backend.worker_registry.record_heartbeat(self._id, self._device, self._backend.settings.lease_seconds)

    def _requeue_stalled_jobs(self) -> None:
        """Requeue jobs whose lease has expired, and republish jobs whose message the broker has lost."""
        backend = self._backend
        # Raises during a database outage, so that the delay below starts only once the database is back.
        backend.worker_registry.count_live_workers()
        # After an outage or a system suspend every lease has expired, so live workers get time to renew theirs.
        if time.time() - self._last_sweep_time > 3 * _SWEEP_INTERVAL_SECONDS:
            self._shutdown_event.wait(backend.settings.lease_seconds / 3)
        backend.notify_workers(backend.table.expire_leases())
        self._last_sweep_time = time.time()
        if not self._free_slots.empty():
            self._fill_empty_queues(_REPUBLISH_BATCH_SIZE)

    def _publish_replacement_if_busy(self, **_: object) -> None:
        """A busy worker prefetches one message. Publish another, so that an idle worker can start that job."""
        if self._free_slots.empty():
            self._fill_empty_queues(1)

    def _fill_empty_queues(self, max_message_count: int) -> None:
        for device in self._served_devices:
            if self._backend.queue.count_messages(device) == 0:
                self._backend.notify_workers(self._backend.table.list_queued_jobs(device, max_message_count))


def _select_device(gpus: GpuInventory, slots: list[WorkerSlot], *, requires_gpu: bool) -> str:
    if slots[0].gpu_index is not None:
        return CUDA_SERVING if gpus.has_cuda_provider else "cuda"
    cause = "other workers hold every GPU" if gpus.uuids else "torch finds no GPU"
    if requires_gpu:
        raise GpuUnavailableError(f"SWISHPRESS_REQUIRE_GPU is set, but {cause}.")
    if gpus.uuids:
        _logger.warning("This worker runs jobs on the CPU, since %s.", cause)
    return "cpu"


@click.command()
def main() -> None:
    configure_json_logging()
    # Celery's warning recommends a flag that this command does not have.
    warnings.filterwarnings("ignore", "You're running the worker with superuser privileges")
    # Celery reads its own variables, which may have been set for another project.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    backend = Backend(Settings())
    start_forkserver()
    Worker(backend, probe_gpus(backend.settings.job_memory_bytes)).run_until_shutdown()
