"""The results and the trials of goal=smallest and goal=fastest."""

import functools
import itertools
import math
import threading

import numpy as np
import pytest
import torch

from bench.harness import compute_rms, count_multiplications, predict_outputs
from bench.workloads import build_swish_mlp, train_network, write_mlp_onnx, write_onnx_graph
from swishpress import Code
from swishpress.search.executor import TrialExecutor
from swishpress.targets.cpu import CpuTarget
from tests.helpers.assertions import assert_compress_raises, describe_model_interface
from tests.helpers.configs import replace_config
from tests.helpers.jobs import compute_unseen_loss, run_search_job
from tests.helpers.training import map_weights
from tests.helpers.workloads import save_npz


def replace_training(monkeypatch, function):
    """Replace every SOAP training run with one step that applies `function` to each weight tensor."""
    monkeypatch.setattr(
        "swishpress.search.executor.train_students",
        lambda students, *_, **__: ([map_weights(student, function) for student in students], 1),
    )


@pytest.mark.parametrize("workload_name", ["regressor", "classifier"])
def test_smallest_compresses_over_threefold_and_lists_pareto_front(request, workload_name):
    example = request.getfixturevalue(workload_name)
    result = run_search_job(example.model, example.dataset, tolerance=0.02)
    report = result.report
    multiplications = report.compressed.multiplications
    assert multiplications == count_multiplications(result.model) < report.original.multiplications / 3
    assert sum(layer.multiplications for layer in report.layers) == multiplications
    reported_sizes = [candidate.multiplications for candidate in report.candidates]
    assert reported_sizes == [count_multiplications(file) for file in result.candidates]
    assert result.candidates[report.delivered.index] == result.model
    assert len(report.candidates) > 1
    assert report.verdict == "confirmed"
    assert report.delivered.confirmed
    assert all(check.interval[1] <= check.limit for check in report.checks)
    assert describe_model_interface(result.model) == describe_model_interface(example.model.read_bytes())
    assert compute_unseen_loss(example, result) <= 0.04
    assert "Quality against cost" in report.html()


@pytest.mark.parametrize("workload_name", ["regressor", "classifier"])
def test_search_is_reproducible_whichever_trial_finishes_first(request, workload_name, monkeypatch):
    example = request.getfixturevalue(workload_name)
    execute_trial = TrialExecutor.execute_trial
    training_indices = itertools.count()
    training_finished = threading.Event()

    def delay_first_training(executor, trial, run):
        if not run.step_count:
            return execute_trial(executor, trial, run)
        if next(training_indices) == 0:
            assert training_finished.wait(60)
        result = execute_trial(executor, trial, run)
        training_finished.set()
        return result

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    expected = run_search_job(example.model, example.dataset, tolerance=0.05, step_budget=1500)
    monkeypatch.setattr(TrialExecutor, "execute_trial", delay_first_training)
    actual = run_search_job(example.model, example.dataset, tolerance=0.05, step_budget=1500)
    assert actual.model == expected.model
    assert actual.report.trials == expected.report.trials


def test_search_logs_every_trial_and_reports_best_size_as_progress(regressor):
    updates = []
    report = run_search_job(regressor.model, regressor.dataset, tolerance=0.05, progress=updates.append).report
    trials = report.trials
    assert 1000 < sum(trial.steps for trial in trials) <= 2000
    assert all(trial.parent is None or trial.parent < index for index, trial in enumerate(trials))
    assert all(bool(trial.hyperparameters) == bool(trial.steps) for trial in trials)
    assert all(trials[candidate.trial].multiplications == candidate.multiplications for candidate in report.candidates)
    best_sizes = [update.best_multiplications for update in updates if update.best_multiplications]
    assert best_sizes == sorted(best_sizes, reverse=True)
    assert best_sizes[0] > best_sizes[-1] == min(trial.multiplications for trial in trials if trial.risk <= 1)
    assert max(update.fraction for update in updates if update.stage == "tuning") > 0.8


def test_search_trains_fallback_slightly_larger_than_best(classifier, monkeypatch):
    replace_config(monkeypatch, "search.policies.local_search", initial_step_count=150, step_count_increment=0)
    trials = run_search_job(classifier.model, classifier.dataset, tolerance=0.02, step_budget=4000).report.trials
    best_sizes = itertools.accumulate((trial.multiplications if trial.risk <= 1 else math.inf for trial in trials), min)
    size_ratios = [
        trial.multiplications / best_size
        for trial, best_size in zip(trials, best_sizes, strict=True)
        if trial.steps and trial.risk <= 1
    ]
    assert any(1 < ratio <= 4 for ratio in size_ratios)
    pruned_parents = [
        trials[trial.parent] for trial in trials if trial.steps and trial.action == "prune" and trial.parent
    ]
    assert all(parent.risk <= 1 for parent in pruned_parents)


def test_training_gives_smaller_model_than_pruning_alone(regressor):
    pruned = run_search_job(regressor.model, regressor.dataset, tolerance=0.02, step_budget=0)
    trained = run_search_job(regressor.model, regressor.dataset, tolerance=0.02, step_budget=3000)
    assert trained.report.compressed.multiplications < pruned.report.compressed.multiplications / 2


def test_smallest_with_teacher_that_memorized_its_labels_delivers_new_student(tmp_path, monkeypatch):
    # With such small steps, pruning the teacher cannot reach a tenth of its size.
    replace_config(monkeypatch, "search.policies.iterative_pruning", min_keep_ratio=0.9)
    x = np.random.default_rng(0).standard_normal((13_000, 12), np.float32)
    y = (np.tanh(x[:, 0]) + x[:, 1] * x[:, 2] + np.random.default_rng(1).normal(0, 0.3, len(x)) > 0).astype(np.int64)
    torch.manual_seed(0)
    network = build_swish_mlp(12, 96, 96, 2)
    train_network(network, x[:1000], y[:1000], 150, learning_rate=1e-2)
    model = write_mlp_onnx(network, tmp_path / "model.onnx")
    options = {"eval_dataset": (x[1000:], y[1000:]), "tolerance": 0.02, "step_budget": 5000}
    report = run_search_job(model, (x[:1000], y[:1000]), **options).report
    trial = report.trials[report.delivered.trial]
    while trial.parent is not None:
        trial = report.trials[trial.parent]
    assert (report.verdict, trial.action) == ("confirmed", "train")
    assert report.compressed.multiplications < report.original.multiplications / 10


def test_training_that_raises_loss_is_discarded(regressor, monkeypatch):
    replace_training(monkeypatch, lambda tensor: 2 * tensor)
    monkeypatch.setattr("swishpress.search.executor.is_small_regressor", lambda *_: False)
    report = run_search_job(regressor.model, regressor.dataset, task="imitation").report
    assert {trial.distance < 0.2 for trial in report.trials if trial.steps and trial.action == "prune"} == {True}
    assert {candidate.tuning.kept_step for candidate in report.candidates} == {0}


def test_training_that_overflows_float16_is_discarded(tmp_path, monkeypatch):
    replace_training(monkeypatch, lambda tensor: tensor + 1e5)
    rng = np.random.default_rng(0)
    weights = {"a": np.tile(rng.normal(size=(3, 4)), 8).astype(np.float16), "b": np.ones((32, 1), np.float16)}
    lines = ["z = MatMul(x, a)", "h = Tanh(z)", "y = MatMul(h, b)"]
    model = write_onnx_graph(tmp_path / "model.onnx", "(float16[n,3] x) => (float16[n,1] y)", lines, weights)
    result = run_search_job(model, rng.random((500, 3)).astype(np.float16), step_budget=600)
    assert result.report.compressed.multiplications <= 32


def test_search_without_improvement_stops_before_time_budget(tmp_path, monkeypatch):
    replace_config(monkeypatch, "search.policies.local_search", max_iterations_without_improvement=4)
    torch.manual_seed(0)
    x = np.random.default_rng(0).random((500, 1), np.float32) / 10
    model = write_mlp_onnx(build_swish_mlp(1, 16, 16, 1), tmp_path / "model.onnx")
    report = run_search_job(model, save_npz(tmp_path, x=x), tolerance=0.1, step_budget=None, time_budget=80_000).report
    assert report.compressed.multiplications == 2


def test_derivative_tolerance_bounds_jacobian_error(regressor):
    def compute_jacobian(model_bytes):
        x = regressor.test_x
        steps = 0.01 * np.eye(8, dtype=np.float32)
        return np.hstack(
            [predict_outputs(model_bytes, x + step) - predict_outputs(model_bytes, x - step) for step in steps]
        )

    def compute_jacobian_error(derivative_tolerance):
        options = {"tolerance": 0.3, "derivative_tolerance": derivative_tolerance, "step_budget": 1500}
        result = run_search_job(regressor.model, regressor.dataset, **options)
        expected = compute_jacobian(regressor.model.read_bytes())
        return compute_rms(compute_jacobian(result.model) - expected) / compute_rms(expected), result.report

    unbounded_error, _ = compute_jacobian_error(None)
    bounded_error, report = compute_jacobian_error(0.02)
    assert bounded_error <= 0.025 < unbounded_error
    assert report.checks[-1].metric == "derivative"
    assert report.checks[-1].limit == pytest.approx(0.02)


def test_fastest_is_measurably_faster_at_served_batch_size(regressor):
    result = run_search_job(regressor.model, regressor.dataset, goal="fastest", batch_size=512, tolerance=0.03)
    assert [latency.verdict for latency in result.report.compressed.latency if latency.batch_size == 512] == ["faster"]
    assert compute_unseen_loss(regressor, result) <= 0.06


def test_fastest_with_equal_latencies_raises_no_gain(regressor, monkeypatch):
    monkeypatch.setattr(
        "swishpress.targets.latency.benchmark_interleaved", lambda sessions, _: np.ones((len(sessions), 9, 1))
    )
    error = assert_compress_raises(Code.NO_GAIN, regressor.model, regressor.dataset, goal="fastest", step_budget=0)
    assert "faster than the original at batch 1" in error.detail


def test_fastest_with_missed_tolerance_has_report(regressor, monkeypatch):
    monkeypatch.setattr(CpuTarget, "measure_latency", lambda _target, files, *_: [len(file) for file in files])
    options = {"goal": "fastest", "task": "imitation", "tolerance": 1e-9, "time_budget": 1e-9}
    error = assert_compress_raises(Code.TOLERANCE_NOT_MET, regressor.model, regressor.dataset, **options)
    assert error.report.verdict == "missed"
