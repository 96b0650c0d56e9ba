"""Streaming statistics of per-row scores, so that the rows of a batch need not be kept."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from swishpress.evaluation.bounds import Clusters
from swishpress.evaluation.slices import sum_scores_by_slice
from swishpress.evaluation.thresholds import count_rows_above_thresholds
from swishpress.graph.signature import Array
from swishpress.tasks.task import RowScores, ScoresKey


@dataclass(frozen=True)
class ScoreAccumulator:
    """Statistics for each check of one `RowScores`. Adding two accumulators merges their rows.

    Attributes:
        deviation_sum: The sum of `baseline_deviation`.
        max_row_loss: The largest `baseline_deviation` or `loss_delta` of any row.
        max_cluster_loss: The largest mean of either within a cluster.
        slice_sums: The result of `sum_scores_by_slice`, or 0 if it does not apply.
        threshold_counts: The result of `count_rows_above_thresholds`, or 0 if it does not apply.
    """

    row_count: int
    deviation_sum: Array
    max_row_loss: Array
    max_cluster_loss: Array
    slice_sums: Array | int
    threshold_counts: Array | int

    @classmethod
    def from_scores(
        cls, scores: RowScores, clusters: Clusters, slice_membership: sparse.csr_array | None, tolerance: float
    ) -> "ScoreAccumulator":
        """`slice_membership` is None for synthetic rows, which are excluded from slices and thresholds."""
        slice_sums: Array | int = 0
        threshold_counts: Array | int = 0
        if slice_membership is not None and scores.is_sliced:
            slice_sums = sum_scores_by_slice(slice_membership, scores)
        if slice_membership is not None and scores.probabilities:
            threshold_counts = count_rows_above_thresholds(*scores.probabilities, tolerance)
        losses = [loss for loss in (scores.baseline_deviation, scores.loss_delta) if loss is not None]
        return cls(
            row_count=len(scores.baseline_deviation),
            deviation_sum=scores.baseline_deviation.sum(0),
            max_row_loss=np.max([loss.max(0) for loss in losses], 0),
            max_cluster_loss=np.max([(clusters.sum_rows(loss) / clusters.sizes).max(0) for loss in losses], 0),
            slice_sums=slice_sums,
            threshold_counts=threshold_counts,
        )

    def __add__(self, other: "ScoreAccumulator") -> "ScoreAccumulator":
        return ScoreAccumulator(
            self.row_count + other.row_count,
            self.deviation_sum + other.deviation_sum,
            np.maximum(self.max_row_loss, other.max_row_loss),
            np.maximum(self.max_cluster_loss, other.max_cluster_loss),
            self.slice_sums + other.slice_sums,
            self.threshold_counts + other.threshold_counts,
        )


Accumulators = dict[ScoresKey, ScoreAccumulator]
# Returns the statistics of all evaluated rows, which give the loss to assume for an unseen row.
AccumulatorLookup = Callable[[RowScores], list[ScoreAccumulator]]


def merge_accumulators(batches: Iterable[Accumulators]) -> Accumulators:
    merged: Accumulators = {}
    for batch in batches:
        for key, accumulator in batch.items():
            merged[key] = merged[key] + accumulator if key in merged else accumulator
    return merged
