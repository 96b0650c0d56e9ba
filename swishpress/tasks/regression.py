"""Outputs with numeric labels. Each column's RMSE may increase by the tolerance, relative to the baseline's."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from swishpress.api.check_id import CheckId
from swishpress.api.errors import format_names
from swishpress.execution.runner import Outputs
from swishpress.graph.signature import Array
from swishpress.tasks.formulas import ERROR_FORMULAS, create_relative_error_formula
from swishpress.tasks.metric import Metric
from swishpress.tasks.output_matching import LeastSquaresTask
from swishpress.tasks.scales import compute_robust_std
from swishpress.tasks.significance import (
    GOOD_FIT_ERROR_RATIO,
    Z_CRITICAL_99,
    detect_informative_outputs,
    is_significantly_lower,
)
from swishpress.tasks.task import (
    FIDELITY,
    ColumnSelector,
    HeadTensors,
    LabelMismatch,
    RowPrediction,
    RowScores,
    Scorer,
    to_difference,
    to_relative_rmse_change,
)


@dataclass(frozen=True)
class RegressionConfig:
    # The relative decrease in MSE that indicates a label mismatch. It equals a 10% decrease in RMSE.
    mismatch_mse_reduction: float = 1 - 0.9**2
    # A biased output is compared as a quantile that has at least this fraction of the labels on each side.
    min_tail: float = 0.01
    # Labels were clipped if more than this fraction of them equals the minimum or the maximum.
    min_clipped_fraction: float = 0.01
    # The size of a bias is also measured with this fraction of the residuals winsorized at each end.
    winsorized_fraction: float = 0.05
    # A fit to noise has mean effects of up to about this many standard deviations of the residuals.
    min_detectable_effect: float = 0.05
    # On few rows the bound is this over sqrt(row count), which is three standard errors of a balanced flag's effect.
    detectable_effect_factor: float = 6


CONFIG = RegressionConfig()


def detect_clipping_bounds(labels: Array) -> tuple[Array, Array]:
    """Return the bounds at which each column was clipped, as a controller's actions are, or else infinities."""
    min_count = max(2, CONFIG.min_clipped_fraction * len(labels))
    minimum = labels.min(0)
    maximum = labels.max(0)
    lower = np.where((labels == minimum).sum(0) > min_count, minimum, -np.inf)
    upper = np.where((labels == maximum).sum(0) > min_count, maximum, np.inf)
    return lower, upper


def _detect_biased_columns(residuals: Array) -> Array:
    """Return whether each column's mean residual is significant, and large beside the noise.

    A few very noisy rows can dominate the noise and hide that the output is a quantile, so the bias may also be large
    among the winsorized residuals.
    """
    bounds = np.quantile(residuals, [CONFIG.winsorized_fraction, 1 - CONFIG.winsorized_fraction], axis=0)
    biases, winsorized_biases = (
        values.mean(0) / values.std(0).clip(1e-12) for values in (residuals, residuals.clip(*bounds))
    )
    sizes = np.maximum(np.abs(biases), np.sign(biases) * winsorized_biases)
    is_significant = np.abs(biases) > Z_CRITICAL_99 / np.sqrt(len(residuals))
    return np.asarray(is_significant & (sizes > FIDELITY.min_label_bias))


def _compute_coverage_limits(coverage: Array, row_count: int, tolerance: float) -> Array:
    tails = np.minimum(coverage, 1 - coverage).clip(FIDELITY.min_tail_row_count / row_count, 0.5)
    tail_factors = np.minimum(1, FIDELITY.coverage_tail_factor * np.sqrt(tails * (1 - tails)))
    return np.asarray(FIDELITY.coverage_factor * tolerance * tail_factors)


def _compute_pinball_loss(residuals: Array, level: float) -> float:
    """Return the quantile loss at `level`, after adding the best constant to the predictions."""
    residuals = residuals - np.quantile(residuals, level)
    return float(np.maximum(level * residuals, (level - 1) * residuals).mean())


def _align_signs(changes: Array) -> Array:
    """Give each column a non-negative sum. An upper bound on its mean is then a two-sided equivalence test."""
    return np.asarray(np.where(changes.sum(0) < 0, -changes, changes))


class Regression(LeastSquaresTask, RowPrediction):
    """`check_ids` identify the RMSE checks. `sample` holds the baseline's outputs on `rows`.

    `labels` covers every dataset row. If `columns` has a transform, it is a logarithm, and is applied to them already.
    """

    default_metrics = tuple(map(CheckId, ERROR_FORMULAS))

    def __init__(
        self,
        columns: ColumnSelector,
        check_ids: list[CheckId],
        labels: Array,
        sample: Outputs,
        rows: Array,
        tolerance: float,
    ) -> None:
        self.columns = columns
        self._check_ids = check_ids
        self._labels = labels
        self._tolerance = tolerance
        self._is_log_scale = columns.transform is not None
        self._clipping_bounds = detect_clipping_bounds(labels[rows])
        self._baseline_mse = self._compute_squared_errors(sample, rows).mean(0).clip(1e-24)
        predictions = columns.to_array(sample)
        residuals = predictions - labels[rows]
        self._residual_stds = residuals.std(0).clip(1e-12)
        relative_effect = max(CONFIG.min_detectable_effect, CONFIG.detectable_effect_factor / np.sqrt(len(labels)))
        self.detectable_effects = relative_effect * self._residual_stds
        advantages = predictions.var(0) / np.square(self._residual_stds)
        self.is_informative = detect_informative_outputs(advantages, predictions[:, :, None], labels[rows, :, None])
        self._biased_columns = np.flatnonzero(_detect_biased_columns(residuals))
        self.is_biased = len(self._biased_columns) > 0
        # Independent errors add in squares: (1 + t)² = 1 + 2t + t².
        self.allowed_rms_error = self._residual_stds * np.sqrt(2 * tolerance + tolerance**2)

    def compute_predictions(self, heads: HeadTensors) -> Tensor:
        return self.columns.select_from(heads)

    def standardize_predictions(self, outputs: Outputs) -> Array:
        return np.asarray(self.columns.to_array(outputs) / self._residual_stds)

    def standardize_labels(self, rows: Array) -> Array:
        return np.asarray(self._labels[rows] / self._residual_stds)

    def _compute_squared_errors(
        self, outputs: Outputs, rows: Array, *, clip: bool = False, center: bool = False
    ) -> Array:
        predictions = self.columns.to_array(outputs)
        if clip:
            predictions = predictions.clip(*self._clipping_bounds)
        residuals = predictions - self._labels[rows]
        return np.asarray(np.square(residuals - residuals.mean(0) if center else residuals))

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        baseline = self.columns.to_array(baseline_outputs)
        labels = None if rows is None else self._labels[rows]
        baseline_loss = None if labels is None else (np.square(baseline - labels) / self._baseline_mse).clip(1e-12)
        constant_loss = None
        if is_full_split:
            variances = np.square(compute_robust_std(baseline))
            constant_loss = np.where(self.is_informative, variances / self._baseline_mse, np.inf)

        def score_outputs(outputs: Outputs) -> list[RowScores]:
            predictions = self.columns.to_array(outputs)
            scaled_shifts = (predictions - baseline) / self._baseline_mse
            deviation = np.square(scaled_shifts) * self._baseline_mse
            rmse_scores = RowScores(
                self._check_ids,
                self._tolerance,
                to_relative_rmse_change,
                deviation,
                loss_delta=None if labels is None else deviation + 2 * scaled_shifts * (baseline - labels),
                denominator=baseline_loss,
                is_sliced=True,
                baseline_loss=baseline_loss,
                constant_loss=constant_loss,
            )
            if not is_full_split or labels is None:
                return [rmse_scores]
            return [rmse_scores, *self._score_fidelity(baseline, predictions, labels)]

        return score_outputs

    def _score_fidelity(self, baseline: Array, predictions: Array, labels: Array) -> list[RowScores]:
        """Bound the shift in the mean output.

        RMSE rewards moving a biased output toward the labels' mean. So a biased column must also keep its coverage,
        and meet the tolerance without credit for the labels.
        """
        shifts = (predictions - baseline) / self._residual_stds
        bias_ids = self._derive_check_ids("bias", np.arange(len(self._check_ids)))
        bias_limit = FIDELITY.bias_factor * self._tolerance**0.5
        bias = RowScores(bias_ids, bias_limit, to_difference, _align_signs(shifts), limit_exponent=0.5)
        if not self.is_biased:
            return [bias]
        columns = self._biased_columns
        coverage_changes = (predictions > labels).astype(float) - (baseline > labels).astype(float)
        coverage = RowScores(
            self._derive_check_ids("coverage", columns),
            _compute_coverage_limits((baseline > labels).mean(0)[columns], len(labels), self._tolerance),
            to_difference,
            _align_signs(coverage_changes[:, columns]),
        )
        deviation = RowScores(
            self._derive_check_ids("departure", columns),
            self._tolerance,
            to_relative_rmse_change,
            np.square(shifts[:, columns]),
        )
        return [bias, coverage, deviation]

    def _derive_check_ids(self, metric: str, columns: Array) -> list[CheckId]:
        """Return `bias:price` for the check `rmse:price`, and `log_bias:price` for `log_rmse:price`."""
        if self._is_log_scale:
            metric = f"log_{metric}"
        return [replace(self._check_ids[column], metric=metric) for column in columns]

    def compute_quality(self, outputs: Outputs, rows: Array) -> dict[str, float]:
        rmse = np.sqrt(self._compute_squared_errors(outputs, rows).mean(0))
        return dict(zip(map(str, self._check_ids), rmse.tolist(), strict=True))

    def find_metric(self, metric_id: CheckId) -> Metric | None:
        if metric_id.metric not in ERROR_FORMULAS or self._is_log_scale:
            return None
        formula = ERROR_FORMULAS[metric_id.metric]
        if metric_id.metric == "relative_error":
            # On synthetic rows the baseline's outputs are the targets, and they may be closer to 0 than any label.
            min_magnitudes = np.abs(self._labels).min(0, where=self._labels != 0, initial=np.inf)
            formula = create_relative_error_formula(min_magnitudes)
        return Metric(metric_id, self._check_ids, formula, self.columns.to_array, lambda rows: self._labels[rows])

    def build_targets(self, teacher_heads: HeadTensors, rows: Array, label_fraction: float) -> list[Tensor]:
        teacher_values, weights = super().build_targets(teacher_heads, rows, label_fraction)
        residuals = torch.from_numpy(self._labels[rows]).to(teacher_values) - teacher_values[: len(rows)]
        label_residuals = torch.zeros_like(teacher_values)
        # Centered, so that the labels do not move the mean output.
        label_residuals[: len(rows)] = residuals - residuals.mean(0)
        return [teacher_values, weights, label_residuals]

    def check_chance_level(self, outputs: Outputs, rows: Array) -> str | None:
        variances = self._labels[rows].var(0)
        mse = self._compute_squared_errors(outputs, rows, clip=True).mean(0)
        varies = variances > 0
        r_squared = float(np.mean(1 - mse[varies] / variances[varies])) if varies.any() else 0.0
        if r_squared > 0:
            return None
        failed_names = [self._check_ids[column].subject or "" for column in np.flatnonzero(mse >= variances)]
        if len(failed_names) == len(self._check_ids):
            return f"R² is {r_squared:.3g}"
        return f"R² is {r_squared:.3g}, because of {format_names(failed_names)}"

    def compute_row_errors(self, outputs: Outputs, rows: Array) -> Array:
        """Return the squared error divided by the labels' variance, averaged over the columns."""
        variances = self._labels[rows].var(0)
        return np.asarray((self._compute_squared_errors(outputs, rows) / np.where(variances > 0, variances, 1)).mean(1))

    def detect_label_mismatch(self, baseline_outputs: Outputs, outputs: Outputs, rows: Array) -> LabelMismatch | None:
        def compare_errors(*, clip: bool) -> tuple[Array, Array, Array]:
            """For each column, return whether the candidate is significantly better, and the two models' MSE."""
            baseline_errors = self._compute_squared_errors(baseline_outputs, rows, clip=clip, center=True)
            errors = self._compute_squared_errors(outputs, rows, clip=clip, center=True)
            pairs = zip(errors.T, baseline_errors.T, strict=True)
            is_improved = [is_significantly_lower(*pair, CONFIG.mismatch_mse_reduction) for pair in pairs]
            return np.array(is_improved), baseline_errors.mean(0), errors.mean(0)

        is_improved, _, candidate_mse = compare_errors(clip=False)
        if not is_improved.any():
            return None
        if not (is_improved & ~self._find_better_quantiles(baseline_outputs, outputs, rows)).any():
            return LabelMismatch(strictness=1, suggests_mismatch=False, is_biased=True)
        strictness = float((self._baseline_mse / candidate_mse.clip(1e-24))[is_improved].max())
        is_improved, baseline_mse, _ = compare_errors(clip=True)
        is_poor_fit = baseline_mse > GOOD_FIT_ERROR_RATIO**2 * self._labels[rows].var(0)
        return LabelMismatch(max(1, strictness), suggests_mismatch=bool((is_improved & is_poor_fit).any()))

    def _find_better_quantiles(self, baseline_outputs: Outputs, outputs: Outputs, rows: Array) -> Array:
        """Return whether each column is biased, and beats `outputs` as a forecast of the quantile that it covers.

        If the noise varies between rows, so does a quantile's distance from the mean, which adds to its squared error.
        """
        is_better = np.zeros(len(self._check_ids), bool)
        all_residuals = [self._labels[rows] - self.columns.to_array(values) for values in (baseline_outputs, outputs)]
        for column in self._biased_columns:
            coverage = np.clip((all_residuals[0][:, column] < 0).mean(), CONFIG.min_tail, 1 - CONFIG.min_tail)
            baseline_loss, loss = (_compute_pinball_loss(residuals[:, column], coverage) for residuals in all_residuals)
            is_better[column] = baseline_loss < loss
        return is_better
