"""Start the service as a subprocess and call it over plain HTTP, without `swishpress.Client`."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import httpx
import psutil


@dataclass(frozen=True)
class Service:
    """A running service's process, and an HTTP client for it."""

    process: subprocess.Popen[str]
    http: httpx.Client

    @property
    def url(self) -> str:
        return str(self.http.base_url)

    def post_job(self, headers: dict[str, str] | None = None, **fields: Any) -> httpx.Response:
        """POST `fields` to /compress, or to /verify if they have a candidate.

        A `Path` is sent as a file, and a list as a repeated field.
        """
        route = "/verify" if fields.keys() & {"candidate", "candidate_uri"} else "/compress"
        with contextlib.ExitStack() as open_files:
            parts: list[tuple[str, Any]] = []
            for name, value in fields.items():
                items = value if isinstance(value, list) else [value]
                for item in items:
                    if isinstance(item, Path):
                        parts.append((name, (item.name, open_files.enter_context(item.open("rb")))))
                    else:
                        parts.append((name, (None, str(item))))
            return self.http.post(route, files=parts, headers=headers)

    def wait_for_job(self, job_id: str, stages: tuple[str, ...] = (), timeout: float = 600) -> dict[str, Any]:
        """Poll the job until it ends or reaches one of the specified stages, and return it."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            job: dict[str, Any] = self.http.get(f"/jobs/{job_id}").raise_for_status().json()
            if job["progress"]["stage"] in ("done", *stages):
                return job
            time.sleep(0.05)
        raise TimeoutError(f"job {job_id} timed out after {timeout} s, with progress {job['progress']}")

    def run_job(self, **fields: Any) -> dict[str, Any]:
        """Submit a job, and return it after it ends."""
        return self.wait_for_job(self.post_job(**fields).raise_for_status().json()["id"])

    def list_job_processes(self) -> list[psutil.Process]:
        """Return the running jobs' processes. The process tree is supervisor > worker > forkserver > job."""
        supervisor = psutil.Process(self.process.pid)
        forkservers = [forkserver for child in supervisor.children() for forkserver in child.children()]
        return [process for forkserver in forkservers for process in forkserver.children()]

    def download_model(self, job: dict[str, Any]) -> bytes:
        return self.http.get(f"/jobs/{job['id']}/model").raise_for_status().content


def to_environment_variables(settings: dict[str, object]) -> dict[str, str]:
    """Convert a lowercase key to its SWISHPRESS_* variable. An uppercase key is already a variable name."""
    return {name if name.isupper() else f"SWISHPRESS_{name.upper()}": str(value) for name, value in settings.items()}


def build_environment(settings: dict[str, object]) -> dict[str, str]:
    return os.environ | to_environment_variables(settings)


def create_http_client(url: str, api_key: str | None = None) -> httpx.Client:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return httpx.Client(base_url=url, timeout=120, trust_env=False, headers=headers)


@contextlib.contextmanager
def run_service(data_dir: Path, log_file: IO[str] | None = None, **settings: object) -> Iterator[Service]:
    """Run `swishpress serve` on a free loopback port, and stop it with SIGINT on exit.

    If `settings` has `api_keys`, the client authenticates with the first key.
    """
    command = [sys.executable, "-m", "swishpress", "serve", "--port=0", f"--data-dir={data_dir}"]
    first_credential = str(settings.get("api_keys", "")).partition(",")[0]
    api_key = first_credential.partition(":")[2]
    with subprocess.Popen(
        command, env=build_environment(settings), stdout=subprocess.PIPE, stderr=log_file, text=True
    ) as process:
        try:
            assert process.stdout is not None
            ready_line = process.stdout.readline()
            if not ready_line:
                raise RuntimeError("swishpress serve exited before printing its URL")
            with create_http_client(ready_line.split()[-1], api_key) as http:
                yield Service(process, http)
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()


@contextlib.contextmanager
def run_api_only(
    data_dir: Path, log_file: IO[str] | None = None, command_prefix: Sequence[str] = (), **settings: object
) -> Iterator[Service]:
    """Run the API without a worker or broker, so jobs stay queued. `command_prefix` is a launcher such as prlimit."""
    settings |= {"data_dir": data_dir, "broker_url": f"redis+socket://{data_dir}/no-broker"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [*command_prefix, sys.executable, "-m", "swishpress_service", f"--fd={listener.fileno()}"]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(
            command, env=build_environment(settings), stderr=log_file, text=True, pass_fds=[listener.fileno()]
        )
    with process, create_http_client(url) as http:
        try:
            http.get("/healthz").raise_for_status()
            yield Service(process, http)
        finally:
            process.terminate()


def wait_until[T](condition: Callable[[], T | None], timeout: float = 60) -> T:
    """Poll `condition` and return its first truthy result. A connection error counts as a falsy result."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError, ConnectionError):
            if result := condition():
                return result
        time.sleep(0.03)
    raise TimeoutError(f"the condition was still false after {timeout} s")
