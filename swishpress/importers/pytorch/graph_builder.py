"""Build the ONNX graph of a sequential network directly from its tensors."""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from swishpress.graph.editing import GraphEditor
from swishpress.graph.limits import MAX_NODES, MAX_WEIGHT_BYTES, require_within_limit
from swishpress.graph.protos import InferredTypes
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.importers.pytorch.tensors import has_float64_matrix

_OPSET_VERSION = 17
_IR_VERSION = 8


class GraphBuilder:
    """Builds a graph with one input and one output. It is in float64 if a matrix in `tensors` is, else in float32."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        is_float64 = has_float64_matrix(tensors)
        self._dtype = torch.float64 if is_float64 else torch.float32
        self._tensor_type = ir.TensorType(ir.DataType.DOUBLE if is_float64 else ir.DataType.FLOAT)
        self._input = ir.Value(name="input", type=self._tensor_type)
        self._graph = ir.Graph([self._input], [], nodes=[], opset_imports={"": _OPSET_VERSION}, name="main")
        self._editor = GraphEditor(self._graph)
        # Keyed by id(tensor). The tensor is kept alive, so that its id cannot be reused.
        self._initializers: dict[int, tuple[Tensor, ir.Value]] = {}
        self._initializer_bytes = 0
        # The initializers' names, keyed by id(tensor).
        self.initializer_names: dict[int, str] = {}
        self.input_width: int | None = None

    def get_input(self) -> ir.Value:
        """Return the graph's input, whose width is that of the first dense layer."""
        return self._input

    def add_node(self, op_type: str, *operands: ir.Value | Tensor | float, **attributes: Any) -> ir.Value:
        require_within_limit("operations", len(self._graph), MAX_NODES)
        return self._editor.add_op(op_type, *map(self._convert_operand, operands), **attributes)

    def _convert_operand(self, operand: ir.Value | Tensor | float) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        tensor = operand if isinstance(operand, Tensor) else torch.tensor(operand, dtype=self._dtype)
        if id(tensor) not in self._initializers:
            # Checked before the copy: with zero strides, a few bytes in the file can describe a huge tensor.
            self._initializer_bytes += tensor.numel() * self._dtype.itemsize
            require_within_limit("bytes of weights", self._initializer_bytes, MAX_WEIGHT_BYTES)
            array = tensor.detach().to(self._dtype).contiguous().numpy()
            initializer = self._editor.add_constant(array, self.initializer_names.get(id(tensor), "constant"))
            self._initializers[id(tensor)] = (tensor, initializer)
        return self._initializers[id(tensor)][1]

    def build_model(self, output: ir.Value) -> ir.Model:
        """Return the model that computes `output`, with a dynamic batch axis."""
        self._input.shape = ir.Shape(["batch", self.input_width])
        output.name = "output"
        self._graph.outputs.append(output)
        model = ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="swishpress")
        output_shape = InferredTypes(model).get_shape(output)
        if not output_shape:
            raise create_unsupported_model_error(
                "The shapes of the model's layers could not be inferred from the file."
            )
        output.type = self._tensor_type
        output.shape = ir.Shape(["batch", *output_shape[1:]])
        return model
