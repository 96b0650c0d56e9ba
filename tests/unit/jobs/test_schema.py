from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from swishpress.jobs import schema


def test_migrations_on_empty_database_build_declared_schema(open_backend):
    with open_backend().database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
