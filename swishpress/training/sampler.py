"""Draw the rows of each training batch.

A batch holds, in order: real rows, synthetic rows, pairs of rows that differ in one input, and perturbed copies of the
first real rows. The last two kinds are present only if input effects or derivatives are trained.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from swishpress.data.perturb import add_rademacher_noise
from swishpress.evaluation.effects import InputEffects
from swishpress.graph.signature import Array, Inputs, concatenate_rows, select_rows
from swishpress.training.teacher import Teacher, TeacherOutputs


@dataclass(frozen=True)
class SamplerConfig:
    # Row pairs for the input effects, as a fraction of a batch's real and synthetic rows.
    effect_pair_fraction: float = 1 / 16
    max_derivative_row_count: int = 128
    # The step of the finite differences, in each input column's standard deviations.
    derivative_step: float = 0.05
    # The rows of this many consecutive batches are sorted by length together.
    sorted_batch_count: int = 8


CONFIG = SamplerConfig()


class BatchSampler:
    """A batch depends on its index alone, so concurrent trials get the same batches in any order.

    `unpaired_fraction` is the fraction of a batch that is real or synthetic rows. The differences within the pairs
    that follow them are small, so input noise would dominate those.
    """

    def __init__(
        self,
        teacher: Teacher,
        row_count: int,
        real_fraction: float,
        effects: InputEffects | None,
        *,
        samples_derivatives: bool,
    ) -> None:
        self._teacher = teacher
        self._effects = effects
        self._real_count = max(1, round(row_count * real_fraction))
        self._synthetic_count = row_count - self._real_count
        self._pair_count = math.ceil(row_count * CONFIG.effect_pair_fraction)
        self.derivative_row_count = min(CONFIG.max_derivative_row_count, self._real_count) if samples_derivatives else 0
        paired_row_count = (2 * self._pair_count if effects else 0) + self.derivative_row_count
        self.unpaired_fraction = row_count / (row_count + paired_row_count)
        self.batches_per_epoch = math.ceil(len(teacher.train_indices) / self._real_count)
        self._get_epoch = functools.lru_cache(2)(self._shuffle_epoch)

    def sample_batch(self, index: int, size_factor: int = 1) -> tuple[TeacherOutputs, Array | None]:
        """Return the teacher's outputs on a batch of `size_factor` times the usual size, and its effect weights."""
        teacher = self._teacher
        rng = np.random.default_rng([teacher.seed, index, size_factor])
        real_count = size_factor * self._real_count
        row_indices = self._select_real_rows(index * real_count, real_count)
        extra_rows = teacher.generate_synthetic_rows(size_factor * self._synthetic_count, rng, row_indices)
        effect_weights = None
        if self._effects:
            pairs, effect_weights = _sample_effect_pairs(self._effects, size_factor * self._pair_count, rng)
            extra_rows = concatenate_rows(extra_rows, pairs)
        if self.derivative_row_count:
            perturbed = add_rademacher_noise(select_rows(teacher.inputs, row_indices), CONFIG.derivative_step, rng)
            extra_rows = concatenate_rows(extra_rows, select_rows(perturbed, slice(self.derivative_row_count)))
        return teacher.compute_outputs(row_indices, extra_rows), effect_weights

    def _shuffle_epoch(self, epoch: int) -> Array:
        shuffled = np.random.default_rng([self._teacher.seed, epoch]).permutation(self._teacher.train_indices)
        return self._teacher.sort_by_length(shuffled, CONFIG.sorted_batch_count * self._real_count)

    def _select_real_rows(self, start: int, row_count: int) -> Array:
        """Return a range of the infinite sequence of shuffled epochs."""
        epoch_length = len(self._teacher.train_indices)
        first_epoch, offset = divmod(start, epoch_length)
        later_epochs = range(first_epoch + 1, first_epoch + math.ceil((offset + row_count) / epoch_length))
        parts = [self._get_epoch(first_epoch)[offset : offset + row_count]]
        parts += [self._get_epoch(epoch)[:row_count] for epoch in later_epochs]
        return np.concatenate(parts)[:row_count]


def _sample_effect_pairs(effects: InputEffects, pair_count: int, rng: np.random.Generator) -> tuple[Inputs, Array]:
    """Return base rows followed by their changed copies, and weights that average the squared relative errors."""
    is_material = effects.loss_weights > 0
    choices = rng.choice(np.flatnonzero(is_material.any(1)), pair_count)
    row_indices = rng.integers(effects.interventions.row_count, size=pair_count)
    base_rows = effects.interventions.get_base_rows(row_indices)
    changed_rows = effects.interventions.build_changed_rows(row_indices, effects.column_indices[choices])
    weights = effects.loss_weights[choices] / np.sqrt(is_material[choices].sum())
    return concatenate_rows(base_rows, changed_rows), weights
