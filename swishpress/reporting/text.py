"""Format a report's values with their units, and the whole report as plain text."""

import math
from collections.abc import Sequence
from dataclasses import replace

from swishpress.api.check_id import CheckId
from swishpress.api.report import Check, Latency, Report, Segment, compute_limit_ratio
from swishpress.reporting.metric_specs import OUTPUT_UNITS, PERCENT, Unit, get_metric_spec

SEGMENT_COLUMNS = ("segment", "test rows", "verdict", "tightest check", "quality lost", "upper bound", "limit")
NO_LIMIT = "none set"
# JSON has no infinity, so a report holds 1e30 instead.
NON_FINITE_THRESHOLD = 1e29
# A value below this fraction of its limit is displayed as an inequality.
_NEGLIGIBLE_LIMIT_FRACTION = 1e-3
_MAX_METRIC_ROWS = 12
_MAX_SEGMENT_ROWS = 20
_PRIMARY_METRIC_BY_TASK = {
    "classification": "accuracy",
    "regression": "rmse",
    "imitation": "distance",
    "next_token": "perplexity",
}


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Align the first column left, and the others right."""
    cell_rows = [list(header), *([format_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cell_rows, strict=True)]
    lines = []
    for cells in cell_rows:
        aligned_cells = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        lines.append("  ".join(aligned_cells).rstrip())
    return "\n".join(lines)


def format_cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.4g}"
    # Escape control characters, so that a name from a user's file cannot send escape sequences to the terminal.
    return str(value) if str(value).isprintable() else repr(value)


def format_number(value: float) -> str:
    """Format to three significant digits, or as an integer from 1,000 up to 1e12."""
    # Adding 0.0 turns -0.0 into 0.0.
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value + 0.0:.3g}"


def strip_slice_prefix(metric: str) -> str:
    """Return `rmse:price` for `slices:rmse:price` or `segments:rmse:price`."""
    return str(replace(CheckId.from_string(metric), scope=None))


def _strip_subject(metric: str) -> str:
    """Return `rmse` for `rmse:price`."""
    return str(replace(CheckId.from_string(metric), subject=None))


def _is_limits_option(option: str | None) -> bool:
    return option is not None and option.startswith("limits.")


def _format_quantity(value: float, unit: Unit) -> str:
    if value >= NON_FINITE_THRESHOLD:
        return "not finite"
    number = format_number(unit.scale * value)
    if number == "1" and unit.singular_suffix:
        return number + unit.singular_suffix
    return number + unit.suffix


def format_with_unit(value: float, metric: str, option: str | None = None) -> str:
    """Format the change, a bound or the limit of the check on `metric` that `option` sets.

    `tolerance` bounds the relative increase of an error, and `limits` its absolute increase.
    """
    spec = get_metric_spec(metric)
    is_absolute_error = spec.is_error_magnitude and _is_limits_option(option)
    return _format_quantity(value, OUTPUT_UNITS if is_absolute_error else spec.unit)


def format_against_limit(value: float, limit: float, metric: str, option: str | None = None) -> str:
    """Format like `format_with_unit`, but as an inequality such as `<0.001%` if `value` is negligible."""
    threshold = _NEGLIGIBLE_LIMIT_FRACTION * limit
    if 0 < abs(value) < threshold:
        return f"<{format_with_unit(threshold, metric, option)}"
    return format_with_unit(value, metric, option)


def compute_upper_bound_ratio(check: Check) -> float:
    return compute_limit_ratio(check.interval[1], check.limit)


def _compute_change_ratio(check: Check) -> float:
    return compute_limit_ratio(check.change, check.limit)


def has_requested_limit(report: Report, check: Check) -> bool:
    """Return false if the check's limit only follows from a derived tolerance."""
    return not (report.has_derived_tolerance and check.option == "tolerance")


def is_lower_bound(metric: str, interval: tuple[float, float]) -> bool:
    """Whether a check holds only the loss minus its sampling error, as that of a slice or a small segment does."""
    return CheckId.from_string(metric).scope in ("slices", "segments") and interval[0] == interval[1]


def format_slice_loss(report: Report, check: Check) -> str | None:
    """Return the measured loss of the slice whose lower bound is `check`, if the report lists that slice."""
    for row_slice in report.slices:
        if (row_slice.where, row_slice.beyond_chance) == (check.where, check.change):
            return format_against_limit(row_slice.change, check.limit, check.metric)
    return None


def format_check_values(report: Report, check: Check) -> list[str]:
    """Return the check's change, upper bound and limit."""
    change = format_against_limit(check.change, check.limit, check.metric, check.option)
    upper_bound = format_against_limit(check.interval[1], check.limit, check.metric, check.option)
    if not has_requested_limit(report, check):
        return [change, upper_bound, NO_LIMIT]
    return [change, upper_bound, format_with_unit(check.limit, check.metric, check.option)]


def _compute_degradation(report: Report, metric: str) -> tuple[float, Unit]:
    """Return how much worse the compressed model scores, and the unit of that value."""
    spec = get_metric_spec(metric)
    original = report.original.quality[metric]
    compressed = report.compressed.quality[metric]
    if spec.higher_is_better:
        return original - compressed, spec.unit
    if not spec.is_error_magnitude or compressed >= NON_FINITE_THRESHOLD:
        return compressed - original, spec.unit
    if original == 0:
        return compressed, OUTPUT_UNITS
    return compressed / original - 1, PERCENT


def format_quality_change(report: Report, metric: str) -> str:
    if math.isclose(report.original.quality[metric], report.compressed.quality[metric], rel_tol=1e-5):
        return "no change"
    degradation, unit = _compute_degradation(report, metric)
    increase, decrease = ("higher", "lower") if get_metric_spec(metric).is_two_sided else ("worse", "better")
    return f"{_format_quantity(abs(degradation), unit)} {increase if degradation > 0 else decrease}"


def sort_metrics_by_degradation(report: Report) -> list[str]:
    """Return the metrics in `limits`, then the other checked metrics, then the rest. Each group is worst first."""
    # A metric over all outputs, such as `distance`, takes the check of its worst output, which is assigned last.
    checks_by_metric = {}
    for check in sorted(report.checks, key=_compute_change_ratio):
        checks_by_metric[check.metric] = check
        checks_by_metric[_strip_subject(check.metric)] = check
    limited_metrics = {_strip_subject(check.metric) for check in report.checks if _is_limits_option(check.option)}

    def get_sort_key(metric: str) -> tuple[bool, bool, float]:
        check = checks_by_metric.get(metric)
        degradation = _compute_change_ratio(check) if check else _compute_degradation(report, metric)[0]
        return _strip_subject(metric) not in limited_metrics, check is None, -degradation

    return sorted(report.compressed.quality, key=get_sort_key)


def get_primary_metric(report: Report) -> str | None:
    """Return the metric to display where only one fits. A model that outputs NaN has no metrics."""
    preferred_metric = _PRIMARY_METRIC_BY_TASK.get(report.task)
    return min(
        sort_metrics_by_degradation(report),
        key=lambda metric: CheckId.from_string(metric).metric != preferred_metric,
        default=None,
    )


def format_speed_factor(speedup: float) -> str:
    """Format the factor by which a model is faster or slower, which is at least 1."""
    return f"{max(speedup, 1 / speedup):.2f}x"


def format_speed_change(latency: Latency) -> str:
    if latency.speedup and latency.verdict in ("faster", "slower"):
        return f"{format_speed_factor(latency.speedup)} {latency.verdict}"
    return "no difference"


def get_model_label(report: Report) -> str:
    """Return what to call the model that `report.compressed` describes."""
    if report.kind == "verify":
        return "candidate"
    return "best candidate" if report.verdict == "missed" else "compressed"


def get_comparison_columns(report: Report) -> list[str]:
    return ["", "original", get_model_label(report), "change"]


def build_cost_rows(report: Report) -> list[list[object]]:
    """Return rows of sizes and latencies. A failed job delivers no model, so its rows show no gain."""
    rows: list[list[object]] = []
    for field in ("multiplications", "parameters", "bytes"):
        original_size = getattr(report.original, field)
        compressed_size = getattr(report.compressed, field)
        if original_size or compressed_size:
            change = f"{original_size / compressed_size:.2f}x" if original_size and compressed_size else ""
            rows.append([field, original_size, compressed_size, change])
    for field, suffix in (("latency", ""), ("cuda_latency", ", CUDA")):
        for original, compressed in zip(
            getattr(report.original, field), getattr(report.compressed, field), strict=True
        ):
            name = f"ms at batch {compressed.batch_size}{suffix}"
            rows.append([name, original.median_ms, compressed.median_ms, format_speed_change(compressed)])
    if report.verdict == "missed":
        return [[*row[:-1], ""] for row in rows]
    return rows


def build_quality_rows(report: Report) -> list[list[object]]:
    original = report.original.quality
    compressed = report.compressed.quality
    return [
        [metric, original[metric], compressed[metric], format_quality_change(report, metric)]
        for metric in sort_metrics_by_degradation(report)
    ]


def _get_tightest_check(segment: Segment) -> Check | None:
    return max(segment.checks, key=compute_upper_bound_ratio, default=None)


def build_segment_rows(report: Report) -> list[list[object]]:
    """Return a row for each segment, worst first, with the check whose upper bound ratio is highest."""

    def get_sort_key(segment: Segment) -> tuple[bool, float]:
        check = _get_tightest_check(segment)
        return segment.verdict != "missed", -_compute_change_ratio(check) if check else 0

    rows: list[list[object]] = []
    for segment in sorted(report.segments, key=get_sort_key):
        check = _get_tightest_check(segment)
        check_cells: Sequence[object] = [check.metric, *format_check_values(report, check)] if check else [None] * 4
        rows.append([segment.name, segment.rows, segment.verdict, *check_cells])
    return rows


def _format_omitted_count(row_count: int, max_row_count: int, noun: str) -> str:
    if row_count <= max_row_count:
        return ""
    return f"\nThe report has {row_count - max_row_count:,} more {noun}."


def format_comparison(report: Report) -> str:
    """Format the summary, the notes, and the tables of costs, metrics and segments for a terminal."""
    summary_lines = [report.summary]
    summary_lines += [f"Assumed: {assumption}" for assumption in report.assumptions]
    summary_lines += [f"Warning: {warning}" for warning in report.warnings]
    sections = ["\n".join(summary_lines)]

    quality_rows = build_quality_rows(report)
    table = format_table(get_comparison_columns(report), build_cost_rows(report) + quality_rows[:_MAX_METRIC_ROWS])
    sections.append(table + _format_omitted_count(len(quality_rows), _MAX_METRIC_ROWS, "metrics"))

    segment_rows = build_segment_rows(report)
    if segment_rows:
        table = format_table(SEGMENT_COLUMNS, segment_rows[:_MAX_SEGMENT_ROWS])
        sections.append(table + _format_omitted_count(len(segment_rows), _MAX_SEGMENT_ROWS, "segments"))
    return "\n\n".join(sections)
