"""Decide which columns feed which input, which are labels, and which are unused."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from swishpress.api.errors import format_names
from swishpress.api.options import LABEL_NAMES, Options, normalize_name
from swishpress.data.positional import (
    require_no_label_as_input,
    require_no_replaced_series_member,
    require_ordered_series,
    require_stored_column_order,
)
from swishpress.data.roles import MAX_LISTED_COLUMNS, Feed, Roles, make_mismatch_error
from swishpress.graph.signature import OPTIONAL_INPUT_NAMES, InputSpec, Signature
from swishpress.importers.tables.table import Table


def find_column(table: Table, name: str, option: str) -> str:
    """Return the column that `name`, a value of `option`, refers to."""
    matches = [name] if name in table.shapes else filter_by_name(table.shapes, name)
    if len(matches) != 1:
        problem = "matches more than one column" if matches else "is not in the dataset"
        header_note = "" if table.has_header else " It has no header, so they are named by position, from 1."
        raise make_mismatch_error(
            f"{option}={format_names([name])} {problem}. "
            f"Its columns are {format_names(table.shapes, MAX_LISTED_COLUMNS)}.{header_note}"
        )
    return matches[0]


def assign_roles(table: Table, signature: Signature, options: Options, reference: Roles | None) -> Roles:
    """If `table` is the `eval_dataset`, `reference` holds the roles in `dataset`."""
    targets = [find_column(table, name, "target") for name in options.target]
    ignored = [find_column(table, name, "ignore") for name in options.ignore]
    features = [find_column(table, name, "features") for name in options.features]
    group = None if options.group is None else find_column(table, options.group, "group")
    unassigned = remove_columns(table.shapes, [*targets, *ignored, *features, group])

    if features:
        feeds = [Feed(features, list(signature.inputs))]
        unfed_inputs: list[InputSpec] = []
    else:
        feeds, unfed_inputs = _match_inputs_by_name(table, unassigned, list(signature.inputs))
        unassigned = remove_columns(unassigned, (name for feed in feeds for name in feed.columns))
        unfed_inputs = _drop_derivable_inputs(unfed_inputs, unassigned, has_named_feeds=bool(feeds))
        if not targets and not unfed_inputs:
            # A tokenized Hugging Face batch uses this name.
            targets = filter_by_name(unassigned, "labels")
    targets = targets or _find_default_label(table, unassigned, unfed_inputs)
    unassigned = remove_columns(unassigned, targets)

    segments = {name: _locate_segment(table, name) for name in options.segment}
    segment_columns = [column for column, _ in segments.values()]
    unassigned, notes = _drop_optional_columns(table, unassigned, segment_columns, unfed_inputs)

    positional_feeds, positional_notes = _match_inputs_by_position(table, unassigned, unfed_inputs)
    feeds += positional_feeds
    for feed in feeds:
        _require_matching_sizes(table, feed, targets)
    if reference is not None and _has_same_features(feeds, reference):
        # The same names in another order are the same columns, and have been checked in `dataset`.
        feeds = [
            replace(feed, columns=[find_column(table, name, "features") for name in feed.columns])
            for feed in reference.feeds
        ]
    elif not features:
        require_stored_column_order(table, feeds)
        if options.task != "imitation":
            if targets:
                require_no_replaced_series_member(table, feeds)
            else:
                require_no_label_as_input(table, feeds)
            require_ordered_series(table, feeds)
    sizes = {name: _count_values(table, [name]) for feed in feeds for name in feed.columns}
    return Roles(feeds, targets, group, [*table.notes, *notes, *positional_notes], sizes, segments)


def _has_same_features(feeds: list[Feed], reference: Roles) -> bool:
    features = (name for feed in feeds for name in feed.columns)
    return sorted(map(normalize_name, features)) == sorted(map(normalize_name, reference.features))


def filter_by_name(columns: Iterable[str], name: str) -> list[str]:
    return [column for column in columns if normalize_name(column) == normalize_name(name)]


def filter_numbered_columns(columns: Iterable[str], name: str) -> list[str]:
    """Return the columns that are `name` followed by a number, as in `name_0` or `name[0]`."""
    numbered_name = re.compile(re.escape(normalize_name(name)) + r"[_. \[]?\d+\]?")
    return [column for column in columns if numbered_name.fullmatch(normalize_name(column))]


def remove_columns(columns: Iterable[str], removed: Iterable[str | None]) -> list[str]:
    removed_names = set(removed)
    return [name for name in columns if name not in removed_names]


def _count_values(table: Table, columns: Sequence[str]) -> int:
    """Return the number of values that `columns` hold in one row."""
    return sum(math.prod(table.shapes[name]) for name in columns)


def _matches_input_size(value_count: int, inputs: Sequence[InputSpec]) -> bool:
    if len(inputs) == 1 and None in inputs[0].row_shape:
        return value_count > 0 and value_count % inputs[0].size == 0
    return value_count == sum(model_input.size for model_input in inputs)


def _drop_optional_columns(
    table: Table, columns: list[str], segment_columns: list[str], inputs: list[InputSpec]
) -> tuple[list[str], list[str]]:
    """Drop the columns of segments and partitions, if the others fill `inputs`. Return the rest, and report notes."""
    without_segments = remove_columns(columns, segment_columns)
    if not inputs or _matches_input_size(_count_values(table, without_segments), inputs):
        return without_segments, []
    for candidates in (without_segments, columns):
        ordered_columns = remove_columns(candidates, table.unordered_columns)
        if _matches_input_size(_count_values(table, ordered_columns), inputs):
            unused_columns = remove_columns(without_segments, ordered_columns)
            notes = [f"The partition columns {format_names(unused_columns)} were not used as inputs."]
            return ordered_columns, notes if unused_columns else []
    return columns, []


def _locate_segment(table: Table, name: str) -> tuple[str, int]:
    """Return the column, and the index in its row, that a `segment` such as `region` or `x[3]` refers to."""
    subscript = None if filter_by_name(table.shapes, name) else re.fullmatch(r"(.+)\[(\d{1,9})\]", name.strip())
    column = find_column(table, subscript[1] if subscript else name, "segment")
    size = _count_values(table, [column])
    index = int(subscript[2]) if subscript else 0
    if index >= size or (size > 1 and not subscript):
        raise make_mismatch_error(
            f"segment={format_names([name])} must name one value of a row, and {format_names([column])} has {size}. "
            f"Name one from {format_names([f'{column}[0]'])} to {format_names([f'{column}[{size - 1}]'])}."
        )
    return column, index


def _match_inputs_by_name(
    table: Table, columns: list[str], inputs: list[InputSpec]
) -> tuple[list[Feed], list[InputSpec]]:
    """Return the feeds that are matched by name, and the inputs that remain.

    An input takes the column with its name, or `x`. One of several inputs also takes `name_0`, `name_1`, ...
    """
    feeds = []
    unmatched = []
    for model_input in inputs:
        candidates = [[model_input.name] if model_input.name in columns else filter_by_name(columns, model_input.name)]
        if len(inputs) > 1:
            candidates.append(filter_numbered_columns(columns, model_input.name))
        matches = [names for names in candidates if _matches_input_size(_count_values(table, names), [model_input])]
        if matches:
            feeds.append(Feed(matches[0], [model_input]))
            columns = remove_columns(columns, matches[0])
        else:
            unmatched.append(model_input)
    # An array `x` feeds all remaining inputs, even if its size is wrong. A scalar column `x` is one feature.
    x_columns = filter_by_name(columns, "x")
    if unmatched and len(x_columns) == 1 and (table.shapes[x_columns[0]] or _matches_input_size(1, unmatched)):
        return [*feeds, Feed(x_columns, unmatched)], []
    return feeds, unmatched


def _drop_derivable_inputs(inputs: list[InputSpec], columns: list[str], *, has_named_feeds: bool) -> list[InputSpec]:
    """Drop the inputs that can be derived from token ids, such as `attention_mask`, if `columns` do not hold them."""
    required_inputs = [model_input for model_input in inputs if model_input.name not in OPTIONAL_INPUT_NAMES]
    feature_columns = [name for name in columns if normalize_name(name) not in LABEL_NAMES]
    if (has_named_feeds and not required_inputs) or len(required_inputs) == len(feature_columns) == 1:
        return required_inputs
    return inputs


def _match_inputs_by_position(
    table: Table, columns: list[str], inputs: list[InputSpec]
) -> tuple[list[Feed], list[str]]:
    """Return feeds for `inputs`, matched by size if that is unique and otherwise in file order, and report notes."""
    if not inputs:
        notes = [f"The columns {format_names(columns)} were not used; name any label among them in target."]
        return [], notes if columns else []
    if len(inputs) == 1:
        return [Feed(columns, inputs, is_positional=True)], []
    column_by_size = {_count_values(table, [name]): name for name in columns}
    input_sizes = {model_input.size for model_input in inputs}
    if len(inputs) == len(column_by_size) == len(columns) and column_by_size.keys() == input_sizes:
        feeds = [Feed([column_by_size[model_input.size]], [model_input], is_positional=True) for model_input in inputs]
        return feeds, [f"The columns {format_names(columns)} were matched to the inputs by their sizes."]
    note = f"The columns fill the inputs {format_names(model_input.name for model_input in inputs)} in file order."
    return [Feed(columns, inputs, is_positional=True)], [note]


def _find_default_label(table: Table, columns: list[str], unfed_inputs: list[InputSpec]) -> list[str]:
    """Return the column, if any, that has one of `LABEL_NAMES`."""
    candidates = [name for name in columns if normalize_name(name) in LABEL_NAMES]
    has_x_column = bool(filter_by_name(columns, "x"))
    # Next to `x`, `y` is a coordinate if there is another label or if the inputs need it.
    needs_all_columns = _matches_input_size(_count_values(table, columns), unfed_inputs)
    if has_x_column and unfed_inputs and (len(candidates) > 1 or needs_all_columns):
        candidates = [name for name in candidates if normalize_name(name) != "y"]
    if (
        has_x_column
        and list(map(normalize_name, candidates)) == ["y"]
        and candidates[0] in columns[1:-1]
        and not any(table.shapes.values())
    ):
        raise make_mismatch_error(
            f"{format_names(candidates)} could be a coordinate or the label. Name the label in target."
        )
    if len(candidates) > 1:
        raise make_mismatch_error(
            f"Each of {format_names(candidates)} could be the label. Name the label in target, and the others in "
            "ignore."
        )
    return candidates


def _require_matching_sizes(table: Table, feed: Feed, targets: list[str]) -> None:
    actual_size = _count_values(table, feed.columns)
    input_names = format_names(model_input.name for model_input in feed.inputs)
    if _matches_input_size(actual_size, feed.inputs):
        column_boundaries = set(itertools.accumulate(_count_values(table, [name]) for name in feed.columns))
        input_boundaries = set(itertools.accumulate(model_input.size for model_input in feed.inputs))
        if len(feed.columns) > 1 and len(feed.inputs) > 1 and not input_boundaries <= column_boundaries:
            raise make_mismatch_error(
                f"The sizes of {format_names(feed.columns)} do not match the inputs'. Name them {input_names}."
            )
        return
    expected_size = sum(model_input.size for model_input in feed.inputs)
    label_note = f", besides the label {format_names(targets)}" if targets else ""
    if any(table.shapes[name] for name in feed.columns):
        advice = "Save only the inputs in x, or save one array per input name, with any labels in y."
    elif actual_size > expected_size:
        advice = "Name the label in target and spare columns in ignore, or list the inputs in features."
    else:
        advice = "Send the columns as the model was trained on them, after any encoding, or list them in features."
    if not table.has_header:
        advice += " The file has no header, so columns are named by position, from 1."
    raise make_mismatch_error(
        f"The model takes {expected_size} values per row for {input_names}, and the dataset has {actual_size} "
        f"in the columns {format_names(feed.columns, MAX_LISTED_COLUMNS)}{label_note}. {advice}"
    )
