"""Round a matrix to any grid by GPTQ (Frantar et al., 2023), in its LDL form (Chee et al., 2023).

Let H = U D U' be the second moment of the inputs, with U unit upper triangular, and let E = W - Q be the error. The
loss tr(E' H E) is the sum over rows k of D_k |E_k + Σ_{j<k} U_jk E_j|², so row k rounds W_k + Σ_{j<k} U_jk E_j.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from swishpress.execution.quantization import MIN_SCALE, QuantizationGrid, QuantizedMatrix
from swishpress.methods.linear_algebra import compute_damped_cholesky


@dataclass(frozen=True)
class GptqConfig:
    # The damping of the inputs' normalized second moment.
    damping: float = 1e-3
    # Added to it, times the ratio of the matrix's inputs to the calibration vectors.
    small_sample_damping: float = 0.1
    # The rows whose updates are applied in one product.
    block_size: int = 32
    # With more inputs, the factorization costs more time and memory than it is worth.
    max_input_size: int = 8192


CONFIG = GptqConfig()


def round_to_nearest(matrix: Tensor, grid: QuantizationGrid) -> QuantizedMatrix:
    if grid.input_scales is not None:
        matrix = matrix / grid.input_scales[:, None]
    levels = (matrix / grid.expand_scales()).round_().clamp_(grid.spec.min_level, grid.spec.max_level)
    return QuantizedMatrix(grid, levels.to(torch.int8))


def round_by_gptq(matrix: Tensor, grid: QuantizationGrid, inputs: Tensor) -> QuantizedMatrix:
    """Round the rows in order of decreasing input energy. Each compensates for the errors of the rows before it."""
    if not len(inputs) or len(matrix) > CONFIG.max_input_size:
        return round_to_nearest(matrix, grid)
    if grid.input_scales is not None:
        matrix = matrix / grid.input_scales[:, None]
        inputs = inputs * grid.input_scales
    order, root = _factorize_second_moment(inputs)
    feedback = (root / root.diagonal()).T.contiguous()
    # Each row holds its weights until it is rounded, and its error afterwards.
    errors = matrix[order].contiguous()
    scales = grid.scales.float()
    block_indices = (order // (grid.spec.block_size or len(matrix))).tolist()
    levels = torch.empty_like(errors, dtype=torch.int8)
    for start in range(0, len(matrix), CONFIG.block_size):
        stop = min(start + CONFIG.block_size, len(matrix))
        targets = torch.addmm(errors[start:stop], feedback[start:stop, :start], errors[:start])
        for row in range(start, stop):
            target = targets[row - start].addmv_(errors[start:row].T, feedback[row, start:row])
            steps = scales[block_indices[row]]
            errors[row].addcmul_(
                target.div_(steps).round_().clamp_(grid.spec.min_level, grid.spec.max_level), steps, value=-1
            )
        levels[order[start:stop]] = targets.to(torch.int8)
    return QuantizedMatrix(grid, levels)


def estimate_gptq_error_ratio(grid: QuantizationGrid, inputs: Tensor) -> float:
    """Return GPTQ's loss as a fraction of that of rounding to nearest, tr(D) / tr(H), if no level is clipped."""
    if not len(inputs) or inputs.shape[1] > CONFIG.max_input_size:
        return 1
    root = _factorize_second_moment(inputs if grid.input_scales is None else inputs * grid.input_scales)[1].double()
    return float(root.diagonal().square().sum() / root.square().sum())


def compute_damping(inputs: Tensor) -> float:
    vector_count, input_size = inputs.shape
    return CONFIG.damping + CONFIG.small_sample_damping * input_size / vector_count


def _factorize_second_moment(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the order of the rows, and U D^½ in that order.

    Reversing the inputs turns the Cholesky factor of their second moment into an upper one.
    """
    norms, order = inputs.norm(dim=0).clamp(min=MIN_SCALE).sort(descending=True, stable=True)
    normalized = inputs[:, order.flip(0)].div_(norms.flip(0))
    moment = normalized.T @ normalized
    moment.diagonal().fill_(1)
    return order, compute_damped_cholesky(moment, compute_damping(inputs)).flip(0, 1) * norms[:, None]
