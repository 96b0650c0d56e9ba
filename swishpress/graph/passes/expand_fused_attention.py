"""Expand onnxruntime's Attention operator, which holds its own weights, into dense layers and standard operators.

Its query, key and value matrices are a quarter of an encoder's weights. A node with a cache, a causal mask, an
attention bias or rotary embeddings is unchanged.
"""

import functools

import numpy as np
import onnx_ir as ir

from swishpress.graph.cloning import to_array
from swishpress.graph.constants import Constants
from swishpress.graph.dependencies import get_operator_name, is_op
from swishpress.graph.editing import GraphEditor
from swishpress.graph.passes.remove_unused_nodes import remove_unused_nodes
from swishpress.graph.protos import InferredTypes
from swishpress.graph.transformer_operators import DEFAULT_MASK_FILTER_VALUE

_PROJECTION_NAMES = ("query", "key", "value")
# Any other attribute must be 0.
_SUPPORTED_ATTRIBUTES = {"num_heads", "scale", "mask_filter_value", "qkv_hidden_sizes"}
# The first opset that has Range.
_MIN_OPSET = 11


def expand_fused_attention(model: ir.Model, constants: Constants, types: InferredTypes) -> bool:
    """Return whether the graph changed."""
    nodes = [node for node in model.graph if _can_expand(node, constants, types)]
    if not nodes or model.opset_imports.get("", 0) < _MIN_OPSET:
        return False
    expander = _AttentionExpander(GraphEditor(model.graph), constants, types)
    for node in nodes:
        expander.expand_node(node)
    remove_unused_nodes(model.graph)
    return True


def _can_expand(node: ir.Node, constants: Constants, types: InferredTypes) -> bool:
    if get_operator_name(node) != "com.microsoft.Attention" or any(node.inputs[4:]):
        return False
    _, weights, bias, mask = (*node.inputs, None, None)[:4]
    other_attributes = node.attributes.keys() - _SUPPORTED_ATTRIBUTES
    return (
        weights in constants
        and (bias is None or bias in constants)
        and (mask is None or _holds_row_lengths(mask) or len(types.get_shape(mask) or ()) == 2)
        and not any(node.attributes[name].value for name in other_attributes)
        and not any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    )


def _holds_row_lengths(mask: ir.Value) -> bool:
    """Return whether `mask` is the sum of each row of an attention mask, as onnxruntime's optimizer computes it."""
    node = mask.producer()
    if node is None:
        return False
    is_sum = is_op(node, "ReduceSum") and node.attributes.get_int("keepdims", 1) == 0
    return is_sum or get_operator_name(node) == "com.microsoft.EmbedLayerNormalization"


class _AttentionExpander:
    def __init__(self, editor: GraphEditor, constants: Constants, types: InferredTypes) -> None:
        self._editor = editor
        self._constants = constants
        self._types = types
        self._add_shape = functools.cache(lambda *sizes: editor.add_constant(np.array(sizes, np.int64), "shape"))

    def expand_node(self, node: ir.Node) -> None:
        editor = self._editor
        editor.insertion_point = node
        x, weights, bias, mask = (*node.inputs, None, None)[:4]
        assert x is not None and weights is not None
        dtype = self._types.get_dtype(weights)
        head_count = node.attributes["num_heads"].as_int()
        equal_widths = [self._constants[weights].shape[1] // len(_PROJECTION_NAMES)] * len(_PROJECTION_NAMES)
        widths = list(node.attributes.get_ints("qkv_hidden_sizes", equal_widths))

        def add_part(parameter: ir.Value, index: int, suffix: str) -> ir.Value:
            part = self._constants[parameter].split(widths, -1)[index]
            stem = f"{node.name or 'attention'}.{_PROJECTION_NAMES[index]}.{suffix}"
            return editor.add_constant(to_array(part, dtype), stem)

        def add_projection(index: int, permutation: list[int]) -> ir.Value:
            projection = editor.add_op("MatMul", x, add_part(weights, index, "weight"))
            if bias is not None:
                projection = editor.add_op("Add", projection, add_part(bias, index, "bias"))
            heads = editor.add_op("Reshape", projection, self._add_shape(0, 0, head_count, widths[index] // head_count))
            return editor.add_op("Transpose", heads, perm=permutation)

        query = add_projection(0, [0, 2, 1, 3])
        transposed_key = add_projection(1, [0, 2, 3, 1])
        value = add_projection(2, [0, 2, 1, 3])
        scale = node.attributes.get_float("scale", 0) or (widths[0] // head_count) ** -0.5
        products = editor.add_op("MatMul", query, transposed_key)
        scores = editor.add_op("Mul", products, self._add_scalar(scale, dtype))
        if mask is not None:
            filter_value = node.attributes.get_float("mask_filter_value", DEFAULT_MASK_FILTER_VALUE)
            scores = editor.add_op("Add", scores, self._add_padding_bias(mask, x, filter_value, dtype))
        context = editor.add_op("MatMul", editor.add_op("Softmax", scores, axis=-1), value)
        result = editor.add_op("Transpose", context, perm=[0, 2, 1, 3])
        editor.replace_value(node.outputs[0], editor.add_op("Reshape", result, self._add_shape(0, 0, -1)))

    def _add_scalar(self, number: float, dtype: ir.DataType) -> ir.Value:
        return self._editor.add_constant(np.array(max(number, dtype.min), dtype.numpy()))

    def _add_padding_bias(self, mask: ir.Value, x: ir.Value, filter_value: float, dtype: ir.DataType) -> ir.Value:
        """Return [rows, 1, 1, tokens]: 0 at each token of `x`, and `filter_value` at the padding."""
        editor = self._editor
        # The mask is a count of the row's tokens, or is 1 at each token.
        counts = editor.add_op("Reshape", mask, self._add_shape(0, 1, 1, -1))
        counts = editor.add_op("Cast", counts, to=int(ir.DataType.INT64))
        threshold = self._add_scalar(0, ir.DataType.INT64)
        if _holds_row_lengths(mask):
            one = self._add_scalar(1, ir.DataType.INT64)
            token_count = editor.add_op("Gather", editor.add_op("Shape", x), one)
            threshold = editor.add_op("Range", threshold, token_count, one)
        is_token = editor.add_op("Greater", counts, threshold)
        return editor.add_op("Where", is_token, self._add_scalar(0, dtype), self._add_scalar(filter_value, dtype))
