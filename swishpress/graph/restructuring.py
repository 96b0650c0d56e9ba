"""Derive a narrower or shallower `ModelGraph`. No layer's weights are read or written."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir
from torch import Tensor

from swishpress.api.errors import Code, translate_errors
from swishpress.graph.analysis.blocks import ResidualBlock
from swishpress.graph.analysis.channels import ChannelGroup
from swishpress.graph.analysis.dense_layers import mark_hidden_layers
from swishpress.graph.attention import find_attention_nodes
from swishpress.graph.cloning import GraphClone
from swishpress.graph.constants import fold_constants
from swishpress.graph.layer import DenseLayer, LayerUse
from swishpress.graph.model import ModelGraph
from swishpress.graph.passes.insert_weight_placeholders import insert_weight_placeholders
from swishpress.graph.passes.narrow_channels import narrow_channels
from swishpress.graph.passes.remove_block import remove_block
from swishpress.graph.passes.remove_unread_lookups import remove_unread_lookups
from swishpress.graph.passes.remove_unused_nodes import remove_unused_nodes
from swishpress.graph.passes.select_inputs import select_inputs
from swishpress.graph.protos import InferredTypes


@dataclass(frozen=True)
class StructuralChanges:
    """What pruning changes in a graph.

    Attributes:
        kept_channels: The indices that remain of each narrowed set of channels.
        removed_blocks: Each removed residual block, with the constant that replaces its output.
        bypassed_layers: Maps the index of each removed layer to that of its successor, which takes over its input.
    """

    kept_channels: Mapping[ChannelGroup, Tensor] = field(default_factory=dict)
    removed_blocks: Mapping[ResidualBlock, Tensor | None] = field(default_factory=dict)
    bypassed_layers: Mapping[int, int] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.kept_channels or self.removed_blocks or self.bypassed_layers)


def restructure_model(
    model: ModelGraph, changes: StructuralChanges, shapes: Sequence[tuple[int, int]], batch_value_names: Collection[str]
) -> ModelGraph:
    """Return the model after `changes`, with weight placeholders. Its layers keep their keys and their order.

    `shapes` has the new shape of each of `model.layers`. The values in `batch_value_names` are precomputed in the
    training batches, so the graph must go on reading them. Raises `SwishpressError` if the result is inconsistent.
    """
    clone = GraphClone(model)
    resized_layers = {
        layer.key: replace(layer, shape=shape, rank=None) for layer, shape in zip(model.layers, shapes, strict=True)
    }
    use_nodes = {
        use: tuple(map(clone.get_node, use.nodes)) for layer in model.all_layers if layer.fixed for use in layer.uses
    }
    for layer in resized_layers.values():
        for use in layer.uses:
            use_nodes[use] = insert_weight_placeholders(clone, layer, use)

    for removed_index, successor_index in changes.bypassed_layers.items():
        (removed_use,) = model.layers[removed_index].uses
        (successor_use,) = model.layers[successor_index].uses
        use_nodes[successor_use][0].replace_input_with(0, clone.get_value(removed_use.input))
    for channels, kept_indices in changes.kept_channels.items():
        if channels.producers:
            narrow_channels(clone, channels, kept_indices)
        else:
            (use,) = model.layers[min(channels.consumers)].uses
            select_inputs(clone, use_nodes[use][0], use.input, kept_indices, batch_value_names)
    for block, mean_output in changes.removed_blocks.items():
        for instance in block.instances:
            remove_block(clone, instance, mean_output)
    remove_unused_nodes(clone.onnx.graph)
    if any(not channels.producers for channels in changes.kept_channels):
        remove_unread_lookups(clone.onnx)

    layers = (_bind_cloned_uses(resized_layers.get(layer.key, layer), use_nodes) for layer in model.all_layers)
    return _build_model(clone, [layer for layer in layers if layer.uses])


def _bind_cloned_uses(layer: DenseLayer, use_nodes: Mapping[LayerUse, tuple[ir.Node, ...]]) -> DenseLayer:
    """Return `layer` with its uses in the cloned graph, without those that were removed."""
    uses = []
    for use in layer.uses:
        nodes = use_nodes[use]
        if nodes[0].graph is not None:
            layer_input = nodes[0].inputs[0]
            assert layer_input is not None
            uses.append(replace(use, input=layer_input, nodes=nodes))
    return replace(layer, uses=tuple(uses), stored_products=())


def _build_model(clone: GraphClone, layers: list[DenseLayer]) -> ModelGraph:
    graph = clone.onnx.graph
    all_layers = mark_hidden_layers(graph, layers)
    with translate_errors(Code.INVALID_MODEL, "The pruned graph is inconsistent."):
        return replace(
            clone.source,
            onnx=clone.onnx,
            constants=fold_constants(clone.onnx),
            types=InferredTypes(clone.onnx),
            layers=[layer for layer in all_layers if not layer.fixed],
            all_layers=all_layers,
            attention_nodes=find_attention_nodes(graph),
            heads=[clone.get_value(head) for head in clone.source.heads],
        )
