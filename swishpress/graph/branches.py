"""Queries on If nodes whose branches were hoisted into the main graph.

`hoist_branches` leaves a selector in place of such an If: an If whose branches only copy values of the main graph. All
analyses then see one flat graph, in which a matrix that both branches read is one layer with two uses.
`sink_branches` restores the branches whenever the graph is serialized.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from swishpress.graph.dependencies import find_ancestor_nodes, get_node_inputs

SELECTOR_KEY = "swishpress.selector"
ELSE_BRANCH = "else_branch"
THEN_BRANCH = "then_branch"
# In the order in which they are hoisted. A merged decoder's first use of a layer is then the one without a cache.
BRANCH_ATTRIBUTES = (ELSE_BRANCH, THEN_BRANCH)


class BranchId(NamedTuple):
    """Identifies a branch in every graph that is derived from the same model."""

    first_output_name: str
    attribute_name: str


@dataclass(frozen=True)
class MergedDecoder:
    """A decoder with one branch for the first call, and another that reads the caches, as Optimum exports it.

    Attributes:
        switch_input: The Boolean input that selects `cached_branch`.
        cache_outputs: Maps the name of each cache input to that of the output that provides it for the next call.
    """

    switch_input: str
    switch_shape: tuple[int, ...]
    cached_branch: BranchId
    cache_outputs: Mapping[str, str]


def is_selector(node: ir.Node) -> bool:
    return SELECTOR_KEY in node.metadata_props


def find_selectors(graph: ir.Graph) -> list[ir.Node]:
    return list(filter(is_selector, graph))


def get_branch_id(selector: ir.Node, attribute_name: str) -> BranchId:
    return BranchId(str(selector.outputs[0].name), attribute_name)


def get_branch_results(selector: ir.Node, attribute_name: str) -> list[ir.Value]:
    """Return the values of the main graph that the branch copies to the outputs of `selector`."""
    return [value for copy in selector.attributes[attribute_name].as_graph() for value in copy.inputs if value]


def list_executed_results(selector: ir.Node, skipped: Collection[BranchId]) -> list[list[ir.Value]]:
    """Return `get_branch_results` for each of `BRANCH_ATTRIBUTES` that is not in `skipped`."""
    names = [name for name in BRANCH_ATTRIBUTES if get_branch_id(selector, name) not in skipped]
    return [get_branch_results(selector, name) for name in names]


def get_executed_inputs(node: ir.Node, skipped: Collection[BranchId]) -> list[ir.Value]:
    """As `get_node_inputs`, without the results of the `skipped` branches."""
    if not is_selector(node):
        return get_node_inputs(node)
    results = [value for values in list_executed_results(node, skipped) for value in values]
    return [*filter(None, node.inputs), *results]


def find_executed_nodes(values: Iterable[ir.Value], skipped: Collection[BranchId]) -> set[ir.Node]:
    """Return the nodes that are needed to compute `values` if none of the `skipped` branches is taken."""
    return find_ancestor_nodes(values, lambda node: get_executed_inputs(node, skipped))


def find_branch_nodes(graph: ir.Graph, selector: ir.Node, attribute_name: str) -> set[ir.Node]:
    """Return the nodes that the graph's outputs need only if that branch is taken."""
    branch_id = get_branch_id(selector, attribute_name)
    return find_ancestor_nodes(graph.outputs) - find_executed_nodes(graph.outputs, [branch_id])


def find_alternative_nodes(graph: ir.Graph, node_groups: Collection[Sequence[ir.Node]]) -> set[ir.Node]:
    """Return the nodes that run instead of another node of their group, which is in the opposite branch."""
    alternatives = set[ir.Node]()
    for selector in find_selectors(graph):
        else_nodes, then_nodes = (find_branch_nodes(graph, selector, name) - alternatives for name in BRANCH_ATTRIBUTES)
        for group in node_groups:
            else_count = len(else_nodes.intersection(group))
            alternatives.update([node for node in group if node in then_nodes][:else_count])
    return alternatives


def find_merged_decoder(graph: ir.Graph) -> MergedDecoder | None:
    """A cache is an input that only the then-branch reads. The output `present.X` provides `past_key_values.X`."""
    output_names = {str(value.name).partition(".")[2]: str(value.name) for value in graph.outputs}
    for selector in find_selectors(graph):
        switch = selector.inputs[0]
        if switch is None or not switch.is_graph_input():
            continue
        cached_nodes = find_branch_nodes(graph, selector, THEN_BRANCH)
        cached_nodes.update(selector.attributes[THEN_BRANCH].as_graph())
        cache_outputs = {}
        for value in graph.inputs:
            suffix = str(value.name).partition(".")[2]
            is_cache = suffix and suffix in output_names and cached_nodes.issuperset(value.consumers())
            if is_cache and not value.is_initializer():
                cache_outputs[str(value.name)] = output_names[suffix]
        if cache_outputs:
            switch_shape = (1,) * len(switch.shape or ())
            return MergedDecoder(str(switch.name), switch_shape, get_branch_id(selector, THEN_BRANCH), cache_outputs)
    return None
