from concurrent.futures import ThreadPoolExecutor

import pytest

from swishpress import Options
from swishpress.jobs.schema import jobs
from swishpress.jobs.table import Lease, Submission, build_job_summary
from swishpress.progress import Progress

TUNING_PROGRESS = Progress(stage="tuning", fraction=0.5)


@pytest.fixture
def table(open_backend):
    """A table with one queued job, whose id is "a"."""
    table = open_backend().table
    table.create_job("a", Submission(Options(), []))
    return table


def get_job(table):
    return build_job_summary(table.get_rows(["a"])["a"])


def claim_lease(table):
    return Lease("a", table.claim_next_job(["auto"]).attempt)


def get_ids(rows):
    return [row["id"] for row in rows]


def test_claim_next_job_called_concurrently_succeeds_once(table):
    with ThreadPoolExecutor(8) as pool:
        claimed_jobs = [job for job in pool.map(table.claim_next_job, [["auto"]] * 16) if job is not None]
    assert len(claimed_jobs) == 1


def test_renew_lease_stores_best_multiplications_until_job_ends(table):
    lease = claim_lease(table)
    assert table.renew_lease(lease, TUNING_PROGRESS.model_copy(update={"best_multiplications": 3 * 10**9}))
    assert get_job(table).progress.best_multiplications == 3 * 10**9
    assert table.record_result(lease, None, None)
    assert get_job(table).progress.best_multiplications is None


def test_writes_with_expired_lease_have_no_effect(open_backend, table):
    stale_lease = claim_lease(table)
    assert table.expire_leases() == []
    open_backend().database.execute_statement(jobs.update().values(lease_until=0))
    assert get_ids(table.expire_leases()) == ["a"]
    current_lease = claim_lease(table)
    assert not table.renew_lease(stale_lease, TUNING_PROGRESS)
    assert not table.record_result(stale_lease, None, None)
    assert table.requeue_job(stale_lease) == table.record_interruption(stale_lease, "") == []
    assert table.record_result(current_lease, None, None)


def test_record_result_after_cancel_leaves_job_cancelled(table):
    lease = claim_lease(table)
    table.cancel_job("a")
    assert not table.record_result(lease, None, None)
    assert get_job(table).status == "cancelled"


def test_max_attempts_counts_interruptions_but_not_requeues(table):
    for _ in range(3):
        assert get_ids(table.requeue_job(claim_lease(table))) == ["a"]
    assert get_ids(table.record_interruption(claim_lease(table), "it died")) == ["a"]
    assert table.record_interruption(claim_lease(table), "it died") == []
    assert get_job(table).error.code == "worker_lost"
