"""The database tables. A change here needs a migration."""

import sqlalchemy as sa

metadata = sa.MetaData()
jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("id", sa.String(32), nullable=False, unique=True),
    # The owner of the API key that submitted the job. Empty if the service has no keys.
    sa.Column("owner", sa.String(64), nullable=False),
    sa.Column("status", sa.String(16), nullable=False),
    sa.Column("stage", sa.String(16), nullable=False),
    sa.Column("fraction", sa.Double, nullable=False),
    sa.Column("best_multiplications", sa.BigInteger),
    sa.Column("device", sa.String(8), nullable=False),
    sa.Column("options", sa.JSON, nullable=False),
    # The names of the options that the caller set. Null for a job from an earlier release.
    sa.Column("explicit_options", sa.JSON),
    sa.Column("uploads", sa.JSON, nullable=False),
    sa.Column("metadata", sa.JSON, nullable=False),
    sa.Column("error", sa.JSON),
    # JSON, stored as text so that queries which do not need the report do not parse it.
    sa.Column("report", sa.Text),
    sa.Column("idempotency_key", sa.String(255)),
    sa.Column("fingerprint", sa.String(64)),
    sa.Column("webhook_url", sa.Text),
    sa.Column("webhook_tries", sa.Integer, nullable=False),
    # Incremented by each claim. A worker's write applies only if it has the current value.
    sa.Column("attempt", sa.Integer, nullable=False),
    # The number of interruptions: times that the job lost its worker or its process.
    sa.Column("losses", sa.Integer, nullable=False),
    sa.Column("finish_requested", sa.Boolean, nullable=False, server_default=sa.false()),
    # Times are Unix seconds, from the database's clock.
    sa.Column("lease_until", sa.Double),
    sa.Column("webhook_due", sa.Double, index=True),
    sa.Column("uploads_idle_since", sa.Double, index=True),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("started_at", sa.Double),
    sa.Column("finished_at", sa.Double, index=True),
    sa.UniqueConstraint("owner", "idempotency_key", name="jobs_by_idempotency_key"),
    sa.Index("jobs_by_status", "status", "number"),
    sa.Index("jobs_by_owner", "owner", "number"),
)
# Round-robin state: the sequence number of each owner's last job start. It must survive the deletion of jobs.
owners = sa.Table(
    "owners",
    metadata,
    sa.Column("name", sa.String(64), primary_key=True),
    sa.Column("last_turn", sa.BigInteger, nullable=False),
)
# Jobs that may have files but no row: those being uploaded, and those deleted while a worker was writing.
orphan_candidates = sa.Table(
    "litter",
    metadata,
    sa.Column("job_id", sa.String(32), primary_key=True),
    sa.Column("due", sa.Double, nullable=False),
)
workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("device", sa.String(8), nullable=False),
    sa.Column("host", sa.String(255), nullable=False),
    sa.Column("alive_until", sa.Double, nullable=False),
)
# Cumulative sums for the metrics, which must not decrease when jobs are deleted.
totals = sa.Table(
    "totals",
    metadata,
    sa.Column("name", sa.String(64), primary_key=True),
    sa.Column("value", sa.Double, nullable=False),
)
