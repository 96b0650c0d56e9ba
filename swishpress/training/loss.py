"""The distillation loss. Each term is scaled so that 1 is about its check's limit, so none is traded for another."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from swishpress.evaluation.effects import InputEffects
from swishpress.execution.batches import Batch
from swishpress.graph.signature import Array
from swishpress.tasks.task import HeadTensors
from swishpress.training.teacher import Teacher, TeacherOutputs


@dataclass(frozen=True)
class LossConfig:
    # The loss of an error in the input effects that is as large as the effects themselves.
    effect_weight: float = 1
    # An output whose finite differences have a smaller RMS is weighted as if they had this one.
    min_finite_difference: float = 5e-4


CONFIG = LossConfig()


@dataclass(frozen=True)
class LossSpec:
    """What a student is trained for, besides the teacher's tasks.

    Attributes:
        label_fraction: From 0 to 1, how much the labels contribute. It is below 1 on a small dataset.
        max_output_distance: A limit on the distance from the teacher, in its standard deviations.
        derivative_row_count: The rows at the end of each batch that are perturbed copies of its first rows.
    """

    tolerance: float
    label_fraction: float = 0
    max_output_distance: float | None = None
    effects: InputEffects | None = None
    derivative_tolerance: float | None = None
    derivative_row_count: int = 0


@dataclass(frozen=True, eq=False)
class TrainingBatch:
    """`targets` has a list of tensors for each term of the loss."""

    inputs: Batch
    targets: list[list[Tensor]]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs.values.values(), *(tensor for term in self.targets for tensor in term)]

    def replace_tensors(self, tensors: list[Tensor]) -> "TrainingBatch":
        """Return a batch of the same structure. `tensors` is in the order of `self.tensors`."""
        remaining = iter(tensors)
        inputs = replace(self.inputs, values={name: next(remaining) for name in self.inputs.values})
        return TrainingBatch(inputs, [[next(remaining) for _ in term] for term in self.targets])


class DistillationLoss:
    """`sample_outputs` are the teacher's on any training batch, and set the scale of the derivative term."""

    def __init__(self, teacher: Teacher, spec: LossSpec, sample_outputs: list[Tensor]) -> None:
        self._teacher = teacher
        self._spec = spec
        self._boundary_weights = [1 / (spec.tolerance * std) for std in teacher.boundary_stds]
        self._derivative_weights: Tensor | None = None
        if spec.derivative_row_count and spec.derivative_tolerance:
            magnitudes = self._compute_finite_differences(sample_outputs).square().mean(0).sqrt()
            magnitudes = magnitudes.clamp(min=CONFIG.min_finite_difference)
            self._derivative_weights = 1 / (spec.derivative_tolerance * magnitudes)

    def build_batch(self, teacher_outputs: TeacherOutputs, effect_weights: Array | None = None) -> TrainingBatch:
        """Compute the targets. `effect_weights` has a row for each pair of rows that differ in one input."""
        outputs = teacher_outputs.outputs
        heads = self._teacher.network.map_head_names(outputs)
        task_targets = [
            task.build_targets(heads, teacher_outputs.row_indices, self._spec.label_fraction)
            for task in self._teacher.tasks
        ]
        effect_targets = []
        if effect_weights is not None:
            weights = torch.from_numpy(effect_weights * CONFIG.effect_weight**0.5).to(outputs[0])
            effect_targets = [self._compute_effects(heads, len(weights)), weights]
        derivative_targets = [self._compute_finite_differences(outputs)] if self._spec.derivative_row_count else []
        targets = [*task_targets, self._scale_matched_outputs(outputs), effect_targets, derivative_targets]
        return TrainingBatch(teacher_outputs.batch, targets)

    def compute_loss(
        self, batch: TrainingBatch, outputs: list[Tensor], label_weight: float, *, include_derivatives: bool = True
    ) -> Tensor:
        """`label_weight` moves the targets from the teacher's outputs (0) to the labels (1)."""
        heads = self._teacher.network.map_head_names(outputs)
        *task_targets, matched_targets, effect_targets, derivative_targets = batch.targets
        terms = [
            task.compute_loss(heads, targets, self._spec.label_fraction, label_weight)
            for task, targets in zip(self._teacher.tasks, task_targets, strict=True)
        ]
        for actual, expected in zip(self._scale_matched_outputs(outputs), matched_targets, strict=True):
            terms.append((actual - expected).square().sum() / len(actual))
        if effect_targets:
            expected_effects, weights = effect_targets
            errors = self._compute_effects(heads, len(expected_effects)) - expected_effects
            terms.append((errors * weights).square().sum())
        if include_derivatives and self._derivative_weights is not None:
            errors = self._compute_finite_differences(outputs) - derivative_targets[0]
            terms.append((errors * self._derivative_weights).square().mean())
        return sum(terms[1:], terms[0])

    def scale_outputs(self, outputs: list[Tensor]) -> list[Tensor]:
        """Scale `outputs` so that a row's squared errors sum to its loss, to second order."""
        heads = self._teacher.network.map_head_names(outputs)
        task_outputs = [task.scale_outputs(heads, self._spec.label_fraction) for task in self._teacher.tasks]
        return task_outputs + self._scale_matched_outputs(outputs)

    def compute_random_projection(self, outputs: list[Tensor], generator: torch.Generator) -> Tensor:
        """Return a scalar whose gradient's outer product estimates the loss's Gauss-Newton matrix."""
        projections = [(tensor * sample_rademacher(tensor, generator)).sum() for tensor in self.scale_outputs(outputs)]
        return torch.stack(projections).sum()

    def _scale_matched_outputs(self, outputs: list[Tensor]) -> list[Tensor]:
        """Return the terms that no task covers: the boundary tensors, and the distance from the teacher."""
        boundaries = zip(self._teacher.get_boundary_tensors(outputs), self._boundary_weights, strict=True)
        tensors = [tensor * weight for tensor, weight in boundaries]
        if self._spec.max_output_distance:
            tensors += [
                tensor / self._spec.max_output_distance for tensor in self._teacher.standardize_outputs(outputs)
            ]
        return tensors

    def _compute_effects(self, heads: HeadTensors, pair_count: int) -> Tensor:
        assert self._spec.effects is not None
        end = len(next(iter(heads.values()))) - self._spec.derivative_row_count
        pair_heads = {name: values[end - 2 * pair_count : end] for name, values in heads.items()}
        predictions = self._spec.effects.compute_predictions(pair_heads)
        return predictions[pair_count:] - predictions[:pair_count]

    def _compute_finite_differences(self, outputs: list[Tensor]) -> Tensor:
        standardized = torch.cat(self._teacher.standardize_heads(outputs), 1)
        row_count = self._spec.derivative_row_count
        return standardized[-row_count:] - standardized[:row_count]


def sample_rademacher(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return random signs with the shape, type and device of `like`."""
    return 2 * torch.randint(2, like.shape, generator=generator, device=generator.device).to(like) - 1
