from swishpress import Options
from swishpress.jobs.table import Lease, Submission, build_job_summary


def enqueue_jobs(table, *job_ids, **options):
    """The first letter of each id is the job's owner."""
    for job_id in job_ids:
        table.create_job(job_id, Submission(Options(**options), [], owner=job_id[0]))


def test_claim_next_job_with_several_owners_follows_round_robin_positions(open_backend):
    table = open_backend().table
    job_ids = ["a1", "a2", "a3", "a4", "b1", "c1", "c2", "b2"]
    enqueue_jobs(table, *job_ids)
    started_ids = [table.claim_next_job(["auto"]).id]
    positions = {job_id: build_job_summary(row).position for job_id, row in table.get_rows(job_ids).items()}
    assert positions == {"a1": None, "b1": 1, "c1": 2, "a2": 3, "b2": 4, "c2": 5, "a3": 6, "a4": 7}
    for _ in job_ids[1:]:
        # Deleting a job must not reset its owner's position in the round.
        table.delete_job(started_ids[-1])
        started_ids.append(table.claim_next_job(["auto"]).id)
    assert started_ids == sorted(job_ids, key=lambda job_id: positions[job_id] or 0)


def test_claim_next_job_with_long_job_running_prefers_other_owner(open_backend):
    table = open_backend().table
    enqueue_jobs(table, "a1", "a2", "b1", "b2", "b3")
    assert table.claim_next_job(["auto"]).id == "a1"
    for short_job_id in ("b1", "b2", "b3"):
        assert table.claim_next_job(["auto"]).id == short_job_id
        table.record_result(Lease(short_job_id, 1), None, None)


def test_claim_next_job_on_cpu_worker_skips_gpu_job(open_backend):
    table = open_backend().table
    enqueue_jobs(table, "a1", device="cuda")
    enqueue_jobs(table, "a2")
    assert table.claim_next_job(["cpu", "auto"]).id == "a2"
    assert table.claim_next_job(["cpu", "auto"]) is None
