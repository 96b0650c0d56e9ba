"""Reject rows of totals, subtotals and averages, which spreadsheets add to a table and which are not samples.

A summary row is recognized by its caption, such as "Total", or by values that lie outside the range of a window of
adjacent rows and equal its sums. Any other statistic needs a caption, or must be in the table's footer and match in
every column: a grid's center point or corner, a row that was imputed with means and a row of a slowly varying series
all equal a statistic of other rows.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from swishpress.api.errors import format_names
from swishpress.data.chunks import stack_columns
from swishpress.data.storage import iterate_chunks
from swishpress.graph.signature import Array
from swishpress.importers.tables.table import TextCell, make_dataset_error

# Cells that may caption a summary row. Most of these are also valid names or categories.
CAPTION_PATTERN = (
    r"^\s*((.*\s)?(sub-?)?totals?|sum|average|avg|mean|median|min|minimum|max|maximum|std|stdev|count"
    r"|summe|gesamt|gesamtergebnis|mittelwert|moyenne|totale|totaal|promedio)[\s:.]*$"
)
_UNAMBIGUOUS_CAPTION = re.compile(r"(sub[- ]?|grand )totals?[\s:.]*", re.IGNORECASE)
# Captions that are also personal names.
_PERSONAL_NAMES = ("Max", "Min")
_ADVICE = "Remove it and any other rows of totals, subtotals or statistics."


@dataclass(frozen=True)
class SummaryRowConfig:
    # The number of rows tested among the outliers, and among the captioned rows.
    candidate_count: int = 8
    # The number of columns that are compared.
    max_column_count: int = 16
    # The smallest window of rows that a row may summarize.
    min_window_size: int = 3
    # The largest window that is tested, apart from the one that extends to the table's start or end.
    max_window_size: int = 4096
    # The relative error of a sum or mean that was written with six significant digits.
    relative_tolerance: float = 1e-5
    # An uncaptioned total exceeds the window's largest magnitude by this factor in some column. The factor is above 2,
    # because each term of 1, 2, 4, ... is close to the sum of the previous terms.
    min_total_ratio: float = 2.25
    # A column's step size is this quantile of the gaps between its distinct values.
    step_quantile: float = 0.25
    # A match counts only if the estimated probability of a coincidence is at most this.
    max_coincidence_probability: float = 1e-6
    # The number of last rows that are compared with the statistics of all rows above them.
    footer_size: int = 4
    # A footer's match in a column is evidence if at most this fraction of the rows above match there too.
    max_match_frequency: float = 0.1
    min_evidence_column_count: int = 3


_CONFIG = SummaryRowConfig()


@dataclass(frozen=True)
class _Neighbours:
    """The `rows` on one side of a row, nearest first, with each column's sum and count of non-missing values."""

    rows: Array
    sums: Array
    counts: Array


def require_no_summary_rows(
    columns: Sequence[Array],
    row_numbers: Array,
    captions: Sequence[TextCell],
    label_columns: Collection[str] = (),
    *,
    has_numeric_label: bool = False,
) -> None:
    """`columns` are the numeric scalar columns, labels last. `captions` are the cells that match `CAPTION_PATTERN`.

    In `label_columns`, even "Subtotal" may be the name of a class.
    """
    caption_counts = Counter((cell.column, cell.text) for cell in captions)
    for cell in captions:
        is_unique = caption_counts[cell.column, cell.text] == 1
        is_edge_row = cell.row_number in (row_numbers[0], row_numbers[-1])
        is_unambiguous = cell.column not in label_columns and _UNAMBIGUOUS_CAPTION.fullmatch(cell.text)
        if is_unambiguous or (is_unique and is_edge_row and cell.text not in _PERSONAL_NAMES):
            raise make_dataset_error(
                f"Row {cell.row_number} is a summary row, not a sample: column {format_names([cell.column])} holds "
                f"{format_names([cell.text])}. {_ADVICE}"
            )
    if not columns:
        return
    column_count = min(len(columns), _CONFIG.max_column_count)
    selected_columns = [columns[index] for index in np.linspace(0, len(columns) - 1, column_count, dtype=int)]
    values = stack_columns(selected_columns)
    captioned_indices = np.searchsorted(row_numbers, [cell.row_number for cell in captions])
    # Extreme values may overflow to infinity, which matches nothing.
    with np.errstate(all="ignore"):
        sample = np.nan_to_num(values[:: math.ceil(len(values) / _CONFIG.max_window_size)].astype(float))
        step_sizes = np.array([_estimate_step_size(column) for column in sample.T])
        candidates = _select_candidates(values, sample, captioned_indices)
        for index, direction, neighbours in _iterate_neighbours(values, candidates):
            row = values[index].astype(float)
            window_size = _find_summarized_window(row, neighbours, step_sizes, has_caption=index in captioned_indices)
            if window_size:
                texts = [cell.text for cell in captions if cell.row_number == row_numbers[index]]
                caption = f" ({format_names(texts)})" if texts else ""
                raise make_dataset_error(
                    f"Row {row_numbers[index]}{caption} is a summary row, not a sample: it holds the totals or "
                    f"averages of the {window_size} rows {direction} it. {_ADVICE}"
                )
        for index in range(max(1, len(values) - _CONFIG.footer_size), len(values)):
            if statistic := _find_matching_statistic(values[index].astype(float), values[:index], has_numeric_label):
                raise make_dataset_error(
                    f"Row {row_numbers[index]} is a summary row, not a sample: it holds each column's {statistic} "
                    f"over the {index} rows above it. {_ADVICE}"
                )


def _find_matching_statistic(row: Array, rows_above: Array, has_numeric_label: bool) -> str | None:
    """Return the name of the statistic of `rows_above` that `row` holds in every column, unless a sample could too."""
    chunks = (np.ascontiguousarray(chunk.T) for (chunk,) in iterate_chunks(rows_above))
    extremes = np.array([[np.fmin.reduce(columns, 1), np.fmax.reduce(columns, 1)] for columns in chunks])
    minima = np.fmin.reduce(extremes[:, 0]).astype(float)
    maxima = np.fmax.reduce(extremes[:, 1]).astype(float)
    sums, counts = _sum_columns(rows_above)
    tolerances, sum_tolerances = _compute_tolerances(row, rows_above[-_CONFIG.max_window_size :], counts)
    # An average near 0 has few significant digits, if the table has a fixed number of decimals.
    tolerances = np.maximum(tolerances, _CONFIG.relative_tolerance * (maxima - minima))
    # A symmetric design's center point is a sample.
    is_midrange = np.abs((minima + maxima) / 2 - row) <= tolerances
    # Each statistic, the tolerance of its match, and the columns in which a sample is not expected to match.
    statistics = {
        "minimum": (minima, tolerances, True),
        "maximum": (maxima, tolerances, True),
        # Inputs are imputed with their means, but labels are not.
        "average": (sums / counts, tolerances + sum_tolerances / counts, has_numeric_label & ~is_midrange),
        # In a column of one sign, a total is recognized by its magnitude, and 1, 2, 4, ... is not a series of totals.
        "total": (sums, tolerances + sum_tolerances, (minima < 0) & (maxima > 0) & ~is_midrange),
    }
    for name, (expected, match_tolerances, is_informative) in statistics.items():
        if (np.abs(expected - row) <= match_tolerances).all():
            is_match = np.abs(rows_above - expected) <= match_tolerances
            if _is_match_improbable(is_match[:, np.broadcast_to(is_informative, len(row))]):
                return name
    return None


def _is_match_improbable(is_match: Array) -> bool:
    """`is_match[row, column]` is whether a sample matches there. Return whether one is unlikely to in all columns."""
    frequencies = np.maximum(is_match.sum(0), 1) / len(is_match)
    is_evidence = frequencies <= _CONFIG.max_match_frequency
    evidence_count = is_evidence.sum()
    # In a grid or a sorted table the columns are dependent, and some sample matches in most of them.
    are_independent = 2 * is_match[:, is_evidence].sum(1).max() <= evidence_count
    return bool(
        evidence_count >= _CONFIG.min_evidence_column_count
        and are_independent
        and frequencies[is_evidence].prod() <= _CONFIG.max_coincidence_probability
    )


def _compute_tolerances(row: Array, window: Array, counts: Array) -> tuple[Array, Array]:
    """Return the rounding error of each value in `row`, and that of a sum of `counts` values like those in `window`."""
    row_tolerances = _estimate_resolution(row) / 2 + _CONFIG.relative_tolerance * np.abs(row)
    # Each summed cell may have been rounded after the total was computed.
    return row_tolerances, _estimate_resolution(window.astype(float)).min(0) * np.sqrt(counts)


def _sum_columns(values: Array) -> Array:
    """Return [2, columns]: the sum and the count of each column's non-missing values."""
    totals = np.zeros((2, values.shape[1]))
    for (chunk,) in iterate_chunks(values):
        columns = np.ascontiguousarray(chunk.T)
        totals += [np.nansum(columns, 1, float), (~np.isnan(columns)).sum(1)]
    return totals


def _iterate_neighbours(values: Array, indices: list[int]) -> Iterator[tuple[int, str, _Neighbours]]:
    """Yield the rows above and then below each of the sorted `indices`. The table is summed only once."""
    # The parts alternate between the rows in between and a row of `indices`.
    boundaries = [0, *(boundary for index in indices for boundary in (index, index + 1)), len(values)]
    totals = np.array([_sum_columns(values[start:stop]) for start, stop in itertools.pairwise(boundaries)])
    sums, counts = totals.swapaxes(0, 1)
    for position, index in enumerate(indices):
        above = slice(2 * position + 1)
        below = slice(2 * position + 2, None)
        yield index, "above", _Neighbours(values[:index][::-1], sums[above].sum(0), counts[above].sum(0))
        yield index, "below", _Neighbours(values[index + 1 :], sums[below].sum(0), counts[below].sum(0))


def _select_candidates(values: Array, sample: Array, captioned_indices: Array) -> list[int]:
    """Return the indices of the first and last row, the largest outliers and the first captioned rows."""
    count = _CONFIG.candidate_count
    stds = sample.std(0)
    medians = np.median(sample, 0)
    outlier_indices = np.zeros(0, int)
    outlier_scores = np.zeros(0)
    offset = 0
    for (chunk,) in iterate_chunks(values):
        scores = np.concatenate([outlier_scores, np.nan_to_num(np.abs(chunk - medians) / stds)[:, stds > 0].sum(1)])
        indices = np.concatenate([outlier_indices, offset + np.arange(len(chunk))])
        largest = np.argpartition(scores, -min(count, len(scores)))[-count:]
        outlier_indices = indices[largest]
        outlier_scores = scores[largest]
        offset += len(chunk)
    return sorted({0, len(values) - 1, *outlier_indices, *captioned_indices[:count]})


def _find_summarized_window(row: Array, neighbours: _Neighbours, step_sizes: Array, *, has_caption: bool) -> int | None:
    """Return the number of leading `neighbours` whose sums or means `row` holds in most columns, or None."""
    if len(neighbours.rows) < _CONFIG.min_window_size:
        return None
    nearest = neighbours.rows[: _CONFIG.max_window_size].astype(float)

    # The statistics of each window size, as [window size, column]. The last window has all of `neighbours`.
    counts = (~np.isnan(nearest)).cumsum(0)
    sums = np.nancumsum(nearest, 0)
    counts[-1] = neighbours.counts
    sums[-1] = neighbours.sums
    magnitude_ratios = np.abs(row) / np.fmax.accumulate(np.abs(nearest))

    row_tolerance, sum_tolerance = _compute_tolerances(row, nearest, counts)
    sum_errors = np.abs(sums - row)
    mean_errors = np.abs(sums / counts - row)
    is_sum = sum_errors <= row_tolerance + sum_tolerance
    is_mean = mean_errors <= row_tolerance + sum_tolerance / counts
    is_match = is_sum | is_mean
    match_counts = is_match.sum(1)

    is_eligible = 2 * match_counts > len(row)
    is_eligible[: _CONFIG.min_window_size - 1] = False
    # Constant and periodic columns match with a value from the window, so such a value is no evidence.
    is_evidence = is_match & ~np.logical_or.accumulate(np.abs(nearest - row) <= row_tolerance)
    if not has_caption:
        # In a smooth series, a row often equals the mean of a shorter window.
        is_evidence[:-1] &= is_sum[:-1]
        is_eligible &= (is_evidence & is_sum & (magnitude_ratios > _CONFIG.min_total_ratio)).any(1)
    evidence_counts = np.where(is_eligible, is_evidence.sum(1), 0)
    if not evidence_counts.any():
        return None

    # The errors in units of a sum. A match is never closer than the column's step size, or than float32 can show.
    errors = np.where(is_sum, sum_errors, mean_errors * counts)
    errors = np.maximum(errors, np.maximum(step_sizes, np.finfo(np.float32).eps * np.abs(sums)))
    # Test the closest match among the windows with the most evidence.
    log_errors = np.where(is_evidence, np.log(errors), 0).sum(1)
    index = int(np.lexsort((log_errors, -evidence_counts))[0])
    is_selected = is_evidence[index]
    is_last_window = index == len(nearest) - 1
    # Each choice of matching columns, and each shorter window, is one more chance of a coincidence.
    trial_count = math.comb(len(row), match_counts[index]) * (1 if is_last_window else index + 1)
    probability = _estimate_match_probability(nearest[: index + 1, is_selected], errors[index, is_selected])
    if trial_count * probability > _CONFIG.max_coincidence_probability:
        return None
    return len(neighbours.rows) if is_last_window else index + 1


def _estimate_match_probability(window: Array, errors: Array) -> float:
    """Return the probability that the sum of a similar `window` is within `errors` of a given row.

    The singular values are the standard deviations of the sum along independent directions, in units of `errors`.
    Constant, duplicated and collinear columns therefore add no evidence.
    """
    scaled = np.nan_to_num((window - np.nanmean(window, 0)) / errors, posinf=0, neginf=0)
    return float(1 / np.maximum(np.linalg.svdvals(scaled), 1).prod())


def _estimate_step_size(column: Array) -> float:
    """Return a typical gap between distinct values. Scaled integers have many digits, and still match by chance."""
    gaps = np.diff(np.unique(column))
    return float(np.quantile(gaps, _CONFIG.step_quantile)) if len(gaps) else math.inf


def _estimate_resolution(values: Array) -> Array:
    """Return the unit of each value's last decimal digit: 1 for 500, 0.01 for 2.25, and 0 beyond four decimals."""
    resolution = np.zeros(values.shape)
    for decimal_count in range(4, -1, -1):
        is_rounded = np.abs(values - values.round(decimal_count)) <= np.finfo(np.float32).eps * np.abs(values)
        resolution[is_rounded | np.isnan(values)] = 10.0**-decimal_count
    return resolution
