"""Find the channels and the layers that can be removed from a graph without changing its other operators.

A channel group is a set of values that share an axis. It can be narrowed if only dense layers produce it, only dense
layers consume it, and no operator between them mixes its channels. A skip connection or a gate puts several layers in
one group. Outside a transformer, the inputs of a first layer are also a group.

A group extends through elementwise operators, fused or decomposed normalizations, Transpose, a reshape that preserves
the last axis, and a Split into equal parts, as in a GLU. Any other operator prevents narrowing.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor

from swishpress.graph.dependencies import find_descendant_values, get_operator_name, is_op
from swishpress.graph.model import ModelGraph
from swishpress.graph.operators import ELEMENTWISE_OPERATORS, bind_operator

# These mix a row's channels only through their mean and variance, which fine-tuning quickly compensates for.
_NORMALIZATION_OPS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
# The reductions of a decomposed normalization.
_STATISTICS_OPS = ("ReduceMean", "ReduceL2")
_RESHAPE_OPS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class ChannelLayout:
    """A value has its channels on the negative `axis`, `repeat_count` times in sequence if a Split follows."""

    axis: int = -1
    repeat_count: int = 1


@dataclass(frozen=True)
class ReshapeDimension:
    """The element at `index` of a Reshape's target shape, or of input `part` of the Concat that computes that shape."""

    reshape: ir.Node
    part: int | None
    index: int


@dataclass(frozen=True)
class HeadRepeat:
    """Head i of `result`, on axis 1, is head `source_indices[i]` of the keys or values `source`."""

    result: ir.Value
    source: ir.Value
    source_indices: Tensor


@dataclass(eq=False)
class ChannelGroup:
    """Everything that must be narrowed together.

    Attributes:
        width: The number of channels.
        producers: Maps the index of each layer that outputs the channels to its repeat count. Empty for the inputs of
            a first layer. A producer's further outputs follow the channels, and are kept.
        consumers: The indices of the layers that take the channels as inputs.
        constants: The node inputs, as (node, input index), that are constants with one element per channel.
        reshape_dimensions: Maps each Reshape dimension that is a multiple of `width` to that multiple.
        splits: The Split nodes that separate the repeats.
        has_normalization: Whether a normalization lies between the producers and the consumers.
        group_size: The number of adjacent elements in one channel. In attention, a channel is a head.
        partition_count: The channels form this many consecutive partitions, which must keep equally many each.
        head_count_attributes: The attributes, as (node, name), that equal `width`.
        head_repeats: The keys and values that are repeated for each of these query heads.
    """

    width: int
    producers: dict[int, int] = field(default_factory=dict)
    consumers: set[int] = field(default_factory=set)
    values: dict[ir.Value, ChannelLayout] = field(default_factory=dict)
    constants: dict[tuple[ir.Node, int], ChannelLayout] = field(default_factory=dict)
    reshape_dimensions: dict[ReshapeDimension, int] = field(default_factory=dict)
    splits: set[ir.Node] = field(default_factory=set)
    has_normalization: bool = False
    group_size: int = 1
    partition_count: int = 1
    head_count_attributes: list[tuple[ir.Node, str]] = field(default_factory=list)
    head_repeats: list[HeadRepeat] = field(default_factory=list)


def find_channels(model: ModelGraph) -> list[ChannelGroup]:
    """Return the groups that can be narrowed: those between dense layers, then the inputs of first layers."""
    tracer = _ChannelTracer(model)
    groups = list[ChannelGroup]()
    visited = set[ir.Value]()
    for layer in model.layers:
        layer_input = layer.uses[0].input
        if layer_input not in visited:
            channels = ChannelGroup(layer.shape[0])
            if tracer.trace_group(channels, layer_input):
                groups.append(channels)
            visited.update(channels.values)
    layer_outputs = [use.output for layer in model.layers for use in layer.uses]
    layer_descendants = find_descendant_values(model.onnx.graph, layer_outputs)
    for index, layer in enumerate(model.layers):
        if len(layer.uses) == 1 and layer.uses[0].input not in layer_descendants and not model.attention_nodes:
            groups.append(ChannelGroup(layer.shape[0], consumers={index}))
    return groups


# Values that belong to a group, with their layouts.
_Members = list[tuple[ir.Value, ChannelLayout]]


class _MatrixAxis(NamedTuple):
    """The rows (`axis` 0) or the columns (`axis` 1) of a dense layer's matrix."""

    layer_index: int
    axis: int


class _ChannelTracer:
    """Collects a `ChannelGroup` by a graph traversal.

    Each `_visit` method records what it finds in `channels`, and returns the further values that have the same
    channels, or None if the group cannot be narrowed.
    """

    def __init__(self, model: ModelGraph) -> None:
        self._model = model
        self._axes_by_output: dict[ir.Value, _MatrixAxis] = {}
        self._axes_by_first_node: dict[ir.Node, _MatrixAxis] = {}
        for index, layer in enumerate(model.layers):
            for use in layer.uses:
                self._axes_by_output[use.output] = _MatrixAxis(index, 0 if use.transposed else 1)
                self._axes_by_first_node[use.nodes[0]] = _MatrixAxis(index, 1 if use.transposed else 0)

    def trace_group(self, channels: ChannelGroup, start: ir.Value) -> bool:
        """Add everything that must be narrowed with `start` to `channels`, and return whether it can be narrowed."""
        pending: _Members = [(start, ChannelLayout())]
        while pending:
            value, layout = pending.pop()
            if value in channels.values:
                if channels.values[value] != layout:
                    return False
                continue
            channels.values[value] = layout
            if value.is_graph_output() or value in self._model.heads:
                return False
            neighbors = [(value.producer(), self._axes_by_output.get(value))]
            neighbors += [(consumer, self._axes_by_first_node.get(consumer)) for consumer, _ in value.uses()]
            for node, matrix_axis in neighbors:
                if matrix_axis is None:
                    members = self._visit_operator(channels, node, value, layout)
                else:
                    members = self._visit_layer(channels, matrix_axis, layout)
                if members is None:
                    return False
                pending += members
        return bool(channels.producers)

    def _visit_layer(self, channels: ChannelGroup, matrix_axis: _MatrixAxis, layout: ChannelLayout) -> _Members | None:
        index, axis = matrix_axis
        layer = self._model.layers[index]
        if layout.axis != -1 or layer.shape[axis] != channels.width * layout.repeat_count:
            return None
        if axis == 1:
            channels.producers[index] = layout.repeat_count
        elif layout.repeat_count == 1:
            channels.consumers.add(index)
        else:
            return None
        return [(use.sides[axis], layout) for use in layer.uses]

    def _visit_operator(
        self, channels: ChannelGroup, node: ir.Node | None, value: ir.Value, layout: ChannelLayout
    ) -> _Members | None:
        """Visit `node`, which produces or consumes `value`."""
        model = self._model
        if node is None or node.graph is not model.onnx.graph or not bind_operator(node, model.onnx.opset_imports[""]):
            return None
        name = get_operator_name(node)
        rank = len(model.types.get_shape(value) or ())
        # BatchNormalization works on axis 1, which is the last axis only at rank 2.
        is_batch_norm = name == "BatchNormalization" and rank == 2
        if is_batch_norm or (name in _NORMALIZATION_OPS and node.attributes.get_int("axis", -1) == -1):
            channels.has_normalization = True
            return self._visit_elementwise(channels, node, layout) if layout.axis == -1 else None
        if name in ELEMENTWISE_OPERATORS:
            return self._visit_elementwise(channels, node, layout)

        data_input = node.inputs[0]
        is_input = value is data_input
        if data_input is None or not (is_input or value.producer() is node):
            return None
        if name in _RESHAPE_OPS:
            is_preserved = layout.axis == -1 and self._check_reshape(channels, node, layout.repeat_count)
            return [(data_input, layout), (node.outputs[0], layout)] if is_preserved else None
        if not rank:
            return None
        if name in _STATISTICS_OPS and is_input and node.attributes.get_int("keepdims", 1) == 1:
            channels.has_normalization = True
            reduced_axes = [axis % rank - rank for axis in self._get_integers(node, "axes")]
            return [] if reduced_axes == [layout.axis] else None
        if name == "Shape":
            return [] if self._is_axis_unused(node, rank, layout.axis % rank) else None
        if name == "Transpose":
            permutation = list(node.attributes.get_ints("perm", range(rank)[::-1]))
            axis = permutation.index(layout.axis % rank) if is_input else permutation[layout.axis]
            return [(node.outputs[0] if is_input else data_input, ChannelLayout(axis - rank, layout.repeat_count))]
        if name == "Split" and node.attributes.get_int("axis", 0) % rank - rank == layout.axis:
            return self._visit_split(channels, node, data_input, layout.axis)
        return None

    def _visit_split(self, channels: ChannelGroup, split: ir.Node, data_input: ir.Value, axis: int) -> _Members | None:
        has_equal_parts = set(self._get_integers(split, "split")) <= {channels.width}
        has_constant_sizes = all(value in self._model.constants for value in split.inputs[1:])
        if not (has_equal_parts and has_constant_sizes):
            return None
        channels.splits.add(split)
        outputs = [(output, ChannelLayout(axis)) for output in split.outputs]
        return [(data_input, ChannelLayout(axis, len(outputs))), *outputs]

    def _visit_elementwise(self, channels: ChannelGroup, node: ir.Node, layout: ChannelLayout) -> _Members | None:
        """Record the per-channel constants of `node`. An operand that is broadcast over the channels is unchanged."""
        members = [(node.outputs[0], layout)]
        width = channels.width * layout.repeat_count
        for input_index, value in enumerate(node.inputs):
            if value is None:
                continue
            constant = self._model.constants.get(value)
            shape = self._model.types.get_shape(value) if constant is None else constant.shape
            size = None
            if shape is not None:
                size = shape[layout.axis] if len(shape) >= -layout.axis else 1
            if constant is None:
                if size != 1 or width == 1:
                    members.append((value, layout))
            elif size == width and width > 1:
                channels.constants[node, input_index] = layout
            elif size != 1:
                return None
        return members

    def _get_integers(self, node: ir.Node, attribute_name: str = "") -> list[int]:
        """Return the constant second input of `node`, or else `attribute_name`, which earlier opsets use instead."""
        operand = node.inputs[1] if len(node.inputs) > 1 else None
        if operand is not None and operand in self._model.constants:
            return self._model.constants[operand].reshape(-1).tolist()
        return list(node.attributes.get_ints(attribute_name, []))

    def _is_axis_unused(self, shape_node: ir.Node, rank: int, axis: int) -> bool:
        """Return whether the consumers of `shape_node` never read the size of `axis`, as with `x.size(0)`."""
        start = shape_node.attributes.get_int("start", 0)
        end = shape_node.attributes.get_int("end", rank)
        returned_axes = range(rank)[start:end]
        if axis not in returned_axes:
            return True
        for consumer, _ in shape_node.outputs[0].uses():
            indices = self._get_integers(consumer) if is_op(consumer, "Gather") else []
            if not indices or any(returned_axes[index] == axis for index in indices):
                return False
        return True

    def _check_reshape(self, channels: ChannelGroup, node: ir.Node, repeat_count: int) -> bool:
        """Return whether `node` preserves the last axis. Record a target shape that has the width as a constant."""
        model = self._model
        data_input = node.inputs[0]
        assert data_input is not None
        width = channels.width * repeat_count
        if model.types.get_last_axis_size(data_input) != width:
            return False
        has_same_width = model.types.get_last_axis_size(node.outputs[0]) == width
        if not is_op(node, "Reshape"):
            return has_same_width
        part_index = None
        shape = node.inputs[1] if len(node.inputs) > 1 else None
        producer = shape.producer() if shape and shape not in model.constants else None
        if producer and is_op(producer, "Concat"):
            part_index = len(producer.inputs) - 1
            shape = producer.inputs[-1]
        sizes = model.constants.get(shape) if shape else None
        if sizes is None or not sizes.numel():
            return False
        if sizes[-1] <= 0:
            return has_same_width
        channels.reshape_dimensions[ReshapeDimension(node, part_index, -1)] = repeat_count
        return int(sizes[-1]) == width


def find_removable_layers(model: ModelGraph, groups: list[ChannelGroup]) -> dict[int, int]:
    """Map each inner layer of a sequential chain to its successor, which would take over the layer's input."""
    pairs = [
        (*group.producers, *group.consumers) for group in groups if len(group.producers) == len(group.consumers) == 1
    ]
    links = [pair for pair in pairs if all(len(model.layers[index].uses) == 1 for index in pair)]
    successors = {successor for _, successor in links}

    def has_same_leading_axes(layer: int, successor: int) -> bool:
        if not _is_output_reshaped(groups, layer):
            return True
        layer_shape = model.types.get_shape(model.layers[layer].uses[0].input)
        successor_shape = model.types.get_shape(model.layers[successor].uses[0].input)
        return layer_shape is not None and successor_shape is not None and layer_shape[:-1] == successor_shape[:-1]

    return {
        layer: successor
        for layer, successor in links
        if layer in successors and has_same_leading_axes(layer, successor)
    }


def _is_output_reshaped(groups: list[ChannelGroup], layer_index: int) -> bool:
    nodes = (value.producer() for group in groups if layer_index in group.producers for value in group.values)
    return any(node and node.op_type in (*_RESHAPE_OPS, "Transpose") for node in nodes)
