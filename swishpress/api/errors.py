"""The single exception type of the public API. `code` is stable; `detail` names the cause and the fix."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum

from swishpress.api.report import Report, Result

_MAX_MESSAGE_LENGTH = 240
_MAX_NAME_LENGTH = 80
# torch's exporter and onnxruntime color their messages for a terminal.
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Code(StrEnum):
    INVALID_MODEL = "invalid_model"
    UNSUPPORTED_MODEL = "unsupported_model"
    INVALID_DATASET = "invalid_dataset"
    DATASET_MISMATCH = "dataset_mismatch"
    TOLERANCE_NOT_MET = "tolerance_not_met"
    NO_GAIN = "no_gain"
    LIMIT_EXCEEDED = "limit_exceeded"
    DEVICE_UNAVAILABLE = "device_unavailable"
    WORKER_LOST = "worker_lost"
    INVALID_REQUEST = "invalid_request"
    NOT_FOUND = "not_found"
    CONFLICT = "conflict"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    TOO_MANY_JOBS = "too_many_jobs"
    STORAGE_FULL = "storage_full"
    CANCELLED = "cancelled"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


class SwishpressError(Exception):
    """A rejected request or a failed job.

    Attributes:
        report: For `tolerance_not_met`, the report of the best failing candidate.
        result: For `tolerance_not_met` in a job that ran in this process, that report and the candidates' files.
    """

    def __init__(self, code: Code, detail: str, result: Result | None = None, report: Report | None = None) -> None:
        super().__init__(code, detail, result, report)
        self.code = code
        self.detail = detail
        self.result = result
        self.report = result.report if result else report

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


def create_miss_error(report: Report) -> SwishpressError | None:
    """Return the error with which a verify job fails, or None if its verdict is not `missed`."""
    if report.verdict != "missed":
        return None
    return SwishpressError(Code.TOLERANCE_NOT_MET, str(report.advice), report=report)


@contextmanager
def translate_errors(code: Code, detail: str) -> Iterator[None]:
    """Convert a parser's exception on a user's file to a `SwishpressError`. Out-of-memory errors propagate.

    It catches `Exception`, because parsers raise almost any type on corrupt input.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, SwishpressError) or is_out_of_memory(error):
            raise
        raise SwishpressError(code, f"{detail} (Caused by: {truncate_message(error)})") from error


def require_goal_for_start_from(goal: str) -> None:
    if goal == "rank":
        raise SwishpressError(
            Code.INVALID_REQUEST,
            "start_from needs goal=smallest, fastest or closest. goal=rank tries no architectures.",
        )


def truncate_message(error: BaseException | str) -> str:
    """Return a dependency's error message as one short line of plain text, or the exception's type if it is empty."""
    message = " ".join(_ANSI_ESCAPE.sub("", str(error)).split())[:_MAX_MESSAGE_LENGTH]
    if not message and isinstance(error, BaseException):
        return type(error).__name__
    return message


def _matches_message(error: BaseException | None, pattern: str) -> bool:
    """Return whether `pattern` occurs in the message of `error`, or of an exception in its `__cause__` chain."""
    while error is not None:
        if re.search(pattern, str(error), re.IGNORECASE):
            return True
        error = error.__cause__
    return False


def is_out_of_memory(error: BaseException) -> bool:
    """torch, onnxruntime and protobuf raise generic types for a failed allocation, so the message is matched."""
    if isinstance(error, MemoryError):
        return True
    return _matches_message(error, "out of memory|allocate memory|bad_alloc|alloc(ation)?[ _]failed")


@contextmanager
def translate_out_of_memory() -> Iterator[None]:
    """Convert a failed allocation on the CPU or the GPU to a `limit_exceeded` error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SwishpressError) or not is_out_of_memory(error):
            raise
        if _matches_message(error, "cuda|cublas"):
            detail = "The GPU ran out of memory. Set device=cpu, or send shorter rows."
        else:
            detail = (
                "The job ran out of memory. It needs up to four times the model's weights, plus the dataset's inputs, "
                "plus 2.5 GB. Raise its memory limit, or send fewer or shorter rows."
            )
        raise SwishpressError(Code.LIMIT_EXCEEDED, detail) from error


def is_out_of_space(error: BaseException) -> bool:
    """Match the disk-full messages of the operating system, obstore, SQLite and PostgreSQL."""
    return _matches_message(error, "no space left|disk is full|quota exceeded")


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Format user-supplied names for a message: at most `max_count` of them, each quoted and of bounded length."""
    quoted_names = [repr(str(name)[:_MAX_NAME_LENGTH]) for name in names]
    text = ", ".join(quoted_names[:max_count])
    if len(quoted_names) > max_count:
        text += f" and {len(quoted_names) - max_count} more"
    return text
