"""Count the multiplications and the parameters of a graph."""

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from swishpress.graph.branches import find_alternative_nodes
from swishpress.graph.constants import find_stored_tensors
from swishpress.graph.dependencies import is_op, trace_sources
from swishpress.graph.model import ModelGraph

# In a quantized embedding table. One of UINT8 holds two 4-bit weights in each element.
_WEIGHTS_PER_ELEMENT = {ir.DataType.INT8: 1, ir.DataType.UINT8: 2}


@dataclass(frozen=True)
class ModelSize:
    multiplications: int
    parameters: int


def compute_model_size(model: ModelGraph) -> ModelSize:
    """Parameters are the stored floating-point numbers and integer weights, except for scalars in Constant nodes."""
    graph = model.onnx.graph
    stored = find_stored_tensors(graph)
    float_values = {value for value, tensor in stored.items() if tensor.dtype.is_floating_point()}
    float_parameters = [value for value in float_values if value.is_initializer() or stored[value].size > 1]

    products = [node for node in graph if is_op(node, "MatMul") or is_op(node, "MatMulInteger")]
    products_by_matrix = defaultdict[ir.Value | None, list[ir.Node]](list)
    for node in products:
        products_by_matrix[_skip_dequantization(node.inputs[1])].append(node)
    alternatives = find_alternative_nodes(graph, products_by_matrix.values())
    matrices = [_skip_dequantization(node.inputs[1]) for node in products if node not in alternatives]
    integer_matrices = [matrix for matrix in matrices if matrix and matrix in stored and matrix not in float_values]
    # INT8 weights that are cast to float belong to dense layers, so `model.multiplications` already includes them.
    cast_inputs = [node.inputs[0] for node in graph if is_op(node, "Cast")]
    cast_matrices = [
        value for value in cast_inputs if value and value in stored and stored[value].dtype == ir.DataType.INT8
    ]
    lookups = [value.producer() for value in cast_inputs if value]
    tables = {node.inputs[0] for node in lookups if node and is_op(node, "Gather")}
    table_weight_count = sum(
        stored[table].size * _WEIGHTS_PER_ELEMENT.get(stored[table].dtype, 0)
        for table in tables
        if table and table in stored
    )
    weights = {*float_parameters, *integer_matrices, *cast_matrices}
    return ModelSize(
        multiplications=model.multiplications + sum(stored[matrix].size for matrix in integer_matrices),
        parameters=sum(stored[value].size for value in weights) + table_weight_count,
    )


def _skip_dequantization(value: ir.Value | None) -> ir.Value | None:
    node = value.producer() if value else None
    levels = node.inputs[0] if node and is_op(node, "DequantizeLinear") else None
    # `sink_branches` copies the levels into each branch.
    return trace_sources(levels, ("Reshape", "Cast"))[-1] if levels else value
