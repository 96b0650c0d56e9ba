"""`swishpress compress`: run one job, in this process or on a service."""

import signal
from pathlib import Path
from typing import Any

import click

from swishpress.api.errors import Code
from swishpress.api.report import Report
from swishpress.cli.exit_codes import ExitCode, handle_errors
from swishpress.cli.job_commands import (
    EXIT_CODES_HELP,
    ProgressCallback,
    add_job_flags,
    open_client,
    require_input_file,
    run_and_report,
    validate_output_paths,
    wait_for_job,
)
from swishpress.cli.parameters import (
    OutputPath,
    add_option_flags,
    json_flag,
    parse_key_value_pairs,
    parse_option_flags,
)
from swishpress.interrupts import exit_on_signal


@click.command(epilog=EXIT_CODES_HELP)
@click.argument("model")
@click.option(
    "--dataset",
    required=True,
    help="NPZ, NPY, CSV, TSV, JSON Lines, xlsx, or a Parquet file or directory. With --url, also s3://...",
)
@click.option("--eval-dataset", help="Rows that the model was not trained on.")
@click.option("-o", "--output", type=OutputPath(), required=True, help="Path of the ONNX file to write.")
@click.option(
    "--start-from", help="An earlier result, whose architecture is tried first: its path, or with --url its job's id."
)
@click.option(
    "--checkpoint",
    type=OutputPath(),
    help="Path where a local search saves its state, also on SIGTERM and Ctrl-C. The same command resumes from it.",
)
@add_job_flags
@click.option("--strict", is_flag=True, help="Fail, and write no model, unless the verdict is confirmed.")
@json_flag
@add_option_flags()
def compress(
    model: str,
    dataset: str,
    eval_dataset: str | None,
    output: Path,
    start_from: str | None,
    checkpoint: Path | None,
    report_paths: tuple[Path, ...],
    url: str | None,
    metadata: tuple[str, ...],
    strict: bool,
    as_json: bool,
    **option_flags: Any,
) -> None:
    """Compress MODEL, and print a comparison of the original and the result."""
    options = parse_option_flags(option_flags).dump_explicit_values()
    request: dict[str, Any] = {"eval_dataset": eval_dataset, "start_from": start_from, **options}
    if checkpoint and url:
        raise click.UsageError("--checkpoint is for a local job. A service keeps its own checkpoints.")
    validate_output_paths(
        [output, *report_paths, *([checkpoint] if checkpoint else [])], [model, dataset, eval_dataset]
    )

    with handle_errors(as_json):
        allow_s3 = bool(url)
        require_input_file(model, Code.INVALID_MODEL, allow_s3=allow_s3)
        require_input_file(dataset, Code.INVALID_DATASET, allow_s3=allow_s3)
        require_input_file(eval_dataset, Code.INVALID_DATASET, allow_s3=allow_s3)
        require_input_file(None if url else start_from, Code.INVALID_MODEL, allow_s3=False)

        def run_job(on_progress: ProgressCallback) -> Report:
            if not url:
                return _compress_locally(
                    model, dataset, request | {"checkpoint": checkpoint}, on_progress, output, strict
                )
            request["metadata"] = parse_key_value_pairs("--metadata", metadata)
            return _compress_remotely(url, model, dataset, request, on_progress, output, strict)

        report = run_and_report(run_job, report_paths, url, as_json)
    if not _should_write_model(report, strict):
        click.echo("Error: the verdict is inconclusive, so --strict wrote no model. Send more rows.", err=True)
        raise SystemExit(ExitCode.INCONCLUSIVE.value)


def _should_write_model(report: Report, strict: bool) -> bool:
    return report.verdict == "confirmed" or not strict


def _compress_locally(
    model: str, dataset: str, request: dict[str, Any], on_progress: ProgressCallback, output: Path, strict: bool
) -> Report:
    from swishpress import pipeline

    with exit_on_signal(signal.SIGTERM):
        result = pipeline.compress(model, dataset, progress=on_progress, **request)
    if _should_write_model(result.report, strict):
        result.save(output)
    return result.report


def _compress_remotely(
    url: str,
    model: str,
    dataset: str,
    request: dict[str, Any],
    on_progress: ProgressCallback,
    output: Path,
    strict: bool,
) -> Report:
    with open_client(url) as client:
        job = wait_for_job(client, client.submit(model, dataset, **request), on_progress)
        assert job.report is not None
        if _should_write_model(job.report, strict):
            client.download(job, output)
        return job.report
