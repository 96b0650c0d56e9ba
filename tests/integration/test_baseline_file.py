"""The original that is timed runs as the file that was sent."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import swishpress
from swishpress import Options
from swishpress.problem import load_problem
from swishpress.staging import stage_input_files

ROWS = np.random.default_rng(0).normal(size=(300, 8)).astype(np.float32)
WEIGHT_SHAPES = {"first": (8, 32), "hidden": (32, 32), "last": (32, 2), "scale": (8,)}
MODELS = {
    "ir_version_3": """<ir_version: 3, opset_import: ["": 8]>
        graph (float[n, 8] x, float[8, 32] first, float[32, 32] hidden, float[32, 2] last, float[8] scale)
            => (float[n, 2] y) {
            factor = Exp(scale) scaled = Mul(x, factor) a = MatMul(scaled, first) b = Tanh(a)
            c = MatMul(b, hidden) d = Tanh(c) y = MatMul(d, last)
        }""",
    "rewritten_products": """<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1, "local": 1]>
        graph (float[n, 8] x) => (float[n, 2] y) {
            scaled = Mul(x, scale) a = Einsum<equation = "bi,io->bo">(scaled, first) b = local.Activation(a)
            c = com.microsoft.FusedGemm<activation = "Tanh">(b, hidden) y = MatMul(c, last)
        }
        <domain: "local", opset_import: ["": 17]> Activation (input) => (output) { output = Tanh(input) }""",
}


def save_model(name, directory):
    model = onnx.parser.parse_model(MODELS[name])
    generator = np.random.default_rng(0)
    for weight_name, shape in WEIGHT_SHAPES.items():
        weight = generator.normal(scale=0.1, size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, weight_name))
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"


def list_executed_operators(onnx_bytes, directory):
    """Return the operators that remain after onnxruntime has optimized the graph."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(directory / "optimized.onnx")
    onnxruntime.InferenceSession(onnx_bytes, options)
    return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


@pytest.mark.parametrize("name", MODELS)
def test_load_problem_baseline_executes_as_sent_file(tmp_path, name):
    path = save_model(name, tmp_path)
    with stage_input_files(path, ROWS, None, None, None, Options()) as files:
        baseline = bytes(load_problem(files, Options()).file)
    assert list_executed_operators(baseline, tmp_path) == list_executed_operators(path.read_bytes(), tmp_path)


def test_compress_with_ir_version_3_keeps_initializers_constant(tmp_path):
    result = swishpress.compress(save_model("ir_version_3", tmp_path), ROWS, tolerance=0.5, step_budget=0)
    assert [value.name for value in onnx.load_from_string(result.model).graph.input] == ["x"]
    assert "Exp" not in list_executed_operators(result.model, tmp_path)
