"""onnxruntime on a CPU."""

from collections.abc import Collection
from dataclasses import dataclass

from swishpress.targets.cost_model import CostModel, FormatCost
from swishpress.targets.quantization_spec import (
    INT4_BLOCKWISE,
    INT8_BLOCKWISE,
    INT8_DYNAMIC,
    UNQUANTIZED,
    QuantizationSpec,
)
from swishpress.targets.sessions import CPU_PROVIDER, Provider
from swishpress.targets.target import ServingTarget


@dataclass(frozen=True)
class IntegerKernel:
    """The cost of a product in `spec`, in floating-point multiplications.

    Attributes:
        load_cost: The cost of reading one weight, once in each call.
        multiplication_cost: The cost of each weight for each vector.
        element_cost: The cost of quantizing one input or rescaling one output.
        call_count: The number of additional kernel calls.
    """

    spec: QuantizationSpec
    load_cost: float
    multiplication_cost: float
    element_cost: float
    call_count: int


@dataclass(frozen=True)
class CpuKernelConfig:
    """Approximate costs of onnxruntime's CPU kernels, in multiplications. See `CostModel` for the shared fields."""

    vector_width: int = 16
    size_step: int = 8
    output_cost: float = 15
    gather_cost: float = 300
    # The fixed cost of a product for each vector.
    vector_cost: float = 150
    # A kernel call takes about half a microsecond, which is shared by `vector_count + vector_count_offset` vectors.
    call_cost: float = 30_000
    vector_count_offset: int = 4
    # The cost of reading one float32 weight, once in each call. It dominates a call with few vectors.
    load_cost: float = 11
    integer_kernels: tuple[IntegerKernel, ...] = (
        IntegerKernel(INT8_BLOCKWISE, load_cost=3.4, multiplication_cost=1.65, element_cost=4, call_count=1),
        IntegerKernel(INT8_DYNAMIC, load_cost=3.5, multiplication_cost=0.35, element_cost=12, call_count=5),
        IntegerKernel(INT4_BLOCKWISE, load_cost=1.65, multiplication_cost=1.15, element_cost=4, call_count=1),
    )


CONFIG = CpuKernelConfig()


@dataclass(frozen=True)
class CpuTarget(ServingTarget):
    quantization_specs = (*ServingTarget.quantization_specs, INT8_DYNAMIC, INT8_BLOCKWISE)
    gather_latency = CONFIG.gather_cost

    @property
    def provider(self) -> Provider:
        return CPU_PROVIDER

    def create_latency_cost_model(self, vector_count: int, specs: Collection[QuantizationSpec]) -> CostModel:
        call_cost = CONFIG.vector_cost + CONFIG.call_cost / (vector_count + CONFIG.vector_count_offset)
        formats = [FormatCost(UNQUANTIZED, 1)]
        for kernel in CONFIG.integer_kernels:
            weight_cost = kernel.load_cost + vector_count * kernel.multiplication_cost
            relative_cost = weight_cost / (CONFIG.load_cost + vector_count)
            fixed_cost = kernel.call_count * call_cost
            if relative_cost < 1:
                formats.append(
                    FormatCost(kernel.spec, relative_cost, kernel.element_cost, kernel.element_cost, fixed_cost)
                )
        cost_model = CostModel(
            vector_width=CONFIG.vector_width,
            size_step=CONFIG.size_step,
            output_cost=CONFIG.output_cost,
            product_cost=call_cost,
            gather_cost=CONFIG.gather_cost,
            formats=tuple(formats),
        )
        return cost_model.select_formats(specs)
