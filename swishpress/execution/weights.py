"""The parameters of a dense layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from swishpress.graph.constants import Constants
from swishpress.graph.half_precision import cast_half_to_float, cast_saturating, is_half_precision, multiply_matrix
from swishpress.graph.layer import DenseLayer


@dataclass(frozen=True)
class DenseWeights:
    """`x @ factors[0] @ ... + bias`, with one [m, n] factor, or an [m, r] and an [r, n] factor.

    A factor may be in half precision, and weights that are derived from it then keep that type. The bias never is.
    """

    factors: tuple[Tensor, ...]
    bias: Tensor | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.factors[0].shape[0], self.factors[-1].shape[1]

    @property
    def rank(self) -> int | None:
        return self.factors[0].shape[1] if len(self.factors) == 2 else None

    @property
    def weight_count(self) -> int:
        """The number of elements in `factors`."""
        return sum(factor.numel() for factor in self.factors)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.factors] if self.bias is None else [*self.factors, self.bias]

    def replace_tensors(self, tensors: Sequence[Tensor]) -> "DenseWeights":
        """Return weights of the same form, from `tensors` in the order of `self.tensors`."""
        return DenseWeights(tuple(tensors[: len(self.factors)]), None if self.bias is None else tensors[-1])

    def to_matrix(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """Return the [m, n] product of the factors."""
        factors = [factor.to(dtype) for factor in self.factors]
        return factors[0] if self.rank is None else factors[0] @ factors[1]

    def move_to_device(self, device: torch.device) -> "DenseWeights":
        if self.factors[0].device == device:
            return self
        return self.replace_tensors([tensor.to(device) for tensor in self.tensors])

    def cast_half_to_float(self) -> "DenseWeights":
        return DenseWeights(tuple(map(cast_half_to_float, self.factors)), self.bias)

    def merge_factors(self) -> "DenseWeights":
        """Return the same function with a single factor."""
        if self.rank is None:
            return self
        return DenseWeights((cast_saturating(self.to_matrix(), self.factors[0].dtype),), self.bias)

    def select_channels(self, input_indices: Tensor | slice, output_indices: Tensor | slice) -> "DenseWeights":
        """A slice selects all channels."""
        if isinstance(input_indices, slice) and isinstance(output_indices, slice):
            return self
        factors = [self.factors[0][input_indices], *self.factors[1:]]
        factors[-1] = factors[-1][:, output_indices]
        return DenseWeights(tuple(factors), None if self.bias is None else self.bias[output_indices])

    def __call__(self, inputs: Tensor) -> Tensor:
        for factor in self.factors[:-1]:
            inputs = multiply_matrix(inputs, factor)
        if is_half_precision(self.factors[-1]):
            product = multiply_matrix(inputs, self.factors[-1])
            return product if self.bias is None else product + self.bias
        if self.bias is not None and inputs.ndim == 2:
            return torch.addmm(self.bias, inputs, self.factors[-1])
        return torch.nn.functional.linear(inputs, self.factors[-1].T, self.bias)


def load_layer_weights(layer: DenseLayer, constants: Constants, device: torch.device) -> DenseWeights:
    """Read the weights that a file stores for `layer`. On a CPU, the factors are views of the file's initializers."""
    factors = []
    bias = None
    for product in layer.stored_products:
        matrix = constants[product.matrix].T if product.is_transposed else constants[product.matrix]
        if product.alpha != 1:
            matrix = product.alpha * cast_half_to_float(matrix)
        product_bias = None
        if product.bias is not None:
            product_bias = product.beta * constants[product.bias].reshape(-1).expand(matrix.shape[1])
        # A bias between two factors is folded through the second factor.
        bias = product_bias if bias is None else DenseWeights((matrix,), product_bias)(bias)
        factors.append(matrix.to(device))
    return DenseWeights(tuple(factors), None if bias is None else bias.to(device))
