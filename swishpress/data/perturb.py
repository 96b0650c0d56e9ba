"""Generate rows near the dataset's, to evaluate and train a model between its data points."""

from dataclasses import dataclass

import numpy as np

from swishpress.graph.sequences import SequenceLayout
from swishpress.graph.signature import Array, Inputs, count_rows


@dataclass(frozen=True)
class SyntheticRowConfig:
    # A continuous value moves by this fraction of the difference between two rows.
    shift_fraction: float = 0.35
    # Any other value is replaced by the partner row's with this probability.
    swap_probability: float = 0.15
    # The next three fields limit the sample from which each column's range is estimated.
    min_sample_rows: int = 32
    max_sample_rows: int = 4096
    max_sample_values: int = 2**24


CONFIG = SyntheticRowConfig()


def count_row_values(arrays: Inputs) -> int:
    """Return the number of values in one row of all `arrays`."""
    return sum(values[:1].size for values in arrays.values())


def interpolate_rows(inputs: Inputs, step: float, rng: np.random.Generator) -> Inputs:
    """Move each row the fraction `step` of the way to another row, so that every value stays in its column's range.

    Inputs that are not floats, and binary columns such as flags and masks, are unchanged.
    """
    partners = rng.permutation(count_rows(inputs))
    interpolated = dict(inputs)
    for name, values in inputs.items():
        if values.dtype.kind == "f":
            shifts = np.nan_to_num(step * (values[partners] - values))
            interpolated[name] = values + np.where(find_continuous_columns(values), shifts, 0).astype(values.dtype)
    return interpolated


class SyntheticRowGenerator:
    """Generates rows that resemble the `rows` of `inputs`, within the range of each column."""

    def __init__(self, inputs: Inputs, rows: Array, sequences: SequenceLayout) -> None:
        affordable_row_count = CONFIG.max_sample_values // count_row_values(inputs)
        sample_rows = rows[: min(CONFIG.max_sample_rows, max(CONFIG.min_sample_rows, affordable_row_count))]
        float_inputs = {name: values[sample_rows] for name, values in inputs.items() if values.dtype.kind == "f"}
        self._is_continuous = {name: find_continuous_columns(values) for name, values in float_inputs.items()}
        self._ranges = {name: _compute_column_ranges(values) for name, values in float_inputs.items()}
        self._sequences = sequences

    def __call__(self, rows: Inputs, partners: Inputs, rng: np.random.Generator) -> Inputs:
        """Return one synthetic row for each of `rows`.

        Continuous columns move along the difference between two partner rows, which preserves their correlations.
        Other values are randomly replaced by the partner's. A token sequence keeps its padding, positions and types.
        """
        synthetic = dict(rows)
        shifted_inputs: dict[str, Array] = {}
        is_clipped = np.zeros(count_rows(rows), bool)
        for name, values in rows.items():
            if name in self._sequences.structure_inputs:
                continue
            partner_values = self._get_partner_values(name, rows, partners)
            is_swapped = rng.random(values.shape, np.float32) < CONFIG.swap_probability
            synthetic[name] = np.where(is_swapped, partner_values, values)
            if name in self._ranges:
                minimum, maximum = self._ranges[name]
                shifted = values + CONFIG.shift_fraction * (partner_values - np.roll(partner_values, 1, 0))
                clipped = shifted.clip(np.minimum(minimum, values), np.maximum(maximum, values))
                is_clipped |= (self._is_continuous[name] & (clipped != shifted)).any(tuple(range(1, values.ndim)))
                shifted_inputs[name] = clipped
        for name, shifted in shifted_inputs.items():
            # Clipping breaks relations between columns. If under half of the rows were clipped, those rows are
            # interpolated toward their partners instead, in all inputs.
            if is_clipped.sum() < len(is_clipped) / 2:
                values = rows[name]
                differences = self._get_partner_values(name, rows, partners) - values
                shifted[is_clipped] = (values + CONFIG.shift_fraction * differences)[is_clipped]
            synthetic[name] = np.where(self._is_continuous[name] & ~np.isnan(shifted), shifted, synthetic[name])
        return synthetic

    def _get_partner_values(self, name: str, rows: Inputs, partners: Inputs) -> Array:
        """Return `partners[name]`, except at token positions that are padding in either row."""
        mask_name = self._sequences.mask_input
        if name != self._sequences.token_input or not mask_name:
            return partners[name]
        padding = self._sequences.padding_value
        is_token = (rows[mask_name] != padding) & (partners[mask_name] != padding)
        is_token = is_token.reshape(is_token.shape + (1,) * (rows[name].ndim - 2))
        return np.where(is_token, partners[name], rows[name])


def add_rademacher_noise(inputs: Inputs, step: float, rng: np.random.Generator) -> Inputs:
    """Add `step` standard deviations, with a random sign, to each value of a continuous column."""
    noisy = dict(inputs)
    for name, values in inputs.items():
        if values.dtype.kind != "f":
            continue
        stds = np.ma.filled(np.ma.masked_invalid(values).std(0, dtype=np.float64), 0)
        noise = step * stds * rng.choice([-1, 1], values.shape)
        # A column may be used as an index, which must stay in range.
        clipped = (values + noise).clip(*_compute_column_ranges(values))
        noisy[name] = np.where(find_continuous_columns(values), clipped, values).astype(values.dtype)
    return noisy


def _compute_column_ranges(values: Array) -> tuple[Array, Array]:
    """Return each column's minimum and maximum, ignoring NaN."""
    return np.fmin.reduce(values), np.fmax.reduce(values)


def find_continuous_columns(values: Array) -> Array:
    """Return a mask of the columns that have more than two distinct values."""
    minimum, maximum = _compute_column_ranges(values)
    return np.asarray(((values > minimum) & (values < maximum)).any(0))
