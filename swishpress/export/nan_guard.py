"""Propagate NaN past layers with quantized activations.

QuantizeLinear maps NaN and infinity to ordinary integers, so such a layer would give plausible outputs for an invalid
row. A guard sums each input vector, and subtracts `sum - sum` from an output vector: 0 if the sum is finite, else NaN.
One guard spans a chain of layers with only activation functions between them.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from swishpress.graph.dependencies import find_descendant_values, is_op
from swishpress.graph.editing import GraphEditor
from swishpress.graph.layer import LayerUse
from swishpress.graph.model import ModelGraph

# Operators that keep vectors separate, and map finite inputs to finite outputs.
_FINITE_OPS = {
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Erf", "Softplus", "Mish", "Swish", "HardSwish"),
    *("Sigmoid", "HardSigmoid", "Tanh", "Sin", "Cos", "Clip", "Identity", "Add", "Sub", "Mul", "BatchNormalization"),
}
# The first opset in which ReduceSum takes its axes as an input.
_AXES_INPUT_OPSET = 13


def plan_nan_guards(model: ModelGraph, quantized_uses: Collection[LayerUse]) -> dict[LayerUse, ir.Value]:
    """Map each layer use whose output needs a guard to the value that the guard checks."""
    graph = model.onnx.graph
    float_inputs = [
        value
        for value in graph.inputs
        if not value.is_initializer() and model.types.get_dtype(value).is_floating_point()
    ]
    exposed_values = find_descendant_values(graph, float_inputs)
    uses = {use.output: use for layer in model.layers for use in layer.uses}
    uses |= {use.output: use for use in quantized_uses}
    guards: dict[LayerUse, ir.Value] = {}
    for node in graph:
        use = uses.get(node.outputs[0])
        if use is None:
            continue
        predecessor = _find_chain_predecessor(model, use, uses) if guards else None
        if predecessor is not None and predecessor in guards:
            guards[use] = guards.pop(predecessor)
        elif use in quantized_uses and use.input in exposed_values:
            guards[use] = use.input
    return guards


def add_nan_guard(editor: GraphEditor, checked: ir.Value, output: ir.Value, opset: int) -> ir.Value:
    """Return `output`, with NaN in each vector for which `checked` has a non-finite element."""
    if opset >= _AXES_INPUT_OPSET:
        total = editor.add_op("ReduceSum", checked, editor.add_constant(np.array([-1], np.int64), "axes"))
    else:
        total = editor.add_op("ReduceSum", checked, axes=[-1])
    # Not Add: onnxruntime would fuse it with a preceding MatMul into a floating-point Gemm.
    return editor.add_op("Sub", output, editor.add_op("Sub", total, total))


def _find_chain_predecessor(model: ModelGraph, use: LayerUse, uses: dict[ir.Value, LayerUse]) -> LayerUse | None:
    """Return the only layer use that feeds `use` through `_FINITE_OPS`, if nothing else reads the values between."""
    predecessors: set[LayerUse] = set()
    values: set[ir.Value] = set()
    nodes = {use.nodes[0]}
    pending: list[ir.Value | None] = [use.input]
    while pending:
        value = pending.pop()
        if value is None or value in values or value in model.constants:
            continue
        values.add(value)
        node = value.producer()
        if value in uses:
            predecessors.add(uses[value])
        elif node is not None and _preserves_finiteness(model, node):
            nodes.add(node)
            pending += node.inputs
        else:
            return None
    is_private = all(not value.is_graph_output() and nodes.issuperset(value.consumers()) for value in values)
    return predecessors.pop() if is_private and len(predecessors) == 1 else None


def _preserves_finiteness(model: ModelGraph, node: ir.Node) -> bool:
    if is_op(node, "Div"):
        return node.inputs[1] in model.constants
    return node.domain == "" and node.op_type in _FINITE_OPS
