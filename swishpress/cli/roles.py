"""The commands that run the service: `serve` runs every component, and `api` and `worker` run one each."""

import ipaddress
import os
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click
from pydantic import ValidationError

if TYPE_CHECKING:
    from swishpress.jobs.settings import Settings

_host_option = click.option("--host", default="127.0.0.1", help="The address to listen on.")
_port_option = click.option(
    "--port", default=8000, type=click.IntRange(0, 65535), help="The port to listen on; 0 selects a free port."
)


def _load_settings() -> "Settings":
    """Read the SWISHPRESS_* variables. An error names the variable but not its value, which may be a secret."""
    from swishpress.jobs.settings import Settings

    try:
        return Settings()
    except ValidationError as error:
        messages = []
        for field_error in error.errors():
            variable_suffix = "".join(map(str, field_error["loc"])).upper() or "*"
            messages.append(f"SWISHPRESS_{variable_suffix}: {field_error['msg']}")
        raise click.ClickException("; ".join(messages)) from None


def _open_listener(host: str, port: int) -> socket.socket:
    """Bind the API's socket before any process starts, so that a port in use gives a message and not a traceback."""
    has_api_keys = bool(_load_settings().api_keys)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise click.ClickException(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port."
        ) from None
    if not has_api_keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        listener.close()
        raise click.ClickException(
            f"--host {host} is not a loopback address, so it requires API keys. Set SWISHPRESS_API_KEYS=owner:key."
        )
    listener.set_inheritable(True)
    return listener


def _execute_module(module: str, *arguments: str) -> None:
    """Replace this process with `python -m module`."""
    # -P keeps the working directory off sys.path, where a subdirectory could shadow an installed package.
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, *arguments])


def _check_worker_health(settings: "Settings") -> None:
    from sqlalchemy.exc import OperationalError

    from swishpress.jobs.database import Database
    from swishpress.jobs.disk import translate_startup_errors
    from swishpress.jobs.worker_registry import WorkerRegistry

    with translate_startup_errors(settings.data_dir, OperationalError):
        if not WorkerRegistry(Database(settings)).count_live_workers(this_host_only=True):
            raise click.ClickException("No worker on this host has sent a recent heartbeat.")


@click.command()
@_host_option
@_port_option
@click.option(
    "--data-dir",
    default="swishpress-data",
    envvar="SWISHPRESS_DATA_DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory for the job database and the jobs' files.",
)
def serve(host: str, port: int, data_dir: Path) -> None:
    """Run the API, a worker and a private broker together."""
    from swishpress.cli.supervisor import run_supervisor

    with _open_listener(host, port) as listener:
        run_supervisor(listener, data_dir)


@click.command("api")
@_host_option
@_port_option
def run_api(host: str, port: int) -> None:
    """Run only the API, configured by the SWISHPRESS_* variables."""
    with _open_listener(host, port) as listener:
        _execute_module("swishpress_service", f"--fd={listener.fileno()}")


@click.command("worker")
@click.option("--check", is_flag=True, help="Do not start a worker; exit with 0 if a worker on this host is alive.")
def run_worker(check: bool) -> None:
    """Run one worker, configured by the SWISHPRESS_* variables."""
    settings = _load_settings()
    if check:
        _check_worker_health(settings)
    else:
        _execute_module("swishpress_worker")
