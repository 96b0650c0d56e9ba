"""Compare a candidate with the baseline near the dataset's rows: on perturbed inputs, and in its derivatives."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from swishpress.data.perturb import add_rademacher_noise, interpolate_rows
from swishpress.evaluation.bounds import SIGNIFICANCE, Clusters, ConfidenceBounds, compute_ratio_bounds
from swishpress.evaluation.samples import SplitSample
from swishpress.execution.runner import Predictor
from swishpress.graph.signature import Array, Inputs, select_rows
from swishpress.tasks.task import to_rms


@dataclass(frozen=True)
class PerturbationConfig:
    # A perturbed row moves this fraction of the way to another row.
    interpolation_step: float = 0.1
    # The smallest denominator of the relative derivative error, for an output that is nearly constant.
    min_squared_derivative: float = 1e-4


CONFIG = PerturbationConfig()


class PerturbationEvaluator:
    """Uses `row_count` rows of `sample`. If it has fewer, rows are repeated, with a different perturbation each."""

    def __init__(self, baseline: Predictor, sample: SplitSample, row_count: int) -> None:
        row_indices = np.linspace(0, len(sample.cluster_ids) - 1, row_count).round().astype(int)
        self._baseline = baseline
        self._sample = sample
        self._inputs = select_rows(sample.inputs, row_indices)
        self._clusters = Clusters(sample.cluster_ids[row_indices])

    def _predict_standardized(self, model: Predictor, inputs: Inputs) -> Array:
        return self._sample.standardize_outputs(model(inputs, None))

    def compute_distance(self, runner: Predictor) -> float:
        """Return the RMS distance on perturbed rows for the worst output, in standard deviations."""
        inputs = interpolate_rows(self._inputs, CONFIG.interpolation_step, np.random.default_rng(0))
        errors = _compute_difference(
            self._predict_standardized(runner, inputs), self._predict_standardized(self._baseline, inputs)
        )
        return float(to_rms(np.square(errors).mean(0)).max(initial=0))

    def _estimate_derivatives(self, model: Predictor) -> Array:
        """Return central differences along random sign vectors.

        Their mean square estimates the squared norm of the Jacobian of standardized outputs by standardized inputs.
        """
        float_dtypes = (values.dtype for values in self._inputs.values() if values.dtype.kind == "f")
        step = max((float(np.finfo(dtype).eps) ** (1 / 3) for dtype in float_dtypes), default=1)
        forward_inputs = add_rademacher_noise(self._inputs, step, np.random.default_rng(0))
        backward_inputs = add_rademacher_noise(self._inputs, -step, np.random.default_rng(0))
        differences = _compute_difference(
            self._predict_standardized(model, forward_inputs), self._predict_standardized(model, backward_inputs)
        )
        return differences / (2 * step)

    @cached_property
    def _baseline_derivatives(self) -> Array:
        return self._estimate_derivatives(self._baseline)

    def compute_derivative_error(self, runner: Predictor, significance: float = SIGNIFICANCE) -> ConfidenceBounds:
        """Bound each output's RMS derivative error, relative to the RMS of the baseline's derivatives."""
        errors = self._estimate_derivatives(runner) - self._baseline_derivatives
        squared_errors = self._clusters.sum_rows(np.square(errors))
        squares = np.square(self._baseline_derivatives)
        squares = np.where(squares.mean(0) > CONFIG.min_squared_derivative, squares, CONFIG.min_squared_derivative)
        return compute_ratio_bounds(
            squared_errors, self._clusters.sum_rows(squares), squared_errors.max(0), to_rms, significance
        )


def _compute_difference(left: Array, right: Array) -> Array:
    """Return `left - right`, with 0 where that is not finite: the baseline may be undefined on perturbed rows."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nan_to_num(left - right, posinf=0, neginf=0))
