"""The metrics that a user may limit, each as a mean over rows.

A metric that is not a plain mean is written as its value plus each row's influence on it (the delta method).
Classification metrics take probabilities and one-hot targets as [rows, labels, classes]. Others take [rows, columns].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from swishpress.graph.signature import Array
from swishpress.tasks.metric import MetricFormula
from swishpress.tasks.ranking import compute_row_average_precision
from swishpress.tasks.significance import Z_CRITICAL_99
from swishpress.tasks.task import UNSEEN_ERROR_PSEUDOCOUNT, to_rms


@dataclass(frozen=True)
class FormulaConfig:
    calibration_bin_count: int = 10
    # The quantile of `p99_error`.
    error_quantile: float = 0.99
    # The error density is estimated over the quantiles within this distance of `error_quantile`.
    quantile_half_window: float = 0.005
    window_point_count: int = 11
    # Nearest neighbors are searched within pools of at most this many rows.
    max_pool_size: int = 4096


CONFIG = FormulaConfig()

RowFunction = Callable[[Array, Array], Array]


def get_scored_classes(class_count: int) -> slice:
    """Return the positive class of a binary label, which determines the other, or else all classes."""
    return slice(1 if class_count == 2 else 0, None)


def _create_macro_average(compute_class_values: RowFunction) -> RowFunction:
    """Average a one-versus-rest metric over the scored classes that are present, separately for each label."""

    def compute_label_values(probabilities: Array, targets: Array) -> Array:
        class_count = targets.shape[1]
        is_present = targets.any(0)
        present = [index for index in range(class_count)[get_scored_classes(class_count)] if is_present[index]]
        values = np.zeros(len(targets))
        # Indexing copies each class's values into contiguous memory.
        for class_probabilities, positives in zip(probabilities.T[present], targets.T[present], strict=True):
            values += compute_class_values(class_probabilities, positives) / len(present)
        return values

    def compute_row_values(probabilities: Array, targets: Array) -> Array:
        return np.stack(list(map(compute_label_values, probabilities.swapaxes(0, 1), targets.swapaxes(0, 1))), 1)

    return compute_row_values


def _compute_row_ratio(numerators: Array, denominators: Array) -> Array:
    """Return sum(numerators) / sum(denominators) plus each row's influence on it, or 0 if the denominator is 0."""
    if not denominators.any():
        return np.zeros(len(denominators))
    ratio = numerators.sum() / denominators.sum()
    return np.asarray(ratio + (numerators - ratio * denominators) / denominators.mean())


def _compute_unseen_ratio_loss(denominators: Array) -> Array:
    """Return the row loss of `UNSEEN_ERROR_PSEUDOCOUNT` errors in the class with the smallest nonzero denominator."""
    row_count = len(denominators)
    counts = denominators.sum(0)[:, get_scored_classes(denominators.shape[2])]
    min_counts = np.where(counts > 0, counts, np.inf).min(1)
    class_counts = (counts > 0).sum(1).clip(1)
    return np.where(counts.any(1), UNSEEN_ERROR_PSEUDOCOUNT * row_count / min_counts / class_counts, row_count)


def create_precision_formula(threshold: float) -> MetricFormula:
    def compute_precision(probabilities: Array, positives: Array) -> Array:
        predicted = (probabilities >= threshold).astype(float)
        return _compute_row_ratio(positives * predicted, predicted)

    return MetricFormula(
        _create_macro_average(compute_precision),
        is_higher_better=True,
        is_pointwise=False,
        compute_min_unseen_loss=lambda probabilities, _: _compute_unseen_ratio_loss(probabilities >= threshold),
    )


def create_recall_formula(threshold: float) -> MetricFormula:
    def compute_recall(probabilities: Array, positives: Array) -> Array:
        return _compute_row_ratio(np.where(probabilities >= threshold, positives, 0), positives)

    return MetricFormula(
        _create_macro_average(compute_recall),
        is_higher_better=True,
        is_pointwise=False,
        compute_min_unseen_loss=lambda _, targets: _compute_unseen_ratio_loss(targets),
    )


def _compute_calibration_gaps(probabilities: Array, targets: Array) -> tuple[Array, Array]:
    """Return each row's outcome minus its confidence, and its bin index. Each label has its own range of bins."""
    if probabilities.shape[2] == 2:
        classes = np.ones_like(probabilities[:, :, :1], int)
    else:
        classes = probabilities.argmax(2, keepdims=True)
    confidences = np.take_along_axis(probabilities, classes, 2)[:, :, 0]
    outcomes = np.take_along_axis(targets, classes, 2)[:, :, 0]
    bin_count = CONFIG.calibration_bin_count
    bins = (confidences * bin_count).astype(int).clip(0, bin_count - 1)
    return outcomes - confidences, bins + bin_count * np.arange(probabilities.shape[1])


def _sum_by_bin(values: Array, bins: Array) -> Array:
    return np.bincount(bins.ravel(), values.ravel(), CONFIG.calibration_bin_count * bins.shape[1])


def _compute_row_calibration_error(probabilities: Array, targets: Array) -> Array:
    gaps, bins = _compute_calibration_gaps(probabilities, targets)
    return np.asarray(gaps * np.sign(_sum_by_bin(gaps, bins))[bins])


def _compute_calibration_margin(baseline: Array, candidate: Array, targets: Array) -> Array:
    """If the sign of a bin's gap is within sampling error, count any shift of that gap as widening it."""
    gaps, bins = _compute_calibration_gaps(candidate, targets)
    baseline_sums = _sum_by_bin(*_compute_calibration_gaps(baseline, targets))
    candidate_sums = _sum_by_bin(gaps, bins)
    is_sign_uncertain = np.abs(candidate_sums) < Z_CRITICAL_99 * np.sqrt(_sum_by_bin(np.square(gaps), bins))
    worst_case_excess = np.abs(candidate_sums - baseline_sums) - np.abs(candidate_sums) + np.abs(baseline_sums)
    margins = np.where(is_sign_uncertain, worst_case_excess, 0)
    return np.asarray(margins.reshape(-1, CONFIG.calibration_bin_count).sum(1) / len(gaps))


def create_relative_error_formula(min_magnitude: Array | float = 0) -> MetricFormula:
    """Rows whose target is 0 are excluded. Other errors are divided by `max(abs(target), min_magnitude)`."""

    def compute_relative_errors(predictions: Array, targets: Array) -> Array:
        magnitudes = np.where(targets == 0, np.inf, np.maximum(np.abs(targets), min_magnitude))
        nonzero_fractions = (targets != 0).mean(0).clip(1e-12)
        return np.asarray(np.abs(predictions - targets) / magnitudes / nonzero_fractions)

    return MetricFormula(compute_relative_errors)


def _get_quantile_window() -> tuple[float, float]:
    return CONFIG.error_quantile - CONFIG.quantile_half_window, CONFIG.error_quantile + CONFIG.quantile_half_window


def _compute_row_error_quantile(predictions: Array, targets: Array) -> Array:
    """A row's influence on a quantile depends on the density there, which is estimated over a window."""
    errors = np.abs(predictions - targets)
    quantile, lower, upper = np.quantile(errors, [CONFIG.error_quantile, *_get_quantile_window()], axis=0)
    clipped = errors.clip(lower, upper)
    return np.asarray(quantile + (clipped - clipped.mean(0)) / (2 * CONFIG.quantile_half_window))


def _compute_quantile_margin(baseline: Array, candidate: Array, targets: Array) -> Array:
    """A single row determines a sample quantile, so the bound must also cover the mean change over the window."""
    levels = [CONFIG.error_quantile, *np.linspace(*_get_quantile_window(), CONFIG.window_point_count)]
    baseline_quantiles = np.quantile(np.abs(baseline - targets), levels, axis=0)
    changes = np.quantile(np.abs(candidate - targets), levels, axis=0) - baseline_quantiles
    return np.asarray((changes[1:].mean(0) - changes[0]).clip(0))


def _normalize_rows(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-300))


def _compute_cosine_similarities(vectors: Array, targets: Array) -> Array:
    """The similarity of two zero vectors is 1."""
    similarities = (_normalize_rows(vectors) * _normalize_rows(targets)).sum(1)
    return np.where(vectors.any(1) | targets.any(1), similarities, 1)[:, None]


def create_neighbor_recall_formula(neighbor_count: int) -> MetricFormula:
    """The fraction of each row's nearest rows, by cosine similarity, that are the same as in the targets."""

    def find_neighbors(vectors: Array) -> Array:
        unit_vectors = torch.from_numpy(_normalize_rows(vectors))
        similarities = (unit_vectors @ unit_vectors.T).fill_diagonal_(-torch.inf)
        return similarities.topk(min(neighbor_count, len(vectors) - 1), sorted=False).indices.numpy()

    def compute_row_recall(vectors: Array, targets: Array) -> Array:
        recall = np.ones(len(targets))
        if vectors is targets:
            return recall[:, None]
        pool_count = math.ceil(len(targets) / CONFIG.max_pool_size)
        for start in range(pool_count):
            pool = slice(start, None, pool_count)
            neighbors = np.sort(np.hstack([find_neighbors(vectors[pool]), find_neighbors(targets[pool])]), 1)
            shared_counts = (neighbors[:, 1:] == neighbors[:, :-1]).sum(1)
            recall[pool] = 2 * shared_counts / neighbors.shape[1]
        # Neighbors are mostly mutual, so a lost pair counts in two rows, which doubles the variance.
        return np.asarray(recall.mean() + np.sqrt(2) * (recall - recall.mean()))[:, None]

    return MetricFormula(compute_row_recall, is_higher_better=True, is_pointwise=False)


AVERAGE_PRECISION = MetricFormula(
    _create_macro_average(compute_row_average_precision), is_higher_better=True, is_pointwise=False
)
CALIBRATION = MetricFormula(
    _compute_row_calibration_error, is_pointwise=False, compute_extra_margin=_compute_calibration_margin
)
AGREEMENT = MetricFormula(
    lambda predictions, targets: (predictions == targets).astype(float),
    is_higher_better=True,
    compute_min_unseen_loss=lambda *_: UNSEEN_ERROR_PSEUDOCOUNT,
)
COSINE = MetricFormula(_compute_cosine_similarities, is_higher_better=True)
ERROR_FORMULAS = {
    "rmse": MetricFormula(lambda predictions, targets: np.square(predictions - targets), transform=to_rms),
    "mae": MetricFormula(lambda predictions, targets: np.abs(predictions - targets)),
    "relative_error": create_relative_error_formula(),
    "p99_error": MetricFormula(
        _compute_row_error_quantile, is_pointwise=False, compute_extra_margin=_compute_quantile_margin
    ),
}
