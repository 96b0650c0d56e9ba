"""Confidence bounds on a ratio of sums over clusters. A cluster is one row, or a group of correlated rows.

A t-interval assumes that the sample shows how large a cluster's loss can be, which is false if large losses are rare.
So the upper bound adds three clusters, each with the largest loss that was observed on any rows. This is the rule of
three: at 95% confidence, an event that a sample does not contain has an expected count of at most 3 in it.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from swishpress.evaluation.results import JSON_INFINITY
from swishpress.graph.signature import Array
from swishpress.tasks.task import MetricTransform

# The probability that a one-sided bound does not hold.
SIGNIFICANCE = 0.05
# Fewer clusters than this cannot confirm a candidate.
MIN_CLUSTER_COUNT = 5
# -log(SIGNIFICANCE), rounded up.
_UNSEEN_CLUSTER_COUNT = 3


class Clusters:
    """Groups consecutive rows with equal `ids`. `sizes` is [clusters, 1]."""

    def __init__(self, ids: Array) -> None:
        self._starts = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]])
        self.sizes = np.diff(self._starts, append=len(ids))[:, None].astype(float)

    @classmethod
    def from_sizes(cls, sizes: Array) -> "Clusters":
        """Return clusters of `sizes` rows, for values that have already been summed within each cluster."""
        clusters = cls(np.arange(len(sizes)))
        clusters.sizes = sizes[:, None].astype(float)
        return clusters

    def __len__(self) -> int:
        return len(self._starts)

    def sum_rows(self, values: Array) -> Array:
        return values if len(values) == len(self) else np.add.reduceat(values, self._starts)


@dataclass(frozen=True)
class ConfidenceBounds:
    """One entry per check. The bounds are one-sided. `unadjusted_upper` excludes the unseen clusters."""

    value: Array
    lower: Array
    upper: Array
    unadjusted_upper: Array


def compute_ratio_bounds(
    loss_delta: Array,
    denominator: Array,
    unseen_loss: Array,
    transform: MetricTransform,
    significance: float = SIGNIFICANCE,
) -> ConfidenceBounds:
    """Bound `transform(sum(loss_delta) / sum(denominator))`, from arrays of [clusters, checks].

    `unseen_loss` is the `loss_delta` to assume for a cluster outside the sample.
    """
    denominator = np.broadcast_to(denominator, loss_delta.shape)
    degrees_of_freedom = max(1, len(loss_delta) - 1)
    total = denominator.sum(0)
    ratio = loss_delta.sum(0) / total
    # The delta method.
    squared_residuals = np.square(loss_delta - ratio * denominator)
    standard_error = np.sqrt(squared_residuals.sum(0) * len(loss_delta) / degrees_of_freedom) / total
    half_width = special.stdtrit(degrees_of_freedom, 1 - significance) * standard_error
    unseen_count = _UNSEEN_CLUSTER_COUNT * math.log(significance, SIGNIFICANCE)
    unseen_margin = unseen_count * unseen_loss.clip(0) / total
    ratios = (ratio, ratio - half_width, ratio + half_width + unseen_margin, ratio + half_width)
    return ConfidenceBounds(*(np.minimum(transform(values), JSON_INFINITY) for values in ratios))
