"""Verify that the ONNX export of a live module computes the module's outputs."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from swishpress.api.errors import Code, SwishpressError, format_names, is_out_of_memory, truncate_message
from swishpress.execution.runner import OnnxRunner
from swishpress.graph.serialization import serialize_model
from swishpress.graph.signature import Inputs, Signature, count_rows, select_rows
from swishpress.importers.live_module import ExportedModule


@dataclass(frozen=True)
class ParityConfig:
    # The compared rows are limited in number, in multiplications and in output values.
    max_rows: int = 4096
    max_multiplications: float = 2e10
    max_output_values: int = 2**22
    # An error counts as rounding up to the sum of these fractions of its column's range, of its column's largest
    # magnitude, and of the whole output's largest magnitude.
    range_tolerance: float = 1e-3
    column_tolerance: float = 1e-5
    output_tolerance: float = 1e-6
    # Inputs are scaled by 1 +/- this value, to find where a steep or discontinuous module amplifies rounding.
    input_perturbation: float = 1e-5
    # An error may be this multiple of the change that the perturbation or another random seed causes.
    variation_factor: float = 3.0


_CONFIG = ParityConfig()


def verify_export(exported: ExportedModule, signature: Signature, rows: Inputs) -> None:
    """Raise `SwishpressError` if the export and the module differ on evenly spaced `rows` by more than rounding."""
    sample_size = min(count_rows(rows), _compute_sample_size(exported))
    row_indices = np.linspace(0, count_rows(rows) - 1, sample_size).astype(int)
    feeds = list(signature.iter_feeds(select_rows(rows, row_indices), sample_size))
    output_names = [str(value.name) for value in exported.model.graph.outputs]

    expected = _run_module(exported, feeds)
    repeated = _run_module(exported, feeds)
    tolerances = [_compute_rounding_tolerance(output) for output in expected]
    if any(_find_mismatches(*arguments).any() for arguments in zip(repeated, expected, tolerances, strict=True)):
        raise SwishpressError(
            Code.UNSUPPORTED_MODEL,
            "Two calls of the module in evaluation mode give different outputs for the same rows and the same torch "
            "seed, so it keeps state or draws random numbers outside torch. An export would freeze one call. "
            "Make the state or the random numbers an argument of forward.",
        )

    runner = OnnxRunner(serialize_model(exported.model), signature, output_names)
    actual = _concatenate_calls([[torch.tensor(output) for output in runner.run_feed(feed)] for feed in feeds])
    actual_shapes = [list(output.shape) for output in actual]
    expected_shapes = [list(output.shape) for output in expected]
    if actual_shapes != expected_shapes:
        raise _create_mismatch_error(f"its outputs have the shapes {actual_shapes} instead of {expected_shapes}")

    variations = _measure_variations(exported, feeds, expected)
    for index, name in enumerate(output_names):
        tolerance = tolerances[index] + _CONFIG.variation_factor * variations[index]
        mismatches = _find_mismatches(actual[index], expected[index], tolerance)
        if mismatches.any():
            raise _create_mismatch_error(
                f"{int(mismatches.sum()):,} of {mismatches.numel():,} values of {format_names([name])} differ, such as "
                f"{actual[index][mismatches][0]:.6g} where the module gives {expected[index][mismatches][0]:.6g}"
            )


def _create_mismatch_error(difference: str) -> SwishpressError:
    return SwishpressError(
        Code.UNSUPPORTED_MODEL,
        f"The module's ONNX export does not match the module on the dataset's rows: {difference}. An export records "
        "one path through forward. Remove Python branches that depend on the input or on being exported, or export "
        "the module yourself and send the ONNX file.",
    )


def _compute_sample_size(exported: ExportedModule) -> int:
    dense_layers = (layer for layer in exported.module.modules() if not isinstance(layer, torch.nn.Embedding))
    weight_count = sum(parameter.numel() for layer in dense_layers for parameter in layer.parameters(recurse=False))
    # Each token, or each vector along the last axis, passes through the weights.
    vectors_per_row = max(
        x.shape[1:-1].numel() if x.is_floating_point() else x.shape[1:].numel() for x in exported.example_inputs
    )
    output_shapes = (value.shape or () for value in exported.model.graph.outputs)
    output_width = sum(
        int(np.prod([size if isinstance(size, int) else vectors_per_row for size in shape[1:]]))
        for shape in output_shapes
    )
    sample_size = min(
        _CONFIG.max_rows,
        _CONFIG.max_multiplications / max(1, weight_count * vectors_per_row),
        _CONFIG.max_output_values / max(1, output_width),
    )
    # The exporter assumes a batch of at least two rows.
    return max(2, int(sample_size))


def _run_module(exported: ExportedModule, feeds: Sequence[Inputs], seed: int = 0, scale: float = 1.0) -> list[Tensor]:
    """Return the outputs for floating-point inputs multiplied by `scale`. The caller's random state is restored."""
    calls = []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for feed in feeds:
            inputs = [torch.tensor(feed[str(value.name)]) for value in exported.model.graph.inputs]
            try:
                result = exported.module(*(x * scale if x.is_floating_point() else x for x in inputs))
            except Exception as error:
                # The module is the caller's code, and may raise any type.
                if is_out_of_memory(error):
                    raise
                raise SwishpressError(
                    Code.DATASET_MISMATCH,
                    "The module fails on the dataset's rows. Check the inputs' order, shapes and index ranges. "
                    f"(torch reported: {truncate_message(error)})",
                ) from error
            outputs = [torch.as_tensor(leaf) for leaf in tree_leaves(result) if leaf is not None]
            calls.append([_mask_padding(output, feed) for output in outputs])
    return _concatenate_calls(calls)


def _mask_padding(output: Tensor, feed: Inputs) -> Tensor:
    """Set a per-token output to NaN at padding tokens, where attention kernels give arbitrary values."""
    attention_mask = feed.get("attention_mask")
    if attention_mask is None or output.shape[:2] != attention_mask.shape:
        return output
    masked = output.to(torch.float64, copy=True)
    masked[torch.from_numpy(attention_mask == 0)] = torch.nan
    return masked


def _concatenate_calls(calls: list[list[Tensor]]) -> list[Tensor]:
    """Return each output over all calls, in float64, as a matrix with one column per index of its last axis."""
    outputs = [torch.cat([torch.atleast_1d(batch) for batch in batches]) for batches in zip(*calls, strict=True)]
    return [(output.flatten(0, -2) if output.ndim > 1 else output[:, None]).double() for output in outputs]


def _compute_rounding_tolerance(expected: Tensor) -> Tensor:
    """Return one tolerance for each column."""
    finite = expected.nan_to_num(0, 0, 0)
    magnitudes = finite.abs().amax(0)
    return (
        _CONFIG.range_tolerance * (finite.amax(0) - finite.amin(0))
        + _CONFIG.column_tolerance * magnitudes
        + _CONFIG.output_tolerance * magnitudes.max()
    )


def _measure_variations(exported: ExportedModule, feeds: Sequence[Inputs], expected: list[Tensor]) -> list[Tensor]:
    """Return how far each output value moves with perturbed inputs, plus how far its column moves with the seed."""
    variations = [
        (reseeded - output).abs().nan_to_num(0, 0, 0).amax(0).expand_as(output)
        for reseeded, output in zip(_run_module(exported, feeds, seed=1), expected, strict=True)
    ]
    for scale in (1 - _CONFIG.input_perturbation, 1 + _CONFIG.input_perturbation):
        # A module that validates its inputs may reject the perturbed ones, which then give no extra tolerance.
        with contextlib.suppress(SwishpressError):
            for index, perturbed in enumerate(_run_module(exported, feeds, scale=scale)):
                variations[index] = variations[index] + (perturbed - expected[index]).abs().nan_to_num(0, 0, 0)
    return variations


def _find_mismatches(actual: Tensor, expected: Tensor, tolerance: Tensor) -> Tensor:
    """Skip values for which `expected` is NaN: padding, and rows that the job reports later."""
    return ~(((actual - expected).abs() <= tolerance) | (actual == expected) | expected.isnan())
