"""Move the nodes of each If that has matrix products into the main graph, and leave a selector. See `branches`."""

import onnx_ir as ir

from swishpress.graph.branches import BRANCH_ATTRIBUTES, SELECTOR_KEY, is_selector
from swishpress.graph.dependencies import is_op, iter_subgraph_nodes
from swishpress.graph.editing import GraphEditor
from swishpress.graph.passes.remove_unused_nodes import remove_unused_nodes

_PRODUCT_OPS = {"MatMul", "Gemm", "Einsum", "Conv", "FusedGemm", "FusedMatMul", "MatMulInteger", "Attention"}


def hoist_branches(graph: ir.Graph) -> None:
    """Nested If nodes are hoisted too. A value keeps its name, unless the main graph already has it."""
    while node := next(filter(_should_hoist, graph), None):
        for attribute_name in BRANCH_ATTRIBUTES:
            _hoist_branch(graph, node, node.attributes[attribute_name].as_graph())
        node.metadata_props[SELECTOR_KEY] = ""
        remove_unused_nodes(graph)


def _should_hoist(node: ir.Node) -> bool:
    if not is_op(node, "If") or is_selector(node):
        return False
    return any(inner_node.op_type in _PRODUCT_OPS for inner_node in iter_subgraph_nodes(node))


def _hoist_branch(graph: ir.Graph, if_node: ir.Node, branch: ir.Graph) -> None:
    editor = GraphEditor(graph)
    results = list(branch.outputs)
    nodes = list(branch)
    initializers = list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)

    outer_values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    outer_names = {value.name for value in outer_values}
    for value in (*initializers, *(value for node in nodes for value in node.outputs)):
        if value.name and value.name in outer_names:
            # A short stem, since the names of a merged decoder are a noticeable part of its size.
            value.name = editor.generate_name(value.name if value in results else "value")
    outer_node_names = {node.name for node in graph}
    for node in nodes:
        if node.name and node.name in outer_node_names:
            node.name = editor.generate_name(node.op_type)
    graph.insert_before(if_node, nodes)
    for value in initializers:
        graph.register_initializer(value)

    for result in results:
        output = ir.Value(name=editor.generate_name(f"{result.name}_copy"), type=result.type, shape=result.shape)
        branch.append(ir.node("Identity", [result], outputs=[output], name=output.name))
        branch.outputs.append(output)
