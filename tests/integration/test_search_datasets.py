"""A search on data that is small, imbalanced, correlated, badly scaled, or does not match the model."""

import numpy as np
import pytest
import torch

from bench.harness import ReferenceEvaluator
from bench.workloads import build_swish_mlp, sample_friedman_function, write_mlp_onnx
from tests.helpers.jobs import compute_distance_from_original, compute_unseen_loss, run_search_job
from tests.helpers.workloads import save_npz


def test_search_with_one_percent_positives_preserves_rare_class(rare_classifier):
    result = run_search_job(rare_classifier.model, rare_classifier.dataset)
    assert compute_unseen_loss(rare_classifier, result) <= 0.02


def test_search_without_positive_test_rows_is_inconclusive(rare_classifier, tmp_path):
    x = rare_classifier.x[:5000]
    y = rare_classifier.y[:5000]
    # All positive rows form one group, so they go to one split.
    dataset = save_npz(tmp_path, x=x, y=y, burst=np.where(y, -1, np.arange(5000) // 10))
    result = run_search_job(rare_classifier.model, dataset, group="burst", step_budget=1000)
    assert result.report.verdict == "inconclusive"
    assert "lack the class '1'" in result.report.warnings[-1]
    assert result.report.delivered.tuning.signal == "outputs"
    assert ReferenceEvaluator(rare_classifier.model.read_bytes(), x, y).is_within_tolerance(result.model, 0.02)


@pytest.mark.parametrize("workload_name", ["regressor", "classifier"])
def test_search_on_300_rows_generalizes(request, tmp_path, workload_name):
    example = request.getfixturevalue(workload_name)
    result = run_search_job(example.model, save_npz(tmp_path, x=example.x[:300], y=example.y[:300]), step_budget=1500)
    assert compute_unseen_loss(example, result) <= 0.02


def test_search_on_trajectories_splits_by_blocks_and_generalizes(regressor, tmp_path):
    rng = np.random.default_rng(0)
    walks = (rng.random((100, 1, 8)) + rng.normal(0, 0.003, (100, 40, 8)).cumsum(1)).clip(0, 1).astype(np.float32)
    result = run_search_job(regressor.model, save_npz(tmp_path, x=walks.reshape(-1, 8)), tolerance=0.02)
    assert result.report.data.split == "blocks"
    assert compute_distance_from_original(result.model, regressor.model, regressor.test_x) <= 0.04


def test_search_with_swapped_columns_warns_and_ignores_labels(regressor, tmp_path):
    dataset = save_npz(tmp_path, x=regressor.x[:, [0, 1, 2, 4, 3, 5, 6, 7]], y=regressor.y)
    result = run_search_job(regressor.model, dataset)
    assert "The data may not match" in result.report.warnings[0]
    assert result.report.delivered.tuning.signal == "outputs"
    assert compute_unseen_loss(regressor, result) <= 0.1


@pytest.mark.parametrize("goal", ["rank", "smallest"])
def test_trust_labels_allows_training_that_beats_original(regressor, tmp_path, goal):
    def is_trained_on_labels(report):
        return any(candidate.tuning.signal == "labels_and_outputs" for candidate in report.candidates)

    dataset = save_npz(tmp_path, x=regressor.x, y=regressor.y + 0.4 * (regressor.x[:, 3] - 0.5))
    default_report = run_search_job(regressor.model, dataset, goal=goal).report
    assert "trust_labels" in default_report.warnings[0]
    assert not is_trained_on_labels(default_report)

    trusting_report = run_search_job(regressor.model, dataset, goal=goal, trust_labels=True).report
    assert not any("may not match" in warning for warning in trusting_report.warnings)
    assert "trust_labels" in trusting_report.assumptions[-1]
    # Under goal=rank, a training run that moves away from the original is discarded.
    assert is_trained_on_labels(trusting_report) == (goal == "smallest")


def test_search_compresses_tenfold_whatever_the_units_of_data(regressor, tmp_path):
    input_scales = np.logspace(-4, 4, 8, dtype=np.float32)
    network = build_swish_mlp(8, 48, 48, 48, 1)
    network.load_state_dict(regressor.network.state_dict())
    network[0].weight.data /= torch.from_numpy(input_scales)
    for parameter in network[-1].parameters():
        parameter.data *= 1e5
    x, y = sample_friedman_function(20_000, seed=1, noise_std=0.02)
    model = write_mlp_onnx(network, tmp_path / "model.onnx")
    report = run_search_job(model, save_npz(tmp_path, x=x * input_scales, y=y * 1e5), step_budget=3000).report
    assert report.compressed.multiplications < report.original.multiplications / 10
