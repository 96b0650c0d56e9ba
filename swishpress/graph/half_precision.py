"""Large float16 and bfloat16 matrices keep their type in memory. All arithmetic on them is in float32.

A matrix is widened only for the duration of one operator, so no more than one is held in float32 at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor


@dataclass(frozen=True)
class HalfPrecisionConfig:
    # A smaller matrix is widened once, when it is loaded. It takes little memory, and its casts would slow a step.
    min_element_count: int = 2**20


CONFIG = HalfPrecisionConfig()
HALF_PRECISION_TYPES = {ir.DataType.FLOAT16: torch.float16, ir.DataType.BFLOAT16: torch.bfloat16}


def is_large_matrix(shape: Sequence[int]) -> bool:
    """Return whether a half-precision tensor of this `shape` keeps its type."""
    return len(shape) == 2 and min(shape) > 1 and math.prod(shape) >= CONFIG.min_element_count


def is_half_precision(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype in HALF_PRECISION_TYPES.values()


def cast_half_to_float(tensor: Tensor) -> Tensor:
    """Convert float16 and bfloat16 to float32, and return any other tensor itself."""
    return tensor.float() if is_half_precision(tensor) else tensor


def cast_saturating(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert `tensor` to the floating-point `dtype`. A value beyond its range becomes its largest, not infinity."""
    max_value = torch.finfo(dtype).max
    return tensor if tensor.dtype == dtype else tensor.to(dtype).clamp_(-max_value, max_value)


def multiply_matrix(inputs: Tensor, matrix: Tensor) -> Tensor:
    """Return `inputs @ matrix`, where `matrix` may be a half-precision constant."""
    if not is_half_precision(matrix) or matrix.ndim != 2 or matrix.requires_grad:
        return inputs @ matrix
    product: Tensor = _HalfPrecisionProduct.apply(inputs, matrix)
    return product


class _HalfPrecisionProduct(torch.autograd.Function):
    """Saves the matrix itself for the backward pass. Autograd would save a float32 copy of every layer's matrix."""

    generate_vmap_rule = True

    @staticmethod
    def forward(inputs: Tensor, matrix: Tensor) -> Tensor:
        device_type = inputs.device.type
        uses_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        return inputs @ (matrix if uses_autocast else matrix.to(inputs.dtype))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, output_gradients: Tensor) -> tuple[Tensor, None]:
        (matrix,) = ctx.saved_tensors
        return output_gradients @ matrix.to(output_gradients.dtype).T, None
