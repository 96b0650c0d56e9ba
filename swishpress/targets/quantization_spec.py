"""The number formats in which a matrix can be stored and multiplied."""

from dataclasses import dataclass
from enum import StrEnum, auto

# The first opset in which DequantizeLinear takes INT4, and a scale for each block.
BLOCKWISE_OPSET = 21


class WeightFormat(StrEnum):
    """How the file stores a matrix. `export.encoders` has one encoder for each member."""

    # The type of the original file.
    ORIGINAL = auto()
    # Stored in float16. The runtime casts it back when it loads the file.
    FLOAT16 = auto()
    # Stored and multiplied in float16, between two Casts.
    FLOAT16_PRODUCT = auto()
    # Stored as integers and scales. The runtime dequantizes a dense layer when it loads the file.
    WEIGHT_ONLY = auto()
    # Multiplied in integers with 8-bit activations, which have a scale for each input vector.
    DYNAMIC = auto()
    # Stored as integers with a scale for each block of inputs. The runtime multiplies without expanding the matrix.
    BLOCKWISE = auto()


@dataclass(frozen=True)
class QuantizationSpec:
    """Checkpoints store these fields.

    Attributes:
        weight_bits: The number of significant bits in a weight, which may be fewer than its type has.
        block_size: The number of inputs that have a scale in common. By default, all of them.
        has_single_scale: Whether all outputs have the same scale. That costs each about one of its 8 bits.
        has_signed_activations: Whether `DYNAMIC` activations are INT8 with zero point 0, and not UINT8 with 128.
        rank: For an embedding table, the number of coefficients that are stored for each id instead of its vector.
    """

    weight_format: WeightFormat
    weight_bits: int
    block_size: int | None = None
    has_single_scale: bool = False
    has_signed_activations: bool = False
    rank: int | None = None

    @property
    def is_integer(self) -> bool:
        return self.weight_format not in (WeightFormat.ORIGINAL, WeightFormat.FLOAT16, WeightFormat.FLOAT16_PRODUCT)

    @property
    def quantizes_activations(self) -> bool:
        """Whether the product may round its inputs, as onnxruntime's blockwise kernel does too."""
        return self.weight_format in (WeightFormat.DYNAMIC, WeightFormat.BLOCKWISE, WeightFormat.FLOAT16_PRODUCT)

    @property
    def max_level(self) -> int:
        stored_bits = 8 if self.has_single_scale else self.weight_bits
        return (1 << (stored_bits - 1)) - 1

    @property
    def min_level(self) -> int:
        """With 4 bits, the additional negative level is worth an asymmetric range."""
        return -self.max_level - 1 if self.weight_bits == 4 else -self.max_level


# Cost models count an unquantized weight as 32 bits, whatever its type.
UNQUANTIZED = QuantizationSpec(WeightFormat.ORIGINAL, 32)
FLOAT16 = QuantizationSpec(WeightFormat.FLOAT16, 16)
FLOAT16_PRODUCT = QuantizationSpec(WeightFormat.FLOAT16_PRODUCT, 16)
INT8_WEIGHT_ONLY = QuantizationSpec(WeightFormat.WEIGHT_ONLY, 8)
INT8_SINGLE_SCALE = QuantizationSpec(WeightFormat.WEIGHT_ONLY, 7, has_single_scale=True)
# For embedding tables only. Two weights are packed into a UINT8, since Gather does not take INT4.
INT4_WEIGHT_ONLY = QuantizationSpec(WeightFormat.WEIGHT_ONLY, 4)
# With 8-bit weights, the accumulators saturate on CPUs without VNNI, and the model would be wrong only there.
INT8_DYNAMIC = QuantizationSpec(WeightFormat.DYNAMIC, 7)
# TensorRT accepts only signed types with zero point 0. With 7-bit weights, the file is right on a CPU too.
INT8_SYMMETRIC = QuantizationSpec(WeightFormat.DYNAMIC, 7, has_signed_activations=True)
INT8_BLOCKWISE = QuantizationSpec(WeightFormat.BLOCKWISE, 8, block_size=32)
INT4_BLOCKWISE = QuantizationSpec(WeightFormat.BLOCKWISE, 4, block_size=32)
