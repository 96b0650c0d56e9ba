"""Read the sizes that Reshape nodes hold as constants, to infer attention heads and to narrow them."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from swishpress.graph.analysis.channels import ChannelGroup, ReshapeDimension
from swishpress.graph.dependencies import is_op
from swishpress.graph.model import ModelGraph


class ShapeEntry(NamedTuple):
    """An element of a Reshape's target shape. Both fields are None if it is computed at run time."""

    dimension: ReshapeDimension | None
    size: int | None


def read_target_shapes(model: ModelGraph, values: Iterable[ir.Value]) -> list[list[ShapeEntry]]:
    """Return the target shape of each Reshape that produces one of `values`."""
    reshapes = (value.producer() for value in sorted(values, key=lambda value: str(value.name)))
    return [_read_target_shape(model, node) for node in reshapes if node and is_op(node, "Reshape")]


def find_reshape_dimensions(
    channels: ChannelGroup, target_shapes: Iterable[list[ShapeEntry]]
) -> dict[ReshapeDimension, int]:
    """Return the `reshape_dimensions` of `channels`: the entries that hold their total size or their head count."""
    total_size = channels.width * channels.group_size
    dimensions = {}
    for *leading, last in filter(None, target_shapes):
        # With a single head, the last entry of [batch, tokens, heads, head size] is `total_size` but must not change.
        is_head_size = channels.width == 1 and len(leading) > 2
        if last.dimension and last.size and last.size > 0 and last.size % total_size == 0 and not is_head_size:
            dimensions[last.dimension] = last.size // channels.width
        if channels.group_size > 1:
            for entry in leading[1:]:
                if entry.dimension and entry.size == channels.width:
                    dimensions[entry.dimension] = 1
    return dimensions


def infer_head_size(width: int, target_shapes: Iterable[list[ShapeEntry]]) -> int | None:
    """Find the first shape that ends in a head count and a head size with the product `width`. One may be -1."""
    for shape in target_shapes:
        if len(shape) <= 2:
            continue
        head_count = shape[-2].size
        head_size = shape[-1].size
        if not head_count or not head_size:
            continue
        product = head_count * head_size
        if product == width or (product < 0 and width % product == 0):
            return head_size if head_size > 0 else width // head_count
    return None


def _read_target_shape(model: ModelGraph, reshape: ir.Node) -> list[ShapeEntry]:
    """Return the entries of the shape input of `reshape`. A part that is computed at run time is one unknown entry."""
    shape = reshape.inputs[1]
    producer = shape.producer() if shape and shape not in model.constants else None
    parts = list(enumerate(producer.inputs)) if producer and is_op(producer, "Concat") else [(None, shape)]
    entries = []
    for part_index, value in parts:
        if value is None or value not in model.constants:
            entries.append(ShapeEntry(None, None))
            continue
        for index, size in enumerate(model.constants[value].tolist()):
            entries.append(ShapeEntry(ReshapeDimension(reshape, part_index, index), size))
    return entries
