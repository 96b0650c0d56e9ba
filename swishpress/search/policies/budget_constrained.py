"""Find the most accurate model within budgets of bytes, multiplications or latency.

An iteration halves a larger candidate and trains it, until a pruning step meets the budgets. It then trains on while
the result may still become the best. Iterations differ in depth and in quantization, or only train the best candidate.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from swishpress.api.report import Hyperparameters
from swishpress.evaluation.selection import find_pareto_front
from swishpress.search.candidate import Candidate
from swishpress.search.constraints import ConstraintSet
from swishpress.search.policies.base import CandidateGenerator, SearchContext, TrialGenerator
from swishpress.search.policies.local_search import LocalSearch, find_parent
from swishpress.search.trial import PruneTowardBudgets, QuantizeTowardBudgets, TrialSpec
from swishpress.targets.cost_model import CostModel
from swishpress.targets.quantization_spec import FLOAT16, INT8_WEIGHT_ONLY, QuantizationSpec


@dataclass(frozen=True)
class BudgetSearchConfig:
    # An iteration starts from a candidate that costs between these multiples of the best one.
    min_parent_cost_ratio: float = 2
    max_parent_cost_ratio: float = 6
    # Training continues while each run lowers the loss by this fraction.
    min_relative_improvement: float = 0.02
    # The search ends once the best candidate uses less than this fraction of every limit.
    lossless_deviation: float = 0.01
    # The weight of a violated limit other than the tolerance, so that meeting it comes first.
    violation_weight: float = 1e6
    # A large model's calibration grows with the time budget. If that is worth this many forward passes of one vector,
    # a draft in the cheapest formats is ready in under half the time that the most accurate mix takes.
    min_draft_pass_count: float = 75_000


CONFIG = BudgetSearchConfig()
_UNLIMITED_STEP_COUNT = 2**31


@dataclass(frozen=True)
class _Move:
    """Without `prunes`, the move only trains the best candidate further."""

    prunes: bool
    depth: int
    quantization: QuantizationSpec


class BudgetConstrainedSearch(LocalSearch):
    """Each of `min_specs` is a format with the fewest bits that an iteration may use. The search starts with the first.

    With `quantizes_first`, quantization alone can meet the budgets, and gives the first candidate.
    """

    def __init__(
        self,
        context: SearchContext,
        constraints: ConstraintSet,
        min_specs: Sequence[QuantizationSpec],
        *,
        quantizes_first: bool = False,
    ) -> None:
        super().__init__(context)
        self._constraints = constraints
        self._min_specs = min_specs
        self._quantizes_first = quantizes_first

    @property
    def best(self) -> Candidate | None:
        return min(filter(self._is_feasible, self.candidates), key=self._compute_loss, default=None)

    @property
    def _min_spec(self) -> QuantizationSpec:
        return self._min_specs[0]

    def _is_feasible(self, candidate: Candidate) -> bool:
        return self._constraints.is_within_budgets(candidate.file, candidate.multiplications)

    def _compute_loss(self, candidate: Candidate) -> float:
        return compute_quality_loss(candidate, self._constraints)

    def _has_converged(self) -> bool:
        best = self.best
        if best is None or super()._has_converged():
            return True
        is_lossless = best.validation.baseline_deviation <= CONFIG.lossless_deviation
        return is_lossless and self._constraints.is_accepted(best.file)

    def _select_pareto_candidates(self, candidates: list[Candidate]) -> set[Candidate]:
        groups = defaultdict[tuple[int, bool], list[Candidate]](list)
        for candidate in candidates:
            groups[candidate.depth, self._is_feasible(candidate)].append(candidate)
        selected: set[Candidate] = set()
        for group in groups.values():
            selected.update(find_pareto_front(group, lambda candidate: candidate.cost, self._compute_loss))
        return selected

    def _initialize_candidates(self) -> TrialGenerator:
        yield from super()._initialize_candidates()
        if self._context.restored_trials:
            yield from self._quantize_original()

    def _prune_without_training(self) -> TrialGenerator:
        min_spec = self._min_spec
        # A resumed search goes on from the smallest restored candidate.
        parent = min(self.candidates, key=lambda candidate: candidate.cost, default=None)
        yield from self._quantize_original()
        while self.best is None:
            transform = PruneTowardBudgets(self._get_summary(parent).depth, is_randomized=False)
            trial = TrialSpec("prune", parent, transform, quantization=min_spec, ignores_budget=True)
            child = yield from self._run_trial(trial)
            if child is None or (parent and child.cost >= parent.cost):
                return
            parent = child

    def _quantize_original(self) -> TrialGenerator:
        """Each trial gives one candidate, so a resumed search skips as many as it has restored."""
        quantized = None
        for trial in self._list_quantization_trials()[len(self.candidates) :]:
            quantized = yield from self._run_trial(replace(trial, ignores_budget=self.best is None))
        # An expensive model gets no iterations, so this is its only trial that also prunes.
        if quantized and quantized.is_expensive and self.best and not self._has_converged():
            transform = PruneTowardBudgets(quantized.depth, is_randomized=False)
            yield from self._run_trial(TrialSpec("prune", None, transform, quantization=self._min_spec))

    def _list_quantization_trials(self) -> list[TrialSpec]:
        if not self._quantizes_first:
            return []
        trial = TrialSpec("quantize", None, QuantizeTowardBudgets(), quantization=self._min_spec)
        pass_count = (self._context.training_budget.max_macs or 0) / self._context.teacher.multiplications
        if pass_count < CONFIG.min_draft_pass_count:
            return [trial]
        return [replace(trial, transform=None, is_draft=True), trial]

    def _run_iteration(self, hyperparameters: Hyperparameters) -> TrialGenerator:
        best = self.best
        assert best is not None
        if best.is_expensive:
            yield from self._train_until_deadline(hyperparameters)
            return

        depths = self._list_adjacent_depths(best.depth)
        moves = [_Move(True, depth, quantization) for depth in depths for quantization in self._min_specs]
        if best.hyperparameters:
            moves.append(_Move(False, best.depth, best.quantization))
        move = self._sample_move(moves)
        candidate = (yield from self._prune_until_feasible(best, move, hyperparameters)) if move.prunes else best
        candidate = yield from self._refine_candidate(candidate, hyperparameters)

        if candidate is None:
            self._record_failure(move, 0)
        elif self._is_feasible(candidate) and self._compute_loss(candidate) < self._compute_loss(best):
            self._iterations_without_improvement = 0
            self._failure_penalties[move] = 0
        else:
            self._record_failure(move, self._compute_loss(candidate) / max(self._compute_loss(best), 1e-9))

    def _train_until_deadline(self, hyperparameters: Hyperparameters) -> TrialGenerator:
        """The budget does not allow a second pruning step, so the best pruned model gets all of the remaining time."""
        weight_count = self._context.teacher.weight_count
        pruned = [candidate for candidate in self.candidates if candidate.summary.weight_count < weight_count]
        parent = min(filter(self._is_feasible, pruned), key=self._compute_loss, default=None)
        if parent is None:
            return
        step_count = self._context.training_budget.limit_step_count(_UNLIMITED_STEP_COUNT, parent.multiplications, 1)
        trained = yield from self._run_trial(TrialSpec.from_parent(parent, "refine", hyperparameters, step_count))
        if trained is self.best:
            self._iterations_without_improvement = 0

    def _prune_until_feasible(
        self, best: Candidate, move: _Move, hyperparameters: Hyperparameters
    ) -> CandidateGenerator:
        log_cost_ratio = self._rng.uniform(*np.log([CONFIG.min_parent_cost_ratio, CONFIG.max_parent_cost_ratio]))
        parent = find_parent(self.candidates, best.cost * np.exp(log_cost_ratio), move.depth)
        transform = PruneTowardBudgets(move.depth, is_randomized=True)
        while True:
            multiplications = max(best.multiplications, self._get_summary(parent).multiplications / 2)
            child = yield from self._run_trial(
                TrialSpec(
                    "prune", parent, transform, multiplications, hyperparameters, self._step_count, move.quantization
                )
            )
            if child is None or self._is_feasible(child) or (parent and child.cost >= parent.cost):
                return child
            parent = child

    def _refine_candidate(self, candidate: Candidate | None, hyperparameters: Hyperparameters) -> CandidateGenerator:
        improvement = math.inf
        while candidate and self._is_feasible(candidate) and self._should_continue_training(candidate, improvement):
            previous_loss = self._compute_loss(candidate)
            trial = TrialSpec.from_parent(candidate, "refine", hyperparameters, self._step_count)
            candidate = yield from self._run_trial(trial)
            improvement = previous_loss - self._compute_loss(candidate) if candidate else 0
        return candidate

    def _should_continue_training(self, candidate: Candidate, improvement: float) -> bool:
        """Return whether two more runs, each with the last one's `improvement`, would make `candidate` the best."""
        loss = self._compute_loss(candidate)
        could_become_best = loss - 2 * improvement < self._compute_loss(self.best or candidate)
        return could_become_best and improvement > CONFIG.min_relative_improvement * loss


def list_min_specs(cost_model: CostModel, storage_cost_model: CostModel) -> list[QuantizationSpec]:
    """Return the formats to try as a trial's `quantization`, starting with the cheapest under `cost_model`.

    Training repairs pruning better than the error curves predict, so the more accurate formats are tried as well.
    """
    specs = [cost_model.specs[0]] if cost_model.has_formats else []
    if storage_cost_model.has_formats:
        specs += [spec for spec in (FLOAT16, INT8_WEIGHT_ONLY) if spec in storage_cost_model.specs]
    else:
        specs += cost_model.specs
    return list(dict.fromkeys(specs))


def compute_quality_loss(candidate: Candidate, constraints: ConstraintSet) -> float:
    """Return the multiple of the tolerance that `candidate` needs, plus a large penalty for any other violation."""
    factors = candidate.validation.required_limit_factors
    tolerance_factor = factors.pop("tolerance")
    violation = max(0, max(factors.values(), default=0) - 1)
    # Only a candidate that could be delivered is given to the caller's `accept`.
    is_feasible = constraints.is_within_budgets(candidate.file, candidate.multiplications)
    if is_feasible and not constraints.is_accepted(candidate.file):
        violation = max(violation, 1)
    return tolerance_factor + CONFIG.violation_weight * violation
