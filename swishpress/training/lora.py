"""Train a large layer through a low-rank update: LoRA (Hu et al., 2022).

Training the full matrix would take ten times its memory, and most of a step's time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from swishpress.execution.weights import DenseWeights
from swishpress.graph.half_precision import cast_half_to_float, multiply_matrix


@dataclass(frozen=True)
class LoraConfig:
    # The rank of the update, as a fraction of the matrix's full rank.
    rank_fraction: float = 1 / 8
    min_rank: int = 8
    max_rank: int = 64


CONFIG = LoraConfig()


@dataclass(frozen=True)
class LoraAdapter:
    """Adds the product of two parameter matrices to the last factor of `base`, and one more row to its bias.

    The update reads that factor's inputs minus `input_center`, in units of `input_scales`. Its outputs are in units
    of `output_scale`.
    """

    base: DenseWeights
    input_center: Tensor
    input_scales: Tensor
    output_scale: Tensor

    def to_parameters(self, weights: DenseWeights) -> list[Tensor]:
        """Return initial parameters, whose update is zero."""
        input_size, output_size = weights.factors[-1].shape
        rank = int(CONFIG.rank_fraction * min(input_size, output_size))
        rank = min(max(rank, CONFIG.min_rank), CONFIG.max_rank)
        generator = torch.Generator().manual_seed(input_size)
        down = torch.randn(input_size, rank, generator=generator).to(self.input_scales) / input_size**0.5
        row_count = rank if weights.bias is None else rank + 1
        return [down, down.new_zeros(row_count, output_size)]

    def to_function(self, parameters: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
        """Return the updated layer, without forming its matrix."""
        update = self._compute_update(parameters)

        def apply_layer(inputs: Tensor) -> Tensor:
            if self.base.rank is not None:
                inputs = multiply_matrix(inputs, self.base.factors[0])
            return multiply_matrix(inputs, self.base.factors[-1]) + update(inputs)

        return apply_layer

    def to_weights(self, parameters: Sequence[Tensor]) -> DenseWeights:
        """Merge the update into the base weights."""
        update = self._compute_update(parameters)
        *leading_factors, last_factor = self.base.factors
        merged = cast_half_to_float(last_factor).addmm(*update.factors).to(last_factor)
        return DenseWeights((*leading_factors, merged), update.bias)

    def _compute_update(self, parameters: Sequence[Tensor]) -> DenseWeights:
        """Return the factors of the update, with the layer's whole new bias."""
        down = parameters[0].to(self.input_scales) / self.input_scales[:, None]
        up = parameters[1].to(self.input_scales) * self.output_scale
        if self.base.bias is None:
            return DenseWeights((down, up), None)
        bias = self.base.bias + up[-1] - (self.input_center @ down @ up[:-1]).view(-1)
        return DenseWeights((down, up[:-1]), bias)
