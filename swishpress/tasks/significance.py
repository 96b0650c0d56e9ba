"""Test whether a model's errors are significantly lower than another's, or than a constant prediction's."""

from dataclasses import dataclass

import numpy as np

from swishpress.graph.signature import Array

# The one-sided 99% quantile of the standard normal distribution.
Z_CRITICAL_99 = 2.33
# A baseline fits its labels well if its error is under this fraction of the best constant prediction's.
GOOD_FIT_ERROR_RATIO = 0.2


@dataclass(frozen=True)
class AdvantageConfig:
    # An advantage under this is negligible, whatever the labels show.
    min_advantage: float = 0.002
    # An advantage under this counts only if the predictions are significantly correlated with the labels.
    max_spurious_advantage: float = 0.1


CONFIG = AdvantageConfig()


def is_significantly_lower(errors: Array, reference_errors: Array, min_relative_gain: float) -> bool:
    """Run a paired z-test at 99%. The mean gain must also exceed `min_relative_gain` of the mean reference error."""
    gains = reference_errors - errors
    sampling_error = Z_CRITICAL_99 * gains.std() / np.sqrt(len(gains))
    return bool(gains.mean() > max(min_relative_gain * reference_errors.mean(), sampling_error))


def detect_informative_outputs(advantages: Array, predictions: Array, labels: Array) -> Array:
    """Return whether each output has a real advantage over a constant. The last two are [rows, outputs, classes].

    `advantages` is a constant's loss with `predictions` as the targets, as a fraction of a loss against `labels`.
    """
    centered_predictions = predictions - predictions.mean(0)
    centered_labels = labels - labels.mean(0)
    covariances = (centered_predictions * centered_labels).mean(0).sum(1)
    # The standard error of the covariance if the two are independent.
    standard_errors = np.sqrt((predictions.var(0) * labels.var(0)).sum(1) / len(labels))
    is_correlated = covariances > Z_CRITICAL_99 * standard_errors
    return np.asarray(advantages >= np.where(is_correlated, CONFIG.min_advantage, CONFIG.max_spurious_advantage))
