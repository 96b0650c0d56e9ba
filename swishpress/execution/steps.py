"""Plan how torch runs the differentiable part of a graph: the dense layers, and the supported operators after them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from swishpress.graph.branches import find_executed_nodes, get_executed_inputs, is_selector, list_executed_results
from swishpress.graph.dependencies import (
    SHAPE_OPS,
    find_descendant_values,
    find_row_dependent_values,
    get_single_consumer,
    is_op,
)
from swishpress.graph.half_precision import is_half_precision
from swishpress.graph.model import ModelGraph
from swishpress.graph.operators import FIRST_SHAPE_INPUT_INDEX, bind_operator, wrap_half_precision
from swishpress.graph.transformer_operators import Operator


@dataclass(frozen=True, eq=False)
class Step:
    """One instruction of the interpreter.

    Attributes:
        action: An operator, or the index of a dense layer.
        transposed: Whether the dense layer is applied with its matrix transposed.
        values_to_free: The values that no later step reads.
    """

    node: ir.Node
    inputs: Sequence[ir.Value | None]
    outputs: Sequence[ir.Value]
    action: Operator | int
    transposed: bool = False
    values_to_free: list[ir.Value] = field(default_factory=list)

    @property
    def is_gather(self) -> bool:
        """False for a lookup that the caller applies as a layer."""
        return is_op(self.node, "Gather") and not isinstance(self.action, int)


def plan_steps(
    model: ModelGraph, batch_value_names: Collection[str | None], device: torch.device, *, layers_only: bool
) -> tuple[list[Step], list[ir.Node]]:
    """Return the steps, and the boundary nodes, which torch does not run.

    If `batch_value_names` is not empty, the steps read only those values and constants.
    """
    graph = model.onnx.graph
    layer_uses = {use.nodes[-1]: (index, use) for index, layer in enumerate(model.layers) for use in layer.uses}
    # The nodes that are part of a dense layer's step or of a fused step.
    fused_nodes = {node for _, use in layer_uses.values() for node in use.nodes}
    skipped_branches = model.signature.skipped_branches
    live_nodes = find_executed_nodes(model.heads, skipped_branches)
    row_dependent = find_row_dependent_values(graph)
    interpreted = _find_interpreted_values(model, batch_value_names, live_nodes)
    steps = []
    boundary_nodes = []
    for node in graph:
        if node not in live_nodes:
            continue
        if node in layer_uses:
            index, use = layer_uses[node]
            steps.append(Step(node, [use.input], [use.output], index, use.transposed))
            continue
        if node in fused_nodes or node.outputs[0] not in interpreted:
            continue
        operator = None if layers_only else _bind_node(model, node)
        if operator is None:
            if node.op_type not in SHAPE_OPS:
                boundary_nodes.append(node)
        elif mul_node := _match_swish(node):
            fused_nodes.add(mul_node)
            steps.append(Step(node, node.inputs, mul_node.outputs, torch.nn.functional.silu))
        else:
            inputs = get_executed_inputs(node, skipped_branches) if is_selector(node) else node.inputs
            step = Step(node, inputs, node.outputs, operator)
            if any(is_half_precision(model.constants.get(value)) for value in inputs if value):
                operator = wrap_half_precision(node, operator)
            if device.type != "cpu":
                operator = _wrap_device_transfer(operator, step, device)
            if model.signature.fixed_batch_size is not None and not row_dependent.isdisjoint(inputs):
                operator = _map_over_calls(operator, step, row_dependent)
            steps.append(replace(step, action=operator))
    return steps, boundary_nodes


def find_host_values(model: ModelGraph, steps: Sequence[Step]) -> set[ir.Value]:
    """Return the values to keep on the CPU: sizes, axes, scalar indices, and the values that they are computed from.

    Python reads these, and reading a GPU tensor would synchronize the device.
    """
    host_values: set[ir.Value | None] = set()
    for step in reversed(steps):
        if not is_op(step.node, "Shape") and not isinstance(step.action, int):
            if host_values.isdisjoint(step.outputs):
                host_values.update(step.inputs[_count_data_inputs(step) :])
            else:
                host_values.update(step.inputs)
        indices = step.inputs[1] if step.is_gather else None
        if indices is not None and indices in model.constants and model.constants[indices].ndim == 0:
            host_values.add(indices)
    return set(filter(None, host_values))


def _find_interpreted_values(
    model: ModelGraph, batch_value_names: Collection[str | None], live_nodes: set[ir.Node]
) -> set[ir.Value]:
    """Return the values that cannot be precomputed in a batch, chiefly those that depend on a dense layer."""
    graph = model.onnx.graph
    uses = [use for layer in model.layers for use in layer.uses]
    interpreted = find_descendant_values(graph, (use.output for use in uses), through_shapes=True)
    # Narrowing changes the constant parts of a concatenated Reshape shape, so a batch holds only its other parts.
    shapes = [node.inputs[1] for node in graph if is_op(node, "Reshape") and node.outputs[0] in interpreted]
    interpreted.update(
        shape for shape in shapes if shape and shape not in model.constants and is_op(shape.producer(), "Concat")
    )
    if not batch_value_names:
        return interpreted

    # After pruning, some values precede every layer and yet are not in the batches: an input selection, and the
    # successors of a removed block. Trace those back to values that are available.
    layer_nodes = {node for use in uses for node in use.nodes}
    operators = [
        node for node in live_nodes - layer_nodes if node.outputs[0] in interpreted and _bind_node(model, node)
    ]
    skipped_branches = model.signature.skipped_branches
    pending = [value for node in operators for value in get_executed_inputs(node, skipped_branches)]
    pending += [use.input for use in uses if use.nodes[-1] in live_nodes]
    pending += model.heads
    while pending:
        value = pending.pop()
        if value in interpreted or value in model.constants or value.name in batch_value_names:
            continue
        producer = value.producer()
        if producer is not None and producer not in layer_nodes:
            interpreted.update(producer.outputs)
            pending += get_executed_inputs(producer, skipped_branches)
    return interpreted


def _bind_node(model: ModelGraph, node: ir.Node) -> Operator | None:
    """A selector takes the values of `get_executed_inputs`."""
    if not is_selector(node):
        return bind_operator(node, model.onnx.opset_imports[""])
    if len(list_executed_results(node, model.signature.skipped_branches)) == 1:
        return lambda _, *results: results
    return _select_branch_results


def _select_branch_results(condition: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
    """`results` are those of the else-branch, then those of the then-branch."""
    output_count = len(results) // 2
    pairs = list(zip(results[output_count:], results[:output_count], strict=True))
    if all(then_value.shape == else_value.shape for then_value, else_value in pairs):
        # This does not read `condition` in Python, which `torch.vmap` and a compiled step forbid.
        return tuple(torch.where(condition.reshape(()), *pair) for pair in pairs)
    return results[output_count:] if condition else results[:output_count]


def _match_swish(node: ir.Node) -> ir.Node | None:
    """Return the Mul of `x * Sigmoid(x)`, if `node` is its Sigmoid. torch trains the fused form faster."""
    consumer = get_single_consumer(node.outputs[0]) if is_op(node, "Sigmoid") else None
    return consumer if consumer and is_op(consumer, "Mul") and node.inputs[0] in consumer.inputs else None


def _map_over_calls(operator: Operator, step: Step, row_dependent: set[ir.Value]) -> Operator:
    """Apply `operator` to each call of a fixed-batch graph, whose constants may contain the batch size.

    Each value in `row_dependent` has the calls stacked on an additional first axis.
    """
    if is_op(step.node, "Shape"):
        return lambda stacked: operator(stacked[0])
    return torch.vmap(operator, tuple(0 if value in row_dependent else None for value in step.inputs))


def _count_data_inputs(step: Step) -> int:
    """Return the number of inputs of `step` that precede its sizes and axes."""
    return FIRST_SHAPE_INPUT_INDEX.get(step.node.op_type, len(step.inputs))


def _wrap_device_transfer(operator: Operator, step: Step, device: torch.device) -> Operator:
    """Move the data inputs of `operator` to `device` if one of them is there, since sizes are computed on the CPU.

    A scalar tensor is not moved: torch accepts one from the CPU on any device.
    """
    data_input_count = _count_data_inputs(step)

    def run_on_device(*inputs: Any) -> Any:
        data = inputs[:data_input_count]
        if any(isinstance(value, Tensor) and not value.is_cpu for value in data):
            data = tuple(value.to(device) if isinstance(value, Tensor) and value.ndim else value for value in data)
        return operator(*data, *inputs[data_input_count:])

    return run_on_device
