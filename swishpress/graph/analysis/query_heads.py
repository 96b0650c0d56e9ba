"""Find the query heads of grouped-query attention, in which several of them share each key and value head.

Only the query and the output projection are narrowed, so a cache keeps its shape. A graph that repeats its key and
value heads can lose any query heads. An attention operator that shares them itself must keep equally many for each.
"""

from collections.abc import Iterator, Mapping

import onnx_ir as ir
import torch

from swishpress.graph.analysis.channels import ChannelGroup, ChannelLayout, HeadRepeat
from swishpress.graph.analysis.reshapes import find_reshape_dimensions, infer_head_size, read_target_shapes
from swishpress.graph.dependencies import SHAPE_OPS, find_ancestor_nodes, get_operator_name, is_op, trace_sources
from swishpress.graph.model import ModelGraph
from swishpress.graph.transformer_operators import GROUP_QUERY_ATTENTION

_HEAD_COUNT_ATTRIBUTES = ("num_heads", "q_num_heads")
# The operators that may lie between a repeated key or value and its product, and inside the repeat.
_PASS_THROUGH_OPS = {"Mul", "Transpose", "Cast", "Identity", "Reshape", "Slice"}


def find_query_heads(model: ModelGraph) -> list[ChannelGroup]:
    """The operators on the way are not analyzed, so the caller must verify that the narrowed graph is correct."""
    if not model.attention_nodes:
        return []
    finder = _QueryHeadFinder(model)
    groups = map(finder.find_heads, range(len(model.layers)))
    return [heads for heads in groups if heads and heads.width > heads.partition_count]


class _QueryHeadFinder:
    def __init__(self, model: ModelGraph) -> None:
        self._model = model
        self._layers_by_last_node = {use.nodes[-1]: layer for layer in model.all_layers for use in layer.uses}
        self._keys_by_first_node = {use.nodes[0]: layer.key for layer in model.all_layers for use in layer.uses}
        self._indices_by_key = {layer.key: index for index, layer in enumerate(model.layers) if layer.use_count == 1}

    def find_heads(self, query_index: int) -> ChannelGroup | None:
        """Return None unless the layer `query_index` is the query projection of grouped-query attention."""
        model = self._model
        query_layer = model.layers[query_index]
        values, consumer_key = self._trace_to_next_layer([use.output for use in query_layer.uses])
        if consumer_key not in self._indices_by_key or query_layer.use_count > 1:
            return None
        output_index = self._indices_by_key[consumer_key]
        total_size = model.layers[output_index].shape[0]
        nodes = [node for node in map(ir.Value.producer, values) if node and node not in self._layers_by_last_node]
        attention_nodes = [node for node in nodes if node in model.attention_nodes]
        if len(attention_nodes) != len(query_layer.uses) or attention_nodes[0].inputs[0] not in values:
            return None
        attention = attention_nodes[0]
        is_packed = get_operator_name(attention) == GROUP_QUERY_ATTENTION and attention.inputs[1] is None
        declared_count = _get_head_count(attention)
        head_size = (
            total_size // declared_count
            if declared_count
            else infer_head_size(total_size, read_target_shapes(model, values))
        )
        if not head_size or (query_layer.shape[1] != total_size and not is_packed):
            return None

        heads = ChannelGroup(total_size // head_size, {query_index: 1}, {output_index}, group_size=head_size)
        heads.values = dict.fromkeys(values, ChannelLayout())
        heads.head_count_attributes = [
            (node, name)
            for node in nodes
            for name in _HEAD_COUNT_ATTRIBUTES
            if node.attributes.get_int(name) == heads.width
        ]
        operands = list(_iter_key_value_operands(nodes, heads.values))
        heads.head_repeats = list(filter(None, (self._find_repeat(operand, heads) for operand in operands)))
        if len(heads.head_repeats) != 2 * len(attention_nodes):
            if heads.head_repeats or is_op(attention, "Softmax"):
                return None
            key_value_count: int | None = attention.attributes.get_int("kv_num_heads")
            if operands and not key_value_count:
                key_value_count = self._count_heads(operands[-1], head_size)
            if not key_value_count or key_value_count >= heads.width:
                return None
            heads.partition_count = key_value_count
        heads.reshape_dimensions = find_reshape_dimensions(heads, read_target_shapes(model, heads.values))
        return heads

    def _trace_to_next_layer(self, sources: list[ir.Value]) -> tuple[list[ir.Value], str]:
        """Return the values from `sources` to the only layer that they reach, and its key. Otherwise both are empty."""
        values = dict.fromkeys(sources)
        keys = set[str]()
        pending = list(sources)
        while pending:
            value = pending.pop()
            for node in value.consumers():
                if node in self._keys_by_first_node:
                    keys.add(self._keys_by_first_node[node])
                elif node.op_type not in SHAPE_OPS:
                    # The other outputs of an attention operator are its caches, which do not depend on the query.
                    outputs = node.outputs[:1] if node in self._model.attention_nodes else node.outputs
                    pending += (output for output in outputs if output not in values)
                    values |= dict.fromkeys(outputs)
            if len(keys) > 1 or value.is_graph_output() or value in self._model.heads:
                return [], ""
        return list(values), next(iter(keys), "")

    def _find_repeat(self, operand: ir.Value, heads: ChannelGroup) -> HeadRepeat | None:
        """Match `Reshape(Expand(Unsqueeze(source)))` before `operand`, or the Gather that has already replaced it.

        The values from there to `operand` are added to `heads.values`.
        """
        path = trace_sources(operand, _PASS_THROUGH_OPS)
        node = path[-1].producer()
        if node is None or node.inputs[0] is None:
            return None
        if is_op(node, "Gather") and node.attributes.get_int("axis") == 1:
            indices = self._model.constants.get(node.inputs[1]) if node.inputs[1] else None
            if indices is None or indices.shape != (heads.width,):
                return None
            heads.values |= dict.fromkeys(path[:-1], ChannelLayout())
            return HeadRepeat(path[-1], node.inputs[0], indices)
        if not is_op(node, "Expand") or len(path) < 2 or not is_op(path[-2].producer(), "Reshape"):
            return None
        unsqueeze = trace_sources(node.inputs[0], _PASS_THROUGH_OPS)[-1].producer()
        source = unsqueeze.inputs[0] if unsqueeze and is_op(unsqueeze, "Unsqueeze") else None
        source_count = self._count_heads(source, heads.group_size) if source else None
        if source is None or not source_count or heads.width % source_count:
            return None
        heads.values |= dict.fromkeys(path[:-2], ChannelLayout())
        return HeadRepeat(path[-2], source, torch.arange(source_count).repeat_interleave(heads.width // source_count))

    def _count_heads(self, value: ir.Value, head_size: int) -> int | None:
        """Return the number of heads of the only layer that `value` is computed from."""

        def get_inputs(node: ir.Node) -> list[ir.Value]:
            is_source = node in self._layers_by_last_node or node.op_type in SHAPE_OPS
            return [] if is_source else list(filter(None, node.inputs))

        last_nodes = find_ancestor_nodes([value], get_inputs) & self._layers_by_last_node.keys()
        return self._layers_by_last_node[last_nodes.pop()].shape[1] // head_size if len(last_nodes) == 1 else None


def _get_head_count(attention: ir.Node) -> int | None:
    return next(filter(None, map(attention.attributes.get_int, _HEAD_COUNT_ATTRIBUTES)), None)


def _iter_key_value_operands(nodes: list[ir.Node], query_values: Mapping[ir.Value, object]) -> Iterator[ir.Value]:
    """Yield the operands that `nodes` multiply by a value that depends on the query."""
    for node in nodes:
        if node.op_type in ("MatMul", "FusedMatMul"):
            operands = node.inputs
        elif node.op_type.endswith("Attention"):
            operands = node.inputs[1:3]
        else:
            continue
        yield from (operand for operand in operands if operand and operand not in query_values)
