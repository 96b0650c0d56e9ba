"""Parse numbers from text, and reject those whose separator could be a decimal mark or a thousands separator."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from swishpress.graph.signature import Array
from swishpress.importers.tables.table import TextCell, make_cell_error

# Thousands separators that no locale uses as a decimal mark.
_GROUP_SEPARATOR = "[' \N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}]"
_SIGN = "[-+\N{MINUS SIGN}]?"
_NUMBER = re.compile(
    rf"{_SIGN}(\d([\d.,]|{_GROUP_SEPARATOR}\d{{3}})*|[.,]\d+)(e[-+]?\d+)?|true|false|nan|[-+]?inf", re.IGNORECASE
)
# 1,234 and 1.234 are each either about 1 or about 1000.
_AMBIGUOUS = re.compile(rf"^\s*{_SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}\s*$")
_COMMA_DECIMAL = re.compile(rf"{_SIGN}([\d.]|{_GROUP_SEPARATOR})*,\d+(e[-+]?\d+)?", re.IGNORECASE)
_POINT_DECIMAL = re.compile(rf"{_SIGN}([\d,]|{_GROUP_SEPARATOR})*\.\d+(e[-+]?\d+)?", re.IGNORECASE)
# 1'234, 1,234.5 and 1,234,567 have one interpretation. An underscore stands for the point of a decimal-comma file.
_UNAMBIGUOUSLY_GROUPED = (
    rf"^[-+]?[1-9]\d{{0,2}}((({_GROUP_SEPARATOR}\d{{3}})+|([,_]\d{{3}}){{2,}})(\.\d+)?|[,_]\d{{3}}\.\d+)$"
)
# Text that is a number only in an input column.
_INPUT_KEYWORDS = {"true": "1", "false": "0", "": "nan"}
# The number of leading cells that is searched for a decimal mark before the whole column is.
_PREVIEW_CELL_COUNT = 64

SEPARATOR_ADVICE = "A number is needed there. Write it without thousands separators."


def is_number(cell: str) -> bool:
    """Return whether `cell` looks like a number in any supported locale."""
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_ambiguous_number(cell: str) -> bool:
    return _AMBIGUOUS.fullmatch(cell) is not None


@dataclass
class _ColumnEvidence:
    """What the cells of one column show about the meaning of the decimal mark."""

    has_unambiguous_decimal: bool = False
    has_integer: bool = False
    first_ambiguous_cell: TextCell | None = None
    first_zero_padded_cell: TextCell | None = None


@dataclass
class NumberParser:
    """Parses the text columns of one table, and collects evidence for its `decimal_mark` across blocks.

    `is_mark_confirmed` is true once a cell such as 0.5 has shown that the mark is not a thousands separator.
    `is_mark_standard` is true if the file format implies the mark, as comma-separated text implies a point.
    """

    decimal_mark: str = "."
    is_mark_confirmed: bool = False
    is_mark_standard: bool = True
    _evidence: dict[str, _ColumnEvidence] = field(default_factory=lambda: defaultdict(_ColumnEvidence))

    @classmethod
    def from_sample(cls, cells: Sequence[str], delimiter: str | None) -> "NumberParser":
        """Choose the decimal mark that more of `cells` confirm. A cell that has the other mark fails to parse."""
        comma_cells = [cell for cell in cells if _COMMA_DECIMAL.fullmatch(cell)]
        point_cells = [cell for cell in cells if _POINT_DECIMAL.fullmatch(cell)]
        comma_count = sum(not is_ambiguous_number(cell) for cell in comma_cells)
        point_count = sum(not is_ambiguous_number(cell) for cell in point_cells)
        if comma_count > point_count or (delimiter == ";" and not point_cells):
            return cls(",", is_mark_confirmed=comma_count > 0, is_mark_standard=False)
        return cls(".", is_mark_confirmed=point_count > 0, is_mark_standard=delimiter == ",")

    def parse_column(self, column: pa.Array, *, is_input: bool) -> pa.Array:
        """Return `column` as float64, or raise `ArrowInvalid`. Only an input may hold booleans and empty cells."""
        if self.decimal_mark == ",":
            # A single point must not parse, because it is a thousands separator or a typing error.
            column = pc.replace_substring(pc.replace_substring(column, ".", "_"), ",", ".")
        try:
            return column.cast(pa.float64())
        except pa.ArrowInvalid:
            column = pc.utf8_lower(pc.replace_substring(pc.utf8_trim_whitespace(column), "\N{MINUS SIGN}", "-"))
        ungrouped = pc.replace_substring_regex(column, f"[,_]|{_GROUP_SEPARATOR}", "")
        column = pc.if_else(pc.match_substring_regex(column, _UNAMBIGUOUSLY_GROUPED), ungrouped, column)
        if is_input:
            for keyword, number in _INPUT_KEYWORDS.items():
                column = pc.if_else(pc.equal(column, keyword), number, column)
        return column.cast(pa.float64())

    def find_first_invalid(self, column: pa.Array, *, is_input: bool) -> int:
        """Return the index of the first cell that `parse_column` rejects, by bisection."""
        start = 0
        stop = len(column)
        while stop - start > 1:
            middle = (start + stop) // 2
            try:
                self.parse_column(column[start:middle], is_input=is_input)
                start = middle
            except pa.ArrowInvalid:
                stop = middle
        return start

    def record_evidence(self, name: str, column: pa.Array, row_numbers: Array) -> None:
        """Record how `column`, which has parsed, uses the decimal mark."""
        evidence = self._evidence[name]
        if evidence.has_unambiguous_decimal:
            return
        if self._has_unambiguous_decimal(column[:_PREVIEW_CELL_COUNT]) or self._has_unambiguous_decimal(column):
            evidence.has_unambiguous_decimal = True
            self.is_mark_confirmed = True
            return

        def find_first_cell(mask: pa.Array) -> TextCell | None:
            index = pc.index(mask, True).as_py()
            if index < 0:
                return None
            return TextCell(row_numbers[index * len(row_numbers) // len(column)], name, column[index].as_py())

        is_ambiguous = pc.match_substring(column, self.decimal_mark)
        # A bare 0 is no evidence, because writers of sparse data use it in columns of decimals too.
        unmarked_cells = column.filter(pc.invert(is_ambiguous))
        evidence.has_integer = evidence.has_integer or _contains_match(unmarked_cells, "[1-9]")
        if pc.any(is_ambiguous).as_py():
            is_zero_padded = pc.and_(is_ambiguous, pc.match_substring_regex(column, r"0\s*$"))
            evidence.first_ambiguous_cell = evidence.first_ambiguous_cell or find_first_cell(is_ambiguous)
            evidence.first_zero_padded_cell = evidence.first_zero_padded_cell or find_first_cell(is_zero_padded)

    def require_unambiguous_numbers(self) -> None:
        """After the last block, reject a cell such as 1,100 unless the table shows that its mark is decimal."""
        for evidence in self._evidence.values():
            if evidence.has_unambiguous_decimal:
                continue
            if evidence.has_integer and evidence.first_zero_padded_cell:
                # A writer that pads 1.1 to 1.100 also pads 500 to 500.000, whatever the other columns hold.
                raise _make_ambiguity_error(evidence.first_zero_padded_cell)
            is_decimal = self.is_mark_confirmed or (self.is_mark_standard and not evidence.has_integer)
            if evidence.first_ambiguous_cell and not is_decimal:
                raise _make_ambiguity_error(evidence.first_ambiguous_cell)

    def _has_unambiguous_decimal(self, column: pa.Array) -> bool:
        marked_cells = column.filter(pc.match_substring(column, self.decimal_mark))
        return bool(pc.any(pc.invert(pc.match_substring_regex(marked_cells, _AMBIGUOUS.pattern))).as_py())


def _contains_match(column: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(column, pattern)).as_py())


def _make_ambiguity_error(cell: TextCell) -> Exception:
    text = cell.text.strip()
    advice = (
        f"It could be {re.sub('[.,]', '', text)} or the decimal {text.replace(',', '.')}. Write numbers without "
        f"thousands separators, or, if it is a decimal, with another number of decimal digits, such as {text}0."
    )
    return make_cell_error(cell.row_number, cell.column, text, advice)
