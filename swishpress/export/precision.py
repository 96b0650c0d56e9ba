"""Convert between `QuantizationSpec` and the `precision` strings of reports and checkpoints."""

from swishpress.api.report import Precision
from swishpress.targets import quantization_spec
from swishpress.targets.quantization_spec import QuantizationSpec

_SPECS: dict[Precision, QuantizationSpec] = {
    "original": quantization_spec.UNQUANTIZED,
    "float16_storage": quantization_spec.FLOAT16,
    "int8_storage": quantization_spec.INT8_WEIGHT_ONLY,
    "int4_storage": quantization_spec.INT4_WEIGHT_ONLY,
    "float16": quantization_spec.FLOAT16_PRODUCT,
    "int8": quantization_spec.INT8_DYNAMIC,
    "int8_blockwise": quantization_spec.INT8_BLOCKWISE,
    "int4_blockwise": quantization_spec.INT4_BLOCKWISE,
}
_PRECISIONS = {spec: precision for precision, spec in _SPECS.items()}
_PRECISIONS[quantization_spec.INT8_SINGLE_SCALE] = "int8_storage"
_PRECISIONS[quantization_spec.INT8_SYMMETRIC] = "int8"


def format_precision(spec: QuantizationSpec) -> Precision:
    return _PRECISIONS[spec]


def parse_precision(precision: Precision) -> QuantizationSpec:
    return _SPECS[precision]
