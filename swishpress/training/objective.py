"""A job's training objective: a loss, and a cached stream of batches to compute it on."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from swishpress.evaluation.effects import InputEffects
from swishpress.planning import ExecutionPlan
from swishpress.training.loss import DistillationLoss, LossSpec, TrainingBatch
from swishpress.training.sampler import BatchSampler
from swishpress.training.teacher import Teacher


@dataclass(frozen=True)
class ObjectiveConfig:
    # Below this many training examples, real rows and their labels get less weight, since they would be overfitted.
    full_weight_example_count: int = 4000
    # The fraction of real rows in a batch. The others are synthetic, since the bounds count the worst synthetic row.
    real_fraction_without_labels: float = 0.25
    real_fraction_with_labels: float = 0.6
    # Brief fine-tuning of a classifier or a language model does not overfit, and gains most from real rows.
    real_fraction_for_fine_tuning: float = 0.98
    min_rows_per_batch: int = 8
    # The cache is a sliding window on the stream of batches, so the dataset may exceed the device's memory.
    max_cache_bytes: int = 2**28
    max_cached_batch_count: int = 2048
    # A smaller window would be overfitted. Then nothing is cached, and each step gets a new batch.
    min_cached_batch_count: int = 32
    # SOAP preconditions a dimension only if a batch has this many times as many vectors. With labels, a larger one
    # overfits along its low-variance eigenvectors. A large model lacks the memory, and brief fine-tuning the time.
    vectors_per_preconditioned_dimension: int = 4


CONFIG = ObjectiveConfig()


@dataclass(frozen=True)
class ObjectiveSpec:
    """See `LossSpec` for the shared fields."""

    tolerance: float
    vectors_per_batch: int
    uses_labels: bool
    max_output_distance: float | None = None
    effects: InputEffects | None = None
    derivative_tolerance: float | None = None


@dataclass(frozen=True)
class TrainingSet:
    """The data of one training run. Each step takes the batch at one of `indices`: at random if they are cached.

    `compute_loss` takes a batch, the student's outputs and the label weight. `unpaired_fraction` is that of
    `BatchSampler`.
    """

    get_batch: Callable[[int], TrainingBatch]
    indices: Sequence[int]
    compute_loss: Callable[[TrainingBatch, list[Tensor], float], Tensor]
    has_logits: bool
    max_preconditioned_dimension: int
    is_cached: bool = True
    unpaired_fraction: float = 1


class Objective:
    """`get_batch(index, size_factor=1)` returns a `TrainingBatch`, from the cache if it is there."""

    def __init__(self, teacher: Teacher, spec: ObjectiveSpec, plan: ExecutionPlan) -> None:
        self.teacher = teacher
        self.spec = spec
        self.has_logits = not all(task.is_least_squares for task in teacher.tasks)
        row_count = max(CONFIG.min_rows_per_batch, spec.vectors_per_batch // teacher.vectors_per_row)
        row_count = min(row_count, teacher.max_rows_per_batch)
        self.vectors_per_batch = row_count * teacher.vectors_per_row
        self._uses_adapters = plan.get_student_profile(teacher.network.model).uses_adapters

        data_weight = _compute_data_weight(teacher)
        effects = spec.effects if spec.effects and set(spec.effects.tasks) <= set(teacher.tasks) else None
        self.sampler = BatchSampler(
            teacher,
            row_count,
            data_weight * self._get_real_fraction(),
            effects,
            samples_derivatives=bool(spec.derivative_tolerance and teacher.network.head_names),
        )
        loss_spec = LossSpec(
            spec.tolerance,
            label_fraction=data_weight if spec.uses_labels else 0,
            max_output_distance=spec.max_output_distance,
            effects=effects,
            derivative_tolerance=spec.derivative_tolerance,
            derivative_row_count=self.sampler.derivative_row_count,
        )
        first_outputs, first_effect_weights = self.sampler.sample_batch(0)
        self.loss = DistillationLoss(teacher, loss_spec, first_outputs.outputs)
        self.is_least_squares = not (self.has_logits or self.sampler.derivative_row_count or teacher.boundary_stds)

        first_batch = self.loss.build_batch(first_outputs, first_effect_weights)
        self.cached_batch_count = _count_cached_batches(first_batch, plan)
        # The spare quarter is for concurrent trials, whose windows differ.
        self.get_batch = functools.lru_cache(self.cached_batch_count * 5 // 4)(self._build_batch)

    def create_training_set(self, indices: Sequence[int]) -> TrainingSet:
        if self.spec.uses_labels or self.spec.max_output_distance or self._uses_adapters:
            max_dimension = self.vectors_per_batch // CONFIG.vectors_per_preconditioned_dimension
        else:
            # Preconditioning may cost as much as the batch does. The extra dimension is the bias.
            max_dimension = self.vectors_per_batch + 1
        is_cached = self.cached_batch_count > 0
        return TrainingSet(
            self.get_batch,
            indices,
            self.loss.compute_loss,
            self.has_logits,
            max_dimension,
            is_cached,
            self.sampler.unpaired_fraction,
        )

    def _get_real_fraction(self) -> float:
        if not self.spec.uses_labels:
            return CONFIG.real_fraction_without_labels
        if self.has_logits and (self.spec.max_output_distance or self._uses_adapters):
            return CONFIG.real_fraction_for_fine_tuning
        return CONFIG.real_fraction_with_labels

    def _build_batch(self, index: int, size_factor: int = 1) -> TrainingBatch:
        return self.loss.build_batch(*self.sampler.sample_batch(index, size_factor))


def _compute_data_weight(teacher: Teacher) -> float:
    """Return a factor from 0 to 1 for the weight of real rows and of their labels."""
    examples_per_row = teacher.vectors_per_row if teacher.sequences.logits_output else 1
    return math.sqrt(min(1, len(teacher.train_indices) * examples_per_row / CONFIG.full_weight_example_count))


def _count_cached_batches(batch: TrainingBatch, plan: ExecutionPlan) -> int:
    max_bytes = CONFIG.max_cache_bytes // 2 if plan.is_memory_bound else CONFIG.max_cache_bytes
    batch_count = max_bytes // sum(tensor.nbytes for tensor in batch.tensors)
    return min(batch_count, CONFIG.max_cached_batch_count) if batch_count >= CONFIG.min_cached_batch_count else 0
