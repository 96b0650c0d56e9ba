"""The torch predictor computes, on a simulated second device, what onnxruntime computes from a student's file."""

from dataclasses import replace

import numpy as np
import pytest

from bench.workloads import write_onnx_graph
from swishpress.execution import parity
from swishpress.execution.prediction import create_torch_predictor
from swishpress.execution.quantization import MatrixId
from swishpress.execution.runner import OnnxRunner, RunError
from swishpress.execution.student import Student
from swishpress.export.writer import export_student
from swishpress.graph.loading import load_model
from swishpress.targets import quantization_spec
from tests.helpers.simulated_device import SIMULATED_DEVICE, record_operators, simulate_device
from tests.helpers.students import quantize_to_formats

ID_COUNT = 96
WIDTH = 64
HIDDEN = ["rows = Gather(table, ids)", "scaled = Tanh(rows)", "z = MatMul(scaled, a)", "h = Tanh(z)"]
UNTIED = [*HIDDEN, "y = Add(h, rows)"]
TIED = [*HIDDEN, "transposed = Transpose(table)", "y = MatMul(h, transposed)"]
INPUTS = {"ids": np.arange(-ID_COUNT, ID_COUNT)}


@pytest.fixture
def load_teacher(tmp_path, monkeypatch):
    def load_nodes(nodes):
        rng = np.random.default_rng(0)
        weights = {"table": rng.normal(size=(ID_COUNT, WIDTH)), "a": rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH))}
        weights = {name: matrix.astype("f") for name, matrix in weights.items()}
        file = write_onnx_graph(
            tmp_path / "model.onnx", "(int64[n] ids) => (float[n,m] y)", nodes, weights
        ).read_bytes()
        model = load_model(file)
        return Student.from_model(model, SIMULATED_DEVICE), OnnxRunner(file, model.signature, model.head_names)

    with simulate_device(monkeypatch):
        yield load_nodes


@pytest.mark.parametrize(
    ("nodes", "table_format", "layer_format"),
    [
        (UNTIED, "FLOAT16", "FLOAT16"),
        (UNTIED, "INT8_SINGLE_SCALE", "UNQUANTIZED"),
        (UNTIED, "INT4_WEIGHT_ONLY", "INT8_WEIGHT_ONLY"),
        (UNTIED, "UNQUANTIZED", "INT8_BLOCKWISE"),
        (TIED, "INT8_DYNAMIC", "INT8_SYMMETRIC"),
        (TIED, "INT4_BLOCKWISE", "INT4_BLOCKWISE"),
    ],
)
def test_create_torch_predictor_simulates_error_of_formats(load_teacher, nodes, table_format, layer_format):
    teacher, runner = load_teacher(nodes)
    formats = {
        MatrixId("table"): getattr(quantization_spec, table_format),
        MatrixId("z"): getattr(quantization_spec, layer_format),
    }
    student = quantize_to_formats(teacher, INPUTS, formats)

    with record_operators() as log:
        actual = create_torch_predictor(student)(INPUTS, None)["y"]

    assert log.bytes_to_host == actual.nbytes
    expected = runner.create_for_file(export_student(student))(INPUTS)["y"]
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(runner(INPUTS)["y"] - expected)


def test_create_torch_predictor_widens_low_rank_table(load_teacher):
    teacher, runner = load_teacher(UNTIED)
    formats = {MatrixId("table"): replace(quantization_spec.INT4_WEIGHT_ONLY, rank=8)}
    student = quantize_to_formats(teacher, INPUTS, formats)
    expected = runner.create_for_file(export_student(student))(INPUTS)["y"]
    np.testing.assert_allclose(create_torch_predictor(student)(INPUTS, None)["y"], expected, atol=0.01)


def test_create_torch_predictor_with_float16_product_is_none(load_teacher):
    teacher, _ = load_teacher(UNTIED)
    student = quantize_to_formats(teacher, INPUTS, {MatrixId("z"): quantization_spec.FLOAT16_PRODUCT})
    assert create_torch_predictor(student) is None


def test_create_torch_predictor_with_unsupported_operator_after_lookup_is_none(load_teacher):
    teacher, _ = load_teacher([node.replace("Tanh(rows)", "Atan(rows)") for node in UNTIED])
    assert create_torch_predictor(teacher) is None


def test_create_verified_predictor_with_invalid_id_raises_error_of_onnxruntime(load_teacher):
    predictor = parity.create_verified_predictor(*load_teacher(TIED), INPUTS)
    with pytest.raises(RunError, match=f"idx={ID_COUNT}"):
        predictor({"ids": np.array([0, ID_COUNT])}, None)


def test_create_verified_predictor_that_differs_from_onnxruntime_is_none(load_teacher):
    teacher, _ = load_teacher(UNTIED)
    _, other_runner = load_teacher([node.replace("Tanh(rows)", "Sigmoid(rows)") for node in UNTIED])
    assert parity.create_verified_predictor(teacher, other_runner, INPUTS) is None
