"""The upper bounds of Theorem 4.1, with the explicit constants of Theorem A.24. Symbols follow the paper."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from swishpress.theory.taylor import compute_expansion_weight, list_multi_indices

# The maximum derivative of Swish, rounded up.
_SWISH_LIPSCHITZ_CONSTANT = 1.0999


@dataclass(frozen=True)
class NetworkMetrics:
    """The quantities that the theorem bounds. The field names are JSON keys of `swishpress construct --json`."""

    depth: int
    nonlinear_width: int
    linear_width: int
    nonzero_parameters: int
    largest_parameter: float
    error: float


class NetworkShape(NamedTuple):
    depth: int
    nonlinear_width: int
    linear_width: int


def _count_monomials(dimension: int, order: int) -> int:
    """Count the monomials of total degree `order`. A binomial coefficient with a negative upper index is zero."""
    upper_index = dimension + order - 1
    return math.comb(upper_index, dimension - 1) if upper_index >= 0 else 0


def compute_shape_bounds(d: int, kappa: int, grid: int) -> NetworkShape:
    """Bound the network's shape for input dimension `d`, Taylor order `kappa` and `grid` intervals per axis."""
    grid_point_count = (grid + 1) ** d
    quadratic_count = _count_monomials(d, 2)
    nonlinear_monomial_count = _count_monomials(d, kappa - 1) + _count_monomials(d, kappa)
    linear_monomial_count = _count_monomials(d, kappa - 2) + _count_monomials(d, kappa - 1)
    return NetworkShape(
        depth=max(math.ceil(kappa / 2), math.ceil(math.log2(d)) + 1) + 1,
        nonlinear_width=2 * quadratic_count + 4 * nonlinear_monomial_count + 6 * grid_point_count,
        linear_width=quadratic_count + linear_monomial_count + 2 * grid_point_count,
    )


def compute_bounds(d: int, beta: float, grid: int, radius: float, scale: float, tau: float) -> NetworkMetrics:
    """Bound the network for a function whose Hölder norm is at most `radius`. `scale` is the paper's lambda."""
    kappa = math.ceil(beta) - 1
    grid_point_count = (grid + 1) ** d

    monomial_layer_count = math.ceil(kappa / 2)
    higher_order_count = sum(_count_monomials(d, order) for order in range(2, kappa + 1))
    monomial_parameters = 4 * monomial_layer_count * _count_monomials(d, 2) + 12 * higher_order_count
    parameters_per_point = 24 + 16 * math.ceil(math.log2(d)) + 2 * d + 8 * monomial_layer_count + 4 * higher_order_count

    multi_indices = [index for order in range(kappa + 1) for index in list_multi_indices(d, order)]
    coefficient_bounds = {
        exponents: radius * sum(compute_expansion_weight(exponents, derivative) for derivative in multi_indices)
        for exponents in multi_indices
    }

    taylor_remainder = _count_monomials(d, kappa) * radius
    bump_maximum = 2 * _SWISH_LIPSCHITZ_CONSTANT
    product_error_factor = 1 / (6 * 2 ** (1 / 3))
    c3 = sum((sum(exponents) - 1) * bound for exponents, bound in coefficient_bounds.items() if sum(exponents) >= 2)
    c4 = taylor_remainder + radius
    c1 = product_error_factor * c3 + c4
    c2 = product_error_factor * (d - 1) + bump_maximum**d
    c5 = 6 * radius * (bump_maximum**d - 1) / (bump_maximum - 1)
    c6 = 3**d * taylor_remainder * bump_maximum**d
    c7 = 6 * taylor_remainder * bump_maximum ** (d - 1)
    product_constant = (c1**4 + 6 * c1**2 * c2**2 + c2**4) / 8 + c2 * c3 + c4 * (d - 1)
    product_error = grid_point_count / (12 * scale**2) * product_constant
    taylor_error = c6 * grid**-beta
    bump_error = tau * math.exp(-tau) * (c5 + grid_point_count * c7)
    return NetworkMetrics(
        *compute_shape_bounds(d, kappa, grid),
        nonzero_parameters=monomial_parameters + grid_point_count * parameters_per_point,
        largest_parameter=max((3 * grid + 2) * tau, 2 * scale**2 * max(1, *coefficient_bounds.values())),
        error=product_error + taylor_error + bump_error,
    )
