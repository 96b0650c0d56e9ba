"""Select the values on which two versions of a model are compared.

Every output that depends on a dense layer is compared as the caller receives it. An output that is a continuous
function of the layers' outputs is a head. A discrete output (a comparison, ArgMax, a rounded or a sampled number) is a
decision. The last continuous values before a decision, or before noise is added, are also heads.

A cache that a decoder takes, extends and attends to is evaluated through the outputs that depend on it. Any other
cache is an ordinary output.

The results of both branches of an If are compared on every row, whichever branch the row takes.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from swishpress.graph.attention import find_attended_caches
from swishpress.graph.branches import BranchId, find_executed_nodes, find_selectors, list_executed_results
from swishpress.graph.dependencies import (
    RANDOM_OPS,
    SHAPE_OPS,
    find_ancestor_nodes,
    find_descendant_values,
    find_row_dependent_values,
    get_node_inputs,
    is_op,
    trace_sources,
)
from swishpress.graph.protos import InferredTypes

_ROUNDING_OPS = {"Round", "Floor", "Ceil"}
# The output type does not identify these: it is not always inferred, and some of them return floats.
_DISCRETE_OPS = {
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Sign", "Binarizer", "NonZero", "IsNaN", "IsInf"),
    *("ArgMax", "ArgMin", "Hardmax", "OneHot", "Multinomial", "Bernoulli", "ZipMap"),
    *_ROUNDING_OPS,
    *SHAPE_OPS,
}
_COPY_OPS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast"}
_VIEW_OPS = {*_COPY_OPS, "Gather", "Slice", "Split"}
_PROBABILITY_OPS = {"Sigmoid", "Softmax"}


@dataclass(frozen=True)
class Decision:
    """A discrete output.

    Attributes:
        score_names: The names of the heads that it is computed from.
        is_rounded: Whether it is a rounded quantity. Any other decision is categorical.
    """

    name: str
    score_names: tuple[str, ...]
    is_rounded: bool


@dataclass(frozen=True)
class _ValueClasses:
    """How the values of a graph depend on the outputs of its dense layers.

    Attributes:
        affected: The values that depend on them.
        continuous: The values that depend on them through continuous operators.
        noisy: The values that depend on a random operator, with no dense layer after it.
    """

    affected: set[ir.Value]
    continuous: set[ir.Value]
    noisy: set[ir.Value]


def find_heads(
    graph: ir.Graph, layer_outputs: list[ir.Value], types: InferredTypes, skipped_branches: Collection[BranchId]
) -> tuple[list[ir.Value], list[Decision]]:
    """Return the heads and the decisions, each in the order of the graph's outputs."""
    classes = _classify_values(graph, layer_outputs, types)
    caches = find_attended_caches(graph)
    results = [*graph.outputs, *_iter_branch_results(graph, skipped_branches)]
    outputs = [part for result in results if result not in caches for part in _split_output(result, classes, types)]
    # Of outputs that are copies of the same value, only the first is evaluated.
    outputs_by_source = {
        trace_sources(output, {"Identity"})[-1]: output for output in reversed(outputs) if output in classes.continuous
    }
    output_heads = list(outputs_by_source.values())
    heads_by_source = {
        source: head
        for head in output_heads
        for source in trace_sources(head, {*_COPY_OPS, *_PROBABILITY_OPS, "LogSoftmax"})
    }

    heads = list[ir.Value]()
    decisions = list[Decision]()
    for output in dict.fromkeys(outputs):
        scores = _find_scores(output, classes, heads_by_source)
        if output in output_heads:
            heads.append(output)
        heads += scores
        if output not in classes.continuous:
            score_names = tuple(str(score.name) for score in scores)
            decisions.append(Decision(str(output.name), score_names, _is_rounded(output, classes)))
    return list(dict.fromkeys(heads)), decisions


def find_output_heads(graph: ir.Graph, types: InferredTypes) -> tuple[list[ir.Value], list[Decision]]:
    """Like `find_heads`, for a candidate from another tool, which shares only its outputs with `graph`.

    Every output that depends on the rows is a head or a decision, whatever operators compute it.
    """
    caches = find_attended_caches(graph)
    row_dependent = find_row_dependent_values(graph)
    outputs = [output for output in dict.fromkeys(graph.outputs) if output in row_dependent and output not in caches]
    heads = [output for output in outputs if not _is_discrete_output(output, types)]
    decisions = []
    for output in outputs:
        if output in heads:
            continue
        ancestors = find_ancestor_nodes([output])
        score_names = tuple(
            str(head.name)
            for head in heads
            if trace_sources(head, {*_COPY_OPS, *_PROBABILITY_OPS, "LogSoftmax", "ZipMap"})[-1].producer() in ancestors
        )
        source = trace_sources(output, {*_VIEW_OPS, "Clip"})[-1]
        node = source.producer()
        is_rounded = node is not None and (node.op_type in _ROUNDING_OPS or not _is_discrete(source, types))
        decisions.append(Decision(str(output.name), score_names, is_rounded))
    return heads, decisions


def _is_discrete_output(output: ir.Value, types: InferredTypes) -> bool:
    """A map or a sequence holds scores. A float is discrete if it is a copy of a discrete value."""
    if types.get_dtype(output) == ir.DataType.UNDEFINED:
        return False
    if not types.get_dtype(output).is_floating_point():
        return True
    sources = trace_sources(output, {*_COPY_OPS, "Clip"})
    return any(source.producer() and _is_discrete(source, types) for source in sources)


def is_probability(head: ir.Value) -> bool:
    """Return whether `head` is the output of a Sigmoid or a Softmax, or a view of such an output."""
    node = trace_sources(head, _VIEW_OPS)[-1].producer()
    return node is not None and node.op_type in _PROBABILITY_OPS


def follows_sigmoid_or_softmax(head: ir.Value, layer_outputs: Collection[ir.Value]) -> bool:
    """Return whether `head` is a function of only a Sigmoid or a Softmax, such as its logarithm or a percentage."""
    value = head
    while value not in layer_outputs and (node := value.producer()):
        if node.op_type in _PROBABILITY_OPS:
            return True
        variables = [operand for operand in node.inputs if operand and ir.convenience.get_const_tensor(operand) is None]
        if len(variables) != 1:
            return False
        value = variables[0]
    return False


def _iter_branch_results(graph: ir.Graph, skipped_branches: Collection[BranchId]) -> Iterator[ir.Value]:
    """If one branch is skipped, the outputs of the If already are the results of the other."""
    executed_nodes = find_executed_nodes(graph.outputs, skipped_branches)
    for selector in find_selectors(graph):
        results = list_executed_results(selector, skipped_branches)
        if selector in executed_nodes and len(results) > 1:
            for values in results:
                yield from values


def _classify_values(graph: ir.Graph, layer_outputs: list[ir.Value], types: InferredTypes) -> _ValueClasses:
    sources = set(layer_outputs)
    continuous = set(sources)
    noisy = set[ir.Value]()
    for node in graph:
        inputs = get_node_inputs(node)
        outputs = [value for value in node.outputs if value not in sources]
        if node.op_type in RANDOM_OPS or not noisy.isdisjoint(inputs):
            noisy.update(outputs)
        if not continuous.isdisjoint(inputs):
            continuous.update(value for value in outputs if not _is_discrete(value, types))
    return _ValueClasses(find_descendant_values(graph, layer_outputs), continuous, noisy)


def _split_output(value: ir.Value, classes: _ValueClasses, types: InferredTypes) -> Iterator[ir.Value]:
    """Yield the tensors to evaluate for the output `value`, or none if no dense layer affects it.

    A map or a sequence is replaced by its tensors. So is a Concat of scores and a decision, whose checks differ.
    """
    node = value.producer()
    if node is None or value not in classes.affected:
        return
    operands = [operand for operand in get_node_inputs(node) if operand in classes.affected]
    is_mixed = is_op(node, "Concat") and len({operand in classes.continuous for operand in operands}) > 1
    if is_mixed or node.op_type == "ZipMap" or types.get_dtype(value) == ir.DataType.UNDEFINED:
        for operand in operands:
            yield from _split_output(operand, classes, types)
    else:
        yield value


def _find_scores(output: ir.Value, classes: _ValueClasses, heads_by_source: dict[ir.Value, ir.Value]) -> list[ir.Value]:
    """Return the last continuous, noise-free values on the paths to `output`.

    A value that an output already exposes, according to `heads_by_source`, is replaced by that output.
    """
    scores = []
    visited = set()
    pending = [output]
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or value in visited or value not in classes.affected:
            continue
        visited.add(value)
        # A sampler takes log-probabilities, whose largest errors are on the least likely classes. Use the Log's input.
        is_internal_log = value is not output and is_op(node, "Log")
        if value in classes.continuous and value not in classes.noisy and not is_internal_log:
            sources = trace_sources(value, _VIEW_OPS)
            scores.append(next((heads_by_source[source] for source in sources if source in heads_by_source), value))
        else:
            pending += reversed(get_node_inputs(node))
    return scores


def _is_rounded(decision: ir.Value, classes: _ValueClasses) -> bool:
    """Return whether `decision` comes from a rounding operator, or from a Cast of a continuous value."""
    node = trace_sources(decision, {*_VIEW_OPS, "Clip"})[-1].producer()
    if node is None or node.op_type == "TopK":
        return False
    return node.op_type in _ROUNDING_OPS or node.outputs[0] in classes.continuous


def _is_discrete(value: ir.Value, types: InferredTypes) -> bool:
    node = value.producer()
    assert node is not None
    if is_op(node, "Cast"):
        dtype = ir.DataType(node.attributes.get_int("to", ir.DataType.FLOAT))
    else:
        dtype = types.get_dtype(value)
    is_top_indices = is_op(node, "TopK") and value.index() == 1
    return node.op_type in _DISCRETE_OPS or not dtype.is_floating_point() or is_top_indices
