from dataclasses import astuple

import numpy as np
import onnx
import pytest
import torch

from bench.harness import predict_outputs
from swishpress import SwishpressError
from swishpress.theory import construct

FORMULA_BY_DIMENSION = {1: "sin(3*x1)", 2: "exp(x1)*cos(2*x2)", 3: "sin(x1 + 2*x2*x3)"}


@pytest.mark.parametrize("dimension", [1, 2, 3])
@pytest.mark.parametrize("beta", [0.5, 1, 2, 2.5, 3, 4, 5, 7])
def test_construct_metrics_are_within_theorem_bounds(dimension, beta):
    construction = construct(FORMULA_BY_DIMENSION[dimension], beta=beta, grid=3)
    assert all(np.less_equal(astuple(construction.measured), astuple(construction.bound)))
    graph = onnx.load_model_from_string(construction.model).graph
    nonzero_count = sum(np.count_nonzero(onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer)
    assert construction.measured.nonzero_parameters == nonzero_count
    sigmoid_count = [node.op_type for node in graph.node].count("Sigmoid")
    assert construction.measured.depth == construction.bound.depth == sigmoid_count


@pytest.mark.parametrize(
    ("dimension", "beta", "grid", "expected_ratio"),
    [
        (2, 3, 4, pytest.approx(1 / 3, rel=1e-12)),
        (3, 3, 4, pytest.approx(1 / 3, rel=1e-12)),
        (1, 3, 40, pytest.approx(1 / 2, rel=0.03)),
        (2, 1, 4, pytest.approx(1 / 4, rel=1e-12)),
    ],
)
def test_construct_linear_to_nonlinear_width_ratio_matches_docs(dimension, beta, grid, expected_ratio):
    measured = construct(FORMULA_BY_DIMENSION[dimension], beta=beta, grid=grid).measured
    assert measured.linear_width / measured.nonlinear_width == expected_ratio


@pytest.mark.parametrize(("dimension", "grid"), [(1, 6), (2, 6), (3, 3)])
@pytest.mark.parametrize("beta", [1, 2, 3, 5])
def test_construct_with_smooth_function_converges_at_order_beta(dimension, grid, beta):
    coarse_error = construct(FORMULA_BY_DIMENSION[dimension], beta=beta, grid=grid).measured.error
    fine_error = construct(FORMULA_BY_DIMENSION[dimension], beta=beta, grid=2 * grid).measured.error
    assert np.log2(coarse_error / fine_error) == pytest.approx(beta, abs=0.5)


def test_construct_with_nonsmooth_function_converges_at_its_holder_exponent():
    coarse_error = construct("abs(x1 - 0.5)^1.5", beta=1.5, grid=16).measured.error
    fine_error = construct("abs(x1 - 0.5)^1.5", beta=1.5, grid=64).measured.error
    assert np.log2(coarse_error / fine_error) / 2 == pytest.approx(1.5, abs=0.1)


def test_construct_with_torch_callable_estimates_radius():
    construction = construct(lambda x: torch.sin(3 * x[:, 0]), beta=2, grid=30, dimension=1)
    assert construction.radius == pytest.approx(9, rel=0.01)
    assert construction.radius_was_estimated
    x = np.random.default_rng(1).random((500, 1))
    assert (
        np.abs(predict_outputs(construction.model, x) - np.sin(3 * x)).max()
        <= 1.01 * construction.measured.error
        < 2e-3
    )


def test_construct_with_polynomial_has_no_taylor_error():
    assert construct("1000*x1^2*x2 - x2^3 + 2", beta=6, grid=2).measured.error < 1e-4


@pytest.mark.parametrize(
    ("function", "arguments", "expected_message"),
    [
        ("__import__('os').getpid()", {}, "cannot be parsed"),
        ("x1.real", {}, "cannot be parsed"),
        ("y + 1", {}, "cannot be parsed at 'y'"),
        ("x1 +", {}, "cannot be parsed"),
        ("-" * 1500 + "x1", {}, "cannot be parsed"),
        ("9^9^9^9 * x1", {}, "not finite"),
        ("sqrt(x1)", {}, "derivative of order 1 is not finite at"),
        ("x1", {"beta": 0}, "0 < beta <= 10, but got 0"),
        ("x1", {"grid": 0}, "grid >= 1, but got 0"),
        ("x1", {"radius": -1}, "0 < radius .* but got -1"),
        (torch.sin, {}, "dimension is required"),
        ("x1*x9", {"grid": 1000}, "limit_exceeded.*10\\^"),
        ("x1*x2", {"grid": 60}, "limit_exceeded.*up to 6\\d\\d,"),
    ],
)
def test_construct_with_invalid_arguments_raises(function, arguments, expected_message):
    with pytest.raises(SwishpressError, match=expected_message):
        construct(function, **{"beta": 2, "grid": 2, **arguments})
