from dataclasses import replace

import numpy as np
import pytest
import torch

from bench.workloads import write_onnx_graph
from swishpress.execution.quantization import OTHER_MATRICES
from swishpress.execution.student import Student
from swishpress.graph.loading import load_model
from swishpress.methods.compressor import BitWidthAllocator, Pruner
from swishpress.methods.method import LayerBitWidth
from swishpress.methods.quantization.bit_widths import BitWidthSelection, FormatResolver
from swishpress.targets.cost_model import FormatCost
from swishpress.targets.cpu import CpuTarget
from swishpress.targets.quantization_spec import (
    INT4_BLOCKWISE,
    INT8_BLOCKWISE,
    INT8_DYNAMIC,
    INT8_WEIGHT_ONLY,
    UNQUANTIZED,
)
from tests.helpers.students import calibrate_student, create_table_quantizer, quantize_uniformly, run_in_each_runtime
from tests.helpers.training import serialize_network

WIDTH = 128
INPUTS = {"x": np.random.default_rng(1).normal(size=(1000, WIDTH)).astype("f")}
TARGET = CpuTarget()
# Three parallel layers, whose effects on the output differ by a factor of 100 each.
PARALLEL = [
    *("p = MatMul(x, a)", "q = MatMul(x, b)", "r = MatMul(x, c)"),
    *("s = Mul(q, small)", "t = Mul(r, tiny)", "y = Sum(p, s, t)"),
]


def load_student(tmp_path, nodes, width=WIDTH, **weights):
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, width**-0.5, (width, width)).astype("f") for name in "abc"} | weights
    weights |= {"small": np.float32(0.01), "tiny": np.float32(0.0001)}
    path = write_onnx_graph(tmp_path / "model.onnx", f"(float[n,{width}] x) => (float[n,{width}] y)", nodes, weights)
    return Student.from_model(load_model(path.read_bytes()), torch.device("cpu"))


def create_selection(student, cost_model):
    return BitWidthSelection(student, FormatResolver(cost_model, create_table_quantizer(student, INPUTS)))


def list_layer_specs(student):
    return [spec for matrix_id, spec in student.formats.items() if matrix_id != OTHER_MATRICES]


@pytest.mark.parametrize("spec", [INT8_WEIGHT_ONLY, INT8_DYNAMIC, INT8_BLOCKWISE, INT4_BLOCKWISE])
def test_error_curves_predict_measured_loss(tmp_path, spec):
    student = load_student(tmp_path, ["z = MatMul(x, a)", "h = Tanh(z)", "y = MatMul(h, b)"])
    cost_model = TARGET.create_byte_cost_model(0, [spec])
    if spec.quantizes_activations:
        cost_model = replace(cost_model, formats=(FormatCost(UNQUANTIZED, 4), FormatCost(spec, 1)))
    curves = BitWidthAllocator(calibrate_student(student, INPUTS), create_selection(student, cost_model)).error_curves
    assert [curve.sizes.tolist() for curve in curves.values()] == [[spec.weight_bits, 32]] * 2

    batch = student.build_batch(INPUTS)
    errors = quantize_uniformly(student, INPUTS, spec)(batch)[0] - student(batch)[0]

    measured = (errors / 0.1).square().sum(1).mean()
    predicted = sum(curve.errors[0] for curve in curves.values())
    assert predicted / 2 < measured < 1.5 * predicted


def test_allocation_gives_more_bits_to_more_sensitive_layers(tmp_path):
    student = load_student(tmp_path, PARALLEL)
    selection = create_selection(student, TARGET.create_byte_cost_model(0, TARGET.list_quantization_specs(21)))
    allocator = BitWidthAllocator(calibrate_student(student, INPUTS), selection)
    quantized = allocator.apply_allocation(allocator.allocate_sizes(0.62))
    assert [spec.weight_bits for spec in list_layer_specs(quantized)] == [16, 8, 4]


def test_allocation_over_error_budget_skips_most_sensitive_layer(tmp_path):
    student = load_student(tmp_path, PARALLEL)
    selection = create_selection(student, TARGET.create_latency_cost_model(64, [INT8_DYNAMIC]))
    allocator = BitWidthAllocator(calibrate_student(student, INPUTS), selection)
    error_budget = allocator.error_curves[LayerBitWidth(0)].errors[0] / 2
    quantized = allocator.apply_allocation(allocator.allocate_sizes(1, error_budget))
    assert list_layer_specs(quantized) == [UNQUANTIZED, INT8_DYNAMIC, INT8_DYNAMIC]


def test_joint_allocation_factorizes_low_rank_layer_and_quantizes_the_other(tmp_path):
    rng = np.random.default_rng(2)
    low_rank = (rng.normal(size=(WIDTH, 4)) @ rng.normal(size=(4, WIDTH)) / 20).astype("f")
    student = load_student(tmp_path, ["p = MatMul(x, a)", "q = MatMul(x, b)", "y = Add(p, q)"], a=low_rank)
    cost_model = TARGET.create_byte_cost_model(10**9, TARGET.list_quantization_specs(17))
    pruner = Pruner(calibrate_student(student, INPUTS), cost_model, create_selection(student, cost_model))
    compressed = pruner.apply_allocation(pruner.allocate_sizes(0.31))
    assert [layer.rank for layer in compressed.model.layers] == [4, None]
    assert [spec.weight_bits for spec in list_layer_specs(compressed)] == [16, 16, 8]


@pytest.mark.parametrize(
    ("vector_count", "opset", "expected"), [(1, 21, INT4_BLOCKWISE), (128, 21, INT8_DYNAMIC), (1, 17, INT8_DYNAMIC)]
)
def test_cheapest_format_for_latency_depends_on_vector_count_and_opset(vector_count, opset, expected):
    cost_model = TARGET.create_latency_cost_model(vector_count, TARGET.list_quantization_specs(opset))
    assert cost_model.select_spec(768, 3072, 0) == expected
    assert cost_model.select_spec(770, 3072, 0) == INT8_DYNAMIC
    assert cost_model.select_spec(16, 16, 0) == UNQUANTIZED


def test_transposed_and_float16_layers_leave_int8_to_the_others(tmp_path):
    nodes = [
        *("z = MatMul(x, a)", "h = Tanh(z)", "a_t = Transpose(a)", "u = MatMul(h, a_t)"),
        *("half = Cast<to=10>(u)", "v = MatMul(half, b)", "w = Cast<to=1>(v)", "y = MatMul(w, c)"),
    ]
    student = load_student(tmp_path, nodes, b=np.eye(WIDTH, dtype=np.float16))
    resolver = create_selection(student, TARGET.create_latency_cost_model(64, [INT8_DYNAMIC])).resolver
    assert list_layer_specs(resolver.assign_uniform_formats(student)) == [UNQUANTIZED, UNQUANTIZED, INT8_DYNAMIC]

    expected = run_in_each_runtime(serialize_network(student), INPUTS)[0]
    for actual in run_in_each_runtime(serialize_network(quantize_uniformly(student, INPUTS, INT8_WEIGHT_ONLY)), INPUTS):
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
