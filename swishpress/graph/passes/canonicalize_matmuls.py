"""Convert matrix products to the form `x @ W`, so that the dense-layer analysis has few patterns to match.

Converted:
- a Gemm with `transA`, or whose input C is not a bias;
- a Gemm whose matrix is also used by a product with different attributes or a different bias;
- a product with the weights on the left;
- onnxruntime's FusedGemm, and its FusedMatMul with a stored matrix;
- an Einsum or a convolution that is a dense layer.

Any other Gemm or MatMul, such as a product of two computed values, is unchanged.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from swishpress.graph.constants import Constants, is_bias
from swishpress.graph.dependencies import get_operator_name, is_op, trace_stored_source
from swishpress.graph.editing import GraphEditor
from swishpress.graph.passes.contractions_to_matmuls import ContractionConverter
from swishpress.graph.protos import InferredTypes

# FusedGemm prefixes the attributes of its activation with this.
_ACTIVATION_PREFIX = "activation_"


def canonicalize_matmuls(model: ir.Model, constants: Constants, types: InferredTypes) -> bool:
    """Return whether the graph changed."""
    editor = GraphEditor(model.graph)
    contractions = ContractionConverter(editor, constants, types)
    tied_gemms = _find_tied_gemms(model.graph, constants)
    is_changed = False
    for node in list(model.graph):
        editor.insertion_point = node
        replacement: ir.Value | None
        is_fused = get_operator_name(node) == "com.microsoft.FusedGemm" or _is_scaled_dense_product(node, constants)
        if is_fused or node in tied_gemms or (is_op(node, "Gemm") and _is_noncanonical_gemm(node, constants)):
            replacement = _convert_gemm(editor, node, constants, types, is_tied=node in tied_gemms)
        elif is_op(node, "MatMul"):
            replacement = _convert_left_matmul(editor, node, constants, types)
        elif is_op(node, "Einsum"):
            replacement = contractions.convert_einsum(node)
        elif is_op(node, "Conv"):
            replacement = contractions.convert_convolution(node)
        else:
            continue
        if replacement is not None:
            editor.replace_value(node.outputs[0], replacement)
            is_changed = True
    contractions.drop_replaced_weights()
    return is_changed


def _find_tied_gemms(graph: ir.Graph, constants: Constants) -> set[ir.Node]:
    """Return the Gemm nodes whose matrix is used with more than one combination of transposition, factors and bias.

    Their biases and factors must become separate nodes, so that the shared matrix is a single layer.
    """
    settings_by_matrix: dict[ir.Value, dict[ir.Node, Hashable]] = defaultdict(dict)
    for node in graph:
        matrix = node.inputs[1] if is_op(node, "Gemm") or is_op(node, "MatMul") else None
        if matrix is None or matrix not in constants:
            continue
        source, is_source_transposed = trace_stored_source(matrix)
        is_transposed = is_source_transposed != bool(node.attributes.get_int("transB", 0))
        factors = [node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")]
        biases = [trace_stored_source(bias)[0] for bias in node.inputs[2:] if bias]
        settings_by_matrix[source][node] = (is_transposed, *factors, *biases)
    tied_gemms = set[ir.Node]()
    for settings in settings_by_matrix.values():
        if len(set(settings.values())) > 1:
            tied_gemms.update(node for node in settings if is_op(node, "Gemm"))
    return tied_gemms


def _is_scaled_dense_product(node: ir.Node, constants: Constants) -> bool:
    """Return whether `node` is a FusedMatMul that equals a Gemm, except that its first input may have any rank."""
    if get_operator_name(node) != "com.microsoft.FusedMatMul":
        return False
    left, right = node.inputs
    has_stored_matrix = left not in constants and right in constants and constants[right].ndim == 2
    return has_stored_matrix and not any(map(node.attributes.get_int, ("transA", "transBatchA", "transBatchB")))


def _is_noncanonical_gemm(node: ir.Node, constants: Constants) -> bool:
    left, right, addend = (*node.inputs, None)[:3]
    if right is None or right not in constants:
        return left in constants
    if node.attributes.get_int("transA", 0):
        return True
    output_size = constants[right].shape[0 if node.attributes.get_int("transB", 0) else 1]
    return addend is not None and not is_bias(constants.get(addend), output_size)


def _convert_gemm(
    editor: GraphEditor, node: ir.Node, constants: Constants, types: InferredTypes, *, is_tied: bool
) -> ir.Value:
    """Expand a Gemm, a FusedGemm or a FusedMatMul to a MatMul, with separate nodes for its other operations."""
    left, right, addend = (*node.inputs, None)[:3]
    assert left is not None and right is not None
    attributes = node.attributes

    def transpose_if(condition: bool, value: ir.Value) -> ir.Value:
        return editor.add_op("Transpose", value, perm=[1, 0]) if condition else value

    def scale_by(attribute_name: str, value: ir.Value) -> ir.Value:
        factor = attributes.get_float(attribute_name, 1.0)
        if factor == 1:
            return value
        dtype = types.get_dtype(*node.inputs)
        return editor.add_op("Mul", value, editor.add_constant(np.array(factor, dtype.numpy()), attribute_name))

    is_left_transposed = bool(attributes.get_int("transA", 0))
    is_right_transposed = bool(attributes.get_int("transB", 0))
    if left in constants and right not in constants:
        # A @ B = (B.T @ A.T).T
        x = transpose_if(not is_right_transposed, right)
        matrix = transpose_if(not is_left_transposed, left)
        product = editor.add_op("MatMul", x, scale_by("alpha", matrix))
        result = editor.add_op("Transpose", product, perm=[1, 0])
    else:
        x = transpose_if(is_left_transposed, left)
        matrix = transpose_if(is_right_transposed, right)
        if is_tied:
            result = scale_by("alpha", editor.add_op("MatMul", x, matrix))
        else:
            result = editor.add_op("MatMul", x, scale_by("alpha", matrix))
    if addend is not None:
        result = editor.add_op("Add", result, scale_by("beta", addend))
    if activation := attributes.get_string("activation"):
        activation_attributes = {
            name.removeprefix(_ACTIVATION_PREFIX): attribute.value
            for name, attribute in attributes.items()
            if name.startswith(_ACTIVATION_PREFIX)
        }
        result = editor.add_op(activation, result, **activation_attributes)
    return result


def _convert_left_matmul(
    editor: GraphEditor, node: ir.Node, constants: Constants, types: InferredTypes
) -> ir.Value | None:
    """Convert `W @ x` to `(x.T @ W.T).T`. Return None for any other MatMul, and if the rank of `x` is unknown."""
    weights, x = node.inputs
    assert weights is not None and x is not None
    rank = len(types.get_shape(x) or ())
    if weights not in constants or constants[weights].ndim != 2 or x in constants or not rank:
        return None
    matrix = editor.add_op("Transpose", weights, perm=[1, 0])
    if rank == 1:
        return editor.add_op("MatMul", x, matrix)
    permutation = [*range(rank - 2), rank - 1, rank - 2]
    product = editor.add_op("MatMul", editor.add_op("Transpose", x, perm=permutation), matrix)
    return editor.add_op("Transpose", product, perm=permutation)
