"""The planned rank of a layer under goal=rank."""

import math

from swishpress.graph.layer import DenseLayer

DEFAULT_RANK_RATIO = 1 / 3

# One entry for each layer. None leaves the layer as it is.
RankPlan = tuple[int | None, ...]


def compute_rank(layer: DenseLayer, ratio: float | None) -> int | None:
    """Return the rank that keeps 2 * `ratio` of the dense multiplications, or None if that saves nothing.

    It is H // 3 for an H x H matrix at the default ratio.
    """
    input_size, output_size = layer.shape
    exact_rank = 2 * (ratio or DEFAULT_RANK_RATIO) * input_size * output_size / (input_size + output_size)
    rank = max(1, math.floor(exact_rank + 1e-9))
    return rank if rank * (input_size + output_size) < layer.weight_count else None


def count_multiplications(layer: DenseLayer, rank: int | None) -> int:
    return layer.multiplications if rank is None else layer.use_count * rank * sum(layer.shape)
