"""onnxruntime on an NVIDIA GPU."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx.parser
import onnxruntime

from swishpress.api.errors import Code, SwishpressError, truncate_message
from swishpress.targets.cost_model import CostModel, FormatCost
from swishpress.targets.quantization_spec import (
    FLOAT16_PRODUCT,
    INT8_SYMMETRIC,
    UNQUANTIZED,
    QuantizationSpec,
    WeightFormat,
)
from swishpress.targets.sessions import CUDA_PROVIDER, Provider
from swishpress.targets.target import ServingTarget

_PROBE_MODEL = '<ir_version: 8, opset_import: ["": 17]> probe (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }'
# In bytes: an output has a scale and a zero point, and a product has the nodes that quantize its inputs.
_SYMMETRIC_BYTE_COST = FormatCost(INT8_SYMMETRIC, 1, output_cost=3, fixed_cost=700)


@dataclass(frozen=True)
class CudaKernelConfig:
    """Assumed costs of a data center GPU's kernels, in multiplications at 5e13 a second. None has been measured."""

    # Tensor cores need multiples of this.
    size_step: int = 8
    # A kernel launch takes about 5 microseconds.
    launch_cost: float = 2.5e8
    # The cost of reading one float32 weight at 1 TB/s, once in each call.
    load_cost: float = 200
    # A float16 product reads half the bytes and multiplies twice as fast, and has a Cast on each side.
    float16_weight_cost: float = 0.5
    float16_launch_count: int = 2


CONFIG = CudaKernelConfig()


@dataclass(frozen=True)
class CudaTarget(ServingTarget):
    """The CUDA provider dequantizes `INT8_SYMMETRIC` in each call, so that format saves bytes there, and no time."""

    device_index: int = 0

    quantization_specs = (*ServingTarget.quantization_specs, FLOAT16_PRODUCT, INT8_SYMMETRIC)

    @property
    def provider(self) -> Provider:
        return CUDA_PROVIDER, {"device_id": self.device_index}

    def require_provider(self) -> None:
        """Raise `SwishpressError` unless the provider runs a kernel."""
        detail = (
            f"serving_device=cuda needs onnxruntime's CUDA provider, which cannot use GPU {self.device_index}. "
            "Install onnxruntime-gpu[cuda] in place of onnxruntime, on a machine with a GPU."
        )
        try:
            # Loads the CUDA libraries that pip installed. It does nothing in the CPU package.
            onnxruntime.preload_dlls()
            session = self.create_session(onnx.parser.parse_model(_PROBE_MODEL).SerializeToString())
            session.run(None, {"x": np.eye(2, dtype=np.float32)})
        except Exception as error:
            # onnxruntime's exceptions have no common base class.
            raise SwishpressError(
                Code.DEVICE_UNAVAILABLE, f"{detail} (Caused by: {truncate_message(error)})"
            ) from error

    def create_latency_cost_model(self, vector_count: int, specs: Collection[QuantizationSpec]) -> CostModel:
        launch_cost = CONFIG.launch_cost / (CONFIG.load_cost + vector_count)
        float16_cost = FormatCost(
            FLOAT16_PRODUCT, CONFIG.float16_weight_cost, fixed_cost=CONFIG.float16_launch_count * launch_cost
        )
        formats = (FormatCost(UNQUANTIZED, 1), float16_cost)
        return CostModel(size_step=CONFIG.size_step, product_cost=launch_cost, formats=formats).select_formats(specs)

    def create_byte_cost_model(self, original_multiplications: float, specs: Collection[QuantizationSpec]) -> CostModel:
        """`INT8_SYMMETRIC` replaces a dense layer's weight-only formats, whose INT8 constants TensorRT may reject."""
        cost_model = super().create_byte_cost_model(original_multiplications, specs)
        if INT8_SYMMETRIC not in specs:
            return cost_model
        formats = [entry for entry in cost_model.formats if entry.spec.weight_format is not WeightFormat.WEIGHT_ONLY]
        return replace(cost_model, formats=(*formats, _SYMMETRIC_BYTE_COST))
