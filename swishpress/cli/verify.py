"""`swishpress verify`: the verdict on a candidate from any tool, in this process or on a service."""

from pathlib import Path
from typing import Any

import click

from swishpress.api.errors import Code, create_miss_error
from swishpress.api.options import SEARCH_OPTION_NAMES, VERIFY_OPTION_NAMES, reject_search_options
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
    CommandFunction,
    add_option_flags,
    format_flag,
    json_flag,
    parse_key_value_pairs,
    parse_option_flags,
)


def _reject_search_flag(_context: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value is None:
        return
    try:
        reject_search_options([str(parameter.name)])
    except ValueError as error:
        raise click.UsageError(f"{error}.") from None


def _add_rejected_flags(command: CommandFunction) -> CommandFunction:
    """Accept the flags of `compress` with or without a value, only to say why `verify` does not take them."""
    for name in (*SEARCH_OPTION_NAMES, "eval_dataset"):
        add_flag = click.option(
            format_flag(name),
            hidden=True,
            is_flag=False,
            flag_value="",
            expose_value=False,
            callback=_reject_search_flag,
        )
        command = add_flag(command)
    return command


@click.command(epilog=EXIT_CODES_HELP)
@click.argument("original")
@click.argument("candidate")
@click.option(
    "--dataset",
    required=True,
    help="NPZ, NPY, CSV, TSV, JSON Lines, xlsx, or a Parquet file or directory. With --url, also s3://...",
)
@add_job_flags
@click.option("--strict", is_flag=True, help="Fail unless the verdict is confirmed.")
@json_flag
@add_option_flags(*VERIFY_OPTION_NAMES)
@_add_rejected_flags
def verify(
    original: str,
    candidate: str,
    dataset: str,
    report_paths: tuple[Path, ...],
    url: str | None,
    metadata: tuple[str, ...],
    strict: bool,
    as_json: bool,
    **option_flags: Any,
) -> None:
    """Check whether the ONNX file CANDIDATE can replace ORIGINAL, and print a comparison of the two.

    Every row is a test row, so leave out those on which CANDIDATE was trained or calibrated.
    """
    options: dict[str, Any] = parse_option_flags(option_flags).dump_explicit_values()
    validate_output_paths(list(report_paths), [original, candidate, dataset])

    def run_job(on_progress: ProgressCallback) -> Report:
        if not url:
            return _verify_locally(original, candidate, dataset, options, on_progress)
        with open_client(url) as client:
            job_metadata = parse_key_value_pairs("--metadata", metadata)
            job = client.verify(original, candidate, dataset, metadata=job_metadata, **options)
            report = wait_for_job(client, job, on_progress).report
        assert report is not None
        return report

    with handle_errors(as_json):
        require_input_file(original, Code.INVALID_MODEL, allow_s3=bool(url))
        require_input_file(candidate, Code.INVALID_MODEL, allow_s3=bool(url))
        require_input_file(dataset, Code.INVALID_DATASET, allow_s3=bool(url))
        report = run_and_report(run_job, report_paths, url, as_json)
    if strict and report.verdict != "confirmed":
        click.echo("Error: the verdict is inconclusive, which --strict does not accept. Send more rows.", err=True)
        raise SystemExit(ExitCode.INCONCLUSIVE.value)


def _verify_locally(
    original: str, candidate: str, dataset: str, options: dict[str, Any], on_progress: ProgressCallback
) -> Report:
    from swishpress import verification

    report = verification.verify(original, candidate, dataset, progress=on_progress, **options)
    if error := create_miss_error(report):
        raise error
    return report
