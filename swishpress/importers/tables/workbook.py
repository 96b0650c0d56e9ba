"""Read the one sheet of an xlsx workbook that holds a table of numbers."""

import itertools
import zipfile
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
from python_calamine import CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from swishpress.api.errors import format_names
from swishpress.files import File
from swishpress.importers.tables.cells import ArrowBlock
from swishpress.importers.tables.layout import SAMPLE_ROW_COUNT, detect_layout
from swishpress.importers.tables.number_format import is_ambiguous_number, is_number
from swishpress.importers.tables.table import Block, Table, make_dataset_error, require_within_limit

# A whole sheet is held in memory, at about the size of its XML.
_MAX_UNPACKED_BYTES = 2**31
_ROWS_PER_BLOCK = 4096
# A sheet of notes or a legend has fewer rows that contain a number.
_MIN_NUMERIC_ROW_COUNT = 10


def read_workbook(file: File, known_names: Collection[str]) -> Table:
    sheet = _load_data_sheet(file)
    layout = detect_layout(_read_sample(sheet), known_names, delimiter=None)

    def read_blocks(names: list[str]) -> Iterator[Block]:
        rows = itertools.islice(_iterate_text_rows(sheet), layout.first_data_row, None)
        first_row_number = layout.first_data_row + 1
        while block_rows := list(itertools.islice(rows, _ROWS_PER_BLOCK)):
            columns = [pa.array(cells, pa.string()) for cells in zip(*block_rows, strict=True)]
            batch = pa.record_batch(columns, names=layout.field_names)
            row_numbers = first_row_number + np.arange(len(block_rows))
            yield ArrowBlock.from_batch(batch, names, row_numbers, layout.shapes, layout.number_parser)
            first_row_number += len(block_rows)
        layout.number_parser.require_unambiguous_numbers()

    return Table(layout.shapes, read_blocks, layout.has_header, layout.notes)


def _load_data_sheet(file: File) -> CalamineSheet:
    with zipfile.ZipFile(file.path) as archive:
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
    require_within_limit("bytes unpacked", unpacked_bytes, _MAX_UNPACKED_BYTES)
    with file.path.open("rb") as stream:
        workbook = CalamineWorkbook.from_filelike(stream)
    visible_sheets = (
        workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
        for metadata in workbook.sheets_metadata
        if metadata.visible == SheetVisibleEnum.Visible
    )
    data_sheets = [sheet for sheet in visible_sheets if _has_numeric_rows(sheet)]
    if len(data_sheets) != 1:
        actual = (
            f"the sheets {format_names(sheet.name for sheet in data_sheets)} all do" if data_sheets else "none does"
        )
        raise make_dataset_error(
            f"Exactly one sheet must hold a table of numbers, and {actual}. Save the data in a separate workbook."
        )
    return data_sheets[0]


def _iterate_text_rows(sheet: CalamineSheet) -> Iterator[list[str]]:
    """Yield rows as text, so that a sheet is parsed by the same rules as its CSV export."""
    if sheet.height:
        for row in sheet.iter_rows():
            yield [_format_number(cell) if isinstance(cell, float) else str(cell) for cell in row]


def _format_number(number: float) -> str:
    text = repr(number).removesuffix(".0")
    # A numeric cell's point is decimal. A fourth decimal digit distinguishes it from the text cell "1.125".
    return f"{text}0" if text[-4:-3] == "." and is_ambiguous_number(text) else text


def _read_sample(sheet: CalamineSheet) -> list[list[str]]:
    return list(itertools.islice(_iterate_text_rows(sheet), SAMPLE_ROW_COUNT))


def _has_numeric_rows(sheet: CalamineSheet) -> bool:
    return sum(any(map(is_number, row)) for row in _read_sample(sheet)) >= _MIN_NUMERIC_ROW_COUNT
