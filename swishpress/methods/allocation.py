"""Choose a size for every unit: greedily, by the error that each reduction adds for the cost that it saves."""

import heapq
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from swishpress.graph.analysis.blocks import ResidualBlock
from swishpress.graph.analysis.channels import ChannelGroup
from swishpress.graph.analysis.embeddings import EmbeddingTable
from swishpress.graph.dependencies import is_op
from swishpress.graph.layer import DenseLayer
from swishpress.graph.signature import Array
from swishpress.methods.linear_algebra import EPSILON
from swishpress.methods.method import Allocation, CompressibleUnit, ErrorCurve, LayerBitWidth, LayerRank
from swishpress.targets.cost_model import CostModel, Sizes


@dataclass(frozen=True)
class AllocationConfig:
    # A reduction gets credit for savings down to this fraction of the initial cost below the target.
    overshoot_fraction: float = 0.02
    # Pairs of a count and a slack. A unit with more smaller sizes than the count takes the smallest size whose
    # error per cost is within the slack of the best, which saves iterations.
    slack_by_size_count: tuple[tuple[int, float], ...] = ((128, 0.5), (48, 0.1))
    # The standard deviation of the logarithm of the random weight of each unit's errors.
    error_weight_sigma: float = 0.5


CONFIG = AllocationConfig()


class _Reduction(NamedTuple):
    """Moving unit number `unit_index` to entry `size_index` of its curve. Ordered by `error_per_cost` first."""

    error_per_cost: float
    unit_index: int
    size_index: int
    saved_cost: float


class _UnitCosts:
    """The cost of layers, as a function of the sizes of the units that they belong to."""

    def __init__(self, layers: Sequence[DenseLayer], cost_model: CostModel, units: Sequence[CompressibleUnit]) -> None:
        self._layers = layers
        self._cost_model = cost_model
        all_channels = [unit for unit in units if isinstance(unit, ChannelGroup)]
        self.input_channels = {index: channels for channels in all_channels for index in channels.consumers}
        self._output_channels = {index: channels for channels in all_channels for index in channels.producers}
        self._blocks = {index: unit for unit in units if isinstance(unit, ResidualBlock) for index in unit.layers}

    def estimate_total_cost(self, sizes: Mapping[CompressibleUnit, int]) -> float:
        table_cost = sum(self.estimate_cost(sizes, unit) for unit in sizes if isinstance(unit, EmbeddingTable))
        return float(table_cost + sum(self._estimate_layer_cost(sizes, index) for index in range(len(self._layers))))

    def estimate_cost(self, sizes: Mapping[CompressibleUnit, Sizes], unit: CompressibleUnit) -> Array:
        """Return the cost of the matrices that `unit` affects. One of the `sizes` may be an array of alternatives."""
        if isinstance(unit, EmbeddingTable):
            return np.asarray(sizes[unit])
        return np.asarray(sum(self._estimate_layer_cost(sizes, index) for index in _list_affected_layers(unit)))

    def _estimate_layer_cost(self, sizes: Mapping[CompressibleUnit, Sizes], index: int) -> Array:
        layer = self._layers[index]
        input_size: Sizes = layer.shape[0]
        output_size: Sizes = layer.shape[1]
        use_count: Sizes = self._cost_model.count_uses(layer)
        inputs = self.input_channels.get(index)
        if inputs:
            input_size = sizes[inputs] * inputs.group_size
        if outputs := self._output_channels.get(index):
            output_size -= (outputs.width - sizes[outputs]) * outputs.group_size * outputs.producers[index]
        if block := self._blocks.get(index):
            use_count = use_count * sizes[block]
        rank = sizes.get(LayerRank(index), layer.rank)
        weight_bits = sizes.get(LayerBitWidth(index), 0)
        cost = use_count * self._cost_model.estimate_layer_cost(input_size, output_size, rank, weight_bits)
        if inputs and not inputs.producers:
            gather_cost = self._cost_model.gather_cost * input_size + self._cost_model.product_cost
            cost = cost + np.where(input_size < layer.shape[0], gather_cost, 0)
        return np.asarray(cost)


class _GreedySearch:
    """The state of one allocation."""

    def __init__(
        self,
        layers: Sequence[DenseLayer],
        cost_model: CostModel,
        curves: Mapping[CompressibleUnit, ErrorCurve],
        cost_fraction: float,
        error_weights: Mapping[CompressibleUnit, float],
    ) -> None:
        self._layers = layers
        self._cost_model = cost_model
        self._curves = curves
        self._cost_fraction = cost_fraction
        self._error_weights = error_weights
        self._units = list(curves)
        self._unit_costs = _UnitCosts(layers, cost_model, self._units)
        self._size_indices = {unit: len(curve.sizes) - 1 for unit, curve in curves.items()}
        self._sizes = {unit: int(curve.sizes[-1]) for unit, curve in curves.items()}
        self._initial_cost = self._unit_costs.estimate_total_cost(self._sizes)
        self._target_cost = cost_fraction * self._initial_cost
        self._cost = self._initial_cost

    def run_search(self, error_budget: float) -> Allocation | None:
        queue = self._rank_reductions()
        total_error = 0.0
        while queue and np.isfinite(queue[0].error_per_cost):
            # A reduction only makes the others less attractive, so each is recomputed when it reaches the front.
            reduction = self._find_best_reduction(queue[0].unit_index)
            if reduction != queue[0]:
                heapq.heapreplace(queue, reduction)
                continue
            unit = self._units[reduction.unit_index]
            total_error += self._compute_added_errors(unit)[reduction.size_index]
            was_within_target = self._cost <= self._target_cost
            if was_within_target and total_error > error_budget:
                break
            self._size_indices[unit] = reduction.size_index
            self._sizes[unit] = int(self._curves[unit].sizes[reduction.size_index])
            self._cost -= reduction.saved_cost
            if not was_within_target and self._cost <= self._target_cost:
                # From here on, savings count in full.
                queue = self._rank_reductions()
        return self._sizes if self._cost < self._initial_cost else None

    def _rank_reductions(self) -> list[_Reduction]:
        return sorted(map(self._find_best_reduction, range(len(self._units))))

    def _get_current_error(self, unit: CompressibleUnit) -> float:
        return float(self._curves[unit].errors[self._size_indices[unit]])

    def _compute_added_errors(self, unit: CompressibleUnit) -> Array:
        """Removing a block loses only the fraction of its effect that the reductions inside it have left."""
        errors = self._curves[unit].errors
        added_errors = errors - self._get_current_error(unit)
        if isinstance(unit, ResidualBlock):
            inner_units = [self._unit_costs.input_channels.get(unit.last_layer), *map(LayerRank, unit.layers)]
            inner_errors = np.array(
                [self._get_current_error(inner) for inner in inner_units if inner and inner in self._curves]
            )
            added_errors = added_errors * (1 - inner_errors / (errors[0] + EPSILON)).clip(0).prod()
        return added_errors

    def _find_best_reduction(self, unit_index: int) -> _Reduction:
        unit = self._units[unit_index]
        size_count = self._size_indices[unit]
        smaller_sizes = self._curves[unit].sizes[:size_count]
        alternatives = ChainMap[CompressibleUnit, Sizes]({unit: smaller_sizes}, self._sizes)  # type: ignore[arg-type]
        current_cost = self._unit_costs.estimate_cost(self._sizes, unit)
        savings = current_cost - self._unit_costs.estimate_cost(alternatives, unit)
        credited_savings = savings
        if self._cost > self._target_cost:
            lowest_useful_cost = (self._cost_fraction - CONFIG.overshoot_fraction) * self._initial_cost
            credited_savings = np.minimum(savings, self._cost - lowest_useful_cost)
        added_errors = self._compute_added_errors(unit)[:size_count] + EPSILON
        ratios = self._error_weights.get(unit, 1) * added_errors / credited_savings.clip(1e-9)
        ratios[(savings <= 0) | (smaller_sizes > self._get_max_size(unit))] = np.inf
        best_ratio = ratios.min(initial=np.inf)
        if not np.isfinite(best_ratio):
            return _Reduction(np.inf, unit_index, size_count, 0)
        size_index = int(np.argmax(ratios <= best_ratio * (1 + self._get_slack(size_count))))
        return _Reduction(ratios[size_index], unit_index, size_index, savings[size_index])

    def _get_max_size(self, unit: CompressibleUnit) -> float:
        """Selecting a first layer's inputs adds a Gather, unless there is one, which limits how many it may keep."""
        if not isinstance(unit, ChannelGroup) or unit.producers:
            return np.inf
        has_gather = is_op(self._layers[min(unit.consumers)].uses[0].input.producer(), "Gather")
        return np.inf if has_gather else self._cost_model.get_max_gathered_inputs(self._target_cost)

    def _get_slack(self, size_count: int) -> float:
        """A small total reduction gets less slack, since a few units would otherwise take all of it."""
        slack = next((slack for count, slack in CONFIG.slack_by_size_count if size_count > count), 0)
        total_reduction = max(1 - self._cost_fraction, 1 - self._cost / self._initial_cost)
        return min(slack, total_reduction**2 / 2)


def allocate_sizes(
    layers: Sequence[DenseLayer],
    cost_model: CostModel,
    curves: Mapping[CompressibleUnit, ErrorCurve],
    cost_fraction: float,
    error_budget: float = 0.0,
    rng: np.random.Generator | None = None,
) -> Allocation | None:
    """Reduce the cost to `cost_fraction` of itself, and further while the total error is within `error_budget`.

    The errors are estimates, so with `rng` each unit's errors get a random weight, to vary the result.
    Returns None if no cost can be saved.
    """
    error_weights = {unit: rng.lognormal(0, CONFIG.error_weight_sigma) for unit in curves} if rng else {}
    return _GreedySearch(layers, cost_model, curves, cost_fraction, error_weights).run_search(error_budget)


def estimate_initial_cost(
    layers: Sequence[DenseLayer], cost_model: CostModel, curves: Mapping[CompressibleUnit, ErrorCurve]
) -> float:
    """Return the cost with every unit at its current size."""
    sizes = {unit: int(curve.sizes[-1]) for unit, curve in curves.items()}
    return _UnitCosts(layers, cost_model, list(curves)).estimate_total_cost(sizes)


def _list_affected_layers(unit: LayerRank | ChannelGroup | ResidualBlock | LayerBitWidth) -> Sequence[int]:
    if isinstance(unit, ChannelGroup):
        return sorted({*unit.producers, *unit.consumers})
    return unit.layers if isinstance(unit, ResidualBlock) else [unit.layer_index]
