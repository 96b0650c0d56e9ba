"""Factorize at the planned ranks and fine-tune. The ranks are raised while the result might fail on the test rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from swishpress.api.report import Hyperparameters
from swishpress.graph.layer import DenseLayer
from swishpress.methods.allocation import allocate_sizes
from swishpress.methods.method import ErrorCurve, ErrorCurves, LayerRank
from swishpress.methods.ranks import count_multiplications
from swishpress.search.candidate import evict_candidates
from swishpress.search.policies.base import SearchContext, SearchPolicy, TrialGenerator
from swishpress.search.trial import Factorize, TrialSpec
from swishpress.targets.cost_model import CostModel

_SUPERVISED_HYPERPARAMETERS = Hyperparameters(rate=0.03, decay=0, jitter=0, trust=1)
_DISTILLATION_HYPERPARAMETERS = Hyperparameters(rate=0.1, decay=0, jitter=0, trust=0)


@dataclass(frozen=True)
class FixedRankConfig:
    # The outputs must stay within this many standard deviations of the teacher's, or the tolerance if that is more.
    max_output_distance: float = 0.1

    # The first fine-tuning run uses the labels. It takes as many steps as `supervised_macs` allows, within this range.
    supervised_hyperparameters: Hyperparameters = _SUPERVISED_HYPERPARAMETERS
    supervised_macs: float = 2e11
    min_supervised_step_count: int = 8
    max_supervised_step_count: int = 32

    # Later runs use only the teacher's outputs, with these step counts.
    distillation_hyperparameters: Hyperparameters = _DISTILLATION_HYPERPARAMETERS
    distillation_step_counts: tuple[int, ...] = (128, 512, 2048)
    distillation_budget_fraction: float = 0.15
    # They stop when one lowers the distance from the teacher by less than this fraction,
    min_relative_improvement: float = 0.1
    # or when that distance is under this fraction of the tolerance.
    negligible_distance_fraction: float = 0.25

    # Raising the ranks divides the estimated error by the constraint ratio, clipped to this range.
    min_error_reduction: float = 4
    max_error_reduction: float = 16
    # A factorization that keeps more than this fraction of a layer's weights is not worth its second product.
    max_weight_fraction: float = 0.9


CONFIG = FixedRankConfig()


@dataclass(frozen=True)
class RankProblem:
    """What to factorize, and how closely.

    Attributes:
        planned_ranks: By index into `layers`.
        may_raise_ranks: False if the caller set the rank ratio.
        can_confirm: Whether the rows are enough for any upper bound to be within its limit.
        compute_rank_errors: Returns a layer's error at each rank, on the teacher's activations, or None if unknown.
    """

    layers: Sequence[DenseLayer]
    planned_ranks: Mapping[int, int]
    tolerance: float
    may_raise_ranks: bool
    can_confirm: bool
    compute_rank_errors: Callable[[int], Tensor | None]


def get_max_output_distance(tolerance: float) -> float:
    return max(CONFIG.max_output_distance, tolerance)


class FixedRank(SearchPolicy):
    """`candidates` holds the best at each set of ranks that was tried, from the lowest ranks up."""

    def __init__(self, context: SearchContext, problem: RankProblem) -> None:
        super().__init__()
        self._context = context
        self._problem = problem

    def _iter_stages(self) -> Iterator[list[TrialGenerator]]:
        yield [self._run_search()]

    def _run_search(self) -> TrialGenerator:
        for trial in self._context.restored_trials:
            candidate = yield trial
            if candidate:
                self.candidates.append(candidate)
        if not self.candidates:
            yield from self._factorize_layers(self._problem.planned_ranks)
        yield from self._distill_last_candidate()
        if self._problem.may_raise_ranks and self._compute_constraint_ratio() > 1:
            yield from self._raise_ranks()

    def _factorize_layers(self, ranks: Mapping[int, int]) -> TrialGenerator:
        multiplications = self._count_multiplications(ranks)
        step_count = 0
        if self._context.uses_labels:
            affordable = CONFIG.supervised_macs / self._context.training_budget.estimate_macs(multiplications, 1)
            step_count = int(np.clip(affordable, CONFIG.min_supervised_step_count, CONFIG.max_supervised_step_count))
        candidate = yield TrialSpec(
            "factorize",
            None,
            Factorize(ranks),
            multiplications,
            CONFIG.supervised_hyperparameters,
            step_count,
            ignores_budget=not self.candidates,
        )
        assert candidate is not None
        self.candidates = evict_candidates([*self.candidates, candidate], candidate)

    def _distill_last_candidate(self) -> TrialGenerator:
        negligible_distance = CONFIG.negligible_distance_fraction * min(
            self._problem.tolerance, CONFIG.max_output_distance
        )
        for run_index, max_step_count in enumerate(CONFIG.distillation_step_counts):
            parent = self.candidates[-1]
            if parent.tuning.distance_after <= negligible_distance:
                return
            step_count = self._context.training_budget.limit_step_count(
                max_step_count, parent.multiplications, CONFIG.distillation_budget_fraction
            )
            trained = yield TrialSpec.from_parent(parent, "train", CONFIG.distillation_hyperparameters, step_count)
            assert trained is not None
            self.candidates[-1] = trained

            distance_ratio = trained.tuning.distance_after / parent.tuning.distance_after
            constraint_ratio = self._compute_constraint_ratio()
            if distance_ratio > 1 - CONFIG.min_relative_improvement or constraint_ratio <= 1:
                return
            # A check's value falls with the squared distance. If the remaining runs would not be enough at this rate,
            # raising the ranks is quicker.
            remaining_run_count = len(CONFIG.distillation_step_counts) - run_index - 1
            if self._problem.may_raise_ranks and constraint_ratio * distance_ratio ** (2 * remaining_run_count) > 1:
                return

    def _raise_ranks(self) -> TrialGenerator:
        curves = self._compute_error_curves()
        unit_curves: ErrorCurves = {LayerRank(index): curve for index, curve in curves.items()}
        last_layers = self.candidates[-1].student.model.layers
        ranks = {index: rank for index in self._problem.planned_ranks if (rank := last_layers[index].rank)}
        while (constraint_ratio := self._compute_constraint_ratio()) > 1:
            error = sum(
                curve.errors[np.searchsorted(curve.sizes, ranks.get(index, curve.sizes[-1]))]
                for index, curve in curves.items()
            )
            error_budget = error / min(max(constraint_ratio, CONFIG.min_error_reduction), CONFIG.max_error_reduction)
            # With a cost fraction just under 1, only the error budget decides the ranks.
            allocation = allocate_sizes(self._problem.layers, CostModel(), unit_curves, 1 - 1e-9, error_budget) or {}
            ranks = {
                index: allocation[LayerRank(index)]
                for index, curve in curves.items()
                if allocation.get(LayerRank(index), curve.sizes[-1]) < curve.sizes[-1]
            }
            if not ranks or self._count_multiplications(ranks) <= self.candidates[-1].multiplications:
                return
            yield from self._factorize_layers(ranks)
            yield from self._distill_last_candidate()

    def _compute_error_curves(self) -> dict[int, ErrorCurve]:
        """Return each layer's error from its planned rank up. A curve's last point leaves the layer unchanged."""
        curves = {}
        for index, planned_rank in self._problem.planned_ranks.items():
            errors = self._problem.compute_rank_errors(index)
            if errors is not None:
                layer = self._problem.layers[index]
                max_rank = int(CONFIG.max_weight_fraction * layer.weight_count / sum(layer.shape))
                ranks = np.arange(planned_rank, max(planned_rank, max_rank) + 1)
                full_rank = layer.rank or min(layer.shape)
                curves[index] = ErrorCurve(np.append(ranks, full_rank), np.append(errors.numpy()[ranks], 0))
        return curves

    def _count_multiplications(self, ranks: Mapping[int, int]) -> int:
        layers = self._problem.layers
        savings = (
            layers[index].multiplications - count_multiplications(layers[index], rank) for index, rank in ranks.items()
        )
        return self._context.teacher.multiplications - sum(savings)

    def _compute_constraint_ratio(self) -> float:
        """Return a value above 1 if the last candidate might fail on the test rows, or is too far from the teacher."""
        candidate = self.candidates[-1]
        ratios = [
            candidate.bound_ratio,
            candidate.validation.distance / get_max_output_distance(self._problem.tolerance),
        ]
        if self._problem.can_confirm:
            # The test rows' upper bound is predicted as the validation upper bound plus one more sampling error.
            for check in candidate.validation.checks:
                sampling_error = check.upper - check.value - check.unseen_margin
                ratios.append((check.upper + sampling_error) / check.limit)
        return max(ratios)
