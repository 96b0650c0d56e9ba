"""Evaluate a search's candidates: on the validation rows during the search, and on the test rows to select one.

The training rows are the reference rows. They are scored in batches, for the worst-case statistics.
"""

import math
from functools import cached_property

import numpy as np

from swishpress.data.dataset import Dataset
from swishpress.data.segments import read_segments
from swishpress.data.splits import Split
from swishpress.evaluation import base_evaluator
from swishpress.evaluation.base_evaluator import (
    BaseEvaluator,
    EvaluationCriteria,
    EvaluationResult,
    WorstCaseStatistics,
)
from swishpress.evaluation.bounds import SIGNIFICANCE
from swishpress.evaluation.samples import Sample, SplitSample
from swishpress.evaluation.segments import build_segments
from swishpress.execution.runner import OnnxRunner, Predictor
from swishpress.files import ModelFile
from swishpress.tasks.assign import TaskSet
from swishpress.tasks.task import LabelMismatch


class Evaluator(BaseEvaluator):
    """On the test rows, both the original and the candidate always run in onnxruntime."""

    def __init__(
        self,
        baseline: OnnxRunner,
        tasks: TaskSet,
        dataset: Dataset,
        split: Split,
        criteria: EvaluationCriteria,
        macs_per_row: int,
        device_baseline: Predictor | None = None,
    ) -> None:
        super().__init__(baseline, tasks, dataset, split, criteria, macs_per_row, split.train_indices, device_baseline)
        self.validates_on_device = device_baseline is not None
        validation_batch = self._run_baseline(split.validation_indices)
        train_rows = self._sort_by_cluster(split.train_indices[: self._row_budget])
        value_count = len(train_rows) * self._values_per_row
        batch_count = min(len(train_rows), math.ceil(value_count / base_evaluator.CONFIG.values_per_batch))
        train_batches = [self._run_baseline(rows) for rows in np.array_split(train_rows, batch_count)]

        self._slices = self._build_slices([validation_batch, *train_batches])
        self.validation_sample = SplitSample(tasks, self._slices, *validation_batch)
        self._train_samples = [Sample(tasks, self._slices, *batch) for batch in train_batches]
        self._synthetic_samples = list(self._generate_synthetic_samples())
        self._segments = []
        if segmentations := read_segments(dataset):
            self._segments = list(build_segments(segmentations, self.validation_sample, self.test_sample))

    @cached_property
    def test_sample(self) -> SplitSample:
        return SplitSample(self._tasks, self._slices, *self._run_baseline(self._split.test_indices, self._baseline))

    @cached_property
    def can_confirm(self) -> bool:
        """Whether the validation split is large enough to confirm the baseline itself."""
        sample = self.validation_sample
        check_groups = sample.score_outputs(sample.baseline_outputs).compute_checks(lambda _: [])
        return not sample.coverage_gaps and all(check.upper <= check.limit for group in check_groups for check in group)

    def evaluate_on_validation(
        self, file: bytes | ModelFile, label_mismatch: LabelMismatch | None = None, predictor: Predictor | None = None
    ) -> EvaluationResult:
        """Use the training, synthetic and validation rows. `predictor` is an equivalent model to run for `file`."""
        runner = predictor or self._baseline.create_for_file(file)
        real = self._accumulate_samples(runner, self._train_samples)
        if real is None:
            return self._create_non_finite_result()
        synthetic = self._accumulate_samples(runner, self._synthetic_samples)
        if synthetic is None:
            return self._create_non_finite_result()
        statistics = WorstCaseStatistics(real, synthetic, label_mismatch, self._check_effects(runner))
        return self._evaluate_split(runner, self.validation_sample, statistics)

    def evaluate_on_test(
        self, file: bytes | ModelFile, validation_result: EvaluationResult, significance: float = SIGNIFICANCE
    ) -> EvaluationResult:
        """Use the test rows, together with the worst-case statistics of `validation_result`."""
        if not validation_result.has_scores:
            return validation_result
        runner = self._baseline.create_for_file(file, as_served=True)
        return self._evaluate_split(runner, self.test_sample, validation_result.worst_case, significance)

    def _evaluate_split(
        self,
        runner: Predictor,
        sample: SplitSample,
        statistics: WorstCaseStatistics,
        significance: float = SIGNIFICANCE,
    ) -> EvaluationResult:
        outputs = runner(sample.inputs, sample.baseline_outputs)
        return self._evaluate_sample(runner, sample, outputs, statistics, significance)
