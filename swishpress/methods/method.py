"""The interface that every compression method implements.

A method divides a student into units, each of which has a size: a rank, a width, a bit width, or 0 and 1 for a block.
It estimates the error at each size. One allocator then chooses the sizes of all methods' units together.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from swishpress.graph.analysis.blocks import ResidualBlock
from swishpress.graph.analysis.channels import ChannelGroup
from swishpress.graph.analysis.embeddings import EmbeddingTable
from swishpress.graph.restructuring import StructuralChanges
from swishpress.graph.signature import Array
from swishpress.methods.statistics import LayerStatistics
from swishpress.targets.quantization_spec import QuantizationSpec


class LayerRank(NamedTuple):
    """The unit whose size is the rank of one layer."""

    layer_index: int


@dataclass(frozen=True)
class LayerBitWidth:
    """The unit whose size is the bit width of one layer. As a tuple, it would equal the layer's `LayerRank`."""

    layer_index: int


# The size of a `ChannelGroup` is its channel count, that of a `ResidualBlock` is 1 if it is kept and 0 if it is
# removed, and that of an `EmbeddingTable` is the cost of its format, which has a bit width and may have a rank.
CompressibleUnit = LayerRank | ChannelGroup | ResidualBlock | LayerBitWidth | EmbeddingTable
# The chosen size of each unit.
Allocation = dict[CompressibleUnit, int]


@dataclass(frozen=True)
class ErrorCurve:
    """The `sizes` that a unit may take, ascending to its current size, and the loss that each adds.

    An error of 1 uses up the job's tolerance.
    """

    sizes: Array
    errors: Array


ErrorCurves = dict[CompressibleUnit, ErrorCurve]


@dataclass(frozen=True)
class CompressionPlan:
    """The changes that the methods make to a student. Its mappings are by layer key or table name."""

    structure: StructuralChanges = field(default_factory=StructuralChanges)
    ranks: Mapping[str, int] = field(default_factory=dict)
    bit_widths: Mapping[str, int] = field(default_factory=dict)
    table_specs: Mapping[str, QuantizationSpec] = field(default_factory=dict)


class CompressionMethod(ABC):
    """One way to make a calibrated student cheaper."""

    @abstractmethod
    def compute_error_curves(self, statistics: LayerStatistics) -> ErrorCurves:
        """Return the curves of the units that this layer's statistics complete.

        It is called once for each calibrated layer, in execution order, so that one streamed pass over the
        calibration rows serves all methods.
        """

    def filter_error_curves(self, curves: ErrorCurves) -> ErrorCurves:
        """Return `curves`, which are those of all methods and layers, without the units that must not change."""
        return curves

    @abstractmethod
    def apply_allocation(self, allocation: Allocation, plan: CompressionPlan) -> CompressionPlan:
        """Return `plan`, extended with the sizes that `allocation` gives this method's units."""
