"""Numerical helpers that the methods share."""

import torch
from torch import Tensor

# Added to denominators and diagonals, so that an all-zero input gives no NaN.
EPSILON = 1e-30


def compute_damped_cholesky(matrix: Tensor, damping: float) -> Tensor:
    """Return the Cholesky factor of `matrix`, with `damping` times its mean diagonal added to the diagonal.

    Rounding in float32 can outweigh a small `damping`, which is then raised tenfold until the factorization succeeds.
    """
    damped = matrix.clone()
    damped.diagonal().add_(damping * matrix.diagonal().mean() + EPSILON)
    factor, error_code = torch.linalg.cholesky_ex(damped)
    return compute_damped_cholesky(matrix, 10 * damping) if error_code and damping < 1 else factor


def replace_non_finite(values: Tensor) -> Tensor:
    """Return `values` with 0 for NaN and infinity."""
    return values.nan_to_num(0, 0, 0)
