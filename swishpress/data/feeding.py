"""Decide how rows are fed to the model: the derived inputs, the rows per call, and whether values may be missing."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from swishpress.api.errors import format_names
from swishpress.data.chunks import is_true_for_all
from swishpress.data.dataset import Dataset
from swishpress.data.perturb import count_row_values
from swishpress.data.roles import make_mismatch_error
from swishpress.data.sequences import detect_sequences
from swishpress.execution.runner import OnnxRunner, RunError
from swishpress.graph.model import ModelGraph
from swishpress.graph.serialization import extract_subgraph
from swishpress.graph.signature import Array, Signature, select_rows

# The maximum number of activations at the widest layer in one onnxruntime call.
_MAX_ACTIVATIONS_PER_CALL = 2**24
# The maximum number of tokens in one onnxruntime call.
_MAX_TOKENS_PER_CALL = 4096
# The maximum number of columns whose missing values are traced through the model.
_MAX_PROBED_MISSING_VALUES = 4096


def requires_single_row_calls(signature: Signature, dataset: Dataset) -> bool:
    """Return whether each call must hold one row. A scalar input has one value per call, so it may require that."""
    scalar_inputs = (
        dataset.inputs[model_input.name] for model_input in signature.inputs if model_input.batch_axis is None
    )
    return not signature.has_batch_axis or not all(map(_is_constant, scalar_inputs))


def _is_constant(values: Array) -> bool:
    return is_true_for_all(lambda chunk: chunk == values[0], values)


def bind_dataset_inputs(signature: Signature, dataset: Dataset) -> Signature:
    """Return the signature that generates the inputs which `dataset` lacks, and feeds single rows if it must."""
    provided_inputs = tuple(model_input for model_input in signature.inputs if model_input.name in dataset.inputs)
    derived_inputs = tuple(model_input for model_input in signature.inputs if model_input not in provided_inputs)
    signature = replace(signature, inputs=provided_inputs, generated_inputs=derived_inputs)
    if requires_single_row_calls(signature, dataset):
        if (signature.fixed_batch_size or 1) > 1:
            raise make_mismatch_error(
                "A scalar input differs between rows, but the model takes a fixed batch of "
                f"{signature.fixed_batch_size} "
                "rows with one value of it. Send rows that have the same value, or export with a dynamic batch size."
            )
        signature = replace(signature, fixed_batch_size=1)
    return signature


def fit_signature(model: ModelGraph, runner: OnnxRunner, dataset: Dataset) -> tuple[Signature, int]:
    """Return the signature, completed from `dataset`, and the number of vectors per row at the first layer."""
    signature = bind_dataset_inputs(model.signature, dataset)
    runner.signature = signature
    sequences = detect_sequences(replace(model, signature=signature), runner, dataset.inputs)

    vectors_per_row = _count_vectors_per_row(model, signature, dataset) if model.layers else max(1, sequences.length)
    # Other operators, such as convolutions, are assumed to have activations as wide as the inputs.
    layer_widths = (max(layer.shape) for layer in model.all_layers)
    max_width = max(count_row_values(dataset.inputs) // vectors_per_row, *layer_widths, 1)
    rows_per_call = min(
        signature.rows_per_call,
        _MAX_ACTIVATIONS_PER_CALL // (max_width * vectors_per_row),
        _MAX_TOKENS_PER_CALL // vectors_per_row,
    )
    mean_vector_count = (
        round(sequences.compute_row_lengths(dataset.inputs).mean()) if sequences.trimmed_inputs else vectors_per_row
    )
    return replace(signature, sequences=sequences, rows_per_call=max(1, rows_per_call)), mean_vector_count


def _count_vectors_per_row(model: ModelGraph, signature: Signature, dataset: Dataset) -> int:
    first_layer_input = model.layers[0].uses[0].input
    first_layer_runner = OnnxRunner(
        extract_subgraph(model.onnx, [first_layer_input]), signature, [str(first_layer_input.name)]
    )
    (vectors,) = first_layer_runner.run_first_feed(select_rows(dataset.inputs, slice(1)))
    return max(1, math.prod(vectors.shape[:-1]) // (signature.fixed_batch_size or 1))


def describe_feeding(model: ModelGraph) -> Iterator[str]:
    """Yield the report's assumptions about derived inputs, padding and caches."""
    signature = model.signature
    sequences = signature.sequences
    if signature.generated_inputs:
        names = format_names(model_input.name for model_input in signature.generated_inputs)
        yield f"The dataset lacks {names}, which was generated as a tokenizer would."
    if sequences.mask_input:
        yield (
            f"Positions where {format_names([sequences.mask_input])} is {sequences.padding_value} are padding, and are "
            "not scored."
        )
    if signature.merged_decoder:
        yield (
            "The first tokens of each row were run without a cache, and the last ones one at a time with it. The "
            "result's cache has the same shapes, but different values."
        )
    elif signature.skipped_branches:
        names = format_names(branch.first_output_name for branch in signature.skipped_branches)
        yield (
            f"A branch of the If that computes {names} cannot run on these rows. It was not evaluated, and its weights "
            "were at most converted to float16."
        )
    if signature.caches and not signature.merged_decoder:
        yield "Each row was run with an empty cache. The result's cache has the same shapes, but different values."


def require_missing_values_handled(model: ModelGraph, dataset: Dataset) -> None:
    """Require the model to impute or drop each missing value before any dense layer.

    A finite output is not sufficient, because a Relu may turn a NaN into 0 by accident.
    """
    missing_values = sorted(dataset.missing_values, key=lambda missing: missing.row_index)[:_MAX_PROBED_MISSING_VALUES]
    if not missing_values:
        return
    # Each probe row has exactly one NaN, so that the error names the cell that caused it.
    source_rows = select_rows(dataset.inputs, np.array([missing.row_index for missing in missing_values]))
    probe_rows = {name: np.nan_to_num(values) for name, values in source_rows.items()}
    for index, missing in enumerate(missing_values):
        probe_rows[missing.input_name].reshape(len(missing_values), -1)[index, missing.value_index] = np.nan
    layer_inputs = [use.input for use in model.select_executed_uses(model.all_layers)]
    checked_values = list(dict.fromkeys([*layer_inputs, *model.heads]))
    runner = OnnxRunner(
        extract_subgraph(model.onnx, checked_values), model.signature, [str(value.name) for value in checked_values]
    )
    for index, missing in enumerate(missing_values):
        try:
            outputs = runner.run_first_feed(select_rows(probe_rows, slice(index, index + 1)))
        except RunError as error:
            raise missing.error from error
        if any(np.isnan(output).any() for output in outputs):
            raise missing.error
