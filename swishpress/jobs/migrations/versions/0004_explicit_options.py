"""Add the names of the options that a job's caller set."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("explicit_options", sa.JSON))
