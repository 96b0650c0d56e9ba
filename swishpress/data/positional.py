"""Checks on columns that feed the model by position.

If a table lacks one input and has one spare column, the column count still matches the model. The spare column, such
as a label or a row id, would then be fed in place of the input.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from swishpress.api.errors import format_names
from swishpress.api.options import normalize_name
from swishpress.data.chunks import count_distinct_ids, is_integral, is_true_for_all
from swishpress.data.roles import MAX_LISTED_COLUMNS, Feed, describe_positional_columns, make_mismatch_error
from swishpress.graph.signature import Array
from swishpress.importers.tables.table import Table

# A name's prefix, last number and suffix, as in `x3` and `band[3]`.
_NUMBERED_NAME = re.compile(r"(|.*\D)(\d{1,9})(\D*)")
# Normalized names that mark a column of integers as an identifier or a date, even if its values repeat.
_METADATA_NAME = re.compile(r"id|idx|index|level_0|row[_ ]?(id|index|no|num|number)|date|datetime")
# The remaining patterns apply to names in snake case.
# Names that mark a column of distinct integers as an identifier, such as `order_id`.
_IDENTIFIER_NAME = re.compile(r"(.*_)?(id|key|no)")
# Names that mark a column of large integers as an identifier or a date. `reaction_time` is an input otherwise.
_SERIAL_OR_DATE_NAME = re.compile(r"(.*_)?(id|idx|index|key|no|number|date|time|timestamp)")
# Names of quantities that are inputs even if they count the rows, as in one trajectory or a parameter sweep.
_COORDINATE_NAME = re.compile(
    r"(.*_)?(t|x|time|timestamp|(time)?step|tick|frame|cycle|iteration|epoch|period|trend|age|position|depth|distance"
    r"|angle|second|minute|hour|day|week|month|quarter|year)s?(_.*)?"
)
_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
# With fewer rows, a feature's values may be consecutive or distinct by chance.
_MIN_IDENTIFIER_ROW_COUNT = 30
# From this value up, distinct integers may be equal in float32. Unix times and dates such as 20260131 exceed it.
_FLOAT32_EXACT_LIMIT = 2**24


def require_no_label_as_input(table: Table, feeds: list[Feed]) -> None:
    """For a table without a label, reject positional columns of which one could be the label under another name."""
    columns = _list_positional_columns(table, feeds)
    suspects = [
        name
        for feed in feeds
        if feed.is_positional
        for name in feed.columns
        if not table.shapes[name] or (math.prod(table.shapes[name]) == 1 and len(feed.columns) > len(feed.inputs))
    ]
    if not suspects or not describe_positional_columns(feeds) or (table.has_header and _is_complete_series(columns)):
        return
    series = _find_longest_series(columns) if table.has_header else {}
    non_members = [name for name in suspects if name not in series]
    suspects = non_members if non_members and 2 * len(series) > len(columns) else suspects[-1:]
    raise make_mismatch_error(
        f"No label column was found, so {format_names(suspects)} would be fed to the model. If that is a label or "
        "another "
        f"spare column, an input is missing. {describe_positional_columns(feeds)} Name the label in target; or, if "
        "all are inputs and in the model's order, list them in features or set task=imitation."
    )


def require_no_replaced_series_member(table: Table, feeds: list[Feed]) -> None:
    """Reject a numbered series, such as x0 to x7, that has as many gaps as there are other positional columns.

    A series that skips several numbers at once, such as the lags 1, 2, 3 and 7, is a deliberate selection.
    """
    columns = _list_positional_columns(table, feeds)
    series = _find_longest_series(columns)
    if not table.has_header or 2 * len(series) <= len(columns):
        return
    non_members = [name for name in columns if name not in series]
    steps = [current - previous for previous, current in itertools.pairwise(sorted(series.values()))]
    if non_members and steps.count(2) == len(non_members) and max(steps) == 2:
        raise make_mismatch_error(
            f"The numbered columns have a gap, so {format_names(non_members)} would be fed to the model in place of a "
            f"missing input. {describe_positional_columns(feeds)} Add the missing column and name the spare one in "
            "ignore; or, if all are inputs, list them in features."
        )


def require_ordered_series(table: Table, feeds: list[Feed]) -> None:
    """Reject a numbered series that is out of order, because the model may take it in file order or by number.

    Descending order is accepted, because it is the chronological order of lags.
    """
    for feed in feeds:
        series = _find_longest_series(feed.columns)
        numbers = list(series.values())
        is_monotonic = numbers in (sorted(numbers), sorted(numbers, reverse=True))
        if table.has_header and len(series) == len(feed.columns) and not is_monotonic:
            raise make_mismatch_error(
                f"The columns {format_names(feed.columns, MAX_LISTED_COLUMNS)} are not in the order of their numbers, "
                "so "
                "their order in the model is ambiguous. List them in features, in the model's order."
            )


def require_stored_column_order(table: Table, feeds: list[Feed]) -> None:
    """Reject a feed of several columns if the file does not store the position of one of them."""
    for feed in feeds:
        unordered_columns = [name for name in feed.columns if name in table.unordered_columns]
        if unordered_columns and len(feed.columns) > 1:
            raise make_mismatch_error(
                f"The positions of the columns {format_names(unordered_columns)} are unknown: they are partition "
                "directories, or JSON keys whose order varies. List the inputs in features, in the model's order."
            )


def require_no_identifier_as_input(
    feeds: list[Feed], values_by_column: Mapping[str, Array], *, has_header: bool
) -> None:
    """Reject a row id, row counter or date that fills a floating-point input by position.

    An integer input is exempt, because it usually is an index, as for an embedding.
    """
    if not describe_positional_columns(feeds):
        return
    for feed in feeds:
        if not feed.is_positional or (has_header and _is_complete_series(feed.columns)):
            continue
        for name in feed.columns:
            if name in values_by_column and _is_identifier(name, values_by_column[name]):
                raise make_mismatch_error(
                    f"The column {format_names([name])} looks like a row id or a date, and would be fed to the model. "
                    "If it "
                    f"is not an input, an input is missing. {describe_positional_columns(feeds)} Add the missing "
                    f"column and name {format_names([name])} in ignore; or, if all are inputs, list them in features."
                )


def _is_complete_series(columns: Sequence[str]) -> bool:
    """Return whether `columns` differ only in a number that increases by 1, as in x0 to x7.

    Names that are only numbers, such as wavelengths, may increase by any constant step.
    """
    series = _find_longest_series(columns)
    if len(series) < len(columns):
        return False
    steps = {current - previous for previous, current in itertools.pairwise(series.values())}
    if all(name.strip().isdecimal() for name in columns):
        return len(steps) == 1 and min(steps) > 0
    return steps == {1}


def _list_positional_columns(table: Table, feeds: list[Feed]) -> list[str]:
    """Return the columns that are matched by position, in file order."""
    positional_columns = {name for feed in feeds if feed.is_positional for name in feed.columns}
    return [name for name in table.shapes if name in positional_columns]


def _find_longest_series(columns: Sequence[str]) -> dict[str, int]:
    """Return the largest set of `columns` that differ only in a number, each with its number."""
    series_by_affixes: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for name in columns:
        if match := _NUMBERED_NAME.fullmatch(normalize_name(name)):
            prefix, number, suffix = match.groups()
            series_by_affixes[prefix, suffix][name] = int(number)
    return max(series_by_affixes.values(), key=len, default={})


def _is_identifier(name: str, values: Array) -> bool:
    if values.dtype.kind != "f" or len(values) < _MIN_IDENTIFIER_ROW_COUNT:
        return False
    # The first rows rule out most columns without a pass over the rest.
    first_values = values[:_MIN_IDENTIFIER_ROW_COUNT]
    if not is_integral(first_values) or not is_integral(values):
        return False
    if _METADATA_NAME.fullmatch(normalize_name(name)):
        return True
    snake_case_name = _WORD_BOUNDARY.sub("_", name.strip()).lower()
    if _SERIAL_OR_DATE_NAME.fullmatch(snake_case_name) and _is_in_range(values, _FLOAT32_EXACT_LIMIT, math.inf):
        return True
    if not _is_distinct(first_values) or not _is_distinct(values):
        return False
    if _IDENTIFIER_NAME.fullmatch(snake_case_name):
        return True
    is_row_counter = _is_in_range(values, 0, len(values) - 1) or _is_in_range(values, 1, len(values))
    return is_row_counter and not _COORDINATE_NAME.fullmatch(snake_case_name)


def _is_in_range(values: Array, minimum: float, maximum: float) -> bool:
    return is_true_for_all(lambda chunk: (chunk >= np.float64(minimum)) & (chunk <= np.float64(maximum)), values)


def _is_distinct(values: Array) -> bool:
    return count_distinct_ids(values) == len(values)
