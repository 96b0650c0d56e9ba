"""Build example inputs for a live module that takes several tensors, from the first rows of a table.

A table does not say where one input's columns end, nor whether a column is an index or has an axis of length 1. The
module is called with each possibility. A division of the columns that is not the only one that runs is refused.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from swishpress.api.errors import format_names, is_out_of_memory, truncate_message
from swishpress.api.options import LABEL_NAMES, Options, normalize_name
from swishpress.data.columns import filter_by_name, filter_numbered_columns, find_column, remove_columns
from swishpress.data.dataset import open_dataset_table
from swishpress.data.roles import MAX_LISTED_COLUMNS, make_mismatch_error
from swishpress.files import File
from swishpress.graph.signature import Array
from swishpress.importers.graph_networks import require_no_edge_list_parameter
from swishpress.importers.live_module import get_export_dtype, open_evaluation_copy
from swishpress.importers.tables.table import Table, make_dataset_error


@dataclass(frozen=True)
class ExampleSearchConfig:
    # The module must run on batches of both sizes, with outputs that differ only in their first axis.
    batch_sizes: tuple[int, int] = (2, 3)
    # The limits on the divisions of the columns, and on the combinations of dtypes that are tested for each.
    max_divisions: int = 2048
    max_dtype_combinations: int = 16


_CONFIG = ExampleSearchConfig()
_ADVICE = (
    "Name each input's columns after its parameter, as in {name}_0, {name}_1, or pass example_input, a tuple with a "
    "batch of each input."
)

# The columns of each parameter of forward, in order.
Division = list[list[str]]


def infer_example_inputs(
    module: torch.nn.Module, parameter_names: Sequence[str], file: File, options: Options
) -> tuple[Tensor, ...]:
    """Return a batch for each of `parameter_names`, the required parameters of the module's `forward`."""
    require_no_edge_list_parameter(parameter_names)
    with open_dataset_table(file, options) as table:
        named_columns, positional_columns = _select_input_columns(table, parameter_names, options)
        columns = [*itertools.chain(*named_columns.values()), *positional_columns]
        values = _read_first_rows(table, columns) if columns else {}

    advice = _ADVICE.format(name=parameter_names[0])
    inputs = f"the columns {format_names(columns, MAX_LISTED_COLUMNS)} among the inputs {format_names(parameter_names)}"
    divisions = _generate_divisions(parameter_names, named_columns, positional_columns)
    with open_evaluation_copy(module) as module_copy, torch.random.fork_rng(devices=[]):
        search = _ExampleSearch(module_copy, values)
        examples = filter(None, map(search.find_example, itertools.islice(divisions, _CONFIG.max_divisions)))
        matches = list(itertools.islice(examples, 2))
    # Divisions beyond the limit were not tested, so they may run too.
    if len(matches) > 1 or next(divisions, None):
        raise make_mismatch_error(f"There are several ways to divide {inputs}. {advice}")
    if not matches:
        cause = f" (torch reported: {search.first_error})" if search.first_error else ""
        raise make_mismatch_error(
            f"The module runs on no division of {inputs}. Name the label in target and spare columns in ignore. "
            f"{advice}{cause}"
        )
    return matches[0]


def _select_input_columns(
    table: Table, parameter_names: Sequence[str], options: Options
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the columns that are named after each parameter, and the columns that fill the others by position."""
    if options.features:
        return {}, [find_column(table, name, "features") for name in options.features]
    excluded_names = {normalize_name(name) for name in (*options.target, *options.ignore, options.group or "")}
    columns = [name for name in table.shapes if normalize_name(name) not in excluded_names]
    named_columns = {
        name: matches
        for name in parameter_names
        if (matches := filter_by_name(columns, name) or filter_numbered_columns(columns, name))
    }
    if len(named_columns) == len(parameter_names):
        return named_columns, []
    optional_names = {*LABEL_NAMES, *map(normalize_name, (*options.segment, *table.unordered_columns))}
    input_columns = [name for name in columns if normalize_name(name) not in optional_names]
    positional_columns = remove_columns(input_columns, itertools.chain(*named_columns.values()))
    # The columns x0 to x7 may hold the other inputs too, besides `x`.
    return (named_columns, positional_columns) if positional_columns else ({}, input_columns)


def _read_first_rows(table: Table, columns: list[str]) -> dict[str, Array]:
    block = next((block for block in table.read_blocks(columns) if len(block.row_numbers)), None)
    if block is None:
        raise make_dataset_error("The dataset has no rows.")
    row_indices = np.arange(max(_CONFIG.batch_sizes)) % len(block.row_numbers)
    return {name: np.nan_to_num(block.read_numbers(name)[row_indices].astype(float)) for name in columns}


def _generate_divisions(
    parameter_names: Sequence[str], named_columns: dict[str, list[str]], positional_columns: list[str]
) -> Iterator[Division]:
    """Yield each way to give consecutive `positional_columns` to the parameters that `named_columns` lacks."""
    unnamed_count = len(parameter_names) - len(named_columns)
    if len(positional_columns) < unnamed_count:
        return
    for boundaries in itertools.combinations(range(1, len(positional_columns)), max(0, unnamed_count - 1)):
        groups = (positional_columns[start:stop] for start, stop in itertools.pairwise([0, *boundaries, None]))
        yield [named_columns.get(name) or next(groups) for name in parameter_names]


class _ExampleSearch:
    def __init__(self, module: torch.nn.Module, values: dict[str, Array]) -> None:
        self._module = module
        self._values = values
        self._dtype = get_export_dtype(module)
        self.first_error = ""

    def find_example(self, division: Division) -> tuple[Tensor, ...] | None:
        """Return the first batches on which the module runs. Floats precede integers, and [rows] precedes [rows, 1]."""
        batches = list(map(self._join_columns, division))
        dtype_choices = [
            (self._dtype, torch.int64) if torch.equal(batch, batch.round()) else (self._dtype,) for batch in batches
        ]
        # Most modules take every column of integers as an index, so that combination is always tested.
        dtype_combinations = [
            *itertools.islice(itertools.product(*dtype_choices), _CONFIG.max_dtype_combinations),
            tuple(choices[-1] for choices in dtype_choices),
        ]
        for dtypes in dict.fromkeys(dtype_combinations):
            for widened_dtypes in ((), (self._dtype,), (self._dtype, torch.int64), (torch.int64,)):
                example = tuple(
                    (batch[:, None] if batch.ndim == 1 and dtype in widened_dtypes else batch).to(dtype)
                    for batch, dtype in zip(batches, dtypes, strict=True)
                )
                if self._can_run(example):
                    return example
        return None

    def _join_columns(self, columns: list[str]) -> Tensor:
        arrays = [self._values[name] for name in columns]
        return torch.tensor(np.hstack([x.reshape(len(x), -1) for x in arrays]) if len(arrays) > 1 else arrays[0])

    def _can_run(self, example: tuple[Tensor, ...]) -> bool:
        """An output that grows along two axes is from the accidental broadcast of [rows] against [rows, 1]."""
        row_shapes = set()
        for batch_size in _CONFIG.batch_sizes:
            try:
                result = self._module(*(batch[:batch_size].clone() for batch in example))
            except Exception as error:
                # The module is the caller's code, and may raise any type.
                if is_out_of_memory(error):
                    raise
                self.first_error = self.first_error or truncate_message(error)
                return False
            row_shapes.add(tuple(leaf.shape[1:] for leaf in tree_leaves(result) if isinstance(leaf, Tensor)))
        return len(row_shapes) == 1
