import pytest

from swishpress import Options
from swishpress.jobs.cleanup import run_cleanup
from swishpress.jobs.routing import CUDA_SERVING, SERVED_DEVICES
from swishpress.jobs.table import Submission
from swishpress_service.metrics import MetricsCollector

JOB_OPTIONS = {"plain": Options(), "training": Options(device="cuda"), "serving": Options(serving_device="cuda")}
WORKER_JOBS = [("cpu", {"plain"}), ("cuda", {"plain", "training"}), (CUDA_SERVING, set(JOB_OPTIONS))]


def create_jobs(backend):
    for job_id, options in JOB_OPTIONS.items():
        backend.table.create_job(job_id, Submission(options, []))
    return backend


def list_queued_ids(backend):
    return {job_id for job_id, row in backend.table.get_rows(JOB_OPTIONS).items() if row["status"] == "queued"}


@pytest.mark.parametrize(("worker_device", "expected_ids"), WORKER_JOBS)
def test_claim_next_job_returns_only_jobs_that_worker_serves(open_backend, worker_device, expected_ids):
    table = create_jobs(open_backend()).table
    assert {job.id for job in iter(lambda: table.claim_next_job(SERVED_DEVICES[worker_device]), None)} == expected_ids


@pytest.mark.parametrize(("worker_device", "expected_ids"), WORKER_JOBS)
def test_run_cleanup_fails_only_jobs_that_no_worker_serves(open_backend, worker_device, expected_ids):
    backend = create_jobs(open_backend())
    backend.worker_registry.record_heartbeat("worker", worker_device, ttl_seconds=60)
    run_cleanup(backend)
    assert list_queued_ids(backend) == expected_ids


def test_wait_for_gpu_keeps_jobs_queued_and_counts_them_by_device(open_backend, tmp_path):
    backend = create_jobs(open_backend(wait_for_gpu=True, broker_url=f"redis+socket://{tmp_path}/unused.sock"))
    run_cleanup(backend)
    (depth,) = [metric for metric in MetricsCollector(backend).collect() if metric.name == "swishpress_queue_depth"]
    job_counts = {sample.labels["device"]: sample.value for sample in depth.samples}
    assert job_counts == {"auto": 1, "cpu": 0, "cuda": 1, "cuda-ort": 1}
