"""Connections to a real PostgreSQL server that is no longer the primary."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import sqlalchemy as sa

from bench.service import wait_until
from swishpress.jobs.database import Database
from swishpress.jobs.schema import workers
from swishpress.jobs.settings import Settings
from tests.helpers.configs import replace_config
from tests.helpers.network_faults import drop_incoming_packets

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="socket filters and TCP_USER_TIMEOUT need Linux"),
]
SELECT_BACKEND_PID = sa.select(sa.func.pg_backend_pid())


@pytest.fixture
def open_database(servers, monkeypatch):
    replace_config(monkeypatch, "jobs.database", tcp_timeout_seconds=2)
    databases = []

    def create_database(query=""):
        databases.append(Database(Settings(database_url=f"{servers.settings['database_url']}{query}")))
        return databases[-1]

    yield create_database
    for database in databases:
        database.engine.dispose()


def get_file_descriptor(connection):
    return connection.connection.driver_connection.fileno()


def test_statement_after_pooled_connection_loses_its_server_reconnects(open_database):
    database = open_database()
    old_rows = database.execute_statement(SELECT_BACKEND_PID)
    with database.engine.connect() as connection:
        drop_incoming_packets(get_file_descriptor(connection))
    assert database.execute_statement(SELECT_BACKEND_PID) != old_rows


def test_query_waiting_for_a_lost_server_raises_operational_error(servers, open_database):
    with (
        ThreadPoolExecutor(1) as pool,
        psycopg.connect(servers.settings["database_url"], autocommit=True) as lock_connection,
        open_database().engine.connect() as connection,
    ):
        lock_connection.execute("SELECT pg_advisory_lock(1)")
        file_descriptor = get_file_descriptor(connection)
        query = pool.submit(connection.exec_driver_sql, "SELECT pg_advisory_xact_lock(1)")
        wait_until(lambda: lock_connection.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        drop_incoming_packets(file_descriptor)
        assert isinstance(query.exception(60), sa.exc.OperationalError)


def test_write_to_read_only_server_is_an_outage_and_reconnects(open_database):
    database = open_database()
    database.execute_statement(sa.text("SET default_transaction_read_only = on"))
    statement = workers.delete().where(workers.c.id == "absent")
    with pytest.raises(sa.exc.OperationalError, match="read-only"):
        database.execute_statement(statement)
    assert database.execute_statement(statement) == []


def test_timeout_in_database_url_overrides_only_its_default(open_database):
    with (
        open_database("?tcp_user_timeout=77000").engine.connect() as connection,
        socket.fromfd(get_file_descriptor(connection), socket.AF_INET, socket.SOCK_STREAM) as duplicate,
    ):
        assert duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 77_000
        assert duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 1
