"""Gaussian noise on the inputs of the first layers, which keeps a small classifier from memorizing its rows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from swishpress.execution.activations import MIN_VECTOR_COUNT, collect_activations
from swishpress.execution.batches import Batch
from swishpress.execution.student import Student
from swishpress.tasks.classification import Classification


@dataclass(frozen=True)
class InputNoiseConfig:
    # The number of precomputed noise tensors.
    sample_count: int = 256
    # The range that is searched, in standard deviations of the inputs. The best level is about 0.12 for 16
    # measurements of a letter, and 0.8 for 784 pixels.
    min_level: float = 0.03
    max_level: float = 1.5
    bisection_count: int = 5
    # The fraction of the teacher's predictions that the noise may change.
    max_disagreement: float = 0.025


CONFIG = InputNoiseConfig()


class InputNoise:
    """Noise of `level` standard deviations of each input on `batch`.

    A first layer is recognized by inputs that do not require a gradient, since they come from no other layer.
    Only the first `row_fraction` of a batch's rows get noise.
    """

    def __init__(
        self, student: Student, batch: Batch, level: float, rng: np.random.Generator, row_fraction: float = 1
    ) -> None:
        self._rng = rng
        self._row_fraction = row_fraction
        self._scales: dict[int, Tensor] = {}
        input_sizes = [1]

        def observe_layer(layer_index: int, inputs: Tensor, _outputs: Tensor) -> None:
            is_shared = len(student.model.layers[layer_index].uses) > 1
            if not (inputs.requires_grad or is_shared) and inputs.numel() >= MIN_VECTOR_COUNT * inputs.shape[-1]:
                self._scales[layer_index] = level * inputs.reshape(-1, inputs.shape[-1]).std(0)
                input_sizes.append(inputs.numel())

        if level:
            collect_activations(student, batch, observe_layer, requires_grad=True)
        # The samples are windows on one long draw, since a new draw would take longer than a training step.
        size = max(input_sizes)
        values = torch.from_numpy(rng.standard_normal(2 * size, np.float32)).to(student.device)
        starts = rng.integers(size, size=CONFIG.sample_count if level else 1)
        self._samples = [values[start : start + size] for start in starts]

    def sample_noise(self) -> Tensor:
        return self._samples[int(self._rng.random() * len(self._samples))]

    def add_noise(self, layer_index: int, inputs: Tensor, noise: Tensor) -> Tensor:
        """Return `inputs`, with a result of `sample_noise` added if they are those of a first layer."""
        if layer_index not in self._scales or inputs.requires_grad or inputs.numel() > len(noise):
            return inputs
        scales = self._scales[layer_index].expand(inputs.shape).clone()
        scales[round(self._row_fraction * len(inputs)) :] = 0
        return inputs + noise[: inputs.numel()].view(inputs.shape).to(inputs) * scales


def calibrate_input_noise(teacher: Student, batch: Batch, task: Classification, seed: int) -> float:
    """Return the highest level that hardly changes the teacher's predictions, so that noisy rows keep their labels."""
    input_noise = InputNoise(teacher, batch, 1, np.random.default_rng(seed))
    unit_noise = input_noise.sample_noise()
    clean_heads = teacher.map_head_names(teacher(batch))

    def measure_disagreement(level: float) -> float:
        noise = level * unit_noise

        def apply_layer(layer_index: int, inputs: Tensor) -> Tensor:
            return teacher.apply_layer(layer_index, input_noise.add_noise(layer_index, inputs, noise)).requires_grad_()

        return task.compute_disagreement(clean_heads, teacher.map_head_names(teacher(batch, apply_layer)))

    low = CONFIG.min_level
    high = CONFIG.max_level
    for _ in range(CONFIG.bisection_count):
        middle = (low * high) ** 0.5
        if measure_disagreement(middle) <= CONFIG.max_disagreement:
            low = middle
        else:
            high = middle
    return float(low)
