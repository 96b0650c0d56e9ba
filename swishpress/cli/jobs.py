"""`swishpress jobs`: manage the jobs on a service."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from swishpress.cli.exit_codes import handle_errors
from swishpress.cli.parameters import OutputPath, json_flag, parse_key_value_pairs
from swishpress.jobs.job import Job, JobSummary, Status
from swishpress.reporting.text import format_comparison, format_table

if TYPE_CHECKING:
    from swishpress.client import Client

_RETRY_TIMEOUT_SECONDS = 2

_url_option = click.option("--url", help="The service's URL. By default, SWISHPRESS_URL or http://127.0.0.1:8000.")
_job_id_argument = click.argument("job_id")


@contextmanager
def _open_client(url: str | None, as_json: bool) -> Iterator["Client"]:
    from swishpress.client import Client

    with handle_errors(as_json), Client(url, retry_timeout=_RETRY_TIMEOUT_SECONDS) as client:
        yield client


def _describe_state(job: Job) -> str:
    if job.position:
        return f"queued, at position {job.position}"
    if job.finished_at:
        return str(job.status)
    return f"{job.progress.stage}, {job.progress.fraction:.0%}"


def _describe_request(job: JobSummary) -> tuple[str, str]:
    """Return the name of the job's model, and its goal."""
    if job.kind == "verify":
        return next(upload.name for upload in job.uploads if upload.field == "candidate"), "verify"
    return job.uploads[0].name, job.options.goal


def _print_job(job: Job, as_json: bool) -> None:
    if as_json:
        click.echo(job.model_dump_json())
        return
    click.echo(f"Job {job.id}: {_describe_state(job)}")
    if job.error:
        click.echo(f"{job.error.code}: {job.error.detail}")
    if job.report:
        click.echo(format_comparison(job.report))


@click.group("jobs")
def manage_jobs() -> None:
    """List, show, finish, cancel and download a service's jobs."""


@manage_jobs.command("list")
@_url_option
@click.option("--status", type=click.Choice([status.value for status in Status]))
@click.option("--metadata", multiple=True, metavar="KEY=VALUE")
@click.option("--limit", default=20, type=click.IntRange(1))
@json_flag
def list_jobs(url: str | None, status: str | None, metadata: tuple[str, ...], limit: int, as_json: bool) -> None:
    """List jobs, newest first."""
    metadata_filter = parse_key_value_pairs("--metadata", metadata)
    with _open_client(url, as_json) as client:
        jobs = list(itertools.islice(client.list(status=status, metadata=metadata_filter), limit))
    if as_json:
        click.echo(json.dumps([job.model_dump(mode="json") for job in jobs]))
        return
    rows = [[job.id, f"{job.created_at:%Y-%m-%d %H:%M}", *_describe_request(job), job.status] for job in jobs]
    click.echo(format_table(["id", "created (UTC)", "model", "goal", "status"], rows))


@manage_jobs.command("show")
@_job_id_argument
@_url_option
@json_flag
def show_job(job_id: str, url: str | None, as_json: bool) -> None:
    """Print a job's state, and its report if it has one."""
    with _open_client(url, as_json) as client:
        _print_job(client.get(job_id), as_json)


@manage_jobs.command("finish")
@_job_id_argument
@_url_option
@json_flag
def finish_job(job_id: str, url: str | None, as_json: bool) -> None:
    """End a job's search now, and evaluate its current candidates."""
    with _open_client(url, as_json) as client:
        _print_job(client.finish(job_id), as_json)


@manage_jobs.command("cancel")
@_job_id_argument
@_url_option
@json_flag
def cancel_job(job_id: str, url: str | None, as_json: bool) -> None:
    """Cancel a queued or running job."""
    with _open_client(url, as_json) as client:
        _print_job(client.cancel(job_id), as_json)


@manage_jobs.command("download")
@_job_id_argument
@click.option("-o", "--output", type=OutputPath(), required=True, help="Path of the ONNX file to write.")
@click.option("--candidate", type=click.IntRange(0), help="The index of another candidate in the report.")
@_url_option
@json_flag
def download_model(job_id: str, output: Path, candidate: int | None, url: str | None, as_json: bool) -> None:
    """Download a job's model and any external data file, and verify their hashes."""
    with _open_client(url, as_json) as client:
        path = client.download(job_id, output, candidate=candidate)
    click.echo(json.dumps({"path": str(path)}) if as_json else f"Saved {path}")
