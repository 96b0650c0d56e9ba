"""Add round-robin scheduling between owners, and the flag that ends a search early."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("finish_requested", sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_table(
        "owners",
        sa.Column("name", sa.String(64), primary_key=True),
        sa.Column("last_turn", sa.BigInteger, nullable=False),
    )
