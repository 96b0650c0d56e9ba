"""Find a graph's dense layers by what they compute: `x @ W + b` with constant W and b.

A layer is a Gemm, or a MatMul with an optional Add. Two consecutive products through a bottleneck, with no operator
between them, are one factorized layer. A matrix that is applied twice, transposed or not, is one layer with two uses,
so that it stays tied. If the uses have different biases, the biases are not part of the layer.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import onnx_ir as ir

from swishpress.graph.branches import find_alternative_nodes
from swishpress.graph.constants import Constants, create_non_finite_error, is_bias
from swishpress.graph.dependencies import (
    find_ancestor_nodes,
    find_descendant_values,
    find_row_dependent_values,
    get_single_consumer,
    is_op,
    trace_stored_source,
)
from swishpress.graph.layer import DenseLayer, LayerUse, StoredProduct
from swishpress.graph.protos import InferredTypes

# For each factor of a layer: the initializer that stores it, and whether it is stored transposed.
_MatrixSources = tuple[tuple[ir.Value, bool], ...]


def find_dense_layers(graph: ir.Graph, constants: Constants, types: InferredTypes) -> list[DenseLayer]:
    """Return the layers in the order of their first use.

    A layer whose matrix has another consumer, such as an embedding lookup, is `fixed`: changing it would store the
    matrix twice.
    """
    live_nodes = find_ancestor_nodes(graph.outputs)
    row_dependent = find_row_dependent_values(graph)
    candidates = (node for node in graph if node in live_nodes and row_dependent.issuperset(node.inputs[:1]))
    matches = (_match_product(node, constants, types) for node in candidates)
    groups: dict[Hashable, list[DenseLayer]] = defaultdict(list)
    for layer in _merge_factor_pairs([match for match in matches if match is not None]):
        sources = _get_matrix_sources(layer)
        groups[frozenset([sources, _transpose_sources(sources)])].append(layer)
    layers = [layer for group in groups.values() for layer in _merge_tied_layers(group)]
    layers = _mark_alternative_uses(graph, layers)

    layer_nodes = {node for layer in layers for use in layer.uses for node in use.nodes}
    other_nodes = (node for node in live_nodes - layer_nodes if not row_dependent.isdisjoint(node.outputs))
    shared = {
        trace_stored_source(value)[0] for node in other_nodes for value in node.inputs if value and value in constants
    }
    return [
        replace(layer, fixed=any(source in shared for source, _ in _get_matrix_sources(layer)))
        for layer in mark_hidden_layers(graph, layers)
    ]


def mark_hidden_layers(graph: ir.Graph, layers: Sequence[DenseLayer]) -> list[DenseLayer]:
    """Return `layers`, with `hidden` set on those that have a dense layer both before and after them."""
    uses = [use for layer in layers for use in layer.uses]
    descendants = find_descendant_values(graph, (use.output for use in uses))
    ancestors = find_ancestor_nodes(use.input for use in uses)
    return [
        replace(layer, hidden=any(use.input in descendants and use.nodes[-1] in ancestors for use in layer.uses))
        for layer in layers
    ]


def _mark_alternative_uses(graph: ir.Graph, layers: Sequence[DenseLayer]) -> list[DenseLayer]:
    nodes = find_alternative_nodes(graph, [[use.nodes[0] for use in layer.uses] for layer in layers])
    return [
        replace(layer, uses=tuple(replace(use, is_alternative=use.nodes[0] in nodes) for use in layer.uses))
        for layer in layers
    ]


def _get_matrix_sources(layer: DenseLayer) -> _MatrixSources:
    sources = []
    for product in layer.stored_products:
        source, is_transposed = trace_stored_source(product.matrix)
        sources.append((source, is_transposed != product.is_transposed))
    return tuple(sources)


def _get_bias_sources(layer: DenseLayer) -> Hashable:
    return tuple(
        (product.alpha, product.beta, None if product.bias is None else trace_stored_source(product.bias)[0])
        for product in layer.stored_products
    )


def _transpose_sources(sources: _MatrixSources) -> _MatrixSources:
    return tuple((source, not is_transposed) for source, is_transposed in reversed(sources))


def _merge_tied_layers(group: list[DenseLayer]) -> list[DenseLayer]:
    """Merge the uses of one matrix into one layer, unless they differ by a bias between two factors."""
    first = group[0]
    if len({(_get_matrix_sources(layer), _get_bias_sources(layer)) for layer in group}) == 1:
        return [replace(first, uses=tuple(layer.uses[0] for layer in group))]
    uses = []
    for layer in group:
        (use,) = layer.uses
        nodes = use.nodes[:-1] if is_op(use.nodes[-1], "Add") else use.nodes
        if not all(is_op(node, "MatMul") for node in nodes):
            return group
        uses.append(LayerUse(use.input, nodes, transposed=_get_matrix_sources(layer) != _get_matrix_sources(first)))
    products = tuple(replace(product, bias=None) for product in first.stored_products)
    return [replace(first, uses=tuple(uses), has_bias=False, stored_products=products)]


def _match_product(node: ir.Node, constants: Constants, types: InferredTypes) -> DenseLayer | None:
    """Return the unfactorized layer that starts at `node`, if there is one."""
    if not (is_op(node, "Gemm") or is_op(node, "MatMul")):
        return None
    layer_input, matrix, bias = (*node.inputs, None)[:3]
    if layer_input is None or matrix is None or matrix not in constants:
        return None
    tensor = constants[matrix]
    if tensor.ndim != 2 or not tensor.is_floating_point() or not tensor.numel():
        return None
    product = StoredProduct(
        matrix,
        is_transposed=bool(node.attributes.get_int("transB", 0)),
        alpha=node.attributes.get_float("alpha", 1.0),
        bias=bias,
        beta=node.attributes.get_float("beta", 1.0),
    )
    input_size, output_size = tensor.T.shape if product.is_transposed else tensor.shape

    nodes = [node]
    consumer = get_single_consumer(node.outputs[0])
    if bias is None and consumer is not None and is_op(consumer, "Add"):
        addend = next(value for value in consumer.inputs if value is not node.outputs[0])
        # A bias with more than one axis could add axes to the result.
        if addend is not None and is_bias(constants.get(addend), output_size) and constants[addend].ndim <= 1:
            product = replace(product, bias=addend, beta=1.0)
            nodes.append(consumer)

    source, _ = trace_stored_source(matrix)
    parameters = [constants[value] for value in (matrix, product.bias) if value is not None]
    if not all(parameter.min().isfinite() and parameter.max().isfinite() for parameter in parameters):
        raise create_non_finite_error(str(source.name))
    dtype = types.get_dtype(matrix, layer_input)
    source_dtype = types.get_dtype(source, matrix, layer_input)
    return DenseLayer(
        name=_infer_layer_name(str(source.name), node),
        shape=(input_size, output_size),
        rank=None,
        has_bias=product.bias is not None,
        uses=(LayerUse(layer_input, tuple(nodes)),),
        dtype=dtype,
        stored_dtype=source_dtype if source_dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) else dtype,
        stored_products=(product,),
    )


def _infer_layer_name(initializer_name: str, node: ir.Node) -> str:
    """torch's exporters give a transposed matrix a generated name, and record its module's path on the node."""
    if not re.fullmatch(r"(onnx::MatMul|val|permute|t)_\d+(_merged_\d+)?|t|permute", initializer_name):
        # Optimum adds this suffix to the initializers of a merged decoder.
        return re.sub(r"_merged_\d+$", "", initializer_name)
    scopes = re.findall(r"'([^']+)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))[:-1]
    module_path = scopes[-1] if scopes else ".".join((node.name or "").split("/")[1:-1])
    return f"{module_path}.weight" if module_path else initializer_name


def _merge_factor_pairs(layers: list[DenseLayer]) -> list[DenseLayer]:
    """Merge each two consecutive products through a bottleneck into one factorized layer."""
    layers_by_output: dict[ir.Value, DenseLayer] = {}
    for layer in layers:
        (use,) = layer.uses
        previous = layers_by_output.get(use.input)
        if previous and previous.rank is None and get_single_consumer(use.input):
            input_size, rank = previous.shape
            output_size = layer.shape[1]
            if rank < min(input_size, output_size):
                del layers_by_output[use.input]
                layer = replace(
                    previous,
                    shape=(input_size, output_size),
                    rank=rank,
                    has_bias=previous.has_bias or layer.has_bias,
                    uses=(LayerUse(previous.uses[0].input, previous.uses[0].nodes + use.nodes),),
                    stored_products=previous.stored_products + layer.stored_products,
                )
        layers_by_output[use.output] = layer
    return list(layers_by_output.values())
