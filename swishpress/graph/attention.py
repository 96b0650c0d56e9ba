"""Find the attention operations in a graph, and the key and value caches of a decoder."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from swishpress.graph.branches import find_merged_decoder
from swishpress.graph.dependencies import (
    SHAPE_OPS,
    find_row_dependent_values,
    get_operator_name,
    is_op,
    trace_stored_source,
)
from swishpress.graph.transformer_operators import GROUP_QUERY_ATTENTION, MULTI_HEAD_ATTENTION

_PRODUCT_OPS = ("MatMul", "Gemm", "Einsum", "FusedMatMul")
# For each attention operator, maps its inputs past_key and past_value to its outputs present_key and present_value.
_CACHE_OUTPUT_INDICES = {
    "Attention": {4: 1, 5: 2},
    GROUP_QUERY_ATTENTION: {3: 1, 4: 2},
    MULTI_HEAD_ATTENTION: {6: 1, 7: 2},
}
_ATTENTION_OPS = {*_CACHE_OUTPUT_INDICES, "com.microsoft.Attention"}


@dataclass(frozen=True)
class AttentionConfig:
    # The largest distance in nodes from a Softmax to each of its two products. Scaling, masks and casts lie between.
    max_product_distance: int = 8


CONFIG = AttentionConfig()


def find_attention_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the attention operators, and each Softmax between two matrix products of row-dependent values."""
    softmaxes = [node for node in graph if is_op(node, "Softmax")]
    row_dependent = find_row_dependent_values(graph) if softmaxes else set()

    def has_nearby_product(softmax: ir.Node, get_neighbors: Callable[[ir.Node], Iterable[ir.Node]]) -> bool:
        frontier = {softmax}
        for _ in range(CONFIG.max_product_distance):
            frontier = {neighbor for node in frontier for neighbor in get_neighbors(node)}
            products = {node for node in frontier if node.op_type in _PRODUCT_OPS}
            if any(row_dependent.issuperset(product.inputs[:2]) for product in products):
                return True
            frontier -= products
        return False

    attention_softmaxes = {
        node
        for node in softmaxes
        if has_nearby_product(node, ir.Node.predecessors) and has_nearby_product(node, ir.Node.successors)
    }
    return attention_softmaxes | {node for node in graph if get_operator_name(node) in _ATTENTION_OPS}


def find_caches(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Map each cache input to its output: the input, extended along its only dynamic axis other than the batch."""
    if decoder := find_merged_decoder(graph):
        inputs = {value.name: value for value in graph.inputs}
        outputs = {value.name: value for value in graph.outputs}
        return {inputs[name]: outputs[output_name] for name, output_name in decoder.cache_outputs.items()}
    caches = {}
    for value in graph.inputs:
        shape = get_input_shape(value)
        dynamic_axes = [axis for axis in range(1, len(shape)) if shape[axis] is None]
        if len(shape) <= 2 or len(dynamic_axes) != 1:
            continue
        (axis,) = dynamic_axes
        output = _find_extended_output(value, (axis, axis - len(shape)))
        if output and _skip_identities(output) is not value:
            caches[value] = output
    return caches if caches and find_attention_nodes(graph) else {}


def get_input_shape(value: ir.Value) -> list[int | None]:
    """Return the shape of a graph input, with None for a dynamic axis.

    onnxruntime-genai declares a cache's head size as dynamic, although its attention operator takes only one size.
    """
    shape = [length if isinstance(length, int) and length > 0 else None for length in value.shape or ()]
    for node, input_index in value.uses():
        if input_index in _CACHE_OUTPUT_INDICES.get(get_operator_name(node), ()) and shape[3:] == [None]:
            shape[3] = _infer_head_size(node)
    return shape


def _infer_head_size(attention: ir.Node) -> int | None:
    """Use the declared width of the operator's result, or else that of the matrix which it is multiplied by."""
    result = attention.outputs[0]
    widths = list(result.shape or ())[-1:]
    for product in result.consumers():
        if is_op(product, "MatMul") and product.inputs[1]:
            matrix, is_transposed = trace_stored_source(product.inputs[1])
            widths += [matrix.shape[-1 if is_transposed else 0]] if matrix.shape else []
    head_count = attention.attributes.get_int("num_heads")
    return next((width // head_count for width in widths if head_count and isinstance(width, int)), None)


def find_attended_caches(graph: ir.Graph) -> set[ir.Value]:
    """Return the cache outputs that attention reads in the same call, so that their new entries affect other outputs.

    A cache that is only written is absent: nothing but the output itself shows its values.
    """
    caches = find_caches(graph)
    if find_merged_decoder(graph):
        return set(caches.values())
    attention = find_attention_nodes(graph) if caches else set()
    return {output for output in caches.values() if _is_attended(_skip_identities(output), attention)}


def _skip_identities(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and is_op(node, "Identity") and node.inputs[0]:
        value = node.inputs[0]
    return value


def _is_attended(cache: ir.Value, attention: set[ir.Node]) -> bool:
    """Return whether `cache` reaches an attention node or a matrix product, other than through its shape."""
    if cache.producer() in attention:
        return True
    pending = list(cache.consumers())
    visited = set()
    while pending:
        node = pending.pop()
        if node in visited or node.op_type in SHAPE_OPS:
            continue
        visited.add(node)
        if node in attention or node.op_type in _PRODUCT_OPS:
            return True
        pending += node.successors()
    return False


def _find_extended_output(value: ir.Value, axis_aliases: Collection[int]) -> ir.Value | None:
    """Follow `value` to a graph output, through Identity, Attention's cache, and Concat on one of `axis_aliases`."""
    if value.is_graph_output():
        return value
    for node, input_index in value.uses():
        output_index = _CACHE_OUTPUT_INDICES.get(get_operator_name(node), {}).get(input_index)
        if is_op(node, "Identity") or (is_op(node, "Concat") and node.attributes.get_int("axis") in axis_aliases):
            successor = node.outputs[0]
        elif output_index is not None and output_index < len(node.outputs):
            successor = node.outputs[output_index]
        else:
            continue
        if output := _find_extended_output(successor, axis_aliases):
            return output
    return None
