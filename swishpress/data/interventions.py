"""Pairs of rows that differ in one input column, to measure that column's effect on a model's outputs.

A changed row stays plausible. A numeric column moves only as far as it varies given the other columns, and takes only
values that the data has. Setting a one-hot column clears the other columns of its group.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from swishpress.data.perturb import count_row_values
from swishpress.graph.sequences import SequenceLayout
from swishpress.graph.signature import Array, Inputs, count_rows, select_rows


@dataclass(frozen=True)
class InterventionConfig:
    # Arrays are included from the narrowest to the widest, up to this many columns in total.
    max_column_count: int = 2**15
    max_row_count: int = 4096
    max_value_count: int = 2**22
    # Added to the diagonal of the correlation matrix, which is singular if columns are linearly dependent.
    ridge: float = 1e-4
    # Columns are regressed on each other in blocks. A regression on too many columns would leave no residual.
    min_rows_per_block_column: int = 4
    min_block_width: int = 64
    # A column with at most this many distinct values may be a category code, such as the arm of an experiment.
    max_level_count: int = 8


CONFIG = InterventionConfig()


class Interventions:
    """One alternative value for each cell of a sample of rows. Columns are numbered across all included arrays.

    `directions` is [rows, columns]: the sign of each change, or 0 where the value stays.
    `prevalence` is 1 for a numeric column. For a binary one it is 2 sqrt(p (1 - p)), so a rare flag counts less.
    `transition_ids` is [rows, columns]. In a column of few levels, changes between the same two levels share an id.
    In a binary or continuous column, all ids are 0.
    """

    def __init__(self, inputs: Inputs, rows: Array, sequences: SequenceLayout, rng: np.random.Generator) -> None:
        widths = _select_arrays(inputs, sequences)
        affordable_row_count = max(2, CONFIG.max_value_count // count_row_values(inputs))
        self._inputs = select_rows(inputs, rows[: min(CONFIG.max_row_count, affordable_row_count)])
        self.row_count = count_rows(self._inputs)
        self.columns = [(name, index) for name, width in widths.items() for index in range(width)]
        self._offsets = dict(zip(widths, np.cumsum([0, *widths.values()]).tolist(), strict=False))

        arrays = [self._inputs[name].reshape(self.row_count, -1) for name in widths]
        self._values = np.hstack([np.zeros((self.row_count, 0)), *arrays])
        finite = np.where(np.isfinite(self._values), self._values, np.nan)
        self._minimum = np.fmin.reduce(finite)
        maximum = np.fmax.reduce(finite)
        is_constant = ~(self._minimum < maximum)
        self._is_set = (finite == maximum) & ~is_constant
        self.is_binary = (self._is_set | (finite == self._minimum)).all(0) & ~is_constant
        self._group_ids = _find_one_hot_groups(self._is_set, self.is_binary, is_constant)

        # Clearing the set column of a one-hot group would leave a row without a category.
        is_grouped = np.bincount(self._group_ids)[self._group_ids] > 1
        alternatives = np.where(self._is_set & ~is_grouped, self._minimum, maximum)
        self.transition_ids = np.zeros(finite.shape, np.uint8)
        is_numeric = ~self.is_binary & ~is_constant
        for column, resampled in _sample_conditional_values(finite, is_numeric, rng):
            alternatives[:, column], self.transition_ids[:, column] = _round_to_levels(resampled, finite[:, column])
        self._alternatives = np.where(np.isnan(finite), self._values, alternatives)
        self.directions = np.nan_to_num(np.sign(alternatives - finite))
        self.prevalence = np.where(self.is_binary, 2 * self._is_set.std(0), 1.0)

    def get_base_rows(self, row_indices: Array) -> Inputs:
        return select_rows(self._inputs, row_indices)

    def build_changed_rows(self, row_indices: Array, column_indices: Array) -> Inputs:
        """Return the base rows, each with the alternative value in its entry of `column_indices`."""
        is_changed = (self._group_ids == self._group_ids[column_indices, None]) & self._is_set[row_indices]
        is_changed[np.arange(len(row_indices)), column_indices] = True
        rows, columns = np.nonzero(is_changed)
        alternatives = self._alternatives[row_indices[rows], columns]
        # Only the changed cells pass through float64, which cannot hold every 64-bit id.
        values = np.where(columns == column_indices[rows], alternatives, self._minimum[columns])
        changed = self.get_base_rows(row_indices)
        for name, offset in self._offsets.items():
            width = changed[name][0].size
            in_array = (offset <= columns) & (columns < offset + width)
            np.put(
                changed[name],
                rows[in_array] * width + columns[in_array] - offset,
                values[in_array].astype(changed[name].dtype),
            )
        return changed


def _select_arrays(inputs: Inputs, sequences: SequenceLayout) -> dict[str, int]:
    """Return the widths of the numeric inputs to include. A position in a token sequence is not a column."""
    excluded = (sequences.token_input, *sequences.structure_inputs)
    names = [name for name, values in inputs.items() if values.dtype.kind in "fiub" and name not in excluded]
    widths: dict[str, int] = {}
    for name in sorted(names, key=lambda name: inputs[name][0].size):
        width = inputs[name][0].size
        if width and sum(widths.values()) + width <= CONFIG.max_column_count:
            widths[name] = width
    return widths


def _find_one_hot_groups(is_set: Array, is_binary: Array, is_constant: Array) -> Array:
    """Return a group id for each column. Consecutive binary columns that are never set together share one.

    A constant column does not end a group, since it may be a category that the sample lacks.
    """
    group_ids = np.arange(len(is_binary))
    covered_rows = np.zeros(len(is_set), bool)
    previous_column = None
    for column in np.flatnonzero(~is_constant):
        if is_binary[column] and previous_column is not None and not (covered_rows & is_set[:, column]).any():
            group_ids[column] = group_ids[previous_column]
            covered_rows = covered_rows | is_set[:, column]
        else:
            covered_rows = is_set[:, column]
        previous_column = column if is_binary[column] else None
    return group_ids


def _sample_conditional_values(
    values: Array, is_selected: Array, rng: np.random.Generator
) -> Iterator[tuple[int, Array]]:
    """Yield each selected column's index, and its values with another row's regression residual in place of their own.

    A column is regressed on the other columns of its block. Missing values in `values` are NaN.
    """
    block_width = max(CONFIG.min_block_width, len(values) // CONFIG.min_rows_per_block_column)
    block_count = max(1, math.ceil(values.shape[1] / block_width))
    for columns in np.array_split(np.arange(values.shape[1]), block_count):
        if not is_selected[columns].any():
            continue
        residuals = _compute_regression_residuals(values[:, columns])
        resampled = values[:, columns] - residuals + rng.permutation(residuals)
        for index in np.flatnonzero(is_selected[columns]):
            yield int(columns[index]), resampled[:, index]


def _compute_regression_residuals(values: Array) -> Array:
    """Return each column's residuals from its linear regression on all other columns."""
    masked = np.ma.masked_invalid(values)
    stds = np.ma.filled(masked.std(0), 0)
    standardized = np.ma.filled(masked - masked.mean(0), 0) / np.where(stds > 0, stds, 1)
    correlation = standardized.T @ standardized / len(values)
    precision = np.linalg.inv(correlation + CONFIG.ridge * np.eye(len(correlation)))
    return np.asarray(standardized @ (precision / precision.diagonal()) * stds)


def _round_to_levels(resampled: Array, values: Array) -> tuple[Array, Array]:
    """Round `resampled` to the nearest of a column's `values`. Also return each row's transition id."""
    levels = np.unique(values[~np.isnan(values)])
    new_indices = np.searchsorted((levels[1:] + levels[:-1]) / 2, resampled)
    if len(levels) > CONFIG.max_level_count:
        return levels[new_indices], np.zeros_like(new_indices)
    lower, upper = np.sort([np.searchsorted(levels, values), new_indices], 0)
    return levels[new_indices], lower * len(levels) + upper
