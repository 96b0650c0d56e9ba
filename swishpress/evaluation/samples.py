"""Rows together with the baseline's outputs on them, prepared for scoring any candidate."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from swishpress.evaluation.accumulator import AccumulatorLookup, Accumulators, ScoreAccumulator
from swishpress.evaluation.bounds import MIN_CLUSTER_COUNT, SIGNIFICANCE, Clusters
from swishpress.evaluation.checks import compute_bounded_checks
from swishpress.evaluation.results import CheckResult
from swishpress.evaluation.slices import SliceSet
from swishpress.execution.runner import Outputs
from swishpress.graph.signature import Array, Inputs, count_rows, select_rows
from swishpress.tasks.assign import TaskSet
from swishpress.tasks.task import RowScores


@dataclass(frozen=True)
class SplitScores:
    """A model's scores on the rows of a split or a segment, from which the confidence bounds are computed.

    Attributes:
        merge_factor: The mean number of the dataset's clusters that each of `clusters` combines. See `ScoreTotals`.
    """

    all_scores: list[RowScores]
    clusters: Clusters
    merge_factor: float = 1.0

    def compute_checks(
        self, get_accumulators: AccumulatorLookup, significance: float = SIGNIFICANCE
    ) -> Iterator[list[CheckResult]]:
        """Yield the bounded checks of each metric."""
        for scores in self.all_scores:
            # An unseen cluster has the size of one of the dataset's, and not of a combined one.
            accumulators = [
                replace(accumulator, max_cluster_loss=accumulator.max_cluster_loss / self.merge_factor)
                for accumulator in get_accumulators(scores)
            ]
            yield compute_bounded_checks(scores, self.clusters, accumulators, significance)


@dataclass(frozen=True)
class SplitSummary:
    """Everything that the checks need from a candidate's outputs on a split. Errors are in standard deviations."""

    scores: SplitScores
    accumulators: Accumulators
    coverage_gaps: list[str]
    quality: dict[str, float]
    baseline_quality: dict[str, float]
    mean_squared_errors: Array
    max_error: float


def flatten_columns(inputs: Inputs, outputs: Outputs) -> dict[str, Array]:
    return {name: values.reshape(len(values), -1) for name, values in (inputs | outputs).items()}


class Sample:
    """A batch of rows, sorted by `cluster_ids`. `rows` holds their dataset indices, or None if they are synthetic."""

    is_full_split = False

    def __init__(
        self,
        tasks: TaskSet,
        slices: SliceSet,
        inputs: Inputs,
        baseline_outputs: Outputs,
        rows: Array | None,
        cluster_ids: Array,
    ) -> None:
        self.tasks = tasks
        self.inputs = inputs
        self.baseline_outputs = baseline_outputs
        self.rows = rows
        self.cluster_ids = cluster_ids
        self.clusters = Clusters(cluster_ids)
        self._slices = slices
        self._scorers = [
            task.create_scorer(baseline_outputs, rows, is_full_split=self.is_full_split)
            for task in tasks.evaluation_tasks
        ]

    @cached_property
    def _slice_membership(self) -> sparse.csr_array | None:
        if self.rows is None:
            return None
        return self._slices.compute_membership(flatten_columns(self.inputs, self.baseline_outputs))

    def compute_scores(self, outputs: Outputs) -> list[RowScores]:
        return [scores for scorer in self._scorers for scores in scorer(outputs)]

    def accumulate_scores(self, all_scores: list[RowScores]) -> Accumulators:
        return {
            scores.key: ScoreAccumulator.from_scores(
                scores, self.clusters, self._slice_membership, self.tasks.tolerance
            )
            for scores in all_scores
        }


class SplitSample(Sample):
    """Real rows on which confidence bounds are computed: a split, a segment of one, or a batch of a `RowStream`."""

    is_full_split = True
    rows: Array

    def select_rows(self, row_mask: Array) -> "SplitSample":
        return SplitSample(
            self.tasks,
            self._slices,
            select_rows(self.inputs, row_mask),
            select_rows(self.baseline_outputs, row_mask),
            self.rows[row_mask],
            self.cluster_ids[row_mask],
        )

    @cached_property
    def coverage_gaps(self) -> list[str]:
        """The reasons why these rows cannot confirm a candidate."""
        gaps = []
        if len(self.clusters) < MIN_CLUSTER_COUNT:
            gaps.append(f"they come from only {len(self.clusters)} group(s)")
        for task in self.tasks.evaluation_tasks:
            gaps += task.find_coverage_gaps(self.rows)
        return gaps

    @cached_property
    def _baseline_stds(self) -> Array:
        return np.concatenate([task.compute_std(self.baseline_outputs) for task in self.tasks.distance_tasks])

    def standardize_outputs(self, outputs: Outputs) -> Array:
        """Concatenate all heads, and divide by the baseline's standard deviations on these rows."""
        if not self.tasks.distance_tasks:
            # A model whose outputs are all discrete has no heads.
            return np.zeros((count_rows(outputs), 0))
        values = np.hstack([task.columns.to_array(outputs) for task in self.tasks.distance_tasks])
        return np.asarray(values / self._baseline_stds)

    @cached_property
    def _standardized_baseline(self) -> Array:
        return self.standardize_outputs(self.baseline_outputs)

    def compute_errors(self, outputs: Outputs) -> Array:
        """Return the standardized difference from the baseline's outputs."""
        return np.asarray(self.standardize_outputs(outputs) - self._standardized_baseline)

    def compute_quality(self, outputs: Outputs) -> dict[str, float]:
        quality: dict[str, float] = {}
        for task in self.tasks.evaluation_tasks:
            quality |= task.compute_quality(outputs, self.rows)
        return quality

    @cached_property
    def baseline_quality(self) -> dict[str, float]:
        return self.compute_quality(self.baseline_outputs)

    def score_outputs(self, outputs: Outputs) -> SplitScores:
        return SplitScores(self.compute_scores(outputs), self.clusters)

    def summarize_outputs(self, outputs: Outputs) -> SplitSummary:
        scores = self.score_outputs(outputs)
        errors = self.compute_errors(outputs)
        return SplitSummary(
            scores,
            accumulators=self.accumulate_scores(scores.all_scores),
            coverage_gaps=self.coverage_gaps,
            quality=self.compute_quality(outputs),
            baseline_quality=self.baseline_quality,
            mean_squared_errors=np.square(errors).mean(0),
            max_error=float(np.abs(errors).max(initial=0)),
        )
