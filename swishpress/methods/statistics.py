"""The calibration statistics of one layer, computed once and shared by all methods."""

from functools import cached_property

from torch import Tensor

from swishpress.methods.calibration import Calibration, LayerInputs
from swishpress.methods.linear_algebra import replace_non_finite


class LayerStatistics:
    """Each statistic is computed on first use. See `calibration` for W, R and G.

    With `use_sketch`, R is a random sketch for a layer that is wider than `CalibrationConfig.sketch_width`.
    """

    def __init__(self, calibration: Calibration, layer_index: int, *, use_sketch: bool = True) -> None:
        self._calibration = calibration
        self._sketch_width = calibration.config.sketch_width if use_sketch else None
        self.layer_index = layer_index
        self.layer = calibration.student.model.layers[layer_index]
        self.weights = calibration.student.weights[layer_index].cast_half_to_float()

    @property
    def inputs(self) -> LayerInputs:
        return self._calibration.get_inputs(self.layer.key)

    @property
    def input_covariance(self) -> Tensor:
        return self._calibration.get_input_covariance(self.layer.key)

    @cached_property
    def scaled_sensitivity(self) -> tuple[Tensor, float]:
        """W R / scale, and the scale. Row i is the effect of input i on the loss."""
        root, scale = self._calibration.compute_sensitivity_root(self.layer.key, sketch_width=self._sketch_width)
        return self.weights.to_matrix(root.dtype) @ root, scale

    def compute_factor_gradients(self, factor_index: int) -> Tensor:
        """Return the probe's gradients by the outputs of one factor."""
        factors = self.weights.factors
        gradients = replace_non_finite(self._calibration.output_gradients[self.layer.key].to(factors[0]))
        return gradients if factor_index == len(factors) - 1 else gradients @ factors[-1].T
