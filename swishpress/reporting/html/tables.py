"""The page's tables. Rows that measure quality are sorted worst first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from swishpress.api.check_id import CheckId
from swishpress.api.report import Check, LayerFigures, Report
from swishpress.reporting import text
from swishpress.reporting.metric_specs import get_metric_spec

_VISIBLE_ROW_COUNT = 12
_VISIBLE_SLICE_COUNT = 5
_SCOPE_DESCRIPTIONS = {
    "slices": "the most degraded slice of rows",
    "segments": "the most degraded segment",
    "batches": "including the effect of a row's batch on its output",
}
# A non-finite value divided by the largest limit that `Options` allows.
_NON_FINITE_RATIO = text.NON_FINITE_THRESHOLD / 1e15


@dataclass(frozen=True)
class Table:
    """The rows after the first `visible_row_count` are collapsed."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    visible_row_count: int = _VISIBLE_ROW_COUNT

    @property
    def is_numeric_by_column(self) -> list[bool]:
        return [any(isinstance(value, int | float) for value in column) for column in zip(*self.rows, strict=True)]


@dataclass(frozen=True)
class AnnotatedCell:
    text: "str | LimitRatioCell"
    note: str | None


@dataclass(frozen=True)
class LimitRatioCell:
    """A value divided by its limit, drawn as a bar."""

    ratio: float

    @property
    def bar_fraction(self) -> float:
        return min(1, max(0, self.ratio))

    def __str__(self) -> str:
        if self.ratio == math.inf:
            return "exceeded"
        if self.ratio >= _NON_FINITE_RATIO:
            return "not finite"
        return f"{text.format_number(self.ratio)}x" if self.ratio >= 10 else f"{max(0, self.ratio):.0%}"


def build_comparison_table(report: Report) -> Table:
    cost_rows = text.build_cost_rows(report)
    rows = cost_rows + text.build_quality_rows(report)
    return Table(text.get_comparison_columns(report), rows, visible_row_count=len(cost_rows) + _VISIBLE_ROW_COUNT)


def _describe_check(check: Check) -> str:
    scope = CheckId.from_string(check.metric).scope
    description = _SCOPE_DESCRIPTIONS[scope] if scope else get_metric_spec(check.metric).description
    return ": ".join(filter(None, [description, check.where]))


def build_check_table(report: Report) -> Table:
    rows = []
    for check in sorted(report.checks, key=text.compute_upper_bound_ratio, reverse=True):
        row: list[object] = [AnnotatedCell(check.metric, _describe_check(check))]
        change, bound, limit = text.format_check_values(report, check)
        if text.is_lower_bound(check.metric, check.interval):
            row += [text.format_slice_loss(report, check), AnnotatedCell(bound, "lower bound"), limit]
        else:
            row += [change, bound, limit]
        if text.has_requested_limit(report, check):
            row += [LimitRatioCell(text.compute_upper_bound_ratio(check)), check.option]
        else:
            row += [None, None]
        rows.append(row)
    # A verify job also has checks on its interface and its budgets.
    value_column = "measured" if report.kind == "verify" else "quality lost"
    return Table(["check", value_column, "bound", "limit", "limit used", "set by"], rows)


def build_slice_table(report: Report) -> Table:
    rows = []
    for row_slice in report.slices:
        metric = row_slice.metric
        row: list[object] = [
            AnnotatedCell(row_slice.where, text.strip_slice_prefix(metric)),
            row_slice.rows,
            text.format_against_limit(row_slice.change, row_slice.limit, metric),
            text.format_against_limit(row_slice.beyond_chance, row_slice.limit, metric),
        ]
        if report.has_derived_tolerance:
            row += [text.NO_LIMIT, None]
        else:
            limit_ratio = row_slice.beyond_chance / row_slice.limit
            row += [text.format_with_unit(row_slice.limit, metric), LimitRatioCell(limit_ratio)]
        rows.append(row)
    columns = ["slice", "rows", "quality lost", "lower bound", "limit", "limit used"]
    return Table(columns, rows, visible_row_count=_VISIBLE_SLICE_COUNT)


def build_segment_table(report: Report) -> Table:
    return Table(text.SEGMENT_COLUMNS, text.build_segment_rows(report))


def _describe_layer_action(layer: LayerFigures) -> str:
    action = layer.action.replace("_", " ")
    return f"{action}, INT8" if layer.int8 else action


def build_layer_table(report: Report) -> Table:
    rows = [
        [
            AnnotatedCell(layer.name, _describe_layer_action(layer)),
            f"{layer.inputs} \N{MULTIPLICATION SIGN} {layer.outputs}",
            f"{layer.kept_inputs} \N{MULTIPLICATION SIGN} {layer.kept_outputs}" if layer.multiplications else None,
            layer.rank,
            layer.original_multiplications,
            layer.multiplications,
        ]
        for layer in report.layers
    ]
    columns = ["layer", "shape before", "shape after", "rank", "multiplications before", "multiplications after"]
    return Table(columns, rows)
