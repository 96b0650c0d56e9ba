"""Check that the dataset matches the model, and find the input columns that it cannot test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from swishpress.api.errors import Code, SwishpressError, format_names
from swishpress.data.dataset import Dataset
from swishpress.data.storage import count_chunk_rows, iterate_chunks
from swishpress.execution.runner import OnnxRunner, Outputs, find_finite_rows
from swishpress.files import ModelFile
from swishpress.graph.model import ModelGraph
from swishpress.graph.sequences import SequenceLayout
from swishpress.graph.signature import Array, Inputs, select_rows
from swishpress.tasks.assign import HeadInfo, TaskSet


@dataclass(frozen=True)
class DataCheckConfig:
    min_rows_per_class: int = 30
    # An output is saturated if this fraction of the rows is at its minimum or maximum.
    saturated_fraction: float = 0.999
    # A value is at an extreme within this relative distance. For a probability, the distance is absolute.
    extreme_tolerance: float = 1e-6
    # A column is constant if its range is within this multiple of the two extremes' tolerances.
    constant_range_factor: float = 30
    # An input with more values per row than this is probed along its last axis only.
    max_probed_value_count: int = 4096


CONFIG = DataCheckConfig()

_SCALING_ADVICE = "Check that the features are scaled and ordered as in training"
CHANCE_LEVEL_ADVICE = (
    f"{_SCALING_ADVICE}, and check target and classes. Labels describe the output with the same name, or else the "
    "first output. If the output has a different scale from the labels, such as a score in points, set task=imitation."
)


def get_input_column_name(dataset: Dataset, input_name: str, column_index: int) -> str:
    """Return the user's name for a column of the flattened input `input_name`."""
    masks = {name: np.zeros(values[:1].size, bool) for name, values in dataset.inputs.items()}
    masks[input_name][column_index] = True
    return dataset.roles.get_value_names(masks)[0]


def select_rows_covering_classes(strata: Array, rows: Array, count: int) -> Array:
    """Return the first `count` of `rows`, then up to `count` more so that each class has `min_rows_per_class`."""
    # The first rows of each class among the chunks so far, and their indices in `rows`.
    required_indices = np.zeros(0, int)
    classes = np.zeros(0, int)
    offset = 0
    for (chunk,) in iterate_chunks(rows):
        indices = np.concatenate([required_indices, offset + np.arange(len(chunk))])
        classes = np.concatenate([classes, strata[chunk]])
        order = np.argsort(classes.astype(np.min_scalar_type(classes.max())), kind="stable")
        sorted_classes = classes[order]
        ranks_in_class = np.arange(len(order)) - np.searchsorted(sorted_classes, sorted_classes)
        is_required = ranks_in_class < CONFIG.min_rows_per_class
        required_indices = indices[order[is_required]]
        classes = sorted_classes[is_required]
        offset += len(chunk)
    extra_indices = np.sort(required_indices[required_indices >= count])[:count]
    return np.concatenate([rows[:count], rows[extra_indices]])


def require_finite_outputs(outputs: Outputs, dataset: Dataset, rows: Array) -> Outputs:
    non_finite_rows = rows[~find_finite_rows(outputs)]
    if len(non_finite_rows):
        raise SwishpressError(
            Code.DATASET_MISMATCH,
            f"The original model outputs NaN or infinity on row {dataset.row_numbers[non_finite_rows.min()]}. "
            "Check that the features are scaled as in training, or remove the row.",
        )
    return outputs


def require_informative_outputs(
    tasks: TaskSet, heads: Sequence[HeadInfo], sample: Outputs, dataset: Dataset, rows: Array
) -> list[str]:
    """Raise if the baseline is at chance level, or if all heads are saturated. Return a warning if only some are."""
    task = tasks.supervised_task
    if task and (evidence := task.check_chance_level(sample, rows)):
        raise SwishpressError(
            Code.DATASET_MISMATCH,
            "On this dataset the original model does no better than guessing at "
            f"{format_names(dataset.roles.targets)}: {evidence}. {CHANCE_LEVEL_ADVICE}",
        )
    # A head that predicts its labels is informative, even if it is saturated.
    labelled_names = task.columns.heads if task else ()
    unlabelled_heads = [head for head in heads if head.name not in labelled_names]
    saturated_names = [head.name for head in unlabelled_heads if _is_saturated(sample[head.name], head)]
    if not saturated_names:
        return []
    description = f"On these rows the original's output {format_names(saturated_names)} is constant or saturated"
    if len(saturated_names) == len(heads):
        raise SwishpressError(
            Code.DATASET_MISMATCH,
            f"{description}, so they cannot show whether a result matches it. {_SCALING_ADVICE}. If they are, "
            "add labels, or rows on which the model is less confident.",
        )
    return [f"{description}. The result may not match it on other rows."]


def _is_saturated(values: Array, head: HeadInfo) -> bool:
    values = values.astype(float)
    minimum = values.min(0)
    maximum = values.max(0)
    min_scale = 1 if head.is_probability else 0
    lower_tolerance = CONFIG.extreme_tolerance * np.maximum(np.abs(minimum), min_scale)
    upper_tolerance = CONFIG.extreme_tolerance * np.maximum(np.abs(maximum), min_scale)
    is_constant = maximum - minimum <= CONFIG.constant_range_factor * (lower_tolerance + upper_tolerance)
    is_extreme = (values <= minimum + lower_tolerance) | (values >= maximum - upper_tolerance) | is_constant
    return bool(is_extreme.all(1).mean() >= CONFIG.saturated_fraction)


def find_constant_columns(dataset: Dataset, rows: Array, sequences: SequenceLayout) -> list[str]:
    """Token positions are not columns, because all positions share the same weights."""
    sequence_inputs = (sequences.token_input, *sequences.structure_inputs)
    masks = {
        name: np.zeros(values.shape[1:], bool) if name in sequence_inputs else _find_constant_values(values, rows)
        for name, values in dataset.inputs.items()
    }
    return dataset.roles.get_value_names(masks)


def _find_constant_values(values: Array, rows: Array) -> Array:
    """Return a mask of the positions in a row that are equal, or NaN, in all `rows`."""
    is_constant = np.ones(values.shape[1:], bool)
    first_row = values[rows[0]]
    chunk_size = count_chunk_rows(values)
    for start in range(0, len(rows), chunk_size):
        chunk = values[rows[start : start + chunk_size]]
        are_both_nan = (chunk != chunk) & (first_row != first_row)
        is_constant &= ((chunk == first_row) | are_both_nan).all(0)
        if not is_constant.any():
            break
    return is_constant


def find_unread_columns(models: Sequence[tuple[ModelGraph, ModelFile]], dataset: Dataset, rows: Array) -> list[str]:
    """Return the columns that affect the first of two `models` and not the second, by changing each in turn."""
    sample = select_rows(dataset.inputs, rows)
    base_inputs = select_rows(sample, slice(2))
    affects_baseline, affects_candidate = (_create_sensitivity_probe(*model, base_inputs) for model in models)
    masks = {name: np.zeros(values.shape[1:], bool) for name, values in sample.items()}
    for name, values in sample.items():
        probed_shape = values.shape[1:] if values[:1].size <= CONFIG.max_probed_value_count else values.shape[-1:]
        for position in np.ndindex(probed_shape):
            index: Any = (..., *position)
            changed = values[:2].copy()
            changed[index] = _choose_other_values(np.nan_to_num(values[index]))
            masks[name][index] = not affects_candidate({name: changed}) and affects_baseline({name: changed})
    return dataset.roles.get_value_names(masks)


def _choose_other_values(column: Array) -> Any:
    """Return new values for the first two rows. To remain valid indices, they occur in `column`, or are 0 or 1."""
    minimum = column.min()
    maximum = column.max()
    if minimum == maximum:
        return type(minimum)(not minimum)
    return np.where(column[:2] == maximum, minimum, maximum)


def _create_sensitivity_probe(model: ModelGraph, file: ModelFile, inputs: Inputs) -> Callable[[Inputs], bool]:
    """Return a function that tests whether replacing some of `inputs` changes a dense layer's input or an output."""
    layer_inputs = (use.input for layer in model.layers for use in layer.uses if not use.input.is_graph_input())
    names = {*model.evaluated_names, *(str(value.name) for value in layer_inputs)}
    runner = OnnxRunner(file, model.signature, list(names))
    expected = runner.run_first_feed(inputs)
    return lambda replacements: not all(map(np.array_equal, expected, runner.run_first_feed(inputs | replacements)))
