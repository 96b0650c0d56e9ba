"""Replace each embedding lookup of which `select_inputs` has left no element with zeros, so that its table is unused.

The values between the lookup and the first layers keep their names and shapes, since training batches hold them.
"""

import math

import numpy as np
import onnx_ir as ir

from swishpress.graph.constants import Constants, fold_constants
from swishpress.graph.dependencies import SHAPE_OPS, find_row_dependent_values, get_operator_name, is_op
from swishpress.graph.editing import GraphEditor
from swishpress.graph.operators import ELEMENTWISE_OPERATORS
from swishpress.graph.passes.remove_unused_nodes import remove_unused_nodes
from swishpress.graph.protos import InferredTypes
from swishpress.graph.signature import Array

# Element i of a row of the output depends only on element i of that row of an input of the same size.
_ORDER_PRESERVING_OPS = {*ELEMENTWISE_OPERATORS, "BatchNormalization", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
# The first opset that has ConstantOfShape.
_MIN_OPSET = 9


def remove_unread_lookups(model: ir.Model) -> None:
    graph = model.graph
    row_dependent = find_row_dependent_values(graph)
    gathers = (node for node in graph if is_op(node, "Gather") and node.attributes.get_int("axis", 0) == 0)
    lookups = [node for node in gathers if node.inputs[1] in row_dependent]
    if not lookups or model.opset_imports[""] < _MIN_OPSET:
        return
    constants = fold_constants(model)
    types = InferredTypes(model)
    read_masks = _ReadMasks(constants, types)
    editor = GraphEditor(graph)
    for node in lookups:
        table, ids = node.inputs
        if table is None or table not in constants or constants[table].ndim != 2:
            continue
        mask = read_masks.compute_mask(node.outputs[0])
        if mask is not None and not mask.any():
            editor.insertion_point = node
            width = editor.add_constant(np.array(constants[table].shape[1:], np.int64), "width")
            shape = editor.add_op("Concat", editor.add_op("Shape", ids), width, axis=0)
            zero = ir.Tensor(np.zeros(1, types.get_dtype(table).numpy()))
            editor.replace_value(node.outputs[0], editor.add_op("ConstantOfShape", shape, value=zero))
    remove_unused_nodes(graph)


class _ReadMasks:
    """Computes which elements of a value's rows are read. None means that all of them may be."""

    def __init__(self, constants: Constants, types: InferredTypes) -> None:
        self._constants = constants
        self._types = types
        self._masks: dict[ir.Value, Array | None] = {}

    def compute_mask(self, value: ir.Value) -> Array | None:
        """The mask has the shape of one row of `value`."""
        if value not in self._masks:
            self._masks[value] = self._combine_uses(value)
        return self._masks[value]

    def _combine_uses(self, value: ir.Value) -> Array | None:
        row_shape = self._get_row_shape(value)
        if row_shape is None or value.is_graph_output():
            return None
        mask = np.zeros(row_shape, bool)
        for node, input_index in value.uses():
            if node.op_type not in SHAPE_OPS:
                use_mask = self._compute_use_mask(node, input_index, row_shape) if node.graph is value.graph else None
                if use_mask is None:
                    return None
                mask |= use_mask
        return mask

    def _compute_use_mask(self, node: ir.Node, input_index: int, row_shape: tuple[int, ...]) -> Array | None:
        # The axis within a row. It is -1 for the batch axis.
        axis = node.attributes.get_int("axis", 0) % (len(row_shape) + 1) - 1
        if is_op(node, "Gather") and input_index == 0 and axis >= 0:
            indices = self._constants.get(node.inputs[1]) if node.inputs[1] else None
            if indices is None:
                return None
            mask = np.zeros(row_shape, bool)
            mask.swapaxes(0, axis)[indices.numpy()] = True
            return mask
        is_concat = is_op(node, "Concat") and axis >= 0
        if not is_concat and get_operator_name(node) not in _ORDER_PRESERVING_OPS:
            return None
        output_mask = self.compute_mask(node.outputs[0])
        if output_mask is None:
            return None
        if not is_concat:
            return output_mask.reshape(row_shape) if self._has_same_rows(node, input_index) else None
        preceding_shapes = [self._get_row_shape(part) for part in node.inputs[:input_index] if part]
        if None in preceding_shapes:
            return None
        offset = sum(shape[axis] for shape in preceding_shapes if shape)
        return output_mask.take(range(offset, offset + row_shape[axis]), axis)

    def _has_same_rows(self, node: ir.Node, input_index: int) -> bool:
        """Return whether that input has rows of the output's size, and is not broadcast."""
        value = node.inputs[input_index]
        input_shape = self._get_row_shape(value) if value else None
        output_shape = self._get_row_shape(node.outputs[0])
        if input_shape is None or output_shape is None or get_operator_name(node) in ELEMENTWISE_OPERATORS:
            return input_shape == output_shape
        return math.prod(input_shape) == math.prod(output_shape)

    def _get_row_shape(self, value: ir.Value) -> tuple[int, ...] | None:
        """Return None unless all sizes after the batch axis are known."""
        shape = self._types.get_shape(value)
        sizes = tuple(size for size in list(shape or ())[1:] if isinstance(size, int))
        return sizes if shape and len(sizes) == len(shape) - 1 else None
