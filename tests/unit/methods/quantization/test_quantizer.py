"""Each format of a dense layer: the file computes what the student simulates, in every runtime."""

import numpy as np
import onnx
import pytest
import torch

from bench.harness import predict_outputs
from bench.workloads import write_onnx_graph
from swishpress.execution.student import Student
from swishpress.graph.analysis.size import compute_model_size
from swishpress.graph.loading import load_model
from swishpress.methods.quantization.quantizer import simulate_formats
from swishpress.targets.quantization_spec import (
    FLOAT16,
    INT4_BLOCKWISE,
    INT8_BLOCKWISE,
    INT8_DYNAMIC,
    INT8_SINGLE_SCALE,
    INT8_SYMMETRIC,
    INT8_WEIGHT_ONLY,
)
from tests.helpers.assertions import describe_model_interface
from tests.helpers.jobs import compute_distance_from_original, count_integer_products, list_optimized_operators
from tests.helpers.students import create_table_quantizer, quantize_uniformly, run_in_each_runtime
from tests.helpers.training import serialize_network

# Inputs are multiples of the block size. The last layer has an odd number of outputs.
SHAPES = {"a": (64, 96), "b": (96, 64), "c": (64, 33)}
# ReduceMean and Softmax change between these opsets and opset 21.
NODES = [
    *("z = Gemm(x, a, bias_a)", "h = Tanh(z)", "p = MatMul(h, b)", "u = Add(p, bias_b)"),
    *("mean = ReduceMean<axes=[1]>(u)", "centered = Sub(u, mean)", "k = Relu(centered)", "v = MatMul(k, c)"),
    *("weights = Softmax(v)", "y = Add(v, weights)"),
]
# The first input is an outlier, which is the case that input scales are for.
INPUT_SCALES = np.float32([50] + [1] * 63)
INPUTS = {"x": np.random.default_rng(1).normal(size=(600, 64)).astype("f") * INPUT_SCALES}
# Each format's largest relative error, and the largest ratio of the file's size to the original's.
LIMITS = {
    "float16": (FLOAT16, 0.001, 0.55),
    "int8_weight_only": (INT8_WEIGHT_ONLY, 0.015, 0.33),
    "int8_single_scale": (INT8_SINGLE_SCALE, 0.1, 0.32),
    "int8_dynamic": (INT8_DYNAMIC, 0.035, 0.39),
    "int8_symmetric": (INT8_SYMMETRIC, 0.035, 0.39),
    "int8_blockwise": (INT8_BLOCKWISE, 0.02, 0.35),
    "int4_blockwise": (INT4_BLOCKWISE, 0.16, 0.23),
}


def create_model(tmp_path, opset=17):
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, shape[0] ** -0.5, shape).astype("f") for name, shape in SHAPES.items()}
    weights |= {f"bias_{name}": rng.normal(0, 0.1, SHAPES[name][1]).astype("f") for name in "ab"}
    weights["a"] /= INPUT_SCALES[:, None]
    return write_onnx_graph(tmp_path / "model.onnx", "(float[n,64] x) => (float[n,33] y)", NODES, weights, opset)


def load_student(path):
    return Student.from_model(load_model(path.read_bytes()), torch.device("cpu"))


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("name", LIMITS)
def test_quantize_student_gives_same_outputs_in_every_runtime(tmp_path, name, opset):
    spec, max_error, max_size_ratio = LIMITS[name]
    path = create_model(tmp_path, opset)
    original = path.read_bytes()
    student = quantize_uniformly(load_student(path), INPUTS, spec)
    file = serialize_network(student)

    onnx.checker.check_model(file, full_check=True)
    proto = onnx.load_model_from_string(file)
    assert {node.domain for node in proto.graph.node} == {""}
    assert proto.opset_import[0].version == (21 if spec.block_size else opset)
    assert proto.graph.input == onnx.load(path).graph.input
    assert proto.graph.output == onnx.load(path).graph.output
    assert len(file) < max_size_ratio * len(original)
    assert compute_model_size(load_model(file)).multiplications == student.model.multiplications

    expected = predict_outputs(original, INPUTS["x"])
    simulated = student(student.build_batch(INPUTS))[0].numpy()
    unoptimized, optimized, openvino = run_in_each_runtime(file, INPUTS)
    # An activation on the boundary of two levels may be rounded either way.
    assert compute_relative_error(unoptimized, simulated) < (0.002 if spec in (INT8_DYNAMIC, INT8_SYMMETRIC) else 1e-5)
    # The blockwise kernels round their inputs to 8 bits.
    for actual in (optimized, openvino):
        assert compute_relative_error(actual, simulated) < (0.015 if spec.quantizes_activations else 1e-5)
        assert 0 < compute_relative_error(actual, expected) < max_error


@pytest.mark.parametrize("opset", [11, 17])
def test_dynamic_int8_export_is_valid_accurate_and_runs_in_integers(regressor, tmp_path, opset):
    proto = onnx.load(regressor.model)
    proto.opset_import[0].version = opset
    model = load_model(proto.SerializeToString())
    x = regressor.x
    student = Student.from_model(model, torch.device("cpu"))
    file = serialize_network(quantize_uniformly(student, {"x": x}, INT8_DYNAMIC, layer_indices=[1, 2]))

    assert describe_model_interface(file) == describe_model_interface(proto.SerializeToString())
    assert 0 < compute_distance_from_original(file, regressor.model, x) < 0.1
    assert len(file) < regressor.model.stat().st_size / 2
    assert count_integer_products(file, tmp_path) == 2


@pytest.mark.parametrize("spec", [INT8_BLOCKWISE, INT4_BLOCKWISE], ids=["int8", "int4"])
def test_blockwise_export_is_fused_by_onnxruntime(tmp_path, spec):
    file = serialize_network(quantize_uniformly(load_student(create_model(tmp_path)), INPUTS, spec))
    operators = list_optimized_operators(file, tmp_path)
    assert operators.count("MatMulNBits") == len(SHAPES)
    assert "DequantizeLinear" not in operators


@pytest.mark.parametrize("spec", [INT8_DYNAMIC, INT8_BLOCKWISE], ids=["dynamic", "blockwise"])
def test_integer_product_with_inputs_beyond_calibration_neither_clips_nor_affects_other_rows(tmp_path, spec):
    weights = {"a": np.random.default_rng(0).normal(size=(64, 45)).astype("f")}
    path = write_onnx_graph(
        tmp_path / "model.onnx", "(float[n,64] x) => (float[n,45] y)", ["y = MatMul(x, a)"], weights
    )
    x = np.random.default_rng(1).normal(size=(64, 64)).astype("f")
    file = serialize_network(quantize_uniformly(load_student(path), {"x": x}, spec))

    scaled = x.copy()
    scaled[0] *= 1000
    scaled[1] /= 1000
    scaled[2] = 0
    actual = predict_outputs(file, scaled)
    for row in (0, 1):
        assert compute_relative_error(actual[row], scaled[row] @ weights["a"]) < 0.03
    assert not actual[2].any()
    assert np.array_equal(actual[3:], predict_outputs(file, x)[3:])


@pytest.mark.parametrize("spec", [INT8_WEIGHT_ONLY, INT8_DYNAMIC, INT4_BLOCKWISE], ids=["storage", "dynamic", "blocks"])
def test_input_scales_are_added_only_to_matrix_with_outlying_input(tmp_path, spec):
    student = quantize_uniformly(load_student(create_model(tmp_path)), INPUTS, spec)
    has_input_scales = [matrix.grid.input_scales is not None for matrix in student.quantization.matrices.values()]
    assert has_input_scales == [True, False, False]


@pytest.mark.parametrize("spec", [INT8_DYNAMIC, INT8_BLOCKWISE], ids=["dynamic", "blockwise"])
def test_layers_with_same_input_scale_and_round_it_once(tmp_path, spec):
    """`a` is written first, and its use of `h` comes after that of `b`."""
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.1, (64, 64)).astype("f") / INPUT_SCALES[:, None] for name in "ab"}
    nodes = [
        *("p = MatMul(x, a)", "q = MatMul(x, b)", "h = Neg(x)"),
        *("r = MatMul(h, b)", "s = MatMul(h, a)", "y = Concat<axis=1>(p, q, r, s)"),
    ]
    path = write_onnx_graph(tmp_path / "model.onnx", "(float[n,64] x) => (float[n,256] y)", nodes, weights)
    file = serialize_network(quantize_uniformly(load_student(path), INPUTS, spec))

    onnx.checker.check_model(file, full_check=True)
    graph = onnx.load_model_from_string(file).graph
    assert len([tensor for tensor in graph.initializer if tensor.name.startswith("input_scale")]) == 1
    assert len([node for node in graph.node if node.op_type == "Mul" and node.input[0] in ("x", "h")]) == 2
    operators = list_optimized_operators(file, tmp_path)
    expected_counts = [2, 4] if spec == INT8_DYNAMIC else [0, 0]
    assert [operators.count(name) for name in ("QuantizeLinear", "MatMulIntegerToFloat")] == expected_counts
    expected = predict_outputs(path.read_bytes(), INPUTS["x"])
    for actual in run_in_each_runtime(file, INPUTS):
        assert compute_relative_error(actual, expected) < 0.02


def test_input_scales_with_input_that_calibration_lacks_keep_its_weights(tmp_path):
    path = create_model(tmp_path)
    inputs = {"x": INPUTS["x"] * (np.arange(64) != 5).astype("f")}
    student = quantize_uniformly(load_student(path), inputs, INT8_DYNAMIC)
    first_matrix = next(iter(student.quantization.matrices.values()))
    assert first_matrix.grid.input_scales is not None
    assert compute_relative_error(first_matrix.dequantize_matrix()[5], student.weights[0].factors[0][5]) < 0.05


@pytest.mark.parametrize("name", LIMITS)
def test_simulate_formats_gives_size_of_rounded_file(tmp_path, name):
    student = quantize_uniformly(load_student(create_model(tmp_path)), INPUTS, LIMITS[name][0])
    tables = create_table_quantizer(student, INPUTS)
    byte_count = len(serialize_network(student))
    assert len(serialize_network(simulate_formats(student, [student.build_batch(INPUTS)], tables))) == byte_count
    assert byte_count <= len(serialize_network(simulate_formats(student, None, tables))) < 1.15 * byte_count
