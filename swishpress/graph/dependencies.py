"""Dependency queries on a graph whose nodes are in topological order."""

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir as ir

RANDOM_OPS = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
}
# These read only the shape of their input.
SHAPE_OPS = {"Shape", "Size", "RandomNormalLike", "RandomUniformLike"}


def iter_subgraph_nodes(node: ir.Node) -> Iterator[ir.Node]:
    """Yield the nodes in the subgraphs of `node`, at any depth."""
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from ir.traversal.RecursiveGraphIterator(attribute.as_graph())


def get_node_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node`, including the outer values that its subgraphs capture."""
    consumers = [node, *iter_subgraph_nodes(node)]
    return [value for consumer in consumers for value in consumer.inputs if value and value.graph is node.graph]


def find_ancestor_nodes(
    values: Iterable[ir.Value], get_inputs: Callable[[ir.Node], list[ir.Value]] = get_node_inputs
) -> set[ir.Node]:
    """Return the nodes that are needed to compute `values`."""
    ancestors: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in ancestors:
            ancestors.add(node)
            pending += get_inputs(node)
    return ancestors


def find_descendant_values(
    graph: ir.Graph, sources: Iterable[ir.Value], *, through_shapes: bool = False
) -> set[ir.Value]:
    """Return `sources` and every value that depends on them. `through_shapes` includes dependence on their shapes."""
    descendants = set(sources)
    for node in graph:
        if (through_shapes or node.op_type not in SHAPE_OPS) and not descendants.isdisjoint(get_node_inputs(node)):
            descendants.update(node.outputs)
    return descendants


def find_row_dependent_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that depend on the contents of the graph's inputs."""
    return find_descendant_values(graph, (value for value in graph.inputs if not value.is_initializer()))


def get_single_consumer(value: ir.Value) -> ir.Node | None:
    """Return the only consumer of `value`. None if it has other uses, is a graph output, or is used in a subgraph."""
    uses = list(value.uses())
    if len(uses) == 1 and not value.is_graph_output() and uses[0].node.graph is value.graph:
        return uses[0].node
    return None


def trace_sources(value: ir.Value, op_types: Collection[str]) -> list[ir.Value]:
    """Return `value`, then the first input of each producer in turn, while the producer is one of `op_types`."""
    sources = [value]
    node = value.producer()
    while node and node.op_type in op_types and (source := node.inputs[0]):
        sources.append(source)
        node = source.producer()
    return sources


def trace_stored_source(value: ir.Value) -> tuple[ir.Value, bool]:
    """Follow a matrix back through Transpose, Cast and Identity. Return its source, and whether it is transposed."""
    is_transposed = False
    while (node := value.producer()) and node.op_type in ("Transpose", "Cast", "Identity") and node.inputs[0]:
        if node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]:
            is_transposed = not is_transposed
        value = node.inputs[0]
    return value, is_transposed


def get_operator_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def is_op(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and node.op_type == op_type and node.domain == ""
