"""Undo `hoist_branches`: move the nodes that only one branch needs into that branch."""

import numpy as np
import onnx_ir as ir

from swishpress.graph.branches import BRANCH_ATTRIBUTES, SELECTOR_KEY, find_branch_nodes, find_selectors
from swishpress.graph.dependencies import is_op
from swishpress.graph.editing import GraphEditor
from swishpress.graph.passes.remove_unused_nodes import remove_unused_nodes
from swishpress.graph.protos import MAX_INLINE_ELEMENTS


def sink_branches(graph: ir.Graph) -> None:
    """What both branches read, such as their weights, stays in the main graph. So does every graph output."""
    _duplicate_weight_dequantization(graph)
    remove_unused_nodes(graph)
    # An inner selector precedes the selector whose branch it moves into.
    for selector in find_selectors(graph):
        node_sets = [find_branch_nodes(graph, selector, name) for name in BRANCH_ATTRIBUTES]
        for attribute_name, nodes in zip(BRANCH_ATTRIBUTES, node_sets, strict=True):
            _fill_branch(graph, selector.attributes[attribute_name].as_graph(), nodes)
        del selector.metadata_props[SELECTOR_KEY]


def _duplicate_weight_dequantization(graph: ir.Graph) -> None:
    """Give each consumer its own DequantizeLinear, since a runtime fuses the two only within one subgraph."""
    editor = GraphEditor(graph)
    for node in list(graph):
        levels = node.inputs[0] if is_op(node, "DequantizeLinear") else None
        if levels is None or not levels.is_initializer():
            continue
        editor.insertion_point = node
        for consumer, input_index in list(node.outputs[0].uses()):
            inputs = list(node.inputs)
            if node.attributes.get_int("block_size"):
                inputs = [value and _add_folded_copy(editor, value, len(levels.shape or ())) for value in inputs]
            consumer.replace_input_with(input_index, editor.add_op(node.op_type, *inputs, **node.attributes))


def _add_folded_copy(editor: GraphEditor, constant: ir.Value, rank: int) -> ir.Value:
    """Return a Reshape that changes nothing, which onnxruntime folds into an initializer of the branch.

    It fails to load a blockwise product whose weights are in an outer scope. Its Reshape lacks the 4-bit types.
    """
    dtype = constant.dtype
    if dtype is not None and dtype.bitwidth < 8:
        widened = editor.add_op("Cast", constant, to=int(ir.DataType.INT8))
        return editor.add_op("Cast", _add_folded_copy(editor, widened, rank), to=int(dtype))
    return editor.add_op("Reshape", constant, editor.add_constant(np.zeros(rank, np.int64), "shape"))


def _fill_branch(graph: ir.Graph, branch: ir.Graph, nodes: set[ir.Node]) -> None:
    copies = list(branch)
    ordered_nodes = [node for node in graph if node in nodes]
    graph.remove(ordered_nodes)
    branch.insert_before(copies[0], ordered_nodes)
    for output_index, copy in enumerate(copies):
        result = copy.inputs[0]
        if result is not None and result.producer() in nodes and not result.is_graph_output():
            branch.outputs[output_index] = result
            branch.remove(copy, safe=True)

    # Shape inference does not read a constant of an outer scope, such as the target shape of a Reshape.
    for name, value in list(graph.initializers.items()):
        is_small = value.const_value is not None and value.const_value.size <= MAX_INLINE_ELEMENTS
        is_local = all(consumer.graph is branch for consumer in value.consumers())
        if is_small and is_local and not (value.is_graph_input() or value.is_graph_output()):
            del graph.initializers[name]
            branch.register_initializer(value)
