"""The four steps of Section 5: Taylor polynomials, bump functions, their products, and the sum of the products."""

import itertools
import math
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swishpress.api.errors import Code, SwishpressError
from swishpress.targets.sessions import open_session
from swishpress.theory.bounds import NetworkMetrics, compute_bounds, compute_shape_bounds
from swishpress.theory.builder import AffineExpression, NetworkBuilder, SwishBlock, combine_linearly, export_blocks
from swishpress.theory.formula import TensorFunction, parse_formula
from swishpress.theory.taylor import MultiIndex, compute_taylor_coefficients, estimate_holder_norm, list_multi_indices

# ONNX stores the weight matrices densely, at 8 bytes per element.
_MAX_WEIGHT_COUNT = 2**27
_MAX_MONOMIAL_COUNT = 500
_MAX_DIMENSION = 99
_MAX_BETA = 10
_MAX_RADIUS = 1e60
# Above this sum of absolute Taylor coefficients, float64 rounding dominates the error.
_MAX_COEFFICIENT_SUM = 1e12
# The bump's steepness. At 40, its error tau·exp(-tau) is at the level of float64 rounding.
_TAU = 40.0
# The number of random points at which the error and the Hölder norm are measured.
_RANDOM_POINT_COUNT = 2000


class _BumpKey(NamedTuple):
    """Identifies a product of one-dimensional bumps over consecutive axes, with a grid coordinate on each axis."""

    first_axis: int
    coordinates: MultiIndex


_Monomials = dict[MultiIndex, AffineExpression]
_Bumps = dict[_BumpKey, AffineExpression]


@dataclass(frozen=True)
class Construction:
    """The ONNX model, its measured metrics, and the theorem's bounds on them. `scale` is the paper's lambda.

    `measured.error` is the model's maximum absolute error over random points, grid points and cell midpoints.
    """

    model: bytes
    measured: NetworkMetrics
    bound: NetworkMetrics
    radius: float
    radius_was_estimated: bool
    scale: float
    tau: float

    def save(self, path: str | Path) -> None:
        Path(path).write_bytes(self.model)

    def __repr__(self) -> str:
        return f"Construction(measured={self.measured}, bound={self.bound})"


def construct(
    function: str | TensorFunction,
    *,
    beta: float,
    grid: int,
    dimension: int | None = None,
    radius: float | None = None,
) -> Construction:
    """Build the network that approximates `function` on [0, 1]^dimension.

    `function` is a formula, or a differentiable torch function from float64 [n, dimension] to [n]. `beta` is its
    smoothness, and `radius` bounds its Hölder norm (estimated if None). `grid` is the number of intervals per axis.
    """
    if isinstance(function, str):
        function, formula_dimension = parse_formula(function)
        dimension = max(formula_dimension, dimension or 0)
    if dimension is None:
        raise SwishpressError(Code.INVALID_REQUEST, "dimension is required when function is not a formula.")
    _validate_arguments(dimension, beta, grid, radius)
    kappa = math.ceil(beta) - 1
    _check_size_limits(dimension, kappa, grid)

    grid_points = list(itertools.product(range(grid + 1), repeat=dimension))
    centres = torch.tensor(grid_points, dtype=torch.float64) / grid
    coefficients = compute_taylor_coefficients(function, centres, kappa)
    scale = _choose_scale(coefficients, len(grid_points))
    blocks = _build_blocks(coefficients, grid_points, grid, kappa, scale)
    model = export_blocks(blocks)

    evaluation_points = _create_evaluation_points(centres, grid)
    effective_radius = estimate_holder_norm(function, evaluation_points, beta) if radius is None else radius
    return Construction(
        model=model,
        measured=_measure_network(blocks, model, function, evaluation_points),
        bound=compute_bounds(dimension, beta, grid, effective_radius, scale, _TAU),
        radius=effective_radius,
        radius_was_estimated=radius is None,
        scale=scale,
        tau=_TAU,
    )


def _validate_arguments(dimension: int, beta: float, grid: int, radius: float | None) -> None:
    requirements = [
        (1 <= dimension <= _MAX_DIMENSION, f"1 <= dimension <= {_MAX_DIMENSION}", dimension),
        (0 < beta <= _MAX_BETA, f"0 < beta <= {_MAX_BETA}", beta),
        (grid >= 1, "grid >= 1", grid),
        (radius is None or 0 < radius < _MAX_RADIUS, f"0 < radius < {_MAX_RADIUS:g}", radius),
    ]
    for is_satisfied, requirement, value in requirements:
        if not is_satisfied:
            raise SwishpressError(Code.INVALID_REQUEST, f"Expected {requirement}, but got {value}.")


def _check_size_limits(dimension: int, kappa: int, grid: int) -> None:
    shape = compute_shape_bounds(dimension, kappa, min(grid, _MAX_WEIGHT_COUNT))
    # Only the inner linear layers are wide, and each has a large matrix before and after it.
    weight_count = 2 * (shape.depth - 1) * shape.nonlinear_width * shape.linear_width
    monomial_count = math.comb(dimension + kappa, kappa)
    if weight_count > _MAX_WEIGHT_COUNT or monomial_count > _MAX_MONOMIAL_COUNT:
        weight_count_text = f"{weight_count:,}" if weight_count < 1e18 else f"10^{math.log10(weight_count):.0f}"
        raise SwishpressError(
            Code.LIMIT_EXCEEDED,
            f"The network would have up to {weight_count_text} weights and {monomial_count:,} monomials; the limits "
            f"are {_MAX_WEIGHT_COUNT:,} and {_MAX_MONOMIAL_COUNT}. Size grows as (grid + 1)^d, so lower grid or beta.",
        )


def _choose_scale(coefficients: dict[MultiIndex, Tensor], grid_point_count: int) -> float:
    """Choose lambda to balance the two errors of a product of magnitude p.

    The approximation error is about p³ / lambda² (Lemma 5.5), and rounding adds eps·lambda·p per grid point.
    """
    magnitude = max(1.0, torch.stack(list(coefficients.values())).abs().sum(0).max().item())
    if magnitude > _MAX_COEFFICIENT_SUM:
        raise SwishpressError(
            Code.INVALID_REQUEST,
            f"The absolute Taylor coefficients sum to {magnitude:.2g}. Above {_MAX_COEFFICIENT_SUM:g}, rounding "
            "dominates the error. Scale the function down.",
        )
    return float((magnitude**2 / (np.finfo(float).eps * math.sqrt(grid_point_count))) ** (1 / 3))


def _build_blocks(
    coefficients: dict[MultiIndex, Tensor], grid_points: list[MultiIndex], grid: int, kappa: int, scale: float
) -> list[SwishBlock]:
    """Build one Taylor polynomial and one bump per grid point in parallel, then a block that sums their products."""
    dimension = len(grid_points[0])
    builder = NetworkBuilder(dimension, scale)
    coefficient_lists = {exponents: values.tolist() for exponents, values in coefficients.items()}
    monomials = dict(zip(list_multi_indices(dimension, 1), builder.inputs, strict=True))
    polynomials = [AffineExpression(constant=constant) for constant in coefficient_lists[(0,) * dimension]]
    bumps: _Bumps = {}
    for layer_number in range(1, compute_shape_bounds(dimension, kappa, grid).depth):
        new_monomials = _add_monomials(builder, monomials, layer_number, kappa)
        for point_index, polynomial in enumerate(polynomials):
            new_terms = [(coefficient_lists[exponents][point_index], term) for exponents, term in new_monomials.items()]
            polynomials[point_index] = combine_linearly([(1, builder.add_identity(polynomial)), *new_terms])
        bumps = _multiply_bump_pairs(builder, bumps) if bumps else _add_axis_bumps(builder, grid)

        # The next layer multiplies this layer's monomials by the quadratic ones, up to order kappa.
        needed_monomials = {exponents: term for exponents, term in new_monomials.items() if sum(exponents) + 2 <= kappa}
        if 2 * layer_number < kappa:
            for exponents in list_multi_indices(dimension, 2):
                needed_monomials[exponents] = new_monomials.get(exponents) or builder.add_identity(monomials[exponents])

        outputs = builder.finish_block({**dict(enumerate(polynomials)), **bumps, **needed_monomials})
        polynomials = [outputs[point_index] for point_index in range(len(grid_points))]
        bumps = {key: outputs[key] for key in bumps}
        monomials = {exponents: outputs[exponents] for exponents in needed_monomials}
    products = [
        (1, builder.add_product(polynomial, bumps[_BumpKey(0, point)]))
        for polynomial, point in zip(polynomials, grid_points, strict=True)
    ]
    builder.finish_block({0: combine_linearly(products)})
    return builder.blocks


def _add_monomials(builder: NetworkBuilder, previous: _Monomials, layer_number: int, kappa: int) -> _Monomials:
    """Add the monomials of orders 2·layer_number - 1 and 2·layer_number, up to order `kappa` (Lemma A.17).

    After the first layer, each is a monomial in `previous` times a quadratic one.
    """
    dimension = len(builder.inputs)
    orders = [order for order in (2 * layer_number - 1, 2 * layer_number) if order <= kappa]
    factor_candidates = list_multi_indices(dimension, min(layer_number, 2))
    monomials = {}
    for order in orders:
        for exponents in list_multi_indices(dimension, order):
            if order == 1:
                monomials[exponents] = builder.add_identity(previous[exponents])
                continue
            factor = next(candidate for candidate in factor_candidates if all(map(operator.le, candidate, exponents)))
            cofactor = tuple(map(operator.sub, exponents, factor))
            if cofactor == factor:
                monomials[exponents] = builder.add_square(previous[factor])
            else:
                monomials[exponents] = builder.add_product(previous[factor], previous[cofactor])
    return monomials


def _add_axis_bumps(builder: NetworkBuilder, grid: int) -> _Bumps:
    """Add the factors of Equation 17: a one-dimensional bump for each axis and grid coordinate."""
    return {
        _BumpKey(axis, (coordinate,)): builder.add_bump(combine_linearly([(3 * grid, x)], -3 * coordinate), _TAU)
        for axis, x in enumerate(builder.inputs)
        for coordinate in range(grid + 1)
    }


def _multiply_bump_pairs(builder: NetworkBuilder, bumps: _Bumps) -> _Bumps:
    """Multiply the bumps of adjacent groups of axes, which halves the number of groups (Lemma A.22).

    Grid points that have the same coordinates on a group's axes use the same units.
    """
    axis_groups = [list(keys) for _, keys in itertools.groupby(bumps, key=lambda key: key.first_axis)]
    products: _Bumps = {}
    for left_keys, right_keys in itertools.zip_longest(axis_groups[::2], axis_groups[1::2]):
        if right_keys is None:
            products |= {key: builder.add_identity(bumps[key]) for key in left_keys}
            continue
        for left, right in itertools.product(left_keys, right_keys):
            product_key = _BumpKey(left.first_axis, left.coordinates + right.coordinates)
            products[product_key] = builder.add_product(bumps[left], bumps[right])
    return products


def _create_evaluation_points(centres: Tensor, grid: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    random_points = torch.rand((_RANDOM_POINT_COUNT, centres.shape[1]), dtype=torch.float64, generator=generator)
    cell_midpoints = (centres + 0.5 / grid).clamp(max=1)
    return torch.cat([random_points, centres, cell_midpoints])


def _measure_network(
    blocks: list[SwishBlock], model: bytes, function: TensorFunction, points: Tensor
) -> NetworkMetrics:
    session = open_session(model, torch.get_num_threads())
    actual = np.concatenate([session.run(None, {"input": batch.numpy()})[0] for batch in points.split(512)])[:, 0]
    expected = function(points).detach().reshape(-1).numpy()
    parameters = [array for block in blocks for array in (block.w, block.b, block.v)]
    return NetworkMetrics(
        depth=len(blocks),
        nonlinear_width=max(len(block.b) for block in blocks),
        linear_width=max(len(block.v) for block in blocks),
        nonzero_parameters=int(sum(map(np.count_nonzero, parameters))),
        largest_parameter=float(max(np.abs(array).max() for array in parameters)),
        error=float(np.abs(actual - expected).max()),
    )
