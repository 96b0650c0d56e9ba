"""The role of each column of a table: input, label, group or segment."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from swishpress.api.errors import Code, SwishpressError, format_names
from swishpress.graph.signature import Inputs, InputSpec

# The number of column names that an error message lists.
MAX_LISTED_COLUMNS = 30


@dataclass(frozen=True)
class Feed:
    """The values of `columns`, concatenated, fill `inputs` in order.

    `is_positional` is true if the columns were matched by file order or size, and not by name or by `features`.
    """

    columns: list[str]
    inputs: list[InputSpec]
    is_positional: bool = False


@dataclass(frozen=True)
class Roles:
    """`sizes` gives the number of values per row of each input column.

    `segments` maps each entry of the `segment` option to a column and an index in that column's flattened row.
    """

    feeds: list[Feed]
    targets: list[str]
    group: str | None
    notes: list[str]
    sizes: dict[str, int]
    segments: dict[str, tuple[str, int]]

    @property
    def features(self) -> list[str]:
        return [name for feed in self.feeds for name in feed.columns]

    def get_value_names(self, masks: Inputs) -> list[str]:
        """Return the column of each value that `masks` selects in one row of the inputs: `age`, or `x[3]`."""
        names = []
        for feed in self.feeds:
            offsets = np.cumsum([0, *(self.sizes[name] for name in feed.columns)])
            mask = np.concatenate([masks[model_input.name].ravel() for model_input in feed.inputs])
            for index in np.flatnonzero(mask):
                column_index = int(np.searchsorted(offsets, index, "right")) - 1
                name = feed.columns[column_index]
                names.append(name if self.sizes[name] == 1 else f"{name}[{index - offsets[column_index]}]")
        return names


def make_mismatch_error(detail: str) -> SwishpressError:
    return SwishpressError(Code.DATASET_MISMATCH, detail)


def describe_positional_columns(feeds: list[Feed]) -> str:
    """Return a sentence that lists the columns which were matched by position, or "" if there is at most one."""
    columns = [name for feed in feeds if feed.is_positional for name in feed.columns]
    if not columns or sum(len(feed.columns) for feed in feeds) == 1:
        return ""
    return f"The columns used as inputs, by position, are {format_names(columns, MAX_LISTED_COLUMNS)}."


@contextmanager
def list_columns_on_error(roles: Roles) -> Iterator[None]:
    """Append the positional columns to a dataset error, because a spare column may have replaced a missing input."""
    try:
        yield
    except SwishpressError as error:
        description = describe_positional_columns(roles.feeds)
        if not description or error.code not in (Code.INVALID_DATASET, Code.DATASET_MISMATCH):
            raise
        raise SwishpressError(error.code, f"{error.detail} {description}") from error
