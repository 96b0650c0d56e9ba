import numpy as np
import pytest
from scipy.special import expit

from swishpress.theory.builder import NetworkBuilder

pytestmark = pytest.mark.parametrize("scale", [2 ** (-1 / 3), 3, 100])
X, Y = np.random.default_rng(0).uniform(-3, 3, (2, 2000))


def evaluate_operation(add_operation, scale, *columns):
    """Build one block with the `NetworkBuilder` method `add_operation`, and evaluate it with NumPy."""
    builder = NetworkBuilder(len(columns), scale)
    builder.finish_block({0: add_operation(builder, *builder.inputs)})
    (block,) = builder.blocks
    preactivations = np.column_stack(columns) @ block.w.T + block.b
    return (preactivations * expit(preactivations) @ block.v.T)[:, 0]


def test_add_identity_is_exact(scale):
    np.testing.assert_allclose(evaluate_operation(NetworkBuilder.add_identity, scale, X), X, atol=1e-14)


def test_add_square_error_is_close_to_lemma_bound(scale):
    errors = np.abs(evaluate_operation(NetworkBuilder.add_square, scale, X) - X**2)
    assert (errors <= X**4 / (12 * scale**2) + 1e-12).all()
    assert errors.max() > 0.4 * 3**4 / (12 * scale**2)


def test_add_product_error_is_within_lemma_bound(scale):
    errors = np.abs(evaluate_operation(NetworkBuilder.add_product, scale, X, Y) - X * Y)
    assert (errors <= (X**4 + 6 * X**2 * Y**2 + Y**4) / (96 * scale**2) + 1e-12).all()
