"""Estimate what a dense layer costs for one row: multiplications, bytes or latency.

An estimate only guides the search. Bytes and latency are measured on the exported file.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from swishpress.graph.analysis.embeddings import EmbeddingTable
from swishpress.graph.layer import DenseLayer
from swishpress.graph.signature import Array
from swishpress.targets.quantization_spec import FLOAT16, UNQUANTIZED, QuantizationSpec

# One size, or an array of alternatives that are evaluated at once.
Sizes = Array | int
# Sizes that are considered besides the multiples of `size_step`.
_SMALL_SIZES = (2, 4, 6, 12)
# Where a blockwise format is allowed, a size of more blocks than this is a whole number of them.
_MIN_BLOCK_COUNT = 4


@dataclass(frozen=True)
class FormatCost:
    """The cost of a matrix in the format `spec`: for each weight, each input, each output, and once."""

    spec: QuantizationSpec
    weight_cost: float
    input_cost: float = 0
    output_cost: float = 0
    fixed_cost: float = 0

    def estimate_cost(self, input_size: Sizes, output_size: Sizes) -> Array:
        """Infinite if the inputs do not fill whole blocks, since OpenVINO does not load a partial block."""
        vector_costs = self.input_cost * input_size + self.output_cost * output_size
        cost = self.weight_cost * input_size * output_size + vector_costs + self.fixed_cost
        return np.where(input_size % self.spec.block_size, np.inf, cost) if self.spec.block_size else np.asarray(cost)


@dataclass(frozen=True)
class CostModel:
    """All costs are in units of one multiplication or one byte. The defaults count multiplications.

    A matrix that is given a bit width takes the cheapest of `formats` that has at least that many bits.

    Attributes:
        vector_width: The number of outputs that a kernel computes at once.
        size_step: Widths and ranks are multiples of this, apart from a few small ones.
        output_cost: The cost of each output, for its bias and activation.
        product_cost: The fixed cost of each matrix product.
        gather_cost: The cost of each input that a Gather selects.
        gather_latency: The latency of each such input, if the model does not count latency itself.
        original_cost: The original's cost, if the model does not count latency.
        formats: Those of a dense layer's matrices. No two have the same bit width.
        lookup_formats: Those of an embedding table that no product reads.
        counts_uses: Whether a matrix costs as much again for each further use.
    """

    vector_width: int = 1
    size_step: int = 1
    output_cost: float = 0
    product_cost: float = 0
    gather_cost: float = 1e-3
    gather_latency: float = 0
    original_cost: float = math.inf
    formats: tuple[FormatCost, ...] = (FormatCost(UNQUANTIZED, 1),)
    lookup_formats: tuple[FormatCost, ...] = (FormatCost(UNQUANTIZED, 0),)
    counts_uses: bool = True

    @property
    def specs(self) -> list[QuantizationSpec]:
        """The formats of matrices and of tables, from the fewest bits up."""
        specs = dict.fromkeys(entry.spec for entry in (*self.formats, *self.lookup_formats))
        return sorted(specs, key=lambda spec: spec.weight_bits)

    @property
    def has_formats(self) -> bool:
        """Whether quantization changes the cost."""
        return self.specs != [UNQUANTIZED]

    def select_formats(self, specs: Collection[QuantizationSpec], min_bits: int = 0) -> "CostModel":
        """Return the model with only those of `specs` that have at least `min_bits`, and `UNQUANTIZED`."""

        def is_selected(entry: FormatCost) -> bool:
            return entry.spec == UNQUANTIZED or (entry.spec in specs and entry.spec.weight_bits >= min_bits)

        return replace(
            self,
            formats=tuple(filter(is_selected, self.formats)),
            lookup_formats=tuple(filter(is_selected, self.lookup_formats)),
        )

    def get_table_cost_model(self, table: EmbeddingTable) -> "CostModel":
        """Return the model for the matrix of `table`. A tied table costs what its output layer does."""
        return self if table.products else CostModel(formats=self.lookup_formats)

    def get_max_gathered_inputs(self, model_cost: float) -> float:
        """Input selection saves multiplications, but adds latency. It may use half of what `model_cost` saves."""
        if not self.gather_latency:
            return math.inf
        return (self.original_cost - model_cost) / 2 / self.gather_latency

    def list_sizes(self, max_size: int) -> Array:
        """Return the widths or ranks to consider, in ascending order and ending with `max_size`."""
        sizes = np.arange(1, max_size + 1)
        block_size = max(entry.spec.block_size or 1 for entry in self.formats)
        steps = np.where(sizes > _MIN_BLOCK_COUNT * block_size, math.lcm(self.size_step, block_size), self.size_step)
        return np.union1d(sizes[(sizes % steps == 0) | np.isin(sizes, _SMALL_SIZES)], [max_size])

    def select_spec(self, input_size: int, output_size: int, weight_bits: int) -> QuantizationSpec:
        """Return the format that a matrix of this shape takes at `weight_bits`."""
        padded_size = self._pad_output_size(output_size)
        eligible = [entry for entry in self.formats if entry.spec.weight_bits >= weight_bits]
        return min(eligible, key=lambda entry: float(entry.estimate_cost(input_size, padded_size))).spec

    def count_uses(self, layer: DenseLayer) -> int:
        return layer.use_count if self.counts_uses else 1

    def estimate_layer_cost(
        self, input_size: Sizes, output_size: Sizes, rank: Sizes | None, weight_bits: Sizes = 0
    ) -> Array:
        """A factorization counts only if it is the cheaper form. By default, the cheapest format is assumed."""
        cost = self.estimate_product_cost(input_size, output_size, weight_bits)
        if rank is not None:
            first_cost = self.estimate_product_cost(input_size, rank, weight_bits)
            last_cost = self.estimate_product_cost(rank, output_size, weight_bits)
            cost = np.minimum(cost, first_cost + last_cost)
        return np.asarray(cost + self.output_cost * output_size)

    def estimate_model_cost(self, layers: Iterable[DenseLayer]) -> float:
        return sum(
            self.count_uses(layer) * float(self.estimate_layer_cost(*layer.shape, layer.rank)) for layer in layers
        )

    def estimate_table_cost(self, table: EmbeddingTable, weight_bits: int, rank: int | None = None) -> float:
        """With a `rank`, the table has that many coefficients for each id, and a basis in float16."""
        width, id_count = table.shape
        cost = self.get_table_cost_model(table).estimate_product_cost(rank or width, id_count, weight_bits)
        return float(cost + self.estimate_product_cost(rank, width, FLOAT16.weight_bits) if rank else cost)

    def is_factorization_cheaper(self, input_size: int, output_size: int, rank: int) -> bool:
        if rank >= min(input_size, output_size):
            return False
        dense_cost = self.estimate_layer_cost(input_size, output_size, None)
        return bool(self.estimate_layer_cost(input_size, output_size, rank) < dense_cost)

    def estimate_product_cost(self, input_size: Sizes, output_size: Sizes, weight_bits: Sizes) -> Array:
        padded_size = self._pad_output_size(output_size)
        cost = np.asarray(np.inf)
        for entry in self.formats:
            format_cost = entry.estimate_cost(input_size, padded_size)
            cost = np.where(entry.spec.weight_bits >= weight_bits, np.minimum(cost, format_cost), cost)
        return np.asarray(cost + self.product_cost)

    def _pad_output_size(self, output_size: Sizes) -> Sizes:
        return -(-output_size // self.vector_width) * self.vector_width
