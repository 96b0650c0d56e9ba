"""Attribute an onnxruntime failure of the baseline to one cell, to the dataset, or to the model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from swishpress.api.errors import Code, SwishpressError, format_names
from swishpress.data.dataset import Dataset
from swishpress.evaluation.data_checks import get_input_column_name
from swishpress.execution.runner import OnnxRunner, RunError
from swishpress.graph.signature import Inputs, select_rows

_INDEX_ERROR_PATTERN = re.compile(
    r"idx=(?P<index>-?\d+) must be within the inclusive range \[-?\d+,\s*(?P<max_index>\d+)\]"
)
# For each input, at most this many cells that contain the invalid index are tested.
_MAX_TESTED_CELL_COUNT = 256


@contextmanager
def diagnose_run_errors(baseline: OnnxRunner, dataset: Dataset) -> Iterator[None]:
    """Replace a `RunError` with a more specific error, if its cause can be determined."""
    try:
        yield
    except RunError as error:
        runtime_message = " ".join(str(error.__cause__).split())
        if _is_failure_data_independent(baseline, dataset):
            raise SwishpressError(
                Code.UNSUPPORTED_MODEL,
                "The model fails in onnxruntime regardless of the input values, so the dataset is not at fault. Export "
                f"it again with the input shapes used in serving. (onnxruntime error: {runtime_message[-240:]})",
            ) from error
        match = _INDEX_ERROR_PATTERN.search(runtime_message)
        if match and (cell := _find_invalid_cell(baseline, dataset, int(match["index"]))):
            row_number, column_name = cell
            raise SwishpressError(
                Code.DATASET_MISMATCH,
                f"Row {row_number}, column {format_names([column_name])}, leads to the index {match['index']}, but the "
                f"model's embedding has indices from 0 to {match['max_index']}. Encode the column as in training, or "
                "remove the row.",
            ) from error
        raise


def can_run(baseline: OnnxRunner, inputs: Inputs) -> bool:
    try:
        baseline.run_first_feed(inputs)
    except RunError:
        return False
    return True


def _find_invalid_cell(baseline: OnnxRunner, dataset: Dataset, invalid_index: int) -> tuple[int, str] | None:
    """Return the row number and the column name of a cell whose value `invalid_index` causes the failure."""
    for name, values in dataset.inputs.items():
        if values.dtype.kind not in "iuf":
            continue
        flat_values = values.reshape(len(values), -1)
        for row, column in np.argwhere(np.trunc(flat_values) == invalid_index)[:_MAX_TESTED_CELL_COUNT]:
            row_inputs = select_rows(dataset.inputs, np.array([row]))
            if can_run(baseline, row_inputs):
                continue
            # Another cell of the row may be the cause, so this one is tested with all others set to zero.
            isolated_inputs = {key: np.zeros_like(cells) for key, cells in row_inputs.items()}
            isolated_inputs[name].flat[column] = flat_values[row, column]
            if not can_run(baseline, isolated_inputs):
                return int(dataset.row_numbers[row]), get_input_column_name(dataset, name, column)
    return None


def _is_failure_data_independent(baseline: OnnxRunner, dataset: Dataset) -> bool:
    """Return whether the model fails on two copies of a row that runs alone, or on both all zeros and all ones."""
    duplicated_row = select_rows(dataset.inputs, np.zeros(2, int))
    if not can_run(baseline, duplicated_row) and can_run(baseline, select_rows(dataset.inputs, slice(1))):
        return True
    # With a dynamic row shape the dataset's shape may be the cause, and strings have no neutral value.
    if any(None in spec.row_shape or spec.dtype.kind == "O" for spec in baseline.signature.inputs):
        return False
    inputs = select_rows(dataset.inputs, slice(2))
    constant_inputs = ({name: np.full_like(values, fill) for name, values in inputs.items()} for fill in (0, 1))
    return not any(can_run(baseline, feed) for feed in constant_inputs)
