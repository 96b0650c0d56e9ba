"""Whole jobs under goal=rank, and their verdicts."""

import re

import numpy as np
import pytest
import torch
from numpy.random import default_rng

import swishpress
from bench.harness import compute_output_distance, compute_rms, predict_outputs
from bench.workloads import build_swish_mlp, sample_friedman_function, train_network, write_mlp_onnx
from tests.helpers.assertions import assert_compress_raises, decode_test_mask
from tests.helpers.workloads import save_npz


def create_model_with_full_rank_layer(directory):
    """Return a model's path and input rows. Its first hidden matrix is orthogonal, and its second has rank 4."""
    torch.manual_seed(0)
    network = build_swish_mlp(24, 24, 24, 24, 2)
    with torch.no_grad():
        network[0].weight.copy_(2 * torch.eye(24))
        network[2].weight.copy_(2 * torch.linalg.qr(torch.randn(24, 24))[0])
        network[4].weight.copy_(torch.randn(24, 4) @ torch.randn(4, 24) / 8)
    x = default_rng(0).normal(size=(3000, 24)).astype(np.float32)
    return write_mlp_onnx(network, directory / "model.onnx"), x


def patch_latency_ratio(monkeypatch, get_ratio):
    """Make the compressed model's measured latency `get_ratio(batch_size)` times the original's."""

    def benchmark_models(_sessions, inputs):
        return np.ones((2, 20, 3)) * [[[1]], [[get_ratio(len(inputs["x"]))]]]

    monkeypatch.setattr("swishpress.targets.latency.benchmark_interleaved", benchmark_models)


@pytest.mark.parametrize("decimals", [3, 6, 12])
def test_labels_equal_to_original_outputs_select_imitation(regressor, tmp_path, decimals):
    labels = predict_outputs(regressor.model.read_bytes(), regressor.x).round(decimals)
    report = swishpress.compress(regressor.model, save_npz(tmp_path, x=regressor.x, y=labels)).report
    assert report.task == "imitation"
    assert [check.metric for check in report.checks] == ["distance", "slices:distance"]
    assert report.distance.rms <= 0.01


def test_imitation_task_ignores_invalid_labels(regressor, tmp_path):
    dataset = save_npz(tmp_path, x=regressor.x, y=np.full(len(regressor.x), np.nan))
    assert swishpress.compress(regressor.model, dataset, task="imitation").report.task == "imitation"


def test_swapped_columns_warn_and_disable_training_on_labels(regressor, tmp_path):
    swapped_x = regressor.x[:, [0, 1, 2, 4, 3, 5, 6, 7]]
    result = swishpress.compress(regressor.model, save_npz(tmp_path, x=swapped_x, y=regressor.y))
    assert "The data may not match the model" in result.report.warnings[0]
    assert result.report.candidates[0].tuning.signal == "outputs"
    original_errors = predict_outputs(regressor.model.read_bytes(), regressor.test_x)[:, 0] - regressor.test_y
    compressed_errors = predict_outputs(result.model, regressor.test_x)[:, 0] - regressor.test_y
    assert compute_rms(compressed_errors) <= 1.01 * compute_rms(original_errors)


@pytest.mark.parametrize("workload_name", ["regressor", "classifier"])
@pytest.mark.parametrize("fault", ["unscaled_inputs", "wrong_labels"])
def test_original_at_chance_level_raises_dataset_mismatch(request, tmp_path, workload_name, fault):
    workload = request.getfixturevalue(workload_name)
    if fault == "unscaled_inputs":
        dataset = save_npz(tmp_path, x=workload.x * 1000 + 5000, y=workload.y)
    else:
        dataset = save_npz(tmp_path, x=workload.x, y=workload.test_y)
    assert "no better than guessing" in assert_compress_raises("dataset_mismatch", workload.model, dataset).detail


def test_changed_test_labels_do_not_change_compressed_model(regressor, tmp_path):
    first_result = swishpress.compress(regressor.model, regressor.dataset, tolerance=0.05)
    y = regressor.y.copy()
    y[decode_test_mask(first_result.report.data.held_out_mask, len(y))] += 0.3
    second_result = swishpress.compress(regressor.model, save_npz(tmp_path, x=regressor.x, y=y), tolerance=0.05)
    assert second_result.model == first_result.model
    assert second_result.report.original.quality["rmse"] > 0.25


def test_explicit_rank_ratio_is_not_relaxed_and_error_reports_tolerance_reached(regressor):
    error = assert_compress_raises(
        "tolerance_not_met", regressor.model, regressor.dataset, rank_ratio=0.03, step_budget=200
    )
    report = error.result.report
    assert [candidate.ranks for candidate in report.candidates] == [[None, 1, 1, None]]
    assert (report.verdict, report.recommended) == ("missed", False)
    assert f"reached a tolerance of {report.tolerance_reached:.3g}" in error.detail
    assert "eval_dataset" in error.detail


def test_eval_dataset_supplies_validation_and_test_rows_and_is_not_suggested_again(regressor, tmp_path):
    eval_dataset = save_npz(tmp_path, x=regressor.test_x, y=regressor.test_y)
    options = {"rank_ratio": 0.03, "step_budget": 200, "eval_dataset": eval_dataset}
    error = assert_compress_raises("tolerance_not_met", regressor.model, regressor.dataset, **options)
    data = error.result.report.data
    assert (data.fit_rows, data.steering_rows, data.held_out_rows) == (3000, 1500, 1500)
    assert "eval_dataset" not in error.detail


def test_rank_relaxation_changes_only_full_rank_layer(tmp_path):
    model, all_x = create_model_with_full_rank_layer(tmp_path)
    test_x, x = np.split(all_x, [1000])
    result = swishpress.compress(model, save_npz(tmp_path, x=x))
    hidden_layers = result.report.layers[1:3]
    assert [(layer.action, layer.rank) for layer in hidden_layers] == [("left_dense", None), ("factorized", 8)]
    assert result.report.candidates[0].steering_tolerance > 0.01
    expected = predict_outputs(model.read_bytes(), test_x)
    assert compute_output_distance(predict_outputs(result.model, test_x), expected) < 0.01


def test_rank_relaxation_after_bottleneck_uses_spectrum_of_layer_itself(tmp_path):
    torch.manual_seed(0)
    network = build_swish_mlp(4, 32, 4, 64, 64, 2)
    network[6].weight.data = torch.randn(64, 2) @ torch.randn(2, 64) / 8
    model = write_mlp_onnx(network, tmp_path / "model.onnx")
    result = swishpress.compress(model, default_rng(0).normal(0, 5, (3000, 4)).astype("f"), tolerance=1e-4)
    assert [layer.rank for layer in result.report.layers] == [None, None, None, 21, None]


def test_candidate_that_passes_validation_and_fails_test_rows_is_not_delivered(tmp_path):
    model, full_rank_x = create_model_with_full_rank_layer(tmp_path)
    # The training and validation rows span 2 dimensions, and the test rows span all 24.
    low_rank_x = full_rank_x[:, :2] @ default_rng(1).normal(size=(2, 24)).astype(np.float32) / 8
    group_ids = np.arange(len(full_rank_x))
    options = {"tolerance": 0.05, "group": "g"}
    probe_report = swishpress.compress(model, save_npz(tmp_path, x=low_rank_x, g=group_ids), **options).report
    test_mask = decode_test_mask(probe_report.data.held_out_mask, len(group_ids))
    dataset = save_npz(tmp_path, x=np.where(test_mask[:, None], full_rank_x, low_rank_x), g=group_ids)

    (candidate,) = assert_compress_raises("tolerance_not_met", model, dataset, **options).report.candidates
    assert (candidate.role, candidate.delivered, candidate.confirmed) == ("chosen", False, False)
    assert candidate.held_out_tolerance > 0.05 > candidate.steering_tolerance


def test_missed_tolerance_error_suggests_value_that_is_confirmed(regressor):
    options = {"rank_ratio": 0.03, "task": "imitation", "time_budget": 1e-9}
    detail = assert_compress_raises("tolerance_not_met", regressor.model, regressor.dataset, **options).detail
    for irrelevant_advice in ("more rows", "send about", "eval_dataset"):
        assert irrelevant_advice not in detail
    suggested_tolerance = float(re.search(r"raise tolerance to ([\d.]*\d)", detail)[1])
    result = swishpress.compress(regressor.model, regressor.dataset, tolerance=suggested_tolerance, **options)
    assert result.report.verdict == "confirmed"


def test_missed_derivative_tolerance_error_names_only_that_option(regressor):
    options = {"rank_ratio": 0.07, "tolerance": 50, "derivative_tolerance": 1e-4, "time_budget": 1e-9}
    error = assert_compress_raises("tolerance_not_met", regressor.model, regressor.dataset, **options)
    assert "misses the derivative_tolerance of 0.0001" in error.report.summary
    assert "raise derivative_tolerance to" in error.detail
    assert " tolerance" not in error.detail
    assert error.report.tolerance_reached < 50


def test_small_dataset_is_inconclusive_and_reports_rows_to_confirm(classifier):
    def compress_first_rows(row_count):
        dataset = (classifier.x[:row_count], classifier.y[:row_count])
        return swishpress.compress(classifier.model, dataset, tolerance=0.02).report

    small_report = compress_first_rows(100)
    assert small_report.verdict == "inconclusive"
    assert f"About {small_report.rows_to_confirm:,} rows" in small_report.summary
    large_report = compress_first_rows(2 * small_report.rows_to_confirm)
    assert (large_report.verdict, large_report.rows_to_confirm) == ("confirmed", None)


def test_single_test_group_is_inconclusive(regressor, tmp_path):
    dataset = save_npz(tmp_path, x=regressor.x, y=regressor.y, machine=np.arange(len(regressor.x)) % 4)
    report = swishpress.compress(regressor.model, dataset, group="machine").report
    assert report.verdict == "inconclusive"
    assert "from 20 groups" in report.summary
    lower_bound, upper_bound = report.checks[0].interval
    assert lower_bound < report.checks[0].change < upper_bound


def test_rank_ratio_that_saves_nothing_raises_no_gain(regressor):
    assert "rank_ratio" in assert_compress_raises("no_gain", regressor.model, regressor.dataset, rank_ratio=0.5).detail


def test_slower_model_is_not_recommended_and_summary_says_so_first(regressor, monkeypatch):
    patch_latency_ratio(monkeypatch, lambda _batch_size: 2)
    report = swishpress.compress(regressor.model, regressor.dataset).report
    assert report.summary.startswith("The compressed model is slower than the original (2.00x at batch 1,")
    assert (report.verdict, report.recommended) == ("confirmed", False)


@pytest.mark.parametrize(("batch_size", "is_recommended"), [(1, False), (32, True)])
def test_recommendation_uses_latency_at_serving_batch_size(regressor, monkeypatch, batch_size, is_recommended):
    patch_latency_ratio(monkeypatch, lambda timed_batch_size: 2 if timed_batch_size == 1 else 0.5)
    report = swishpress.compress(regressor.model, regressor.dataset, batch_size=batch_size).report
    assert report.recommended == is_recommended
    assert ("not recommended" not in report.summary) == is_recommended
    assert "2.00x at batch 1)" in report.summary or "served: 2.00x at batch 1." in report.summary


def test_fine_tuning_improves_low_rank_and_does_not_degrade_high_rank(regressor):
    def run_fine_tuning(rank_ratio):
        report = swishpress.compress(regressor.model, regressor.dataset, rank_ratio=rank_ratio, tolerance=5).report
        return report.candidates[0].tuning

    low_rank_tuning = run_fine_tuning(0.07)
    assert low_rank_tuning.kept_step > 0
    assert low_rank_tuning.distance_after < 0.9 * low_rank_tuning.distance_before
    high_rank_tuning = run_fine_tuning(0.45)
    assert high_rank_tuning.steps > 0
    assert high_rank_tuning.distance_after <= high_rank_tuning.distance_before


def test_derivative_distance_matches_finite_differences(tmp_path):
    x, y = sample_friedman_function(3000)
    torch.manual_seed(0)
    network = build_swish_mlp(8, 32, 32, 1)
    train_network(network, x, y, epochs=20, learning_rate=2e-2)
    model = write_mlp_onnx(network, tmp_path / "model.onnx")
    result = swishpress.compress(model, save_npz(tmp_path, x=x), rank_ratio=0.1, tolerance=1, time_budget=1e-9)

    def compute_central_differences(model_bytes):
        steps = 0.01 * np.eye(8, dtype=np.float32)
        return np.hstack(
            [predict_outputs(model_bytes, x + step) - predict_outputs(model_bytes, x - step) for step in steps]
        )

    original_differences = compute_central_differences(model.read_bytes())
    compressed_differences = compute_central_differences(result.model)
    expected = compute_rms(compressed_differences - original_differences) / compute_rms(original_differences)
    assert result.report.distance.derivative == pytest.approx(expected, rel=0.25)
