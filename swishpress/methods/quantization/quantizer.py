"""Round a student's weights to the formats that were chosen for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from swishpress.execution.activations import LayerwiseExecutor
from swishpress.execution.batches import Batch
from swishpress.execution.quantization import (
    MatrixId,
    Quantization,
    QuantizationGrid,
    QuantizedMatrix,
    list_matrix_shapes,
)
from swishpress.execution.student import Student
from swishpress.graph.analysis.embeddings import EmbeddingTable
from swishpress.graph.layer import DenseLayer
from swishpress.methods.linear_algebra import replace_non_finite
from swishpress.methods.quantization.gptq import round_by_gptq
from swishpress.methods.quantization.grid import MatrixStatistics, refine_grid, select_grid
from swishpress.methods.quantization.tables import TableQuantizer
from swishpress.targets.quantization_spec import QuantizationSpec


@dataclass(frozen=True)
class _MatrixGroup:
    """Matrices that are rounded as one, side by side in `statistics`, so that they have the same input scales."""

    spec: QuantizationSpec
    output_sizes: dict[MatrixId, int]
    statistics: MatrixStatistics

    def split_matrix(self, matrix: QuantizedMatrix) -> dict[MatrixId, QuantizedMatrix]:
        if len(self.output_sizes) == 1:
            return dict.fromkeys(self.output_sizes, matrix)
        sizes = list(self.output_sizes.values())
        parts = zip(self.output_sizes, matrix.grid.scales.split(sizes, 1), matrix.levels.split(sizes, 1), strict=True)
        return {
            matrix_id: QuantizedMatrix(replace(matrix.grid, scales=scales), levels)
            for matrix_id, scales, levels in parts
        }


def quantize_student(student: Student, batches: Sequence[Batch], tables: TableQuantizer) -> Student:
    """Return `student` in its `formats`, rounded on the calibration `batches`."""
    matrices: dict[MatrixId, QuantizedMatrix] = {}
    for group in _iter_matrix_groups(student, batches):
        statistics = group.statistics
        grid = refine_grid(statistics.matrix, select_grid(statistics, group.spec), statistics.input_energies)
        matrices |= group.split_matrix(round_by_gptq(statistics.matrix, grid, statistics.inputs))
    for matrix_id, table in _iter_integer_tables(student, tables):
        matrices[matrix_id] = tables.quantize_table(table, student.formats[matrix_id])
    return _add_quantization(student, matrices)


def simulate_formats(student: Student, batches: Sequence[Batch] | None, tables: TableQuantizer) -> Student:
    """Return a student whose file has the size and latency of `quantize_student`'s, and arbitrary weights.

    Without `batches`, no weight is read, and every matrix is assumed to get input scales.
    """
    matrices = {}
    if batches is None:
        for layer in student.model.layers:
            for matrix_id, shape in list_matrix_shapes(layer).items():
                if _is_integer(student, matrix_id):
                    matrices[matrix_id] = _create_placeholder(student.formats[matrix_id], shape)
    else:
        for group in _iter_matrix_groups(student, batches):
            levels = torch.zeros_like(group.statistics.matrix, dtype=torch.int8)
            matrices |= group.split_matrix(QuantizedMatrix(select_grid(group.statistics, group.spec), levels))
    for matrix_id, table in _iter_integer_tables(student, tables):
        matrices[matrix_id] = tables.create_placeholder(table, student.formats[matrix_id])
    return _add_quantization(student, matrices)


def _iter_integer_tables(student: Student, tables: TableQuantizer) -> Iterator[tuple[MatrixId, EmbeddingTable]]:
    for table in tables.list_tables(student) if student.formats else []:
        if _is_integer(student, MatrixId(table.name)):
            yield MatrixId(table.name), table


def _add_quantization(student: Student, matrices: dict[MatrixId, QuantizedMatrix]) -> Student:
    # A layer that the heads do not depend on has no calibration inputs, and stays as it is.
    formats = {
        matrix_id: spec for matrix_id, spec in student.formats.items() if matrix_id in matrices or not spec.is_integer
    }
    return student.replace_quantization(Quantization(formats, matrices))


def _is_integer(student: Student, matrix_id: MatrixId) -> bool:
    return matrix_id in student.formats and student.formats[matrix_id].is_integer


def _iter_matrix_groups(student: Student, batches: Sequence[Batch]) -> Iterator[_MatrixGroup]:
    """Yield the matrices that have an integer format, with the inputs of each layer's first use."""
    layers = student.model.layers
    pending = {
        matrix_id: factor
        for index in student.interpreter.layer_order
        for matrix_id, factor in zip(list_matrix_shapes(layers[index]), student.weights[index].factors, strict=True)
        if _is_integer(student, matrix_id)
    }
    executor = LayerwiseExecutor(student, batches) if pending else None
    while executor and pending and (index := executor.layer_index) is not None:
        weights = student.weights[index]
        for matrix_id in filter(pending.__contains__, list_matrix_shapes(layers[index])):
            inputs: Tensor = replace_non_finite(executor.get_inputs().float())
            if matrix_id.factor_index:
                inputs = inputs @ weights.factors[0].float()
            sibling_ids = _list_siblings(student, layers[index], matrix_id)
            factors = {sibling_id: pending.pop(sibling_id) for sibling_id in sibling_ids if sibling_id in pending}
            output_sizes = {sibling_id: factor.shape[1] for sibling_id, factor in factors.items()}
            statistics = MatrixStatistics(torch.cat(list(factors.values()), 1).float().contiguous(), inputs)
            yield _MatrixGroup(student.formats[matrix_id], output_sizes, statistics)
        executor.apply_layer(weights)


def _list_siblings(student: Student, layer: DenseLayer, matrix_id: MatrixId) -> list[MatrixId]:
    """Return the matrices, such as a query, key and value projection, whose inputs a call scales and rounds once."""
    spec = student.formats[matrix_id]
    if matrix_id.factor_index or not spec.quantizes_activations:
        return [matrix_id]
    matrix_ids = (MatrixId(other.key) for other in student.model.layers if other.uses[0].input is layer.uses[0].input)
    return [other_id for other_id in matrix_ids if student.formats.get(other_id) == spec]


def _create_placeholder(spec: QuantizationSpec, shape: tuple[int, int]) -> QuantizedMatrix:
    input_size, output_size = shape
    if spec.has_single_scale:
        grid = QuantizationGrid(spec, torch.ones(1, 1, dtype=torch.float16))
    else:
        scales = torch.ones(input_size // (spec.block_size or input_size), output_size, dtype=torch.float16)
        grid = QuantizationGrid(spec, scales, torch.ones(input_size, dtype=torch.float16))
    return QuantizedMatrix(grid, torch.zeros(shape, dtype=torch.int8))
