"""Training on the labels beats the original. Only mismatched data gets a warning."""

import functools

import numpy as np
import pytest
import torch

from bench.harness import predict_outputs
from bench.workloads import write_mlp_onnx
from tests.helpers.jobs import run_search_job
from tests.helpers.label_check import compute_signal, sample_rows, train_original, train_regressor, transform_column

STEP_BUDGET = 1200


def compress_network(network, directory, x, y, **options):
    model = write_mlp_onnx(network, directory / "model.onnx")
    result = run_search_job(model, (x, y), step_budget=STEP_BUDGET, **options)
    return result, model.read_bytes()


def is_trained_on_labels(report):
    return any(candidate.tuning.signal == "labels_and_outputs" for candidate in report.candidates)


def test_undertrained_original_is_trained_on_labels_without_warning(tmp_path):
    result, _ = compress_network(train_regressor(0, 200), tmp_path, *sample_rows(100, 8000))
    assert result.report.warnings == []
    assert is_trained_on_labels(result.report)
    assert result.report.compressed.quality["rmse"] <= 1.01 * result.report.original.quality["rmse"]


def test_undertrained_original_with_rescaled_column_warns_and_ignores_labels(tmp_path):
    x, y = sample_rows(100, 8000)
    result, _ = compress_network(train_regressor(0, 200), tmp_path, transform_column(x, 11, 0.01), y, tolerance=0.05)
    assert "may not match" in result.report.warnings[0]
    assert "'x[11]' is rescaled" in result.report.warnings[0]
    assert not is_trained_on_labels(result.report)


def test_class_weighted_classifier_keeps_bias_without_warning(tmp_path):
    x, y = sample_rows(0, 20_000)
    classes = (y + np.random.default_rng(1).normal(size=len(y)) > 2.3).astype(int)
    compute_loss = functools.partial(torch.nn.functional.binary_cross_entropy_with_logits, pos_weight=torch.tensor(10))
    network = train_original(x, classes, 700, compute_loss)
    result, original = compress_network(network, tmp_path, x[:10_000], classes[:10_000])
    assert result.report.warnings == []
    assert any("keeps that bias" in note for note in result.report.assumptions)
    expected_rate, rate = ((predict_outputs(model, x) > 0).mean() for model in (original, result.model))
    assert expected_rate > 2 * classes.mean()
    assert rate == pytest.approx(expected_rate, abs=0.02)


@pytest.mark.parametrize("is_swapped", [False, True])
def test_heteroscedastic_quantile_keeps_coverage_and_warns_only_if_swapped(tmp_path, is_swapped):
    def compute_pinball_loss(predictions, labels):
        return torch.maximum(0.99 * (labels - predictions), 0.01 * (predictions - labels)).mean()

    x, _ = sample_rows(0, 20_000)
    y = 2 * compute_signal(x) + np.float32(0.4 * np.exp(0.6 * x[:, 5]) * np.random.default_rng(1).normal(size=len(x)))
    network = train_original(x, y, 1500, compute_pinball_loss)
    columns = [0, 1, 2, 7, 4, 5, 6, 3, 8, 9, 10, 11] if is_swapped else slice(None)
    result, original = compress_network(network, tmp_path, x[:10_000, columns], y[:10_000], tolerance=0.03)
    assert any("may not match" in warning for warning in result.report.warnings) == is_swapped
    assert any("keeps that bias" in note for note in result.report.assumptions) != is_swapped
    assert not is_trained_on_labels(result.report)
    expected_coverage, coverage = ((predict_outputs(model, x)[:, 0] > y).mean() for model in (original, result.model))
    # The limit of the coverage check, at this tolerance and quantile.
    assert coverage == pytest.approx(expected_coverage, abs=0.0135)
