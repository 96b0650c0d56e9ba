"""A test cluster on loopback: real Redis, PostgreSQL, SeaweedFS and PgBouncer, with any number of APIs and workers."""

import configparser
import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psycopg
from obstore.store import S3Store
from psycopg import sql

from bench.service import Service, build_environment, create_http_client, wait_until

_HOST = "127.0.0.1"
_SEARCH_PATH = os.pathsep.join(
    [os.environ.get("PATH", ""), "/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
)
# The path of each required executable, or None if it is not installed.
EXECUTABLES = {
    name: shutil.which(name, path=_SEARCH_PATH) for name in ("redis-server", "postgres", "initdb", "weed", "pgbouncer")
}
# PostgreSQL refuses to run as root.
_DATABASE_USER = "nobody" if os.geteuid() == 0 else None
# The names of the port flags of `weed server`.
_STORE_PORT_FLAGS = [f"{role}.{port}" for port in ("port", "port.grpc") for role in ("master", "volume", "filer")]


def find_free_ports(count: int) -> list[int]:
    """Find `count` free ports below the ephemeral range, so that no outgoing connection takes one during a restart."""
    ports: list[int] = []
    while len(ports) < count:
        port = 12_000 + secrets.randbelow(18_000)
        with contextlib.suppress(OSError), socket.create_server((_HOST, port)):
            if port not in ports:
                ports.append(port)
    return ports


@dataclass
class ManagedProcess:
    """A process that can be killed and restarted. Its stdout and stderr are appended to its log file."""

    command: list[str]
    log_path: Path
    environment: dict[str, str] | None = None
    user: str | None = None
    process: subprocess.Popen[str] = field(init=False)

    def start_process(self) -> None:
        with self.log_path.open("a") as log_file:
            self.process = subprocess.Popen(
                self.command,
                env=self.environment,
                user=self.user,
                cwd=self.log_path.parent,
                stdout=log_file,
                stderr=log_file,
                text=True,
                start_new_session=True,
            )

    def stop_process(self, stop_signal: signal.Signals = signal.SIGKILL) -> None:
        """Send `stop_signal`, wait up to 20 seconds for the process to exit, then kill its process group."""
        self.process.send_signal(stop_signal)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def restart_process(self, stop_signal: signal.Signals = signal.SIGKILL) -> None:
        self.stop_process(stop_signal)
        self.start_process()


class Cluster:
    """Starts the broker, object store and database. Closing `exit_stack` stops every process of the cluster."""

    def __init__(self, directory: Path, exit_stack: contextlib.ExitStack) -> None:
        self.directory = directory
        self._exit_stack = exit_stack
        redis_port, database_port, s3_port, s3_grpc_port, *remaining_ports = find_free_ports(4 + len(_STORE_PORT_FLAGS))
        store_ports = dict(zip(_STORE_PORT_FLAGS, remaining_ports, strict=True))
        self._aws_variables = {
            "AWS_ENDPOINT_URL": f"http://{_HOST}:{s3_port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "swishpress",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        }
        self.settings: dict[str, object] = {
            "broker_url": f"redis://{_HOST}:{redis_port}/0",
            "database_url": f"postgresql://swishpress@{_HOST}:{database_port}/postgres",
            "store_url": "s3://shared/swishpress",
            **self._aws_variables,
        }
        self._admin_database_url = httpx.URL(str(self.settings["database_url"]))
        redis_command = [EXECUTABLES["redis-server"], "--bind", _HOST, "--port", redis_port, "--save", ""]
        self.redis = self.spawn_process("redis", redis_command)
        self.store = self._start_store(store_ports)
        self.gateway = self._start_s3_gateway(s3_port, s3_grpc_port, store_ports)
        self.database = self._start_database(database_port)
        # Use a single bucket, because SeaweedFS rejects writes to a second bucket for its first 15 seconds.
        bucket_url = f"http://{_HOST}:{store_ports['filer.port']}/buckets/shared/"
        wait_until(lambda: httpx.post(bucket_url, trust_env=False).status_code in (201, 409))
        wait_until(self.is_database_reachable)
        wait_until(lambda: httpx.get(f"http://{_HOST}:{s3_port}/status", trust_env=False).is_success)

    def spawn_process(
        self, name: str, command: Sequence[object], stop_signal: signal.Signals = signal.SIGKILL, **options: Any
    ) -> ManagedProcess:
        """Start `command`, logging to `name`.log. It receives `stop_signal` when the cluster shuts down."""
        process = ManagedProcess(list(map(str, command)), self.directory / f"{name}.log", **options)
        process.start_process()
        self._exit_stack.callback(process.stop_process, stop_signal)
        return process

    def _spawn_weed(self, name: str, subcommand: str, flags: dict[str, object]) -> ManagedProcess:
        arguments = [f"-{flag}={value}" for flag, value in (flags | {"ip.bind": _HOST}).items()]
        command = [EXECUTABLES["weed"], subcommand, *arguments]
        return self.spawn_process(name, command, environment=os.environ | self._aws_variables)

    def _start_store(self, ports: dict[str, int]) -> ManagedProcess:
        """Start SeaweedFS's master, volume server and filer, in one process."""
        (self.directory / "weed").mkdir()
        flags: dict[str, object] = {
            **ports,
            "ip": _HOST,
            "filer": "true",
            "dir": "weed",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.preStopSeconds": 0,
            "volume.minFreeSpace": "100MiB",
        }
        return self._spawn_weed("store", "server", flags)

    def _start_s3_gateway(self, port: int, grpc_port: int, store_ports: dict[str, int]) -> ManagedProcess:
        filer_address = f"{_HOST}:{store_ports['filer.port']}.{store_ports['filer.port.grpc']}"
        flags = {"filer": filer_address, "port": port, "port.grpc": grpc_port, "port.iceberg": 0}
        return self._spawn_weed("gateway", "s3", flags)

    def _start_database(self, port: int) -> ManagedProcess:
        data_directory = self.directory / "postgres"
        data_directory.mkdir()
        if _DATABASE_USER:
            shutil.chown(data_directory, _DATABASE_USER)
        initdb_flags = ["--no-sync", "--auth=trust", "--username=swishpress", "--encoding=UTF8"]
        initdb_command = [str(EXECUTABLES["initdb"]), *initdb_flags, str(data_directory)]
        subprocess.run(initdb_command, user=_DATABASE_USER, cwd=data_directory, check=True, capture_output=True)
        command = [EXECUTABLES["postgres"], "-D", data_directory, "-h", _HOST, "-p", port, "-k", ""]
        return self.spawn_process("database", command, signal.SIGQUIT, user=_DATABASE_USER)

    def use_new_database_behind_pgbouncer(self) -> None:
        """Point the APIs and workers that start later at an empty database, through PgBouncer in transaction mode."""
        database_name = f"jobs_{secrets.token_hex(4)}"
        with psycopg.connect(str(self._admin_database_url), autocommit=True) as connection:
            connection.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(database_name)))
        direct_url = self._admin_database_url.copy_with(path=f"/{database_name}")
        self.settings["database_url"] = str(self._start_pgbouncer(direct_url))
        wait_until(self.is_database_reachable)

    def _start_pgbouncer(self, direct_url: httpx.URL) -> httpx.URL:
        """Return the URL that reaches the database at `direct_url` through PgBouncer."""
        (port,) = find_free_ports(1)
        config = configparser.ConfigParser()
        config["databases"] = {"*": f"host={_HOST} port={direct_url.port} user={direct_url.username}"}
        config["pgbouncer"] = {
            "listen_addr": _HOST,
            "listen_port": str(port),
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "default_pool_size": "4",
            "server_login_retry": "1",
        }
        config_path = self.directory / "pgbouncer.ini"
        with config_path.open("w") as config_file:
            config.write(config_file)
        self.spawn_process("pgbouncer", [EXECUTABLES["pgbouncer"], config_path], user=_DATABASE_USER)
        return direct_url.copy_with(port=port)

    def is_database_reachable(self) -> bool:
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(str(self.settings["database_url"])):
            return True
        return False

    def open_bucket(self) -> S3Store:
        config: Any = {name.lower(): value for name, value in self._aws_variables.items() if name != "AWS_ALLOW_HTTP"}
        return S3Store("shared", config=config, client_options={"allow_http": True})

    def start_worker(self, name: str = "worker", cores: str | None = None, **settings: object) -> ManagedProcess:
        """Start a worker. `cores` is a CPU list in taskset's format."""
        affinity_prefix = ["taskset", "-c", cores] if cores else []
        command = [*affinity_prefix, sys.executable, "-m", "swishpress", "worker"]
        environment = build_environment(self.settings | {"TMPDIR": self.directory} | settings)
        return self.spawn_process(name, command, environment=environment)

    def start_api(self, name: str = "api", **settings: object) -> tuple[ManagedProcess, Service]:
        """Start an API, without waiting for it to become ready."""
        (port,) = find_free_ports(1)
        command = [sys.executable, "-m", "swishpress", "api", f"--port={port}"]
        api_process = self.spawn_process(name, command, environment=build_environment(self.settings | settings))
        http = self._exit_stack.enter_context(create_http_client(f"http://{_HOST}:{port}"))
        return api_process, Service(api_process.process, http)


@contextlib.contextmanager
def run_cluster() -> Iterator[Cluster]:
    """Run a cluster in a temporary directory. If the body raises, print the end of each log."""
    with tempfile.TemporaryDirectory(prefix="swishpress-cluster-") as directory_name, contextlib.ExitStack() as stack:
        directory = Path(directory_name)
        directory.chmod(0o711)
        try:
            yield Cluster(directory, stack)
        except Exception:
            print_logs(directory)
            raise


def print_logs(directory: Path) -> None:
    for log_path in sorted(directory.glob("*.log")):
        last_lines = [line[:600] for line in log_path.read_text().splitlines()[-12:]]
        print(log_path.name, *last_lines, sep="\n  ", file=sys.stderr)


def read_metric(service: Service, name: str) -> float:
    """Return the Prometheus metric `name`, summed over its labels."""
    lines = service.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{")))
