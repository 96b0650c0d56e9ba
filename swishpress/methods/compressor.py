"""Run a set of compression methods on one calibrated student: error curves, allocation, and the resulting student."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from swishpress.execution.student import Student
from swishpress.execution.weights import DenseWeights
from swishpress.graph.analysis.channels import find_removable_layers
from swishpress.graph.analysis.embeddings import EmbeddingTable
from swishpress.graph.restructuring import StructuralChanges
from swishpress.methods.allocation import allocate_sizes, estimate_initial_cost
from swishpress.methods.calibration import Calibration
from swishpress.methods.factorization import Factorizer
from swishpress.methods.low_rank import LowRankFactorization
from swishpress.methods.method import Allocation, CompressionMethod, CompressionPlan, ErrorCurves, LayerBitWidth
from swishpress.methods.pruning.blocks import BlockPruning
from swishpress.methods.pruning.channels import ChannelPruning, map_kept_indices, select_kept_weights
from swishpress.methods.pruning.layers import bypass_layer
from swishpress.methods.quantization.bit_widths import BitWidthSelection
from swishpress.methods.reconstruction import LayerTargets, reconstruct_layers
from swishpress.methods.statistics import LayerStatistics
from swishpress.targets.cost_model import CostModel


class Compressor:
    """Combines `methods` under one allocator. The curves are computed once, and serve any number of allocations."""

    def __init__(self, calibration: Calibration, cost_model: CostModel, methods: Sequence[CompressionMethod]) -> None:
        self._calibration = calibration
        self._cost_model = cost_model
        self._methods = methods

    @cached_property
    def error_curves(self) -> ErrorCurves:
        curves: ErrorCurves = {}
        for layer_index in self._calibration.calibrated_indices:
            statistics = LayerStatistics(self._calibration, layer_index)
            for method in self._methods:
                curves |= method.compute_error_curves(statistics)
        for method in self._methods:
            curves = method.filter_error_curves(curves)
        return curves

    @cached_property
    def initial_cost(self) -> float:
        """The cost of which `allocate_sizes` keeps a fraction."""
        return estimate_initial_cost(self._calibration.student.model.layers, self._cost_model, self.error_curves)

    def allocate_sizes(
        self, cost_fraction: float, error_budget: float = 0.0, rng: np.random.Generator | None = None
    ) -> Allocation | None:
        """See `allocation.allocate_sizes`."""
        layers = self._calibration.student.model.layers
        return allocate_sizes(layers, self._cost_model, self.error_curves, cost_fraction, error_budget, rng)

    def build_plan(self, allocation: Allocation) -> CompressionPlan:
        plan = CompressionPlan()
        for method in self._methods:
            plan = method.apply_allocation(allocation, plan)
        return plan


class BitWidthAllocator(Compressor):
    """Derives cheaper students by choosing formats alone."""

    def __init__(self, calibration: Calibration, bit_widths: BitWidthSelection) -> None:
        self._bit_widths = bit_widths
        super().__init__(calibration, bit_widths.resolver.cost_model, [bit_widths])

    def apply_allocation(self, allocation: Allocation) -> Student:
        return self._bit_widths.assign_formats(self._calibration.student, self.build_plan(allocation))


class Pruner(Compressor):
    """Derives cheaper students by reducing ranks, widths and depth, and with `bit_widths` their formats too.

    Without `bit_widths`, each matrix is assumed to take the cheapest format of `cost_model` afterwards.
    """

    def __init__(
        self, calibration: Calibration, cost_model: CostModel, bit_widths: BitWidthSelection | None = None
    ) -> None:
        self._student = calibration.student
        self._bit_widths = bit_widths
        self.factorizer = Factorizer(calibration)
        self._channel_pruning = ChannelPruning(calibration, cost_model)
        methods = [LowRankFactorization(self.factorizer, cost_model), BlockPruning(calibration), self._channel_pruning]
        super().__init__(calibration, cost_model, [*methods, bit_widths] if bit_widths else methods)

    def apply_allocation(self, allocation: Allocation, *, reconstruct: bool = True) -> Student:
        """Without `reconstruct`, the result is offloaded, and is suitable only for measuring its cost."""
        plan = self.build_plan(allocation)
        is_pruned = any(
            size < self.error_curves[unit].sizes[-1]
            for unit, size in allocation.items()
            if not isinstance(unit, LayerBitWidth | EmbeddingTable)
        )
        student = self.apply_plan(plan, reconstruct=reconstruct) if is_pruned else self._student
        return self._bit_widths.assign_formats(student, plan) if self._bit_widths else student.replace_formats({})

    def apply_plan(self, plan: CompressionPlan, *, reconstruct: bool = True) -> Student:
        """Apply the structure and the ranks of `plan`, but not its formats."""
        input_indices, output_indices = map_kept_indices(self._student, plan.structure.kept_channels)
        weights = select_kept_weights(self._student, input_indices, output_indices)
        # A removed block's constant is added to channels that may be narrowed too.
        removed_blocks = {}
        for block, mean_output in plan.structure.removed_blocks.items():
            indices = output_indices.get(self._student.model.layers[block.last_layer].key)
            removed_blocks[block] = mean_output if mean_output is None or indices is None else mean_output[indices]
        structure = replace(plan.structure, removed_blocks=removed_blocks)
        targets = LayerTargets(plan.ranks, input_indices, output_indices)
        return self._build_student(structure, weights, targets, reconstruct=reconstruct)

    @cached_property
    def removable_layers(self) -> dict[int, int]:
        """Maps the index of each layer that `remove_layer` accepts to the index of its successor."""
        model = self._student.model
        interpreter = self._student.interpreter
        # The first check avoids a calibration pass for a model that has no such layer.
        if interpreter.layers_only or not find_removable_layers(model, interpreter.channels):
            return {}
        prunable = [
            channels for channels in self._channel_pruning.prunable_channels if channels in interpreter.channels
        ]
        return find_removable_layers(model, prunable)

    def remove_layer(self, layer_index: int) -> Student:
        """Remove an inner layer of a plain chain. Its successor takes over its input, and is fitted from zero.

        This has no error curve, since the successor's refit determines the error. The caller measures the result.
        """
        structure, weights = bypass_layer(self._student, layer_index, self.removable_layers[layer_index])
        return self._build_student(structure, weights, LayerTargets({}), reconstruct=True)

    def remove_first_layer(self) -> Student | None:
        return self.remove_layer(min(self.removable_layers)) if self.removable_layers else None

    def _build_student(
        self, structure: StructuralChanges, weights: list[DenseWeights], targets: LayerTargets, *, reconstruct: bool
    ) -> Student:
        ranks: dict[str, int | None] = {}
        for layer, layer_weights in zip(self._student.model.layers, weights, strict=True):
            rank = targets.ranks.get(layer.key, layer_weights.rank)
            is_cheaper = rank and self._cost_model.is_factorization_cheaper(*layer_weights.shape, rank)
            ranks[layer.key] = rank if is_cheaper else None
        # After narrowing, an earlier factorization may no longer be a bottleneck, so each layer is factorized anew.
        pruned = self._student.restructure_graph(structure, [entry.merge_factors() for entry in weights])
        if reconstruct:
            return reconstruct_layers(self.factorizer, replace(targets, ranks=ranks), pruned)
        pairs = zip(pruned.model.layers, pruned.weights, strict=True)
        sliced = pruned.replace_weights([_slice_to_rank(entry, ranks[layer.key]) for layer, entry in pairs])
        return sliced.offload_weights(self._student)


def _slice_to_rank(weights: DenseWeights, rank: int | None) -> DenseWeights:
    """Return factors with the shapes of that `rank`, and arbitrary values."""
    if rank is None:
        return weights
    (matrix,) = weights.factors
    return DenseWeights((matrix[:, :rank], matrix[:rank]), weights.bias)
