"""Checks on discrete outputs: flags, classes and rounded numbers. Training uses the scores that they derive from."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from swishpress.api.check_id import CheckId
from swishpress.data.chunks import count_classes
from swishpress.execution.runner import Outputs
from swishpress.graph.signature import Array
from swishpress.tasks.formulas import AGREEMENT
from swishpress.tasks.metric import Metric
from swishpress.tasks.task import UNSEEN_ERROR_PSEUDOCOUNT, RowScores, Scorer, Task, to_difference


@dataclass(frozen=True)
class DecisionConfig:
    # The limit of a class-balanced check, as a multiple of the tolerance.
    balanced_limit_factor: float = 2
    # Two rounded numbers agree within this times the tolerance, in standard deviations.
    rounding_margin_factor: float = 3


CONFIG = DecisionConfig()

_AGREEMENT_ID = CheckId("agreement")


def compute_class_weights(classes: Array, class_count: int) -> Array:
    """Map `classes` [rows, columns] to weights [columns, class_count] that balance the classes that are present."""
    counts = count_classes(classes, class_count)
    present_counts = (counts > 0).sum(1, keepdims=True)
    return np.where(counts > 0, len(classes) / (counts.clip(1) * present_counts), 1.0)


def _get_row_weights(class_weights: Array, classes: Array) -> Array:
    return np.asarray(class_weights[np.arange(len(class_weights)), classes])


@dataclass(frozen=True)
class Accuracy(Task):
    """Bounds the decrease in accuracy and in balanced accuracy.

    Attributes:
        predict_classes: Maps a model's outputs to class indices as [rows, labels], with -1 for an unknown class.
        labels: The class indices of every dataset row.
        class_weights: The result of `compute_class_weights` on `labels`.
    """

    predict_classes: Callable[[Outputs], Array]
    check_ids: list[CheckId]
    labels: Array
    class_weights: Array
    tolerance: float
    bounded_metrics = (CheckId("accuracy"),)
    default_metrics = (_AGREEMENT_ID,)

    @property
    def _balanced_check_ids(self) -> list[CheckId]:
        return [replace(check_id, metric="balanced_accuracy") for check_id in self.check_ids]

    def find_metric(self, metric_id: CheckId) -> Metric | None:
        if metric_id != _AGREEMENT_ID:
            return None
        return Metric(metric_id, self.check_ids, AGREEMENT, self.predict_classes)

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        baseline_classes = self.predict_classes(baseline_outputs)
        labels = None if rows is None else self.labels[rows]
        sample_class_weights = self.class_weights
        if is_full_split and labels is not None:
            sample_class_weights = compute_class_weights(labels, self.class_weights.shape[1])
        balanced_check_ids = self._balanced_check_ids

        def score_outputs(outputs: Outputs) -> list[RowScores]:
            classes = self.predict_classes(outputs)
            disagreements = (classes != baseline_classes).astype(float)
            loss_delta = None
            balanced_loss_delta = None
            if labels is not None:
                loss_delta = (baseline_classes == labels).astype(float) - (classes == labels).astype(float)
                balanced_loss_delta = loss_delta * _get_row_weights(sample_class_weights, labels)
            scores = RowScores(
                self.check_ids,
                self.tolerance,
                to_difference,
                disagreements,
                loss_delta,
                min_unseen_loss=UNSEEN_ERROR_PSEUDOCOUNT,
            )
            balanced_scores = RowScores(
                balanced_check_ids,
                CONFIG.balanced_limit_factor * self.tolerance,
                to_difference,
                disagreements * _get_row_weights(self.class_weights, baseline_classes),
                balanced_loss_delta,
                min_unseen_loss=UNSEEN_ERROR_PSEUDOCOUNT * sample_class_weights.max(1),
            )
            return [scores, balanced_scores]

        return score_outputs

    def compute_quality(self, outputs: Outputs, rows: Array) -> dict[str, float]:
        labels = self.labels[rows]
        hits = (self.predict_classes(outputs) == labels).astype(float)
        weights = _get_row_weights(compute_class_weights(labels, self.class_weights.shape[1]), labels)
        names = map(str, [*self.check_ids, *self._balanced_check_ids])
        return dict(zip(names, np.hstack([hits, hits * weights]).mean(0).tolist(), strict=True))


class Agreement(Task):
    """Bounds the fraction of rows on which the unlabelled discrete output `name` differs from the baseline's.

    A binary column also has a class-balanced check, so that a rare value is not lost.
    """

    default_metrics = (_AGREEMENT_ID,)

    def __init__(
        self, name: str, column_names: list[str], sample: Outputs, tolerance: float, *, is_rounded: bool
    ) -> None:
        values = sample[name]
        self._name = name
        self._tolerance = tolerance
        self._margins = CONFIG.rounding_margin_factor * tolerance * values.std(0, dtype=float) if is_rounded else None
        self._binary_columns = np.flatnonzero([len(np.unique(column)) == 2 for column in values.T])
        self._reference_values = values[0, self._binary_columns]
        self._class_weights = None
        if len(self._binary_columns):
            self._class_weights = compute_class_weights(self._to_binary_classes(sample), 2)
        self._check_ids = [CheckId("agreement", column_name) for column_name in column_names]
        self._balanced_check_ids = [
            CheckId("balanced_agreement", column_names[index]) for index in self._binary_columns
        ]

    def _to_binary_classes(self, outputs: Outputs) -> Array:
        return np.asarray(outputs[self._name][:, self._binary_columns] != self._reference_values, int)

    def _compute_disagreements(self, values: Array, baseline: Array) -> Array:
        if self._margins is None:
            return np.asarray(values != baseline, float)
        return np.asarray(np.abs(1.0 * values - baseline) > self._margins, float)

    def find_metric(self, metric_id: CheckId) -> Metric | None:
        if metric_id != _AGREEMENT_ID:
            return None
        formula = replace(
            AGREEMENT, compute_row_values=lambda values, baseline: 1 - self._compute_disagreements(values, baseline)
        )
        return Metric(metric_id, self._check_ids, formula, lambda outputs: outputs[self._name])

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        def score_outputs(outputs: Outputs) -> list[RowScores]:
            disagreements = self._compute_disagreements(outputs[self._name], baseline_outputs[self._name])
            scores = RowScores(self._check_ids, self._tolerance, to_difference, disagreements)
            if self._class_weights is None:
                return [scores]
            weights = _get_row_weights(self._class_weights, self._to_binary_classes(baseline_outputs))
            limit = CONFIG.balanced_limit_factor * self._tolerance
            weighted = disagreements[:, self._binary_columns] * weights
            return [scores, RowScores(self._balanced_check_ids, limit, to_difference, weighted)]

        return score_outputs


def infer_class_mapping(decisions: Array, probabilities: Array) -> Callable[[Array], Array] | None:
    """Return a function from a discrete output's values to class indices, or None if no one-to-one mapping exists.

    `probabilities` is [rows, labels, classes]. A value maps to the class whose mean probability on that value's rows
    exceeds its overall mean the most. That works for any threshold, and for any encoding or order of the values.
    """
    if decisions.shape != probabilities.shape[:2]:
        return None
    lookup_tables = []
    for column, label_probabilities in zip(decisions.T, probabilities.swapaxes(0, 1), strict=True):
        values, value_indices = np.unique(column, return_inverse=True)
        if not 2 <= len(values) <= label_probabilities.shape[1]:
            return None
        conditional_means = [label_probabilities[value_indices == index].mean(0) for index in range(len(values))]
        classes = (np.array(conditional_means) - label_probabilities.mean(0)).argmax(1)
        if len(set(classes)) < len(classes):
            return None
        lookup_tables.append((values, classes))

    def map_to_classes(new_decisions: Array) -> Array:
        class_columns = []
        for column, (values, classes) in zip(new_decisions.T, lookup_tables, strict=True):
            indices = np.searchsorted(values, column).clip(max=len(values) - 1)
            class_columns.append(np.where(values[indices] == column, classes[indices], -1))
        return np.stack(class_columns, 1)

    return map_to_classes
