"""Outputs that describe one label's distribution in several columns: quantiles, or a mean and a variance."""

from dataclasses import dataclass

import numpy as np

from swishpress.api.check_id import CheckId
from swishpress.execution.runner import Outputs
from swishpress.graph.signature import Array
from swishpress.tasks.regression import Regression
from swishpress.tasks.task import ColumnSelector, Scorer, Task


@dataclass(frozen=True)
class QuantileConfig:
    # Of two columns, the second may be a standard deviation that happens to be a valid quantile.
    min_quantile_count: int = 3
    # Adjacent quantiles are in order on at least this fraction of the rows. Trained quantiles sometimes cross.
    min_ordered_fraction: float = 0.9


CONFIG = QuantileConfig()


def find_closest_column(predictions: Array, labels: Array) -> int:
    """Return the index of the column with the lowest squared error. `labels` has shape [rows, 1]."""
    return int(np.square(predictions - labels).mean(0).argmin())


def is_quantile_output(predictions: Array, labels: Array) -> bool:
    """Return whether the columns have one order, and each predicts a quantile of `labels` better than a constant."""
    if predictions.shape[1] < CONFIG.min_quantile_count:
        return False
    sorted_columns = predictions[:, np.argsort(predictions.mean(0))]
    is_ordered = (np.diff(sorted_columns, axis=1) >= 0).mean(0) >= CONFIG.min_ordered_fraction
    return bool(is_ordered.all() and _is_better_than_constant(predictions, labels).all())


def _is_better_than_constant(predictions: Array, labels: Array) -> Array:
    """Compare each column with the best constant by the pinball loss, at the quantile level that the column covers."""
    levels = (predictions > labels).mean(0)

    def compute_pinball_loss(values: Array) -> Array:
        residuals = labels - values
        return np.asarray(np.maximum(levels * residuals, (levels - 1) * residuals).mean(0))

    return np.asarray(compute_pinball_loss(predictions) < compute_pinball_loss(np.quantile(labels, levels)))


class QuantileRegression(Regression):
    """Every column of `labels` is the same label. An outer quantile's R² may be negative, so it is not required."""

    def check_chance_level(self, outputs: Outputs, rows: Array) -> str | None:
        if _is_better_than_constant(self.columns.to_array(outputs), self._labels[rows, :1]).any():
            return None
        return "no column of the output predicts the label or a quantile of it. Name one target for each column"


@dataclass(frozen=True)
class LabelCoverage(Task):
    """Reports the fraction of `labels` below each of `columns`. `Regression` has the checks on it."""

    columns: ColumnSelector
    check_ids: list[CheckId]
    labels: Array

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        return lambda _: []

    def compute_quality(self, outputs: Outputs, rows: Array) -> dict[str, float]:
        coverage = (self.columns.to_array(outputs) > self.labels[rows]).mean(0)
        return dict(zip(map(str, self.check_ids), coverage.tolist(), strict=True))
