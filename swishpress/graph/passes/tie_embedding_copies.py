"""Replace a transposed copy of an embedding table with a Transpose of the table.

Exporters create such a copy when they constant-fold an output layer that is tied to the embedding.
"""

import onnx_ir as ir
import torch

from swishpress.graph.constants import Constants
from swishpress.graph.dependencies import is_op
from swishpress.graph.editing import GraphEditor
from swishpress.graph.protos import MAX_INLINE_ELEMENTS, InferredTypes


def tie_embedding_copies(model: ir.Model, constants: Constants, types: InferredTypes) -> bool:
    """Return whether the graph changed."""
    graph = model.graph
    gathered_values = {node.inputs[0] for node in graph if is_op(node, "Gather")}
    tables = [value for value in gathered_values if value and _is_matrix_initializer(value, constants)]
    is_changed = False
    for node in list(graph):
        matrix = node.inputs[1] if is_op(node, "MatMul") else None
        if matrix is None or not _is_matrix_initializer(matrix, constants):
            continue
        if constants[matrix].numel() <= MAX_INLINE_ELEMENTS or matrix.is_graph_output():
            continue
        for table in tables:
            if types.get_dtype(table) == types.get_dtype(matrix) and torch.equal(constants[table].T, constants[matrix]):
                editor = GraphEditor(graph)
                editor.insertion_point = graph[0]
                matrix.replace_all_uses_with(editor.add_op("Transpose", table, perm=[1, 0]))
                if not matrix.is_graph_input():
                    del graph.initializers[str(matrix.name)]
                is_changed = True
                break
    return is_changed


def _is_matrix_initializer(value: ir.Value, constants: Constants) -> bool:
    return value.is_initializer() and value in constants and constants[value].ndim == 2
