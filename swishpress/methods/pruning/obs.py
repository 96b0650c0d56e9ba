"""Rank channels by the Optimal Brain Surgeon criterion (Hassibi and Stork, 1993).

Let C be the covariance of some channels, and W the weights that read them. Removing the set S and refitting the
others adds tr(W_S' ((C^-1)_SS)^-1 W_S G) to the loss, where G is as in `calibration`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swishpress.graph.signature import Array
from swishpress.methods.linear_algebra import EPSILON, compute_damped_cholesky


@dataclass(frozen=True)
class ObsConfig:
    # The damping of the channels' correlation matrix.
    damping: float = 1e-5
    # A wider layer is ranked in independent partitions of about this width.
    partition_width: int = 1024
    # While more channels than this remain, several are removed in each iteration.
    max_exact_count: int = 64
    # The fraction of the remaining channels that such an iteration removes.
    removal_fraction: float = 1 / 16
    # With fewer elements in `sensitivity`, NumPy on the host is faster than launching kernels on a GPU.
    min_gpu_element_count: int = 2**18


CONFIG = ObsConfig()


def rank_channels_by_obs(
    covariance: Tensor, sensitivity: Tensor, group_size: int, balanced_partition_count: int = 1
) -> tuple[Tensor, Array]:
    """Return the channels from the most important, and the error that results from keeping each number of them.

    `sensitivity` is W R. A channel is `group_size` adjacent rows of it, as for an attention head. If
    `balanced_partition_count` exceeds 1, the ranking takes one channel from each of that many partitions in turn.
    """
    channel_count = len(sensitivity) // group_size
    is_balanced = balanced_partition_count > 1
    partition_count = -(-len(sensitivity) // max(CONFIG.partition_width, group_size))
    if is_balanced:
        partition_count = balanced_partition_count
    orders = []
    errors = []
    for channels in torch.arange(channel_count).tensor_split(partition_count):
        rows = slice(group_size * int(channels[0]), group_size * (int(channels[-1]) + 1))
        order, added_errors = _remove_greedily(covariance[rows, rows].double(), sensitivity[rows].double(), group_size)
        orders.append(channels[order])
        errors.append(added_errors)
    # The running maximum keeps each partition's own order.
    sort_keys = [np.arange(len(added)) if is_balanced else np.maximum.accumulate(added) for added in errors]
    merged = np.argsort(np.concatenate(sort_keys), kind="stable")
    ranking = torch.cat(orders)[merged].flip(0).to(sensitivity.device)
    return ranking, np.append(0, np.concatenate(errors)[merged].cumsum())[::-1]


def _remove_greedily(covariance: Tensor, sensitivity: Tensor, group_size: int) -> tuple[Tensor, Array]:
    """Return the channels from the least important, and the error that each removal adds."""
    # Standardized, so that the damping affects all channels equally.
    stds = covariance.diagonal().sqrt().clamp(min=EPSILON)
    root = compute_damped_cholesky(covariance / stds / stds[:, None], CONFIG.damping)
    precision: Any = torch.cholesky_inverse(root)
    weights: Any = sensitivity * stds[:, None]
    # The array library. The loop uses only functions that NumPy and torch have in common.
    xp: Any = torch
    if weights.is_cpu or weights.numel() < CONFIG.min_gpu_element_count:
        xp = np
        precision = precision.cpu().numpy()
        weights = weights.cpu().numpy()
    output_count = weights.shape[1]
    remaining = xp.arange(len(precision) // group_size, device=weights.device)
    order = list[int]()
    errors = list[float]()
    while len(remaining):
        groups = xp.arange(len(precision), device=weights.device).reshape(-1, group_size)
        diagonal_blocks = precision[groups[:, :, None], groups[:, None]]
        if group_size == 1:
            solved_weights = weights[groups] / diagonal_blocks
        else:
            solved_weights = xp.linalg.solve(diagonal_blocks, weights[groups])
        ranking = xp.argsort((weights[groups] * solved_weights).sum((1, 2)), stable=True)
        removal_count = 1
        if len(remaining) > CONFIG.max_exact_count:
            removal_count += int(len(remaining) * CONFIG.removal_fraction)
        removed = ranking[:removal_count]
        kept = ranking[removal_count:]
        removed_rows = groups[removed].ravel()
        kept_rows = groups[kept].ravel()

        right_side = xp.hstack([weights[removed_rows], precision[removed_rows[:, None], kept_rows]])
        solution = xp.linalg.solve(precision[removed_rows[:, None], removed_rows], right_side)
        error = max(float((weights[removed_rows] * solution[:, :output_count]).sum()), 0)
        errors += [error / removal_count] * removal_count
        update = precision[kept_rows[:, None], removed_rows] @ solution
        weights = weights[kept_rows] - update[:, :output_count]
        precision = precision[kept_rows[:, None], kept_rows] - update[:, output_count:]
        order += remaining[removed].tolist()
        remaining = remaining[kept]
    return torch.tensor(order), np.array(errors)
