"""Service load tests: poll throughput, a large upload, job start latency, and backlog throughput.

Requires wrk and the servers that `bench.cluster` starts.
"""

import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import sqlalchemy as sa
from fastapi import FastAPI

from bench.cluster import Cluster, ManagedProcess, find_free_ports, read_metric, run_cluster
from bench.harness import read_memory_bytes
from bench.service import Service, create_http_client, run_service, wait_until
from bench.workloads import build_swish_mlp, sample_friedman_function, write_mlp_onnx
from swishpress.jobs.database import Database
from swishpress.jobs.schema import jobs
from swishpress.jobs.settings import Settings
from swishpress.reporting.text import format_table

_BACKLOG_JOB_COUNT = 40
_INSERT_BATCH_SIZE = 5000
_UPLOAD_BYTES = 10**9
# The baseline for poll throughput.
empty_app = FastAPI()


@empty_app.get("/")
async def get_empty_response() -> None:
    return None


def measure_requests_per_second(url: str) -> float:
    output = subprocess.check_output(["wrk", "--threads=1", "--connections=32", "--duration=3s", url], text=True)
    match = re.search(r"Requests/sec:\s*([\d.]+)", output)
    assert match and "Non-2xx" not in output, output
    return float(match[1])


def _fill_job_table(settings: Settings, template_job_id: str, total_count: int) -> None:
    """Insert copies of a job until the table has `total_count` rows."""
    database = Database(settings)
    (row,) = database.execute_statement(jobs.select().where(jobs.c.id == template_job_id))
    existing_count = database.execute_statement(sa.select(sa.func.count().label("count")).select_from(jobs))[0]["count"]
    template = {name: value for name, value in row.items() if name != "number"} | {"uploads_idle_since": None}
    for start in range(existing_count, total_count, _INSERT_BATCH_SIZE):
        indices = range(start, min(start + _INSERT_BATCH_SIZE, total_count))
        with database.engine.begin() as connection:
            connection.execute(jobs.insert(), [template | {"id": f"{index:032x}"} for index in indices])
    database.engine.dispose()


def _measure_empty_route(directory: Path) -> float:
    (port,) = find_free_ports(1)
    url = f"http://127.0.0.1:{port}"
    flags = [f"--app-dir={Path.cwd()}", f"--port={port}", "--no-access-log"]
    command = [sys.executable, "-m", "uvicorn", "bench.operations:empty_app", *flags]
    server = ManagedProcess(command, directory / "empty.log")
    server.start_process()
    try:
        with create_http_client(url) as http:
            wait_until(lambda: http.get("/").is_success)
        return measure_requests_per_second(url)
    finally:
        server.stop_process()


def measure_polling(
    service: Service, settings: Settings, job_fields: dict[str, Any], directory: Path
) -> dict[str, float]:
    job_id = service.run_job(**job_fields)["id"]
    results = {"empty route, requests/s": _measure_empty_route(directory)}
    for job_count in (100, 100_000):
        _fill_job_table(settings, job_id, job_count)
        results[f"polls/s with {job_count:,} jobs"] = measure_requests_per_second(f"{service.url}/jobs/{job_id}")
    return results


def measure_large_upload(service: Service, job_fields: dict[str, Any], directory: Path) -> dict[str, float]:
    """Measure a 1 GB upload's duration, and its effect on the API's poll latency and memory."""
    children = psutil.Process(service.process.pid).children()
    api_pid = next(child.pid for child in children if "swishpress_service" in child.cmdline())
    job_id = service.run_job(**job_fields)["id"]
    large_file = directory / "large"
    large_file.write_bytes(np.random.default_rng(0).bytes(_UPLOAD_BYTES))
    results = {}
    idle_period_ended = threading.Event()
    upload_ended = threading.Event()

    def measure_p99_milliseconds(stop_event: threading.Event) -> float:
        latencies = []
        while not stop_event.wait(0.002):
            latencies.append(service.http.get(f"/jobs/{job_id}").raise_for_status().elapsed.total_seconds())
        return 1000 * float(np.quantile(latencies, 0.99))

    def upload_large_file() -> None:
        form = ["-F", f"model=@{job_fields['model']}", "-F", f"dataset=@{large_file}"]
        start_time = time.perf_counter()
        subprocess.run(["curl", "-sf", "-o", "/dev/null", *form, f"{service.url}/compress"], check=False)
        results["1 GB upload, s"] = time.perf_counter() - start_time
        upload_ended.set()

    threading.Timer(4, idle_period_ended.set).start()
    results["p99 ms, idle"] = measure_p99_milliseconds(idle_period_ended)
    baseline_bytes = read_memory_bytes("VmRSS", api_pid)
    threading.Thread(target=upload_large_file).start()
    results["p99 ms, during the upload"] = measure_p99_milliseconds(upload_ended)
    assert service.http.get("/jobs?limit=1").json()["items"][0]["uploads"][1]["bytes"] == _UPLOAD_BYTES
    results["API memory increase during the upload, MB"] = (read_memory_bytes("VmHWM", api_pid) - baseline_bytes) / 1e6
    return results


def _get_seconds_since_creation(job: dict[str, Any], timestamp_field: str) -> float:
    return (datetime.fromisoformat(job[timestamp_field]) - datetime.fromisoformat(job["created_at"])).total_seconds()


def measure_job_overhead(service: Service, job_fields: dict[str, Any]) -> dict[str, float]:
    finished_jobs = [service.run_job(**job_fields) for _ in range(10)]
    queue_seconds = [_get_seconds_since_creation(job, "started_at") for job in finished_jobs]
    overhead_seconds = [
        _get_seconds_since_creation(job, "finished_at") - sum(job["report"]["seconds"].values())
        for job in finished_jobs
    ]
    return {
        "s to claim, worst of 10": max(queue_seconds),
        "s outside the job's own stages, median": statistics.median(overhead_seconds),
    }


def _get_cpu_seconds(server: ManagedProcess) -> float:
    parent = psutil.Process(server.process.pid)
    return sum(sum(process.cpu_times()[:4]) for process in (parent, *parent.children()))


def measure_backlog(cluster: Cluster, job_fields: dict[str, Any]) -> dict[str, float]:
    """Measure throughput with one and two workers, and the servers' CPU time per job with two."""
    _, service = cluster.start_api()
    results = {}
    for worker_count in (1, 2):
        workers = [cluster.start_worker(f"worker-{core}", cores=str(core)) for core in range(worker_count)]
        wait_until(lambda: read_metric(service, "swishpress_workers") == len(workers))  # noqa: B023
        # Warm up: SeaweedFS creates its volumes on the first write.
        service.run_job(**job_fields)
        database_cpu_start = _get_cpu_seconds(cluster.database)
        broker_cpu_start = _get_cpu_seconds(cluster.redis)
        start_time = time.perf_counter()
        job_ids = [service.post_job(**job_fields).json()["id"] for _ in range(_BACKLOG_JOB_COUNT)]
        for job_id in reversed(job_ids):
            assert service.wait_for_job(job_id)["status"] == "succeeded"
        jobs_per_second = _BACKLOG_JOB_COUNT / (time.perf_counter() - start_time)
        database_seconds_per_job = (_get_cpu_seconds(cluster.database) - database_cpu_start) / _BACKLOG_JOB_COUNT
        broker_seconds_per_job = (_get_cpu_seconds(cluster.redis) - broker_cpu_start) / _BACKLOG_JOB_COUNT
        results[f"jobs/s, {worker_count} one-core worker(s)"] = jobs_per_second
        for worker in workers:
            worker.stop_process(signal.SIGTERM)
    return results | {
        "database CPU ms per job": 1000 * database_seconds_per_job,
        "broker CPU ms per job": 1000 * broker_seconds_per_job,
        "workers per database core": 1 / database_seconds_per_job / (jobs_per_second / worker_count),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        data_dir = directory / "service"
        np.save(directory / "data.npy", sample_friedman_function(1000)[0])
        job_fields = {
            "model": write_mlp_onnx(build_swish_mlp(8, 48, 48, 48, 1), directory / "model.onnx"),
            "dataset": directory / "data.npy",
        }
        with run_service(data_dir) as service:
            results = measure_job_overhead(service, job_fields)
            results |= measure_large_upload(service, job_fields, directory)
            results |= measure_polling(service, Settings(data_dir=data_dir), job_fields, directory)
        with run_cluster() as running_cluster:
            results |= measure_backlog(running_cluster, job_fields)
    print(format_table(["", ""], list(results.items())))


if __name__ == "__main__":
    main()
