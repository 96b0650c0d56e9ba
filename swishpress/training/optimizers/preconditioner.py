"""Reparametrize a student, so that each trained matrix has inputs and outputs of about unit scale.

One learning rate then suits every layer, whatever the units of the data, and however the original was trained.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from swishpress.execution.activations import MIN_VECTOR_COUNT, collect_activations
from swishpress.execution.batches import Batch
from swishpress.execution.student import Student
from swishpress.execution.weights import DenseWeights
from swishpress.graph.half_precision import multiply_matrix
from swishpress.training.lora import LoraAdapter

# The lower bound of every scale, against division by zero.
_MIN_SCALE = 1e-20


@dataclass(frozen=True)
class PreconditionerConfig:
    # A column's scale is at least the geometric mean of its RMS and this fraction of its largest deviation, so that
    # an input that is rarely far from its mean does not get a huge weight.
    range_fraction: float = 0.15
    # Activations and logits have the natural scale 1, until their RMS exceeds this.
    max_natural_rms: float = 8
    # A column that varies by less than this fraction of its magnitude varies only by rounding.
    rounding_threshold: float = 1e-5
    # A channel that is nearly dead on one batch may be active on others, so its scale is at least this fraction of
    # the layer's RMS scale.
    min_relative_scale: float = 0.02
    # The lower bound of the factor by which a bottleneck's scale is rebalanced.
    min_balance: float = 1e-3
    # With `uses_adapters`, a layer with at least this many weights is trained through one.
    min_adapter_weights: int = 2**14


CONFIG = PreconditionerConfig()


@dataclass(frozen=True)
class Preconditioner:
    """Factor i of a layer is `gains[i]` times parameter matrix i. The last matrix holds any bias as one more row.

    With that row at zero, inputs at `input_center` [1, m] give outputs at `output_center`. The row is in units of
    `output_scales`. `input_center` is None for a layer without a bias.
    """

    gains: list[Tensor]
    input_center: Tensor | None
    output_center: Tensor
    output_scales: Tensor

    def to_parameters(self, weights: DenseWeights) -> list[Tensor]:
        parameters = [factor / gain for gain, factor in zip(self.gains, weights.factors, strict=True)]
        if self.input_center is not None:
            bias_row = (weights(self.input_center) - self.output_center) / self.output_scales
            parameters[-1] = torch.cat([parameters[-1], bias_row])
        return parameters

    def to_weights(self, parameters: Sequence[Tensor]) -> DenseWeights:
        # The optimizer holds all layers in the widest type among them.
        *leading, last = (matrix.to(self.output_center) for matrix in parameters)
        matrices = [*leading, last if self.input_center is None else last[:-1]]
        linear = DenseWeights(tuple(gain * matrix for gain, matrix in zip(self.gains, matrices, strict=True)), None)
        if self.input_center is None:
            return linear
        bias = self.output_center + self.output_scales * last[-1:] - linear(self.input_center)
        return DenseWeights(linear.factors, bias.view(-1))

    def to_function(self, parameters: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
        return self.to_weights(parameters)

    def compute_jacobian(self, weights: DenseWeights, inputs: Tensor, output_gradients: Tensor) -> Tensor:
        """Return each row's gradient by the flattened parameters, from its gradient by the layer's outputs."""
        if self.input_center is not None:
            inputs = inputs - self.input_center
        factor_terms = [(inputs, output_gradients)]
        if weights.rank is not None:
            first, second = weights.cast_half_to_float().factors
            factor_terms = [(inputs, output_gradients @ second.T), (inputs @ first, output_gradients)]
        columns = [
            (factor_inputs[:, :, None] * gradients[:, None] * gain).flatten(1)
            for (factor_inputs, gradients), gain in zip(factor_terms, self.gains, strict=True)
        ]
        if self.input_center is not None:
            columns.append(output_gradients * self.output_scales)
        return torch.cat(columns, 1)


class Parametrization:
    """Maps one flat list of parameter matrices to a student's weights. Scales are estimated on `batch`.

    Attributes:
        layers: The transform of each layer that `batch` reaches, by layer index. The other layers are not trained.
        initial_parameters: The parameters that give the student's own weights.
    """

    def __init__(self, student: Student, batch: Batch, *, has_logits: bool, uses_adapters: bool = False) -> None:
        self._uses_adapters = uses_adapters
        self._student = student
        self._has_logits = has_logits
        all_channels = student.interpreter.channels
        hidden_channels = [channels for channels in all_channels if channels.producers]
        # Without a normalization or per-channel constants, only activation functions lie between the layers.
        plain_channels = [
            channels for channels in hidden_channels if not (channels.constants or channels.has_normalization)
        ]
        self._first_layers = student.interpreter.first_layers
        self._inner_layers = {index for channels in hidden_channels for index in channels.producers}
        self._before_activation = {index for channels in plain_channels for index in channels.producers}
        self._after_activation = {index for channels in plain_channels for index in channels.consumers}
        self.layers: dict[int, Preconditioner | LoraAdapter] = {}
        self.initial_parameters: list[Tensor] = []
        self._parameter_slices: dict[int, slice] = {}

        def add_layer(layer_index: int, inputs: Tensor, outputs: Tensor) -> None:
            inputs = student.interpreter.flatten_vectors(batch, inputs)
            if layer_index in self.layers or len(inputs) < MIN_VECTOR_COUNT:
                return
            transform = self._create_transform(layer_index, inputs, student.interpreter.flatten_vectors(batch, outputs))
            self.layers[layer_index] = transform
            start = len(self.initial_parameters)
            self.initial_parameters += transform.to_parameters(student.weights[layer_index])
            self._parameter_slices[layer_index] = slice(start, len(self.initial_parameters))

        collect_activations(student, batch, add_layer)

    def build_student(self, parameters: Sequence[Tensor]) -> Student:
        weights = list(self._student.weights)
        for layer_index, transform, layer_parameters in self._split_parameters(parameters):
            weights[layer_index] = transform.to_weights(layer_parameters)
        return self._student.replace_weights(weights)

    def build_layer_functions(
        self, parameters: Sequence[Tensor], transforms: Mapping[int, Preconditioner] | None = None
    ) -> list[Callable[[Tensor], Tensor]]:
        """Return every layer as a function, with no adapter merged. `transforms` replace those in `layers`."""
        functions: list[Callable[[Tensor], Tensor]] = list(self._student.weights)
        for layer_index, transform, layer_parameters in self._split_parameters(parameters):
            functions[layer_index] = (transforms[layer_index] if transforms else transform).to_function(
                layer_parameters
            )
        return functions

    def _split_parameters(
        self, parameters: Sequence[Tensor]
    ) -> Iterator[tuple[int, Preconditioner | LoraAdapter, Sequence[Tensor]]]:
        for layer_index, transform in self.layers.items():
            yield layer_index, transform, parameters[self._parameter_slices[layer_index]]

    def _create_transform(self, layer_index: int, inputs: Tensor, outputs: Tensor) -> Preconditioner | LoraAdapter:
        model = self._student.model
        weights = self._student.weights[layer_index]
        if self._uses_adapters and weights.weight_count >= CONFIG.min_adapter_weights:
            return _create_adapter(
                weights, multiply_matrix(inputs, weights.factors[0]) if weights.rank else inputs, outputs
            )
        weights = weights.cast_half_to_float()
        input_center = _compute_center(weights, inputs)
        output_center = _compute_center(weights, outputs)
        input_scales = _compute_column_scales(inputs, input_center)
        output_scales = _compute_column_scales(outputs, output_center)
        if layer_index in self._after_activation:
            input_scales = _compute_natural_scales(input_scales)
        elif layer_index not in self._first_layers:
            input_scales = input_scales.maximum(CONFIG.min_relative_scale * input_scales.square().mean().sqrt())
        if layer_index in self._before_activation:
            output_center = torch.zeros_like(output_center)
            output_scales = _compute_natural_scales(output_scales)
        elif self._has_logits or layer_index in self._inner_layers or model.layers[layer_index].hidden:
            output_scales = output_scales.minimum(_compute_natural_scales(output_scales))
        gains = [output_scales / input_scales[:, None]]
        if weights.rank is not None:
            bottleneck_scales = _compute_bottleneck_scales(weights.factors, inputs - input_center, output_scales)
            gains = [bottleneck_scales / input_scales[:, None], output_scales / bottleneck_scales[:, None]]
        return Preconditioner(gains, None if weights.bias is None else input_center, output_center, output_scales)


def _create_adapter(weights: DenseWeights, inputs: Tensor, outputs: Tensor) -> LoraAdapter:
    """A few tokens have outlying values in a few columns, so the output scale is that of the median vector."""
    input_center = _compute_center(weights, inputs)
    input_scales = _compute_column_scales(inputs, input_center)
    output_scale = (outputs - outputs.median(0).values).square().mean(1).median().sqrt()
    return LoraAdapter(
        weights, input_center, input_scales.maximum(input_scales.median()), output_scale.clamp(min=_MIN_SCALE)
    )


def _compute_center(weights: DenseWeights, values: Tensor) -> Tensor:
    """A layer without a bias cannot absorb a mean, so its values are not centered."""
    return values.new_zeros(1, values.shape[1]) if weights.bias is None else values.mean(0, keepdim=True)


def _compute_column_scales(values: Tensor, center: Tensor | float = 0) -> Tensor:
    """Return each column's RMS about `center`, raised for heavy tails. A constant column gets the others' scale."""
    is_varying = values.amax(0) - values.amin(0) > CONFIG.rounding_threshold * values.abs().amax(0)
    centered = values - center
    scales = centered.square().mean(0).sqrt()
    scales = scales.maximum((scales * CONFIG.range_fraction * centered.abs().amax(0)).sqrt())
    rms_scale = scales.square().mean().sqrt()
    default_scale = rms_scale.where(is_varying.any() & (rms_scale > 0), scales.max().clamp(min=1))
    return scales.where(is_varying, default_scale).clamp(min=_MIN_SCALE)


def _compute_natural_scales(scales: Tensor) -> Tensor:
    """Return 1 for every column, or more if the RMS of `scales` exceeds `max_natural_rms`."""
    return (scales.square().mean().sqrt() / CONFIG.max_natural_rms).clamp(min=1).expand_as(scales)


def _compute_bottleneck_scales(factors: Sequence[Tensor], inputs: Tensor, output_scales: Tensor) -> Tensor:
    """Return units for the values between two factors, in which both parameter matrices have the same scale."""
    scales = _compute_column_scales(inputs @ factors[0])
    rank, output_size = factors[1].shape
    effects: Tensor = scales * (factors[1] / output_scales).norm(dim=1) * (rank / output_size) ** 0.5
    return scales / effects.sqrt().clamp(min=CONFIG.min_balance)
