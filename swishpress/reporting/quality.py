"""Measure the selected file's quality on the test rows: metrics, segments, slices and distances."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from swishpress.api.report import Check, Distance, OutputSample, Segment, Slice
from swishpress.evaluation.results import JSON_INFINITY, CheckResult, Evaluation
from swishpress.evaluation.samples import SplitSample
from swishpress.evaluation.segments import SegmentResult
from swishpress.evaluation.slices import SliceDegradation
from swishpress.execution.runner import Outputs
from swishpress.graph.signature import Array, select_rows
from swishpress.reporting.outcome import Outcome
from swishpress.tasks.limits import list_reported_metrics

Quality = dict[str, float]
_MAX_SLICE_COUNT = 10
_MAX_OUTPUT_COUNT = 4
_MAX_POINTS_PER_OUTPUT = 200


@dataclass(frozen=True)
class QualityMeasurements:
    original: Quality
    compressed: Quality
    segments: list[Segment]
    slices: list[Slice]
    outputs: list[OutputSample]
    distance: Distance


def measure_quality(outcome: Outcome) -> QualityMeasurements:
    if not outcome.test_result.has_scores:
        distance = Distance(rms=JSON_INFINITY, worst_row=JSON_INFINITY, perturbed_rms=JSON_INFINITY, derivative=None)
        return QualityMeasurements({}, {}, [], [], [], distance)
    meter = _QualityMeter(outcome)
    original, compressed = meter.compare_quality()
    measurements = QualityMeasurements(
        original,
        compressed,
        segments=meter.measure_segments(),
        slices=meter.find_worst_slices(),
        outputs=meter.sample_outputs(),
        distance=meter.measure_distance(),
    )
    meter.close()
    return measurements


def get_original_quality(evaluation: Evaluation) -> Quality:
    """Return the original's metrics on the rows of `evaluation`. Its distance from itself is 0."""
    return dict.fromkeys(evaluation.quality, 0.0) | evaluation.baseline_quality


def convert_checks(results: Iterable[CheckResult]) -> list[Check]:
    """A check that is repeated in every segment is listed once, for the worst segment."""
    worst: dict[tuple[str, str], CheckResult] = {}
    for result in results:
        key = (result.option, result.metric)
        worst[key] = max(worst.get(key, result), result, key=lambda check: check.upper_bound_ratio)
    return [
        Check(
            metric=result.metric,
            change=result.value,
            interval=(result.lower, result.upper),
            limit=result.limit,
            where=result.location,
            option=result.option,
        )
        for result in worst.values()
    ]


class _QualityMeter:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._evaluator = outcome.evaluator
        self._statistics = outcome.test_result.worst_case
        self._sample = self._evaluator.test_sample
        self._runner = outcome.problem.runner.create_for_file(outcome.file)
        self._outputs = self._runner(self._sample.inputs, self._sample.baseline_outputs)
        self._metrics = list_reported_metrics(outcome.problem.tasks, outcome.options.limits)

    def close(self) -> None:
        self._runner.close()

    def compare_quality(self) -> tuple[Quality, Quality]:
        """Return the original's metrics and the result's.

        The evaluation's metrics cover all test rows, so they take precedence over those of the test sample.
        """
        evaluation = self._outcome.evaluation
        original = get_original_quality(evaluation)
        return (
            self._add_reported_metrics(original, self._sample, self._sample.baseline_outputs),
            self._add_reported_metrics(evaluation.quality, self._sample, self._outputs),
        )

    def measure_segments(self) -> list[Segment]:
        segment_outputs = self._evaluator.iter_segment_outputs(self._runner, self._outputs)
        pairs = zip(self._outcome.test_result.segments, segment_outputs, strict=True)
        return [self._describe_segment(*pair) for pair in pairs]

    def _describe_segment(self, result: SegmentResult, scored_rows: tuple[SplitSample, Outputs] | None) -> Segment:
        original = {}
        compressed = {}
        if scored_rows:
            sample, outputs = scored_rows
            original = self._add_reported_metrics(sample.baseline_quality, sample, sample.baseline_outputs)
            compressed = self._add_reported_metrics(sample.compute_quality(outputs), sample, outputs)
        return Segment(
            column=result.column,
            value=result.value,
            rows=result.row_count,
            verdict=result.verdict,
            checks=convert_checks(result.checks),
            original=original,
            compressed=compressed,
        )

    def find_worst_slices(self) -> list[Slice]:
        slices = []
        for scores in self._sample.compute_scores(self._outputs):
            sums = self._statistics.real[scores.key].slice_sums
            if not isinstance(sums, np.ndarray):
                continue
            degradation = SliceDegradation(sums, scores)
            for index in degradation.find_worst_slices(_MAX_SLICE_COUNT):
                slices.append(
                    Slice(
                        where=self._evaluator.describe_slice(index[0]),
                        rows=int(sums[index[0], 0, 0]),
                        metric=str(degradation.get_check_id(index)),
                        change=min(float(degradation.change[index]), JSON_INFINITY),
                        beyond_chance=min(float(degradation.change_lower_bound[index]), JSON_INFINITY),
                        limit=min(float(degradation.limits[index]), JSON_INFINITY),
                    )
                )
        slices.sort(key=lambda entry: (-entry.beyond_chance / entry.limit, -entry.change / entry.limit))
        return slices[:_MAX_SLICE_COUNT]

    def sample_outputs(self) -> list[OutputSample]:
        """Return both models' values on some test rows, for the output columns that differ most."""
        tasks = self._sample.tasks.distance_tasks
        if not tasks:
            return []
        column_names = [name for task in tasks for name in task.column_names]
        row_selection = slice(None, None, -(-len(self._sample.rows) // _MAX_POINTS_PER_OUTPUT))
        original, compressed = (
            np.hstack([task.columns.to_array(select_rows(outputs, row_selection)) for task in tasks])
            for outputs in (self._sample.baseline_outputs, self._outputs)
        )
        squared_errors = np.square(self._sample.compute_errors(self._outputs)).mean(0)
        return [
            OutputSample(
                name=column_names[column],
                original=_round_values(original[:, column]),
                compressed=_round_values(compressed[:, column]),
            )
            for column in np.argsort(-squared_errors)[:_MAX_OUTPUT_COUNT]
        ]

    def measure_distance(self) -> Distance:
        problem = self._outcome.problem
        rms = self._outcome.evaluation.distance
        distance = Distance(rms=rms, worst_row=self._outcome.evaluation.max_error, perturbed_rms=rms, derivative=None)
        if not problem.tasks.distance_tasks:
            return distance
        token_input = problem.model.signature.sequences.token_input
        # Token ids can be neither perturbed nor differentiated.
        if token_input is None or self._sample.inputs[token_input].dtype.kind == "f":
            perturbation = self._evaluator.get_perturbation_evaluator(self._sample)
            distance.perturbed_rms = perturbation.compute_distance(self._runner)
            if self._outcome.options.derivative_tolerance is not None or problem.tasks.kind != "classification":
                distance.derivative = float(perturbation.compute_derivative_error(self._runner).value.max())
        return distance

    def _add_reported_metrics(self, checked_quality: Quality, sample: SplitSample, outputs: Outputs) -> Quality:
        quality = dict(checked_quality)
        for metric in self._metrics:
            for name, value in metric.compute_values(outputs, sample.baseline_outputs, sample.rows).items():
                quality.setdefault(name, value)
        return {name: min(value, JSON_INFINITY) for name, value in quality.items()}


def _round_values(values: Array) -> list[float]:
    return [float(f"{value:.6g}") for value in values]
