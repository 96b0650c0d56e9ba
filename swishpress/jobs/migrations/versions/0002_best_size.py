"""Add a running job's best multiplication count to its progress."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("best_multiplications", sa.BigInteger))
