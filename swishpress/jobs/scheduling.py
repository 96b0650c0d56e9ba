"""The order in which queued jobs start: round robin between owners, and oldest first for each owner.

Within a round, the owner with the fewest running jobs goes first, so that one owner's long jobs cannot occupy every
worker. Ties go to the owner whose last job started earliest.
"""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from swishpress.jobs.job import Status
from swishpress.jobs.schema import jobs, owners


def select_queue_positions(devices: Collection[str] | None = None) -> sa.Subquery:
    """Select the `id` and 1-based `position` of every queued job, or of those that request one of `devices`."""
    running_counts = (
        sa.select(jobs.c.owner, sa.func.count().label("job_count"))
        .where(jobs.c.status == Status.RUNNING)
        .group_by(jobs.c.owner)
        .subquery()
    )
    owner_window: dict[str, Any] = {"partition_by": jobs.c.owner, "order_by": jobs.c.number}
    queued_jobs = (
        sa.select(
            jobs.c.id,
            jobs.c.owner,
            sa.func.row_number().over(**owner_window).label("round"),
            sa.func.first_value(jobs.c.number).over(**owner_window).label("oldest_number"),
        )
        .where(jobs.c.status == Status.QUEUED, sa.true() if devices is None else jobs.c.device.in_(devices))
        .subquery()
    )
    sort_keys = (
        queued_jobs.c.round,
        sa.func.coalesce(running_counts.c.job_count, 0),
        sa.func.coalesce(owners.c.last_turn, 0),
        queued_jobs.c.oldest_number,
    )
    return (
        sa.select(queued_jobs.c.id, sa.func.row_number().over(order_by=sort_keys).label("position"))
        .outerjoin(running_counts, running_counts.c.owner == queued_jobs.c.owner)
        .outerjoin(owners, owners.c.name == queued_jobs.c.owner)
        .subquery()
    )


def select_next_sequence_number() -> sa.ScalarSelect[int]:
    """Select the next value of `owners.last_turn`. It is a counter, because two jobs may start in one clock tick."""
    return sa.select(sa.func.coalesce(sa.func.max(owners.alias().c.last_turn), 0) + 1).scalar_subquery()
