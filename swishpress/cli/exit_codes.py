"""The exit code for each `SwishpressError` code. click itself exits with 2 on a usage error."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import click

from swishpress.api.errors import Code, SwishpressError


class ExitCode(IntEnum):
    OTHER_ERROR = 1
    INVALID_INPUT = 3
    GOAL_NOT_MET = 4
    INCONCLUSIVE = 5
    SERVICE_UNAVAILABLE = 6


_EXIT_CODE_BY_ERROR_CODE = {
    Code.INVALID_MODEL: ExitCode.INVALID_INPUT,
    Code.UNSUPPORTED_MODEL: ExitCode.INVALID_INPUT,
    Code.INVALID_DATASET: ExitCode.INVALID_INPUT,
    Code.DATASET_MISMATCH: ExitCode.INVALID_INPUT,
    Code.INVALID_REQUEST: ExitCode.INVALID_INPUT,
    Code.LIMIT_EXCEEDED: ExitCode.INVALID_INPUT,
    Code.DEVICE_UNAVAILABLE: ExitCode.INVALID_INPUT,
    Code.TOLERANCE_NOT_MET: ExitCode.GOAL_NOT_MET,
    Code.NO_GAIN: ExitCode.GOAL_NOT_MET,
    Code.UNAVAILABLE: ExitCode.SERVICE_UNAVAILABLE,
    Code.TOO_MANY_JOBS: ExitCode.SERVICE_UNAVAILABLE,
    Code.STORAGE_FULL: ExitCode.SERVICE_UNAVAILABLE,
    Code.UNAUTHORIZED: ExitCode.SERVICE_UNAVAILABLE,
    Code.FORBIDDEN: ExitCode.SERVICE_UNAVAILABLE,
}


@contextmanager
def handle_errors(as_json: bool) -> Iterator[None]:
    """Print a `SwishpressError` to stderr and exit with its exit code. With `as_json`, also print it to stdout."""
    try:
        yield
    except SwishpressError as error:
        if as_json:
            report = error.report.model_dump(mode="json") if error.report else None
            click.echo(json.dumps({"error": {"code": error.code, "detail": error.detail}, "report": report}))
        click.echo(f"Error: {error}", err=True)
        exit_code = _EXIT_CODE_BY_ERROR_CODE.get(error.code, ExitCode.OTHER_ERROR)
        raise SystemExit(exit_code.value) from None
