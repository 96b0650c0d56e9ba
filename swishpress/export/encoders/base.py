"""The interface by which the writer stores one weight matrix, and multiplies by it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir
from torch import Tensor

from swishpress.execution.quantization import QuantizedMatrix
from swishpress.graph.editing import GraphEditor


@dataclass(frozen=True)
class MatrixSource:
    """A matrix that the graph multiplies in `dtype`, and that the original file stores in `stored_dtype`.

    `name` is for its initializer, and `quantized` is set for an integer format.
    """

    name: str
    tensor: Tensor
    dtype: ir.DataType
    stored_dtype: ir.DataType
    quantized: QuantizedMatrix | None = None


class WeightEncoder(ABC):
    """Adds one matrix to the graph. `matrix` is its decoded value, in the source's `dtype`."""

    # onnxruntime would fuse a product and an Add into a floating-point Gemm, and then not use its integer kernel.
    subtracts_bias = False
    # Whether `add_product` is a plain MatMul with `matrix`.
    is_plain_product = True

    def __init__(self, editor: GraphEditor, opset: int, source: MatrixSource) -> None:
        self._editor = editor
        self._opset = opset
        self._source = source

    @cached_property
    def matrix(self) -> ir.Value:
        return self._encode_matrix()

    @abstractmethod
    def _encode_matrix(self) -> ir.Value:
        """Add the initializers, and the nodes that decode them."""

    def add_product(self, inputs: ir.Value) -> ir.Value:
        """Add the nodes for `inputs @ matrix`. Called once for each use of the layer."""
        return self._editor.add_op("MatMul", inputs, self.matrix)

    def add_transposed_product(self, inputs: ir.Value) -> ir.Value:
        """Add the nodes for `inputs @ matrix.T`, if `is_plain_product`."""
        return self._editor.add_op("MatMul", inputs, self._editor.add_op("Transpose", self.matrix, perm=[1, 0]))


def add_cast(editor: GraphEditor, value: ir.Value, source_dtype: ir.DataType | None, dtype: ir.DataType) -> ir.Value:
    return value if source_dtype == dtype else editor.add_op("Cast", value, to=int(dtype))
