"""Find a graph's embedding tables: stored matrices whose rows are selected by the inputs."""

from dataclasses import dataclass, field

import onnx_ir as ir

from swishpress.graph.branches import find_executed_nodes
from swishpress.graph.dependencies import find_ancestor_nodes, find_descendant_values, is_op, trace_stored_source
from swishpress.graph.layer import LayerUse
from swishpress.graph.model import ModelGraph


@dataclass(frozen=True)
class EmbeddingTable:
    """An initializer with one row for each id. It is equal to the table of that `name` in any derived graph.

    Attributes:
        shape: That of its transpose, (width, ids), which is the matrix of a tied output layer.
        lookups: The Gather nodes that read it. They precede every dense layer.
        products: The products with its transpose, without their biases. They follow a dense layer.
    """

    name: str
    shape: tuple[int, int]
    value: ir.Value = field(compare=False)
    lookups: tuple[ir.Node, ...] = field(compare=False)
    products: tuple[LayerUse, ...] = field(compare=False)


def find_embedding_tables(model: ModelGraph) -> list[EmbeddingTable]:
    """Return the floating-point tables that have no other consumers than lookups and products."""
    graph = model.onnx.graph
    layer_outputs = (use.output for layer in model.layers for use in layer.uses)
    downstream_values = find_descendant_values(graph, layer_outputs, through_shapes=True)
    evaluated_nodes = find_ancestor_nodes(model.heads)
    live_nodes = find_ancestor_nodes(graph.outputs)
    executed_nodes = find_executed_nodes(graph.outputs, model.signature.skipped_branches)

    def is_lookup(node: ir.Node, table: ir.Value) -> bool:
        if not is_op(node, "Gather") or node.attributes.get_int("axis", 0) != 0 or node.graph is not graph:
            return False
        is_constant = node.outputs[0] in model.constants
        return not (is_constant or _is_transposed(node.inputs[0], table) or node.outputs[0] in downstream_values)

    def is_product(node: ir.Node, table: ir.Value) -> bool:
        if not (is_op(node, "MatMul") or is_op(node, "Gemm")) or len(node.inputs) != 2:
            return False
        attributes = node.attributes
        is_plain = attributes.get_float("alpha", 1.0) == 1 and not attributes.get_int("transA", 0)
        is_transposed = _is_transposed(node.inputs[1], table) != bool(attributes.get_int("transB", 0))
        return is_plain and is_transposed and node.inputs[0] in downstream_values

    tables = []
    for value in graph.initializers.values():
        tensor = model.constants.get(value)
        if tensor is None or tensor.ndim != 2 or not tensor.is_floating_point() or not tensor.numel():
            continue
        consumers = _find_consumers(value)
        if consumers is None:
            continue
        consumers = [node for node in consumers if node in live_nodes or node.graph is not graph]
        lookups = tuple(node for node in consumers if is_lookup(node, value))
        products = tuple(
            LayerUse(layer_input, (node,))
            for node in consumers
            if is_product(node, value) and (layer_input := node.inputs[0])
        )
        if executed_nodes.isdisjoint(lookups) or len(lookups) + len(products) < len(consumers):
            continue
        is_evaluated = not products or any(use.nodes[0] in evaluated_nodes for use in products)
        if is_evaluated and tensor.min().isfinite() and tensor.max().isfinite():
            id_count, width = tensor.shape
            tables.append(EmbeddingTable(str(value.name), (width, id_count), value, lookups, products))
    return tables


def _is_transposed(value: ir.Value | None, table: ir.Value) -> bool:
    return value is not None and trace_stored_source(value) == (table, True)


def _find_consumers(value: ir.Value) -> list[ir.Node] | None:
    """Return the nodes that read `value` directly, or through Transpose and Identity. None if it is a graph output."""
    if value.is_graph_output():
        return None
    consumers = []
    for node in value.consumers():
        indirect = _find_consumers(node.outputs[0]) if is_op(node, "Transpose") or is_op(node, "Identity") else [node]
        if indirect is None:
            return None
        consumers += indirect
    return consumers
