"""Find slices of the rows automatically, and detect one that degrades far more than the overall limit allows.

A slice is too small to confirm a limit, so this check uses all real rows, and fails only on significant degradation.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse, special

from swishpress.api.check_id import CheckId
from swishpress.evaluation.bounds import SIGNIFICANCE
from swishpress.evaluation.results import CheckResult
from swishpress.graph.signature import Array
from swishpress.tasks.task import RowScores


@dataclass(frozen=True)
class SliceConfig:
    # A slice's limit is this multiple of the overall limit, or of the overall degradation if that is larger.
    limit_factor: float = 5
    # The fraction of rows in each tail slice of a continuous column.
    tail_fraction: float = 0.01
    # The quantiles that divide an output into bands.
    band_quantiles: tuple[float, ...] = (0.05, 0.2, 0.4, 0.6, 0.8, 0.95)
    # A column with at most this many distinct values is categorical.
    max_category_count: int = 64
    min_row_count: int = 8
    # With more output columns than this, outputs have no bands, and the scores are averaged over the columns.
    max_output_count: int = 32
    # From a wider array, such as an image, evenly spaced columns are used.
    max_column_count: int = 4096


CONFIG = SliceConfig()

# Indexes the arrays of `SliceDegradation`: (slice, target, check).
SliceCheckIndex = tuple[int, int, int]


@dataclass(frozen=True)
class RowSlice:
    """The rows where `low <= arrays[name][:, column] <= high`. Bounds of NaN select the missing values."""

    name: str
    column: int
    low: object
    high: object

    @property
    def selects_missing(self) -> bool:
        return self.low != self.low

    def format_condition(self, column_name: str) -> str:
        low, high = (f"{bound:.4g}" if isinstance(bound, float) else repr(bound) for bound in (self.low, self.high))
        if self.selects_missing:
            return f"{column_name} is missing"
        if self.low == self.high:
            return f"{column_name} = {low}"
        if self.low == -np.inf:
            return f"{column_name} <= {high}"
        if self.high == np.inf:
            return f"{column_name} >= {low}"
        return f"{low} <= {column_name} <= {high}"


class SliceSet:
    """Slices for each value of a categorical column, both tails of any other, and bands of the baseline's outputs.

    `sample` maps the names of inputs and outputs to arrays of [rows, columns].
    """

    def __init__(self, sample: dict[str, Array], output_names: list[str]) -> None:
        self.slices: list[RowSlice] = []
        has_bands = sum(sample[name].shape[1] for name in output_names) <= CONFIG.max_output_count
        for name, values in sample.items():
            band_quantiles = CONFIG.band_quantiles if has_bands and name in output_names else ()
            stride = math.ceil(values.shape[1] / CONFIG.max_column_count)
            for column, sorted_values in zip(itertools.count(0, stride), np.sort(values.T[::stride], axis=1)):
                self._add_column_slices(name, column, sorted_values, band_quantiles)

    def _add_column_slices(
        self, name: str, column: int, sorted_values: Array, band_quantiles: tuple[float, ...]
    ) -> None:
        if sorted_values.dtype.kind == "f" and np.isnan(sorted_values[-1]):
            self.slices.append(RowSlice(name, column, np.nan, np.nan))
            sorted_values = sorted_values[~np.isnan(sorted_values)]
        for low, high in _find_intervals(sorted_values, band_quantiles):
            start = 0 if low == -np.inf else np.searchsorted(sorted_values, low)
            stop = len(sorted_values) if high == np.inf else np.searchsorted(sorted_values, high, "right")
            # A slice with over half of the rows cannot differ much from the whole.
            if stop - start <= len(sorted_values) / 2:
                self.slices.append(RowSlice(name, column, low, high))

    def compute_membership(self, arrays: dict[str, Array]) -> sparse.csr_array:
        """Return an indicator matrix of [slices + 1, rows]. The additional, last slice contains all rows."""
        columns = {name: np.ascontiguousarray(values.T) for name, values in arrays.items()}
        row_count = len(next(iter(arrays.values())))
        row_indices = []
        for row_slice in self.slices:
            values = columns[row_slice.name][row_slice.column]
            if row_slice.selects_missing:
                is_member = np.isnan(values)
            else:
                is_member = (values >= row_slice.low) & (values <= row_slice.high)
            row_indices.append(np.flatnonzero(is_member))
        row_indices.append(np.arange(row_count))
        offsets = np.cumsum([0, *map(len, row_indices)])
        shape = (len(row_indices), row_count)
        return sparse.csr_array((np.ones(offsets[-1]), np.concatenate(row_indices), offsets), shape)


def _find_intervals(sorted_values: Array, band_quantiles: tuple[float, ...]) -> list[tuple[Any, Any]]:
    """Return the inclusive bounds of the candidate slices of one column."""
    row_count = len(sorted_values)
    run_starts = np.flatnonzero(np.r_[True, sorted_values[1:] != sorted_values[:-1]])[:row_count]
    if len(run_starts) <= CONFIG.max_category_count or sorted_values.dtype == object:
        is_frequent = np.diff(run_starts, append=row_count) >= CONFIG.min_row_count
        return [(value, value) for value in sorted_values[run_starts[is_frequent]].tolist()]
    last_index = row_count - 1
    quantiles = np.array([CONFIG.tail_fraction, *band_quantiles, 1 - CONFIG.tail_fraction])
    edge_indices = (quantiles * last_index).round().clip(CONFIG.min_row_count, last_index - CONFIG.min_row_count)
    edges = sorted_values[edge_indices.astype(int)].tolist()
    bands = list(itertools.pairwise(edges)) if band_quantiles else []
    return [(-np.inf, edges[0]), *bands, (edges[-1], np.inf)]


def _is_averaged(scores: RowScores) -> bool:
    return len(scores.check_ids) > CONFIG.max_output_count


def sum_scores_by_slice(membership: sparse.csr_array, scores: RowScores) -> Array:
    """Return [slices + 1, 6, checks].

    Axis 1 holds the sums of 1, `baseline_loss`, `baseline_deviation`, `loss_delta`, and the squares of the last two.
    """
    ones = np.ones_like(scores.baseline_deviation)
    baseline_loss = ones if scores.baseline_loss is None else scores.baseline_loss
    terms = [ones, baseline_loss, scores.baseline_deviation, scores.effective_loss_delta]
    if _is_averaged(scores):
        terms = [term.mean(1, keepdims=True) for term in terms]
    terms += [np.square(term) for term in terms[2:]]
    return np.asarray(membership @ np.hstack(terms)).reshape(membership.shape[0], len(terms), -1)


class SliceDegradation:
    """The degradation of each slice, from the result of `sum_scores_by_slice`.

    Each array is [slices + 1, 2, checks]. The two targets are the baseline's outputs, and the labels.

    Attributes:
        change: The point estimate.
        change_lower_bound: Its lower confidence bound, with a Bonferroni correction for the number of slices.
    """

    def __init__(self, sums: Array, scores: RowScores) -> None:
        row_counts = sums[:, :1].clip(1)
        baseline_losses = sums[:, 1:2] / row_counts
        means = sums[:, 2:4] / row_counts
        degrees_of_freedom = (row_counts - 1).clip(1)
        standard_errors = np.sqrt((sums[:, 4:] / row_counts - np.square(means)).clip(0) / degrees_of_freedom)
        t_quantiles = special.stdtrit(degrees_of_freedom[:, :, :1], SIGNIFICANCE / means.size)
        scales = np.maximum(baseline_losses, np.maximum(1, baseline_losses[-1]))

        def to_change(losses: Array) -> Array:
            return np.where(row_counts >= CONFIG.min_row_count, scores.transform(losses.clip(0) / scales), 0)

        self.change = to_change(means)
        self.change_lower_bound = to_change(means + t_quantiles * standard_errors)
        if _is_averaged(scores):
            self._check_ids: list[CheckId] = [replace(scores.check_ids[0], subject=None)]
            overall_limits: Array | float = float(np.mean(scores.limits))
        else:
            self._check_ids = scores.check_ids
            overall_limits = scores.limits
        overall_change = scores.transform(means[-1].clip(0) / scales[-1])
        self._base_limits = np.broadcast_to(CONFIG.limit_factor * overall_limits, means.shape)
        self.limits = np.maximum(self._base_limits, CONFIG.limit_factor * overall_change)

    def get_check_id(self, index: SliceCheckIndex) -> CheckId:
        return self._check_ids[index[2]]

    def find_worst_slices(self, count: int) -> list[SliceCheckIndex]:
        """Return the worst entry of each of the `count` worst slices, excluding the slice of all rows."""
        order = np.lexsort([(-values / self.limits)[:-1].ravel() for values in (self.change, self.change_lower_bound)])
        entries = np.transpose(np.unravel_index(order[: count * self.limits[0].size], self.limits.shape)).tolist()
        worst_by_slice: dict[int, SliceCheckIndex] = {}
        for slice_index, target_index, check_index in entries:
            worst_by_slice.setdefault(slice_index, (slice_index, target_index, check_index))
        return [index for index in worst_by_slice.values() if self.change[index]][:count]

    def build_check(self) -> tuple[CheckResult, int]:
        """Return the check on the worst slice, and that slice's index."""
        index: Any = np.unravel_index(np.argmax(self.change_lower_bound / self.limits), self.limits.shape)
        check_id = replace(self.get_check_id(index), scope="slices")
        check = CheckResult.from_exact_value(check_id, self.change_lower_bound[index], self.limits[index])
        return replace(check, limit_factor=float(self.limits[index] / self._base_limits[index])), int(index[0])
