"""An ONNX graph, with the results of the analyses that the rest of a job needs."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from swishpress.graph.branches import find_executed_nodes
from swishpress.graph.constants import Constants
from swishpress.graph.dependencies import is_op
from swishpress.graph.heads import Decision, find_heads
from swishpress.graph.layer import DenseLayer, LayerUse
from swishpress.graph.protos import InferredTypes
from swishpress.graph.signature import Signature


@dataclass(frozen=True)
class ModelGraph:
    """The structure of a model. The weights of its `layers` are held by a `Student`.

    A graph that was read from a file still has that file's initializers. A graph that `restructure_model` derived
    has only placeholders for the weights of `layers`, and cannot be serialized or run until it is exported.

    Attributes:
        layers: The dense layers that compression may change.
        all_layers: `layers`, and the fixed layers.
        attention_nodes: The Softmax or Attention node of each attention operation.
    """

    onnx: ir.Model
    signature: Signature
    constants: Constants
    types: InferredTypes
    layers: list[DenseLayer]
    all_layers: list[DenseLayer]
    attention_nodes: set[ir.Node]
    heads: list[ir.Value]
    decisions: list[Decision]

    @property
    def head_names(self) -> list[str]:
        return [str(head.name) for head in self.heads]

    @property
    def evaluated_names(self) -> list[str]:
        return [*self.head_names, *(decision.name for decision in self.decisions)]

    @property
    def masks_with_infinity(self) -> bool:
        """Whether the graph may mask a logit with infinity. In any other model, infinity is an overflow."""
        scalars = (constant for constant in self.constants.values() if constant.numel() == 1)
        return any(scalar.isinf() for scalar in scalars) or any(is_op(node, "Log") for node in self.onnx.graph)

    @property
    def multiplications(self) -> int:
        return sum(layer.multiplications for layer in self.all_layers)

    def select_executed_uses(self, layers: Iterable[DenseLayer]) -> list[LayerUse]:
        """Return the uses of `layers` that are in none of the signature's `skipped_branches`."""
        executed_nodes = find_executed_nodes(self.onnx.graph.outputs, self.signature.skipped_branches)
        return [use for layer in layers for use in layer.uses if use.nodes[-1] in executed_nodes]

    def freeze_layers_except(self, keys: Collection[str]) -> "ModelGraph":
        """Return the model with every layer fixed whose key is not in `keys`, or that only a skipped branch uses."""
        executed_uses = set(self.select_executed_uses(self.all_layers))
        all_layers = [
            replace(layer, fixed=layer.fixed or layer.key not in keys or layer.uses[0] not in executed_uses)
            for layer in self.all_layers
        ]
        layers = [layer for layer in all_layers if not layer.fixed]
        layer_outputs = [use.output for use in self.select_executed_uses(layers)]
        heads, decisions = find_heads(self.onnx.graph, layer_outputs, self.types, self.signature.skipped_branches)
        return replace(self, layers=layers, all_layers=all_layers, heads=heads, decisions=decisions)

    def replace_ranks(self, ranks: Sequence[int | None]) -> "ModelGraph":
        """Return the model with one of `ranks` for each of `layers`. The graph is shared, since no value changes."""
        layers = [replace(layer, rank=rank) for layer, rank in zip(self.layers, ranks, strict=True)]
        layers_by_key = {layer.key: layer for layer in layers}
        all_layers = [layers_by_key.get(layer.key, layer) for layer in self.all_layers]
        return replace(self, layers=layers, all_layers=all_layers)
