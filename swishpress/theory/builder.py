"""Build a network of Definition 3.1 layer by layer, from Swish approximations of identity, square, product and bump."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from swishpress.graph.protos import serialize_to_bytes
from swishpress.graph.signature import Array
from swishpress.importers.pytorch.graph_builder import GraphBuilder
from swishpress.importers.pytorch.operations import add_operation


@dataclass(frozen=True)
class AffineExpression:
    """`constant` plus a weighted sum of units. `weights` is keyed by the unit's index in the most recent layer."""

    weights: Mapping[int, float] = field(default_factory=dict)
    constant: float = 0.0


def combine_linearly(terms: Iterable[tuple[float, AffineExpression]], constant: float = 0.0) -> AffineExpression:
    """Return `constant` plus the sum of `coefficient * expression` over `terms`."""
    weights: dict[int, float] = defaultdict(float)
    for coefficient, expression in terms:
        constant += coefficient * expression.constant
        for unit_index, weight in expression.weights.items():
            weights[unit_index] += coefficient * weight
    return AffineExpression(weights, constant)


@dataclass(frozen=True)
class SwishBlock:
    """A nonlinear layer and the linear layer after it: z -> V swish(W z + b) (Equation 3)."""

    w: Array
    b: Array
    v: Array


class NetworkBuilder:
    """Each `add_*` method adds Swish units to the current block, and `finish_block` appends its linear layer.

    `scale` is the paper's lambda. The error of a square or product falls as 1 / scale².
    """

    def __init__(self, dimension: int, scale: float) -> None:
        self.inputs = [AffineExpression({axis: 1.0}) for axis in range(dimension)]
        self.blocks: list[SwishBlock] = []
        self._scale = scale
        self._input_width = dimension
        self._preactivations: list[AffineExpression] = []

    def _add_swish_unit(self, x: AffineExpression, weight: float, bias: float = 0.0) -> AffineExpression:
        self._preactivations.append(combine_linearly([(weight, x)], bias))
        return AffineExpression({len(self._preactivations) - 1: 1.0})

    def add_identity(self, x: AffineExpression) -> AffineExpression:
        """x = swish(x) - swish(-x), exactly (Lemma 5.6). A constant needs no units."""
        if not x.weights:
            return x
        variable_part = AffineExpression(x.weights)
        return combine_linearly(((sign, self._add_swish_unit(variable_part, sign)) for sign in (1, -1)), x.constant)

    def add_square(self, x: AffineExpression) -> AffineExpression:
        """x² ≈ 2 scale² (swish(x / scale) + swish(-x / scale)) (Lemma 5.4)."""
        return combine_linearly((2 * self._scale**2, self._add_swish_unit(x, sign / self._scale)) for sign in (1, -1))

    def add_product(self, x: AffineExpression, y: AffineExpression) -> AffineExpression:
        """xy = ((x + y) / 2)² - ((x - y) / 2)² (Lemma 5.5)."""
        half_sum = combine_linearly([(0.5, x), (0.5, y)])
        half_difference = combine_linearly([(0.5, x), (-0.5, y)])
        return combine_linearly([(1, self.add_square(half_sum)), (-1, self.add_square(half_difference))])

    def add_bump(self, x: AffineExpression, tau: float) -> AffineExpression:
        """A function that is about 1 on [-1, 1] and about 0 outside [-2, 2] (Equation 16)."""
        signs_and_shifts = ((1, 2), (-1, 1), (-1, -1), (1, -2))
        return combine_linearly(
            (sign / tau, self._add_swish_unit(x, tau, tau * shift)) for sign, shift in signs_and_shifts
        )

    def finish_block[Key: Hashable](self, outputs: Mapping[Key, AffineExpression]) -> dict[Key, AffineExpression]:
        """Add a linear layer that computes `outputs`, and return them as expressions of that layer's units.

        A linear layer has no bias, so each constant stays in its expression and enters the next block's bias.
        """
        variable_outputs = {key: expression for key, expression in outputs.items() if expression.weights}
        self.blocks.append(
            SwishBlock(
                w=_to_dense_matrix(self._preactivations, self._input_width),
                b=np.array([expression.constant for expression in self._preactivations]),
                v=_to_dense_matrix(list(variable_outputs.values()), len(self._preactivations)),
            )
        )
        self._input_width = len(variable_outputs)
        self._preactivations = []
        next_inputs = dict(outputs)
        for unit_index, (key, expression) in enumerate(variable_outputs.items()):
            next_inputs[key] = AffineExpression({unit_index: 1.0}, expression.constant)
        return next_inputs


def _to_dense_matrix(expressions: list[AffineExpression], column_count: int) -> Array:
    matrix = np.zeros((len(expressions), column_count))
    for row, expression in zip(matrix, expressions, strict=True):
        row[list(expression.weights)] = list(expression.weights.values())
    return matrix


def export_blocks(blocks: list[SwishBlock]) -> bytes:
    """Serialize `blocks` as a float64 ONNX model with initializers W1, b1, V1, W2, ..."""
    parameters = [[torch.from_numpy(array) for array in (block.w, block.b, block.v)] for block in blocks]
    tracer = GraphBuilder(parameters[0])
    tracer.initializer_names = {
        id(tensor): f"{symbol}{block_number}"
        for block_number, tensors in enumerate(parameters, 1)
        for symbol, tensor in zip("WbV", tensors, strict=True)
    }
    x = tracer.get_input()
    for w, b, v in parameters:
        x = add_operation(tracer, "linear", x, w, b)
        x = add_operation(tracer, "silu", x)
        x = add_operation(tracer, "linear", x, v)
    return serialize_to_bytes(tracer.build_model(x))
