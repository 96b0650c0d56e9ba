"""Coverage of the confidence bounds, on arrays of outputs."""

import numpy as np
import pytest
from numpy.random import default_rng

from bench.bounds import LOSS_DISTRIBUTIONS, measure_false_confirmation_rates
from swishpress.data.labels import Labels
from tests.helpers.evaluation import create_binary_labels, run_checks_on_arrays

CANDIDATE_NOISE_STD = 1.5


def sample_checks(task, row_count, seed):
    """Return the checks of a noisy candidate by metric, and the standard deviation of the original's residuals."""
    rng = default_rng(seed)
    y = (rng.random((row_count, 1)) < 0.3).astype(int)
    targets = 2.0 * y - 1
    original = 3 * (targets + rng.normal(size=y.shape))
    candidate = original + rng.normal(0, CANDIDATE_NOISE_STD, y.shape)
    labels = create_binary_labels(y[:, 0]) if task == "classification" else Labels(["y"], targets)
    return run_checks_on_arrays([original], labels, [candidate]), (original - targets).std()


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_bounds_over_repeated_samples_have_95_percent_coverage(task):
    samples, residual_stds = zip(*(sample_checks(task, 500, seed) for seed in range(1, 201)), strict=True)
    population_checks, _ = sample_checks(task, 200_000, 0)
    for metric, population_check in population_checks.items():
        lower_bounds = np.array([checks[metric].lower for checks in samples])
        upper_bounds = np.array([checks[metric].upper for checks in samples])
        expected = population_check.value
        assert np.mean(expected <= upper_bounds) >= 0.95, metric
        if metric == "departure":
            # It is measured in each sample's own residual standard deviation, which the interval treats as fixed.
            expected = np.hypot(1, CANDIDATE_NOISE_STD / np.array(residual_stds)) - 1
        # The lower bound of an absolute value near zero is two-sided. No decision uses it.
        if metric not in ("bias", "coverage"):
            assert 0.9 <= np.mean(lower_bounds <= expected) <= 0.995, metric


@pytest.mark.parametrize("distribution_name", LOSS_DISTRIBUTIONS)
def test_upper_bound_with_skewed_loss_keeps_error_rate_that_t_interval_exceeds(distribution_name):
    bound_rate, t_interval_rate = measure_false_confirmation_rates(distribution_name, 400, trial_count=400)
    assert bound_rate <= 0.05 < t_interval_rate


@pytest.mark.parametrize(("row_count", "is_confirmed"), [(30, False), (3000, True)])
def test_upper_bound_with_identical_outputs_confirms_only_with_enough_rows(row_count, is_confirmed):
    y = np.arange(row_count) % 2
    logits = 8.0 * y[:, None] - 4
    checks = run_checks_on_arrays([logits], create_binary_labels(y), [logits])
    assert (checks["accuracy"].upper <= 0.01) == is_confirmed


def test_interval_with_duplicated_rows_is_unchanged():
    y = default_rng(0).normal(size=(200, 1))
    original = y + default_rng(1).normal(0, 0.1, y.shape)
    candidate = y + default_rng(2).normal(0, 0.1, y.shape)

    def compute_interval(copy_count):
        row_indices = np.repeat(range(200), copy_count)
        labels = Labels(["y"], y[row_indices])
        checks = run_checks_on_arrays([original[row_indices]], labels, [candidate[row_indices]], row_indices)
        return checks["rmse"].lower, checks["rmse"].upper

    assert compute_interval(10) == pytest.approx(compute_interval(1))
