"""Track live workers by their heartbeats."""

import socket
from collections import Counter

import sqlalchemy as sa

from swishpress.jobs.database import Database, Now
from swishpress.jobs.schema import workers

# How long a worker's row outlives its last heartbeat. A `device=cuda` job waits this long for a GPU worker to return.
_RETENTION_SECONDS = 900


class WorkerRegistry:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record_heartbeat(self, worker_id: str, device: str, ttl_seconds: float) -> None:
        alive_until = Now() + ttl_seconds
        row = {"id": worker_id, "device": device, "host": socket.gethostname(), "alive_until": alive_until}
        self._database.execute_statement(self._database.build_upsert(workers, row, alive_until=alive_until))

    def count_live_workers(self, *, this_host_only: bool = False) -> Counter[str]:
        """Count the workers whose heartbeat has not expired, by device."""
        query = sa.select(workers.c.device).where(workers.c.alive_until > Now())
        if this_host_only:
            query = query.where(workers.c.host == socket.gethostname())
        return Counter(row["device"] for row in self._database.execute_statement(query))

    def list_recent_devices(self) -> set[str]:
        """Delete the workers that are past the retention period, and return the devices of the rest."""
        self._database.execute_statement(workers.delete().where(workers.c.alive_until < Now() - _RETENTION_SECONDS))
        return {row["device"] for row in self._database.execute_statement(sa.select(workers.c.device))}
