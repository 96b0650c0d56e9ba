"""Replace a dense layer with one product whose weights are placeholders: initializers with a shape and no data."""

import functools

import onnx_ir as ir

from swishpress.graph.cloning import GraphClone
from swishpress.graph.dependencies import is_op
from swishpress.graph.editing import PLACEHOLDER_STEM
from swishpress.graph.layer import DenseLayer, LayerUse


def insert_weight_placeholders(clone: GraphClone, layer: DenseLayer, use: LayerUse) -> tuple[ir.Node, ...]:
    """Return the new nodes of `use`. `layer.shape` is the shape after restructuring."""
    editor = clone.editor
    add_node = functools.partial(editor.add_node, name_stem=PLACEHOLDER_STEM)
    editor.insertion_point = clone.get_producer(use.output)
    layer_input = clone.get_value(use.input)
    matrix_shape = layer.shape[::-1] if use.transposed else layer.shape
    matrix = editor.add_placeholder(layer.dtype, matrix_shape)
    if not layer.has_bias:
        nodes = [add_node("MatMul", [layer_input, matrix])]
    else:
        bias = editor.add_placeholder(layer.dtype, matrix_shape[1:])
        # The exporter emits Gemm only where the graph has one.
        if any(is_op(node, "Gemm") for node in use.nodes):
            nodes = [add_node("Gemm", [layer_input, matrix, bias])]
        else:
            product = add_node("MatMul", [layer_input, matrix])
            nodes = [product, add_node("Add", [product.outputs[0], bias])]
    clone.replace_value(use.output, nodes[-1].outputs[0])
    return tuple(nodes)
