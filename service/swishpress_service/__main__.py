"""Run the API on a listening socket, with its cleanup and webhook threads."""

import socket
import threading

import click
import uvicorn

from swishpress.jobs.backend import Backend
from swishpress.jobs.cleanup import run_cleanup
from swishpress.jobs.json_logging import configure_json_logging
from swishpress.jobs.periodic import start_periodic_task
from swishpress.jobs.settings import Settings
from swishpress_service.app import create_app
from swishpress_service.connections import LimitedHttpProtocol, raise_open_file_limit
from swishpress_service.job_reader import BatchedJobReader
from swishpress_service.webhooks import WebhookSender

_WEBHOOK_POLL_SECONDS = 0.25
_MAX_CLEANUP_INTERVAL_SECONDS = 30


def _start_background_tasks(backend: Backend) -> None:
    settings = backend.settings
    # Never set: the threads run until the process exits.
    stop_event = threading.Event()

    def run_backend_cleanup() -> None:
        run_cleanup(backend)

    cleanup_interval = min(_MAX_CLEANUP_INTERVAL_SECONDS, max(1, settings.keep_uploads_seconds))
    if settings.keep_results_seconds is not None:
        cleanup_interval = min(cleanup_interval, settings.keep_results_seconds)
    start_periodic_task(run_backend_cleanup, cleanup_interval, stop_event)
    if settings.webhook_hosts:
        start_periodic_task(WebhookSender(backend).send_due_webhooks, _WEBHOOK_POLL_SECONDS, stop_event)


@click.command()
@click.option("--fd", type=int, required=True, help="A listening socket, opened by `swishpress api` or `serve`.")
@click.option("--needs-worker", is_flag=True, help="Report readiness only while a worker is alive.")
def main(fd: int, needs_worker: bool) -> None:
    configure_json_logging()
    settings = Settings()
    app = create_app(settings, needs_worker=needs_worker)
    backend = Backend(settings)
    app.state.backend = backend
    _start_background_tasks(backend)

    open_file_limit = raise_open_file_limit()
    LimitedHttpProtocol.stall_seconds = settings.stall_seconds
    LimitedHttpProtocol.open_file_limit = open_file_limit
    config = uvicorn.Config(
        app,
        http=LimitedHttpProtocol,
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=3,
    )
    server = uvicorn.Server(config)
    # The other half of the file descriptors is reserved for uploads, downloads and the database.
    max_waiter_count = open_file_limit // 2
    app.state.job_reader = BatchedJobReader(backend.table, lambda: server.should_exit, max_waiter_count)
    server.run([socket.socket(fileno=fd)])


main()
