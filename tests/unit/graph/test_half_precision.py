"""Half-precision matrices keep their type from the file to the export, and give the results of their float32 values."""

import gc

import numpy as np
import onnx_ir as ir
import pytest
import torch

from bench.workloads import write_onnx_graph
from swishpress.execution.student import Student
from swishpress.export.writer import export_student
from swishpress.files import File
from swishpress.graph.half_precision import HALF_PRECISION_TYPES, cast_saturating, multiply_matrix
from swishpress.graph.loading import analyze_model
from swishpress.importers.onnx_file import read_onnx
from swishpress.methods.compressor import Pruner
from swishpress.targets.cost_model import CostModel
from swishpress.targets.sessions import open_session
from tests.helpers.configs import replace_config
from tests.helpers.simulated_device import SIMULATED_DEVICE, count_device_memory, simulate_device
from tests.helpers.students import calibrate_student

WIDTH = 64
# `a` and `b` are dense layers. The other matrices are read by a lookup, a tied product, and an elementwise operator.
NODES = [
    *(f"{name}_float = Cast<to=1>({name})" for name in ("a", "b", "table", "offsets")),
    *("rows = Gather(table_float, ids)", "z = MatMul(rows, a_float)", "h = Tanh(z)"),
    *("u = Gemm<transB=1>(h, b_float)", "transposed = Transpose(table_float)", "logits = MatMul(u, transposed)"),
    *("scaled = Mul(offsets_float, offsets_float)", "picked = Gather(scaled, ids)", "y = Add(logits, picked)"),
]
INPUTS = {"ids": np.arange(4 * WIDTH) % WIDTH}


@pytest.fixture(params=HALF_PRECISION_TYPES, ids=str)
def stored_dtype(request, monkeypatch):
    replace_config(monkeypatch, "graph.half_precision", min_element_count=WIDTH)
    return request.param


@pytest.fixture
def path(tmp_path, stored_dtype):
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype(stored_dtype.numpy())
        for name in ("a", "b", "table", "offsets")
    }
    signature = f"(int64[n] ids) => (float[n,{WIDTH}] y)"
    return write_onnx_graph(tmp_path / "model.onnx", signature, NODES, weights)


@pytest.fixture
def model(path):
    return analyze_model(read_onnx(File.from_path(path), [])[0])


def prune_student(student, *, reconstruct=True):
    pruner = Pruner(calibrate_student(student, INPUTS), CostModel())
    return pruner.apply_allocation(pruner.allocate_sizes(0.7), reconstruct=reconstruct)


def test_student_and_pruned_student_keep_type_and_match_onnxruntime(path, model, stored_dtype):
    teacher = Student.from_model(model, torch.device("cpu"))
    pruned = prune_student(teacher)

    assert pruned.model.multiplications < teacher.model.multiplications
    for student, exported in ((teacher, path.read_bytes()), (pruned, export_student(pruned))):
        dtypes = {factor.dtype for weights in student.weights for factor in weights.factors}
        assert dtypes == {HALF_PRECISION_TYPES[stored_dtype]}
        (expected,) = open_session(exported, 1).run(None, INPUTS)
        np.testing.assert_allclose(student(student.build_batch(INPUTS))[0], expected, atol=1e-6)


def test_from_model_on_host_shares_memory_of_initializers(model):
    (matrix,) = Student.from_model(model, torch.device("cpu")).weights[0].factors
    assert matrix.data_ptr() == model.onnx.graph.initializers["a"].const_value.numpy().ctypes.data


def test_students_on_device_take_two_bytes_for_each_weight_with_one_tied_table(model, monkeypatch):
    with simulate_device(monkeypatch), count_device_memory() as memory:
        teacher = Student.from_model(model, SIMULATED_DEVICE)
        assert memory.live_bytes == 3 * 2 * WIDTH**2
        students = [prune_student(teacher).offload_weights(teacher), prune_student(teacher, reconstruct=False)]
        gc.collect()
        offloaded_bytes = memory.live_bytes
        # Each student has the indices of its selected inputs.
        assert offloaded_bytes <= 3 * 2 * WIDTH**2 + len(students) * 8 * WIDTH
        loaded = students[0].load_weights()
        assert memory.live_bytes - offloaded_bytes == 2 * sum(weights.weight_count for weights in loaded.weights)


def test_multiply_matrix_has_gradient_of_float32_product_and_saves_no_copy(stored_dtype):
    matrix = torch.randn(5, 3).to(HALF_PRECISION_TYPES[stored_dtype])
    inputs = torch.randn(2, 4, 5, requires_grad=True)
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved_tensors.append(tensor) or tensor, lambda x: x):
        product = multiply_matrix(inputs, matrix)

    assert [tensor.data_ptr() for tensor in saved_tensors] == [matrix.data_ptr()]
    expected = inputs @ matrix.float()
    torch.testing.assert_close(product, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value.square().sum(), inputs) for value in (product, expected)))
    torch.testing.assert_close(torch.vmap(multiply_matrix, (0, None))(inputs, matrix), expected)


def test_multiply_matrix_under_autocast_computes_in_bfloat16(stored_dtype):
    matrix = torch.randn(5, 3).to(HALF_PRECISION_TYPES[stored_dtype])
    inputs = torch.randn(4, 5, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        product = multiply_matrix(inputs, matrix)

    assert product.dtype == torch.bfloat16
    (gradients,) = torch.autograd.grad(product.sum(), inputs)
    torch.testing.assert_close(gradients, matrix.float().sum(1).expand(4, 5), atol=0.05, rtol=0.02)


def test_cast_saturating_beyond_range_gives_largest_value():
    max_value = float(ir.DataType.FLOAT16.max)
    assert cast_saturating(torch.tensor([-1e6, 1, 1e6]), torch.float16).tolist() == [-max_value, 1, max_value]
