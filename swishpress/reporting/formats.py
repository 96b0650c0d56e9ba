"""Describe a result's number formats, and what a higher opset would gain."""

from dataclasses import dataclass

from swishpress.api.options import Options
from swishpress.execution.quantization import list_matrix_shapes
from swishpress.search.candidate import Candidate
from swishpress.search.goal import Goal
from swishpress.targets.quantization_spec import BLOCKWISE_OPSET, WeightFormat


@dataclass(frozen=True)
class FormatAdviceConfig:
    # A higher opset is suggested if it is estimated to divide the cost by this factor.
    min_opset_gain: float = 1.25


CONFIG = FormatAdviceConfig()
_STORAGE_TYPES = {16: "float16", 8: "INT8 or float16", 7: "INT8 or float16", 4: "INT4, INT8 or float16"}


def describe_formats(candidate: Candidate) -> list[str]:
    """Return sentences for the summary."""
    sentences = []
    layers = f"of its {candidate.depth} dense layers"
    if dynamic_count := _count_layers(candidate, WeightFormat.DYNAMIC):
        sentences.append(f"It computes {dynamic_count} {layers} in INT8.")
    if float16_count := _count_layers(candidate, WeightFormat.FLOAT16_PRODUCT):
        sentences.append(f"It computes {float16_count} {layers} in float16.")
    counts = {bits: _count_layers(candidate, WeightFormat.BLOCKWISE, bits) for bits in (4, 8)}
    if blockwise := " and ".join(f"{bits} bits in {count}" for bits, count in counts.items() if count):
        sentences.append(f"It has blockwise weights of {blockwise} {layers}.")
    if storage_type := describe_storage_type(candidate):
        sentences.append(f"Its {'other ' if sentences else ''}weights are stored in {storage_type}.")
    if low_rank_count := len([spec for spec in candidate.student.formats.values() if spec.rank]):
        sentences.append(f"It stores {low_rank_count} of its embedding tables at a lower rank.")
    return sentences


def describe_storage_type(candidate: Candidate) -> str | None:
    """Name the formats that only shrink the file, if it has any."""
    specs = [spec for spec in candidate.student.formats.values() if not spec.quantizes_activations]
    return _STORAGE_TYPES.get(min((spec.weight_bits for spec in specs), default=0))


def suggest_higher_opset(candidate: Candidate, goal: Goal, options: Options) -> list[str]:
    """Return a sentence if the result needs integer weights, and blockwise ones would be clearly cheaper."""
    if not candidate.int8_layer_keys or options.derivative_tolerance or (options.max_opset or 0) >= BLOCKWISE_OPSET:
        return []
    if goal.estimate_blockwise_gain() < CONFIG.min_opset_gain:
        return []
    return [f"If your runtime loads opset {BLOCKWISE_OPSET}, set max_opset={BLOCKWISE_OPSET} to allow 4-bit weights."]


def _count_layers(candidate: Candidate, weight_format: WeightFormat, weight_bits: int | None = None) -> int:
    student = candidate.student
    matrix_ids = {
        matrix_id
        for matrix_id, spec in student.formats.items()
        if spec.weight_format is weight_format and weight_bits in (None, spec.weight_bits)
    }
    return len([layer for layer in student.model.layers if not matrix_ids.isdisjoint(list_matrix_shapes(layer))])
