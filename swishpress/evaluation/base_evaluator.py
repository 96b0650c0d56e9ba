"""Run a candidate in onnxruntime, and compare it with the baseline. Compression and verification share this class.

Confidence bounds are computed on one split. The statistics that need no independent sample also use any other rows:
the largest row loss, the slices and the thresholds.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from swishpress.api.check_id import CheckId
from swishpress.api.errors import SwishpressError
from swishpress.data.dataset import Dataset
from swishpress.data.interventions import Interventions
from swishpress.data.perturb import SyntheticRowGenerator, count_row_values
from swishpress.data.splits import Split
from swishpress.evaluation.accumulator import Accumulators, ScoreAccumulator, merge_accumulators
from swishpress.evaluation.bounds import SIGNIFICANCE
from swishpress.evaluation.checks import (
    build_check_results,
    check_quality_floor,
    compute_behavior_checks,
)
from swishpress.evaluation.data_checks import get_input_column_name, require_finite_outputs
from swishpress.evaluation.effects import InputEffects, find_input_effects
from swishpress.evaluation.perturbation import PerturbationEvaluator
from swishpress.evaluation.results import JSON_INFINITY, CheckResult, Evaluation
from swishpress.evaluation.samples import Sample, SplitSample, SplitScores, SplitSummary, flatten_columns
from swishpress.evaluation.segments import Segment, SegmentResult, SegmentSample
from swishpress.evaluation.slices import SliceSet
from swishpress.execution.runner import OnnxRunner, Outputs, Predictor, find_finite_rows
from swishpress.graph.signature import Array, Inputs, select_rows
from swishpress.tasks.assign import TaskSet
from swishpress.tasks.task import LabelMismatch, RowPrediction, RowScores, to_rms


@dataclass(frozen=True)
class EvaluatorConfig:
    # The row budget, which is the number of reference rows that are scored, is limited by the next three fields.
    max_row_count: int = 2**17
    # The total number of input and output values.
    max_value_count: int = 2**25
    # The baseline's total multiply-accumulates.
    max_macs: float = 5e10
    # Each kind of sample has at least this many rows, unless they would exceed `min_rows_max_macs`.
    min_row_count: int = 32
    min_rows_max_macs: float = 1e11
    absolute_min_row_count: int = 4
    # An output value counts this many times, because a scorer holds several float64 arrays for it.
    output_value_weight: int = 4
    values_per_batch: int = 2**22
    max_synthetic_row_count: int = 4096
    max_perturbed_row_count: int = 1024
    # The slices' bounds are chosen on about this many rows.
    slice_sample_size: int = 8192


CONFIG = EvaluatorConfig()


@dataclass(frozen=True)
class WorstCaseStatistics:
    """The statistics of all real and synthetic rows that a candidate has been scored on.

    If `label_mismatch` is set, the candidate must also meet the limits without credit for fitting the labels.
    """

    real: Accumulators
    synthetic: Accumulators
    label_mismatch: LabelMismatch | None
    effect_checks: tuple[CheckResult, ...] = ()

    def get_accumulators(self, scores: RowScores) -> list[ScoreAccumulator]:
        return [source[scores.key] for source in (self.real, self.synthetic) if scores.key in source]


@dataclass(frozen=True)
class EvaluationResult:
    evaluation: Evaluation
    worst_case: WorstCaseStatistics
    segments: tuple[SegmentResult, ...] = ()

    @property
    def has_scores(self) -> bool:
        """False if the candidate's outputs are not finite, or could not be computed."""
        return bool(self.worst_case.real)


@dataclass(frozen=True)
class EvaluationCriteria:
    """The evaluation's settings, other than the limits that the tasks hold."""

    seed: int = 0
    derivative_tolerance: float | None = None
    enforces_quality_floor: bool = True


class BaselineBatch(NamedTuple):
    """The trailing arguments of `Sample`."""

    inputs: Inputs
    outputs: Outputs
    rows: Array
    cluster_ids: Array


# A segment, its row count, and the candidate's scores on those rows unless they are too few.
SegmentScores = tuple[Segment, int, SplitScores | None]


class BaseEvaluator(ABC):
    """`baseline` runs the original model, which takes `macs_per_row` multiply-accumulates for each row.

    Slices, synthetic rows and input effects are derived from `reference_rows`, which are in random order.
    `device_baseline` computes the same outputs as `baseline` on a GPU, and replaces it except on the test rows.
    """

    # Set by each subclass, from the rows that it holds in memory.
    _slices: SliceSet
    _segments: list[tuple[Segment, dict[SplitSample, SegmentSample]]]

    def __init__(
        self,
        baseline: OnnxRunner,
        tasks: TaskSet,
        dataset: Dataset,
        split: Split,
        criteria: EvaluationCriteria,
        macs_per_row: int,
        reference_rows: Array,
        device_baseline: Predictor | None = None,
    ) -> None:
        self._baseline = baseline
        self._reference_baseline = device_baseline or baseline
        self._tasks = tasks
        self._dataset = dataset
        self._split = split
        self._criteria = criteria
        self._tolerance = tasks.tolerance
        self._reference_rows = reference_rows

        first_rows = self._run_baseline(reference_rows[:2])
        self._output_widths = {name: values.shape[1] for name, values in first_rows.outputs.items()}
        output_value_count = CONFIG.output_value_weight * count_row_values(first_rows.outputs)
        self._values_per_row = count_row_values(first_rows.inputs) + output_value_count
        self._min_row_count = int(
            np.clip(CONFIG.min_rows_max_macs / macs_per_row, CONFIG.absolute_min_row_count, CONFIG.min_row_count)
        )
        row_budget = min(
            CONFIG.max_row_count, CONFIG.max_value_count / self._values_per_row, CONFIG.max_macs / macs_per_row
        )
        self._row_budget = max(self._min_row_count, int(row_budget))
        self._probe_row_count = max(self._min_row_count, min(CONFIG.max_perturbed_row_count, self._row_budget // 8))
        self._perturbation_evaluators: dict[SplitSample, PerturbationEvaluator] = {}
        self.effects = self._find_effects()

    @property
    @abstractmethod
    def test_sample(self) -> SplitSample:
        """The test rows, or a random subset of them if they are too many to hold in memory."""

    def _sort_by_cluster(self, rows: Array) -> Array:
        return rows[np.argsort(self._split.cluster_ids[rows], kind="stable")]

    def _run_baseline(self, rows: Array, baseline: Predictor | None = None) -> BaselineBatch:
        rows = self._sort_by_cluster(rows)
        inputs = select_rows(self._dataset.inputs, rows)
        outputs = require_finite_outputs((baseline or self._reference_baseline)(inputs, None), self._dataset, rows)
        return BaselineBatch(inputs, outputs, rows, self._split.cluster_ids[rows])

    def _build_slices(self, batches: list[BaselineBatch]) -> SliceSet:
        stride = math.ceil(sum(len(batch.rows) for batch in batches) / CONFIG.slice_sample_size)
        subsamples = [
            select_rows(flatten_columns(batch.inputs, batch.outputs), slice(None, None, stride)) for batch in batches
        ]
        excluded_names = self._baseline.signature.sequences.auxiliary_names
        names = [name for name in subsamples[0] if name not in excluded_names]
        arrays = {name: np.concatenate([subsample[name] for subsample in subsamples]) for name in names}
        return SliceSet(arrays, [name for name in batches[0].outputs if name in arrays])

    def _generate_synthetic_samples(self) -> Iterator[Sample]:
        """A synthetic row belongs to its parent's cluster. Rows on which the baseline is not finite are dropped."""
        dataset_inputs = self._dataset.inputs
        rng = np.random.default_rng([self._criteria.seed, 1])
        row_count = max(self._min_row_count, min(CONFIG.max_synthetic_row_count, self._row_budget // 4))
        parents, partners = rng.choice(self._reference_rows, (2, row_count))
        parents = self._sort_by_cluster(parents)
        generate_rows = SyntheticRowGenerator(dataset_inputs, self._reference_rows, self._baseline.signature.sequences)
        inputs = generate_rows(select_rows(dataset_inputs, parents), select_rows(dataset_inputs, partners), rng)
        try:
            outputs = self._reference_baseline(inputs, None)
        except SwishpressError:
            # Two indices that are each in range may be out of range together.
            return
        is_finite = find_finite_rows(outputs)
        if not is_finite.any():
            return
        if not is_finite.all():
            inputs = select_rows(inputs, is_finite)
            parents = parents[is_finite]
            outputs = self._reference_baseline(inputs, None)
        yield Sample(self._tasks, self._slices, inputs, outputs, None, self._split.cluster_ids[parents])

    def _find_effects(self) -> InputEffects | None:
        """Outputs without labels need no effect check, since their distance from the baseline's is bounded."""
        labelled_tasks = [task for task in self._tasks.training_tasks if isinstance(task, RowPrediction)]
        if not labelled_tasks:
            return None
        rng = np.random.default_rng([self._criteria.seed, 2])
        interventions = Interventions(
            self._dataset.inputs, self._reference_rows, self._baseline.signature.sequences, rng
        )
        return find_input_effects(self._reference_baseline, labelled_tasks, interventions, self._row_budget // 2)

    def get_perturbation_evaluator(self, sample: SplitSample) -> PerturbationEvaluator:
        if sample not in self._perturbation_evaluators:
            self._perturbation_evaluators[sample] = PerturbationEvaluator(self._baseline, sample, self._probe_row_count)
        return self._perturbation_evaluators[sample]

    def iter_segment_outputs(self, runner: Predictor, outputs: Outputs) -> Iterator[tuple[SplitSample, Outputs] | None]:
        """Yield each segment's test rows and the outputs of `runner` on them, or None if they are too few to score.

        `outputs` are those of `runner` on `test_sample`.
        """
        for _, samples in self._segments:
            rows = samples[self.test_sample]
            yield (rows.sample, select_rows(outputs, rows.row_mask)) if rows.sample else None

    def _accumulate_samples(self, runner: Predictor, samples: list[Sample]) -> Accumulators | None:
        """Return None if any output is not finite."""
        batches = []
        for sample in samples:
            outputs = runner(sample.inputs, sample.baseline_outputs)
            if not find_finite_rows(outputs).all():
                return None
            batches.append(sample.accumulate_scores(sample.compute_scores(outputs)))
        return merge_accumulators(batches)

    def create_unscored_result(self, checks: list[CheckResult]) -> EvaluationResult:
        """Return the result of a candidate whose outputs cannot be scored."""
        evaluation = Evaluation(checks, JSON_INFINITY, JSON_INFINITY, {}, [], self._tolerance, max_error=JSON_INFINITY)
        return EvaluationResult(evaluation, WorstCaseStatistics({}, {}, None))

    def _create_non_finite_result(self) -> EvaluationResult:
        check = CheckResult.from_exact_value(CheckId("non_finite_outputs"), JSON_INFINITY, self._tolerance)
        return self.create_unscored_result([check])

    def _evaluate_sample(
        self,
        runner: Predictor,
        sample: SplitSample,
        outputs: Outputs,
        statistics: WorstCaseStatistics,
        significance: float = SIGNIFICANCE,
    ) -> EvaluationResult:
        """Evaluate the `outputs` of `runner` on a split that is held in memory."""
        if not find_finite_rows(outputs).all():
            return self._create_non_finite_result()
        segment_scores = (
            (segment, samples[sample].row_count, samples[sample].score_outputs(outputs))
            for segment, samples in self._segments
        )
        return self._run_checks(
            runner, sample, sample.summarize_outputs(outputs), segment_scores, statistics, significance
        )

    def _run_checks(
        self,
        runner: Predictor,
        sample: SplitSample,
        summary: SplitSummary,
        segment_scores: Iterable[SegmentScores],
        statistics: WorstCaseStatistics,
        significance: float = SIGNIFICANCE,
    ) -> EvaluationResult:
        """`sample` holds some or all of the rows of `summary`. `statistics` are those of other rows."""
        all_scores = summary.scores.all_scores
        real = merge_accumulators([statistics.real, summary.accumulators])
        statistics = replace(statistics, real=real)
        deviations = _compute_deviation_ratios(all_scores, statistics)

        check_groups = summary.scores.compute_checks(statistics.get_accumulators, significance)
        checks = [check for group in check_groups for check in group]
        quality = dict(summary.quality)
        if distances := [check.value for check in checks if check.id.metric == "distance"]:
            quality["distance"] = max(distances)

        checks += statistics.effect_checks
        for scores in all_scores:
            checks += compute_behavior_checks(scores, real[scores.key], self._tolerance, self.describe_slice)
        if statistics.label_mismatch:
            deviation = statistics.label_mismatch.strictness * deviations["tolerance"] * self._tolerance
            checks.append(CheckResult.from_exact_value(CheckId("departure"), deviation, self._tolerance))
        if self._criteria.derivative_tolerance is not None:
            checks.append(self._check_derivatives(runner, sample, self._criteria.derivative_tolerance, significance))
        segments = tuple(
            segment.evaluate_scores(row_count, scores, statistics.get_accumulators, significance)
            for segment, row_count, scores in segment_scores
        )
        checks += [check for segment in segments for check in segment.enforced_checks]
        quality_floor = check_quality_floor(all_scores, summary.scores.clusters, significance)
        if quality_floor and quality_floor.upper_bound_ratio > 1 and self._criteria.enforces_quality_floor:
            checks.append(quality_floor)

        evaluation = Evaluation(
            checks,
            baseline_deviation=max(deviations.values()),
            distance=float(to_rms(summary.mean_squared_errors).max(initial=0)),
            quality=quality,
            coverage_gaps=summary.coverage_gaps,
            tolerance=self._tolerance,
            quality_floor=quality_floor,
            baseline_quality=summary.baseline_quality,
            max_error=summary.max_error,
        )
        return EvaluationResult(evaluation, statistics, segments)

    def _check_effects(self, runner: Predictor) -> tuple[CheckResult, ...]:
        if self.effects is None:
            return ()
        check, column_index = self.effects.check_model(runner, self._tolerance)
        column_name = get_input_column_name(self._dataset, *self.effects.interventions.columns[column_index])
        return (replace(check, location=column_name if check.value else None),)

    def _check_derivatives(
        self, runner: Predictor, sample: SplitSample, limit: float, significance: float
    ) -> CheckResult:
        """Return the check on the worst output."""
        bounds = self.get_perturbation_evaluator(sample).compute_derivative_error(runner, significance)
        check_ids = [CheckId("derivative")] * len(bounds.upper)
        checks = build_check_results(bounds, check_ids, limit, "derivative_tolerance")
        return max(checks, key=lambda check: check.upper)

    def describe_slice(self, index: int) -> str:
        if index == len(self._slices.slices):
            return "all rows"
        row_slice = self._slices.slices[index]
        if row_slice.name not in self._output_widths:
            column_name = get_input_column_name(self._dataset, row_slice.name, row_slice.column)
        elif self._output_widths[row_slice.name] > 1:
            column_name = f"the original's {row_slice.name}[{row_slice.column}]"
        else:
            column_name = f"the original's {row_slice.name}"
        return row_slice.format_condition(column_name)


def _compute_deviation_ratios(all_scores: list[RowScores], statistics: WorstCaseStatistics) -> dict[str, float]:
    """Map each option to the largest ratio of a mean `baseline_deviation` to its limit, on real or synthetic rows."""
    ratios: dict[str, float] = {}
    for scores in all_scores:
        for accumulator in statistics.get_accumulators(scores):
            deviations = scores.transform(accumulator.deviation_sum / accumulator.row_count)
            ratio = float(np.max(deviations / scores.limits))
            ratios[scores.option] = min(max(ratios.get(scores.option, 0), ratio), JSON_INFINITY)
    return ratios
