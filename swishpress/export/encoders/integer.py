"""Weights stored as integer levels and scales."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir
from torch import Tensor

from swishpress.execution.quantization import MAX_ACTIVATION_LEVEL, MIN_SCALE
from swishpress.export.encoders.base import MatrixSource, WeightEncoder, add_cast
from swishpress.graph.editing import GraphEditor

# The first opset in which DequantizeLinear takes one scale for each column.
_PER_COLUMN_OPSET = 13
# The first opset in which ReduceMax takes its axes as an input.
_AXES_INPUT_OPSET = 18
_SIGNED_ZERO_POINT = np.array(0, np.int8)
_UNSIGNED_ZERO_POINT = np.array(128, np.uint8)


class IntegerEncoder(WeightEncoder):
    """`stored_levels` and `stored_scales` are initializers, which the lookups of a tied table read too."""

    def __init__(self, editor: GraphEditor, opset: int, source: MatrixSource) -> None:
        super().__init__(editor, opset, source)
        assert source.quantized is not None
        self._grid = source.quantized.grid
        self._levels = source.quantized.levels

    @cached_property
    def stored_levels(self) -> ir.Value:
        dtype = ir.DataType.INT4 if self._grid.spec.weight_bits == 4 else ir.DataType.INT8
        levels = np.ascontiguousarray(self._levels.cpu().numpy(), dtype.numpy())
        return self._editor.add_constant(levels, self._source.name)

    @cached_property
    def stored_scales(self) -> ir.Value:
        return self._add_tensor(self._grid.scales, "scale")

    def _add_tensor(self, tensor: Tensor, stem: str) -> ir.Value:
        return self._editor.add_constant(np.ascontiguousarray(tensor.cpu().numpy()), stem)

    def _to_float(self, value: ir.Value) -> ir.Value:
        return add_cast(self._editor, value, value.dtype, ir.DataType.FLOAT)


class WeightOnlyEncoder(IntegerEncoder):
    """Runtimes fold Cast and Mul when they load the file. They would run a DequantizeLinear in every call."""

    def _encode_matrix(self) -> ir.Value:
        return self._multiply_factors(self._stored_factors)

    def add_transposed_product(self, inputs: ir.Value) -> ir.Value:
        """OpenVINO miscomputes a product with the transpose of `matrix`, so the initializers are transposed."""
        factors = [self._editor.add_op("Transpose", factor, perm=[1, 0]) for factor in self._stored_factors]
        return self._editor.add_op("MatMul", inputs, self._multiply_factors(factors))

    @cached_property
    def _stored_factors(self) -> list[ir.Value]:
        factors = [self.stored_levels, self.stored_scales]
        if self._grid.input_scales is not None:
            factors.append(self._add_tensor(self._grid.input_scales[:, None], "input_scale"))
        return factors

    def _multiply_factors(self, factors: Sequence[ir.Value]) -> ir.Value:
        matrix = self._to_float(factors[0])
        for factor in factors[1:]:
            matrix = self._editor.add_op("Mul", matrix, self._to_float(factor))
        return add_cast(self._editor, matrix, ir.DataType.FLOAT, self._source.dtype)


class _IntegerProductEncoder(IntegerEncoder):
    """`matrix` is a DequantizeLinear that runtimes fuse with its product. It lacks the input scales."""

    is_plain_product = False

    def _scale_inputs(self, inputs: ir.Value) -> ir.Value:
        """Matrices that were rounded together have the same tensor of input scales, and share these nodes."""
        editor = self._editor
        tensor = self._grid.input_scales
        if tensor is None:
            return inputs
        scales = editor.add_once(id(tensor), lambda: self._to_float(self._add_tensor(tensor, "input_scale")))
        return editor.add_once(("Mul", inputs, scales), lambda: editor.add_op("Mul", inputs, scales))


class BlockwiseEncoder(_IntegerProductEncoder):
    """The writer raises the file's opset to `BLOCKWISE_OPSET`."""

    subtracts_bias = True

    def _encode_matrix(self) -> ir.Value:
        scales = self._to_float(self.stored_scales)
        block_size = self._grid.spec.block_size
        return self._editor.add_op("DequantizeLinear", self.stored_levels, scales, axis=0, block_size=block_size)

    def add_product(self, inputs: ir.Value) -> ir.Value:
        return super().add_product(self._scale_inputs(inputs))


class DynamicEncoder(_IntegerProductEncoder):
    """Divides each input vector by its largest magnitude, and multiplies its outputs by it.

    No input is clipped, and no row affects another, as it would with DynamicQuantizeLinear's scale for each batch.
    Below `_PER_COLUMN_OPSET`, the matrix has the scale 1, and the columns' scales are applied after the product.
    """

    @cached_property
    def stored_scales(self) -> ir.Value:
        return self._add_tensor(self._grid.scales[0], "scale")

    def _encode_matrix(self) -> ir.Value:
        editor = self._editor
        if self._opset < _PER_COLUMN_OPSET:
            scales = editor.add_constant(np.ones((), np.float32), "scale")
        else:
            scales = self._to_float(self.stored_scales)
        zero_points = np.zeros(() if self._opset < _PER_COLUMN_OPSET else self._levels.shape[1:], np.int8)
        return editor.add_op("DequantizeLinear", self.stored_levels, scales, editor.add_constant(zero_points, "zero"))

    def add_product(self, inputs: ir.Value) -> ir.Value:
        editor = self._editor
        inputs = self._scale_inputs(inputs)
        key = (inputs, self._grid.spec)
        magnitudes, operands = editor.add_once(key, lambda: self._quantize_inputs(inputs))
        product = super().add_product(editor.add_op("DequantizeLinear", *operands))
        if self._opset < _PER_COLUMN_OPSET:
            product = editor.add_op("Mul", product, self._to_float(self.stored_scales))
        return editor.add_op("Mul", product, magnitudes)

    def _quantize_inputs(self, inputs: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        """Return each vector's largest magnitude, and the operands of the DequantizeLinear."""
        editor = self._editor
        absolute = editor.add_op("Abs", inputs)
        if self._opset >= _AXES_INPUT_OPSET:
            magnitudes = editor.add_op("ReduceMax", absolute, editor.add_constant(np.array([-1], np.int64), "axes"))
        else:
            magnitudes = editor.add_op("ReduceMax", absolute, axes=[-1])
        magnitudes = editor.add_op("Add", magnitudes, editor.add_constant(np.array(MIN_SCALE, np.float32), "epsilon"))
        scale = editor.add_constant(np.array(1 / MAX_ACTIVATION_LEVEL, np.float32), "scale")
        is_signed = self._grid.spec.has_signed_activations
        zero_point = editor.add_constant(_SIGNED_ZERO_POINT if is_signed else _UNSIGNED_ZERO_POINT, "zero")
        levels = editor.add_op("QuantizeLinear", editor.add_op("Div", inputs, magnitudes), scale, zero_point)
        return magnitudes, [levels, scale, zero_point]
