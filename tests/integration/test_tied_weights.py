"""Models in which several nodes read one weight matrix."""

import numpy as np
import onnx
import pytest
from numpy.random import default_rng

import swishpress
from bench.harness import compute_output_distance, predict_outputs
from bench.workloads import write_onnx_graph
from swishpress.graph.loading import load_model
from tests.helpers.training import add_weight_noise, create_objective, run_distillation


def write_model(directory, signature, nodes, weights):
    initializers = {name: array.astype("f") for name, array in weights.items()}
    return write_onnx_graph(directory / "model.onnx", signature, nodes, initializers)


def list_stored_matrix_shapes(model_bytes):
    initializers = onnx.load_from_string(model_bytes).graph.initializer
    return sorted(tuple(tensor.dims) for tensor in initializers if len(tensor.dims) == 2)


@pytest.mark.parametrize("goal", ["rank", "smallest"])
@pytest.mark.parametrize(
    "second_use",
    [
        ["u = Gemm<transB=1>(h2, tied, b2)"],
        ["transposed = Transpose(tied)", "u = MatMul(h2, transposed)"],
        ["u = Gemm(h2, tied, b2)"],
        ["u = Gemm<alpha=0.5>(h2, tied, b1)"],
    ],
)
def test_compress_with_tied_matrix_stores_it_once(tmp_path, goal, second_use):
    rng = default_rng(0)
    weights = {
        "first": rng.normal(size=(4, 48)),
        "tied": rng.normal(size=(48, 4)) @ rng.normal(size=(4, 48)) / 48,
        "b1": rng.normal(size=48),
        "b2": rng.normal(size=48),
        "last": rng.normal(size=(48, 1)),
    }
    nodes = ["z1 = MatMul(x, first)", "h1 = Tanh(z1)", "z2 = Gemm(h1, tied, b1)", "h2 = Tanh(z2)", *second_use]
    nodes += ["h3 = Tanh(u)", "y = MatMul(h3, last)"]
    model = write_model(tmp_path, "(float[n,4] x) => (float[n,1] y)", nodes, weights)
    test_x, x = np.split(rng.normal(size=(3000, 4)).astype("f"), [1000])
    result = swishpress.compress(model, x, goal=goal, tolerance=0.05, time_budget=1e-9)
    assert [len(layer.uses) for layer in load_model(result.model).layers] == [1, 2, 1]
    assert len(result.model) < model.stat().st_size
    expected = predict_outputs(model.read_bytes(), test_x)
    assert compute_output_distance(predict_outputs(result.model, test_x), expected) < 0.05
    if goal == "rank":
        assert list_stored_matrix_shapes(result.model) == [(4, 48), (16, 48), (48, 1), (48, 16)]


def test_training_with_matrix_also_used_transposed_updates_single_parameter(tmp_path):
    rng = default_rng(0)
    nodes = ["z = MatMul(x, tied)", "h = Tanh(z)", "y = Gemm<transB=1>(h, tied)"]
    model = write_model(tmp_path, "(float[n,6] x) => (float[n,6] y)", nodes, {"tied": rng.normal(0, 0.4, (6, 20))})
    objective = create_objective(model, rng.normal(size=(1000, 6)).astype("f"))
    teacher = objective.teacher.network
    inputs = objective.get_batch(100).inputs
    student = run_distillation(add_weight_noise(teacher, 0.3), objective, 400)
    assert len(student.weights) == 1
    assert compute_output_distance(student(inputs)[0].numpy(), teacher(inputs)[0].numpy()) < 0.1


def test_compress_with_matrix_also_used_as_embedding_leaves_it_dense(tmp_path):
    rng = default_rng(0)
    weights = {"table": rng.normal(size=(200, 24))}
    weights |= {name: rng.normal(size=(24, 3)) @ rng.normal(size=(3, 24)) / 12 for name in ("w1", "w2")}
    nodes = ["e = Gather(table, x)", "z1 = MatMul(e, w1)", "h1 = Tanh(z1)", "z2 = MatMul(h1, w2)", "h2 = Tanh(z2)"]
    nodes += ["y = Gemm<transB=1>(h2, table)"]
    model = write_model(tmp_path, "(int64[n] x) => (float[n,200] y)", nodes, weights)
    result = swishpress.compress(model, rng.integers(200, size=1000))
    assert list_stored_matrix_shapes(result.model) == [(8, 24), (24, 8), (24, 24), (200, 24)]
    assert result.report.compressed.multiplications == result.report.delivered.multiplications == 576 + 384 + 4800
