"""Low-rank factorization, as a method whose unit is each layer's rank."""

from dataclasses import replace

import numpy as np

from swishpress.methods.factorization import Factorizer
from swishpress.methods.method import (
    Allocation,
    CompressionMethod,
    CompressionPlan,
    ErrorCurve,
    ErrorCurves,
    LayerRank,
)
from swishpress.methods.statistics import LayerStatistics
from swishpress.targets.cost_model import CostModel


class LowRankFactorization(CompressionMethod):
    """The plan holds only the ranks. The factors are computed in `reconstruction`, after the other changes."""

    def __init__(self, factorizer: Factorizer, cost_model: CostModel) -> None:
        self._factorizer = factorizer
        self._cost_model = cost_model

    def compute_error_curves(self, statistics: LayerStatistics) -> ErrorCurves:
        config = self._factorizer.calibration.config
        layer = statistics.layer
        if max(layer.shape) > config.max_width:
            return {}
        errors = self._factorizer.compute_rank_errors(statistics).numpy()
        ranks = self._cost_model.list_sizes(layer.rank or min(layer.shape))
        lower_ranks = ranks[:-1]
        if layer.shape[1] > config.sketch_width:
            # A sketch estimates only the first half of its own spectrum well.
            lower_ranks = lower_ranks[lower_ranks <= config.sketch_width // 2]
        curve = ErrorCurve(np.append(lower_ranks, ranks[-1]), np.append(errors[lower_ranks], 0))
        return {LayerRank(statistics.layer_index): curve}

    def apply_allocation(self, allocation: Allocation, plan: CompressionPlan) -> CompressionPlan:
        layers = self._factorizer.calibration.student.model.layers
        ranks = {layers[unit.layer_index].key: rank for unit, rank in allocation.items() if isinstance(unit, LayerRank)}
        return replace(plan, ranks=ranks)
