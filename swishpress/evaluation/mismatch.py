"""Tell an undertrained original from data that does not match it, once training on the labels has beaten it.

An undertrained original lacks part of the signal, and what it has is right. On mismatched data it either holds a wrong
signal, so that its predictions correlate negatively with its residuals, or a simple change of the inputs restores a
right one. The original is never trained here: it is only run on such changes, which are called probes.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from swishpress.api.errors import SwishpressError, format_names
from swishpress.data.dataset import Dataset
from swishpress.evaluation.data_checks import get_input_column_name
from swishpress.execution.runner import Outputs, find_finite_rows
from swishpress.graph.signature import Array, Inputs, select_rows
from swishpress.tasks.significance import Z_CRITICAL_99
from swishpress.tasks.task import LabelMismatch, RowPrediction


@dataclass(frozen=True)
class MismatchConfig:
    # These two are fractions of the decrease in squared error that the student achieved.
    # Two swapped columns give a negative covariance of a half, and an undertrained original gives 0 or less.
    max_negative_covariance: float = 0.25
    max_recovered_fraction: float = 0.25
    # A probe must also remove this fraction of the original's squared error. Blending two outputs removes a little.
    min_recovered_error: float = 0.05
    # Each probe is also blended with the original, so these grids can be coarse. A shift is in standard deviations.
    scale_factors: tuple[float, ...] = (-1, 0.001, 0.01, 0.1, 0.5, 2, 4, 10, 100, 1000)
    shifts: tuple[float, ...] = (-3, -1, -0.5, 0.5, 1, 3)
    # The first probe with this fraction of the best one's recovery is reported.
    near_best_fraction: float = 0.8
    row_count: int = 8192
    probe_row_count: int = 1024
    # The probed columns are those on which the student and the original disagree most, on this many rows.
    screening_row_count: int = 128
    max_column_count: int = 8
    # If the probes would cost more than this, a mismatch cannot be ruled out.
    max_macs: float = 3e11


CONFIG = MismatchConfig()

# An input's name, and an index into its flattened values.
_Column = tuple[str, int]
# Maps some columns' values, as [rows, columns], to new values.
_Change = Callable[[Array], Array]
_Model = Callable[[Inputs], Outputs]


@dataclass(frozen=True, eq=False)
class _Probe:
    columns: Sequence[_Column]
    change: _Change
    # Completes "if the columns are".
    description: str


@dataclass(frozen=True)
class MismatchDiagnoser:
    """`baseline` runs the original, which takes `macs_per_row`. `rows` are validation, then training rows."""

    baseline: _Model
    task: RowPrediction
    dataset: Dataset
    rows: Array
    macs_per_row: int

    def find_evidence(self, student: _Model) -> str | None:
        """Return a sentence on why the data may not match, or None if the original is only undertrained."""
        if not self._is_affordable:
            return "The model is too large to look for the cause."
        rows = self.rows[: CONFIG.row_count]
        inputs = select_rows(self.dataset.inputs, rows)
        labels = _center_columns(self.task.standardize_labels(rows))
        predictions = self._predict_rows(self.baseline, inputs)
        residuals = labels - predictions
        squared_error = _compute_covariance(residuals, residuals)
        student_residuals = labels - self._predict_rows(student, inputs)
        gain = squared_error - _compute_covariance(student_residuals, student_residuals)

        probe, recovery = self._find_best_probe(student)
        if probe and recovery > max(CONFIG.max_recovered_fraction * gain, CONFIG.min_recovered_error * squared_error):
            return self._describe_probe(probe)
        return _check_signal(predictions, residuals, gain)

    def detect_column_fault(self, student: _Model) -> LabelMismatch | None:
        """Apply the task's test for a mismatch to the best probe, on the first and on the last of `rows`.

        A student that keeps the original's effects may learn a faulty column only in part, and not fail that test.
        """
        probe = self._find_best_probe(student)[0] if self._is_affordable else None
        if probe is None:
            return None
        mismatches = []
        for rows in (self.rows[-CONFIG.probe_row_count :], self.rows[: CONFIG.probe_row_count]):
            inputs = select_rows(self.dataset.inputs, rows)
            outputs = self._run_probe(probe, inputs)
            if outputs and (mismatch := self.task.detect_label_mismatch(self.baseline(inputs), outputs, rows)):
                mismatches.append(mismatch)
        return replace(mismatches[1], evidence=self._describe_probe(probe)) if len(mismatches) == 2 else None

    @functools.cached_property
    def _columns(self) -> list[_Column]:
        """An integer column may be an index, so it is not probed."""
        arrays = {name: values for name, values in self.dataset.inputs.items() if values.dtype.kind == "f"}
        return [(name, index) for name, values in arrays.items() for index in range(values[0].size)]

    @functools.cached_property
    def _is_affordable(self) -> bool:
        probe_count = len(list(_iter_probes(self._columns[: CONFIG.max_column_count], self._columns)))
        row_count = probe_count * CONFIG.probe_row_count + len(self._columns) * CONFIG.screening_row_count
        return (CONFIG.row_count + row_count) * self.macs_per_row <= CONFIG.max_macs

    def _find_best_probe(self, student: _Model) -> tuple[_Probe | None, float]:
        """Also return the largest decrease in squared error of any probe."""
        rows = self.rows[: CONFIG.probe_row_count]
        inputs = select_rows(self.dataset.inputs, rows)
        predictions = self._predict_rows(self.baseline, inputs)
        residuals = _center_columns(self.task.standardize_labels(rows)) - predictions
        recoveries = {}
        for probe in _iter_probes(self._screen_columns(student), self._columns):
            if outputs := self._run_probe(probe, inputs):
                changes = _center_columns(self.task.standardize_predictions(outputs)) - predictions
                recoveries[probe] = _compute_recovery(changes, residuals)
        max_recovery = max(recoveries.values(), default=0)
        near_best = (probe for probe in recoveries if recoveries[probe] >= CONFIG.near_best_fraction * max_recovery)
        return next(near_best, None), max_recovery

    def _predict_rows(self, model: _Model, inputs: Inputs) -> Array:
        return _center_columns(self.task.standardize_predictions(model(inputs)))

    def _screen_columns(self, student: _Model) -> list[_Column]:
        columns = self._columns
        if len(columns) <= CONFIG.max_column_count:
            return columns
        inputs = select_rows(self.dataset.inputs, self.rows[: CONFIG.screening_row_count])

        def compute_differences(inputs: Inputs) -> Array:
            return np.asarray(self._predict_rows(student, inputs) - self._predict_rows(self.baseline, inputs))

        differences = compute_differences(inputs)

        def compute_importance(column: _Column) -> float:
            changes = compute_differences(_change_columns(inputs, [column], np.flipud)) - differences
            return _compute_covariance(changes, changes)

        return sorted(sorted(columns, key=compute_importance)[-CONFIG.max_column_count :], key=columns.index)

    def _run_probe(self, probe: _Probe, inputs: Inputs) -> Outputs | None:
        """Return None if the original fails on the changed inputs."""
        try:
            outputs = self.baseline(_change_columns(inputs, probe.columns, probe.change))
        except SwishpressError:
            return None
        return outputs if find_finite_rows(outputs).all() else None

    def _describe_probe(self, probe: _Probe) -> str:
        names = format_names([get_input_column_name(self.dataset, *column) for column in probe.columns[:2]])
        subject = {1: f"{names} is", 2: f"{names} are"}.get(len(probe.columns), "all columns are")
        return f"The original does better if {subject} {probe.description}."


def _check_signal(predictions: Array, residuals: Array, gain: float) -> str | None:
    """Look for a mismatch that no probe reverses. `gain` is the student's decrease in squared error."""
    if gain > _compute_covariance(predictions, predictions):
        return "The original misses more of the signal than it has."
    products = np.vecdot(predictions, residuals)
    sampling_error = Z_CRITICAL_99 * products.std() / np.sqrt(len(products))
    if -products.mean() > max(CONFIG.max_negative_covariance * gain, sampling_error):
        return "Part of the original's output is unrelated to these labels."
    if _compute_recovery(predictions, residuals) > CONFIG.max_recovered_fraction * gain:
        return "The original does better if its output is rescaled."
    return None


def _iter_probes(screened: Sequence[_Column], all_columns: Sequence[_Column]) -> Iterator[_Probe]:
    """Yield the probes on one column, then those on two, and then those on all."""
    changes: list[_Change] = [
        lambda values: values - np.nanmean(values, 0),
        lambda values: (values - np.nanmean(values, 0)) / np.nanstd(values, 0).clip(1e-12),
        *(functools.partial(np.multiply, factor) for factor in CONFIG.scale_factors),
        *(functools.partial(_shift_values, shift) for shift in CONFIG.shifts),
    ]
    for column, change in itertools.product(screened, changes):
        yield _Probe([column], change, "rescaled or shifted")
    for pair in itertools.combinations(screened, 2):
        yield _Probe(pair, np.fliplr, "swapped")
    for change in changes if len(all_columns) > 1 else []:
        yield _Probe(all_columns, change, "rescaled or shifted")


def _shift_values(std_count: float, values: Array) -> Array:
    return np.asarray(values + std_count * np.nanstd(values, 0))


def _change_columns(inputs: Inputs, columns: Sequence[_Column], change: _Change) -> Inputs:
    matrices = {name: inputs[name].reshape(len(inputs[name]), -1).copy() for name in {name for name, _ in columns}}
    values = np.stack([matrices[name][:, index] for name, index in columns], 1)
    with np.errstate(all="ignore"):
        for (name, index), new_values in zip(columns, change(values.astype(float)).T, strict=True):
            matrices[name][:, index] = new_values
    return inputs | {name: matrix.reshape(inputs[name].shape) for name, matrix in matrices.items()}


def _center_columns(values: Array) -> Array:
    return np.asarray(values - values.mean(0))


def _compute_covariance(first: Array, second: Array) -> float:
    """Both are centered, and [rows, predictions]. The predictions' covariances are summed."""
    return float(np.vdot(first, second)) / len(first)


def _compute_recovery(changes: Array, residuals: Array) -> float:
    """Return the decrease in squared error from adding the best fraction of `changes` to the predictions."""
    covariance = _compute_covariance(changes, residuals)
    variance = max(_compute_covariance(changes, changes), 1e-24)
    fraction = min(max(covariance / variance, 0), 1)
    return fraction * (2 * covariance - fraction * variance)
