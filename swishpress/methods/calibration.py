"""Each layer's inputs on the calibration rows, and the sensitivity of the loss to its outputs.

A layer maps rows X [N, m] to Y [N, n]. Let G [n, n] be the mean of J'J, where J is the Jacobian of the model's outputs
with respect to Y, and let G = R R'. To second order, replacing Y with Y^ adds |(Y - Y^) R|² to the loss.

If the rows fit one batch, all layers are recorded at once. Otherwise they are streamed: a layer's inputs are computed
on request, so layers should be requested in order.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from swishpress.api.errors import Code, SwishpressError, format_names
from swishpress.execution.activations import MIN_VECTOR_COUNT, LayerwiseExecutor, collect_activations, compute_max_abs
from swishpress.execution.batches import Batch
from swishpress.execution.student import Student
from swishpress.methods.linear_algebra import EPSILON, compute_damped_cholesky, replace_non_finite

# Returns a random projection of a student's outputs, whose mean squared gradient is the curvature of the loss.
LossProbe = Callable[[list[Tensor], torch.Generator], Tensor]


@dataclass(frozen=True)
class CalibrationConfig:
    # Above this width, linear algebra of cubic cost is randomized or done in blocks.
    sketch_width: int = 1024
    # For a layer with a longer side, a square matrix costs more time and memory than it could save.
    max_width: int = 4096
    # These replace the two fields above on a GPU.
    gpu_sketch_width: int = 2048
    gpu_max_width: int = 16_384
    # The fraction of G's mean diagonal that is added to it, to regularize dead channels and small samples.
    sensitivity_floor: float = 1e-3
    # The square of a larger activation overflows float32.
    max_activation: float = 1e15
    # Gradients under this fraction of the largest are set to 0, since their products would be slow denormals.
    min_relative_gradient: float = 1e-12
    # When streaming, gradients are taken at this many vectors.
    gradient_vector_count: int = 4096
    # Beyond this many values over all layers, gradients are summed into fewer rows, with random signs.
    max_gradient_values: int = 2**26
    # The number of such rows, at least.
    min_gradient_rows: int = 256
    # The layers whose streamed inputs are cached. A restructured graph may run a block's layers in another order.
    cached_layer_count: int = 3
    # A vector has the full sample weight up to this multiple of the median norm.
    outlier_norm_ratio: float = 2


CONFIG = CalibrationConfig()


@dataclass(eq=False)
class LayerInputs:
    """The input `vectors` [N, m] of one layer.

    For the last layer of a residual block, `skip` is what its outputs are added to. A few tokens have outlying values
    there, and would dominate every fit, so each vector is scaled by its `sample_weights` [N, 1], which are at most 1.
    """

    vectors: Tensor
    skip: Tensor | None = None
    sample_weights: Tensor | None = None
    covariance: Tensor | None = None

    def apply_sample_weights(self, values: Tensor) -> Tensor:
        return values if self.sample_weights is None else values * self.sample_weights

    def compute_mean(self, values: Tensor) -> Tensor:
        if self.sample_weights is None:
            return values.mean(0)
        squared_weights = self.sample_weights[:, 0].square()
        return squared_weights @ values / squared_weights.sum()


class Calibration:
    """Statistics of `student` on `batches`, by layer key, computed on first use.

    Layers of at least `float32_min_width` are analyzed in float32 instead of float64. That takes half the time, and
    loses the directions whose standard deviation is under a thousandth of the largest.

    Attributes:
        releases_memory: Whether to return freed memory to the system after each layer is fitted.
        has_summed_gradients: If false, row i of `output_gradients` belongs to input vector i, up to its sign.
    """

    def __init__(
        self,
        student: Student,
        batches: Sequence[Batch],
        probe: LossProbe,
        seed: int,
        float32_min_width: float,
        *,
        releases_memory: bool = False,
    ) -> None:
        self.releases_memory = releases_memory
        self.student = student
        self.batches = batches
        self.config = CONFIG
        if student.device.type != "cpu":
            self.config = replace(CONFIG, sketch_width=CONFIG.gpu_sketch_width, max_width=CONFIG.gpu_max_width)
        self.is_streamed = len(batches) > 1
        self.has_summed_gradients = False
        self._probe = probe
        self._seed = seed
        self._float32_min_width = float32_min_width
        self._keys = [layer.key for layer in student.model.layers]
        self.weights = dict(zip(self._keys, student.weights, strict=True))
        self._blocks = {
            self._keys[block.last_layer]: block for block in student.interpreter.blocks if block.gain is None
        }
        self._recorded_inputs: dict[str, LayerInputs] = {}
        self._streamed_inputs: dict[str, LayerInputs] = {}
        self._executor: LayerwiseExecutor | None = None
        self._visited_keys: set[str] = set()

    @cached_property
    def output_gradients(self) -> dict[str, Tensor]:
        """The probe's gradients by each layer's outputs. Their mean square is the layer's effect on one row's loss."""
        generator = self.create_generator()
        if self.is_streamed:
            return self._accumulate_gradients(generator)
        gradients = {}
        for key, (inputs, layer_gradients) in self._record_batch(self.batches[0], generator).items():
            self._recorded_inputs[key] = LayerInputs(inputs)
            gradients[key] = layer_gradients
        return gradients

    @cached_property
    def calibrated_keys(self) -> set[str]:
        """The layers that received enough vectors."""
        return {key for key, gradients in self.output_gradients.items() if len(gradients) >= MIN_VECTOR_COUNT}

    @cached_property
    def calibrated_indices(self) -> list[int]:
        """The indices of those layers, in execution order."""
        return [index for index in self.student.interpreter.layer_order if self._keys[index] in self.calibrated_keys]

    def get_inputs(self, key: str) -> LayerInputs:
        """Return the inputs of a calibrated layer. When streaming, they are those of its first use."""
        if not self.is_streamed and key in self.calibrated_keys and key not in self._blocks:
            return self._recorded_inputs[key]
        if key not in self._streamed_inputs:
            self._stream_to_layer(key)
        return self._streamed_inputs[key]

    def release_streamed_inputs(self) -> None:
        """They are computed again on the next request."""
        self._executor = None
        self._streamed_inputs = {}

    def create_generator(self) -> torch.Generator:
        return torch.Generator(self.student.device).manual_seed(self._seed)

    def get_dtype(self, width: int) -> torch.dtype:
        return torch.float32 if width >= self._float32_min_width else torch.float64

    def compute_center(self, key: str, values: Tensor) -> Tensor:
        """Return the weighted mean of `values`, or zeros if the layer has no bias that could absorb a mean."""
        if self.weights[key].bias is None:
            return values.new_zeros(values.shape[1])
        return self.get_inputs(key).compute_mean(values)

    def compute_second_moment(self, vectors: Tensor) -> Tensor:
        """Return X'X / N."""
        vectors = vectors.to(torch.promote_types(vectors.dtype, self.get_dtype(vectors.shape[1])))
        return (vectors.T @ vectors).div_(len(vectors))

    def get_input_covariance(self, key: str) -> Tensor:
        inputs = self.get_inputs(key)
        if inputs.covariance is None:
            centered = inputs.apply_sample_weights(inputs.vectors - self.compute_center(key, inputs.vectors))
            inputs.covariance = self.compute_second_moment(centered)
        return inputs.covariance

    def compute_sensitivity_root(
        self, key: str, output_indices: Tensor | slice = slice(None), *, sketch_width: int | None = None
    ) -> tuple[Tensor, float]:
        """Return R / scale, and the scale, which keeps R within the range of float32.

        If the layer has more outputs than `sketch_width`, R is a random sketch with that many columns.
        """
        gradients = self.output_gradients[key][:, output_indices].to(torch.float32, copy=True).nan_to_num_(0, 0, 0)
        row_count, width = gradients.shape
        scale = max(compute_max_abs(gradients), 1 / self.config.max_activation)
        torch.hardshrink(gradients.div_(scale), self.config.min_relative_gradient, out=gradients)
        diagonal = gradients.norm(dim=0).square() / row_count
        floor = self.config.sensitivity_floor * diagonal.mean()
        # Fewer rows than outputs leave directions unobserved, which are no cheaper to lose than the others.
        shrinkage = min(1, width / row_count / 2) if self.has_summed_gradients else 0
        floor = floor + shrinkage * diagonal
        dtype = self.get_dtype(width)
        if not sketch_width or width <= sketch_width:
            sensitivity = (gradients.T @ gradients).div_(row_count).to(dtype)
            sensitivity.diagonal().add_(floor)
            return compute_damped_cholesky(sensitivity, 1e-12), scale
        generator = self.create_generator()
        draws = torch.randn(row_count + width, sketch_width, generator=generator, device=generator.device).to(gradients)
        projection, noise = draws.split([row_count, width])
        root = noise.mul_(floor[:, None].sqrt()).addmm_(gradients.T, projection, alpha=row_count**-0.5)
        return root.to(dtype) / sketch_width**0.5, scale

    def _record_batch(self, batch: Batch, generator: torch.Generator) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each layer's inputs and output gradients. When streaming, the inputs have no columns."""
        interpreter = self.student.interpreter
        calls = list[tuple[str, Tensor, Tensor]]()

        def record_call(layer_index: int, inputs: Tensor, outputs: Tensor) -> None:
            self._validate_magnitude(layer_index, max(compute_max_abs(inputs), compute_max_abs(outputs)))
            calls.append((self._keys[layer_index], inputs.detach(), outputs))

        results = collect_activations(self.student, batch, record_call, requires_grad=True)
        # With random signs, one backward pass gives J'J for all outputs at once, in expectation.
        projection = self._probe(interpreter.flatten_outputs(batch, results), generator)
        del results
        layer_outputs = [outputs for *_, outputs in calls]
        # The zero term keeps the sum differentiable if the probe depends on no layer.
        gradients = torch.autograd.grad(projection + 0 * layer_outputs[0].sum(), layer_outputs, materialize_grads=True)
        uses = defaultdict[str, list[tuple[Tensor, Tensor]]](list)
        for (key, inputs, _), gradient in zip(calls, gradients, strict=True):
            vectors = interpreter.flatten_vectors(batch, inputs[..., :0] if self.is_streamed else inputs)
            uses[key].append((vectors, interpreter.flatten_vectors(batch, gradient)))
        records = {}
        for key, pairs in uses.items():
            inputs, gradient = (torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*pairs, strict=True))
            if len(gradient) != batch.padded_row_count:
                gradient = gradient * (len(gradient) / batch.padded_row_count) ** 0.5
            records[key] = (inputs, gradient)
        return records

    def _validate_magnitude(self, layer_index: int, magnitude: float) -> None:
        if not magnitude < self.config.max_activation:
            name = self.student.model.layers[layer_index].name
            raise SwishpressError(
                Code.DATASET_MISMATCH,
                f"On these rows, values reach {magnitude:.2g} at the layer {format_names([name])}. "
                "Look for a placeholder or a damaged number in the data or the weights.",
            )

    def _accumulate_gradients(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Sum the batches' gradients into a bounded number of rows, with random signs: a count sketch."""
        config = self.config
        total_width = sum(weights.shape[1] for weights in self.student.weights)
        max_rows = max(config.min_gradient_rows, config.max_gradient_values // total_width)
        row_count = min(max_rows, config.gradient_vector_count)
        sums: dict[str, Tensor] = {}
        counts = defaultdict[str, int](int)
        for batch in self.batches:
            for key, (_, gradients) in self._record_batch(batch, generator).items():
                if key not in sums:
                    # The gradients only weight directions, so the precision of bfloat16 is enough.
                    sums[key] = gradients.new_zeros(row_count, gradients.shape[1], dtype=torch.bfloat16)
                indices = (counts[key] + torch.arange(len(gradients), device=gradients.device)) % row_count
                bits = torch.randint(2, (len(gradients), 1), generator=generator, device=generator.device)
                signs = 2 * bits.to(gradients) - 1
                sums[key].index_add_(0, indices, (replace_non_finite(gradients) * signs).bfloat16())
                counts[key] += len(gradients)
            if max(counts.values(), default=0) >= config.gradient_vector_count:
                break
        self.has_summed_gradients = any(count > row_count for count in counts.values())
        return {key: sums[key][:count].mul_(min(1, row_count / max(count, 1)) ** 0.5) for key, count in counts.items()}

    def _stream_to_layer(self, target_key: str) -> None:
        interpreter = self.student.interpreter
        order = [self._keys[index] for index in interpreter.layer_order]
        cache_size = self.config.cached_layer_count if interpreter.blocks else 1
        if self._executor is None or target_key in self._visited_keys:
            self._executor = LayerwiseExecutor(self.student, self.batches)
            self._visited_keys = set()
        while target_key not in self._visited_keys and self._executor.layer_index is not None:
            key = self._keys[self._executor.layer_index]
            if key in self._visited_keys:
                self._executor.apply_layer(self.weights[key])
                continue
            self._visited_keys.add(key)
            if order.index(target_key) - order.index(key) < cache_size:
                self._streamed_inputs = dict(deque(self._streamed_inputs.items(), cache_size - 1))
                self._streamed_inputs[key] = self._capture_inputs(self._executor, key)

    def _capture_inputs(self, executor: LayerwiseExecutor, key: str) -> LayerInputs:
        vectors = executor.get_inputs()
        weights = self.weights[key]
        skip = executor.get_aligned_value(self._blocks[key].skip) if key in self._blocks else None
        if skip is None or skip.shape[1] != weights.shape[1] or not compute_max_abs(skip) < self.config.max_activation:
            return LayerInputs(vectors)
        norms = (skip + weights(vectors)).norm(dim=1, keepdim=True).clamp(min=EPSILON)
        return LayerInputs(vectors, skip, (self.config.outlier_norm_ratio * norms.median() / norms).clamp(max=1))
