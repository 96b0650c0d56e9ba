"""Score any number of rows in constant memory.

Some metrics, such as AUC, are not means over rows. So the rows are divided into large batches, each a stratified
random sample, and a metric is the mean of its values on the batches.

The bounds need each cluster's total loss, and there may be as many clusters as rows. So clusters are combined into a
fixed number of buckets. The buckets are independent, since the clusters are, and serve as the clusters of the bounds.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from swishpress.api.check_id import CheckId
from swishpress.data.chunks import count_classes, map_chunks, reduce_ids, sort_by_key
from swishpress.data.labels import Labels
from swishpress.evaluation.accumulator import Accumulators, merge_accumulators
from swishpress.evaluation.bounds import MIN_CLUSTER_COUNT, Clusters
from swishpress.evaluation.samples import SplitSample, SplitScores, SplitSummary
from swishpress.execution.runner import Outputs
from swishpress.graph.signature import Array
from swishpress.tasks.task import RowScores


@dataclass(frozen=True)
class StreamingConfig:
    # A batch has about `target_value_count` input and output values, within this range of rows.
    target_value_count: int = 2**22
    min_batch_size: int = 2048
    max_batch_size: int = 2**16
    # Neither `min_batch_size` nor a rare class raises a batch above this many values,
    max_value_count: int = 2**26
    # unless it would have fewer rows than this.
    absolute_min_batch_size: int = 32
    bucket_count: int = 4096


CONFIG = StreamingConfig()

# How the values of a metric on equal batches are combined, if not by their mean: a function, and its inverse.
_POOLING_FUNCTIONS = {"rmse": (np.square, np.sqrt), "log_rmse": (np.square, np.sqrt), "perplexity": (np.log, np.exp)}


@dataclass(frozen=True)
class Batches:
    """Each batch has every `count`-th of `rows`, and is read only when it is needed."""

    rows: Array
    count: int

    def get_rows(self, index: int) -> Array:
        return self.rows[index :: self.count]

    def iter_rows(self, start: int = 0) -> Iterator[Array]:
        return map(self.get_rows, range(start, self.count))


def divide_into_batches(rows: Array, labels: Labels | None, values_per_row: int) -> Batches:
    """Divide `rows`, which are in random order, into equal batches. If memory allows, each has every class."""
    batch_size = np.clip(CONFIG.target_value_count // values_per_row, CONFIG.min_batch_size, CONFIG.max_batch_size)
    max_batch_size = max(CONFIG.absolute_min_batch_size, CONFIG.max_value_count // values_per_row)
    batch_count = math.ceil(len(rows) / batch_size)
    if labels and labels.classes:
        classes = map_chunks(lambda chunk: labels.values[chunk], rows)
        class_sizes = count_classes(classes, len(labels.classes))
        strata = map_chunks(functools.partial(_find_rarest_classes, class_sizes), classes)
        rows, _ = sort_by_key(rows, strata, class_sizes.size)
        batch_count = min(batch_count, int(class_sizes[class_sizes > 0].min()))
    return Batches(rows, max(batch_count, math.ceil(len(rows) / max_batch_size)))


def _find_rarest_classes(class_sizes: Array, classes: Array) -> Array:
    """Return an id of each row's rarest class in any label column. `class_sizes` is [columns, classes]."""
    column_count = len(class_sizes)
    columns = class_sizes[np.arange(column_count), classes].argmin(1)
    return np.asarray(classes[np.arange(len(classes)), columns] * column_count + columns)


class ScoreTotals:
    """Sums the scores of batches by bucket. The batches have `cluster_count` clusters in all."""

    def __init__(self, cluster_count: int) -> None:
        self._cluster_count = cluster_count
        self._sizes = np.zeros(CONFIG.bucket_count)
        # For each batch, its scores without their per-row arrays.
        self._batch_scores: list[list[RowScores]] = []
        # For each metric, [3, buckets, checks]: the sums of the deviation, the loss and the denominator.
        self._sums: list[Array] = []

    def add_scores(self, sample: SplitSample, all_scores: list[RowScores]) -> None:
        # With too few clusters to estimate a variance, rows take their role, as in `compute_bounded_checks`.
        ids = sample.cluster_ids if self._cluster_count >= MIN_CLUSTER_COUNT else sample.rows
        row_count = len(ids)
        buckets = reduce_ids(ids, CONFIG.bucket_count)
        membership = sparse.csc_array(
            (np.ones(row_count), buckets, np.arange(row_count + 1)), (CONFIG.bucket_count, row_count)
        )
        sizes = membership @ np.ones(row_count)
        self._sizes += sizes
        self._sums = self._sums or [np.zeros((3, CONFIG.bucket_count, len(scores.check_ids))) for scores in all_scores]
        for sums, scores in zip(self._sums, all_scores, strict=True):
            sums[0] += membership @ scores.baseline_deviation
            sums[1] += membership @ scores.effective_loss_delta
            sums[2] += sizes[:, None] if scores.denominator is None else membership @ scores.denominator
        self._batch_scores.append(list(map(_drop_row_arrays, all_scores)))

    def get_scores(self) -> SplitScores:
        """Return scores that have one entry for each bucket."""
        is_used = self._sizes > 0
        all_scores = [
            _combine_scores(batch_scores, *sums[:, is_used])
            for sums, batch_scores in zip(self._sums, zip(*self._batch_scores, strict=True), strict=True)
        ]
        clusters = Clusters.from_sizes(self._sizes[is_used])
        return SplitScores(all_scores, clusters, merge_factor=max(1, self._cluster_count / len(clusters)))


def _drop_row_arrays(scores: RowScores) -> RowScores:
    return replace(
        scores,
        baseline_deviation=np.empty(0),
        loss_delta=None,
        denominator=None,
        baseline_loss=None,
        probabilities=None,
    )


def _combine_scores(batches: Sequence[RowScores], deviation: Array, loss_delta: Array, denominator: Array) -> RowScores:
    """The transform, the margin and the constant loss may each depend on a batch's rows, so they are averaged."""
    constant_losses = [scores.constant_loss for scores in batches if scores.constant_loss is not None]
    return replace(
        batches[0],
        transform=lambda ratio: np.mean([scores.transform(ratio) for scores in batches], 0),
        baseline_deviation=deviation,
        loss_delta=loss_delta,
        denominator=denominator,
        min_unseen_loss=np.max([scores.min_unseen_loss for scores in batches], 0),
        extra_margin=np.mean([scores.extra_margin for scores in batches], 0),
        constant_loss=np.mean(constant_losses, 0) if constant_losses else None,
    )


def summarize_batches(batches: Iterable[tuple[SplitSample, Outputs]], cluster_count: int) -> SplitSummary:
    """Return the equivalent of `SplitSample.summarize_outputs` for all `batches`, holding one at a time."""
    totals = ScoreTotals(cluster_count)
    accumulators: Accumulators = {}
    summaries = []
    for sample, outputs in batches:
        summary = sample.summarize_outputs(outputs)
        totals.add_scores(sample, summary.scores.all_scores)
        accumulators = merge_accumulators([accumulators, summary.accumulators])
        summaries.append(replace(summary, scores=SplitScores([], Clusters(np.zeros(1))), accumulators={}))
    return SplitSummary(
        totals.get_scores(),
        accumulators,
        coverage_gaps=_combine_coverage_gaps([summary.coverage_gaps for summary in summaries]),
        quality=_combine_quality([summary.quality for summary in summaries]),
        baseline_quality=_combine_quality([summary.baseline_quality for summary in summaries]),
        mean_squared_errors=np.mean([summary.mean_squared_errors for summary in summaries], 0),
        max_error=max(summary.max_error for summary in summaries),
    )


def _combine_coverage_gaps(gaps_by_batch: list[list[str]]) -> list[str]:
    """A batch that lacks a class understates the loss on it, so a gap in one batch is a gap in all."""
    gaps = dict.fromkeys(gap for batch_gaps in gaps_by_batch for gap in batch_gaps)
    suffix = f" in some of the {len(gaps_by_batch):,} batches in which they are scored"
    return [gap if all(gap in batch_gaps for batch_gaps in gaps_by_batch) else gap + suffix for gap in gaps]


def _combine_quality(qualities: list[dict[str, float]]) -> dict[str, float]:
    combined = {}
    for name in qualities[0]:
        function, inverse = _POOLING_FUNCTIONS.get(CheckId.from_string(name).metric, (np.positive, np.positive))
        combined[name] = float(inverse(function([quality[name] for quality in qualities]).mean()))
    return combined
