"""The contract of every method and weight format: the exported file computes in onnxruntime what the student does."""

from typing import get_args

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from bench.workloads import write_onnx_graph
from swishpress.api.report import Precision
from swishpress.execution.student import Student
from swishpress.export.precision import format_precision, parse_precision
from swishpress.export.writer import export_student
from swishpress.graph.analysis.size import compute_model_size
from swishpress.graph.loading import load_model
from swishpress.methods.compressor import Compressor, Pruner
from swishpress.methods.factorization import Factorizer
from swishpress.methods.low_rank import LowRankFactorization
from swishpress.methods.pruning.blocks import BlockPruning
from swishpress.methods.pruning.channels import ChannelPruning
from swishpress.targets.cost_model import CostModel
from swishpress.targets.cpu import CpuTarget
from swishpress.targets.cuda import CudaTarget
from swishpress.targets.quantization_spec import BLOCKWISE_OPSET, INT4_WEIGHT_ONLY, UNQUANTIZED, WeightFormat
from tests.helpers.assertions import describe_model_interface
from tests.helpers.students import calibrate_student, quantize_uniformly

WIDTH = 64
# A plain chain, two residual blocks, and an output layer.
NODES = [
    *("z0 = Gemm(x, w0, b0)", "h0 = Tanh(z0)", "z1 = Gemm(h0, w1, b1)", "h1 = Tanh(z1)", "s0 = Gemm(h1, w2, b2)"),
    *("p = MatMul(s0, w3)", "z3 = Add(p, b3)", "h3 = Tanh(z3)", "z4 = Gemm(h3, w4, b4)", "s1 = Add(s0, z4)"),
    *("z5 = MatMul(s1, w5)", "h5 = Tanh(z5)", "z6 = MatMul(h5, w6)", "s2 = Add(s1, z6)", "y = Gemm(s2, w7, b7)"),
]
PRUNING_METHODS = {
    "rank": lambda calibration: LowRankFactorization(Factorizer(calibration), CostModel()),
    "width": lambda calibration: ChannelPruning(calibration, CostModel()),
    "blocks": BlockPruning,
}
DENSE_SPECS = [spec for spec in CpuTarget.quantization_specs if spec != INT4_WEIGHT_ONLY]
# The first input is an outlier, which is the case that input scales are for.
INPUT_SCALES = np.array([50] + [1] * (WIDTH - 1), "f")
INPUTS = {"x": np.random.default_rng(1).normal(size=(400, WIDTH)).astype("f") * INPUT_SCALES}


@pytest.fixture(params=[11, 17], ids="opset{}".format)
def original(request, tmp_path):
    rng = np.random.default_rng(0)
    weights = {f"w{index}": rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype("f") for index in range(8)}
    weights |= {f"b{index}": rng.normal(0, 0.1, WIDTH).astype("f") for index in (0, 1, 2, 3, 4, 7)}
    weights["w0"] /= INPUT_SCALES[:, None]
    signature = f"(float[n,{WIDTH}] x) => (float[n,{WIDTH}] y)"
    return write_onnx_graph(tmp_path / "model.onnx", signature, NODES, weights, request.param).read_bytes()


@pytest.fixture
def calibration(original):
    return calibrate_student(Student.from_model(load_model(original), torch.device("cpu")), INPUTS)


def run_student(student):
    return student(student.build_batch(INPUTS))[0].numpy()


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def assert_export_matches(student, original):
    """Return the exported file, after checking it with and without onnxruntime's optimizations."""
    file = bytes(export_student(student))
    onnx.checker.check_model(file, full_check=True)
    is_blockwise = any(spec.block_size for spec in student.formats.values())
    expected_interface = describe_model_interface(original)
    if is_blockwise:
        expected_interface[2][""] = BLOCKWISE_OPSET
    assert describe_model_interface(file) == expected_interface
    assert compute_model_size(load_model(file)).multiplications == student.model.multiplications
    expected = run_student(student)
    # Rounding at the edge of an INT8 step is not simulated. It must be small beside the quantization error itself,
    # which an unquantized student would show.
    quantization_error = compute_rms(expected - run_student(student.replace_weights(student.weights)))
    levels = onnxruntime.GraphOptimizationLevel
    for level in (levels.ORT_DISABLE_ALL, levels.ORT_ENABLE_ALL):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level
        (actual,) = onnxruntime.InferenceSession(file, options).run(None, INPUTS)
        # The optimized blockwise kernel also rounds its inputs to 8 bits.
        kernel_error = 0.02 if is_blockwise and level == levels.ORT_ENABLE_ALL else 1e-5
        assert compute_rms(actual - expected) < kernel_error * expected.std() + 0.2 * quantization_error
    return file


@pytest.mark.parametrize("name", PRUNING_METHODS)
def test_pruning_method_alone_meets_cost_and_exports_what_student_computes(name, calibration, original):
    pruner = Pruner(calibration, CostModel())
    allocation = Compressor(calibration, CostModel(), [PRUNING_METHODS[name](calibration)]).allocate_sizes(0.8)
    assert allocation.keys() < pruner.error_curves.keys()

    student = pruner.apply_allocation(allocation)

    assert student.model.multiplications <= 0.8 * calibration.student.model.multiplications
    assert_export_matches(student, original)


def test_remove_layer_exports_what_student_computes(calibration, original):
    pruner = Pruner(calibration, CostModel())
    student = pruner.remove_layer(min(pruner.removable_layers))
    assert len(student.weights) == len(calibration.student.weights) - 1
    assert_export_matches(student, original)


@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.parametrize("spec", DENSE_SPECS, ids=format_precision)
def test_weight_format_exports_what_student_computes(spec, is_pruned, calibration, original):
    if is_pruned:
        pruner = Pruner(calibration, CostModel())
        calibration = calibrate_student(pruner.apply_allocation(pruner.allocate_sizes(0.7)), INPUTS)

    student = quantize_uniformly(calibration.student, INPUTS, spec)

    assert any(spec in config.quantization for config in student.layer_configs.values())
    file = assert_export_matches(student, original)
    assert (len(file) < len(export_student(calibration.student))) == (spec != UNQUANTIZED)


def test_targets_cover_every_weight_format_and_precision_round_trips():
    specs = (*CpuTarget.quantization_specs, *CudaTarget.quantization_specs)
    assert {spec.weight_format for spec in specs} == set(WeightFormat)
    assert {format_precision(spec) for spec in specs} == set(get_args(Precision))
    assert [format_precision(parse_precision(precision)) for precision in get_args(Precision)] == list(
        get_args(Precision)
    )


def test_pruning_step_leaves_no_weights_in_graph_and_keeps_layer_keys(calibration):
    pruner = Pruner(calibration, CostModel())
    student = pruner.apply_allocation(pruner.allocate_sizes(0.3))

    initializers = student.model.onnx.graph.initializers.values()
    assert not [value.name for value in initializers if value.const_value is not None and len(value.shape) > 1]
    parent_keys = list(calibration.student.layer_configs)
    assert list(student.layer_configs) == [key for key in parent_keys if key in student.layer_configs]
    assert [layer.shape for layer in student.model.layers] == [weights.shape for weights in student.weights]


@pytest.mark.parametrize("spec", DENSE_SPECS, ids=format_precision)
def test_load_descendant_exports_file_of_same_size(spec, calibration):
    """A candidate that met `max_bytes` must still meet it after a checkpoint."""
    pruner = Pruner(calibration, CostModel())
    student = pruner.apply_allocation(pruner.allocate_sizes(0.7))

    restored = calibration.student.load_descendant(load_model(export_student(student)).onnx)

    expected, actual = (export_student(quantize_uniformly(source, INPUTS, spec)) for source in (student, restored))
    assert len(actual) == len(expected)
