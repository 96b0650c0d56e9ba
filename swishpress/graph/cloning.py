"""An editable clone of a model's graph, addressed by the values and nodes of the source graph."""

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swishpress.graph.editing import GraphEditor
from swishpress.graph.half_precision import HALF_PRECISION_TYPES, cast_half_to_float
from swishpress.graph.model import ModelGraph
from swishpress.graph.signature import Array


class GraphClone:
    """Analyses refer to `source`, which other students share, so passes edit `onnx`. Tensor data is not copied."""

    def __init__(self, source: ModelGraph) -> None:
        self.source = source
        self.onnx = source.onnx.clone()
        self.editor = GraphEditor(self.onnx.graph)
        self._values_by_name = ir.convenience.create_value_mapping(self.onnx.graph)

    def get_value(self, source_value: ir.Value) -> ir.Value:
        return self._values_by_name[str(source_value.name)]

    def get_producer(self, source_value: ir.Value) -> ir.Node:
        """Return the node that now computes `source_value`."""
        node = self.get_value(source_value).producer()
        assert node is not None
        return node

    def get_node(self, source_node: ir.Node) -> ir.Node:
        return self.get_producer(source_node.outputs[0])

    def replace_value(self, source_value: ir.Value, replacement: ir.Value) -> None:
        """Give `replacement` the name and the consumers of `source_value`, and remove the old producer."""
        self.editor.replace_value(self.get_value(source_value), replacement)
        self._values_by_name[str(source_value.name)] = replacement


def to_array(tensor: Tensor, dtype: ir.DataType) -> Array:
    """Convert a floating-point tensor for an initializer. It shares the tensor's memory where possible."""
    if tensor.dtype == HALF_PRECISION_TYPES.get(dtype):
        return tensor.detach().contiguous().cpu().view(torch.int16).numpy().view(dtype.numpy())
    array = cast_half_to_float(tensor.detach().cpu()).numpy()
    # Denormal weights slow a CPU down by a large factor.
    is_denormal = (np.abs(array) < np.finfo(array.dtype).tiny) & (array != 0)
    if is_denormal.any():
        array = np.where(is_denormal, 0, array)
    return np.ascontiguousarray(array, dtype.numpy())
