"""A dataset that may not belong to the model is rejected or reported, and one that does raises no warning."""

import numpy as np
import pandas as pd
import pytest
import torch

import swishpress
from bench.harness import predict_outputs
from bench.workloads import build_swish_mlp, sample_friedman_function, train_network, write_mlp_onnx
from tests.helpers.assertions import assert_compress_raises
from tests.helpers.configs import replace_config

ZERO_BUDGET_SEARCH = {"goal": "smallest", "time_budget": 1e-9}


def write_untrained_model(directory, final_operator="", output_width=1):
    torch.manual_seed(0)
    return write_mlp_onnx(build_swish_mlp(8, 24, 24, 24, output_width), directory / "model.onnx", final_operator)


@pytest.mark.parametrize("goal", ["rank", "smallest"])
@pytest.mark.parametrize(("final_operator", "output_width"), [("Sigmoid", 1), ("Tanh", 3), ("Softmax", 3)])
@pytest.mark.parametrize(("scale", "shift"), [(1, 1e5), (1e7, 0)])
def test_compress_saturated_output_is_mismatch(tmp_path, goal, final_operator, output_width, scale, shift):
    x = np.random.default_rng(0).normal(size=(1000, 8)).astype("f") * scale + shift
    error = assert_compress_raises(
        "dataset_mismatch", write_untrained_model(tmp_path, final_operator, output_width), x, goal=goal
    )
    assert "'y' is constant or saturated" in error.detail


def test_compress_overflowing_output_is_mismatch(tmp_path):
    x = np.random.default_rng(0).normal(0, 1e5, (1000, 8)).astype("f")
    assert (
        "NaN or infinity"
        in assert_compress_raises("dataset_mismatch", write_untrained_model(tmp_path, "Exp", 3), x).detail
    )


def test_compress_confident_classifier_has_no_saturation_warning(tmp_path, classifier):
    model = write_mlp_onnx(classifier.network, tmp_path / "model.onnx", "Softmax")
    assert swishpress.compress(model, classifier.x).report.warnings == []


def test_compress_table_without_label_needs_features_or_series(tmp_path):
    model = write_untrained_model(tmp_path)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 8)), columns=[*"abcdefg", "price"])
    for options in ({}, ZERO_BUDGET_SEARCH):
        assert "'price' would be fed" in assert_compress_raises("dataset_mismatch", model, frame, **options).detail
    headerless_path = tmp_path / "headerless.csv"
    frame.to_csv(headerless_path, header=False, index=False)
    assert (
        "'8' would be fed" in assert_compress_raises("dataset_mismatch", model, headerless_path, goal="fastest").detail
    )
    for options in ({"task": "imitation", **ZERO_BUDGET_SEARCH}, {"features": list(frame), **ZERO_BUDGET_SEARCH}):
        assert swishpress.compress(model, frame, tolerance=0.2, **options).report.data.features == list(frame)
    frame.columns = [f"x{index}" for index in range(8)]
    assert swishpress.compress(model, frame, tolerance=0.2).report.data.features == list(frame)


def test_report_names_constant_and_unread_columns(tmp_path, monkeypatch):
    replace_config(monkeypatch, "search.policies.iterative_pruning", initial_error_budget=1e-3)
    torch.manual_seed(0)
    network = build_swish_mlp(5, 64, 64, 1)
    network[0].weight.data[:, 1] *= 1e-4
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 5)), columns=[*"abcde"]).assign(d=7.0)
    model = write_mlp_onnx(network, tmp_path / "model.onnx")
    result = swishpress.compress(model, frame, task="imitation", tolerance=0.1, **ZERO_BUDGET_SEARCH)
    assert (result.report.data.constant_columns, result.report.data.unread_columns) == (["d"], ["b", "d"])
    assert "'d' is constant" in result.report.warnings[0]
    assert "no longer reads 'b', 'd'" in result.report.assumptions[-1]
    x = frame.to_numpy("f")
    assert np.array_equal(
        predict_outputs(result.model, x), predict_outputs(result.model, x + np.float32([0, 5, 0, 5, 0]))
    )
    report = swishpress.compress(model, x).report
    assert (report.data.constant_columns, report.data.unread_columns, report.warnings) == (["x[3]"], [], [])


def test_compress_noiseless_labels_that_student_fits_better_are_no_mismatch(tmp_path):
    x, y = sample_friedman_function(6000)
    torch.manual_seed(0)
    network = build_swish_mlp(8, 48, 48, 48, 1)
    train_network(network, x, y, 40, 2e-2)
    report = swishpress.compress(
        write_mlp_onnx(network, tmp_path / "model.onnx"), (x, y + 0.03 * (x[:, 3] - 0.5))
    ).report
    assert report.warnings == []
    assert "copies the original instead" in report.assumptions[-1]


@pytest.mark.parametrize("noise_std", [0, 0.02])
def test_compress_clipped_actions_are_no_mismatch(regressor, noise_std):
    noise = np.random.default_rng(0).normal(0, noise_std, (len(regressor.x), 1))
    actions = predict_outputs(regressor.model.read_bytes(), regressor.x) + noise
    report = swishpress.compress(regressor.model, (regressor.x, actions.clip(0.42, 0.55))).report
    assert (report.warnings, report.task) == ([], "regression" if noise_std else "imitation")
