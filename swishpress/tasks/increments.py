"""Find output columns that nearly equal an input column, as a simulator's next state equals its current state.

What such a model computes is the difference between the two, so that difference is the unit of its errors. A large
constant offset between the two, as from a change of origin, is not part of it.
"""

from dataclasses import dataclass

import numpy as np
import torch

from swishpress.graph.signature import Array, Inputs


@dataclass(frozen=True)
class IncrementConfig:
    # An output is an input plus an increment if the increment's RMS is under this fraction of the output's std.
    max_relative_size: float = 0.3
    # A mean increment over this fraction of the output's std is an offset. A smaller one is a drift, such as gravity's.
    min_relative_offset: float = 0.2
    # An input that is only passed through still has rounding error.
    min_relative_size: float = 1e-3
    # The nearest input column is found on this many rows, and then verified on all.
    search_row_count: int = 32
    max_distance_matrix_size: int = 2**22


CONFIG = IncrementConfig()


def find_increments(inputs: Inputs, outputs: Array) -> tuple[Array, Array]:
    """Return the indices of such columns in `outputs`, and each one's RMS increment over its standard deviation."""
    relative_sizes = np.full(outputs.shape[1], np.inf)
    stds = outputs.std(0, dtype=float)
    for values in inputs.values():
        if values.dtype.kind != "f" or not values.size:
            continue
        columns = values.reshape(len(values), -1)
        nearest = columns[:, _find_nearest_columns(columns, outputs)]
        increments = np.ma.masked_invalid(outputs - nearest.astype(float))
        means = increments.mean(0).filled(0)
        offsets = np.where(np.abs(means) > CONFIG.min_relative_offset * stds, means, 0)
        # A missing input value counts as an increment of one standard deviation.
        sizes = np.sqrt(np.square(np.where(increments.mask, stds, increments.data - offsets)).mean(0))
        relative_sizes = np.minimum(relative_sizes, np.divide(sizes, stds, out=relative_sizes.copy(), where=stds > 0))
    indices = np.flatnonzero(relative_sizes < CONFIG.max_relative_size)
    return indices, relative_sizes[indices].clip(CONFIG.min_relative_size)


def _get_centered_rows(values: Array) -> torch.Tensor:
    """Return [columns, search rows], with a mean of 0 in each column. Missing values are 0."""
    masked = np.ma.masked_invalid(values[: CONFIG.search_row_count].astype(float))
    return torch.from_numpy((masked - masked.mean(0)).filled(0).T)


def _find_nearest_columns(columns: Array, outputs: Array) -> Array:
    candidates = _get_centered_rows(columns)
    queries = _get_centered_rows(outputs)
    chunks = queries.split(max(1, CONFIG.max_distance_matrix_size // len(candidates)))
    return torch.cat([torch.cdist(chunk, candidates).argmin(1) for chunk in chunks]).numpy()
