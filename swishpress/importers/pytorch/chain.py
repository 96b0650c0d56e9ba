"""Enumerate the chains (sequential architectures) that are consistent with a state dict.

A state dict records neither the order of the layers nor the activations between them. Shapes and the indices in the
layers' names narrow the choice. The labels, or the user, must decide among the rest.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from swishpress.api.errors import format_names
from swishpress.graph.limits import MAX_WEIGHT_BYTES, require_within_limit
from swishpress.importers.pytorch.checkpoint import StateDict
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.importers.pytorch.graph_builder import GraphBuilder
from swishpress.importers.pytorch.operations import add_operation


@dataclass(frozen=True)
class ChainSearchConfig:
    max_layers: int = 400
    # A file with more possible layer orders, or more positions for its BatchNorm layers, is refused as ambiguous.
    max_orders: int = 24
    # The limit on the steps of each search.
    max_attempts: int = 20_000


_CONFIG = ChainSearchConfig()
_BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")
_TOO_MANY_ORDERS = "The layers' names and shapes allow too many orders to tell which is right."


@dataclass(frozen=True)
class _Layer:
    """A Linear or BatchNorm layer. `tensors` is keyed by parameter name."""

    name: str
    tensors: dict[str, Tensor]

    @property
    def is_batch_norm(self) -> bool:
        return "running_mean" in self.tensors

    @property
    def input_width(self) -> int:
        return self.output_width if self.is_batch_norm else self.tensors["weight"].shape[1]

    @property
    def output_width(self) -> int:
        return len(self.tensors["running_mean" if self.is_batch_norm else "weight"])

    @property
    def name_pattern(self) -> str:
        """The name without its indices, so the same for `fc1` and `fc12`."""
        return re.sub(r"\d+", "#", self.name)

    @property
    def parent_name(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def name_indices(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.name)))

    def is_directly_after(self, previous: "_Layer") -> bool:
        """Return whether both have consecutive indices in one container, which leaves no index for an activation."""
        parent_name, _, index = previous.name.rpartition(".")
        return index.isdecimal() and self.name == f"{parent_name}.{int(index) + 1}".removeprefix(".")


LayerOrder = tuple[_Layer, ...]


@dataclass(frozen=True)
class Chain:
    """Layers in execution order, with None for each activation."""

    steps: tuple[_Layer | None, ...]
    # torch's default, since a state dict does not record it.
    batch_norm_epsilon: float = 1e-5

    @property
    def has_batch_norm(self) -> bool:
        return any(step and step.is_batch_norm for step in self.steps)

    def list_assumptions(self) -> list[str]:
        """Return notes on what the file does not record, and the labels may not show."""
        notes = [
            "A file of weights does not record a final activation, and none was assumed. If the model ends in one, "
            "such as a sigmoid or softmax, apply it to the result's output, or send the model as ONNX."
        ]
        if self.has_batch_norm:
            notes.append(
                "A file of weights does not record BatchNorm's epsilon, and torch's default, "
                f"{self.batch_norm_epsilon}, was assumed. If the model sets eps, send it as ONNX."
            )
        return notes

    def describe_steps(self, activation: str) -> str:
        """Return the steps as text. The middle of a long chain is omitted."""
        names = [
            format_names([step.name]) if step else activation for step in self.steps if step or activation != "none"
        ]
        return " > ".join(names if len(names) <= 30 else [*names[:20], "...", *names[-5:]])

    def build_graph(self, activation: str, *, skip_length: int = 0, force_float32: bool = False) -> ir.Model:
        """Return the ONNX graph.

        If `skip_length` is positive, each run of that many hidden layers gets a skip connection where the widths match.
        If `force_float32` is true the graph is in float32, since onnxruntime lacks several activations in float64.
        """
        layers = [step for step in self.steps if step]
        builder = GraphBuilder(
            [] if force_float32 else (tensor for layer in layers for tensor in layer.tensors.values())
        )
        builder.initializer_names = {
            id(tensor): f"{layer.name}.{key}" for layer in layers for key, tensor in layer.tensors.items()
        }
        x = builder.get_input()
        width = 0
        block_input = x
        block_input_width = 0
        linear_count = 0
        for step in self.steps:
            if step is None:
                if activation != "none":
                    x = add_operation(builder, "silu" if activation == "swish" else activation, x)
                if skip_length and (linear_count - 1) % skip_length == 0:
                    if width == block_input_width:
                        x = add_operation(builder, "add", x, block_input)
                    block_input = x
                    block_input_width = width
            elif step.is_batch_norm:
                tensors = map(step.tensors.get, _BATCH_NORM_TENSORS)
                x = add_operation(builder, "batch_norm", x, *tensors, self.batch_norm_epsilon)
            else:
                x = add_operation(builder, "linear", x, step.tensors["weight"], step.tensors.get("bias"))
                width = step.output_width
                linear_count += 1
        return builder.build_model(x)


def find_chains(state: StateDict) -> list[Chain]:
    layers = _group_into_layers(state)
    require_within_limit("layers", len(layers), _CONFIG.max_layers)
    linear_layers = [layer for layer in layers if not layer.is_batch_norm]
    linear_patterns = {layer.name_pattern for layer in linear_layers}
    # A BatchNorm whose name has the same pattern as a Linear layer's is ordered with those, by its index.
    indexed_layers = [layer for layer in layers if layer.name_pattern in linear_patterns]
    separate_norms = [layer for layer in layers if layer.name_pattern not in linear_patterns]
    separate_norms.sort(key=lambda layer: layer.name_indices)

    orders = list(itertools.islice(_generate_orders(indexed_layers), _CONFIG.max_orders + 1))
    if not orders:
        shapes = (
            f"{format_names([layer.name])} {layer.input_width}x{layer.output_width}" for layer in linear_layers[:12]
        )
        raise create_unsupported_model_error(
            f"The layers ({', '.join(shapes)}) do not fit end to end, so the model is not a plain chain."
        )
    if len(orders) > _CONFIG.max_orders:
        raise create_unsupported_model_error(_TOO_MANY_ORDERS)
    chains = [
        chain
        for order in orders
        for order_with_norms in _insert_norms(order, separate_norms)
        for chain in _insert_activations(order_with_norms)
    ]
    if not chains:
        norm_names = format_names(layer.name for layer in separate_norms)
        raise create_unsupported_model_error(f"The file does not determine the positions of the layers {norm_names}.")
    return chains


def _group_into_layers(state: StateDict) -> list[_Layer]:
    """Refuses a state dict with any tensor that belongs to neither a Linear nor a BatchNorm layer."""
    require_within_limit("bytes of weights", sum(4 * tensor.numel() for tensor in state.values()), MAX_WEIGHT_BYTES)
    tensors_by_layer: dict[str, StateDict] = defaultdict(dict)
    for key, tensor in state.items():
        layer_name, _, parameter_name = key.rpartition(".")
        tensors_by_layer[layer_name][parameter_name] = tensor
    unused_keys = []
    for layer_name, tensors in tensors_by_layer.items():
        weight = tensors.get("weight", torch.empty(0))
        used_names: tuple[str, ...] = ()
        if {"running_mean", "running_var"} <= tensors.keys():
            used_names = (*_BATCH_NORM_TENSORS, "num_batches_tracked")
        elif weight.ndim == 2 and weight.is_floating_point():
            used_names = ("weight", "bias")
        unused_keys += [f"{layer_name}.{name}".removeprefix(".") for name in tensors if name not in used_names]
    if unused_keys:
        raise create_unsupported_model_error(
            f"A plain chain of Linear and BatchNorm layers would leave {format_names(unused_keys)} unused."
        )
    return [_Layer(name, tensors) for name, tensors in tensors_by_layer.items()]


def _generate_orders(layers: list[_Layer]) -> Iterator[LayerOrder]:
    """Yield the orders in which adjacent widths match, and layers of one name pattern are sorted by index."""
    queues_by_pattern: dict[str, list[_Layer]] = defaultdict(list)
    for layer in sorted(layers, key=lambda layer: layer.name_indices):
        queues_by_pattern[layer.name_pattern].append(layer)
    attempt_counter = itertools.count()

    def extend_order(order: LayerOrder, queues: list[list[_Layer]]) -> Iterator[LayerOrder]:
        if next(attempt_counter) > _CONFIG.max_attempts:
            raise create_unsupported_model_error(_TOO_MANY_ORDERS)
        if not any(queues):
            yield order
        for index, queue in enumerate(queues):
            if queue and (not order or order[-1].output_width == queue[0].input_width):
                yield from extend_order((*order, queue[0]), [*queues[:index], queue[1:], *queues[index + 1 :]])

    return extend_order((), list(queues_by_pattern.values()))


def _insert_norms(order: LayerOrder, norms: list[_Layer]) -> Iterator[LayerOrder]:
    """Yield each way to insert `norms` (such as `bn1`, `bn2`), in order, before layers with the same input width."""
    combinations = itertools.islice(itertools.combinations(range(len(order)), len(norms)), _CONFIG.max_attempts)
    valid_combinations = (
        indices
        for indices in combinations
        if all(order[index].input_width == norm.input_width for index, norm in zip(indices, norms, strict=True))
    )
    insertions = list(itertools.islice(valid_combinations, _CONFIG.max_orders + 1))
    if len(insertions) > _CONFIG.max_orders:
        return
    for indices in insertions:
        norms_by_index = dict(zip(indices, norms, strict=True))
        yield tuple(step for index, layer in enumerate(order) for step in (norms_by_index.get(index), layer) if step)


def _insert_activations(order: LayerOrder) -> Iterator[Chain]:
    """Yield chains with one activation between consecutive Linear layers: after any BatchNorm there, or before it."""
    # An nn.Sequential skips an index for each activation. An nn.ModuleList skips none.
    parents_with_gaps = {
        layer.parent_name
        for layer, next_layer in itertools.pairwise(order)
        if layer.parent_name == next_layer.parent_name and not next_layer.is_directly_after(layer)
    }

    def can_insert_after(index: int) -> bool:
        layer = order[index]
        next_layer = order[index + 1]
        if not next_layer.is_directly_after(layer):
            return True
        return not next_layer.is_batch_norm and layer.parent_name not in parents_with_gaps

    linear_indices = [index for index, layer in enumerate(order) if not layer.is_batch_norm]
    choices = [list(filter(can_insert_after, range(start, end))) for start, end in itertools.pairwise(linear_indices)]
    latest_indices = frozenset(indices[-1] for indices in choices if indices)
    earliest_indices = frozenset(indices[0] for indices in choices if indices)
    for activation_indices in dict.fromkeys([latest_indices, earliest_indices]):
        steps: list[_Layer | None] = []
        for index, layer in enumerate(order):
            steps.append(layer)
            if index in activation_indices:
                steps.append(None)
        yield Chain(tuple(steps))
