"""Layer-wise reconstruction: fit a smaller student's layers to those of the calibrated student.

Layers are fitted in order. Each is first refitted by ridge regression, from what the compressed layers before it
produce to what it produced before, so that errors do not accumulate. It is then factorized. In a residual block only
the last layer is refitted, and its target also compensates for the error of the skip connection.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from swishpress.execution.activations import LayerwiseExecutor
from swishpress.execution.student import Student
from swishpress.execution.weights import DenseWeights
from swishpress.graph.analysis.blocks import ResidualBlock
from swishpress.graph.half_precision import cast_saturating
from swishpress.graph.layer import DenseLayer
from swishpress.memory import release_freed_memory
from swishpress.methods.factorization import Factorizer
from swishpress.methods.linear_algebra import compute_damped_cholesky

_ALL = slice(None)


@dataclass(frozen=True)
class ReconstructionConfig:
    # The damping of the regression, as a fraction of the inputs' mean variance.
    damping: float = 1e-4
    # Added to it in a streamed calibration, times the ratio of the layer's inputs to its vectors.
    small_sample_damping: float = 0.1
    # A layer whose RMS error is under this fraction of the tolerance is not refitted.
    negligible_error: float = 0.001
    # The vectors on which that error is estimated.
    error_sample_size: int = 512


CONFIG = ReconstructionConfig()


@dataclass(frozen=True)
class LayerTargets:
    """By layer key: the rank to fit, and the inputs and outputs that remain. A layer that is absent keeps its own."""

    ranks: Mapping[str, int | None]
    input_indices: Mapping[str, Tensor] = field(default_factory=dict)
    output_indices: Mapping[str, Tensor] = field(default_factory=dict)


def reconstruct_layers(factorizer: Factorizer, targets: LayerTargets, pruned: Student | None = None) -> Student:
    """Fit `pruned`, which holds the remaining part of the calibrated student's weights, or else that student."""
    calibration = factorizer.calibration
    student = pruned or calibration.student
    interpreter = student.interpreter
    blocks = {block.last_layer: block for block in interpreter.blocks}
    block_first_layers = {index for block in interpreter.blocks for index in block.first_layers}
    executor = LayerwiseExecutor(student, calibration.batches)
    fitted: dict[int, DenseWeights] = {}
    has_changed_inputs = pruned is not None
    while (index := executor.layer_index) is not None:
        if index not in fitted:
            layer = student.model.layers[index]
            fitted[index] = student.weights[index]
            can_refit = index not in block_first_layers and max(layer.shape) <= calibration.config.max_width
            should_refit = has_changed_inputs and (can_refit or layer.key in targets.input_indices)
            has_new_rank = targets.ranks.get(layer.key, layer.rank) != layer.rank
            if layer.key in calibration.calibrated_keys and (should_refit or has_new_rank):
                fitted[index] = _fit_layer(
                    factorizer, executor, layer, fitted[index], blocks.get(index), targets, should_refit=should_refit
                )
                has_changed_inputs = True
                if calibration.releases_memory:
                    release_freed_memory(collect_garbage=False)
        if len(fitted) == len(interpreter.layer_order):
            break
        executor.apply_layer(fitted[index])
    calibration.release_streamed_inputs()
    return student.replace_weights([fitted.get(index, weights) for index, weights in enumerate(student.weights)])


def _fit_layer(
    factorizer: Factorizer,
    executor: LayerwiseExecutor,
    layer: DenseLayer,
    initial: DenseWeights,
    block: ResidualBlock | None,
    targets: LayerTargets,
    *,
    should_refit: bool,
) -> DenseWeights:
    """Fit the layer at which `executor` is paused. `block` is the residual block that it ends, if any."""
    calibration = factorizer.calibration
    key = layer.key
    rank = targets.ranks.get(key, initial.rank)
    output_indices = targets.output_indices.get(key, _ALL)
    reference = calibration.get_inputs(key)
    reference_weights = calibration.weights[key].select_channels(_ALL, output_indices).cast_half_to_float()

    # The executor has not yet computed the inputs of a shared layer's later uses.
    is_shared = executor.is_layer_shared
    inputs = reference.vectors[:, targets.input_indices.get(key, _ALL)] if is_shared else executor.get_inputs()
    input_mean = calibration.compute_center(key, inputs)
    target_mean = reference_weights(calibration.compute_center(key, reference.vectors))
    skip = executor.get_aligned_value(block.skip) if block else None
    skip_error = None
    if should_refit and reference.skip is not None and skip is not None:
        skip_error = reference.skip[:, output_indices] - skip
        target_mean = target_mean + calibration.compute_center(key, skip_error)
    inputs = reference.apply_sample_weights(inputs - input_mean)
    matrix = initial.to_matrix(torch.promote_types(inputs.dtype, calibration.get_dtype(max(initial.shape))))
    get_covariance = functools.cache(lambda: calibration.compute_second_moment(inputs))

    def compute_residuals(rows: slice) -> Tensor:
        target = reference_weights(reference.vectors[rows]) - target_mean
        if skip_error is not None:
            target = target + skip_error[rows]
        if reference.sample_weights is not None:
            target = target * reference.sample_weights[rows]
        return target - inputs[rows] @ matrix.to(inputs)

    def is_error_negligible() -> bool:
        gradients = calibration.output_gradients[key][: min(CONFIG.error_sample_size, len(inputs)), output_indices]
        output_errors = (compute_residuals(slice(len(gradients))) * gradients).sum(1)
        return bool(output_errors.square().mean() < CONFIG.negligible_error**2)

    if should_refit and not is_error_negligible():
        damping = CONFIG.damping
        if calibration.has_summed_gradients:
            damping += CONFIG.small_sample_damping * inputs.shape[1] / len(inputs)
        root = compute_damped_cholesky(get_covariance(), damping)
        matrix = matrix + torch.cholesky_solve((inputs.T @ compute_residuals(_ALL) / len(inputs)).to(root), root)

    if rank is None:
        factors = [matrix]
    elif matrix.shape[1] > calibration.config.sketch_width:
        factors = factorizer.factorize_by_sketch(key, matrix, inputs, output_indices, rank)
    else:
        factors = factorizer.factorize_exactly(key, matrix, get_covariance(), output_indices, rank)
    output_mean = input_mean.double()
    for factor in factors:
        output_mean = output_mean @ factor.double()
    bias = None if initial.bias is None else (target_mean - output_mean).to(inputs)
    return DenseWeights(
        tuple(cast_saturating(factor, initial.factors[0].dtype).contiguous() for factor in factors), bias
    )
