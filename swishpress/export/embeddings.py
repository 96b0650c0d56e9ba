"""Store an embedding table in fewer bits. Only the rows that a call looks up are widened to floating point."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from swishpress.execution.quantization import QuantizedMatrix
from swishpress.export.encoders.base import MatrixSource, add_cast
from swishpress.export.encoders.float16 import Float16Encoder
from swishpress.export.encoders.integer import IntegerEncoder
from swishpress.graph.editing import GraphEditor
from swishpress.graph.signature import Array

# Adds the nodes that map ids to their vectors, in float32.
LookupWriter = Callable[[ir.Value], ir.Value]
# A byte holds two 4-bit levels, each offset to be unsigned.
_NIBBLE_LEVEL_COUNT = 16
_NIBBLE_OFFSET = 8


def create_lookup_writer(editor: GraphEditor, opset: int, name: str, quantized: QuantizedMatrix) -> LookupWriter:
    """Store a table that only lookups read, with one row for each id."""
    levels = quantized.levels.T.cpu().numpy()
    is_packed = quantized.grid.spec.weight_bits == 4
    stored_levels = editor.add_constant(np.ascontiguousarray(_pack_nibbles(levels) if is_packed else levels), name)
    scales = np.ascontiguousarray(quantized.grid.scales.T.cpu().numpy())
    has_single_scale = quantized.grid.spec.has_single_scale
    stored_scales = editor.add_constant(scales.reshape(()).astype(np.float32) if has_single_scale else scales, "scale")

    scale_columns = _create_column_scaler(editor, quantized)
    basis = None
    if quantized.basis is not None:
        source = MatrixSource(f"{name}.basis", quantized.basis, ir.DataType.FLOAT, ir.DataType.FLOAT)
        basis = Float16Encoder(editor, opset, source)

    def add_lookup(ids: ir.Value) -> ir.Value:
        rows = _add_float_gather(editor, stored_levels, ids)
        if is_packed:
            rows = _add_unpacking(editor, rows, levels.shape[1])
        row_scales = stored_scales if has_single_scale else _add_float_gather(editor, stored_scales, ids)
        rows = scale_columns(editor.add_op("Mul", rows, row_scales))
        return basis.add_product(rows) if basis else rows

    return add_lookup


def create_tied_lookup_writer(editor: GraphEditor, encoder: IntegerEncoder, quantized: QuantizedMatrix) -> LookupWriter:
    """Read the output layer's initializers, which runtimes transpose once, when they load the file."""
    width, id_count = quantized.levels.shape
    levels = add_cast(editor, encoder.stored_levels, encoder.stored_levels.dtype, ir.DataType.INT8)
    levels = editor.add_op("Transpose", levels, perm=[1, 0])
    scales = add_cast(editor, encoder.stored_scales, encoder.stored_scales.dtype, ir.DataType.FLOAT)
    has_single_scale = quantized.grid.spec.has_single_scale
    shape = [1] if has_single_scale else [-1, id_count]
    scales = editor.add_op("Reshape", scales, editor.add_constant(np.array(shape, np.int64), "shape"))
    if not has_single_scale:
        scales = editor.add_op("Transpose", scales, perm=[1, 0])
    scale_columns = _create_column_scaler(editor, quantized)

    def add_lookup(ids: ir.Value) -> ir.Value:
        row_scales = scales if has_single_scale else editor.add_op("Gather", scales, ids)
        if block_size := quantized.grid.spec.block_size:
            block_indices = editor.add_constant(np.arange(width, dtype=np.int32) // block_size, "blocks")
            row_scales = editor.add_op("Gather", row_scales, block_indices, axis=-1)
        return scale_columns(editor.add_op("Mul", _add_float_gather(editor, levels, ids), row_scales))

    return add_lookup


def _create_column_scaler(editor: GraphEditor, quantized: QuantizedMatrix) -> Callable[[ir.Value], ir.Value]:
    """Return a function that multiplies looked-up vectors by the grid's input scales, if it has any."""
    if quantized.grid.input_scales is None:
        return lambda rows: rows
    stored = editor.add_constant(quantized.grid.input_scales.cpu().numpy(), "column_scale")
    scales = add_cast(editor, stored, stored.dtype, ir.DataType.FLOAT)
    return lambda rows: editor.add_op("Mul", rows, scales)


def _add_float_gather(editor: GraphEditor, table: ir.Value, ids: ir.Value) -> ir.Value:
    return add_cast(editor, editor.add_op("Gather", table, ids), table.dtype, ir.DataType.FLOAT)


def _pack_nibbles(levels: Array) -> Array:
    """Byte i of a row holds element i of its first half in the low bits, and of its second half in the high bits."""
    padded = np.pad((levels + _NIBBLE_OFFSET).astype(np.uint8), [(0, 0), (0, levels.shape[1] % 2)])
    low, high = np.split(padded, 2, axis=1)
    return np.asarray(low + _NIBBLE_LEVEL_COUNT * high)


def _add_unpacking(editor: GraphEditor, packed: ir.Value, width: int) -> ir.Value:
    """Invert `_pack_nibbles` in float32, where the arithmetic is exact."""
    level_count = editor.add_constant(np.array(_NIBBLE_LEVEL_COUNT, np.float32), "level_count")
    high = editor.add_op("Floor", editor.add_op("Div", packed, level_count))
    low = editor.add_op("Sub", packed, editor.add_op("Mul", high, level_count))
    rows = editor.add_op("Concat", low, high, axis=-1)
    if width % 2:
        start, end, axis = (editor.add_constant(np.array([index], np.int64), "slice") for index in (0, width, -1))
        rows = editor.add_op("Slice", rows, start, end, axis)
    return editor.add_op("Sub", rows, editor.add_constant(np.array(_NIBBLE_OFFSET, np.float32), "offset"))
