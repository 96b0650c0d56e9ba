"""Find residual blocks: dense layers whose result is added to a skip connection, and has no other consumer.

A block has one last layer, and up to three parallel layers before it. It may contain attention, a gate or a
normalization.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir
from torch import Tensor

from swishpress.graph.analysis.channels import ChannelGroup, ChannelLayout
from swishpress.graph.analysis.reshapes import find_reshape_dimensions, infer_head_size, read_target_shapes
from swishpress.graph.dependencies import find_row_dependent_values, get_operator_name, get_single_consumer, is_op
from swishpress.graph.layer import LayerUse
from swishpress.graph.model import ModelGraph
from swishpress.graph.transformer_operators import SKIP_NORMALIZATION_OPS

# Query, key and value.
_ATTENTION_PROJECTION_COUNT = 3
_MAX_LAYER_COUNT = _ATTENTION_PROJECTION_COUNT + 1
_ADDITION_OPS = ("Add", *SKIP_NORMALIZATION_OPS)
_COPY_OPS = ("Reshape", "Identity", "Dropout", "Cast", "Transpose")


@dataclass(frozen=True, eq=False)
class ResidualBlock:
    """`add_node` computes `skip + output`, where `output` is the last layer's output, times `gain` if there is one.

    An `add_node` that is a fused normalization also normalizes the sum.

    Attributes:
        first_layers: The indices of the layers that feed the last layer.
        last_layer: The index of the last layer.
        nodes: The nodes that are removed with the block.
        alternatives: The same block in other branches of an If.
    """

    kind: Literal["feed_forward", "attention"]
    first_layers: tuple[int, ...]
    last_layer: int
    add_node: ir.Node
    output: ir.Value
    skip: ir.Value
    gain: Tensor | None
    nodes: frozenset[ir.Node]
    alternatives: tuple["ResidualBlock", ...] = ()

    @property
    def layers(self) -> tuple[int, ...]:
        return (*self.first_layers, self.last_layer)

    @property
    def instances(self) -> tuple["ResidualBlock", ...]:
        return (self, *self.alternatives)

    def get_use(self, model: ModelGraph, layer_index: int) -> LayerUse:
        return next(use for use in model.layers[layer_index].uses if use.nodes[-1] in self.nodes)


def find_blocks(model: ModelGraph) -> list[ResidualBlock]:
    # A layer is identified by its last node. A block cannot contain a layer that is fixed or applied twice.
    layer_indices = {
        use.nodes[-1]: index for index, layer in enumerate(model.layers) if layer.use_count == 1 for use in layer.uses
    }
    layer_nodes = {use.nodes[-1] for layer in model.all_layers for use in layer.uses}
    row_dependent = find_row_dependent_values(model.onnx.graph)
    instances = defaultdict[tuple[int, ...], list[ResidualBlock]](list)
    for last_node, last_layer in layer_indices.items():
        output, gain = _skip_copies_and_gain(model, last_node.outputs[0])
        add_node = get_single_consumer(output)
        if add_node is None or get_operator_name(add_node) not in _ADDITION_OPS or output not in add_node.inputs[:2]:
            continue
        skip = next(value for value in add_node.inputs if value is not output)
        if skip is None or skip not in row_dependent:
            continue
        nodes = _find_exclusive_ancestors(output, layer_nodes)
        first_nodes = (nodes & layer_nodes) - {last_node}
        if not 0 < len(first_nodes) < _MAX_LAYER_COUNT or not first_nodes.issubset(layer_indices):
            continue
        first_layers = tuple(sorted(layer_indices[node] for node in first_nodes))
        block = ResidualBlock(
            kind="attention" if nodes & model.attention_nodes else "feed_forward",
            first_layers=first_layers,
            last_layer=last_layer,
            add_node=add_node,
            output=output,
            skip=skip,
            gain=gain,
            nodes=frozenset(nodes),
        )
        if not _has_dependent_layers(model, block):
            instances[block.layers].append(block)
    blocks = [
        replace(group[0], alternatives=tuple(group[1:]))
        for indices, group in instances.items()
        if all(len(model.layers[index].uses) == len(group) for index in indices)
    ]
    inner_layers = {index for block in blocks for index in block.first_layers}
    return [block for block in blocks if block.last_layer not in inner_layers]


def _has_dependent_layers(model: ModelGraph, block: ResidualBlock) -> bool:
    """Return whether one of the first layers of `block` feeds another."""
    uses = [block.get_use(model, index) for index in block.first_layers]
    descendants = _find_descendants([use.output for use in uses], block.nodes)
    return any(use.input in descendants for use in uses)


def _find_descendants(sources: list[ir.Value], nodes: Collection[ir.Node]) -> list[ir.Value]:
    """Return `sources`, and the values that `nodes` compute from them other than through a Shape node."""
    descendants = dict.fromkeys(sources)
    pending = list(sources)
    while pending:
        for node, _ in pending.pop().uses():
            if node in nodes and not is_op(node, "Shape"):
                new_values = [output for output in node.outputs if output not in descendants]
                pending += new_values
                descendants |= dict.fromkeys(new_values)
    return list(descendants)


def _skip_copies_and_gain(model: ModelGraph, value: ir.Value) -> tuple[ir.Value, Tensor | None]:
    """Follow `value` through copies and at most one Mul by a constant. Return the last value, and that constant."""
    gain = None
    width = model.types.get_last_axis_size(value)
    while node := get_single_consumer(value):
        other_operands = [operand for operand in node.inputs if operand and operand is not value]
        factor = model.constants.get(other_operands[0]) if other_operands else None
        if is_op(node, "Mul") and gain is None and factor is not None and factor.ndim <= 1:
            gain = factor
        elif node.op_type not in _COPY_OPS or node.inputs[0] is not value or not _is_width_kept(model, node, width):
            break
        value = node.outputs[0]
    return value, gain


def _is_width_kept(model: ModelGraph, node: ir.Node, width: object) -> bool:
    """Return whether `node` preserves a last axis of size `width`. An unknown size counts as preserved."""
    if is_op(node, "Transpose"):
        permutation = list(node.attributes.get_ints("perm", []))
        return permutation[-1:] == [len(permutation) - 1]
    output_width = model.types.get_last_axis_size(node.outputs[0])
    return not (isinstance(output_width, int) and isinstance(width, int)) or output_width == width


def _find_exclusive_ancestors(value: ir.Value, layer_nodes: set[ir.Node]) -> set[ir.Node]:
    """Return the nodes that only `value` depends on. The search stops after more than `_MAX_LAYER_COUNT` layers."""
    producer = value.producer()
    pending = [producer] if producer else []
    nodes = set(pending)
    layer_count = 0
    while pending and layer_count <= _MAX_LAYER_COUNT:
        node = pending.pop()
        if node in layer_nodes:
            layer_count += 1
        for predecessor in node.predecessors():
            has_graph_output = any(output.is_graph_output() for output in predecessor.outputs)
            if predecessor not in nodes and not has_graph_output and nodes.issuperset(predecessor.successors()):
                nodes.add(predecessor)
                pending.append(predecessor)
    return nodes


def infer_block_channels(model: ModelGraph, block: ResidualBlock) -> ChannelGroup | None:
    """Infer the attention heads or the hidden neurons of `block` from the target shapes of its Reshape nodes.

    The other operators are not analyzed, so the caller must verify that the narrowed graph is correct.
    """
    last_layer = model.layers[block.last_layer]
    width = last_layer.shape[0]
    if any(model.layers[index].shape[1] % width for index in block.first_layers):
        return None
    repeat_counts = {index: model.layers[index].shape[1] // width for index in block.first_layers}
    first_outputs = [use.output for index in block.first_layers for use in model.layers[index].uses]
    block_nodes = {node for instance in block.instances for node in instance.nodes}
    values = _find_descendants(first_outputs, block_nodes.difference(*(use.nodes for use in last_layer.uses)))
    nodes = {node for node in map(ir.Value.producer, values) if node}
    target_shapes = read_target_shapes(model, values)

    group_size = 1
    if block.kind == "attention":
        head_size = infer_head_size(width, target_shapes)
        if not head_size or sum(repeat_counts.values()) != _ATTENTION_PROJECTION_COUNT:
            return None
        group_size = head_size
    channels = ChannelGroup(width // group_size, repeat_counts, {block.last_layer}, group_size=group_size)
    channels.values = dict.fromkeys(values, ChannelLayout())
    channels.splits = {node for node in nodes if is_op(node, "Split")}
    channels.reshape_dimensions = find_reshape_dimensions(channels, target_shapes)
    return channels
