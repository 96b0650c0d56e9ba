"""Errors that large columns, sentinels, outliers or a wide dynamic range would hide in an unscaled average."""

import numpy as np
import pytest
from numpy.random import default_rng
from scipy.special import softmax

from swishpress.data.labels import Labels
from tests.helpers.evaluation import get_check_values, run_checks_on_arrays


def test_rmse_with_large_and_small_targets_is_per_column():
    y = default_rng(0).normal(size=(2000, 2)) * [1e5, 1]
    original = y + default_rng(1).normal(size=y.shape) * [1e4, 0.1]
    checks = run_checks_on_arrays([original], Labels(["price", "rate"], y), [original + np.array([0, 0.1])])
    assert get_check_values(checks, "rmse:price", "rmse:rate") == pytest.approx((0, 2**0.5 - 1), abs=0.03)


def test_distance_with_large_and_small_outputs_is_per_column():
    original = default_rng(0).normal(size=(2000, 2)) * [1e5, 1]
    checks = run_checks_on_arrays([original], None, [original + np.array([0, 0.1])])
    assert checks["distance:head0[1]"].value == pytest.approx(0.1 / original[:, 1].std())


@pytest.mark.parametrize("sentinel", [-100, -999, 1e9])
@pytest.mark.parametrize("is_additive_mask", [False, True])
def test_unmasked_distance_with_sentinel_measures_other_values(sentinel, is_additive_mask):
    values = default_rng(0).normal(size=(2000, 1))
    mask = default_rng(1).random((2000, 1)) < 0.5

    def apply_mask(outputs):
        return np.where(mask, sentinel + outputs if is_additive_mask else sentinel, outputs)

    checks = run_checks_on_arrays([apply_mask(values)], None, [apply_mask(values + 0.1)])
    assert checks["distance"].value_ratio < 1
    assert checks["unmasked_distance"].value == pytest.approx(0.1 * 0.5**0.5, rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_mask_detection_with_large_sparse_or_clustered_outputs_finds_no_mask(seed):
    values = default_rng(seed).normal(size=(500, 60))
    cluster_centers = default_rng(seed).choice([1e5, 3e5], (500, 1))
    outputs = np.hstack([1e5 * values, 1e5 * values.clip(0), 1e3 * values + cluster_centers])
    assert not any(metric.startswith("unmasked") for metric in run_checks_on_arrays([outputs], None, [outputs]))


def test_distance_with_single_outlier_measures_other_rows():
    original = default_rng(0).normal(size=(1000, 1))
    original[0] = 1e6
    assert run_checks_on_arrays([original], None, [original + 0.5])["distance"].value > 0.04


def test_log_scale_with_zero_outputs_stays_enabled():
    is_nonzero = default_rng(1).random((4000, 1)) > 0.2
    rates = np.where(is_nonzero, 10 ** default_rng(0).uniform(-3, 3, (4000, 1)), 0)
    checks = run_checks_on_arrays([rates], None, [np.where(is_nonzero, rates + 0.05, 0)])
    assert checks["log_distance"].value_ratio > 10


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("label_kind", ["none", "rates", "counts"])
def test_log_scale_with_outputs_over_six_decades_detects_small_offset(sign, label_kind):
    rates = 10 ** default_rng(0).uniform(-3, 3, (4000, 1))
    labels = {
        "none": None,
        "rates": Labels(["y"], sign * rates * default_rng(1).lognormal(0, 0.1, rates.shape)),
        "counts": Labels(["y"], sign * default_rng(1).poisson(rates).astype(float)),
    }[label_kind]
    checks = run_checks_on_arrays([sign * rates], labels, [sign * (rates + 0.05)])
    linear_check, log_check = (check for metric, check in checks.items() if metric.endswith(("rmse", "distance")))
    assert log_check.metric == ("log_rmse" if label_kind == "rates" else "log_distance")
    assert linear_check.value_ratio < 1
    assert log_check.value_ratio > 10


@pytest.mark.parametrize(
    "outputs",
    [
        pytest.param(default_rng(0).random((4000, 1)), id="uniform"),
        pytest.param(default_rng(0).exponential(size=(4000, 1)), id="exponential"),
        pytest.param(softmax(default_rng(0).normal(0, 5, (4000, 3)), 1), id="softmax"),
    ],
)
def test_log_scale_with_probabilities_or_incidental_small_values_is_disabled(outputs):
    assert all(metric.startswith("distance") for metric in run_checks_on_arrays([outputs], None, [outputs]))
