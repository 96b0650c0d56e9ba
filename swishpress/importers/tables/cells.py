"""Convert Arrow columns to NumPy arrays, with errors that name the cell that cannot be converted."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swishpress.api.errors import SwishpressError, format_names
from swishpress.graph.signature import Array
from swishpress.importers.tables.layout import SAMPLE_ROW_COUNT
from swishpress.importers.tables.number_format import SEPARATOR_ADVICE, NumberParser, is_number
from swishpress.importers.tables.table import (
    EMPTY_CELL_ADVICE,
    ENCODING_ADVICE,
    Block,
    Interval,
    TextCell,
    make_cell_error,
    make_dataset_error,
)

# A text column is treated as numeric, in error messages, if more than this fraction of its cells are numbers.
_NUMERIC_COLUMN_FRACTION = 0.9
_DIGIT_GROUP = re.compile(r"\d\D\d{3}(?!\d)")

# Each column's shape in one row.
Shapes = dict[str, tuple[int, ...]]


def is_list_type(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)
    )


def get_storage(column: pa.Array) -> pa.Array:
    """Return the array that underlies an extension array, or `column` itself."""
    return getattr(column, "storage", column)


def _is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _mask_empty_cells(column: pa.Array) -> pa.Array:
    return pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True) if _is_text(column) else column.is_null()


def _get_pandas_type(field: pa.Field) -> str:
    """Return the name of a pandas extension type, such as `period`, or the empty string.

    Unless pandas has been imported, Arrow leaves the name in the field's metadata.
    """
    metadata = field.metadata or {}
    name = getattr(field.type, "extension_name", None) or metadata.get(b"ARROW:extension:name", b"").decode()
    return name.removeprefix("pandas.") if name.startswith("pandas.") else ""


@dataclass(frozen=True)
class ArrowBlock(Block):
    """A block whose `columns` are Arrow arrays. All blocks of a table share one `number_parser`."""

    shapes: Shapes
    pandas_types: dict[str, str]
    number_parser: NumberParser

    @classmethod
    def from_batch(
        cls,
        batch: pa.RecordBatch,
        requested_names: Sequence[str],
        row_numbers: Array,
        shapes: Shapes,
        number_parser: NumberParser,
    ) -> "ArrowBlock":
        """Skip the rows that are empty in all of `requested_names`, such as blank lines and footnotes."""
        if pc.any(_mask_empty_cells(batch[requested_names[0]])).as_py():
            is_empty = functools.reduce(pc.and_, (_mask_empty_cells(batch[name]) for name in requested_names))
            batch = batch.filter(pc.invert(is_empty))
            row_numbers = row_numbers[~is_empty.to_numpy(zero_copy_only=False)]
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        pandas_types = {field.name: _get_pandas_type(field) for field in batch.schema}
        return cls(columns, row_numbers, shapes, pandas_types, number_parser)

    def read_values(self, name: str) -> Array:
        column = self._flatten_column(name)
        if self.pandas_types[name] == "interval":
            return np.array([Interval(**endpoints) for endpoints in column.to_pylist()], object)
        if _is_text(column):
            # With dictionary encoding, equal cells reference one Python string.
            column = pc.utf8_trim_whitespace(column).dictionary_encode()
        return self._to_numpy(name, column)

    def read_labels(self, name: str) -> Array:
        column = self._flatten_column(name)
        if not _is_text(column):
            return self.read_values(name)
        try:
            return self._parse_numbers(name, column, is_input=False)
        except pa.ArrowInvalid:
            index = self.number_parser.find_first_invalid(column, is_input=False)
        cell = column[index].as_py()
        if is_number(cell) and _DIGIT_GROUP.search(cell):
            # Returned as text, 1.100 in a decimal-comma file would later be parsed as 1.1.
            raise self._make_error(name, column, index, SEPARATOR_ADVICE)
        return self.read_values(name)

    def read_text(self, name: str) -> Array:
        if self.shapes[name] or self.pandas_types[name] == "interval":
            return super().read_text(name)
        column = get_storage(self.columns[name]).cast(pa.string()).fill_null("")
        return self._to_numpy(name, pc.utf8_trim_whitespace(column).dictionary_encode())

    def read_numbers(self, name: str) -> Array:
        column = self._flatten_column(name, allow_nulls=True)
        if _is_text(column):
            try:
                return self._parse_numbers(name, column, is_input=True)
            except pa.ArrowInvalid:
                sample = [cell for cell in column[:SAMPLE_ROW_COUNT].to_pylist() if cell]
                is_numeric = sum(map(is_number, sample)) > _NUMERIC_COLUMN_FRACTION * len(sample)
                advice = SEPARATOR_ADVICE if is_numeric else ENCODING_ADVICE
                index = self.number_parser.find_first_invalid(column, is_input=True)
                raise self._make_error(name, column, index, advice) from None
        # NumPy has no nullable boolean type.
        if column.null_count and (pa.types.is_boolean(column.type) or pa.types.is_null(column.type)):
            column = column.cast(pa.float64())
        if not self.pandas_types[name]:
            array = self._to_numpy(name, column)
            if array.dtype.kind in "biuf":
                return array
        type_name = self.pandas_types[name] or column.type
        raise make_dataset_error(f"The column {format_names([name])} holds {type_name} values. {ENCODING_ADVICE}")

    def has_empty_cell(self, name: str, row_index: int) -> bool:
        cells = self._flatten_column(name, allow_nulls=True)
        row_size = len(cells) // len(self.row_numbers)
        return bool(pc.any(_mask_empty_cells(cells[row_index * row_size : (row_index + 1) * row_size])).as_py())

    def find_text_cells(self, pattern: str, skipped_columns: Collection[str]) -> Iterator[TextCell]:
        for position, (name, column) in enumerate(self.columns.items(), 1):
            if name not in skipped_columns and _is_text(column):
                display_name = name if name in self.shapes else str(position)
                is_match = pc.match_substring_regex(column, pattern, ignore_case=True)
                for index in pc.indices_nonzero(is_match).to_pylist():
                    yield TextCell(int(self.row_numbers[index]), display_name, column[index].as_py().strip())

    def _parse_numbers(self, name: str, column: pa.Array, *, is_input: bool) -> Array:
        numbers = self.number_parser.parse_column(column, is_input=is_input)
        self.number_parser.record_evidence(name, column, self.row_numbers)
        return self._to_numpy(name, numbers)

    def _flatten_column(self, name: str, *, allow_nulls: bool = False) -> pa.Array:
        """Return the column with its lists flattened. A null list is an error, as is a null value by default."""
        column = get_storage(self.columns[name])
        for length in self.shapes[name]:
            self._require_no_nulls(name, column)
            index = pc.index(pc.not_equal(pc.list_value_length(column), length), True).as_py()
            if index >= 0:
                advice = f"Every list in this column needs {length} values, as in the first row."
                raise self._make_error(name, column, index, advice)
            column = column.flatten()
        if not allow_nulls:
            self._require_no_nulls(name, column)
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        return column.cast(pa.float64()) if pa.types.is_decimal(column.type) else column

    def _require_no_nulls(self, name: str, column: pa.Array) -> None:
        if column.null_count:
            raise self._make_error(name, column, pc.index(column.is_null(), True).as_py(), EMPTY_CELL_ADVICE)

    def _to_numpy(self, name: str, column: pa.Array) -> Array:
        array: Array = np.asarray(column.to_numpy(zero_copy_only=False))
        return array.reshape(len(self.row_numbers), *self.shapes[name])

    def _make_error(self, name: str, column: pa.Array, index: int, advice: str) -> SwishpressError:
        """`index` is a position in `column`, which may be flattened."""
        row_number = self.row_numbers[index * len(self.row_numbers) // len(column)]
        value = column[index].as_py()
        if not str(value).strip():
            return make_cell_error(row_number, name, None)
        return make_cell_error(row_number, name, value, advice)


def iterate_blocks(batches: Iterable[pa.RecordBatch], names: Sequence[str], shapes: Shapes) -> Iterator[Block]:
    """Yield the columns `names` of consecutive `batches`, whose rows are numbered from 1."""
    number_parser = NumberParser()
    first_row_number = 1
    for batch in batches:
        yield ArrowBlock.from_batch(batch, names, first_row_number + np.arange(len(batch)), shapes, number_parser)
        first_row_number += len(batch)
    number_parser.require_unambiguous_numbers()
