"""The quantization parameters of a student. The interpreter simulates them, and the exporter writes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from swishpress.graph.layer import DenseLayer
from swishpress.targets.quantization_spec import UNQUANTIZED, QuantizationSpec, WeightFormat

# The largest magnitude in each input vector is mapped to this level.
MAX_ACTIVATION_LEVEL = 127
# The lower bound of every scale, so that a constant tensor causes no division by zero.
MIN_SCALE = 1e-20


class MatrixId(NamedTuple):
    """One factor of the layer with this `key`, or the embedding table with this name."""

    key: str
    factor_index: int = 0


# Stands for every matrix that has no format of its own, such as a convolution's. It can only be stored in float16.
OTHER_MATRICES = MatrixId("")
# The format of each matrix. One that is absent is unquantized.
Formats = Mapping[MatrixId, QuantizationSpec]


def list_matrix_shapes(layer: DenseLayer) -> dict[MatrixId, tuple[int, int]]:
    input_size, output_size = layer.shape
    if layer.rank is None:
        return {MatrixId(layer.key): layer.shape}
    return {MatrixId(layer.key, 0): (input_size, layer.rank), MatrixId(layer.key, 1): (layer.rank, output_size)}


def find_lowest_spec(formats: Formats) -> QuantizationSpec:
    """Return the format with the fewest bits, without a rank."""
    return replace(min(formats.values(), key=lambda spec: spec.weight_bits, default=UNQUANTIZED), rank=None)


@dataclass(frozen=True)
class QuantizationGrid:
    """The step between the levels of each weight of a matrix [m, n]: `input_scales[i] * scales[block of i, j]`.

    Both tensors are in the type that the file stores.

    Attributes:
        scales: [blocks, n], or [1, n] without blocks, or [1, 1] for the whole matrix.
        input_scales: [m], or None for ones. The product multiplies its inputs by them.
    """

    spec: QuantizationSpec
    scales: Tensor
    input_scales: Tensor | None = None

    def expand_scales(self) -> Tensor:
        """Return `scales` in float32, in a shape that broadcasts against the matrix."""
        scales = self.scales.float()
        return scales.repeat_interleave(self.spec.block_size, 0) if self.spec.block_size else scales


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix as INT8 `levels` on a `grid`. An embedding table is held transposed, with a column for each id.

    If the format has a rank, a column holds the coefficients of the rows of `basis` [rank, width].
    """

    grid: QuantizationGrid
    levels: Tensor
    basis: Tensor | None = None

    def dequantize_matrix(self) -> Tensor:
        matrix = self.levels * self.grid.expand_scales()
        if self.grid.input_scales is not None:
            matrix = matrix * self.grid.input_scales[:, None]
        return matrix if self.basis is None else self.basis.T @ matrix

    def __call__(self, inputs: Tensor) -> Tensor:
        """Simulate the product in floating point."""
        if self.grid.input_scales is not None:
            inputs = inputs * self.grid.input_scales
        if self.grid.spec.weight_format is WeightFormat.DYNAMIC:
            steps = (inputs.abs().amax(-1, keepdim=True) + MIN_SCALE) / MAX_ACTIVATION_LEVEL
            inputs = (inputs / steps).round() * steps
        return inputs @ (self.levels * self.grid.expand_scales()).to(inputs)


@dataclass(frozen=True)
class Quantization:
    """`matrices` has an entry for each integer format in `formats`."""

    formats: Formats = field(default_factory=dict)
    matrices: Mapping[MatrixId, QuantizedMatrix] = field(default_factory=dict)

    def get_spec(self, matrix_id: MatrixId) -> QuantizationSpec:
        return self.formats.get(matrix_id, UNQUANTIZED)


# A smaller matrix saves fewer bytes in float16 than its Cast node takes.
_MIN_FLOAT16_ELEMENTS = 32


def should_store_in_float16(tensor: Tensor) -> bool:
    """Whether `tensor` is a matrix that fits the range of float16, and is large enough to save bytes in it."""
    if tensor.ndim < 2 or tensor.numel() < _MIN_FLOAT16_ELEMENTS:
        return False
    return bool(torch.stack(tensor.aminmax()).abs().max() < torch.finfo(torch.float16).max)
