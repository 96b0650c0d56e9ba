"""Partial derivatives of a torch function, its Taylor coefficients, and an estimate of its Hölder norm."""

import itertools
import math

import torch
from torch import Tensor

from swishpress.api.errors import Code, SwishpressError
from swishpress.theory.formula import TensorFunction

# One integer per variable: a monomial's exponents, a derivative's orders, or a grid point's coordinates.
MultiIndex = tuple[int, ...]

# The distances between the pairs of points at which the Hölder quotient is sampled.
_HOLDER_STEP_SIZES = (1, 0.3, 0.03, 1e-4)


def list_multi_indices(dimension: int, order: int) -> list[MultiIndex]:
    """List all multi-indices of length `dimension` that sum to `order`."""
    combinations = itertools.combinations_with_replacement(range(dimension), order)
    return [tuple(axes.count(axis) for axis in range(dimension)) for axes in combinations]


def compute_derivatives(function: TensorFunction, points: Tensor, kappa: int) -> dict[MultiIndex, Tensor]:
    """Evaluate every partial derivative of order 0 to `kappa` at `points`, which has shape [n, d]."""
    dimension = points.shape[1]
    parent_indices = [index for order in range(kappa) for index in list_multi_indices(dimension, order)]
    with torch.enable_grad():
        x = points.clone().requires_grad_()
        derivatives = {(0,) * dimension: function(x).reshape(len(x)).double()}
        for index in parent_indices:
            # Rows are independent, so the gradient of their sum contains each row's gradient.
            total = derivatives[index].sum()
            if total.requires_grad:
                (gradients,) = torch.autograd.grad(total, x, create_graph=True, materialize_grads=True)
            else:
                gradients = torch.zeros_like(points)
            for axis in range(dimension):
                next_index = (*index[:axis], index[axis] + 1, *index[axis + 1 :])
                derivatives.setdefault(next_index, gradients[:, axis])
    _require_finite(derivatives, points)
    return {index: values.detach() for index, values in derivatives.items()}


def _require_finite(derivatives: dict[MultiIndex, Tensor], points: Tensor) -> None:
    for index, values in derivatives.items():
        if not values.isfinite().all():
            point = points[int(values.isfinite().int().argmin())].tolist()
            subject = f"A derivative of order {sum(index)}" if sum(index) else "The function"
            raise SwishpressError(
                Code.INVALID_REQUEST, f"{subject} is not finite at {point}. Lower beta, or shift the function."
            )


def compute_expansion_weight(exponents: MultiIndex, derivative: MultiIndex) -> float:
    """Return binomial(derivative, exponents) / derivative! (Lemma 5.3).

    This is the weight of `derivative` in the coefficient of x^exponents, excluding the powers of the centre.
    """
    return math.prod(map(math.comb, derivative, exponents)) / math.prod(map(math.factorial, derivative))


def compute_taylor_coefficients(function: TensorFunction, centres: Tensor, kappa: int) -> dict[MultiIndex, Tensor]:
    """Map each monomial's exponents to its coefficient in the order-`kappa` Taylor polynomial at each centre."""
    derivatives = compute_derivatives(function, centres, kappa)
    coefficients = {}
    for exponents in derivatives:
        terms = []
        for derivative, values in derivatives.items():
            weight = compute_expansion_weight(exponents, derivative)
            if weight:
                centre_powers = (-centres) ** (torch.tensor(derivative) - torch.tensor(exponents))
                terms.append(values * weight * centre_powers.prod(1))
        coefficients[exponents] = torch.stack(terms).sum(0)
    return coefficients


def estimate_holder_norm(function: TensorFunction, points: Tensor, beta: float) -> float:
    """Evaluate Definition 3.2 on `points`. The supremum is taken over a sample, so the result is a lower bound."""
    kappa = math.ceil(beta) - 1
    derivatives = compute_derivatives(function, points, kappa)
    maxima = [values.abs().max().item() for values in derivatives.values()]
    signs = 2.0 * torch.randint(2, points.shape, generator=torch.Generator().manual_seed(0)) - 1
    for step_size in _HOLDER_STEP_SIZES:
        shifted_points = (points + step_size * signs).clamp(0, 1)
        shifted_derivatives = compute_derivatives(function, shifted_points, kappa)
        distances = (shifted_points - points).abs().amax(1).clamp(min=step_size / 100)
        for index in list_multi_indices(points.shape[1], kappa):
            quotients = (shifted_derivatives[index] - derivatives[index]).abs() / distances ** (beta - kappa)
            maxima.append(quotients.max().item())
    return max(maxima)
