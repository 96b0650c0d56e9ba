"""Count the parameters and the multiplications of a graph from any tool, without finding its dense layers."""

import math

import onnx_ir as ir

from swishpress.graph.constants import find_stored_tensors
from swishpress.graph.dependencies import find_ancestor_nodes, find_descendant_values, find_row_dependent_values
from swishpress.graph.protos import InferredTypes

# The indices of the two matrices among the inputs of each operator that multiplies them.
_PRODUCT_OPERANDS = {"MatMul": (0, 1), "Gemm": (0, 1), "MatMulInteger": (0, 1), "QLinearMatMul": (0, 3)}
# The multiplications of these operators depend on the length of a sequence, the size of an image, or a subgraph.
_UNCOUNTABLE_OPS = {
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "DeformConv", "LSTM", "GRU", "RNN"),
    *("Einsum", "If", "Loop", "Scan"),
}
# For each operator that takes quantized weights, the indices of its inputs that are scales or zero points.
_QUANTIZATION_OPERANDS = {
    "QuantizeLinear": (1, 2),
    "DequantizeLinear": (1, 2),
    "MatMulInteger": (2, 3),
    "ConvInteger": (2, 3),
    "QLinearMatMul": (1, 2, 4, 5, 6, 7),
    "QLinearConv": (1, 2, 4, 5, 6, 7),
}


def count_parameters(model: ir.Model) -> int:
    """Count the stored numbers that are floats or have at most 8 bits, except scalars, scales and zero points."""
    return sum(
        tensor.size
        for graph in model.graphs()
        for value, tensor in find_stored_tensors(graph).items()
        if _is_weight(value, tensor)
    )


def _is_weight(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype.is_string() or not (tensor.dtype.is_floating_point() or tensor.dtype.bitwidth <= 8):
        return False
    if tensor.size == 1 and not value.is_initializer():
        return False
    return any(index not in _QUANTIZATION_OPERANDS.get(node.op_type, ()) for node, index in value.uses())


def count_multiplications(model: ir.Model) -> int | None:
    """Count the weights of each matrix product. Return None if there is none, or if other operators may have some."""
    graph = model.graph
    row_dependent = find_row_dependent_values(graph)
    shape_dependent = find_descendant_values(graph, row_dependent, through_shapes=True)
    types = InferredTypes(model)
    total = 0
    for node in find_ancestor_nodes(graph.outputs):
        if row_dependent.isdisjoint(node.outputs):
            continue
        is_standard = node.domain in ("", "ai.onnx") or node.op_type == "ZipMap"
        if not is_standard or node.op_type in _UNCOUNTABLE_OPS:
            return None
        for index in _PRODUCT_OPERANDS.get(node.op_type, ()):
            matrix = node.inputs[index]
            if matrix is None or matrix in shape_dependent:
                continue
            shape = types.get_shape(matrix)
            if shape is None or not shape.is_static():
                return None
            total += math.prod(shape.numpy())
    return total or None
