"""Evaluate a candidate that the caller supplies. Nothing is trained or selected, so every row is a test row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from swishpress.data.chunks import count_distinct_ids, iterate_groups, map_chunks
from swishpress.data.dataset import Dataset
from swishpress.data.labels import Labels
from swishpress.data.segments import read_segments
from swishpress.data.splits import Split
from swishpress.evaluation.base_evaluator import (
    BaseEvaluator,
    EvaluationCriteria,
    EvaluationResult,
    SegmentScores,
    WorstCaseStatistics,
)
from swishpress.evaluation.batch_dependence import BatchDependence, measure_batch_dependence, run_single_rows
from swishpress.evaluation.run_errors import can_run
from swishpress.evaluation.samples import SplitSample
from swishpress.evaluation.segments import MIN_SCORED_ROW_COUNT, Segment, build_segments, find_confirmable_checks
from swishpress.evaluation.streaming import Batches, ScoreTotals, divide_into_batches, summarize_batches
from swishpress.execution.runner import OnnxRunner, Outputs, Predictor, find_finite_rows
from swishpress.graph.signature import Array, select_rows
from swishpress.tasks.assign import TaskSet


@dataclass(frozen=True)
class VerificationResult(EvaluationResult):
    """`batch_dependence` is None if it was not measured."""

    batch_dependence: BatchDependence | None = None


class _NonFiniteOutputError(Exception):
    """The candidate's output is NaN or infinite on a row where the baseline's is not."""


class Verifier(BaseEvaluator):
    """Holds one batch of rows in memory. If `split` has more, both models are run on them for each candidate."""

    def __init__(
        self,
        baseline: OnnxRunner,
        tasks: TaskSet,
        dataset: Dataset,
        split: Split,
        criteria: EvaluationCriteria,
        macs_per_row: int,
        labels: Labels | None,
    ) -> None:
        super().__init__(baseline, tasks, dataset, split, criteria, macs_per_row, split.test_indices)
        self._labels = labels
        self._batches = self._divide_rows(split.test_indices)
        self.cluster_count = count_distinct_ids(split.cluster_ids)
        first_batch = self._run_baseline(self._batches.get_rows(0))
        self._slices = self._build_slices([first_batch])
        self._first_sample = SplitSample(tasks, self._slices, *first_batch)
        self._synthetic_samples = list(self._generate_synthetic_samples())
        self._segmentations = read_segments(dataset)
        self._segments = [] if self.is_streaming else list(build_segments(self._segmentations, self._first_sample))

    @property
    def test_sample(self) -> SplitSample:
        return self._first_sample

    @property
    def is_streaming(self) -> bool:
        return self._batches.count > 1

    def evaluate_candidate(self, runner: Predictor) -> VerificationResult:
        try:
            dependence = self._measure_batch_dependence(runner)
            result = self._evaluate_rows(runner)
        except _NonFiniteOutputError:
            return VerificationResult(**vars(self._create_non_finite_result()))
        evaluation = result.evaluation
        if dependence and dependence.exceeds_rounding_error:
            evaluation = replace(evaluation, checks=evaluation.checks + dependence.build_checks(evaluation.checks))
        return VerificationResult(evaluation, result.worst_case, result.segments, dependence)

    def iter_segment_outputs(self, runner: Predictor, outputs: Outputs) -> Iterator[tuple[SplitSample, Outputs] | None]:
        """If the rows are streamed, each segment is represented by its first batch."""
        if not self.is_streaming:
            yield from super().iter_segment_outputs(runner, outputs)
            return
        for _, _, rows in self._iter_segment_rows():
            is_scored = len(rows) >= MIN_SCORED_ROW_COUNT
            yield self._run_both_models(runner, self._divide_rows(rows).get_rows(0)) if is_scored else None

    def _evaluate_rows(self, runner: Predictor) -> EvaluationResult:
        sample = self.test_sample
        outputs = _require_finite_outputs(runner(sample.inputs, sample.baseline_outputs))
        synthetic = self._accumulate_samples(runner, self._synthetic_samples)
        if synthetic is None:
            raise _NonFiniteOutputError
        task = self._tasks.supervised_task
        label_mismatch = task.detect_label_mismatch(sample.baseline_outputs, outputs, sample.rows) if task else None
        statistics = WorstCaseStatistics({}, synthetic, label_mismatch, self._check_effects(runner))
        if not self.is_streaming:
            return self._evaluate_sample(runner, sample, outputs, statistics)

        def iter_batches() -> Iterator[tuple[SplitSample, Outputs]]:
            yield sample, outputs
            yield from (self._run_both_models(runner, rows) for rows in self._batches.iter_rows(start=1))

        summary = summarize_batches(iter_batches(), self.cluster_count)
        segment_scores = (self._score_segment(runner, *segment) for segment in self._iter_segment_rows())
        return self._run_checks(runner, sample, summary, segment_scores, statistics)

    def _measure_batch_dependence(self, runner: Predictor) -> BatchDependence | None:
        """Return None if the baseline is random, since its outputs then differ between any two calls."""
        if self._baseline.is_random:
            return None
        # With a fixed batch size, each single row costs a whole batch.
        affordable_count = self._row_budget // (self._baseline.signature.as_served.fixed_batch_size or 1)
        row_count = max(self._min_row_count, min(self._probe_row_count, affordable_count))
        sample, outputs = self._run_both_models(runner, self._reference_rows[:row_count])
        # A Squeeze without `axes` also removes a batch axis of length 1, so some originals need two rows.
        copy_count = 1 if can_run(self._baseline, select_rows(sample.inputs, slice(1))) else 2
        single_row_outputs = _require_finite_outputs(run_single_rows(runner, sample, copy_count))
        batched = SplitSample(self._tasks, self._slices, sample.inputs, outputs, sample.rows, sample.cluster_ids)
        return measure_batch_dependence(batched, single_row_outputs)

    def _iter_segment_rows(self) -> Iterator[tuple[str, str, Array]]:
        """Yield each segment's column, value and rows."""
        rows = self._split.test_indices
        for segmentation in self._segmentations:
            codes = map_chunks(segmentation.codes.__getitem__, rows)
            groups = iterate_groups(rows, codes, len(segmentation.values))
            for value, segment_rows in zip(segmentation.values, groups, strict=True):
                yield segmentation.column, value, segment_rows

    def _score_segment(self, runner: Predictor, column: str, value: str, rows: Array) -> SegmentScores:
        """A segment has its own batches, since a batch of all rows may have too few of its rows to score."""
        if len(rows) < MIN_SCORED_ROW_COUNT:
            return Segment(column, value, set()), len(rows), None
        batches = self._divide_rows(rows)
        if batches.count == 1:
            sample, outputs = self._run_both_models(runner, rows)
            baseline_scores = sample.score_outputs(sample.baseline_outputs)
            scores = sample.score_outputs(outputs)
        else:
            cluster_count = count_distinct_ids(map_chunks(self._split.cluster_ids.__getitem__, rows))
            baseline_totals = ScoreTotals(cluster_count)
            totals = ScoreTotals(cluster_count)
            for batch_rows in batches.iter_rows():
                sample, outputs = self._run_both_models(runner, batch_rows)
                baseline_totals.add_scores(sample, sample.compute_scores(sample.baseline_outputs))
                totals.add_scores(sample, sample.compute_scores(outputs))
            baseline_scores = baseline_totals.get_scores()
            scores = totals.get_scores()
        return Segment(column, value, find_confirmable_checks(baseline_scores)), len(rows), scores

    def _run_both_models(self, runner: Predictor, rows: Array) -> tuple[SplitSample, Outputs]:
        sample = SplitSample(self._tasks, self._slices, *self._run_baseline(rows))
        return sample, _require_finite_outputs(runner(sample.inputs, sample.baseline_outputs))

    def _sort_by_cluster(self, rows: Array) -> Array:
        """No check depends on the order within a cluster, and an unstable sort of hashes is several times faster."""
        return rows[np.argsort(self._split.cluster_ids[rows])]

    def _divide_rows(self, rows: Array) -> Batches:
        return divide_into_batches(rows, self._labels, self._values_per_row)


def _require_finite_outputs(outputs: Outputs) -> Outputs:
    if not find_finite_rows(outputs).all():
        raise _NonFiniteOutputError
    return outputs
