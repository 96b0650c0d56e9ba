"""Outputs with a class label for each token, as in entity tagging.

The checks are those of `Classification` and `Accuracy`, with each token as an example. The tokens of one row are not
independent, so their scores are summed for each row before any bound is computed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from swishpress.api.check_id import CheckId
from swishpress.data.labels import Labels
from swishpress.execution.runner import Outputs
from swishpress.graph.sequences import format_tokens_name
from swishpress.graph.signature import Array
from swishpress.tasks.classification import Classification
from swishpress.tasks.decisions import Accuracy, compute_class_weights
from swishpress.tasks.output_matching import LogitMatching
from swishpress.tasks.task import ColumnSelector, HeadTensors, LabelMismatch, RowScores, Scorer, SupervisedTask, Task


@dataclass(frozen=True)
class TaggingConfig:
    # The KL divergence over all tokens, including those without a label, is limited to this multiple of the allowed
    # increase in log loss. It gets no credit for fitting the labels.
    divergence_factor: float = 2


CONFIG = TaggingConfig()


class TokenClassification(SupervisedTask):
    """`labels.token_classes` describes the output `output_name`, and `sample` holds its baseline values on `rows`.

    The runner provides that output as [rows, positions * classes], with zeros at the padding.
    """

    is_least_squares = False
    bounded_metrics = (*Classification.bounded_metrics, *Accuracy.bounded_metrics)

    def __init__(self, output_name: str, labels: Labels, sample: Outputs, rows: Array, tolerance: float) -> None:
        assert labels.token_classes is not None and labels.classes is not None
        self._name = format_tokens_name(output_name)
        self.columns = ColumnSelector((self._name, output_name))
        self._width = labels.width
        is_labelled = labels.token_classes >= 0
        # [rows, positions]: each labelled token's index among all of them, or -1.
        self._token_indices = np.where(is_labelled, is_labelled.cumsum().reshape(is_labelled.shape) - 1, -1)
        self._mean_label_count = float(is_labelled.sum(1).mean())
        self._mean_token_count = float(self._find_tokens(sample).sum(1).mean())

        token_labels = Labels(labels.names, labels.token_classes[is_labelled, None], labels.classes, labels.width)
        self._classification = Classification(
            ColumnSelector((self._name,)), token_labels, *self._select_labelled(sample, rows), tolerance
        )
        class_weights = compute_class_weights(token_labels.values, len(labels.classes))
        predict_classes = self._classification.predict_classes
        accuracy = Accuracy(predict_classes, [CheckId("accuracy")], token_labels.values, class_weights, tolerance)
        self._token_tasks: list[Task] = [accuracy, self._classification]

    def _find_tokens(self, outputs: Outputs) -> Array:
        """Return a [rows, positions] mask that is false at the padding."""
        values = outputs[self._name]
        return np.asarray(values.reshape(len(values), -1, self._width).any(2))

    def _select_tokens(self, outputs: Outputs, mask: Array) -> Outputs:
        """Return outputs that have a row for each position at which `mask` is true."""
        return {self._name: outputs[self._name].reshape(*mask.shape, self._width)[mask]}

    def _select_labelled(self, outputs: Outputs, rows: Array) -> tuple[Outputs, Array]:
        """Return the outputs at the labelled tokens of `rows`, and the indices of those tokens."""
        indices = self._token_indices[rows]
        return self._select_tokens(outputs, indices >= 0), indices[indices >= 0]

    def _create_token_scorer(
        self, tasks: Sequence[Task], baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool
    ) -> Scorer:
        """Score the labelled tokens of `rows`, or all tokens if `rows` is None."""
        if rows is None:
            mask = self._find_tokens(baseline_outputs)
            indices = None
            mean_count = self._mean_token_count
        else:
            mask = self._token_indices[rows] >= 0
            indices = self._token_indices[rows][mask]
            mean_count = self._mean_label_count
        baseline = self._select_tokens(baseline_outputs, mask)
        scorers = [task.create_scorer(baseline, indices, is_full_split=is_full_split) for task in tasks]
        return lambda outputs: [
            _sum_token_scores(scores, mask, mean_count)
            for scorer in scorers
            for scores in scorer(self._select_tokens(outputs, mask))
        ]

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        score_labels = self._create_token_scorer(self._token_tasks, baseline_outputs, rows, is_full_split=is_full_split)
        score_tokens = self._create_token_scorer([self._classification], baseline_outputs, None, is_full_split=False)

        def score_outputs(outputs: Outputs) -> list[RowScores]:
            (log_loss,) = score_tokens(outputs)
            limits = CONFIG.divergence_factor * log_loss.limits
            divergence = replace(log_loss, check_ids=[CheckId("divergence")], limits=limits, is_sliced=False)
            return [*score_labels(outputs), divergence]

        return score_outputs

    def compute_quality(self, outputs: Outputs, rows: Array) -> dict[str, float]:
        quality: dict[str, float] = {}
        for task in self._token_tasks:
            quality |= task.compute_quality(*self._select_labelled(outputs, rows))
        return quality

    def find_coverage_gaps(self, rows: Array) -> list[str]:
        indices = self._token_indices[rows]
        return self._classification.find_coverage_gaps(indices[indices >= 0])

    def build_targets(self, teacher_heads: HeadTensors, rows: Array, label_fraction: float) -> list[Tensor]:
        """The labels have no effect at a token that lacks one. The padding is constant, so it has no gradient."""
        row_count = len(teacher_heads[self._name])
        indices = self._token_indices[rows].ravel()
        teacher_target, residuals = self._classification.build_targets(teacher_heads, indices.clip(0), label_fraction)
        residuals[: len(indices)] *= torch.from_numpy(indices[:, None] >= 0).to(residuals)
        return [target.reshape(row_count, -1, target.shape[1]) for target in (teacher_target, residuals)]

    def compute_loss(
        self, heads: HeadTensors, targets: list[Tensor], label_fraction: float, label_weight: float
    ) -> Tensor:
        token_targets = [target.flatten(0, 1) for target in targets]
        loss_per_position = self._classification.compute_loss(heads, token_targets, label_fraction, label_weight)
        return loss_per_position * (targets[0].shape[1] / self._mean_token_count)

    def scale_outputs(self, heads: HeadTensors, label_fraction: float) -> Tensor:
        scaled = self._classification.scale_outputs(heads, label_fraction)
        return scaled.reshape(len(heads[self._name]), -1) / math.sqrt(self._mean_token_count)

    def check_chance_level(self, outputs: Outputs, rows: Array) -> str | None:
        return self._classification.check_chance_level(*self._select_labelled(outputs, rows))

    def compute_row_errors(self, outputs: Outputs, rows: Array) -> Array:
        errors = self._classification.compute_row_errors(*self._select_labelled(outputs, rows))
        return _sum_by_row(errors, self._token_indices[rows] >= 0) / self._mean_label_count

    def detect_label_mismatch(self, baseline_outputs: Outputs, outputs: Outputs, rows: Array) -> LabelMismatch | None:
        baseline, _ = self._select_labelled(baseline_outputs, rows)
        return self._classification.detect_label_mismatch(baseline, *self._select_labelled(outputs, rows))


class TokenLogitMatching(LogitMatching):
    """Has a column for each sampled token, and reports one check for all of them."""

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        scorer = super().create_scorer(baseline_outputs, rows, is_full_split=is_full_split)
        return lambda outputs: [
            replace(
                scores, check_ids=scores.check_ids[:1], baseline_deviation=scores.baseline_deviation.mean(1)[:, None]
            )
            for scores in scorer(outputs)
        ]


def _sum_by_row(token_values: Array, mask: Array) -> Array:
    """`token_values` has an entry for each true element of the [rows, positions] `mask`."""
    values = np.zeros((*mask.shape, *token_values.shape[1:]))
    values[mask] = token_values
    return np.asarray(values.sum(1))


def _sum_token_scores(scores: RowScores, mask: Array, mean_count: float) -> RowScores:
    """Convert scores for each token to scores for each row, in units of a row of `mean_count` tokens."""

    def sum_tokens(token_values: Array | None) -> Array | None:
        return None if token_values is None else _sum_by_row(token_values, mask) / mean_count

    return replace(
        scores,
        baseline_deviation=_sum_by_row(scores.baseline_deviation, mask) / mean_count,
        loss_delta=sum_tokens(scores.loss_delta),
        denominator=mask.sum(1, keepdims=True).clip(1e-9) / mean_count,
        min_unseen_loss=scores.min_unseen_loss / mean_count,
        baseline_loss=sum_tokens(scores.baseline_loss),
        # The threshold check counts rows.
        probabilities=None,
    )
