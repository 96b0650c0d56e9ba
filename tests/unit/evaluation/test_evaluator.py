"""Degradation that aggregate metrics miss. Each candidate is a constructed graph, evaluated as a job evaluates it."""

import numpy as np
import pytest
from numpy.random import default_rng

from bench.workloads import write_onnx_graph
from tests.helpers.evaluation import evaluate_candidate


def write_model(path, nodes, constants):
    """Write a model whose `nodes` compute `y` from its three input columns: `score`, `flag` and `feature`."""
    initializers = {"score_weights": np.float32([[1], [0], [0]]), "flag_index": [1], "feature_index": [2]}
    initializers |= {name: np.float32(value) for name, value in constants.items()}
    column_nodes = [
        "score = MatMul(x, score_weights)",
        "flag = Gather<axis=1>(x, flag_index)",
        "feature = Gather<axis=1>(x, feature_index)",
    ]
    return write_onnx_graph(path, "(float[n,3] x) => (float[n,1] y)", [*column_nodes, *nodes], initializers)


def evaluate_modified_score(directory, dataset, nodes, output_operator="Identity", options=None, **constants):
    """Compare `output_operator(modified)`, where `nodes` compute `modified`, with `output_operator(score)`."""
    original = write_model(directory / "original.onnx", [f"y = {output_operator}(score)"], {})
    candidate = write_model(directory / "candidate.onnx", [*nodes, f"y = {output_operator}(modified)"], constants)
    return evaluate_candidate(original, candidate, dataset, goal="smallest", **(options or {}))


def build_conditional_shift(condition):
    """Return nodes that add the constant `shift` to the score of the rows that satisfy `condition`."""
    return [f"mask = {condition}", "shifted = Add(score, shift)", "modified = Where(mask, shifted, score)"]


def sample_rows(row_count, flagged_fraction=0.01):
    x = default_rng(0).normal(size=(row_count, 3)).astype("f")
    x[:, 1] = default_rng(1).random(row_count) < flagged_fraction
    return x


def sample_binary_labels(logits):
    return (default_rng(2).logistic(size=len(logits)) < logits).astype(int)


def list_failed_metrics(checks):
    return [metric for metric, check in checks.items() if check.upper > check.limit]


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize(
    ("condition", "threshold", "expected_location"),
    [
        ("Greater(flag, threshold)", 0.5, "x[1] = 1"),
        ("Less(feature, threshold)", -2.3, "x[2] <= -2.3"),
        ("Greater(score, threshold)", 2.3, ">= 2.3"),
    ],
)
def test_slice_check_with_slice_far_above_limit_fails(tmp_path, has_labels, condition, threshold, expected_location):
    x = sample_rows(60_000)
    dataset = (x, x[:, 0] + default_rng(2).normal(0, 0.12, len(x))) if has_labels else x
    nodes = build_conditional_shift(condition)
    evaluation, checks = evaluate_modified_score(tmp_path, dataset, nodes, threshold=threshold, shift=0.07)
    metric = "rmse" if has_labels else "distance"
    assert checks[metric].upper < checks[metric].limit
    assert checks[f"slices:{metric}"].value_ratio > 1
    assert expected_location in checks[f"slices:{metric}"].location
    assert not evaluation.is_confirmed


def test_slice_check_with_underestimated_risk_in_segment_is_only_failure(tmp_path):
    x = sample_rows(100_000)
    x[:, 0] = 1.5 * x[:, 0] - 5
    dataset = (x, sample_binary_labels(x[:, 0]))
    nodes = build_conditional_shift("Greater(flag, threshold)")
    _, checks = evaluate_modified_score(tmp_path, dataset, nodes, "Sigmoid", threshold=0.5, shift=-1.5)
    assert list_failed_metrics(checks) == ["slices:log_loss"]
    assert checks["slices:log_loss"].location == "x[1] = 1"


@pytest.mark.parametrize("seed", range(5))
def test_slice_check_with_uniform_degradation_and_many_slices_passes(tmp_path, seed):
    x = default_rng(seed).normal(size=(5000, 3)).astype("f")
    x[:, 1] = default_rng(seed).integers(50, size=len(x))
    dataset = (x, x[:, 0] + default_rng(seed + 9).standard_t(3, len(x)) / 4)
    nodes = [
        "phase = Mul(feature, frequency)",
        "wave = Sin(phase)",
        "noise = Mul(wave, amplitude)",
        "modified = Add(score, noise)",
    ]
    _, checks = evaluate_modified_score(tmp_path, dataset, nodes, frequency=1000, amplitude=0.06)
    assert checks["slices:rmse"].value_ratio < 1


def test_threshold_check_with_capped_probabilities_fails(tmp_path):
    x = sample_rows(40_000)
    x[:, 0] = 1.5 * x[:, 0] - 2
    dataset = (x, sample_binary_labels(x[:, 0]))
    _, checks = evaluate_modified_score(tmp_path, dataset, ["modified = Min(score, cap)"], "Sigmoid", cap=1.3)
    assert list_failed_metrics(checks) == ["thresholds"]
    assert checks["thresholds"].location.startswith("fewer rows above 0.79")


def test_threshold_check_with_tied_probabilities_crossing_threshold_passes(tmp_path):
    x = sample_rows(20_000)
    # sigmoid(0.8473) is 0.7.
    x[:, 0] = default_rng(3).choice([-2, 0.8473, 2], len(x))
    dataset = (x, sample_binary_labels(x[:, 0]))
    evaluation, _ = evaluate_modified_score(tmp_path, dataset, ["modified = Sub(score, shift)"], "Sigmoid", shift=0.01)
    assert evaluation.is_confirmed


def test_evaluation_with_error_only_outside_test_rows_is_not_confirmed(tmp_path):
    x = sample_rows(2000)
    nodes = build_conditional_shift("Greater(feature, threshold)")
    evaluation, checks = evaluate_modified_score(tmp_path, x, nodes, threshold=x[:, 2].max() - 1e-3, shift=1)
    assert checks["distance"].value == 0
    assert checks["distance"].upper == pytest.approx((3 / 400) ** 0.5, rel=0.1)
    assert not evaluation.is_confirmed


def test_upper_bound_with_degraded_group_outside_test_rows_counts_whole_group(tmp_path):
    x = sample_rows(4000, flagged_fraction=0)
    group_ids = np.arange(4000) // 40
    x[group_ids == 7, 1] = 1

    def evaluate_distance(**options):
        nodes = build_conditional_shift("Greater(flag, threshold)")
        dataset = {"x": x, "g": group_ids}
        _, checks = evaluate_modified_score(tmp_path, dataset, nodes, options=options, threshold=0.5, shift=0.04)
        return checks["distance"]

    assert evaluate_distance(ignore="g").upper < 0.01
    grouped_check = evaluate_distance(group="g")
    assert (grouped_check.value, grouped_check.upper) == pytest.approx((0, 0.04 * (3 / 20) ** 0.5), rel=0.1)


def test_evaluation_with_non_finite_outputs_fails(tmp_path):
    evaluation, _ = evaluate_modified_score(tmp_path, sample_rows(500), ["modified = Sqrt(score)"])
    assert min(evaluation.upper_bound_ratio, evaluation.point_estimate_ratio) > 1e9
