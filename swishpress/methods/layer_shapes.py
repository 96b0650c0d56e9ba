"""Prune a student to given layer shapes. The error curves choose which channels remain, but not how many."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from swishpress.execution.student import Student
from swishpress.graph.analysis.blocks import ResidualBlock
from swishpress.graph.analysis.channels import ChannelGroup
from swishpress.graph.layer import DenseLayer
from swishpress.methods.compressor import Pruner
from swishpress.methods.method import Allocation, CompressibleUnit, LayerRank


@dataclass(frozen=True)
class LayerShape:
    """`input_indices` are the columns that a first layer reads, if it selects them."""

    input_size: int
    output_size: int
    rank: int | None = None
    input_indices: tuple[int, ...] | None = None


# By layer key. A layer that is absent is removed.
LayerShapes = Mapping[str, LayerShape]


def prune_to_shapes(
    student: Student, shapes: LayerShapes, width_factor: float, create_pruner: Callable[[Student], Pruner]
) -> Student:
    """Hidden widths and ranks are `width_factor` times those of `shapes`, and never more than they were."""
    pruner = create_pruner(student)
    while indices := [index for index in pruner.removable_layers if student.model.layers[index].key not in shapes]:
        student = pruner.remove_layer(indices[0])
        pruner = create_pruner(student)

    layers = student.model.layers
    allocation: Allocation = {}
    selected_inputs = {}
    for unit, curve in pruner.error_curves.items():
        size = _get_unit_size(unit, layers, shapes)
        if size is None:
            continue
        if isinstance(unit, ChannelGroup) and not unit.producers:
            input_indices = shapes[layers[min(unit.consumers)].key].input_indices
            if input_indices and size < unit.width:
                selected_inputs[unit] = torch.tensor(input_indices, device=student.device)
        elif width_factor > 1:
            size = int(curve.sizes[curve.sizes >= math.ceil(width_factor * size)].min(initial=curve.sizes[-1]))
        if size < curve.sizes[-1]:
            allocation[unit] = size
    plan = pruner.build_plan(allocation)
    structure = replace(plan.structure, kept_channels={**plan.structure.kept_channels, **selected_inputs})
    return pruner.apply_plan(replace(plan, structure=structure))


def _get_unit_size(unit: CompressibleUnit, layers: list[DenseLayer], shapes: LayerShapes) -> int | None:
    """Return None if `shapes` leaves the unit as it is."""
    if isinstance(unit, ResidualBlock):
        return None if layers[unit.last_layer].key in shapes else 0
    if isinstance(unit, LayerRank):
        shape = shapes.get(layers[unit.layer_index].key)
        return shape.rank if shape else None
    if isinstance(unit, ChannelGroup):
        keys = (layers[index].key for index in unit.consumers)
        return max((math.ceil(shapes[key].input_size / unit.group_size) for key in keys if key in shapes), default=None)
    return None
