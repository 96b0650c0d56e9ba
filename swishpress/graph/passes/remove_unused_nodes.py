"""Remove the nodes and initializers that no output depends on."""

import onnx_ir as ir

from swishpress.graph.dependencies import find_ancestor_nodes, get_node_inputs, iter_subgraph_nodes


def remove_unused_nodes(graph: ir.Graph) -> None:
    """Also sort the remaining nodes topologically, since the uses of rewritten layers may interleave."""
    live_nodes = find_ancestor_nodes(graph.outputs)
    # A node in a subgraph would otherwise remain a consumer of the outer values that it captures.
    unused_nodes = [node for node in graph if node not in live_nodes]
    for node in unused_nodes:
        for inner_node in iter_subgraph_nodes(node):
            inner_node.resize_inputs(0)
    graph.remove(unused_nodes, safe=True)
    live_values = {value for node in graph for value in get_node_inputs(node)}.union(graph.outputs)
    for name, value in list(graph.initializers.items()):
        if value not in live_values:
            # Some exporters list the initializers among the inputs too.
            if value.is_graph_input():
                graph.inputs.remove(value)
            del graph.initializers[name]
    graph.sort()
