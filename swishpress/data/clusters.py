"""Find clusters of dependent rows, which a split must keep together: duplicates, and blocks of a trajectory."""

import math
from dataclasses import dataclass

import numpy as np

from swishpress.data.chunks import count_values, create_permutation, map_chunks, replace_values
from swishpress.graph.signature import Array, Inputs, select_rows


@dataclass(frozen=True)
class TrajectoryConfig:
    # The number of row pairs that estimate the distance at one lag.
    sample_size: int = 1000
    # The number of row pairs that screen a possible period before the full sample is used.
    screening_sample_size: int = 32
    # The number of columns of each input that are compared.
    max_column_count: int = 64
    # Rows are correlated at a lag if their mean squared distance is below this fraction of that of random rows.
    max_distance_ratio: float = 0.5
    # The same for a period. It is stricter, because many periods are tested.
    max_period_distance_ratio: float = 0.25
    # The largest number of interleaved trajectories that is detected.
    max_period: int = 256
    # The minimum number of rows in each interleaved trajectory.
    min_trajectory_length: int = 30
    # The search for the lag at which correlation ends stops at the row count divided by this.
    max_lag_divisor: int = 60
    # A block is this many times as long as the lag at which correlation ends.
    lags_per_block: int = 4
    # Blocks are shortened until there are at least this many.
    min_block_count: int = 25
    # Blocks are lengthened until there are about this many at most.
    max_block_count: int = 100


_CONFIG = TrajectoryConfig()


def encode_values(values: Array) -> Array:
    """Return integer codes, from 0, that are equal where `values` are."""
    distinct, _ = count_values(values)
    return replace_values(values, distinct, np.arange(len(distinct)))


def hash_rows(inputs: Inputs) -> Array:
    """Return a 63-bit hash of each row. A collision only keeps two rows in the same cluster."""
    rng = np.random.default_rng(0)
    matrices = list(map(_to_numeric_matrix, inputs.values()))
    odd_multipliers = [
        rng.integers(2**63, size=matrix.shape[1], dtype=np.uint64) * np.uint64(2) + np.uint64(1) for matrix in matrices
    ]

    def hash_chunk(*chunks: Array) -> Array:
        hashes = np.zeros(len(chunks[0]), np.uint64)
        for chunk, multipliers in zip(chunks, odd_multipliers, strict=True):
            # Adding zero converts -0.0 to 0.0.
            bits = np.add(chunk, 0.0, dtype=np.float64).view(np.uint64)
            hashes += (bits ^ (bits >> np.uint64(32))) @ multipliers
        return (hashes >> np.uint64(1)).astype(np.int64)

    return map_chunks(hash_chunk, *matrices)


def estimate_block_length(inputs: Inputs, strata: Array, duplicate_ids: Array) -> int | None:
    """Return a block length of several times the rows' correlation length, or None if rows are independent."""
    total_rows = len(strata)
    sample = create_permutation(total_rows, np.random.default_rng(0))[: _CONFIG.sample_size]
    compared_inputs = {}
    for name, values in inputs.items():
        matrix = values.reshape(total_rows, -1)
        compared_inputs[name] = matrix[:, :: math.ceil(matrix.shape[1] / _CONFIG.max_column_count)]

    def compute_distances(first_rows: Array, second_rows: Array) -> Array:
        """Return each column's mean squared difference between the two sets of rows."""
        rows = select_rows(compared_inputs, np.concatenate([first_rows, second_rows]))
        matrix = np.concatenate([_to_numeric_matrix(values) for values in rows.values()], axis=1, dtype=np.float64)
        differences = matrix[: len(first_rows)] - matrix[len(first_rows) :]
        return np.asarray(np.square(np.nan_to_num(differences)).mean(0))

    # In a file sorted by class, adjacent rows are similar for that reason alone, so random pairs are of one class too.
    sample_by_class = sample[np.argsort(strata[sample], kind="stable")]
    random_distances = compute_distances(sample_by_class, np.roll(sample_by_class, 1))
    is_varying = random_distances > 0

    def is_correlated(lag: int, max_ratio: float, max_pair_count: int | None = None) -> bool:
        rows = sample[sample + lag < total_rows][:max_pair_count]
        rows = rows[duplicate_ids[rows] != duplicate_ids[rows + lag]]
        if not len(rows) or not is_varying.any():
            return False
        ratios = compute_distances(rows, rows + lag)[is_varying] / random_distances[is_varying]
        return bool(ratios.mean() < max_ratio)

    # If trajectories are interleaved, as from parallel simulators, a row's successor is one period later.
    max_period = min(_CONFIG.max_period, total_rows // _CONFIG.min_trajectory_length)
    periods = (
        period
        for period in range(2, max_period + 1)
        if is_correlated(period, _CONFIG.max_period_distance_ratio, _CONFIG.screening_sample_size)
        and is_correlated(period, _CONFIG.max_period_distance_ratio)
    )
    lag = 1 if is_correlated(1, _CONFIG.max_distance_ratio) else next(periods, None)
    if lag is None:
        return None
    while lag < total_rows // _CONFIG.max_lag_divisor + 2 and is_correlated(lag, _CONFIG.max_distance_ratio):
        lag *= 2
    block_length = max(_CONFIG.lags_per_block * lag, total_rows // _CONFIG.max_block_count)
    return max(1, min(block_length, total_rows // _CONFIG.min_block_count))


def _to_numeric_matrix(values: Array) -> Array:
    return (encode_values(values) if values.dtype == object else values).reshape(len(values), -1)
