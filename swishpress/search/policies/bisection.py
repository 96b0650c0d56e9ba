"""Find the cheapest large transformer that passes, by bisecting on its cost.

Every trial prunes the teacher, because short fine-tuning cannot recover from accumulated pruning errors. The teacher's
error curves are computed once. Where formats change the cost, the teacher is first quantized as a whole. Later trials
choose formats together with ranks and widths, since evaluation is too slow to try quantization afterwards.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from swishpress.api.report import Hyperparameters
from swishpress.search.policies.base import CandidateGenerator, SearchContext, TrialGenerator
from swishpress.search.policies.cost_minimization import CostMinimization
from swishpress.search.policies.quantization import list_uniform_trials
from swishpress.search.trial import CompressToCost, PruneByFraction, TrialSpec
from swishpress.targets.quantization_spec import UNQUANTIZED, QuantizationSpec


@dataclass(frozen=True)
class BisectionConfig:
    # Each trial aims at most at this fraction of the best cost. Once the interval is narrower, longer training may
    # still make that cost pass.
    max_keep_ratio: float = 0.93


CONFIG = BisectionConfig()


class Bisection(CostMinimization):
    def __init__(
        self,
        context: SearchContext,
        deadline_fraction: float = 1.0,
        specs: Sequence[QuantizationSpec] = (UNQUANTIZED,),
        unquantized_cost: float | None = None,
    ) -> None:
        """`specs` are the cost model's formats, from the fewest bits up. `unquantized_cost` is the teacher's."""
        super().__init__(context, deadline_fraction)
        self._specs = specs
        self._unquantized_cost = unquantized_cost or context.teacher.cost
        # The lower end of the interval, or 0 before any failure. The upper end is the best cost.
        self._failed_cost = 0.0

    @property
    def _best_cost(self) -> float:
        return self.best.cost if self.best else self._unquantized_cost

    @property
    def _min_spec(self) -> QuantizationSpec:
        return self._specs[0]

    def _prune_without_training(self) -> TrialGenerator:
        for trial in list_uniform_trials(self._specs):
            child = yield from self._run_trial(trial)
            if child and child.passes:
                return
            self._failed_cost = child.cost if child else 0
        if not self.candidates:
            yield from self._prune_teacher(self._best_cost / 2, None)

    def _run_iteration(self, hyperparameters: Hyperparameters) -> TrialGenerator:
        best_cost = self._best_cost
        cost = best_cost / 2
        if self._failed_cost:
            cost = min(math.sqrt(best_cost * self._failed_cost), CONFIG.max_keep_ratio * best_cost)
        child = yield from self._prune_teacher(cost, hyperparameters)
        child = yield from self._refine_candidate(child, hyperparameters)
        if child is None:
            self._failed_cost = cost
        elif child is self.best and child.cost < best_cost:
            self._iterations_without_improvement = 0
            self._failed_cost = min(self._failed_cost, CONFIG.max_keep_ratio**2 * child.cost)

    def _prune_teacher(self, cost: float, hyperparameters: Hyperparameters | None) -> CandidateGenerator:
        keep_ratio = cost / self._context.teacher.cost
        min_spec = self._min_spec
        multiplications = min(1, keep_ratio) * self._context.teacher.multiplications
        trial = TrialSpec(
            "prune",
            None,
            PruneByFraction(keep_ratio) if min_spec == UNQUANTIZED else CompressToCost(cost),
            multiplications,
            hyperparameters,
            step_count=self._get_step_count(multiplications) if hyperparameters else 0,
            quantization=min_spec,
            ignores_budget=hyperparameters is None,
        )
        child = yield from self._run_trial(trial)
        if child and not child.passes:
            self._failed_cost = cost
        return child
