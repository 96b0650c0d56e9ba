"""Narrow the operators between dense layers: per-channel constants, repeated heads, and constant sizes."""

from collections.abc import Mapping

import onnx_ir as ir
import torch
from torch import Tensor

from swishpress.graph.analysis.channels import ChannelGroup, ReshapeDimension
from swishpress.graph.cloning import GraphClone, to_array


def expand_channel_indices(indices: Tensor, channels: ChannelGroup, repeat_count: int = 1) -> Tensor:
    """Convert channel `indices` to element indices, on an axis that holds all channels `repeat_count` times."""
    offsets = torch.arange(channels.group_size, device=indices.device)
    elements = (indices[:, None] * channels.group_size + offsets).flatten()
    return torch.cat([elements + repeat * channels.width * channels.group_size for repeat in range(repeat_count)])


def narrow_channels(clone: GraphClone, channels: ChannelGroup, kept_indices: Tensor) -> None:
    """Keep only `kept_indices` of `channels`. The dense layers' own shapes are not changed here."""
    for value in channels.values:
        clone.get_value(value).shape = None
    for (node, position), layout in channels.constants.items():
        constant = node.inputs[position]
        assert constant is not None
        indices = expand_channel_indices(kept_indices, channels, layout.repeat_count).cpu()
        _replace_constant(clone, node, position, clone.source.constants[constant].index_select(layout.axis, indices))
    for reshape in dict.fromkeys(size.reshape for size in channels.reshape_dimensions):
        sizes = {
            size: len(kept_indices) * count
            for size, count in channels.reshape_dimensions.items()
            if size.reshape is reshape
        }
        _replace_reshape_sizes(clone, reshape, sizes)
    for split in sorted(channels.splits, key=lambda node: str(node.outputs[0].name)):
        part_sizes = [len(kept_indices) * channels.group_size] * len(split.outputs)
        if "split" in split.attributes:
            clone.get_node(split).attributes["split"] = ir.AttrInt64s("split", part_sizes)
        elif split.inputs[1:]:
            _replace_constant(clone, split, 1, torch.tensor(part_sizes))
    for node, name in channels.head_count_attributes:
        clone.get_node(node).attributes[name] = ir.AttrInt64(name, len(kept_indices))
    for repeat in channels.head_repeats:
        editor = clone.editor
        editor.insertion_point = clone.get_producer(repeat.result)
        source_indices = editor.add_constant(repeat.source_indices[kept_indices.cpu()].numpy(), "heads")
        clone.replace_value(
            repeat.result, editor.add_op("Gather", clone.get_value(repeat.source), source_indices, axis=1)
        )
        clone.get_value(repeat.result).shape = None


def _replace_constant(clone: GraphClone, node: ir.Node, position: int, tensor: Tensor) -> None:
    """Give `node` a new initializer, since other nodes may read the old one."""
    old_value = node.inputs[position]
    assert old_value is not None
    if tensor.is_floating_point():
        array = to_array(tensor, clone.source.types.get_dtype(old_value, *node.inputs))
    else:
        array = tensor.numpy()
    clone.get_node(node).replace_input_with(position, clone.editor.add_constant(array, str(old_value.name)))


def _replace_reshape_sizes(clone: GraphClone, reshape: ir.Node, sizes: Mapping[ReshapeDimension, int]) -> None:
    """Give `reshape` a new shape input, since other nodes may read the old one."""
    editor = clone.editor
    cloned_reshape = clone.get_node(reshape)
    editor.insertion_point = cloned_reshape
    shape = reshape.inputs[1]
    is_concatenated = next(iter(sizes)).part is not None
    concat = shape.producer() if shape and is_concatenated else None
    parts = []
    for part_index, value in enumerate(concat.inputs) if concat else [(None, shape)]:
        assert value is not None
        updates = {size.index: new_size for size, new_size in sizes.items() if size.part == part_index}
        if updates:
            array = clone.source.constants[value].numpy().copy()
            array[list(updates)] = list(updates.values())
            parts.append(editor.add_constant(array, "shape"))
        else:
            parts.append(clone.get_value(value))
    cloned_reshape.replace_input_with(1, editor.add_op("Concat", *parts, axis=0) if concat else parts[0])
