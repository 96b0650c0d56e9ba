"""Tasks for outputs without labels, which are compared with the baseline's in units of its standard deviation."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from swishpress.api.check_id import CheckId
from swishpress.execution.runner import Outputs
from swishpress.graph.signature import Array
from swishpress.tasks.formulas import AGREEMENT, COSINE, ERROR_FORMULAS, create_neighbor_recall_formula
from swishpress.tasks.metric import Metric
from swishpress.tasks.task import ColumnSelector, HeadTensors, RowScores, Scorer, Task, TrainableTask, to_rms


@dataclass(frozen=True)
class OutputMatchingConfig:
    # A head of at least this width may be an embedding, so its neighbor recall is reported.
    min_embedding_width: int = 8
    # One row contributes at most 1 / this of a column's variance.
    min_effective_row_count: int = 10


CONFIG = OutputMatchingConfig()


class LeastSquaresTask(TrainableTask):
    """`allowed_rms_error` is each column's RMS distance from the baseline at which the tolerance is reached."""

    is_least_squares = True
    allowed_rms_error: Array

    def _get_column_weights(self, like: Tensor) -> Tensor:
        return torch.from_numpy(1 / (self.allowed_rms_error * np.sqrt(len(self.allowed_rms_error)))).to(like)

    def build_targets(self, teacher_heads: HeadTensors, rows: Array, label_fraction: float) -> list[Tensor]:
        """A subclass with labels appends a third tensor: the labels minus the teacher's outputs."""
        teacher_values = self.columns.select_from(teacher_heads).contiguous()
        return [teacher_values, self._get_column_weights(teacher_values)]

    def compute_loss(
        self, heads: HeadTensors, targets: list[Tensor], label_fraction: float, label_weight: float
    ) -> Tensor:
        target_values, weights, *label_residuals = targets
        if label_residuals:
            target_values = target_values + label_weight * label_fraction * label_residuals[0]
        return ((self.columns.select_from(heads) - target_values) * weights).square().sum() / len(target_values)

    def scale_outputs(self, heads: HeadTensors, label_fraction: float) -> Tensor:
        values = self.columns.select_from(heads)
        return values * self._get_column_weights(values)


class OutputMatching(LeastSquaresTask):
    """Bounds each column's RMS distance from the baseline.

    `compute_std` maps the baseline's outputs on any rows to the unit of each column's distance.
    """

    def __init__(
        self,
        columns: ColumnSelector,
        column_names: list[str],
        check_ids: list[CheckId],
        compute_std: Callable[[Outputs], Array],
        sample: Outputs,
        tolerance: float,
    ) -> None:
        self.columns = columns
        self.column_names = column_names
        self.check_ids = check_ids
        self.compute_std = compute_std
        self.std = compute_std(sample)
        self.allowed_rms_error = tolerance * self.std
        self._tolerance = tolerance

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        baseline = self.columns.to_array(baseline_outputs)
        denominator = None
        if is_full_split:
            # The unit is the split's own standard deviation, so its sampling error is included in the bound.
            split_std = self.compute_std(baseline_outputs)
            max_squares = len(baseline) / CONFIG.min_effective_row_count * np.square(split_std)
            squares = np.minimum(np.square(baseline - baseline.mean(0)), max_squares)
            relative_squares = np.divide(squares, squares.mean(0), out=np.ones_like(squares), where=squares.any(0))
            denominator = relative_squares * np.square(split_std / self.std)
        constant_loss = None if denominator is None else denominator.mean(0)

        def score_outputs(outputs: Outputs) -> list[RowScores]:
            scores = RowScores(
                self.check_ids,
                self._tolerance,
                to_rms,
                np.square((self.columns.to_array(outputs) - baseline) / self.std),
                denominator=denominator,
                is_sliced=True,
                constant_loss=constant_loss,
            )
            return [scores]

        return score_outputs


class LogitMatching(OutputMatching):
    """Bounds the component of a labelled output's raw logits that the labels do not constrain.

    The limit is sqrt(tolerance), which is about the distance that the tolerance allows for the constrained component.
    """

    def __init__(
        self, columns: ColumnSelector, check_ids: list[CheckId], std: float, sample: Outputs, tolerance: float
    ) -> None:
        column_names = list(map(str, check_ids))
        super().__init__(
            columns, column_names, check_ids, lambda _: np.full(len(check_ids), std), sample, tolerance**0.5
        )

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        scorer = super().create_scorer(baseline_outputs, rows, is_full_split=False)
        return lambda outputs: [replace(scores, is_sliced=False, limit_exponent=0.5) for scores in scorer(outputs)]


class UnlabelledHeadMetrics(Task):
    """Provides the metrics of one unlabelled head, with the baseline's outputs as targets. It adds no checks itself.

    `column_check_ids` supply the subjects of per-column metrics, and `head_check_id` that of whole-head metrics.
    The predicted class is the argmax, unless `is_multilabel`, in which case each column is thresholded at 0.5.
    """

    def __init__(
        self,
        columns: ColumnSelector,
        column_check_ids: list[CheckId],
        head_check_id: CheckId,
        *,
        is_probability: bool,
        is_multilabel: bool,
        is_vector: bool,
    ) -> None:
        self.columns = columns
        self._column_check_ids = column_check_ids
        self._head_check_id = head_check_id
        self._is_multilabel = is_multilabel
        self._is_vector = is_vector
        metric_ids = [CheckId(metric) for metric in ERROR_FORMULAS]
        if is_probability:
            metric_ids.append(CheckId("agreement"))
        if is_vector:
            metric_ids.append(CheckId("cosine"))
        if is_vector and len(column_check_ids) >= CONFIG.min_embedding_width:
            metric_ids.append(CheckId("neighbours", argument="10"))
        self.default_metrics = tuple(metric_ids)

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        return lambda _: []

    def _predict_classes(self, outputs: Outputs) -> Array:
        values = self.columns.to_array(outputs)
        return np.asarray(values >= 0.5 if self._is_multilabel else values.argmax(1, keepdims=True))

    def find_metric(self, metric_id: CheckId) -> Metric | None:
        head_check_ids = [self._head_check_id]
        match metric_id:
            case CheckId(metric=metric) if metric in ERROR_FORMULAS:
                return Metric(metric_id, self._column_check_ids, ERROR_FORMULAS[metric], self.columns.to_array)
            case CheckId(metric="agreement") if self._is_multilabel:
                return Metric(metric_id, self._column_check_ids, AGREEMENT, self._predict_classes)
            case CheckId(metric="agreement") if self._is_vector:
                return Metric(metric_id, head_check_ids, AGREEMENT, self._predict_classes)
            case CheckId(metric="cosine") if self._is_vector:
                return Metric(metric_id, head_check_ids, COSINE, self.columns.to_array)
            case CheckId(metric="neighbours", argument=str(neighbor_count)) if self._is_vector:
                formula = create_neighbor_recall_formula(int(neighbor_count))
                return Metric(metric_id, head_check_ids, formula, self.columns.to_array)
        return None
