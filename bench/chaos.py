"""Inject faults into a real cluster while it runs jobs, and check that each job ends exactly once, with its own result.

Five of the six clients submit small jobs, and the sixth submits 30-second searches. The database is behind PgBouncer.
Usage: python -m bench.chaos [JOBS [SEED]]. SEED fixes the order of the faults, but not their timing.
"""

import collections
import contextlib
import hashlib
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil

from bench.cluster import Cluster, ManagedProcess, read_metric, run_cluster
from bench.harness import compute_output_distance, predict_outputs
from bench.service import wait_until
from bench.workloads import build_swish_mlp, sample_friedman_function, write_mlp_onnx
from swishpress import Client
from swishpress.jobs.job import Job
from swishpress.jobs.queue import JobQueue
from swishpress.jobs.settings import Settings

_LEASE_SECONDS = 2
_CLIENT_COUNT = 6
# The mean interval between faults. Intervals are counted in jobs, so a slower machine gets about as many faults.
_JOBS_PER_FAULT = 12
# The interval between one search's end and the next one's submission.
_JOBS_PER_SEARCH = 25
_TOLERANCE = 0.2
_SEARCH_OPTIONS = {"goal": "smallest", "time_budget": 30}
# A worker logs this when an attempt resumes a checkpoint.
_RESUME_LOG_TEXT = "checkpoint of attempt"


class FaultInjector:
    """Starts an API and two workers on `cluster`. Each public fault method breaks one component and restores it."""

    def __init__(self, cluster: Cluster, seed: int) -> None:
        self._cluster = cluster
        self._rng = random.Random(seed)
        cluster.use_new_database_behind_pgbouncer()
        # max_attempts is high enough that every job must succeed.
        cluster.settings |= {"lease_seconds": _LEASE_SECONDS, "max_attempts": 50}
        self._api, self.service = cluster.start_api("chaos-api")
        self._workers = [cluster.start_worker(f"chaos-worker-{index}") for index in range(2)]
        self._queue = JobQueue(Settings(broker_url=str(cluster.settings["broker_url"])))
        self.fault_counts: collections.Counter[str] = collections.Counter()
        wait_until(lambda: read_metric(self.service, "swishpress_workers") == len(self._workers))

    def _find_running_job(self) -> tuple[ManagedProcess, psutil.Process] | None:
        """Return a random busy worker and its job's process, or None if all workers are idle."""
        # Without this check, a crashed process would surface as a timeout in the caller.
        crashed = [child.log_path.stem for child in (self._api, *self._workers) if child.process.poll() is not None]
        assert not crashed, f"{crashed} exited without being killed"
        for worker in self._rng.sample(self._workers, len(self._workers)):
            with contextlib.suppress(psutil.Error):
                for forkserver in psutil.Process(worker.process.pid).children():
                    for job_process in forkserver.children():
                        return worker, job_process
        return None

    def _wait_for_busy_worker(self) -> ManagedProcess:
        worker, _ = wait_until(self._find_running_job)
        return worker

    def kill_api(self) -> None:
        self._api.restart_process()

    def kill_worker(self) -> None:
        self._wait_for_busy_worker().restart_process()

    def terminate_worker(self) -> None:
        self._wait_for_busy_worker().restart_process(signal.SIGTERM)

    def kill_job(self) -> None:
        _, job_process = wait_until(self._find_running_job)
        with contextlib.suppress(psutil.NoSuchProcess):
            job_process.kill()

    def freeze_worker(self) -> None:
        process = self._wait_for_busy_worker().process
        process.send_signal(signal.SIGSTOP)
        time.sleep(_LEASE_SECONDS + 1.5)
        process.send_signal(signal.SIGCONT)

    def kill_redis(self) -> None:
        """Persistence is disabled, so this also discards all queued messages."""
        self._cluster.redis.restart_process()

    def restart_database(self) -> None:
        # SIGQUIT is PostgreSQL's immediate shutdown, after which it runs crash recovery.
        self._cluster.database.restart_process(signal.SIGQUIT)

    def restart_store(self) -> None:
        self._cluster.store.restart_process()

    def restart_gateway(self) -> None:
        self._cluster.gateway.restart_process()

    def publish_duplicate_messages(self) -> None:
        wait_until(self._try_publishing_duplicates)

    def _try_publishing_duplicates(self) -> bool:
        with contextlib.suppress(Exception):
            for _ in range(20):
                self._queue.publish_message("auto")
            return True
        return False

    def inject_round(self, wait_for_jobs: Callable[[int], None], *, quick: bool) -> None:
        """Inject each fault once, in random order. `quick` skips the pauses and the faults with slow recovery."""
        faults = [
            self.kill_api,
            self.kill_worker,
            self.kill_job,
            self.freeze_worker,
            self.kill_redis,
            self.restart_database,
            self.restart_gateway,
            self.publish_duplicate_messages,
        ]
        if not quick:
            faults += [self.terminate_worker, self.restart_store]
        for inject_fault in self._rng.sample(faults, len(faults)):
            if not quick:
                wait_for_jobs(self._rng.randrange(2 * _JOBS_PER_FAULT))
            inject_fault()
            self.fault_counts[inject_fault.__name__] += 1

    def count_resumed_attempts(self) -> int:
        return sum(worker.log_path.read_text().count(_RESUME_LOG_TEXT) for worker in self._workers)


def run_chaos_test(cluster: Cluster, min_job_count: int, seed: int, *, quick: bool = False) -> dict[str, int]:
    """Submit jobs until the minimum job count is reached and the current round of faults is complete.

    Return counts of the jobs and faults. Raise `AssertionError` if a job is lost, duplicated or corrupted.
    """
    injector = FaultInjector(cluster, seed)
    stop_requested = threading.Event()
    x, _ = sample_friedman_function(400)
    submitted_ids: list[str] = []
    client_futures: list[Future[list[Job]]] = []

    def has_client_exited() -> bool:
        return any(future.done() for future in client_futures)

    def wait_for_jobs(job_count: int) -> None:
        target_count = len(submitted_ids) + job_count
        wait_until(lambda: len(submitted_ids) >= target_count or stop_requested.is_set() or has_client_exited(), 600)

    def run_client(client_index: int) -> list[Job]:
        is_search_client = client_index == 0 and not quick
        options: dict[str, Any] = _SEARCH_OPTIONS if is_search_client else {"step_budget": 0}
        hidden_widths = (96, 96, 96) if is_search_client else (24, 24)
        jobs = []
        while not stop_requested.is_set():
            # Each job gets new random weights, so that a download of another job's result is detected.
            model_path = write_mlp_onnx(
                build_swish_mlp(8, *hidden_widths, 1), cluster.directory / f"model-{client_index}.onnx"
            )
            job = client.submit(model_path, x, tolerance=_TOLERANCE, **options)
            submitted_ids.append(job.id)
            job = client.wait(job, timeout=600)
            result_path = client.download(job, cluster.directory / f"result-{client_index}.onnx")
            _assert_result_matches_model(result_path, model_path, x)
            assert client.get(job) == job, f"job {job.id} changed after it ended"
            jobs.append(job)
            if is_search_client:
                wait_for_jobs(_JOBS_PER_SEARCH)
        return jobs

    with Client(injector.service.url, retry_timeout=120) as client, ThreadPoolExecutor(_CLIENT_COUNT) as pool:
        client_futures += [pool.submit(run_client, client_index) for client_index in range(_CLIENT_COUNT)]
        try:
            while not has_client_exited() and (not injector.fault_counts or len(submitted_ids) < min_job_count):
                injector.inject_round(wait_for_jobs, quick=quick)
        finally:
            stop_requested.set()
        finished_jobs = [job for future in client_futures for job in future.result()]
        stored_ids = [job.id for job in client.list()]
    assert sorted(stored_ids) == sorted(submitted_ids), "a job was lost, or a retried request created a duplicate"
    assert read_metric(injector.service, "swishpress_jobs_ended_total") == len(stored_ids), (
        "a job did not end exactly once"
    )
    search_jobs = [job for job in finished_jobs if job.options.goal == "smallest"]
    return {
        "jobs": len(stored_ids),
        "jobs tried again": sum(job.attempt > 1 for job in finished_jobs),
        "searches": len(search_jobs),
        "searches tried again": sum(job.attempt > 1 for job in search_jobs),
        "attempts resumed from a checkpoint": injector.count_resumed_attempts(),
        **injector.fault_counts,
    }


def _assert_result_matches_model(result_path: Path, model_path: Path, x: np.ndarray) -> None:
    """Check the result's source hash and outputs. The client has already checked its own hash against the report."""
    model = model_path.read_bytes()
    metadata = {entry.key: entry.value for entry in onnx.load(result_path).metadata_props}
    assert metadata["swishpress.source_sha256"] == hashlib.sha256(model).hexdigest(), "the result is of another model"
    assert (
        compute_output_distance(predict_outputs(result_path.read_bytes(), x), predict_outputs(model, x))
        < 2 * _TOLERANCE
    )


def main(min_job_count: int = 1000, seed: int = 0) -> None:
    with run_cluster() as running_cluster:
        for name, count in run_chaos_test(running_cluster, min_job_count, seed).items():
            print(f"{name.replace('_', ' ')}: {count}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
