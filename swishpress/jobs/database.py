"""Connect to SQLite or PostgreSQL, and migrate the schema to the current version."""

import contextlib
import logging
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from filelock import FileLock
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles

from swishpress.jobs.retry import call_with_retries
from swishpress.jobs.settings import Settings


@dataclass(frozen=True)
class DatabaseConfig:
    connect_timeout_seconds: int = 5
    # How long the server may acknowledge no packet. It is shorter than the default lease.
    tcp_timeout_seconds: int = 10


CONFIG = DatabaseConfig()
Row = Mapping[str, Any]
# How long a process waits for a database or object store that is restarting.
OUTAGE_TIMEOUT_SECONDS = 120
_READ_ONLY_SQLSTATE = "25006"
_logger = logging.getLogger("swishpress")


class Now(sa.FunctionElement[float]):
    """The database's current Unix time, in seconds. Leases use it because workers' clocks may disagree."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _compile_sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _compile_postgresql_now(*_: Any, **__: Any) -> str:
    return "CAST(extract(epoch FROM statement_timestamp()) AS double precision)"


class Database:
    """Several processes may open the database concurrently. The first to acquire the lock runs the migrations."""

    def __init__(self, settings: Settings) -> None:
        if settings.database_url is None:
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        url = sa.make_url(settings.database_url or sa.URL.create("sqlite", database=str(settings.data_dir / "jobs.db")))
        self._dialect = sqlite if url.get_backend_name() == "sqlite" else postgresql
        if self._dialect is sqlite:
            self.engine = sa.create_engine(url, connect_args={"timeout": 30})
            self._statement_engine = self.engine
            sa.event.listen(self.engine, "connect", _limit_wal_size)
            self._migrate_sqlite(Path(f"{url.database}.lock"))
        else:
            self.engine = sa.create_engine(
                url.set(drivername="postgresql+psycopg"), pool_pre_ping=True, connect_args=_build_connect_args(url)
            )
            self._statement_engine = self.engine.execution_options(isolation_level="AUTOCOMMIT")
            sa.event.listen(self.engine, "handle_error", _translate_disconnect_error)
            # The server may be starting, or may stop midway. The migration is one transaction, so it can be retried.
            call_with_retries(
                self._migrate_postgresql,
                is_retryable=lambda error: isinstance(error, sa.exc.OperationalError),
                timeout=OUTAGE_TIMEOUT_SECONDS,
                max_delay=1,
                on_retry=lambda error: _logger.warning("Waiting for the database: %s", getattr(error, "orig", error)),
            )

    def execute_statement(self, statement: sa.Executable, **parameters: Any) -> list[Row]:
        """Execute `statement` in its own transaction, and return its rows."""
        with self._statement_engine.begin() as connection:
            result = connection.execute(statement, parameters)
            return [dict(row) for row in result.mappings()] if result.returns_rows else []

    @contextlib.contextmanager
    def open_transaction(self) -> Iterator[sa.Connection]:
        with self.engine.begin() as connection:
            if self._dialect is postgresql:
                # A frozen process must not hold row locks indefinitely. The timeout is set for each transaction,
                # because PgBouncer does not keep session settings.
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 5000")
            yield connection

    def build_upsert(self, table: sa.Table, row: dict[str, Any], **conflict_values: Any) -> sa.Executable:
        """Return a statement that inserts `row`, or sets `conflict_values` if its primary key exists."""
        statement: sa.Executable = (
            self._dialect.insert(table)
            .values(row)
            .on_conflict_do_update(index_elements=table.primary_key.columns, set_=conflict_values)
        )
        return statement

    def _migrate_sqlite(self, lock_path: Path) -> None:
        with FileLock(lock_path), self.open_transaction() as connection:
            # With a write-ahead log, readers do not wait for writers.
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            _run_migrations(connection)

    def _migrate_postgresql(self) -> None:
        with self.open_transaction() as connection:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext("swishpress"))))
            _run_migrations(connection)


def _build_connect_args(url: sa.URL) -> dict[str, object]:
    """Return psycopg's connection arguments. A timeout in the query string of `url` overrides its default.

    After a failover, the old server may send no TCP reset. `tcp_user_timeout` then ends a query that was not
    acknowledged, and keepalive probes end one that waits for its result. A slow query on a live server is unaffected.
    """
    keepalive_idle_seconds = CONFIG.tcp_timeout_seconds // 2
    timeouts = {
        "connect_timeout": CONFIG.connect_timeout_seconds,
        "tcp_user_timeout": CONFIG.tcp_timeout_seconds * 1000,
        "keepalives_idle": keepalive_idle_seconds,
        "keepalives_interval": 1,
        "keepalives_count": CONFIG.tcp_timeout_seconds - keepalive_idle_seconds,
    }
    return {
        **{name: value for name, value in timeouts.items() if name not in url.query},
        # Behind PgBouncer, the next transaction may run on a connection that lacks the prepared statement.
        "prepare_threshold": None,
    }


def _limit_wal_size(connection: sqlite3.Connection, _: object) -> None:
    """Reuse SQLite's write-ahead log after 256 kB. The default needs 4 MB, on a disk that may be full."""
    connection.execute("PRAGMA wal_autocheckpoint=64")


def _translate_disconnect_error(context: sa.engine.ExceptionContext) -> None:
    """Raise OperationalError for every lost connection.

    psycopg uses other types for some, such as a session timeout, and callers would treat those as bugs.
    """
    # After a failover, pooled connections may lead to a standby. A disconnect makes the pool replace all of them.
    if getattr(context.original_exception, "sqlstate", None) == _READ_ONLY_SQLSTATE:
        context.is_disconnect = True
    if (
        context.is_disconnect
        and not context.is_pre_ping
        and isinstance(context.sqlalchemy_exception, sa.exc.DBAPIError)
    ):
        raise sa.exc.OperationalError(None, None, context.original_exception, connection_invalidated=True)


def _run_migrations(connection: sa.Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
    command.upgrade(config, "head")
