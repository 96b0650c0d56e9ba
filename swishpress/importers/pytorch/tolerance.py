"""Compare two computations of the same output, up to rounding error."""

import torch
from torch import Tensor

# As a fraction of the largest expected magnitude.
ROUNDING_TOLERANCE = 1e-4


def compute_max_magnitude(values: Tensor) -> float:
    """Return the largest absolute finite value, or 0 if no value is finite."""
    finite_values = values.double()[values.isfinite()]
    return finite_values.abs().max().item() if len(finite_values) else 0.0


def is_close(actual: Tensor, expected: Tensor, extra_tolerance: float = 0.0) -> bool:
    """Compare the flattened tensors, ignoring elements where `expected` is NaN. `extra_tolerance` is absolute."""
    if actual.numel() != expected.numel():
        return False
    actual = actual.flatten().double()
    expected = expected.flatten().double()
    tolerance = ROUNDING_TOLERANCE * compute_max_magnitude(expected) + extra_tolerance
    matches = torch.isclose(actual, expected, rtol=0, atol=tolerance)
    return bool((matches | expected.isnan()).all())
