"""Outputs with class labels: their ranking and their probabilities. `decisions` checks the predicted classes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from swishpress.api.check_id import CheckId
from swishpress.api.errors import format_names
from swishpress.data.chunks import count_classes
from swishpress.data.labels import Labels
from swishpress.execution.runner import MASK_MAGNITUDE, Outputs
from swishpress.graph.signature import Array
from swishpress.tasks import formulas
from swishpress.tasks.metric import Metric
from swishpress.tasks.ranking import ClassRanking, compute_auc
from swishpress.tasks.significance import (
    GOOD_FIT_ERROR_RATIO,
    Z_CRITICAL_99,
    detect_informative_outputs,
    is_significantly_lower,
)
from swishpress.tasks.task import (
    ColumnSelector,
    HeadTensors,
    LabelMismatch,
    RowPrediction,
    RowScores,
    Scorer,
    build_check_ids,
    to_difference,
)


@dataclass(frozen=True)
class ClassificationConfig:
    # The log loss may increase by this times the tolerance, times the entropy of the labels.
    log_loss_limit_factor: float = 2
    # The temperatures above 1 that `fit_temperature` tries.
    temperatures: tuple[float, ...] = (1.5, 2, 3, 4)
    # Converts a least-squares fit to 0/1 labels into logits, so that an output of 0 or 1 is a confident prediction.
    indicator_logit_scale: float = 8
    # An AUC above this is never at chance level, even if a class is so rare that sampling error could explain it.
    max_chance_auc: float = 0.75
    # A balanced accuracy under this multiple of 1 / class_count is at chance level, if the log loss is also high.
    max_chance_accuracy_factor: float = 1.05
    # The log loss is high if it exceeds this multiple of the labels' entropy, plus 1.
    high_log_loss_factor: float = 5
    # Added to each Brier score. Near zero error, the score favors the more confident architecture, even a wrong one.
    brier_offset: float = 0.02
    # The relative decrease in the error rate that indicates a label mismatch.
    mismatch_error_reduction: float = 0.1
    prior_iteration_count: int = 30


CONFIG = ClassificationConfig()

# Probabilities are clipped as in scikit-learn's log loss on float32.
_MIN_LOG_PROBABILITY = math.log(np.finfo(np.float32).eps)


def is_in_unit_interval(values: Array) -> bool:
    """Return whether all `values` are in [0, 1], up to rounding error."""
    return bool(values.min() >= -1e-4 and values.max() <= 1.001)


def is_distribution(values: Array) -> bool:
    """Return whether each row has several non-negative values that sum to 1, up to rounding error."""
    return bool(values.shape[1] > 1 and values.min() >= -1e-4 and np.allclose(values.sum(1), 1, atol=1e-2))


class Classification(RowPrediction):
    """`sample` holds the baseline's outputs on `rows`: logits, probabilities, or least-squares fits to 0/1 labels."""

    is_least_squares = False
    bounded_metrics = (CheckId("auc"), CheckId("log_loss"))
    default_metrics = (
        CheckId("average_precision"),
        CheckId("calibration"),
        CheckId("precision", argument="0.5"),
        CheckId("recall", argument="0.5"),
    )

    def __init__(self, columns: ColumnSelector, labels: Labels, sample: Outputs, rows: Array, tolerance: float) -> None:
        assert labels.classes is not None
        self.columns = columns
        self._labels = labels
        self._classes = labels.classes
        self._tolerance = tolerance
        self._auc_ids = build_check_ids("auc", labels.names, len(labels.names))
        self._log_loss_ids = build_check_ids("log_loss", labels.names, len(labels.names))
        values = columns.to_array(sample)
        sample_labels = labels.values[rows]
        self._is_probability = is_in_unit_interval(values)
        self._is_indicator_fit = (
            labels.width == 1
            and not self._is_probability
            and np.square(values - sample_labels).mean() < np.square(special.expit(values) - sample_labels).mean()
        )
        # [labels, classes]
        self._class_counts = count_classes(labels.values, len(self._classes))
        log_probabilities = self._compute_log_probabilities(sample)
        probabilities = np.exp(log_probabilities)
        self._label_entropies = _compute_label_entropies(self._class_counts, probabilities.mean(0))
        self._log_loss_limits = CONFIG.log_loss_limit_factor * tolerance * self._label_entropies
        self._allowed_divergence = min(tolerance, float(self._log_loss_limits.mean()))
        self._calibration_temperature = fit_temperature(log_probabilities, sample_labels)

        scored_classes = formulas.get_scored_classes(len(self._classes))
        self._is_label_informative = detect_informative_outputs(
            _compute_constant_loss(probabilities) / self._label_entropies,
            probabilities[:, :, scored_classes],
            self._get_one_hot_labels(rows)[:, :, scored_classes],
        )
        self.is_informative = self._is_label_informative.repeat(probabilities[0, 0, scored_classes].size)
        self.detectable_effects = np.full(len(self.is_informative), np.inf)

    def _to_log_probabilities(self, values: Tensor, temperature: float = 1) -> Tensor:
        """Return [rows * labels, classes]."""
        values = values.reshape(-1, self._labels.width)
        if self._is_indicator_fit:
            values = (values - 0.5) * CONFIG.indicator_logit_scale
        if self._labels.width == 1:
            negative_class = 1 - values if self._is_probability else torch.zeros_like(values)
            values = torch.cat([negative_class, values], 1)
        logits = values.clamp(min=1e-30).log() if self._is_probability else values.clamp(min=-MASK_MAGNITUDE)
        return (logits if temperature == 1 else logits / temperature).log_softmax(1)

    def _compute_log_probabilities(self, outputs: Outputs) -> Array:
        """Return [rows, labels, classes]."""
        log_probabilities = self._to_log_probabilities(self.columns.to_tensor(outputs))
        return log_probabilities.numpy().reshape(-1, *self._class_counts.shape)

    def compute_probabilities(self, outputs: Outputs) -> Array:
        return np.asarray(np.exp(self._compute_log_probabilities(outputs)))

    def compute_predictions(self, heads: HeadTensors) -> Tensor:
        values = self.columns.select_from(heads)
        probabilities = self._to_log_probabilities(values).exp()
        return probabilities[:, formulas.get_scored_classes(len(self._classes))].reshape(len(values), -1)

    def standardize_predictions(self, outputs: Outputs) -> Array:
        probabilities = self.compute_probabilities(outputs)
        return probabilities.reshape(len(probabilities), -1)

    def standardize_labels(self, rows: Array) -> Array:
        return self._get_one_hot_labels(rows).reshape(len(rows), -1)

    def predict_classes(self, outputs: Outputs) -> Array:
        if self._labels.width == 1:
            return np.asarray(self._compute_log_probabilities(outputs).argmax(2))
        # A softmax preserves the order of the scores.
        scores = self.columns.select_from({name: torch.tensor(outputs[name]) for name in self.columns.heads})
        return np.asarray(scores.numpy().reshape(-1, *self._class_counts.shape).argmax(2))

    def _get_one_hot_labels(self, rows: Array) -> Array:
        return np.asarray(self._labels.values[rows, :, None] == np.arange(len(self._classes)), float)

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        baseline_logs = self._compute_log_probabilities(baseline_outputs)
        baseline_probabilities = np.exp(baseline_logs)
        labels = None if rows is None else self._labels.values[rows, :, None]
        relative_entropies = -np.vecdot(baseline_probabilities, baseline_logs) / self._label_entropies
        constant_loss = np.where(self._is_label_informative, _compute_constant_loss(baseline_probabilities), np.inf)

        def flatten_scored_classes(probabilities: Array) -> Array:
            scored_classes = formulas.get_scored_classes(len(self._classes))
            return probabilities[:, :, scored_classes].reshape(len(probabilities), -1)

        def compute_aucs(log_probabilities: Array) -> tuple[Array, Array]:
            """The baseline's probabilities are a second, soft set of labels, which has no label noise."""
            assert labels is not None
            soft_aucs = []
            row_aucs = []
            for index, label_logs in enumerate(log_probabilities.swapaxes(0, 1)):
                ranking = ClassRanking(label_logs)
                soft_aucs.append(ranking.compute_soft_auc(baseline_probabilities[:, index]))
                row_aucs.append(ranking.compute_row_auc(labels[:, index, 0]))
            return np.array(soft_aucs), np.stack(row_aucs, 1)

        baseline_aucs = compute_aucs(baseline_logs) if is_full_split and labels is not None else None
        clipped_baseline_logs = baseline_logs.clip(_MIN_LOG_PROBABILITY)

        def score_outputs(outputs: Outputs) -> list[RowScores]:
            log_probabilities = self._compute_log_probabilities(outputs)
            log_ratios = clipped_baseline_logs - log_probabilities.clip(_MIN_LOG_PROBABILITY)
            log_loss_scores = RowScores(
                self._log_loss_ids,
                self._log_loss_limits,
                to_difference,
                np.vecdot(baseline_probabilities, log_ratios),
                loss_delta=None if labels is None else np.take_along_axis(log_ratios, labels, 2)[:, :, 0],
                is_sliced=True,
                baseline_loss=relative_entropies,
                probabilities=(
                    flatten_scored_classes(baseline_probabilities),
                    flatten_scored_classes(np.exp(log_probabilities)),
                ),
                constant_loss=constant_loss,
            )
            if baseline_aucs is None:
                return [log_loss_scores]
            soft_decrease, decrease = map(np.subtract, baseline_aucs, compute_aucs(log_probabilities))
            deviation = np.broadcast_to(soft_decrease, decrease.shape)
            return [RowScores(self._auc_ids, self._tolerance, to_difference, deviation, decrease), log_loss_scores]

        return score_outputs

    def compute_quality(self, outputs: Outputs, rows: Array) -> dict[str, float]:
        log_probabilities = self._compute_log_probabilities(outputs)
        labels = self._labels.values[rows]
        aucs = list(map(compute_auc, log_probabilities.swapaxes(0, 1), labels.T))
        log_losses = -np.take_along_axis(log_probabilities, labels[:, :, None], 2)[:, :, 0].clip(_MIN_LOG_PROBABILITY)
        names = map(str, [*self._auc_ids, *self._log_loss_ids])
        return dict(zip(names, aucs + log_losses.mean(0).tolist(), strict=True))

    def find_metric(self, metric_id: CheckId) -> Metric | None:
        match metric_id:
            case CheckId(metric="average_precision"):
                formula = formulas.AVERAGE_PRECISION
            case CheckId(metric="calibration"):
                formula = formulas.CALIBRATION
            case CheckId(metric="precision", argument=str(threshold)):
                formula = formulas.create_precision_formula(float(threshold))
            case CheckId(metric="recall", argument=str(threshold)):
                formula = formulas.create_recall_formula(float(threshold))
            case _:
                return None
        return Metric(metric_id, self._auc_ids, formula, self._compute_served_probabilities, self._get_one_hot_labels)

    def _compute_served_probabilities(self, outputs: Outputs) -> Array:
        """Like `compute_probabilities`, but outputs on a 0 to 1 scale are not normalized: callers threshold them."""
        if not (self._is_probability or self._is_indicator_fit):
            return self.compute_probabilities(outputs)
        values = self.columns.to_array(outputs).reshape(-1, len(self._class_counts), self._labels.width).clip(0, 1)
        return np.concatenate([1 - values, values], 2) if self._labels.width == 1 else values

    def find_coverage_gaps(self, rows: Array) -> list[str]:
        is_missing = (self._class_counts > 0) & ~self._get_one_hot_labels(rows).any(0)
        classes = np.array(self._classes)
        return [f"they lack the class {format_names(classes[mask])}" for mask in is_missing if mask.any()]

    def _get_temperature(self, label_fraction: float) -> float:
        """The teacher and the student use the same temperature, so the student keeps the teacher's confidence."""
        return _get_distillation_temperature(label_fraction) * (self._calibration_temperature if label_fraction else 1)

    def _compute_soft_log_probabilities(self, heads: HeadTensors, label_fraction: float) -> Tensor:
        return self._to_log_probabilities(self.columns.select_from(heads), self._get_temperature(label_fraction))

    def build_targets(self, teacher_heads: HeadTensors, rows: Array, label_fraction: float) -> list[Tensor]:
        teacher_probabilities = self._compute_soft_log_probabilities(teacher_heads, label_fraction).exp()
        labels = torch.from_numpy(self._get_one_hot_labels(rows)).to(teacher_probabilities).flatten(0, 1)
        label_residuals = torch.zeros_like(teacher_probabilities)
        label_residuals[: len(labels)] = labels - teacher_probabilities[: len(labels)]
        return [self._to_log_probabilities(self.columns.select_from(teacher_heads)), label_residuals]

    def compute_loss(
        self, heads: HeadTensors, targets: list[Tensor], label_fraction: float, label_weight: float
    ) -> Tensor:
        label_fraction = label_fraction if label_weight else 0
        log_probabilities = self._compute_soft_log_probabilities(heads, label_fraction)
        teacher_log_probabilities, label_residuals = targets
        teacher_probabilities = (teacher_log_probabilities / self._get_temperature(label_fraction)).softmax(1)
        target_probabilities = teacher_probabilities + label_weight * label_fraction * label_residuals
        temperature = _get_distillation_temperature(label_fraction)
        scale = temperature**2 / (len(log_probabilities) * self._allowed_divergence)
        return (log_probabilities * target_probabilities).sum() * -scale

    def scale_outputs(self, heads: HeadTensors, label_fraction: float) -> Tensor:
        log_probabilities = self._compute_soft_log_probabilities(heads, label_fraction)
        temperature = _get_distillation_temperature(label_fraction)
        scale = temperature / math.sqrt(2 * self._allowed_divergence * len(self._class_counts))
        scaled = log_probabilities * (log_probabilities.detach() / 2).exp() * scale
        return scaled.reshape(-1, self._class_counts.size)

    def compute_disagreement(self, before: HeadTensors, after: HeadTensors) -> float:
        """Return the mean total variation distance between two predictions, over the labels' Gini impurity."""
        probabilities_before = self._to_log_probabilities(self.columns.select_from(before)).exp()
        probabilities_after = self._to_log_probabilities(self.columns.select_from(after)).exp()
        total_variation = (probabilities_after - probabilities_before).abs().sum(1).mean().item() / 2
        impurity = 1 - np.square(self._class_counts / len(self._labels.values)).sum(1).mean()
        return float(total_variation / max(impurity, 1e-6))

    def check_chance_level(self, outputs: Outputs, rows: Array) -> str | None:
        log_probabilities = self._compute_log_probabilities(outputs).swapaxes(0, 1)
        one_hot_labels = self._get_one_hot_labels(rows).swapaxes(0, 1)
        evidence = list(map(_check_label_chance_level, log_probabilities, one_hot_labels))
        return evidence[0] if all(evidence) else None

    def compute_row_errors(self, outputs: Outputs, rows: Array) -> Array:
        """Return the Brier score, plus `CONFIG.brier_offset`."""
        residuals = self.compute_probabilities(outputs) - self._get_one_hot_labels(rows)
        return np.asarray(np.square(residuals).sum(2).mean(1) + CONFIG.brier_offset)

    def detect_label_mismatch(self, baseline_outputs: Outputs, outputs: Outputs, rows: Array) -> LabelMismatch | None:
        labels = self._labels.values[rows]
        baseline_errors = (self.predict_classes(baseline_outputs) != labels).astype(float)
        errors = (self.predict_classes(outputs) != labels).astype(float)
        if not _detect_improved_labels(errors, baseline_errors, CONFIG.mismatch_error_reduction).any():
            return None
        # Class weights and resampling change only the prior, which costs accuracy on purpose.
        frequencies = self._class_counts / self._class_counts.sum(1, keepdims=True)
        probabilities = _match_prior(self.compute_probabilities(baseline_outputs), frequencies)
        unbiased_errors = (probabilities.argmax(2) != labels).astype(float)
        is_improved = _detect_improved_labels(errors, unbiased_errors, CONFIG.mismatch_error_reduction)
        is_poor_fit = baseline_errors.mean(0) > GOOD_FIT_ERROR_RATIO * (1 - frequencies.max(1))
        return LabelMismatch(
            strictness=1,
            suggests_mismatch=bool((is_improved & is_poor_fit).any()),
            is_biased=bool(_detect_improved_labels(unbiased_errors, baseline_errors, 0).any()),
        )


def _detect_improved_labels(errors: Array, reference_errors: Array, min_relative_gain: float) -> Array:
    """Both are [rows, labels]."""
    pairs = zip(errors.T, reference_errors.T, strict=True)
    return np.array([is_significantly_lower(*pair, min_relative_gain) for pair in pairs])


def _match_prior(probabilities: Array, frequencies: Array) -> Array:
    """Reweight the classes until the mean probabilities are `frequencies`, by iterative proportional fitting."""
    for _ in range(CONFIG.prior_iteration_count):
        probabilities = probabilities * ((frequencies + 1e-12) / (probabilities.mean(0) + 1e-12))
        probabilities /= probabilities.sum(2, keepdims=True)
    return probabilities


def _compute_label_entropies(class_counts: Array, mean_probabilities: Array) -> Array:
    """A label that has only one class takes the entropy of the baseline's mean prediction, plus one row per class."""
    row_counts = class_counts.sum(1, keepdims=True)
    has_single_class = (class_counts == row_counts).any(1, keepdims=True)
    counts = np.where(has_single_class, mean_probabilities * row_counts + 1, class_counts)
    return np.asarray(special.entr(counts / counts.sum(1, keepdims=True)).sum(1))


def _compute_constant_loss(probabilities: Array) -> Array:
    """Return each label's mean KL divergence between `probabilities` and their mean over the rows."""
    mean_entropies = torch.special.entr(torch.from_numpy(probabilities)).sum(2).mean(0).numpy()
    return np.asarray((special.entr(probabilities.mean(0)).sum(1) - mean_entropies).clip(1e-9))


def _get_distillation_temperature(label_fraction: float) -> float:
    """Return 1 with labels and 2 without, where softer targets transfer more of the teacher's information."""
    return 2 - label_fraction


def fit_temperature(log_probabilities: Array, labels: Array) -> float:
    """Return the temperature with the lowest log loss, if it is significantly better than 1, or else 1.

    An overconfident teacher's probabilities are nearly one-hot on its training rows, and hide class similarities.
    """
    log_losses = {}
    for temperature in (1, *CONFIG.temperatures):
        scaled = torch.from_numpy(log_probabilities / temperature).log_softmax(2).numpy()
        log_losses[temperature] = -np.take_along_axis(scaled, labels[:, :, None], 2).ravel()
    best = min(log_losses, key=lambda temperature: log_losses[temperature].mean())
    return best if is_significantly_lower(log_losses[best], log_losses[1], 0) else 1


def _check_label_chance_level(log_probabilities: Array, one_hot_labels: Array) -> str | None:
    """Return the evidence if one label is predicted at chance level. Both arrays are [rows, classes]."""
    row_count, class_count = one_hot_labels.shape
    class_counts = one_hot_labels.sum(0)
    is_present = class_counts > 0
    if np.count_nonzero(is_present) < 2:
        return "every row has the same class"
    positive_counts = class_counts[is_present][formulas.get_scored_classes(class_count)]
    # The Mann-Whitney variance of each class's AUC under the null hypothesis.
    variances = (row_count + 1) / (12 * positive_counts * (row_count - positive_counts))
    standard_error = np.sqrt(variances.sum()) / len(positive_counts)
    auc = compute_auc(log_probabilities, one_hot_labels.argmax(1))
    if auc <= min(0.5 + Z_CRITICAL_99 * standard_error, CONFIG.max_chance_auc):
        return f"AUC is {auc:.3g}"
    # On unscaled features a classifier may still rank well, while it confidently predicts one class for every row.
    is_predicted = log_probabilities.argmax(1)[:, None] == np.arange(class_count)
    hit_counts = one_hot_labels.sum(0, where=is_predicted)
    balanced_accuracy = np.mean(hit_counts[is_present] / class_counts[is_present])
    log_loss = -(log_probabilities * one_hot_labels).sum() / row_count
    has_high_log_loss = log_loss > CONFIG.high_log_loss_factor * special.entr(class_counts / row_count).sum() + 1
    if has_high_log_loss and balanced_accuracy < CONFIG.max_chance_accuracy_factor / is_present.sum():
        return f"balanced accuracy is {balanced_accuracy:.3g}"
    return None
