"""Embedding tables, alone and tied to the output layer."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from bench.workloads import write_onnx_graph
from swishpress.execution.quantization import MatrixId
from swishpress.execution.student import Student
from swishpress.graph.analysis.embeddings import find_embedding_tables
from swishpress.graph.analysis.size import compute_model_size
from swishpress.graph.loading import load_model
from swishpress.methods.quantization.gptq import round_to_nearest
from swishpress.methods.quantization.quantizer import simulate_formats
from swishpress.targets import quantization_spec
from tests.helpers.jobs import list_optimized_operators
from tests.helpers.students import create_table_quantizer, quantize_to_formats, run_in_each_runtime
from tests.helpers.training import serialize_network

ID_COUNT = 2000
LOOKUP = ["rows = Gather(table, ids)", "z = MatMul(rows, a)", "h = Tanh(z)"]
UNTIED = [*LOOKUP, "y = Add(h, rows)"]
TIED = [*LOOKUP, "transposed = Transpose(table)", "y = MatMul(h, transposed)"]
# The calibration rows have only the first 100 ids.
INPUTS = {"ids": np.random.default_rng(1).integers(100, size=(128, 4))}
UNSEEN_INPUTS = {"ids": np.arange(100, 400).reshape(-1, 4)}
# Each format's largest relative error, and its bytes for a weight.
LIMITS = {
    "FLOAT16": (0.001, 2),
    "INT8_WEIGHT_ONLY": (0.012, 1),
    "INT8_SINGLE_SCALE": (0.025, 1),
    "INT4_WEIGHT_ONLY": (0.12, 0.5),
    "INT8_DYNAMIC": (0.025, 1),
    "INT8_BLOCKWISE": (0.015, 1),
    "INT4_BLOCKWISE": (0.17, 0.5),
}
UNTIED_NAMES = ["FLOAT16", "INT8_WEIGHT_ONLY", "INT8_SINGLE_SCALE", "INT4_WEIGHT_ONLY"]
TIED_NAMES = [name for name in LIMITS if name != "INT4_WEIGHT_ONLY"]


def load_student(tmp_path, nodes, width=64, signature="(int64[n,4] ids) => (float[n,4,m] y)", **weights):
    rng = np.random.default_rng(0)
    weights.setdefault("table", rng.normal(size=(ID_COUNT, width)).astype("f"))
    weights["a"] = rng.normal(0, 0.5 * width**-0.5, (width, width)).astype("f")
    file = write_onnx_graph(tmp_path / "model.onnx", signature, nodes, weights).read_bytes()
    return Student.from_model(load_model(file), torch.device("cpu")), file


def quantize_table(student, name, rank=None):
    formats = {MatrixId("table"): replace(getattr(quantization_spec, name), rank=rank)}
    return quantize_to_formats(student, INPUTS, formats)


def export_table(student, name, rank=None):
    return serialize_network(quantize_table(student, name, rank))


def create_low_rank_table():
    """The ids of `INPUTS` span 4 directions, and the others 4 more. Id 0 is padding."""
    rng = np.random.default_rng(0)
    coefficients = rng.normal(size=(ID_COUNT, 8))
    coefficients[:100, 4:] = 0
    coefficients[0] = 0
    return (coefficients @ rng.normal(size=(8, 64)) / 3).astype("f")


@pytest.mark.parametrize(
    ("nodes", "name"), [*((UNTIED, name) for name in UNTIED_NAMES), *((TIED, name) for name in TIED_NAMES)]
)
def test_table_is_stored_once_and_keeps_vectors_of_unseen_ids_in_every_runtime(tmp_path, nodes, name):
    # An odd width leaves half a byte of each packed row unused.
    width = 64 if "BLOCKWISE" in name else 65
    student, original = load_student(tmp_path, nodes, width)
    file = export_table(student, name)

    onnx.checker.check_model(file, full_check=True)
    max_error, bytes_per_weight = LIMITS[name]
    assert len(file) - 4 * width**2 < 1.25 * bytes_per_weight * width * ID_COUNT
    size = compute_model_size(load_model(file))
    original_size = compute_model_size(student.model)
    assert size.multiplications == original_size.multiplications
    assert original_size.parameters <= size.parameters < 1.05 * original_size.parameters
    expected = run_in_each_runtime(original, UNSEEN_INPUTS)[0]
    for actual in run_in_each_runtime(file, UNSEEN_INPUTS):
        assert 0 < np.linalg.norm(actual - expected) < max_error * np.linalg.norm(expected)


@pytest.mark.parametrize("name", UNTIED_NAMES)
def test_untied_table_is_not_widened_when_loaded(tmp_path, name):
    file = export_table(load_student(tmp_path, UNTIED)[0], name)
    list_optimized_operators(file, tmp_path)
    assert (tmp_path / "optimized.onnx").stat().st_size < 1.05 * len(file)


@pytest.mark.parametrize(
    ("name", "operator"), [("INT8_DYNAMIC", "MatMulIntegerToFloat"), ("INT4_BLOCKWISE", "MatMulNBits")]
)
def test_tied_table_is_multiplied_in_integers(tmp_path, name, operator):
    operators = list_optimized_operators(export_table(load_student(tmp_path, TIED)[0], name), tmp_path)
    assert operator in operators
    assert {"Transpose", "DequantizeLinear"}.isdisjoint(operators)


def test_table_with_rows_of_different_magnitudes_keeps_each_row(tmp_path):
    rng = np.random.default_rng(0)
    table = (rng.normal(size=(ID_COUNT, 64)) * 10 ** rng.uniform(-3, 1, (ID_COUNT, 1))).astype("f")
    table[0] = 0
    student, _ = load_student(tmp_path, UNTIED, table=table)
    tables = create_table_quantizer(student, INPUTS)
    rounded = tables.quantize_table(*tables.list_tables(student), quantization_spec.INT8_WEIGHT_ONLY)
    errors = np.linalg.norm(rounded.dequantize_matrix().T.numpy() - table, axis=1)
    assert (errors <= 0.02 * np.linalg.norm(table, axis=1)).all()


@pytest.mark.parametrize(
    ("nodes", "name", "rank"),
    [(UNTIED, "INT4_WEIGHT_ONLY", None), (UNTIED, "INT4_WEIGHT_ONLY", 40), (TIED, "INT8_WEIGHT_ONLY", None)],
)
def test_estimate_error_predicts_measured_loss(tmp_path, nodes, name, rank):
    student, original = load_student(tmp_path, nodes)
    tables = create_table_quantizer(student, INPUTS, tolerance=0.1)
    predicted = tables.estimate_error(
        *tables.list_tables(student), replace(getattr(quantization_spec, name), rank=rank)
    )
    expected, actual = (run_in_each_runtime(file, INPUTS)[0] for file in (original, export_table(student, name, rank)))
    measured = np.square((actual - expected) / 0.1).sum() / len(expected)
    assert predicted / 2 < measured < 1.5 * predicted


@pytest.mark.parametrize(("name", "max_error"), [("INT8_DYNAMIC", 0.03), ("INT4_BLOCKWISE", 0.3)])
def test_tied_table_with_outlying_input_keeps_outputs_in_every_runtime(tmp_path, name, max_error):
    """As in GPT-2, one input of the output layer is huge, and adds nearly the same value to every logit."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(ID_COUNT, 64)).astype("f")
    table[:, 0] = rng.normal(0.01, 0.001, ID_COUNT)
    nodes = [*LOOKUP, "shifted = Add(h, offset)", "transposed = Transpose(table)", "y = MatMul(shifted, transposed)"]
    student, original = load_student(tmp_path, nodes, table=table, offset=np.float32([200] + [0] * 63))
    expected = run_in_each_runtime(original, UNSEEN_INPUTS)[0]
    for actual in run_in_each_runtime(export_table(student, name), UNSEEN_INPUTS):
        assert np.linalg.norm(actual - expected) < max_error * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["INT8_WEIGHT_ONLY", "INT4_WEIGHT_ONLY"])
def test_table_with_outlying_column_keeps_other_columns_in_every_runtime(tmp_path, name):
    column_scales = np.float32([300] + [1] * 63)
    table = np.random.default_rng(0).normal(size=(ID_COUNT, 64)).astype("f") * column_scales
    nodes = ["raw = Gather(table, ids)", "rows = Div(raw, column_scales)", *UNTIED[1:]]
    student, original = load_student(tmp_path, nodes, table=table, column_scales=column_scales)
    expected = run_in_each_runtime(original, UNSEEN_INPUTS)[0]
    for actual in run_in_each_runtime(export_table(student, name), UNSEEN_INPUTS):
        assert np.linalg.norm(actual - expected) < LIMITS[name][0] * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["INT8_WEIGHT_ONLY", "INT4_WEIGHT_ONLY"])
def test_low_rank_table_keeps_vectors_of_unseen_ids_in_every_runtime(tmp_path, name):
    student, original = load_student(tmp_path, UNTIED, table=create_low_rank_table())
    quantized = quantize_table(student, name, rank=8)
    file = serialize_network(quantized)

    onnx.checker.check_model(file, full_check=True)
    max_error, bytes_per_weight = LIMITS[name]
    assert len(file) - 4 * 64**2 < 1.25 * (8 * bytes_per_weight + 2) * ID_COUNT
    assert len(serialize_network(simulate_formats(quantized, None, create_table_quantizer(student, INPUTS)))) == len(
        file
    )
    list_optimized_operators(file, tmp_path)
    assert (tmp_path / "optimized.onnx").stat().st_size < 1.1 * len(file)
    expected = run_in_each_runtime(original, UNSEEN_INPUTS)[0]
    for actual in run_in_each_runtime(file, UNSEEN_INPUTS):
        assert 0 < np.linalg.norm(actual - expected) < max_error * np.linalg.norm(expected)
    assert not quantized.quantization.matrices[MatrixId("table")].dequantize_matrix()[:, 0].any()


def test_low_rank_table_keeps_directions_that_outputs_read(tmp_path):
    projection = np.random.default_rng(3).normal(size=(64, 8)).astype("f")
    student, original = load_student(tmp_path, ["rows = Gather(table, ids)", "y = MatMul(rows, b)"], b=projection)
    files = (original, export_table(student, "INT8_WEIGHT_ONLY", rank=8))
    expected, actual = (run_in_each_runtime(file, UNSEEN_INPUTS)[0] for file in files)
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def test_quantize_table_moves_error_into_directions_that_outputs_ignore(tmp_path):
    projection = np.random.default_rng(3).normal(size=(64, 8)).astype("f")
    student, _ = load_student(tmp_path, ["rows = Gather(table, ids)", "y = MatMul(rows, b)"], b=projection)
    tables = create_table_quantizer(student, INPUTS)
    (table,) = tables.list_tables(student)
    matrix = student.model.constants[table.value].T
    rounded = tables.quantize_table(table, quantization_spec.INT4_WEIGHT_ONLY)
    error, nearest_error = (
        np.linalg.norm((entry.dequantize_matrix() - matrix).T.numpy()[100:] @ projection)
        for entry in (rounded, round_to_nearest(matrix, rounded.grid))
    )
    assert error < nearest_error / 2


def test_has_gradient_for_table_that_only_selects_is_false(tmp_path):
    nodes = [*LOOKUP, "flags = Gather(gates, ids)", "is_open = Greater(flags, zero)", "y = Where(is_open, h, rows)"]
    gates = np.random.default_rng(2).normal(size=(ID_COUNT, 64)).astype("f")
    student, _ = load_student(tmp_path, nodes, gates=gates, zero=np.float32(0))
    tables = create_table_quantizer(student, INPUTS)
    has_gradient = {table.name: tables.has_gradient(table) for table in tables.list_tables(student)}
    assert has_gradient == {"gates": False, "table": True}


def test_find_embedding_tables_skips_table_with_another_consumer(tmp_path):
    student, _ = load_student(tmp_path, [*LOOKUP, "mean = ReduceMean<axes=[0]>(table)", "y = Add(h, mean)"])
    assert find_embedding_tables(student.model) == []
