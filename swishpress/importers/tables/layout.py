"""Detect a text table's header, column names and number format from its first rows."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from swishpress.api.errors import format_names
from swishpress.api.options import normalize_name
from swishpress.importers.tables.number_format import NumberParser, is_number
from swishpress.importers.tables.table import MAX_COLUMNS, make_dataset_error, require_within_limit

SAMPLE_ROW_COUNT = 200

_PANDAS_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")

Rows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Layout:
    """`names` has None for a column that is empty or is a row index. `first_data_row` is an index from 0."""

    names: list[str | None]
    first_data_row: int
    has_header: bool
    number_parser: NumberParser
    notes: tuple[str, ...]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: () for name in self.names if name is not None}

    @property
    def field_names(self) -> list[str]:
        """`names`, with a unique placeholder for each None."""
        return [name or f"\0{index}" for index, name in enumerate(self.names)]


def is_pandas_index(name: str) -> bool:
    """Return whether pandas uses `name` for a saved data frame's unnamed index."""
    return _PANDAS_INDEX_NAME.fullmatch(name) is not None


def find_modal_width(rows: Rows) -> tuple[int, float]:
    """Return the most frequent cell count, and the fraction of non-empty rows that have it."""
    row_counts = Counter(len(row) for row in rows if any(cell.strip() for cell in row))
    if not row_counts:
        raise make_dataset_error("The dataset has no rows.")
    width = max(row_counts, key=lambda width: (row_counts[width], width))
    return width, row_counts[width] / row_counts.total()


def detect_layout(rows: Rows, known_names: Collection[str], delimiter: str | None) -> Layout:
    """`known_names` are the normalized column names in the options. `delimiter` is None for a workbook."""
    width, _ = find_modal_width(rows)
    require_within_limit("columns", width, MAX_COLUMNS)
    nonempty_rows = {index: [cell.strip() for cell in row] for index, row in enumerate(rows) if "".join(row).strip()}
    full_width_rows = {index: row for index, row in nonempty_rows.items() if len(row) == width}
    columns = list(zip(*full_width_rows.values(), strict=True))
    numeric_columns = [index for index, cells in enumerate(columns) if 2 * sum(map(is_number, cells)) >= len(cells)]
    filled_columns = [index for index, cells in enumerate(columns) if 2 * sum(map(bool, cells)) >= len(cells)]
    # A title fills fewer cells than the header, in which only a leading index column may be unnamed.
    named_columns = filled_columns[1:] if len(filled_columns) > 2 else filled_columns

    def is_data_row(row: list[str]) -> bool:
        return 2 * sum(is_number(row[index]) for index in numeric_columns if index < len(row)) > len(numeric_columns)

    def is_table_row(row: list[str]) -> bool:
        return is_data_row(row) or all(index < len(row) and row[index] for index in named_columns)

    start = next((index for index, row in nonempty_rows.items() if is_table_row(row)), next(iter(full_width_rows)))
    first_row = _normalize_first_row(nonempty_rows[start], start + 1, width)
    table_rows = [row for index, row in full_width_rows.items() if index >= start]
    has_header = (
        not is_data_row(first_row)
        # pandas names the columns of an array 0, 1, 2, ..., and the columns of a spectrum are named by wavelength.
        or [_is_arithmetic_sequence(row) for row in table_rows[:2]] == [True, False]
        or any(
            normalize_name(cell) in known_names and not is_number(cell) and column.count(cell) == 1
            for cell, column in zip(first_row, columns, strict=True)
        )
    )
    body = [row for index, row in full_width_rows.items() if index > start] if has_header else table_rows
    if not body:
        raise make_dataset_error("The dataset has a header and no rows.")
    has_number = any(is_number(first_row[index]) for index in numeric_columns)
    if has_number and any(not first_row[index] for index in filled_columns[1:]):
        # A first row with both numbers and empty cells is data with missing values.
        has_header = False

    header = [first_row[0].lstrip("# "), *first_row[1:]] if has_header else None
    names = _assign_column_names(header, width, body)
    notes = []
    if start != next(iter(nonempty_rows)):
        notes.append(f"The {start} line(s) above the table were skipped.")
    if names[0] is None and 0 in filled_columns:
        notes.append("The unnamed first column was treated as a row index, and skipped.")
    number_parser = NumberParser.from_sample([row[index] for row in body for index in numeric_columns], delimiter)
    return Layout(names, start + 1 if has_header else start, has_header, number_parser, tuple(notes))


def _normalize_first_row(row: list[str], row_number: int, width: int) -> list[str]:
    """Return the `width` cells of the table's first row, without a comment marker or trailing empty cells."""
    if row[0] == "#" and len(row) == width + 1:
        # numpy.savetxt starts a space-separated header with "# ".
        row = row[1:]
    if len(row) < width or any(row[width:]):
        raise make_dataset_error(
            f"Row {row_number} has {len(row)} cells, and most rows have {width}. Give every row the same number of "
            "cells, and write numbers without thousands separators."
        )
    return row[:width]


def _is_arithmetic_sequence(row: list[str]) -> bool:
    """Return whether the numbers in `row` are integers that increase by a constant step: 0, 1, 2, or at least five."""
    integers = [int(cell) for cell in row if cell.isascii() and cell.isdecimal() and len(cell) < 10]
    steps = {current - previous for previous, current in itertools.pairwise(integers)}
    has_constant_step = len(integers) == sum(map(is_number, row)) and len(steps) == 1 and min(steps) > 0
    return has_constant_step and (len(integers) > 4 or integers[:3] == [0, 1, 2])


def _assign_column_names(header: list[str] | None, width: int, body: Rows) -> list[str | None]:
    """Name an unnamed column by its position, from 1. An empty column or a row index gets None."""
    names: list[str | None] = []
    for index in range(width):
        name = header[index] if header else ""
        is_empty = not name and not any(row[index] for row in body)
        is_index = header is not None and (is_pandas_index(name) or not any(header[: index + 1]))
        names.append(None if is_empty or is_index else name or str(index + 1))
    duplicates = [name for name, count in Counter(filter(None, names)).items() if count > 1]
    if duplicates:
        raise make_dataset_error(f"More than one column is named {format_names(duplicates)}. Give each a unique name.")
    return names
