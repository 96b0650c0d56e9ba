"""Recognize a graph network by its edge list, which makes each row's output depend on other rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from swishpress.api.errors import Code, SwishpressError, format_names

_EDGE_LIST_NAME = re.compile(r"(.*[_.])?edge_?index(_.*)?", re.IGNORECASE)


@dataclass(frozen=True)
class DeclaredInput:
    """An input of a model. A dynamic axis in `shape` is its name, or None."""

    name: str
    shape: tuple[int | str | None, ...]
    is_integer: bool


def list_declared_inputs(graph: ir.Graph) -> list[DeclaredInput]:
    return [
        DeclaredInput(
            str(value.name),
            tuple(size if isinstance(size, int) else size.value for size in value.shape or ()),
            value.dtype in (ir.DataType.INT32, ir.DataType.INT64),
        )
        for value in graph.inputs
        if not value.is_initializer()
    ]


def require_no_edge_list(inputs: Sequence[DeclaredInput]) -> None:
    """Refuse a matrix of integers that has no batch axis, and has an edge list's name or its shape, [2, edges]."""
    for candidate in inputs:
        batch_sizes = [other.shape[0] for other in inputs if other is not candidate and other.shape]
        if not candidate.is_integer or len(candidate.shape) != 2 or candidate.shape[0] in batch_sizes:
            continue
        row_count, column_count = candidate.shape
        if _EDGE_LIST_NAME.fullmatch(candidate.name):
            # A model that scores pairs of nodes takes only [batch, 2], and its rows are independent.
            is_edge_list = bool(batch_sizes) or row_count == 2
        else:
            # Next to a dynamic batch axis, a static [2, n] is an input whose batch axis was left at the example's size.
            has_static_batch = all(isinstance(size, int) for size in batch_sizes)
            is_edge_list = (
                bool(batch_sizes) and row_count == 2 and (has_static_batch or not isinstance(column_count, int))
            )
        if is_edge_list:
            raise _create_graph_network_error(candidate.name)


def require_no_edge_list_parameter(parameter_names: Sequence[str]) -> None:
    """For a `forward` whose input shapes are unknown, refuse a parameter that has an edge list's name."""
    if names := list(filter(_EDGE_LIST_NAME.fullmatch, parameter_names)):
        raise _create_graph_network_error(names[0])


def _create_graph_network_error(input_name: str) -> SwishpressError:
    return SwishpressError(
        Code.UNSUPPORTED_MODEL,
        f"The model is a graph network: its input {format_names([input_name])} is a list of edges, so each node's "
        "output depends on other nodes. Only a model whose rows are independent can be evaluated. Compress one of its "
        "MLPs on its own, with that MLP's inputs as the dataset.",
    )
