"""The scales on which outputs are compared: linear, linear without mask values, and logarithmic."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from swishpress.graph.signature import Array

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ScaleConfig:
    # A standard deviation is capped at this multiple of the winsorized standard deviation.
    max_std_ratio: float = 10
    # One row in this many is winsorized at each end.
    rows_per_outlier: int = 200
    # A column is constant if its standard deviation is under this fraction of its magnitude.
    min_relative_std: float = 1e-6
    # The smallest unit of a constant column, as a fraction of its magnitude.
    constant_relative_std: float = 1e-3
    # A probability column's unit is at least the head's pooled standard deviation divided by this.
    max_probability_std_ratio: float = 10
    # The magnitudes of mask values and of other values are separated by a gap of at least this.
    min_mask_gap: float = 10
    # That gap is also at least this multiple of the largest unmasked magnitude.
    min_mask_gap_ratio: float = 3
    min_unmasked_count: int = 16
    min_unmasked_fraction: float = 0.05
    max_unmasked_fraction: float = 0.995
    # The ninth decile over the first, from which a column has a log scale. The ratio is 9 for a uniform
    # distribution, 22 for an exponential one, and 40 for a log-uniform one over two orders of magnitude.
    min_decile_ratio: float = 30
    # A log-scale column may have this fraction of values of the opposite sign.
    max_opposite_sign_fraction: float = 0.002
    min_nonzero_fraction: float = 0.1


CONFIG = ScaleConfig()


def find_mask_bound(values: Array) -> tuple[Array, float]:
    """Return the columns that contain a mask value such as -1e9 or 999, and a magnitude that separates the masks."""
    magnitudes = np.sort(np.abs(values.astype(float)), axis=0)
    row_count = len(magnitudes)
    gaps = np.diff(magnitudes, axis=0)
    counts_below = np.arange(1, row_count)
    # A few outliers are not a mask.
    min_count = max(CONFIG.min_unmasked_count, CONFIG.min_unmasked_fraction * row_count)
    has_valid_count = (counts_below >= min_count) & (counts_below <= CONFIG.max_unmasked_fraction * row_count)
    # If the values below the gap are constant, there is no variation for a mask to hide.
    varies_below = magnitudes[counts_below // 2] > magnitudes[0]
    is_wide = gaps > np.maximum(CONFIG.min_mask_gap, CONFIG.min_mask_gap_ratio * magnitudes[:-1])
    is_mask_gap = has_valid_count[:, None] & varies_below & is_wide
    columns = np.flatnonzero(is_mask_gap.any(0))
    gap_indices = is_mask_gap.argmax(0)[columns]
    midpoints = magnitudes[gap_indices, columns] + gaps[gap_indices, columns] / 2
    return columns, float(midpoints.min(initial=np.inf))


def create_clamp(bound: float) -> Transform:
    return lambda values: values.clamp(-bound, bound)


def find_log_scale_columns(values: Array) -> Iterator[tuple[Array, Transform]]:
    """For each sign, yield the columns of that sign that span orders of magnitude, and their log transform."""
    for sign in (1, -1):
        # Zeros (for example, from an exposure of zero) and rare values of the opposite sign are ignored.
        has_sign = (sign * values < 0).mean(0) < CONFIG.max_opposite_sign_fraction
        has_nonzeros = (sign * values > 0).mean(0) > CONFIG.min_nonzero_fraction
        columns = np.flatnonzero(has_sign & has_nonzeros)
        signed_values = sign * values[:, columns].astype(float)
        magnitudes = np.where(signed_values > 0, signed_values, np.nan)
        quantiles = np.nanquantile(magnitudes, [0.01, 0.1, 0.9], axis=0)
        first_percentile, first_decile, ninth_decile = quantiles.reshape(3, -1)
        is_log_scale = ninth_decile >= CONFIG.min_decile_ratio * first_decile
        if is_log_scale.any():
            min_magnitude = float(first_percentile[is_log_scale].min()) / 10
            yield columns[is_log_scale], functools.partial(_to_log_magnitude, sign, min_magnitude)


def _to_log_magnitude(sign: int, min_magnitude: float, values: Tensor) -> Tensor:
    return (sign * values).clamp(min=min_magnitude).log()


def compute_robust_std(values: Array, *, is_probability: bool = False, mask_bound: float | None = None) -> Array:
    """Return the standard deviation of each column of a head. A constant column gets the head's pooled one.

    Values whose magnitude is `mask_bound` or more are excluded.
    """
    if mask_bound is not None:
        unmasked = np.ma.masked_array(values, np.abs(values) >= mask_bound)
        imputed = unmasked.filled(0) + unmasked.mask * unmasked.mean(0).filled(0)
        values = imputed * np.sqrt(len(values) / unmasked.count(0).clip(1))
    outlier_count = max(1, len(values) // CONFIG.rows_per_outlier)
    bound_indices = [outlier_count, -outlier_count - 1]
    bounds = np.partition(values, bound_indices, axis=0)[bound_indices]
    stds = values.std(0)
    if not is_probability:
        # One outlier, such as the output for a -999 placeholder, must not make all other errors look small.
        winsorized_stds = values.clip(*bounds).std(0)
        stds = np.where(winsorized_stds > 0, np.minimum(stds, CONFIG.max_std_ratio * winsorized_stds), stds)
    pooled_std = np.sqrt(np.square(stds).mean())
    magnitudes = np.abs(bounds).max(0)
    fallback_stds = np.maximum(pooled_std, CONFIG.constant_relative_std * magnitudes)
    stds = np.where(stds > CONFIG.min_relative_std * magnitudes, stds, fallback_stds)
    if is_probability:
        # The probability of a class that never occurs may vary by 1e-9, which is irrelevant.
        stds = np.maximum(stds, pooled_std / CONFIG.max_probability_std_ratio)
    return np.where(stds > 0, stds, 1.0)
