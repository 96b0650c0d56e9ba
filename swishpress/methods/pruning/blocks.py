"""Depth pruning: replace a residual block with its mean output."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from swishpress.graph.analysis.blocks import ResidualBlock
from swishpress.methods.calibration import Calibration
from swishpress.methods.method import Allocation, CompressionMethod, CompressionPlan, ErrorCurve, ErrorCurves
from swishpress.methods.statistics import LayerStatistics


class BlockPruning(CompressionMethod):
    """Each unit is a `ResidualBlock`. Removing it adds the variance of its output, weighted by the loss's
    sensitivity.
    """

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._blocks_by_last_layer = {block.last_layer: block for block in calibration.student.interpreter.blocks}
        # None for a block whose last layer has no bias.
        self._mean_outputs: dict[ResidualBlock, Tensor | None] = {}

    def compute_error_curves(self, statistics: LayerStatistics) -> ErrorCurves:
        block = self._blocks_by_last_layer.get(statistics.layer_index)
        if block is None or not set(block.layers).issubset(self._calibration.calibrated_indices):
            return {}
        mean_output = None
        if statistics.layer.has_bias:
            mean_output = statistics.weights(statistics.inputs.compute_mean(statistics.inputs.vectors))
            if block.gain is not None:
                mean_output = mean_output * block.gain.to(mean_output)
        self._mean_outputs[block] = mean_output
        sensitivity, scale = statistics.scaled_sensitivity
        error = (sensitivity * (statistics.input_covariance.to(sensitivity) @ sensitivity)).sum().item() * scale**2
        return {block: ErrorCurve(np.array([0, 1]), np.array([error, 0]))}

    def filter_error_curves(self, curves: ErrorCurves) -> ErrorCurves:
        """Keep the most important block, since some dense layer must remain."""
        required_block = max(self._mean_outputs, key=lambda block: curves[block].errors[0], default=None)
        return {unit: curve for unit, curve in curves.items() if unit is not required_block}

    def apply_allocation(self, allocation: Allocation, plan: CompressionPlan) -> CompressionPlan:
        removed_blocks = {block: mean for block, mean in self._mean_outputs.items() if allocation.get(block) == 0}
        return replace(plan, structure=replace(plan.structure, removed_blocks=removed_blocks))
