"""Run the uses of embedding tables as further dense layers, so that the interpreter's caller computes them.

The interpreter then also runs the operators between a lookup and the first layer, which onnxruntime otherwise does.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from swishpress.execution.interpreter import Interpreter
from swishpress.execution.student import Student
from swishpress.graph.analysis.embeddings import EmbeddingTable
from swishpress.graph.layer import DenseLayer, LayerUse
from swishpress.graph.model import ModelGraph


class TableUse(NamedTuple):
    """All lookups of a table, or all of its products."""

    table: EmbeddingTable
    is_lookup: bool


def list_table_uses(tables: Sequence[EmbeddingTable]) -> list[TableUse]:
    lookups = [TableUse(table, is_lookup=True) for table in tables]
    return lookups + [TableUse(table, is_lookup=False) for table in tables if table.products]


def create_table_interpreter(student: Student, uses: Sequence[TableUse]) -> Interpreter:
    """Layer `len(student.weights) + i` is `uses[i]`. A lookup's inputs are its ids."""
    model = student.model
    layers = [*model.layers, *(_create_layer(model, use) for use in uses)]
    device_constants = student.interpreter.device_constants
    return Interpreter(replace(model, layers=layers), student.device, device_constants=device_constants)


def _create_layer(model: ModelGraph, use: TableUse) -> DenseLayer:
    table = use.table
    lookups = tuple(LayerUse(ids, (node,)) for node in table.lookups if (ids := node.inputs[1]))
    dtype = model.types.get_dtype(table.value)
    return DenseLayer(
        name=table.name,
        shape=table.shape,
        rank=None,
        has_bias=False,
        uses=lookups if use.is_lookup else table.products,
        dtype=dtype,
        stored_dtype=dtype,
        stored_products=(),
    )
