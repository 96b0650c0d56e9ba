"""Read a dataset's labels as classes or regression targets, and match them to the model's output columns.

The evaluated outputs ("heads") are concatenated as [rows, columns]. The labels apply to the leading columns.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from swishpress.api.errors import SwishpressError, format_names
from swishpress.api.options import Options, normalize_name
from swishpress.data.chunks import (
    count_values,
    find_first_row,
    has_more_values,
    is_integral,
    is_true_for_all,
    map_chunks,
    replace_values,
    stack_columns,
)
from swishpress.data.dataset import Dataset, make_eval_dataset_error
from swishpress.data.roles import make_mismatch_error
from swishpress.graph.signature import Array
from swishpress.importers.tables.table import Interval, make_cell_error

# A label column is text if more than this fraction of its cells are not numbers. Otherwise each such cell is an error.
_TEXT_COLUMN_FRACTION = 0.1
# Integer labels are counts, and not mistyped classes, if they have over this many distinct values per output column.
_MAX_CLASS_VALUES_PER_COLUMN = 3


@dataclass(frozen=True)
class Labels:
    """`values` has shape [rows, label columns], and holds regression targets or indices into `classes`.

    Each label column applies to `width` output columns: one, one per class, or the parameters of its distribution.

    If each token has a label, `token_classes` holds them as [rows, positions], with -1 for none. `values` then holds
    each row's rarest class.
    """

    names: list[str]
    values: Array
    classes: list[str] | None = None
    width: int = 1
    token_classes: Array | None = None

    @property
    def strata(self) -> Array:
        """Each row's stratum in the split: its class, or 0 for regression targets."""
        return self.values[:, 0] if self.classes else np.broadcast_to(0, len(self.values))


def select_labelled_head(dataset: Dataset, widths: dict[str, int], aliases: dict[str, str]) -> str:
    """Return the name of the output, among the keys of `widths`, that the labels apply to.

    It is the first, unless another has the label's name, or has one column per class while the first has more.
    `aliases` maps further names to outputs.
    """
    first_head = next(iter(widths))
    targets = dataset.targets
    if targets is None or len(widths) == 1 or len(dataset.roles.targets) > 1:
        return first_head
    head_by_alias = aliases | {name: name for name in widths}
    head_by_name = {normalize_name(alias): head for alias, head in head_by_alias.items()}
    label_name = normalize_name(dataset.roles.targets[0])
    if label_name in head_by_name:
        return head_by_name[label_name]
    class_count = len(count_values(targets, widths[first_head])[0])
    if targets.shape[1] == 1 and 1 < class_count < widths[first_head]:
        return next((head for head, width in widths.items() if width == class_count), first_head)
    return first_head


def read_labels(dataset: Dataset, head_widths: list[int], options: Options) -> Labels | None:
    if dataset.targets is None:
        if options.task in ("classification", "regression") or (options.classes and not options.task):
            raise make_mismatch_error(
                "task and classes need labels, and the dataset has none. Name the label column in target."
            )
        return None
    label_count = dataset.targets.shape[1]
    first_width = head_widths[0]
    names = dataset.roles.targets
    if len(names) != label_count:
        names = [f"{names[0]}[{index}]" for index in range(label_count)]
    columns = [_parse_label_column(dataset, index, name) for index, name in enumerate(names)]
    numeric_columns = [column for column in columns if column is not None]
    values = stack_columns(numeric_columns) if len(numeric_columns) == label_count else None
    has_label_per_output = label_count in itertools.accumulate(head_widths)

    if values is not None and label_count == 1 and first_width > 1 and _is_numeric_label(values, first_width, options):
        return Labels(names, values, width=first_width)
    if options.task != "regression":
        if values is not None and label_count == first_width > 1 and _is_one_hot(values):
            class_indices = map_chunks(lambda chunk: chunk.argmax(1, keepdims=True), values)
            return Labels(["class"], class_indices, options.classes or names, label_count)
        max_class_count = max(first_width // label_count, 2)
        if values is None and any(has_more_values(column, max_class_count) for column in numeric_columns):
            text_names = (name for name, column in zip(names, columns, strict=True) if column is None)
            raise make_mismatch_error(
                f"The labels {format_names(text_names)} are text, and the others are numbers. Check target."
            )
        is_discrete = values is None or is_integral(values)
        if is_discrete and (first_width % label_count == 0 or has_label_per_output):
            width = 1 if has_label_per_output else first_width // label_count
            is_required = values is None or bool(options.classes) or options.task == "classification" or width > 1
            raw_labels = dataset.targets if values is None else values
            class_labels = encode_classes(raw_labels, names, width, options.classes, is_required=is_required)
            if class_labels:
                return class_labels
    if values is None or options.task == "classification":
        raise _make_label_type_error(dict(zip(names, columns, strict=True)), first_width, options)
    if not has_label_per_output:
        raise make_mismatch_error(
            f"The dataset has {label_count} label column(s), {format_names(names)}, and the model's first output has "
            f"{first_width} values. Name one target per value, in the model's order, or set task=imitation."
        )
    return Labels(names, values)


def _is_numeric_label(values: Array, output_width: int, options: Options) -> bool:
    """Return whether the only label of an output of several columns is a quantity, as opposed to a class."""
    if options.task or options.classes:
        return options.task == "regression"
    return has_more_values(values, _MAX_CLASS_VALUES_PER_COLUMN * output_width) or not is_integral(values)


def _make_label_type_error(columns: dict[str, Array | None], output_width: int, options: Options) -> SwishpressError:
    """`columns` has None for a text column."""
    if options.task == "classification":
        expected_type = "classes"
        invalid_names = [name for name, column in columns.items() if column is not None and not is_integral(column)]
    else:
        expected_type = "numbers"
        invalid_names = [name for name, column in columns.items() if column is None]
    return make_mismatch_error(
        f"The labels {format_names(invalid_names or columns)} are not {expected_type} that match the model's "
        f"{output_width} output(s). Check target."
    )


def _is_one_hot(values: Array) -> bool:
    return is_true_for_all(lambda chunk: np.isin(chunk, (0, 1)).all(1) & (chunk.sum(1) == 1), values)


def _parse_number(text: str) -> float:
    """Return NaN if `text` is neither a number nor a boolean."""
    try:
        return float({"true": "1", "false": "0"}.get(normalize_name(text), text))
    except ValueError:
        return math.nan


def _parse_label_column(dataset: Dataset, column_index: int, name: str) -> Array | None:
    """Return a label column as float64, or None if it is text. An empty cell, or text among numbers, is an error."""
    assert dataset.targets is not None
    cells = dataset.targets[:, column_index]
    values: Array | None
    if cells.dtype.kind in "biuf":
        values = map_chunks(lambda chunk: chunk.astype(np.float64), cells)
        row_index = find_first_row(lambda chunk: ~np.isfinite(chunk), values)
    else:
        spellings, counts = count_values(cells)
        numbers = np.array([_parse_number(spelling) for spelling in spellings.astype(str)], np.float64)
        is_invalid = ~np.isfinite(numbers)
        if counts[is_invalid].sum() > _TEXT_COLUMN_FRACTION * len(cells):
            values = None
            is_invalid = np.strings.strip(spellings.astype(str)) == ""
        else:
            values = replace_values(cells, spellings, numbers)
        row_index = find_first_row(np.asarray, replace_values(cells, spellings, is_invalid))
    if row_index is not None:
        error = make_cell_error(dataset.row_numbers[row_index], name, cells[row_index], "A label is needed there.")
        is_eval_row = dataset.first_eval_index is not None and row_index >= dataset.first_eval_index
        raise make_eval_dataset_error(error) if is_eval_row else error
    return values


def _normalize_label(label: str) -> float | str:
    """Return a key that is equal for 1, 1.0 and true, and for spellings that differ in case or outer spaces."""
    text = normalize_name(label)
    number = _parse_number(text)
    return text if math.isnan(number) else number


def encode_classes(
    labels: Array, names: list[str], width: int, classes: list[str], *, is_required: bool
) -> Labels | None:
    """Encode `labels` as class indices, in the order of `classes` if that option is set.

    If the labels do not match the model's classes, raise an error if `is_required`, and otherwise return None.
    """
    is_numeric = labels.dtype.kind == "f"
    class_count = max(width, 2)
    if not is_required and has_more_values(labels, class_count):
        return None
    unique_labels, counts = count_values(labels)
    spellings = [str(int(label)) if is_numeric else str(label).strip() for label in unique_labels]
    keys = [_normalize_label(spelling) for spelling in spellings]
    # The most frequent spelling of each class is assigned last, and determines how the class sorts.
    frequency_order = np.argsort(counts, kind="stable")
    spelling_by_key = {keys[index]: spellings[index] for index in frequency_order}
    has_all_classes = len(spelling_by_key) == class_count

    if classes:
        class_order = classes
    elif has_all_classes and all(isinstance(label, Interval) for label in labels.flat):
        class_order = [str(label) for label in sorted(set(labels.flat))]
    elif has_all_classes:
        class_order = spellings if is_numeric else sorted(spelling_by_key.values())
    elif is_numeric and _has_known_first_index(unique_labels, width):
        first_index = 0 if unique_labels[0] == 0 else 1
        class_order = [str(first_index + index) for index in range(width)]
    elif is_required:
        label_indices = replace_values(labels, unique_labels, np.arange(len(keys)))
        raise _make_class_count_error(names, label_indices, spellings, len(spelling_by_key), class_count)
    else:
        return None

    if len(class_order) != class_count:
        raise make_mismatch_error(
            f"classes lists {len(class_order)} values, and the model has {class_count} classes. List each once."
        )
    index_by_key = {_normalize_label(label): index for index, label in enumerate(class_order)}
    unknown_labels = [spelling for key, spelling in spelling_by_key.items() if key not in index_by_key]
    if unknown_labels:
        is_unknown = replace_values(labels, unique_labels, np.array([key not in index_by_key for key in keys]))
        invalid_names = (name for name, column in zip(names, is_unknown.T, strict=True) if column.any())
        raise make_mismatch_error(
            f"The labels {format_names(unknown_labels)} in {format_names(invalid_names)} are not among the classes "
            f"{format_names(class_order)}. Check target and classes."
        )
    class_indices = replace_values(labels, unique_labels, np.array([index_by_key[key] for key in keys]))
    return Labels(names, class_indices, list(class_order), width)


def _has_known_first_index(sorted_labels: Array, width: int) -> bool:
    """With a class absent, a lowest label of 0 or a highest label of `width` shows where the indices start."""
    lowest = sorted_labels[0]
    highest = sorted_labels[-1]
    return bool(width > 1 and (lowest == 0 or highest == width) and highest - lowest < width)


def _make_class_count_error(
    names: list[str], label_indices: Array, spellings: list[str], actual_count: int, expected_count: int
) -> SwishpressError:
    """Name the label column that has the most values which the other label columns lack."""
    indices_by_name = {name: np.unique(column) for name, column in zip(names, label_indices.T, strict=True)}
    column_counts = np.bincount(np.concatenate(list(indices_by_name.values())))
    name = max(names, key=lambda name: (1 / column_counts[indices_by_name[name]]).sum())
    values = [spellings[index] for index in indices_by_name[name]]
    total_note = ""
    if len(values) <= expected_count < actual_count:
        total_note = f", which makes {actual_count} with the other labels'"
    return make_mismatch_error(
        f"The label {format_names([name])} has {len(values)} different values ({format_names(values)}){total_note}, "
        "and the "
        f"model has {expected_count} classes. Check target, or list every class in the model's order in classes. "
        "If the label is a count, set task=regression."
    )
