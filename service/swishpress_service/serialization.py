"""Convert a job's row to its JSON response. Polls and lists truncate the fields whose size is unbounded."""

from collections.abc import Callable, Iterator
from typing import Any

from pydantic_core import from_json, to_json

from swishpress.api.options import LIST_OPTION_NAMES
from swishpress.api.upgrade import JsonObject, upgrade_report
from swishpress.jobs.database import Row
from swishpress.jobs.table import build_job_summary

MAX_LIST_ITEM_BYTES = 4_000
_MAX_POLL_BYTES = 32_000
# The number of items that a truncated list or mapping keeps.
_KEPT_ITEM_COUNT = 10
# A field smaller than this is never truncated.
_MIN_TRUNCATED_FIELD_BYTES = 1000


def serialize_job_summary(row: Row) -> JsonObject:
    """Return the JSON form of `JobSummary`."""
    return build_job_summary(row).model_dump(mode="json")


def serialize_job(row: Row) -> JsonObject:
    """Return the JSON form of `Job`. The stored report is not validated again, which would slow every poll."""
    job = serialize_job_summary(row)
    if row["report"] is None:
        return job | {"report": None}
    report = upgrade_report(from_json(row["report"]), job)
    return job | {"report": report | {"job": {"id": job["id"], "metadata": job["metadata"]}}}


def encode_job(row: Row, *, full: bool = False) -> bytes:
    """Return the body of a poll response, truncated to `_MAX_POLL_BYTES` unless `full` is set."""
    job = serialize_job(row)
    content = to_json(job)
    if full or len(content) <= _MAX_POLL_BYTES:
        return content
    return to_json(truncate_job_fields(job, _MAX_POLL_BYTES))


def truncate_job_fields(job: JsonObject, max_bytes: int) -> JsonObject:
    """Truncate fields in place, largest first, until `job` fits in `max_bytes`.

    Each field keeps its type, and its path is added to `job["abridged"]`.
    """
    job_size = len(to_json(job))
    if job_size <= max_bytes:
        return job
    field_sizes = {path: _measure_field_size(job, path) for path in _TRUNCATORS}
    # Candidates are dropped last, since truncating their curves and scores is often enough.
    for path in sorted(field_sizes, key=lambda path: (path == "report.candidates", -field_sizes[path])):
        if field_sizes[path] < _MIN_TRUNCATED_FIELD_BYTES:
            continue
        size_before = _measure_field_size(job, path)
        name = path.rpartition(".")[2]
        for parent in _find_parents(job, path):
            parent[name] = _TRUNCATORS[path](parent[name])
        saved_bytes = size_before - _measure_field_size(job, path)
        if saved_bytes > 0:
            job["abridged"] = [*job.get("abridged", ()), path]
            job_size -= saved_bytes
        if job_size <= max_bytes:
            break
    return job


def _find_parents(value: Any, path: str) -> Iterator[JsonObject]:
    """Yield the objects that contain the last field of the dotted `path`. A list on the path expands to its items."""
    name, _, remaining_path = path.partition(".")
    if isinstance(value, list):
        for item in value:
            yield from _find_parents(item, path)
    elif value and value.get(name):
        if remaining_path:
            yield from _find_parents(value[name], remaining_path)
        else:
            yield value


def _measure_field_size(job: JsonObject, path: str) -> int:
    name = path.rpartition(".")[2]
    return sum(len(to_json(parent[name])) for parent in _find_parents(job, path))


def _select_first_items(values: list[Any] | JsonObject) -> list[Any] | JsonObject:
    if isinstance(values, list):
        return values[:_KEPT_ITEM_COUNT]
    return dict(list(values.items())[:_KEPT_ITEM_COUNT])


def _select_worst_checks(checks: list[JsonObject]) -> list[JsonObject]:
    return sorted(checks, key=lambda check: -(check["interval"][1] or 0) / (check["limit"] or 1))[:_KEPT_ITEM_COUNT]


def _select_worst_segments(segments: list[JsonObject]) -> list[JsonObject]:
    verdict_order = {"missed": 0, "unconfirmed": 1, "confirmed": 2}
    return sorted(segments, key=lambda segment: verdict_order[segment["verdict"]])[:_KEPT_ITEM_COUNT]


def _select_first_and_chosen_candidates(candidates: list[JsonObject]) -> list[JsonObject]:
    return [
        candidate for candidate in candidates if candidate["index"] < _KEPT_ITEM_COUNT or candidate["role"] == "chosen"
    ]


_PATHS_TRUNCATED_TO_FIRST_ITEMS = [
    "uploads",
    *(f"options.{name}" for name in LIST_OPTION_NAMES),
    *(f"report.options.{name}" for name in LIST_OPTION_NAMES),
    *(f"report.data.{name}" for name in ("classes", "features", "targets", "constant_columns", "unread_columns")),
    *(f"report.{name}" for name in ("inputs", "layers", "trials", "slices", "outputs")),
    *(f"report.{model}.quality" for model in ("original", "compressed")),
    *(f"report.{model}.steering_quality" for model in ("original", "compressed")),
    *(f"report.segments.{model}" for model in ("original", "compressed")),
    *(f"report.candidates.{name}" for name in ("steering_quality", "held_out_quality", "widths", "ranks")),
    *(f"report.outputs.{model}" for model in ("original", "compressed")),
    "report.candidates.tuning.curve",
]
# The function that truncates each field, by the field's path.
_TRUNCATORS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(_PATHS_TRUNCATED_TO_FIRST_ITEMS, _select_first_items),
    "report.candidates": _select_first_and_chosen_candidates,
    "report.checks": _select_worst_checks,
    "report.segments": _select_worst_segments,
    # A partial mask would be indistinguishable from a complete mask of fewer rows.
    "report.data.held_out_mask": lambda _: "",
}
