"""Run the differentiable part of a graph in torch. The caller applies each dense layer, so no weights are held here.

That part is the dense layers and the supported operators after them. onnxruntime computes its inputs. An unsupported
operator is a boundary: its inputs become additional outputs to match, and its results are taken from the original.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from swishpress.execution.batches import Batch, BatchBuilder
from swishpress.execution.device_constants import DeviceConstants
from swishpress.execution.steps import Step, find_host_values, plan_steps
from swishpress.graph.analysis.blocks import ResidualBlock, find_blocks
from swishpress.graph.analysis.channels import ChannelGroup, find_channels
from swishpress.graph.constants import as_tensor
from swishpress.graph.dependencies import find_row_dependent_values, get_node_inputs, is_op
from swishpress.graph.model import ModelGraph
from swishpress.graph.passes.make_batch_dynamic import make_shape_dynamic

# Computes a dense layer's outputs from its index and its inputs.
LayerFunction = Callable[[int, Tensor], Tensor]
# Yields each dense layer's index and inputs, and is sent its outputs.
LayerIterator = Generator[tuple[int, Tensor], Tensor, None]
# The tensors that have been computed and are still needed.
Environment = dict[ir.Value, Tensor]


class Interpreter:
    """The execution plan of one graph on one device.

    With `layers_only`, every operator is a boundary, so each layer is matched alone. `parent` is the interpreter of
    the graph that this one was derived from: both accept the same batches, and order their outputs alike.

    Attributes:
        outputs: The model's heads that the interpreter reaches, then the boundary values.
        head_names: The names of the tensors that `flatten_outputs` makes of those heads.
        boundary_nodes: The unsupported operators.
        device_constants: The same object for all interpreters of a job.
    """

    def __init__(
        self,
        model: ModelGraph,
        device: torch.device,
        *,
        layers_only: bool = False,
        parent: "Interpreter | None" = None,
        device_constants: DeviceConstants | None = None,
    ) -> None:
        self._model = model
        self.device = device
        self.device_constants = device_constants or DeviceConstants(model, device)
        self.layers_only: bool = parent.layers_only if parent else layers_only
        batch_value_names = parent.batch_builder.value_names if parent else set()
        self._steps, self.boundary_nodes = plan_steps(model, batch_value_names, device, layers_only=self.layers_only)

        produced = {value for step in self._steps for value in step.outputs}
        required = dict.fromkeys(
            value for step in self._steps for value in step.inputs if value and value not in produced
        )
        sequence_inputs = model.signature.sequences.required_inputs
        required |= dict.fromkeys(value for value in model.onnx.graph.inputs if value.name in sequence_inputs)
        on_host = find_host_values(model, self._steps)
        self._constants = self._load_constants([value for value in required if value in model.constants], on_host)
        inputs = [value for value in required if value not in model.constants]
        self.batch_builder: BatchBuilder = (
            parent.batch_builder if parent else BatchBuilder(model, inputs, device, on_host)
        )
        self._selection_steps = [
            step
            for step in self._steps
            if step.is_gather and step.inputs[0] in inputs and step.inputs[1] in self._constants
        ]
        selected_inputs = [step.outputs[0] for step in self._selection_steps]
        self._inputs_by_name = {str(value.name): value for value in (*inputs, *selected_inputs)}

        self._heads = [head for head in model.heads if head in produced]
        row_dependent = produced & find_row_dependent_values(model.onnx.graph)
        boundary_values = (
            value for node in self.boundary_nodes for value in get_node_inputs(node) if value in row_dependent
        )
        self.outputs: list[ir.Value] = list(dict.fromkeys([*self._heads, *boundary_values]))
        if parent:
            # Passes may have reordered the nodes.
            order = [value.name for value in parent.outputs]
            self._heads.sort(key=lambda value: order.index(value.name))
            self.outputs.sort(key=lambda value: order.index(value.name))
        self.head_names = [
            name for head in self._heads for name in model.signature.sequences.list_reduced_names(str(head.name))
        ]

        last_consumers = {value: step for step in self._steps for value in step.inputs if value and value in produced}
        for value in last_consumers.keys() - self.outputs:
            last_consumers[value].values_to_free.append(value)

    def _load_constants(self, values: Sequence[ir.Value], on_host: set[ir.Value]) -> Environment:
        stored = self._model.constants
        load_tensor = self.device_constants.load_tensor
        constants = {value: stored[value] if value in on_host else load_tensor(stored[value]) for value in values}
        if batch_size := self._model.signature.relaxed_batch_size:
            shapes = {step.inputs[1] for step in self._steps if is_op(step.node, "Reshape")}
            for shape in constants.keys() & shapes:
                constants[shape] = as_tensor(make_shape_dynamic(stored[shape].numpy(), batch_size))
        return constants

    @cached_property
    def channels(self) -> list[ChannelGroup]:
        return find_channels(self._model)

    @cached_property
    def first_layers(self) -> frozenset[int]:
        """The indices of the layers whose inputs no other layer produces, and can therefore be selected."""
        return frozenset(index for group in self.channels if not group.producers for index in group.consumers)

    @cached_property
    def blocks(self) -> list[ResidualBlock]:
        """The residual blocks that the interpreter runs as a whole."""
        return [] if self.layers_only else find_blocks(self._model)

    @cached_property
    def layer_call_counts(self) -> Counter[int]:
        """How often `run_graph` applies each layer, by layer index."""
        return Counter(step.action for step in self._steps if isinstance(step.action, int))

    @cached_property
    def layer_order(self) -> list[int]:
        """The indices of the layers that the heads depend on, in the order of their first use."""
        return list(self.layer_call_counts)

    def run_graph(self, batch: Batch, apply_layer: LayerFunction) -> list[Tensor]:
        """Return `outputs` in their shapes in the graph."""
        environment = self._run_steps(self.bind_inputs(batch), self._steps, apply_layer)
        return [environment[value] for value in self.outputs]

    def run_graph_in_segments(self, batch: Batch, apply_layer: LayerFunction) -> list[Tensor]:
        """As `run_graph`, with activation checkpointing (Chen et al., 2016).

        Only the values between segments are stored, and the backward pass runs each segment again.
        """
        environment = self.bind_inputs(batch)
        segment_length = math.ceil(len(self._steps) / math.sqrt(len(self.layer_order)))
        for steps in itertools.batched(self._steps, segment_length):
            environment = checkpoint(
                self._run_steps, environment, steps, apply_layer, use_reentrant=False, preserve_rng_state=False
            )
        return [environment[value] for value in self.outputs]

    def _run_steps(self, inputs: Environment, steps: Sequence[Step], apply_layer: LayerFunction) -> Environment:
        environment = dict(inputs)
        iterator = self.iterate_layers(environment, steps)
        request = next(iterator, None)
        while request is not None:
            layer_outputs = apply_layer(*request)
            try:
                request = iterator.send(layer_outputs)
            except StopIteration:
                break
        return environment

    def bind_inputs(self, batch: Batch) -> Environment:
        inputs = {value: batch.values[name] for name, value in self._inputs_by_name.items() if name in batch.values}
        return self._constants | inputs

    def iterate_layers(self, environment: Environment, steps: Sequence[Step] | None = None) -> LayerIterator:
        """Run the graph in `environment`, pausing at each dense layer. Tensors are dropped after their last use."""
        for step in [step for step in steps or self._steps if step.outputs[0] not in environment]:
            inputs: list[Any] = [None if value is None else environment[value] for value in step.inputs]
            for value in step.values_to_free:
                del environment[value]
            if not isinstance(step.action, int):
                results = step.action(*inputs)
            elif step.transposed:
                # A tied layer has no bias, so it maps the identity to its matrix.
                input_size = self._model.layers[step.action].shape[0]
                identity = torch.eye(input_size, dtype=inputs[0].dtype, device=self.device)
                results = inputs[0] @ (yield step.action, identity).T
            else:
                results = yield step.action, inputs[0]
            environment.update(zip(step.outputs, results if isinstance(results, tuple) else [results], strict=False))
            del results

    def preselect_inputs(self, batch: Batch) -> Batch:
        """Apply the graph's input selection in advance, for a batch that is used many times."""
        environment = self.bind_inputs(batch)
        for step in self._selection_steps:
            assert not isinstance(step.action, int)
            if step.outputs[0] not in environment:
                environment[step.outputs[0]] = step.action(*(environment[value] for value in step.inputs if value))
        consumed = {value for step in self._steps if step not in self._selection_steps for value in step.inputs}
        consumed.update(self.outputs)
        sequence_inputs = self._model.signature.sequences.required_inputs
        values = {
            name: environment[value]
            for name, value in self._inputs_by_name.items()
            if value in consumed or name in sequence_inputs
        }
        return replace(batch, values=values)

    def flatten_outputs(self, batch: Batch, outputs: list[Tensor]) -> list[Tensor]:
        """Reshape the result of `run_graph`: heads to [rows, width], and each boundary value to one column.

        A boundary value may have its rows on any axis.
        """
        signature = self._model.signature
        batch_axis = 0 if signature.fixed_batch_size is None else 1
        flattened = list[Tensor]()
        for head, output in zip(self._heads, outputs, strict=False):
            if signature.is_recurrent_state(output.shape[batch_axis:], signature.fixed_batch_size or batch.row_count):
                output = output.transpose(-2, -3)
            row_shape = (
                output.shape[batch_axis + 1 :] if head.name in signature.sequences.sampled_token_counts else [-1]
            )
            output = output.reshape(batch.padded_row_count, *row_shape)
            parts = signature.sequences.reduce_output(str(head.name), output, batch.values)
            flattened += (part[: batch.row_count] for part in parts)
        for output in outputs[len(self._heads) :]:
            # Behind a router, a value may be empty, and would then have no mean.
            column = (output if output.numel() else output.sum()).reshape(-1, 1)
            flattened.append(column if column.is_floating_point() else column.float())
        return flattened

    def flatten_vectors(self, batch: Batch, values: Tensor) -> Tensor:
        """Reshape a layer's inputs or outputs to [vectors, width], without the vectors of padding tokens."""
        vectors = values.reshape(values.shape[:-1].numel(), values.shape[-1])
        token_mask = self._model.signature.sequences.get_token_mask(batch.values)
        if token_mask is None or token_mask.numel() != len(vectors):
            return vectors
        has_token_axis = values.ndim == 2 or values.shape[-2] == token_mask.shape[1]
        return vectors[token_mask.flatten()] if has_token_axis else vectors
