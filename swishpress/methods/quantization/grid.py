"""Choose the steps on which a matrix is rounded, and estimate the loss that the rounding adds.

For a matrix W [m, n] with inputs x, rounding W[i, j] with the step s adds E[x_i²] s² G_j / 12 to the loss, where G_j
is the sensitivity of output j. Dividing row i by r_i, and multiplying x_i by it, moves precision to the rows with
large inputs (AWQ, Lin et al., 2024), and shrinks outlying activations (SmoothQuant, Xiao et al., 2023).
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from swishpress.execution.quantization import MAX_ACTIVATION_LEVEL, MIN_SCALE, QuantizationGrid
from swishpress.methods.linear_algebra import EPSILON
from swishpress.targets.quantization_spec import INT8_WEIGHT_ONLY, QuantizationSpec, WeightFormat


@dataclass(frozen=True)
class GridConfig:
    # Input scales that are applied in each call cost a pass over the activations. They must reduce the error to under
    # this fraction: with quantized activations,
    max_dynamic_error_ratio: float = 0.5
    # and with blockwise weights.
    max_blockwise_error_ratio: float = 0.8
    # The size of the nodes that apply input scales.
    input_scale_node_bytes: int = 130
    # For input scales, each input counts as contributing at least this fraction of the median contribution, so that an
    # input that the calibration rows lack keeps its weights.
    min_relative_contribution: float = 0.25
    # Input scales are tried with each of these powers of the contributions. A higher one leaves the activations less
    # to round, and the weights more.
    contribution_exponents: tuple[float, ...] = (0, 0.25, 0.5)
    # With 4 bits, each block's scale is tried at these multiples of the one that fits its largest weight.
    scale_factors: tuple[float, ...] = (1.1, 1.0, 0.93, 0.86, 0.78, 0.68)
    # The weights for which they are tried at once.
    chunk_size: int = 2**18


CONFIG = GridConfig()
# The variance of the rounding error, for a step of 1.
_ROUNDING_VARIANCE = 1 / 12
_FLOAT16 = torch.finfo(torch.float16)
_MIN_FLOAT16_SUBNORMAL = 2.0**-24


@dataclass(frozen=True)
class MatrixStatistics:
    """A float32 `matrix` [m, n], and its `inputs` [N, m] on the calibration rows."""

    matrix: Tensor
    inputs: Tensor

    @cached_property
    def input_energies(self) -> Tensor:
        """E[x_i²], in float64."""
        return self.inputs.square().sum(0).double() / max(1, len(self.inputs))

    @cached_property
    def relative_sensitivities(self) -> Tensor:
        """The sensitivities under which each output's relative error counts equally."""
        scale = self.input_energies.max() + EPSILON
        output_energies = ((self.input_energies / scale).float() @ self.matrix.square()).double() * scale
        return torch.where(output_energies > 0, 1 / output_energies, 0)

    @cached_property
    def input_scale_choices(self) -> list[Tensor | None]:
        """No scales, those that equalize the rows' largest weights, and those that also account for the inputs."""
        row_magnitudes = _replace_zeros(self.matrix.abs().amax(1).double())
        contributions = self.input_energies.sqrt() * row_magnitudes
        min_contribution = CONFIG.min_relative_contribution * _replace_zeros(contributions).median()
        contributions = contributions.clamp(min=min_contribution)
        choices = (row_magnitudes / contributions**exponent for exponent in CONFIG.contribution_exponents)
        return [None, *map(_store_input_scales, choices)]


def select_grid(statistics: MatrixStatistics, spec: QuantizationSpec) -> QuantizationGrid:
    """Return the grid with the lowest error for what its scales cost. It needs no gradients."""
    if spec.has_single_scale:
        return fit_grid(statistics.matrix, spec)
    grids = []
    for input_scales in statistics.input_scale_choices:
        grid = fit_grid(statistics.matrix, spec, input_scales)
        grids.append(grid)
        if spec == INT8_WEIGHT_ONLY:
            grids.append(QuantizationGrid(spec, grid.scales.amax(1, keepdim=True), input_scales))

    def compute_penalized_error(grid: QuantizationGrid) -> float:
        """One more bit for each weight would divide the error by 4, which is the price of the scales' bits."""
        error = estimate_grid_error(statistics, grid, statistics.relative_sensitivities)
        scale_bytes = grid.scales.nbytes
        if grid.input_scales is not None:
            scale_bytes += grid.input_scales.nbytes + CONFIG.input_scale_node_bytes
            if spec.weight_format is WeightFormat.DYNAMIC:
                error /= CONFIG.max_dynamic_error_ratio
            elif spec.weight_format is WeightFormat.BLOCKWISE:
                error /= CONFIG.max_blockwise_error_ratio
        return float(error * 4.0 ** (8 * scale_bytes / statistics.matrix.numel()))

    return min(grids, key=compute_penalized_error)


def fit_grid(matrix: Tensor, spec: QuantizationSpec, input_scales: Tensor | None = None) -> QuantizationGrid:
    """Return the grid whose outermost level is the largest weight of each block or column."""
    if input_scales is not None:
        matrix = matrix / input_scales[:, None]
    blocks = _split_blocks(matrix, spec)
    minimum = blocks.amin(1)
    maximum = blocks.amax(1)
    scales = maximum.maximum(-minimum) / -spec.min_level
    if -spec.min_level > spec.max_level:
        # The sign puts the largest weight on the side that has one more level.
        scales = torch.where(maximum > -minimum, -scales, scales)
    if spec.has_single_scale:
        scales = scales.amax(1, keepdim=True)
    is_in_range = _FLOAT16.tiny <= scales.abs().max() <= _FLOAT16.max / max(CONFIG.scale_factors)
    return QuantizationGrid(spec, _store_scales(scales, torch.float16 if is_in_range else torch.float32), input_scales)


def refine_grid(matrix: Tensor, grid: QuantizationGrid, input_energies: Tensor) -> QuantizationGrid:
    """With 4 bits, clipping a block's largest weight may cost less than its coarse step. The size is unchanged."""
    spec = grid.spec
    if spec.weight_bits != 4:
        return grid
    if grid.input_scales is not None:
        matrix = matrix / grid.input_scales[:, None]
        input_energies = input_energies * grid.input_scales.double().square()
    relative_energies = (input_energies / (input_energies.mean() + EPSILON)).float()
    energy_blocks = _split_blocks(relative_energies[:, None], spec).transpose(1, 2)

    def refine_columns(columns: Tensor, scales: Tensor) -> Tensor:
        blocks = _split_blocks(columns.contiguous(), spec) / scales[:, None]
        errors = []
        for factor in CONFIG.scale_factors:
            levels = (blocks / factor).round_().clamp_(spec.min_level, spec.max_level)
            errors.append(energy_blocks @ levels.mul_(factor).sub_(blocks).square_())
        return scales * blocks.new_tensor(CONFIG.scale_factors)[torch.cat(errors, 1).min(1).indices]

    column_count = max(1, CONFIG.chunk_size // len(matrix))
    chunks = zip(matrix.split(column_count, 1), grid.scales.float().split(column_count, 1), strict=True)
    scales = torch.cat([refine_columns(*chunk) for chunk in chunks], 1)
    return QuantizationGrid(spec, _store_scales(scales, grid.scales.dtype), grid.input_scales)


def estimate_grid_error(statistics: MatrixStatistics, grid: QuantizationGrid, output_sensitivities: Tensor) -> float:
    """Return the loss from rounding to nearest, which GPTQ reduces. `output_sensitivities` is in float64."""
    energies = statistics.input_energies
    input_scales = torch.ones_like(energies) if grid.input_scales is None else grid.input_scales.double()
    block_energies = _split_blocks((energies * input_scales.square())[:, None], grid.spec).sum((1, 2))
    error = ((block_energies @ grid.scales.double().square()) * output_sensitivities).sum()
    if grid.spec.weight_format is WeightFormat.DYNAMIC and len(statistics.inputs):
        steps = (statistics.inputs * input_scales.float()).abs_().amax(1).double() / MAX_ACTIVATION_LEVEL
        scale = output_sensitivities.max() + EPSILON
        input_sensitivities = (statistics.matrix.square() @ (output_sensitivities / scale).float()).double() * scale
        error = error + steps.square().mean() * (input_sensitivities / input_scales.square()).sum()
    return float(error) * _ROUNDING_VARIANCE


def _split_blocks(matrix: Tensor, spec: QuantizationSpec) -> Tensor:
    """Reshape [m, n] to [blocks, block size, n]. Without a block size, there is one block."""
    return torch.unflatten(matrix, 0, (-1, spec.block_size or len(matrix)))


def _store_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert `scales` to `dtype`. None becomes 0, and subnormals are rounded up, so that no weight is clipped."""
    magnitudes = scales.abs().clamp(min=MIN_SCALE)
    if dtype == torch.float16:
        magnitudes = (magnitudes / _MIN_FLOAT16_SUBNORMAL).ceil() * _MIN_FLOAT16_SUBNORMAL
    return magnitudes.copysign(scales).to(dtype)


def _store_input_scales(input_scales: Tensor) -> Tensor:
    """Normalize to a median of 1, and convert to float16 if all are within its normal range."""
    input_scales = (input_scales / input_scales.median()).clamp(MIN_SCALE**0.5, MIN_SCALE**-0.5)
    is_in_range = input_scales.min() >= _FLOAT16.tiny and input_scales.max() <= _FLOAT16.max
    return input_scales.to(torch.float16 if is_in_range else torch.float32)


def _replace_zeros(values: Tensor) -> Tensor:
    """Replace the zeros of a non-negative vector with the median of its other elements, or with 1."""
    return values.where(values > 0, values.where(values > 0, torch.nan).nanmedian().nan_to_num(1))
