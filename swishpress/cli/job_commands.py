"""What `swishpress compress` and `swishpress verify` share: their flags, progress bar and output."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from swishpress.api.errors import Code, SwishpressError
from swishpress.api.report import Report
from swishpress.cli.parameters import CommandFunction, OutputPath
from swishpress.jobs.job import Job
from swishpress.progress import Progress
from swishpress.reporting.text import format_comparison

if TYPE_CHECKING:
    from swishpress.client import Client

EXIT_CODES_HELP = """\b
Exit codes:
  0  the result is within the tolerance
  2  invalid flag
  3  invalid model or dataset
  4  the tolerance, a limit or a budget was not met, or there was no gain
  5  inconclusive verdict, with --strict
  6  the service is unreachable or rejected the request
  1  any other error"""
_RETRY_TIMEOUT_SECONDS = 10

ProgressCallback = Callable[[Progress], None] | None


def add_job_flags(command: CommandFunction) -> CommandFunction:
    flags = [
        click.option(
            "--report",
            "report_paths",
            type=OutputPath(),
            multiple=True,
            help="Path of a report to write: HTML if it ends in .html, otherwise JSON.",
        ),
        click.option(
            "--url",
            help="Run the job on this service, with the key in SWISHPRESS_API_KEY. By default, it runs locally.",
        ),
        click.option("--metadata", multiple=True, metavar="KEY=VALUE", help="Stored with the job, with --url."),
    ]
    for add_flag in reversed(flags):
        command = add_flag(command)
    return command


def run_and_report(
    run_job: Callable[[ProgressCallback], Report], report_paths: tuple[Path, ...], url: str | None, as_json: bool
) -> Report:
    """Write and print the job's report, also if the job fails. Call it within `handle_errors`."""
    try:
        with _open_progress_bar() as on_progress:
            report = run_job(on_progress)
    except SwishpressError as error:
        if error.report:
            _emit_report(error.report, report_paths, url, print_summary=not as_json)
        raise
    _emit_report(report, report_paths, url, print_summary=not as_json)
    if as_json:
        click.echo(json.dumps({"error": None, "report": report.model_dump(mode="json")}))
    return report


def open_client(url: str) -> "Client":
    from swishpress.client import Client

    return Client(url, retry_timeout=_RETRY_TIMEOUT_SECONDS)


def wait_for_job(client: "Client", job: Job, on_progress: ProgressCallback) -> Job:
    """Ctrl-C cancels the job."""
    try:
        return client.wait(job, progress=on_progress)
    except KeyboardInterrupt:
        client.cancel(job)
        raise
    except SwishpressError as error:
        error.detail += f" (job {job.id})"
        raise


def validate_output_paths(output_paths: list[Path], input_paths: list[str | None]) -> None:
    """Reject an output path that would overwrite an input or another output."""
    used_paths = {Path(path).resolve() for path in input_paths if path}
    for path in output_paths:
        if path.resolve() in used_paths:
            raise click.UsageError(f"--output and --report must not overwrite another file of this job: {path}")
        used_paths.add(path.resolve())


def require_input_file(path: str | None, error_code: Code, *, allow_s3: bool) -> None:
    if not path or (allow_s3 and path.startswith("s3://")):
        return
    is_dataset_directory = error_code is Code.INVALID_DATASET and Path(path).is_dir()
    if not Path(path).is_file() and not is_dataset_directory:
        raise SwishpressError(error_code, f"File not found: {path!r}.")


def _emit_report(report: Report, paths: tuple[Path, ...], url: str | None, *, print_summary: bool) -> None:
    job_url = f"{url.rstrip('/')}/jobs/{report.job.id}/" if url and report.job else ""
    for path in paths:
        content = report.html(job_url) if path.suffix == ".html" else report.model_dump_json(indent=1)
        path.write_text(content, encoding="utf-8")
    if print_summary:
        click.echo(format_comparison(report))


@contextmanager
def _open_progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a progress bar on stderr, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    with click.progressbar(length=100, file=sys.stderr, show_eta=False, item_show_func=lambda label: label) as bar:

        def update_bar(progress: Progress) -> None:
            label: str = progress.stage
            if progress.best_multiplications:
                label += f", best so far {progress.best_multiplications:,}"
            bar.update(round(100 * progress.fraction) - bar.pos, label)  # type: ignore[arg-type]
            bar.render_progress()

        yield update_bar
        update_bar(Progress(stage="done", fraction=1))
