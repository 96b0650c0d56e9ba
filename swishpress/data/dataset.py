"""Read data files into the arrays that a model takes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from swishpress.api.errors import Code, SwishpressError, format_names, translate_errors
from swishpress.api.options import LABEL_NAMES, Options, normalize_name
from swishpress.data.columns import assign_roles
from swishpress.data.conversion import InputConverter, MissingValue
from swishpress.data.positional import require_no_identifier_as_input
from swishpress.data.roles import Roles, list_columns_on_error, make_mismatch_error
from swishpress.data.storage import ArrayBuilder
from swishpress.data.summary_rows import CAPTION_PATTERN, require_no_summary_rows
from swishpress.files import File
from swishpress.graph.signature import Array, Inputs, Signature
from swishpress.importers.tables.data_file import open_table
from swishpress.importers.tables.table import (
    MAX_UNPACKED_BYTES,
    Block,
    Interval,
    Table,
    TextCell,
    make_dataset_error,
    require_within_limit,
)


@dataclass(frozen=True)
class Dataset:
    """The rows of `dataset`, followed from the index `first_eval_index` by those of `eval_dataset`, if there is one.

    `targets` holds the labels as they are in the file, with shape [rows, label columns]. `missing_values` holds the
    first missing value of each column that has any.
    """

    inputs: Inputs
    targets: Array | None
    groups: Array | None
    row_numbers: Array
    roles: Roles
    first_eval_index: int | None = None
    segments: dict[str, Array] = field(default_factory=dict)
    missing_values: list[MissingValue] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.row_numbers)


def read_datasets(file: File, eval_file: File | None, signature: Signature, options: Options) -> Dataset:
    dataset = _read_dataset(file, signature, options, None)
    if eval_file is None:
        return dataset
    try:
        eval_dataset = _read_dataset(eval_file, signature, options, dataset.roles)
        if _list_row_shapes(dataset) != _list_row_shapes(eval_dataset):
            raise make_mismatch_error(
                "Its inputs or labels differ from the dataset's. Save both files with the same columns."
            )
    except SwishpressError as error:
        raise make_eval_dataset_error(error) from error
    missing_values = [
        replace(missing, error=make_eval_dataset_error(missing.error)) for missing in eval_dataset.missing_values
    ]
    eval_dataset = replace(eval_dataset, missing_values=missing_values)
    return replace(_concatenate_datasets([dataset, eval_dataset], dataset.roles), first_eval_index=len(dataset))


def make_eval_dataset_error(error: SwishpressError) -> SwishpressError:
    return SwishpressError(error.code, f"In eval_dataset: {error.detail}")


def _list_row_shapes(dataset: Dataset) -> list[tuple[int, ...] | None]:
    return [None if array is None else array.shape[1:] for array in (*dataset.inputs.values(), dataset.targets)]


@contextmanager
def open_dataset_table(file: File, options: Options) -> Iterator[Table]:
    """Open `file`. A parser's exception inside the context is reported as an unreadable file."""
    unreadable_detail = (
        f"{format_names([file.name])} is truncated, damaged, or not in a known format. "
        "Save it as NPZ, NPY, Parquet, xlsx, CSV or JSON Lines."
    )
    known_names = {normalize_name(name) for name in (*LABEL_NAMES, *options.target, *options.ignore, *options.features)}
    with translate_errors(Code.INVALID_DATASET, unreadable_detail), open_table(file, known_names) as table:
        yield table


def _read_dataset(file: File, signature: Signature, options: Options, reference_roles: Roles | None) -> Dataset:
    """`reference_roles` are the roles in `dataset`, if `file` is the `eval_dataset`."""
    with open_dataset_table(file, options) as table:
        roles = assign_roles(table, signature, options, reference_roles)
        if options.task == "imitation":
            roles = replace(roles, targets=[])
        dataset, captions = _read_rows(table, roles)

    values_by_column = _get_scalar_columns(table, dataset)
    numeric_columns = list(values_by_column.values())
    if numeric_columns and dataset.targets is not None and dataset.targets.dtype.kind in "iuf":
        numeric_columns += list(dataset.targets.T)
    has_numeric_label = len(numeric_columns) > len(values_by_column)
    require_no_summary_rows(
        numeric_columns, dataset.row_numbers, captions, roles.targets, has_numeric_label=has_numeric_label
    )
    require_no_identifier_as_input(roles.feeds, values_by_column, has_header=table.has_header)
    return dataset


def _read_rows(table: Table, roles: Roles) -> tuple[Dataset, list[TextCell]]:
    """Return the table's rows, and the cells outside the input columns that may caption a summary row."""
    group_columns = [] if roles.group is None else [roles.group]
    segment_columns = [column for column, _ in roles.segments.values()]
    requested_columns = list(dict.fromkeys([*roles.features, *roles.targets, *group_columns, *segment_columns]))
    captions: list[TextCell] = []

    def iterate_parts() -> Iterator[Dataset]:
        input_bytes = 0
        for block in table.read_blocks(requested_columns):
            if len(block.row_numbers):
                part = _convert_block(block, roles)
                captions.extend(block.find_text_cells(CAPTION_PATTERN, skipped_columns=roles.sizes))
                input_bytes += sum(array.nbytes for array in part.inputs.values())
                require_within_limit("bytes of inputs", input_bytes, MAX_UNPACKED_BYTES)
                yield part

    return _concatenate_datasets(iterate_parts(), roles), captions


def _convert_block(block: Block, roles: Roles) -> Dataset:
    row_count = len(block.row_numbers)
    converter = InputConverter(block)
    inputs: Inputs = {}
    with list_columns_on_error(roles):
        for feed in roles.feeds:
            inputs |= converter.convert_feed(feed)
    target_columns = [block.read_labels(name).reshape(row_count, -1) for name in roles.targets]
    targets = _to_fixed_width(np.hstack(target_columns)) if target_columns else None
    groups = None
    if roles.group is not None:
        groups = _to_fixed_width(block.read_values(roles.group).reshape(row_count, -1)[:, 0])
    segments = {
        name: _to_fixed_width(block.read_text(column).reshape(row_count, -1)[:, index])
        for name, (column, index) in roles.segments.items()
    }
    return Dataset(
        inputs, targets, groups, block.row_numbers, roles, segments=segments, missing_values=converter.missing_values
    )


def _to_fixed_width(values: Array) -> Array:
    """Convert Python objects to text, which can be stored in a file. Intervals are kept, for their sort order."""
    return values.astype(str) if values.dtype == object and not isinstance(values.flat[0], Interval) else values


def _concatenate_datasets(parts: Iterable[Dataset], roles: Roles) -> Dataset:
    """Hold only one of `parts` at a time."""
    # The keys are a field of `Dataset`, and the array's name if that field is a dict.
    builders: dict[tuple[str, str], ArrayBuilder] = defaultdict(ArrayBuilder)
    first_missing_values: dict[tuple[str, int], MissingValue] = {}
    row_count = 0
    try:
        for part in parts:
            for key, values in _iterate_arrays(part):
                builders[key].append_rows(values)
            for missing in part.missing_values:
                shifted = replace(missing, row_index=row_count + missing.row_index)
                first_missing_values.setdefault((missing.input_name, missing.value_index), shifted)
            row_count += len(part)
        arrays = {key: builder.build_array() for key, builder in builders.items()}
    finally:
        for builder in builders.values():
            builder.close()
    if not row_count:
        raise make_dataset_error("The dataset has no rows.")
    return Dataset(
        inputs={name: values for (field_name, name), values in arrays.items() if field_name == "inputs"},
        targets=arrays.get(("targets", "")),
        groups=arrays.get(("groups", "")),
        row_numbers=arrays["row_numbers", ""],
        roles=roles,
        segments={name: values for (field_name, name), values in arrays.items() if field_name == "segments"},
        missing_values=list(first_missing_values.values()),
    )


def _iterate_arrays(dataset: Dataset) -> Iterator[tuple[tuple[str, str], Array]]:
    for field_name, arrays in (("inputs", dataset.inputs), ("segments", dataset.segments)):
        for name, values in arrays.items():
            yield (field_name, name), values
    for field_name in ("targets", "groups", "row_numbers"):
        if (values := getattr(dataset, field_name)) is not None:
            yield (field_name, ""), values


def _get_scalar_columns(table: Table, dataset: Dataset) -> dict[str, Array]:
    """Return a view of the values of each numeric input column that has one value per row."""
    values_by_column = {}
    for feed in dataset.roles.feeds:
        if all(table.shapes[name] for name in feed.columns):
            continue
        matrices = [dataset.inputs[model_input.name].reshape(len(dataset), -1) for model_input in feed.inputs]
        value_columns = [values for matrix in matrices for values in matrix.T]
        offset = 0
        for name in feed.columns:
            if not table.shapes[name] and value_columns[offset].dtype.kind in "iuf":
                values_by_column[name] = value_columns[offset]
            offset += dataset.roles.sizes[name]
    return values_by_column
