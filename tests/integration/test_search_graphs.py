"""A search on graphs with unused inputs, unsupported operators, or a mixture-of-experts router."""

import numpy as np
import onnx
import pytest
import torch

import swishpress
from bench.workloads import build_swish_mlp, write_mlp_onnx, write_onnx_graph
from tests.helpers.graphs import write_mlp_with_nodes
from tests.helpers.jobs import compute_distance_from_original, run_search_job
from tests.helpers.workloads import save_npz


def write_mlp_with_unused_inputs(directory, input_size, used_input_count, hidden_size):
    torch.manual_seed(0)
    network = build_swish_mlp(input_size, hidden_size, 1)
    network[0].weight.data[:, used_input_count:] = 0
    return write_mlp_onnx(network, directory / "model.onnx")


def test_search_adds_no_gather_that_costs_more_than_it_saves(tmp_path):
    model = write_mlp_with_unused_inputs(tmp_path, input_size=400, used_input_count=150, hidden_size=16)
    x = np.random.default_rng(0).normal(size=(1500, 400)).astype(np.float32)
    result = run_search_job(model, x, tolerance=0.5, time_budget=1e-9)
    op_types = {node.op_type for file in result.candidates for node in onnx.load_from_string(file).graph.node}
    assert "Gather" not in op_types


def test_search_narrows_single_hidden_layer_and_drops_unused_inputs(tmp_path):
    model = write_mlp_with_unused_inputs(tmp_path, input_size=40, used_input_count=4, hidden_size=64)
    x = np.random.default_rng(0).random((1500, 40), np.float32)
    first_layer = run_search_job(model, save_npz(tmp_path, x=x), step_budget=1000).report.layers[0]
    assert first_layer.kept_inputs == 4
    assert first_layer.kept_outputs < 32


def test_search_drops_more_inputs_from_model_that_gathers_inputs(tmp_path):
    rng = np.random.default_rng(0)
    weights = {"kept": np.arange(2, 12), "a": rng.normal(size=(10, 16)).astype("f"), "b": np.ones((16, 1), "f")}
    weights["a"][2:] = 0
    lines = ["p = Gather<axis=-1>(x, kept)", "z = MatMul(p, a)", "h = Tanh(z)", "y = MatMul(h, b)"]
    model = write_onnx_graph(tmp_path / "model.onnx", "(float[n,12] x) => (float[n,1] y)", lines, weights)
    x = rng.random((500, 12), np.float32)
    result = run_search_job(model, x, step_budget=600)
    assert result.report.layers[0].kept_inputs == 2
    assert compute_distance_from_original(result.model, model, x) < 0.02


def test_search_preserves_output_gathered_from_unsupported_operator(tmp_path):
    ending = ["o = MatMul(h3, w3)", "a = Atan(o)", "y = Gather<axis=1>(a, columns)"]
    model, dataset, x = write_mlp_with_nodes(tmp_path, ["m = Identity(h2)"], ending, "float[n,2] y", columns=[0, 2])
    result = run_search_job(model, dataset, tolerance=0.05, step_budget=600)
    assert compute_distance_from_original(result.model, model, x) < 0.05


def test_search_compresses_both_sides_of_unsupported_operator(tmp_path):
    model, dataset, x = write_mlp_with_nodes(tmp_path, ["m = Atan(h2)"])
    result = run_search_job(model, dataset, tolerance=0.05, step_budget=1000)
    assert result.report.compressed.multiplications < result.report.original.multiplications / 2
    assert compute_distance_from_original(result.model, model, x) < 0.05


@pytest.mark.parametrize(
    ("threshold", "gather"), [(2.6, "GatherND(h2, rows)"), (9, "GatherND(h2, rows)"), (2.6, "Gather(h2, flat)")]
)
@pytest.mark.parametrize(
    "options", [{"tolerance": 0.1}, {"rank_ratio": 0.1, "tolerance": 0.9}, {"goal": "smallest", "tolerance": 0.1}]
)
def test_expert_that_receives_few_or_no_rows_is_unchanged(tmp_path, options, threshold, gather):
    router = [
        "c = Gather<axis=1>(x, zero)",
        "is_routed = Greater(c, threshold)",
        "indices = NonZero(is_routed)",
        "rows = Transpose(indices)",
        "flat = Gather(indices, zero)",
        f"routed = {gather}",
        "e = MatMul(routed, expert)",
        "t = Tanh(e)",
        "m = ScatterND(h2, rows, t)",
    ]
    expert = np.outer(*np.random.default_rng(1).normal(0, 0.2, (2, 24))).astype(np.float32)
    model, dataset, x = write_mlp_with_nodes(
        tmp_path, router, zero=np.int64(0), threshold=np.float32(threshold), expert=expert
    )
    result = swishpress.compress(model, dataset, step_budget=600, **options)
    assert compute_distance_from_original(result.model, model, x) < options["tolerance"]
    initializers = map(onnx.numpy_helper.to_array, onnx.load_from_string(result.model).graph.initializer)
    assert any(np.array_equal(initializer, expert) for initializer in initializers)
