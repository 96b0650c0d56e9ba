"""Check that changing one input moves a candidate's predictions as it moves the baseline's.

A score against noisy labels cannot see an effect that is small beside the noise, such as a treatment's uplift. For
each input column and prediction, the baseline's effects d on a sample of row pairs have two components: their mean,
and their variation between rows. In a column of few levels, each pair of levels has its own mean. The candidate's
effects are projected on each component that is material, and must retain it. The check needs no unseen rows, and fails
only on a loss that sampling error cannot explain.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from swishpress.api.check_id import CheckId
from swishpress.api.errors import SwishpressError
from swishpress.data.interventions import Interventions
from swishpress.evaluation.results import CheckResult
from swishpress.execution.runner import Predictor
from swishpress.graph.signature import Array, Inputs, concatenate_rows
from swishpress.tasks.scales import compute_robust_std
from swishpress.tasks.task import FIDELITY, HeadTensors, RowPrediction


@dataclass(frozen=True)
class EffectConfig:
    # The smallest material mean effect, in standard deviations of the prediction. A detectable one is material too.
    min_mean_effect: float = 0.02
    # The smallest material standard deviation of an effect. It is larger, since a fit to noise also has such effects.
    min_effect_variation: float = 0.08
    # A loss counts only beyond this many standard errors.
    z_critical: float = 3
    min_pairs_per_column: int = 16
    max_pairs_per_column: int = 1024
    max_pair_count: int = 2**14
    # Screening runs once, and on the baseline alone, so it may take this many batches of `max_pair_count` pairs.
    screening_batch_count: int = 4
    min_screening_pairs_per_column: int = 2
    # If there are too many columns to screen, a binary column's prevalence is multiplied by this to order them.
    binary_priority: float = 4


CONFIG = EffectConfig()


class InputEffects:
    """The baseline's material effects on the predictions of `tasks`, measured on about `max_pair_count` row pairs.

    `column_indices` are the columns of `interventions` that have one. `loss_weights` is [those columns, predictions]:
    the inverse of each material effect's RMS, and 0 for the others.
    """

    def __init__(
        self, baseline: Predictor, tasks: Sequence[RowPrediction], interventions: Interventions, max_pair_count: int
    ) -> None:
        self.interventions = interventions
        self.tasks = tasks
        self._max_pair_count = max_pair_count

        base_rows = interventions.get_base_rows(np.arange(min(interventions.row_count, CONFIG.max_pairs_per_column)))
        stds = compute_robust_std(self._compute_predictions(baseline, base_rows))
        # A prediction without an advantage over a constant has only spurious effects.
        is_informative = np.concatenate([task.is_informative for task in tasks])
        detectable_effects = np.concatenate([task.detectable_effects for task in tasks])
        min_means = np.where(is_informative, np.minimum(CONFIG.min_mean_effect * stds, detectable_effects), np.inf)
        min_variations = np.where(is_informative, CONFIG.min_effect_variation * stds, np.inf)
        self.column_indices = self._select_columns(baseline, min_means / 2)

        pairs_per_column = min(max_pair_count, CONFIG.max_pair_count) // max(1, len(self.column_indices))
        self._expected = self._sample_effects(baseline, max(CONFIG.min_pairs_per_column, pairs_per_column))
        transition_ids = interventions.transition_ids[: self._expected.shape[1], self.column_indices].T
        means = _compute_group_means(self._expected, transition_ids)
        prevalence = interventions.prevalence[self.column_indices, None]
        # Each projects an error in the effects on one component, relative to that component's size.
        self._projections = []
        has_effect = np.zeros((len(self.column_indices), len(stds)), bool)
        for component, min_size in ((means, min_means), (self._expected - means, min_variations)):
            sizes = _compute_rms(component)
            is_material = sizes * prevalence >= min_size
            self._projections.append(_compute_masked_inverse(np.square(sizes), is_material)[:, None] * component)
            has_effect |= is_material
        self.loss_weights = _compute_masked_inverse(_compute_rms(self._expected), has_effect)

    def _select_columns(self, baseline: Predictor, min_sizes: Array) -> Array:
        """Return the columns whose RMS effect reaches `min_sizes`. If there are too many, those with the largest."""
        interventions = self.interventions
        priorities = interventions.prevalence * (interventions.directions != 0).mean(0)
        priorities[interventions.is_binary] *= CONFIG.binary_priority
        pair_count = CONFIG.screening_batch_count * self._max_pair_count
        column_count = min(int(np.count_nonzero(priorities)), pair_count // CONFIG.min_screening_pairs_per_column)
        columns = np.argsort(-priorities, kind="stable")[:column_count]
        if not column_count:
            return columns
        pairs_per_column = min(CONFIG.min_pairs_per_column, pair_count // column_count)
        batch_sizes = []
        for batch in np.array_split(columns, math.ceil(column_count * pairs_per_column / self._max_pair_count)):
            self.column_indices = batch
            batch_sizes.append((_compute_rms(self._sample_effects(baseline, pairs_per_column)) / min_sizes).max(1))
        sizes = np.concatenate(batch_sizes) * interventions.prevalence[columns]
        largest = np.argsort(-sizes, kind="stable")[: self._max_pair_count // CONFIG.min_pairs_per_column]
        return np.sort(columns[largest[sizes[largest] >= 1]])

    def compute_predictions(self, heads: HeadTensors) -> Tensor:
        return torch.cat([task.compute_predictions(heads) for task in self.tasks], 1)

    def _compute_predictions(self, model: Predictor, inputs: Inputs) -> Array:
        outputs = model(inputs, None)
        names = {name for task in self.tasks for name in task.columns.heads}
        return self.compute_predictions({name: torch.tensor(outputs[name]).double() for name in names}).numpy()

    def _sample_effects(self, baseline: Predictor, pairs_per_column: int) -> Array:
        """Build the row pairs that later measurements use, and return the baseline's effects on them."""
        row_indices = np.arange(min(pairs_per_column, CONFIG.max_pairs_per_column, self.interventions.row_count))
        self._directions = self.interventions.directions[: len(row_indices), self.column_indices].T[:, :, None]
        self._inputs = self.interventions.get_base_rows(row_indices)
        if len(self.column_indices):
            changed_rows = self.interventions.build_changed_rows(
                np.tile(row_indices, len(self.column_indices)), np.repeat(self.column_indices, len(row_indices))
            )
            self._inputs = concatenate_rows(self._inputs, changed_rows)
        effects = self._measure_effects(baseline)
        # The baseline may be undefined on a changed row. Such a pair counts as having no effect.
        self._directions = self._directions * np.isfinite(effects).all(2, keepdims=True)
        return np.where(self._directions, effects, 0)

    def _measure_effects(self, model: Predictor) -> Array:
        """Return [columns, pairs, predictions]: the change in each prediction as the column increases."""
        predictions = self._compute_predictions(model, self._inputs)
        predictions = predictions.reshape(1 + len(self.column_indices), -1, predictions.shape[1])
        with np.errstate(invalid="ignore"):
            return np.where(self._directions, (predictions[1:] - predictions[0]) * self._directions, 0)

    def check_model(self, model: Predictor, tolerance: float) -> tuple[CheckResult, int]:
        """Return the largest relative change in a material component, and the index of its input column."""
        errors = np.nan_to_num(self._measure_effects(model) - self._expected, nan=1e30, posinf=1e30, neginf=1e30)
        changes = []
        for projection in self._projections:
            projected = errors * projection
            standard_errors = projected.std(1) / np.sqrt(projected.shape[1])
            changes.append(np.abs(projected.mean(1)) - CONFIG.z_critical * standard_errors)
        changes_by_column = np.max(changes, (0, 2)).clip(0)
        worst_index = int(changes_by_column.argmax())
        limit = FIDELITY.effect_factor * tolerance**0.5
        check = CheckResult.from_exact_value(
            CheckId("input_effects"), changes_by_column[worst_index], limit, limit_exponent=0.5
        )
        return check, int(self.column_indices[worst_index])


def find_input_effects(
    baseline: Predictor, tasks: Sequence[RowPrediction], interventions: Interventions, max_pair_count: int
) -> InputEffects | None:
    """Return None if no input column has a material effect."""
    try:
        effects = InputEffects(baseline, tasks, interventions, max_pair_count)
    except SwishpressError:
        # Two indices that are each in range may be out of range together.
        return None
    return effects if effects.loss_weights.any() else None


def _compute_rms(effects: Array) -> Array:
    return np.asarray(np.sqrt(np.square(effects).mean(1)))


def _compute_group_means(effects: Array, group_ids: Array) -> Array:
    """Replace each of `effects` by the mean over its column's pairs that have the same entry in `group_ids`."""
    means = np.zeros_like(effects)
    for column, column_ids in enumerate(group_ids):
        for group_id in np.unique(column_ids):
            in_group = column_ids == group_id
            means[column, in_group] = effects[column, in_group].mean(0)
    return means


def _compute_masked_inverse(values: Array, condition: Array) -> Array:
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=condition))
