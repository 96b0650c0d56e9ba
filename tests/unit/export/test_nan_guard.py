"""A model with INT8 activations gives NaN for the rows and outputs for which the original does."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from bench.workloads import write_onnx_graph
from swishpress.execution.student import Student
from swishpress.export.writer import export_student
from swishpress.graph.loading import load_model
from swishpress.targets.quantization_spec import INT4_BLOCKWISE, INT8_DYNAMIC
from tests.helpers.students import quantize_uniformly

WIDTH = 32
HEAD = ["z = MatMul(x, a)", "gate = Sigmoid(z)", "h = Mul(z, gate)"]
# Each graph's nodes, and the number of guards that it needs.
GRAPHS = {
    "chain": ([*HEAD, "u = MatMul(h, b)", "k = Tanh(u)", "y = Gemm(k, c, bias)"], 1),
    "branches": ([*HEAD, "u = MatMul(h, b)", "v = MatMul(h, c)", "y = Concat<axis=1>(u, v)"], 3),
    "late_input": ([*HEAD, "m = Add(h, other)", "u = MatMul(m, b)", "k = Tanh(u)", "y = MatMul(k, c)"], 2),
    "imputed": (["missing = IsNaN(x)", "m = Where(missing, bias, x)", "y = MatMul(m, a)"], 1),
    "shared_matrix": ([*HEAD, "y = MatMul(h, a)"], 1),
}


def sample_inputs(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=(64, WIDTH)).astype("f") for name in ("x", "other")}


def build_models(tmp_path, nodes, opset=17, signature=None, inputs=None, spec=INT8_DYNAMIC):
    """Return the original file, and the file with every matrix in the format `spec`."""
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.2, (WIDTH, WIDTH)).astype("f") for name in "abc"}
    weights["bias"] = np.ones(WIDTH, "f")
    signature = signature or f"(float[n,{WIDTH}] x, float[n,{WIDTH}] other) => (float[n,m] y)"
    original = write_onnx_graph(tmp_path / "model.onnx", signature, nodes, weights, opset).read_bytes()
    network = Student.from_model(load_model(original), torch.device("cpu"))
    return original, bytes(export_student(quantize_uniformly(network, inputs or sample_inputs(0), spec)))


def run_model(file, inputs):
    return onnxruntime.InferenceSession(file).run(None, inputs)[0]


def count_nodes(file, op_type):
    return [node.op_type for node in onnx.load_model_from_string(file).graph.node].count(op_type)


@pytest.mark.parametrize(("opset", "spec"), [(11, INT8_DYNAMIC), (17, INT8_DYNAMIC), (17, INT4_BLOCKWISE)])
@pytest.mark.parametrize("name", GRAPHS)
def test_int8_export_with_non_finite_inputs_gives_nan_in_those_rows_only(tmp_path, name, opset, spec):
    nodes, guard_count = GRAPHS[name]
    original, quantized = build_models(tmp_path, nodes, opset, spec=spec)
    inputs = sample_inputs(0)
    clean_outputs = run_model(quantized, inputs)
    inputs["x"][0, 3] = np.nan
    inputs["other"][1, 5] = np.nan
    inputs["x"][2, :2] = [np.inf, -np.inf]

    expected = run_model(original, inputs)
    actual = run_model(quantized, inputs)

    assert np.isnan(expected).any()
    assert np.isnan(actual[np.isnan(expected)]).all()
    np.testing.assert_array_equal(np.isnan(actual[:2]), np.isnan(expected[:2]))
    np.testing.assert_array_equal(actual[3:], clean_outputs[3:])
    assert count_nodes(quantized, "ReduceSum") == guard_count


def test_int8_export_in_openvino_gives_nan(tmp_path):
    import openvino

    _, quantized = build_models(tmp_path, GRAPHS["chain"][0])
    inputs = sample_inputs(0)
    inputs["x"][0, 3] = np.nan
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(quantized), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    outputs = compiled({"x": inputs["x"]})[0]
    assert np.isnan(outputs[0]).all()
    assert np.isfinite(outputs[1:]).all()


def test_int8_export_with_integer_inputs_has_no_guard(tmp_path):
    nodes = ["h = Gather(a, ids)", "y = MatMul(h, b)"]
    inputs = {"ids": np.arange(WIDTH)}
    _, quantized = build_models(tmp_path, nodes, signature="(int64[n] ids) => (float[n,m] y)", inputs=inputs)
    assert count_nodes(quantized, "QuantizeLinear") == 1
    assert count_nodes(quantized, "ReduceSum") == 0
