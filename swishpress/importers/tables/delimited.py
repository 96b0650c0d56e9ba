"""Read UTF-8 CSV and TSV files, gzipped or not, in blocks, so that the text never has to fit in memory."""

import csv
import io
import itertools
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from swishpress.files import File
from swishpress.importers.tables.cells import ArrowBlock
from swishpress.importers.tables.encoding import open_decompressed
from swishpress.importers.tables.layout import SAMPLE_ROW_COUNT, detect_layout, find_modal_width
from swishpress.importers.tables.number_format import is_number
from swishpress.importers.tables.table import MAX_UNPACKED_BYTES, Block, Table, make_dataset_error, require_within_limit

_BLOCK_BYTES = 2**22
# In order of priority: a comma or a space may also occur inside a cell.
_DELIMITERS = "\t;|, "


def read_delimited(file: File, known_names: Collection[str]) -> Table:
    with open_decompressed(file) as stream:
        first_block = stream.read(_BLOCK_BYTES)
    if len(first_block) == _BLOCK_BYTES:
        first_block = first_block[: max(first_block.rfind(b"\n"), first_block.rfind(b"\r")) + 1]
    text = first_block.decode("utf-8-sig")
    delimiter = _detect_delimiter(text)
    sample_rows, end_line_numbers = _parse_sample(text, delimiter)
    layout = detect_layout(sample_rows, known_names, delimiter)
    skipped_line_count = end_line_numbers[layout.first_data_row - 1] if layout.first_data_row else 0

    def is_blank(row: arrow_csv.InvalidRow) -> bool:
        return not row.text.replace(delimiter, "").strip()

    def read_blocks(names: list[str]) -> Iterator[Block]:
        # Rows whose cell count differs from the table's. All but the last are blank.
        ragged_rows: list[arrow_csv.InvalidRow] = []

        def handle_ragged_row(row: arrow_csv.InvalidRow) -> str:
            ragged_rows.append(row)
            return "skip" if is_blank(row) else "error"

        read_options = arrow_csv.ReadOptions(
            column_names=layout.field_names, skip_rows=skipped_line_count, block_size=_BLOCK_BYTES, use_threads=False
        )
        parse_options = arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=handle_ragged_row,
        )
        convert_options = arrow_csv.ConvertOptions(column_types=dict.fromkeys(layout.field_names, pa.string()))
        row_count = 0
        byte_count = 0
        try:
            with open_decompressed(file) as stream:
                for batch in arrow_csv.open_csv(stream, read_options, parse_options, convert_options):
                    byte_count += batch.nbytes
                    require_within_limit("bytes unpacked", byte_count, 2 * MAX_UNPACKED_BYTES)
                    row_numbers = skipped_line_count + 1 + row_count + np.arange(len(batch))
                    # Each skipped blank row increases the numbers of the later rows by one.
                    skip_positions = np.array([row.number - index for index, row in enumerate(ragged_rows)])
                    row_numbers += np.searchsorted(skip_positions, row_numbers, side="right")
                    yield ArrowBlock.from_batch(batch, names, row_numbers, layout.shapes, layout.number_parser)
                    row_count += len(batch)
        except pa.ArrowInvalid:
            if not ragged_rows or is_blank(ragged_rows[-1]):
                raise
            raise _make_ragged_row_error(ragged_rows[-1]) from None
        layout.number_parser.require_unambiguous_numbers()

    return Table(layout.shapes, read_blocks, layout.has_header, layout.notes)


def _make_ragged_row_error(row: arrow_csv.InvalidRow) -> Exception:
    if row.actual_columns > row.expected_columns:
        advice = "Quote any text that contains the delimiter, and write numbers without thousands separators."
    else:
        advice = "Complete or remove the row; if it is the last, the file may be truncated."
    return make_dataset_error(
        f"Row {row.number} has {row.actual_columns} cells, and the table has {row.expected_columns}. {advice}"
    )


def _parse_sample(text: str, delimiter: str) -> tuple[list[list[str]], list[int]]:
    """Return the first rows of `text`, and the number of the line on which each ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    rows = []
    end_line_numbers = []
    for row in itertools.islice(reader, SAMPLE_ROW_COUNT):
        rows.append(row)
        end_line_numbers.append(reader.line_num)
    return rows, end_line_numbers


def _detect_delimiter(text: str) -> str:
    for delimiter in _DELIMITERS:
        try:
            rows, _ = _parse_sample(text, delimiter)
        except csv.Error:
            # With the wrong delimiter, a wide row is a single cell that exceeds the csv module's field size limit.
            continue
        width, row_fraction = find_modal_width(rows)
        if width > 1 and row_fraction > 0.5 and any(is_number(cell) for row in rows for cell in row):
            return delimiter
    return ","
