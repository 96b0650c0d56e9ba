"""Compute the outputs of a student's file in torch, so that a large model is validated on its GPU.

The embedding runs there too, and only reduced outputs are copied to the host. Every integer format is simulated.
"""

import math
from dataclasses import replace

from torch import Tensor

from swishpress.execution.quantization import (
    MAX_ACTIVATION_LEVEL,
    MIN_SCALE,
    MatrixId,
    QuantizedMatrix,
    should_store_in_float16,
)
from swishpress.execution.runner import MASK_MAGNITUDE, Predictor, collect_outputs
from swishpress.execution.student import Student
from swishpress.execution.table_uses import TableUse, create_table_interpreter, list_table_uses
from swishpress.graph.analysis.embeddings import find_embedding_tables
from swishpress.graph.half_precision import cast_half_to_float, is_half_precision, multiply_matrix
from swishpress.graph.signature import Inputs, count_rows
from swishpress.targets.quantization_spec import FLOAT16, FLOAT16_PRODUCT, WeightFormat


def create_torch_predictor(student: Student) -> Predictor | None:
    """Return None unless torch computes every evaluated output. The predictor raises `IndexError` for an invalid id.

    A student with float16 products has none: only the serving device's own kernels show their overflows.
    """
    model = student.model
    if model.decisions or model.signature.fixed_batch_size or student.interpreter.layers_only:
        return None
    if FLOAT16_PRODUCT in student.quantization.formats.values():
        return None
    uses = list_table_uses(find_embedding_tables(model))
    interpreter = create_table_interpreter(student, uses)
    if interpreter.outputs != model.heads:
        return None
    student = _round_blockwise_inputs(student)
    bound = MASK_MAGNITUDE if model.masks_with_infinity else math.inf

    def apply_layer(layer_index: int, inputs: Tensor) -> Tensor:
        if layer_index < len(student.weights):
            return student.apply_layer(layer_index, inputs)
        return _apply_table(student, uses[layer_index - len(student.weights)], inputs)

    def run_feed(feed: Inputs) -> list[Tensor]:
        batch = interpreter.batch_builder.build_batch_from_feeds([feed], count_rows(feed))
        return [output.clamp(-bound, bound) for output in interpreter.run_graph(batch, apply_layer)]

    return lambda inputs, baseline: collect_outputs(run_feed, model.head_names, model.signature, inputs, baseline)


class _BlockwiseKernel(QuantizedMatrix):
    """Also rounds each block of inputs to 8 bits, as onnxruntime's CPU kernel does."""

    def __call__(self, inputs: Tensor) -> Tensor:
        grid = self.grid
        if grid.input_scales is not None:
            inputs = inputs * grid.input_scales
        blocks = inputs.reshape(*inputs.shape[:-1], len(grid.scales), inputs.shape[-1] // len(grid.scales))
        steps = (blocks.abs().amax(-1, keepdim=True) + MIN_SCALE) / MAX_ACTIVATION_LEVEL
        rounded = ((blocks / steps).round() * steps).flatten(-2)
        return QuantizedMatrix(replace(grid, input_scales=None), self.levels)(rounded)


def _round_blockwise_inputs(student: Student) -> Student:
    matrices = dict(student.quantization.matrices)
    for matrix_id, matrix in matrices.items():
        if matrix.grid.spec.weight_format is WeightFormat.BLOCKWISE:
            matrices[matrix_id] = _BlockwiseKernel(matrix.grid, matrix.levels)
    return student.replace_quantization(replace(student.quantization, matrices=matrices))


def _apply_table(student: Student, use: TableUse, inputs: Tensor) -> Tensor:
    matrix_id = MatrixId(use.table.name)
    if use.is_lookup:
        _require_valid_ids(inputs, id_count=use.table.shape[1])
    if quantized := student.quantization.matrices.get(matrix_id):
        return _gather_quantized(quantized, inputs.long()) if use.is_lookup else quantized(inputs)
    rows = student.interpreter.device_constants.load_tensor(student.model.constants[use.table.value])
    is_narrowed = student.quantization.get_spec(matrix_id) == FLOAT16 and not is_half_precision(rows)
    if is_narrowed and should_store_in_float16(rows):
        rows = rows.half().to(rows)
    return cast_half_to_float(rows[inputs.long()]) if use.is_lookup else multiply_matrix(inputs, rows.T)


def _require_valid_ids(ids: Tensor, id_count: int) -> None:
    """On CUDA, an index that is out of range fails an assertion, after which the device is unusable."""
    if ((ids < -id_count) | (ids >= id_count)).any():
        raise IndexError(f"An id is outside a table of {id_count} rows.")


def _gather_quantized(table: QuantizedMatrix, ids: Tensor) -> Tensor:
    """Only the columns `ids` of `table` are dequantized."""
    id_count = table.levels.shape[1]
    indices = ids.flatten()
    grid = replace(table.grid, scales=table.grid.scales.expand(-1, id_count)[:, indices])
    columns = replace(table, grid=grid, levels=table.levels[:, indices]).dequantize_matrix()
    return columns.T.reshape(*ids.shape, len(columns))
