"""Convert a block's columns to the dtypes and shapes of the model's inputs."""

import math
from dataclasses import dataclass

import numpy as np

from swishpress.api.errors import SwishpressError, format_names
from swishpress.data.roles import Feed, make_mismatch_error
from swishpress.graph.signature import Array, Inputs, InputSpec
from swishpress.importers.tables.table import Block, make_cell_error


@dataclass(frozen=True)
class MissingValue:
    """An empty cell or a NaN, at `value_index` in a flattened row of an input.

    `error` is raised if the model cannot take the missing value.
    """

    row_index: int
    input_name: str
    value_index: int
    error: SwishpressError


class InputConverter:
    """Converts the columns of `block`, and collects the first missing value of each in `missing_values`."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.missing_values: list[MissingValue] = []

    def convert_feed(self, feed: Feed) -> Inputs:
        """Fill the feed's inputs from its columns in order. A wide column may span several inputs."""
        if len(feed.inputs) == len(feed.columns) == 1:
            (model_input,) = feed.inputs
            (column,) = feed.columns
            values = self._cast_values(self._read_column(column, model_input), model_input, column, 0)
            return {model_input.name: _reshape_rows(values, model_input, column)}

        row_count = len(self._block.row_numbers)
        unread_columns = iter(feed.columns)
        column = ""
        unused_values = np.empty((row_count, 0))
        inputs: Inputs = {}
        for model_input in feed.inputs:
            # A feed's only input may have a dynamic axis, so it takes all the columns.
            capacity = model_input.size if len(feed.inputs) > 1 else math.inf
            parts = []
            offset = 0
            while offset < capacity:
                if not unused_values.shape[1]:
                    next_column = next(unread_columns, None)
                    if next_column is None:
                        break
                    column = next_column
                    unused_values = self._read_column(column, model_input).reshape(row_count, -1)
                width = int(min(capacity - offset, unused_values.shape[1]))
                parts.append(self._cast_values(unused_values[:, :width], model_input, column, offset))
                unused_values = unused_values[:, width:]
                offset += width
            inputs[model_input.name] = _reshape_rows(np.hstack(parts), model_input, column)
        return inputs

    def _read_column(self, column: str, model_input: InputSpec) -> Array:
        is_string_input = model_input.dtype.kind == "O"
        return self._block.read_values(column) if is_string_input else self._block.read_numbers(column)

    def _cast_values(self, values: Array, model_input: InputSpec, column: str, offset: int) -> Array:
        """Cast `values`, which fill `model_input` from the index `offset`, and record their missing values."""
        if model_input.dtype.kind == "O":
            return values.astype(str).astype(object)
        with np.errstate(over="ignore", invalid="ignore"):
            cast_values = values.astype(model_input.dtype, order="C", copy=False)
        is_float_input = model_input.dtype.kind == "f"
        is_valid = (np.isfinite(cast_values) if is_float_input else cast_values == values).reshape(len(values), -1)
        if is_valid.all():
            return cast_values

        def make_error(row_index: int, value_index: int) -> SwishpressError:
            row_number = self._block.row_numbers[row_index]
            if self._block.has_empty_cell(column, row_index):
                return make_cell_error(row_number, column, None)
            cell_name = column if is_valid.shape[1] == 1 else f"{column}[{value_index}]"
            advice = (
                f"The input {format_names([model_input.name])} needs a {'finite' if is_float_input else 'whole'} "
                "number "
                f"that fits {model_input.dtype}; fix or remove the row."
            )
            return make_cell_error(row_number, cell_name, np.ravel(values[row_index])[value_index], advice)

        is_missing = np.isnan(cast_values).reshape(is_valid.shape)
        is_allowed = is_valid | is_missing
        if not is_allowed.all():
            raise make_error(*divmod(int(is_allowed.argmin()), is_valid.shape[1]))
        for value_index in np.flatnonzero(is_missing.any(0)).tolist():
            row_index = int(is_missing[:, value_index].argmax())
            error = make_error(row_index, value_index)
            self.missing_values.append(MissingValue(row_index, model_input.name, offset + value_index, error))
        return cast_values


def _matches_shape(actual: list[int], expected: list[int | None]) -> bool:
    """None in `expected` is a dynamic axis."""
    return len(actual) == len(expected) and all(
        expected_length in (None, actual_length)
        for actual_length, expected_length in zip(actual, expected, strict=True)
    )


def _reshape_rows(values: Array, model_input: InputSpec, column: str) -> Array:
    """Reshape each row to the input's shape if that is unambiguous: [3, 4] is never reshaped to [4, 3]."""
    actual = list(values.shape[1:])
    expected = list(model_input.row_shape)
    if _matches_shape(actual, expected):
        return values
    squeezed_actual = [length for length in actual if length != 1]
    squeezed_expected = [length for length in expected if length != 1]
    is_either_flat = len(squeezed_actual) <= 1 or len(squeezed_expected) <= 1
    if expected.count(None) > 1 or not (is_either_flat or _matches_shape(squeezed_actual, squeezed_expected)):
        raise make_mismatch_error(
            f"The input {format_names([model_input.name])} takes rows of shape {expected}, and "
            f"{format_names([column])} has "
            f"{actual}. Transpose or reshape it as the model expects."
        )
    return values.reshape(len(values), *(-1 if length is None else length for length in expected))
