"""Lower the expected cost of the delivered model, by iterative pruning and fine-tuning.

Each iteration starts in a gap between the candidates (see `gaps`): it prunes the candidate above the gap, or trains a
new student. It takes the move with the largest expected gain for its work, and each use of a move halves that
estimate. It then prunes and trains for as long as the result passes. A failed candidate is trained further while it
improves quickly enough, and otherwise ends the iteration.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from swishpress.api.report import Hyperparameters
from swishpress.methods.initialization import Architecture
from swishpress.search.candidate import Candidate
from swishpress.search.policies.base import CandidateGenerator, SearchContext, TrialGenerator
from swishpress.search.policies.cost_minimization import CostMinimization
from swishpress.search.policies.gaps import Gap, list_gaps
from swishpress.search.policies.local_search import find_parent
from swishpress.search.policies.new_students import NewStudentProposer
from swishpress.search.trial import PruneByFraction, PruneToCost, TrialSpec


@dataclass(frozen=True)
class IterativePruningConfig:
    # Pruning without training halves the cost, and goes further within these error budgets: first, and then each time.
    initial_error_budget: float = 1e-6
    one_shot_error_budget: float = 0.03
    # It is repeated while the result's `bound_ratio` is at most this.
    one_shot_max_bound_ratio: float = 0.8
    # The keep ratios to try if the first halving fails. Only the last is tried even without time.
    fallback_keep_ratios: tuple[float, ...] = (0.75, 0.9)
    last_keep_ratio: float = 0.97

    min_keep_ratio: float = 0.5
    max_keep_ratio: float = 0.96
    # After a pruning step below the best cost, the keep ratio is raised to one of these exponents.
    exponent_after_success: float = 1.3
    exponent_after_failure: float = 0.5


CONFIG = IterativePruningConfig()
_NEW_STUDENTS = "new students"


@dataclass(frozen=True)
class _Move:
    """Reach `cost` in `gap`: with new students of the architectures in `ladder`, or else by pruning."""

    gap: Gap
    is_new_student: bool
    cost: float = field(compare=False)
    # The expected decrease in the log cost of the delivered model, for each multiply-accumulate of training.
    gain_rate: float = field(compare=False)
    ladder: tuple[Architecture, ...] = field(default=(), compare=False)


class IterativePruning(CostMinimization):
    def __init__(self, context: SearchContext, deadline_fraction: float = 1.0) -> None:
        super().__init__(context, deadline_fraction)
        # The fraction of the cost that the next pruning step keeps.
        self._keep_ratio = CONFIG.min_keep_ratio
        # The last result of pruning without training, which is the first to be trained.
        self._untrained_failure: Candidate | None = None
        self._new_students = NewStudentProposer(context, self._rng)
        self._attempt_counts: dict[_Move, int] = {}

    @property
    def _best_cost(self) -> float:
        return self._get_summary(self.best).cost

    @property
    def _failed_cost(self) -> float:
        """The highest cost, below the best one, of a candidate that was trained and fails."""
        trained_costs = (candidate.cost for candidate in self.candidates if candidate.hyperparameters)
        return max((cost for cost in trained_costs if cost < self._best_cost), default=0)

    def _iter_initial_stages(self) -> Iterator[list[TrialGenerator]]:
        yield from super()._iter_initial_stages()
        # The time may have run out before any trial passed.
        if self.candidates and self.best is None:
            yield [self._prune_slightly([CONFIG.last_keep_ratio], ignores_budget=True)]

    def _prune_without_training(self) -> TrialGenerator:
        candidate = yield from self._halve_cost(None, CONFIG.initial_error_budget)
        while candidate and candidate.bound_ratio <= CONFIG.one_shot_max_bound_ratio:
            candidate = yield from self._halve_cost(candidate, CONFIG.one_shot_error_budget)
        self._untrained_failure = candidate
        if candidate:
            yield from self._prune_slightly(CONFIG.fallback_keep_ratios)

    def _halve_cost(self, parent: Candidate | None, error_budget: float) -> CandidateGenerator:
        transform = PruneByFraction(0.5, error_budget, may_remove_layer=True)
        return (yield from self._run_trial(TrialSpec("prune", parent, transform, ignores_budget=parent is None)))

    def _prune_slightly(self, keep_ratios: Sequence[float], *, ignores_budget: bool = False) -> TrialGenerator:
        """Prune the teacher until a candidate passes. The next step then aims at the nearest one that failed."""
        for keep_ratio in keep_ratios:
            if self.best is None:
                transform = PruneByFraction(keep_ratio, may_remove_layer=True)
                yield from self._run_trial(TrialSpec("prune", None, transform, ignores_budget=ignores_budget))
        if failed_costs := [failed.cost for failed in self.candidates if failed.cost < self._best_cost]:
            self._keep_ratio = max(failed_costs) / self._best_cost

    def _run_iteration(self, hyperparameters: Hyperparameters) -> TrialGenerator:
        if untrained := self._untrained_failure:
            self._untrained_failure = None
            yield from self._refine_candidate(untrained, hyperparameters)
        moves = [move for gap in list_gaps(self._passing_candidates) for move in self._iter_moves(gap)]
        # A move refers to candidates, so those of closed gaps would keep evicted ones in memory.
        self._attempt_counts = {move: self._attempt_counts.get(move, 0) for move in moves}
        move = max(moves, key=lambda move: move.gain_rate * 0.5 ** self._attempt_counts[move])
        attempt_count = self._attempt_counts[move]
        self._attempt_counts[move] += 1
        choices = self._order_hyperparameters(hyperparameters)
        hyperparameters = choices[attempt_count % len(choices)]
        if move.ladder:
            yield from self._prune_new_student(move.ladder, hyperparameters)
        elif move.gap.lower:
            upper = self._get_summary(move.gap.upper)
            # Each attempt takes half the step of the one before, in log cost.
            cost = upper.cost * (move.cost / upper.cost) ** 0.5**attempt_count
            yield from self._prune_until_failure(move.gap.upper, PruneToCost(cost, upper.depth), hyperparameters)
        else:
            yield from self._prune_best(move.cost, hyperparameters, may_change_depth=attempt_count > 0)

    def _iter_moves(self, gap: Gap) -> Iterator[_Move]:
        upper = self._get_summary(gap.upper)

        def compute_gain_rate(cost: float, multiplications: float, step_count: int) -> float:
            macs = self._context.training_budget.estimate_macs(multiplications, max(1, step_count))
            return gap.probability * math.log(upper.cost / cost) / macs

        cost = self._choose_next_cost(upper.cost)
        if gap.lower:
            cost = max(cost, math.sqrt(gap.lower.cost * upper.cost))
        multiplications = upper.multiplications * cost / upper.cost
        yield _Move(gap, False, cost, compute_gain_rate(cost, multiplications, self._get_step_count(multiplications)))

        if ladder := self._new_students.choose_ladder(gap.lower.cost if gap.lower else self._failed_cost, upper.cost):
            widest = ladder[0]
            step_count = self._new_students.get_step_count(widest, self._step_count)
            gain_rate = compute_gain_rate(widest.cost, widest.multiplications, step_count)
            yield _Move(gap, True, widest.cost, gain_rate * 0.5 ** self._failure_penalties[_NEW_STUDENTS], ladder)

    def _prune_best(self, cost: float, hyperparameters: Hyperparameters, *, may_change_depth: bool) -> TrialGenerator:
        parent = self.best
        best = self._get_summary(parent)
        depth = self._choose_next_depth(best.depth)
        if may_change_depth:
            depth = self._sample_move(self._list_adjacent_depths(best.depth))
            if depth != best.depth:
                # With fewer layers, each must be wider to use the same cost, so the parent must be larger.
                min_parent_cost = max(best.cost, cost * (best.depth / depth) ** 2)
                parent = find_parent(self._passing_candidates, min_parent_cost, depth)
        yield from self._prune_until_failure(parent, PruneToCost(cost, depth), hyperparameters)

    def _prune_new_student(self, ladder: tuple[Architecture, ...], hyperparameters: Hyperparameters) -> TrialGenerator:
        trial = self._new_students.propose_trial(ladder, hyperparameters, self._step_count)
        student = yield from self._run_trial(trial)
        student = yield from self._refine_candidate(student, hyperparameters)
        if student is None or not student.passes:
            self._record_failure(_NEW_STUDENTS, student.bound_ratio if student else 0)
            return
        self._failure_penalties[_NEW_STUDENTS] = 0
        if student is self.best:
            self._iterations_without_improvement = 0
            self._keep_ratio = CONFIG.min_keep_ratio
        if self._is_promising(student):
            target = PruneToCost(self._choose_next_cost(student.cost), student.depth)
            yield from self._prune_until_failure(student, target, student.hyperparameters or hyperparameters)

    def _prune_until_failure(
        self, parent: Candidate | None, target: PruneToCost, hyperparameters: Hyperparameters
    ) -> TrialGenerator:
        while True:
            best_cost = self._best_cost
            start = self._get_summary(parent)
            multiplications = start.multiplications * min(1, target.cost / start.cost)
            step_count = self._get_step_count(multiplications)
            trial = TrialSpec("prune", parent, target, multiplications, hyperparameters, step_count)
            child = yield from self._run_trial(trial)
            child = yield from self._refine_candidate(child, hyperparameters)
            hyperparameters = (child and child.hyperparameters) or hyperparameters

            is_stuck = child is None or (parent is not None and child.cost >= parent.cost > target.cost)
            has_failed = child is None or is_stuck or not child.passes
            aims_below_best = target.cost < best_cost
            if aims_below_best and start.depth == target.depth:
                self._keep_ratio **= CONFIG.exponent_after_failure if has_failed else CONFIG.exponent_after_success
            if child is None or has_failed:
                if aims_below_best:
                    self._record_failure(target.depth, child.bound_ratio if child else 0)
                return

            if child is self.best and child.cost < best_cost:
                self._iterations_without_improvement = 0
            self._failure_penalties[target.depth] = 0
            if not self._is_promising(child):
                return
            parent = child
            target = PruneToCost(self._choose_next_cost(child.cost), self._choose_next_depth(target.depth))

    def _is_promising(self, candidate: Candidate) -> bool:
        """Pruning lowers a margin, so a model must have at least that of the best one in order to replace it."""
        return self.best is None or candidate.validation.margin >= self.best.validation.margin

    def _choose_next_depth(self, depth: int) -> int:
        """Where layers have a fixed cost, each pruning step also removes one, until that has failed."""
        shallower = self._list_adjacent_depths(depth)[0]
        return shallower if self._context.has_layer_cost and not self._failure_penalties[shallower] else depth

    def _choose_next_cost(self, cost: float) -> float:
        """Return the target of a pruning step from `cost`, which is at least the best cost."""
        self._keep_ratio = min(max(self._keep_ratio, CONFIG.min_keep_ratio), CONFIG.max_keep_ratio)
        return max(self._keep_ratio * self._best_cost, CONFIG.min_keep_ratio * cost)
