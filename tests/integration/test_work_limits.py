"""A job stays within its budget on deep models and on models with a fixed batch size. Work is counted, not timed."""

import itertools
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import swishpress
from bench.workloads import write_onnx_graph
from swishpress.execution.runner import OnnxRunner
from swishpress.targets.cost_model import CostModel
from tests.helpers.assertions import describe_model_interface
from tests.helpers.jobs import compute_distance_from_original


def write_fixed_batch_model(directory, batch_size, middle):
    """Write an MLP with matrices of rank 2. The nodes `middle` compute `m` from the first hidden layer, `h`."""
    rng = np.random.default_rng(0)
    weights = {name: (rng.normal(size=(12, 2)) @ rng.normal(size=(2, 12)) / 6).astype(np.float32) for name in "abc"}
    shapes = {
        "split": [batch_size, 3, 4],
        "flat": [batch_size, -1],
        "rows": [3 * batch_size, 4],
        "whole": [batch_size, 12],
    }
    lines = ["z = MatMul(x, a)", "h = Tanh(z)", *middle, "u = MatMul(m, b)", "k = Tanh(u)", "y = MatMul(k, c)"]
    signature = f"(float[{batch_size},12] x) => (float[{batch_size},12] y)"
    return write_onnx_graph(directory / "model.onnx", signature, lines, weights | shapes)


@pytest.mark.parametrize("goal", ["rank", "smallest"])
@pytest.mark.parametrize("batch_size", [1, 20_000])
@pytest.mark.parametrize(
    "middle",
    [
        ["m = Identity(h)"],
        ["r = Reshape(h, split)", "m = Reshape(r, flat)"],
        ["r = Reshape(h, rows)", "m = Reshape(r, whole)"],
    ],
)
def test_fixed_batch_size_is_dropped_during_search_and_kept_in_result(tmp_path, monkeypatch, middle, batch_size, goal):
    feed_sizes = []
    run_session = OnnxRunner._run

    def record_feed_size(runner, session, names, feed):
        feed_sizes.append(len(feed["x"]))
        return run_session(runner, session, names, feed)

    monkeypatch.setattr(OnnxRunner, "_run", record_feed_size)
    model = write_fixed_batch_model(tmp_path, batch_size, middle)
    x = np.random.default_rng(1).normal(size=(600, 12)).astype(np.float32)
    result = swishpress.compress(model, x[:500], goal=goal, step_budget=60)

    # The fixed batch size is used only to load the problem, and for each evaluation on the test rows.
    tested_count = len([candidate for candidate in result.report.candidates if candidate.confirmed is not None])
    max_call_count = 500 + 100 * tested_count if batch_size == 1 else 4 + tested_count
    assert 0 < feed_sizes.count(batch_size) <= max_call_count
    assert describe_model_interface(result.model) == describe_model_interface(model.read_bytes())
    assert [latency.batch_size for latency in result.report.compressed.latency] == [batch_size]
    assert compute_distance_from_original(result.model, model, x[500:]) < 0.01


def test_fixed_batch_size_is_kept_if_outputs_depend_on_it(tmp_path):
    model = write_fixed_batch_model(tmp_path, 1, ["s = Softmax<axis=0>(h)", "m = Mul(h, s)"])
    x = np.random.default_rng(1).normal(size=(400, 12)).astype(np.float32)
    result = swishpress.compress(model, x)
    assert compute_distance_from_original(result.model, model, x) < 0.01


@pytest.mark.parametrize("options", [{"goal": "rank", "rank_ratio": 0.1}, {"goal": "smallest"}])
def test_time_budget_shortens_running_trial_and_prevents_new_ones(regressor, monkeypatch, options):
    # Every reading of the clock, including one for each training step, advances it by a second.
    seconds = itertools.count()
    monkeypatch.setattr("swishpress.search.deadline.time", SimpleNamespace(monotonic=lambda: next(seconds)))
    report = swishpress.compress(regressor.model, regressor.dataset, time_budget=100, tolerance=0.5, **options).report
    assert 20 < sum(trial.steps for trial in report.trials) < 100


def test_number_of_cost_estimates_is_linear_in_depth(tmp_path):
    def count_cost_estimates(depth):
        lines = [f"z{i} = MatMul(h{i}, w{i}) t{i} = Tanh(z{i}) h{i + 1} = Add(h{i}, t{i})" for i in range(depth)]
        weights = {f"w{i}": np.random.default_rng(i).normal(0, 0.05, (12, 12)).astype("f") for i in range(depth)}
        signature = f"(float[n,12] h0) => (float[n,12] h{depth})"
        model = write_onnx_graph(tmp_path / "model.onnx", signature, lines, weights)
        x = np.random.default_rng(0).normal(size=(200, 12))
        estimate = CostModel.estimate_layer_cost
        with patch.object(CostModel, "estimate_layer_cost", autospec=True, side_effect=estimate) as spy:
            swishpress.compress(model, x, goal="smallest", tolerance=9, time_budget=1e-9)
        return spy.call_count

    assert count_cost_estimates(40) < 6 * count_cost_estimates(10)
