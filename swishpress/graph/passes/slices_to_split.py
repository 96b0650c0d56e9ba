"""Replace Slice nodes that partition a value's last axis into equal parts with one Split.

torch exports `chunk` and `x[:, :n]` as such slices. Their bounds are constants, or are computed from the value's shape.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swishpress.graph.constants import Constants
from swishpress.graph.dependencies import find_ancestor_nodes, is_op
from swishpress.graph.editing import GraphEditor
from swishpress.graph.operators import bind_operator
from swishpress.graph.protos import InferredTypes

# Bounds are evaluated with each of these sizes for the dynamic axes, to check that they do not depend on those axes.
_PROBE_SIZES = (1009, 2003)
# From this opset on, Split takes its sizes as an input instead of an attribute.
_SIZES_INPUT_OPSET = 13


def convert_slices_to_split(model: ir.Model, constants: Constants, types: InferredTypes) -> bool:
    """Return whether the graph changed."""
    graph = model.graph
    opset = model.opset_imports[""]
    slices_by_source = defaultdict[ir.Value, list[ir.Node]](list)
    for node in graph:
        if is_op(node, "Slice") and (source := node.inputs[0]) and source not in constants:
            slices_by_source[source].append(node)
    evaluator = _SliceEvaluator(opset, constants, types)
    editor = None
    replaced_bounds = list[ir.Value]()
    for source, slices in slices_by_source.items():
        rank = len(types.get_shape(source) or ())
        width = types.get_last_axis_size(source)
        if len(slices) < 2 or not isinstance(width, int) or width % len(slices):
            continue
        part_size = width // len(slices)
        slices_by_range = {evaluator.evaluate_range(node, rank, width): node for node in slices}
        part_ranges = [range(start, start + part_size) for start in range(0, width, part_size)]
        if not all(part_range in slices_by_range for part_range in part_ranges):
            continue
        editor = editor or GraphEditor(graph)
        editor.insertion_point = slices[0]
        # An earlier Split may have replaced `source`, so read the slice's current input.
        split = _add_split(editor, slices[0].inputs[0], [part_size] * len(slices), rank - 1, opset)
        for part_range, output in zip(part_ranges, split.outputs, strict=True):
            node = slices_by_range[part_range]
            replaced_bounds += filter(None, node.inputs[1:])
            editor.replace_value(node.outputs[0], output)
    if replaced_bounds:
        # The nodes that computed the bounds would remain consumers of the sliced value.
        graph.remove(find_ancestor_nodes(replaced_bounds) - find_ancestor_nodes(graph.outputs), safe=True)
    return editor is not None


def _add_split(editor: GraphEditor, source: ir.Value | None, sizes: list[int], axis: int, opset: int) -> ir.Node:
    if opset < _SIZES_INPUT_OPSET:
        return editor.add_node("Split", [source], len(sizes), axis=axis, split=sizes)
    return editor.add_node("Split", [source, editor.add_constant(np.array(sizes), "split")], len(sizes), axis=axis)


class _SliceEvaluator:
    """Evaluates the bounds of Slice nodes from constants and inferred shapes."""

    def __init__(self, opset: int, constants: Constants, types: InferredTypes) -> None:
        self._opset = opset
        self._constants = constants
        self._types = types

    def evaluate_range(self, node: ir.Node, rank: int, width: int) -> range | None:
        """Return the range that `node` selects on the last axis. None unless it is static, contiguous and 1-D."""
        ranges = set()
        for dynamic_size in _PROBE_SIZES:
            bounds = [self._evaluate_value(value, dynamic_size) for value in node.inputs[1:]]
            if len(bounds) < 3 or any(bound is None or bound.numel() != 1 for bound in bounds):
                return None
            start, end, axis, *steps = (int(bound) for bound in bounds if bound is not None)
            if axis % rank != rank - 1 or steps not in ([], [1]):
                return None
            ranges.add(range(width)[start:end])
        return ranges.pop() if len(ranges) == 1 else None

    def _evaluate_value(self, value: ir.Value | None, dynamic_size: int) -> Tensor | None:
        """Evaluate an integer `value` as if every dynamic axis had `dynamic_size`. None if that is not possible."""
        if value is None:
            return None
        node = value.producer()
        if value in self._constants or node is None:
            return self._constants.get(value)
        operator = bind_operator(node, self._opset)
        if operator is None or len(node.outputs) > 1:
            return None
        if is_op(node, "Shape"):
            shape = self._types.get_shape(node.inputs[0]) if node.inputs[0] else None
            if not shape:
                return None
            sizes = [size if isinstance(size, int) else dynamic_size for size in shape]
            inputs: list[Tensor | None] = [torch.empty(()).expand(sizes)]
        elif self._types.get_dtype(value) in (ir.DataType.INT64, ir.DataType.INT32):
            inputs = [self._evaluate_value(operand, dynamic_size) for operand in node.inputs]
        else:
            return None
        return None if any(operand is None for operand in inputs) else operator(*inputs)
