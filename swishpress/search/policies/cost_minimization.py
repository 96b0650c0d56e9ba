"""What the policies that look for the cheapest passing model have in common."""

import math
from dataclasses import dataclass

from swishpress.api.report import Hyperparameters
from swishpress.evaluation.selection import find_pareto_front
from swishpress.search.candidate import Candidate
from swishpress.search.policies.base import CandidateGenerator
from swishpress.search.policies.local_search import LocalSearch
from swishpress.search.trial import TrialSpec


@dataclass(frozen=True)
class CostMinimizationConfig:
    # The decrease in `bound_ratio` to expect from a candidate's first training run, and from a later one.
    first_run_improvement: float = 1
    later_run_improvement: float = 0.25
    # For the selection to fall back on, the safest candidate is retained in each interval of costs with this ratio.
    fallback_cost_ratio: float = 1.25


CONFIG = CostMinimizationConfig()


class CostMinimization(LocalSearch):
    @property
    def _passing_candidates(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.passes]

    @property
    def best(self) -> Candidate | None:
        return min(
            self._passing_candidates, key=lambda candidate: (candidate.cost, candidate.bound_ratio), default=None
        )

    def _select_pareto_candidates(self, candidates: list[Candidate]) -> set[Candidate]:
        def get_cost(candidate: Candidate) -> float:
            return candidate.cost

        selected = set(find_pareto_front(candidates, get_cost, lambda candidate: -candidate.validation.margin))
        selected.update(
            find_pareto_front(candidates, get_cost, lambda candidate: candidate.validation.baseline_deviation)
        )
        # An iteration may return to a greater depth, and then needs a parent there.
        for depth in {candidate.depth for candidate in candidates}:
            same_depth = [candidate for candidate in candidates if candidate.depth == depth]
            selected.update(find_pareto_front(same_depth, get_cost, lambda candidate: candidate.bound_ratio))
        return selected | _select_safest_by_cost(candidates)

    def _refine_candidate(self, candidate: Candidate | None, hyperparameters: Hyperparameters) -> CandidateGenerator:
        """Train a failed candidate further, while two more runs like the last one would make it pass.

        Where there is a choice of hyperparameters, a run with the other ones gains more than a second with the same.
        """
        if candidate is None:
            return None
        choices = self._order_hyperparameters(hyperparameters)
        if candidate.hyperparameters and not candidate.supports_second_order:
            choices = choices[-1:]
        for choice in choices:
            improvement = CONFIG.later_run_improvement if candidate.hyperparameters else CONFIG.first_run_improvement
            # Levenberg-Marquardt can close a gap of any size.
            if candidate.supports_second_order and choice == hyperparameters:
                improvement = math.inf
            while 0 < candidate.bound_ratio - 1 < 2 * improvement:
                step_count = self._get_step_count(candidate.multiplications)
                child = yield from self._run_trial(TrialSpec.from_parent(candidate, "refine", choice, step_count))
                improvement = candidate.bound_ratio - child.bound_ratio if child else 0
                if child and improvement > 0:
                    candidate = child
        return candidate

    def _order_hyperparameters(self, first: Hyperparameters) -> list[Hyperparameters]:
        return sorted(self._list_hyperparameters(), key=lambda choice: choice != first)


def _select_safest_by_cost(candidates: list[Candidate]) -> set[Candidate]:
    passing = sorted((entry for entry in candidates if entry.passes), key=lambda entry: entry.validation.margin)
    return set({int(math.log(entry.cost, CONFIG.fallback_cost_ratio)): entry for entry in passing}.values())
