"""The interface of every table reader: named columns, delivered in blocks of rows."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from swishpress.api.errors import Code, SwishpressError, format_names, is_out_of_space
from swishpress.graph.signature import Array

MAX_UNPACKED_BYTES = 16 * 2**30
MAX_COLUMNS = 100_000
ENCODING_ADVICE = "The model's input is numeric, so encode text and categories as in training."
EMPTY_CELL_ADVICE = "Fill it in or remove the row."


@dataclass(frozen=True)
class TableConfig:
    values_per_block: int = 2**20


CONFIG = TableConfig()


@dataclass(frozen=True, order=True)
class Interval:
    """A bin of `pandas.cut`. As a class label it sorts by its endpoints, not by its text."""

    left: Any
    right: Any

    def __str__(self) -> str:
        return f"({self.left}, {self.right}]"


@dataclass(frozen=True)
class TextCell:
    """The text of a cell, and its location in the file."""

    row_number: int
    column: str
    text: str


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a table, as NumPy arrays. `row_numbers` start at 1, as the user's editor shows them."""

    columns: dict[str, Any]
    row_numbers: Array

    def read_values(self, name: str) -> Array:
        """Return the column `name` as it is stored: numbers or text."""
        values: Array = self.columns[name]
        return np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values

    def read_labels(self, name: str) -> Array:
        """Return the column `name` as numbers if every cell is numeric, and otherwise as text."""
        return self.read_values(name)

    def read_text(self, name: str) -> Array:
        """Return the column `name` as text. A missing value is the empty string."""
        values = self.read_values(name)
        return np.where(values != values, "", values.astype(str))

    def read_numbers(self, name: str) -> Array:
        """Return the column `name` as numbers. An empty cell is NaN."""
        values = self.read_values(name)
        if values.dtype.kind not in "biuf":
            raise make_dataset_error(
                f"The array {format_names([name])} holds {values.dtype.name} values. {ENCODING_ADVICE}"
            )
        return values

    def has_empty_cell(self, name: str, row_index: int) -> bool:
        """`row_index` is relative to this block. A NumPy array has no empty cells."""
        return False

    def find_text_cells(self, pattern: str, skipped_columns: Collection[str]) -> Iterator[TextCell]:
        """Yield the cells that match the regular expression `pattern`, ignoring case. Arrays are not searched."""
        return iter(())


@dataclass(frozen=True)
class Table:
    """`shapes` gives each column's shape in one row. `read_blocks` reads the named columns, and is called once.

    The file does not store the positions of `unordered_columns`, so they cannot be matched to inputs by position.
    """

    shapes: dict[str, tuple[int, ...]]
    read_blocks: Callable[[list[str]], Iterator[Block]]
    has_header: bool = True
    notes: tuple[str, ...] = ()
    unordered_columns: frozenset[str] = frozenset()


def count_block_rows(row_shapes: Iterable[tuple[int, ...]]) -> int:
    """Return the number of rows in a block of columns that have `row_shapes`."""
    return max(1, CONFIG.values_per_block // max(1, sum(map(math.prod, row_shapes))))


@contextmanager
def translate_disk_full() -> Iterator[None]:
    """Keep a full temporary directory from being reported as a damaged dataset."""
    try:
        yield
    except OSError as error:
        if not is_out_of_space(error):
            raise
        raise SwishpressError(
            Code.STORAGE_FULL,
            "The temporary directory has no space for the dataset's rows. Free space or set TMPDIR, then retry.",
        ) from error


def make_dataset_error(detail: str) -> SwishpressError:
    return SwishpressError(Code.INVALID_DATASET, detail)


def make_cell_error(row_number: int, column: str, value: object, advice: str = EMPTY_CELL_ADVICE) -> SwishpressError:
    content = "is empty" if value is None or value == "" else f"holds {format_names([value])}"
    return make_dataset_error(f"Row {row_number}, column {format_names([column])} {content}. {advice}")


def require_within_limit(unit: str, count: int, limit: int) -> None:
    if count > limit:
        raise SwishpressError(
            Code.LIMIT_EXCEEDED,
            f"The dataset exceeds the limit of {limit:,} {unit}. Send a smaller dataset.",
        )
