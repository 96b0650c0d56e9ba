"""Check that, at every probability threshold, the candidate and the baseline flag about as many rows.

Few rows exceed a high threshold, so this check uses all real rows, and fails only on a significant difference.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from swishpress.api.check_id import CheckId
from swishpress.evaluation.bounds import SIGNIFICANCE
from swishpress.evaluation.results import CheckResult
from swishpress.graph.signature import Array


@dataclass(frozen=True)
class ThresholdConfig:
    # The thresholds are the multiples of 1 / bin_count between 0 and 1.
    bin_count: int = 100
    # The limit, as a multiple of the tolerance. A tolerance of 0.01 allows a change of 20% of the rows in a tail, or
    # of 5 percentage points at the median.
    limit_factor: float = 20
    # Neighboring thresholds are correlated, so the Bonferroni correction counts this many tests per class.
    effective_test_count: int = 10


CONFIG = ThresholdConfig()


def count_rows_above_thresholds(baseline: Array, candidate: Array, tolerance: float) -> Array:
    """Map two models' probabilities [rows, classes] to counts [2, 3, classes, thresholds], which add across batches.

    Axis 0 selects the first model: the baseline, then the candidate. Axis 1 counts the rows above the threshold for
    the first model, for the second, and for both. The first must exceed it by `tolerance`, because many rows may have
    the same probability, and then all cross a threshold together.
    """
    bin_count = CONFIG.bin_count
    class_count = baseline.shape[1]
    margin = max(1, round(bin_count * tolerance))
    # A probability in the first bin is above no threshold. With many classes, nearly all are.
    rows, classes = np.nonzero(np.maximum(baseline, candidate) * bin_count >= 1)
    class_offsets = (bin_count + 1) * classes

    def to_bins(probabilities: Array) -> Array:
        return (probabilities[rows, classes] * bin_count).astype(int).clip(0, bin_count - 1)

    def count_above(bins: Array) -> Array:
        histogram = np.bincount(bins.clip(0) + class_offsets, minlength=class_count * (bin_count + 1))
        tail_counts = histogram.reshape(class_count, -1)[:, ::-1].cumsum(1)[:, ::-1]
        return np.asarray(tail_counts[:, 1:bin_count])

    baseline_bins = to_bins(baseline)
    candidate_bins = to_bins(candidate)
    pairs = [(baseline_bins - margin, candidate_bins), (candidate_bins - margin, baseline_bins)]
    return np.array([[count_above(bins) for bins in (*pair, np.minimum(*pair))] for pair in pairs])


def check_thresholds(counts: Array, row_count: int, tolerance: float) -> CheckResult:
    """The value is the largest difference in counts beyond sampling error, relative to the threshold's smaller side."""
    first, second, both = counts.swapaxes(0, 1)
    test_count = CONFIG.effective_test_count * first[..., 0].size
    sampling_error = -special.ndtri(SIGNIFICANCE / test_count) * np.sqrt(first + second - 2 * both)
    differences = (first - second - sampling_error).clip(0) / (first * (1 - second / row_count)).clip(1)
    worst_index = np.unravel_index(np.argmax(differences), differences.shape)
    location = None
    if differences[worst_index]:
        first_model, _, threshold_index = worst_index
        direction = "fewer" if first_model == 0 else "more"
        location = f"{direction} rows above {(threshold_index + 1) / CONFIG.bin_count:g}"
    limit = CONFIG.limit_factor * tolerance
    return CheckResult.from_exact_value(CheckId("thresholds"), differences[worst_index], limit, location)
