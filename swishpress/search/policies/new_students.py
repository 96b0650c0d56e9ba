"""Propose trials that train new students of simple shapes, as starting points for pruning.

A new student is much cheaper than pruning a large model down to the same cost.
"""

import math
from dataclasses import dataclass

import numpy as np

from swishpress.api.report import Hyperparameters
from swishpress.methods.initialization import Architecture
from swishpress.search.policies.base import SearchContext
from swishpress.search.trial import Initialize, TrialSpec


@dataclass(frozen=True)
class NewStudentConfig:
    # How far down an interval of log costs a new student is. Pruning continues from one that passes, and one that fails
    # is wasted, so it is above the middle.
    interval_fraction: float = 1 / 3
    min_depth: int = 3
    max_depth: int = 5
    # A new student gets this many steps more than a pruned one, which is trained already.
    extra_step_count: int = 1200
    # One trial trains up to this many architectures, whose costs fall by this ratio from each to the next.
    max_ladder_length: int = 4
    ladder_cost_ratio: float = 0.7
    # A trial may fail completely, so it gets at most this fraction of `step_budget`.
    max_step_fraction: float = 0.25


CONFIG = NewStudentConfig()


class NewStudentProposer:
    def __init__(self, context: SearchContext, rng: np.random.Generator) -> None:
        self._context = context
        self._rng = rng
        max_depth = min(context.teacher.depth, CONFIG.min_depth if context.has_layer_cost else CONFIG.max_depth)
        self._depths = range(min(CONFIG.min_depth, max_depth), max_depth + 1)
        self._depth = self._depths[len(self._depths) // 2]
        architectures = context.list_architectures(self._depths[0])
        self._max_step_count = CONFIG.max_step_fraction * context.step_budget
        self._is_supported = bool(architectures) and self._max_step_count >= CONFIG.extra_step_count
        self._min_cost = architectures[0].cost if architectures else math.inf

    def choose_ladder(self, lower_cost: float, upper_cost: float) -> tuple[Architecture, ...]:
        """Return architectures with costs between the two, widest first. There may be none."""
        if not self._is_supported:
            return ()
        architectures = [
            architecture
            for architecture in self._context.list_architectures(self._depth)
            if lower_cost < architecture.cost < upper_cost
        ]
        if not architectures:
            return ()
        max_cost = upper_cost * (max(lower_cost, self._min_cost) / upper_cost) ** CONFIG.interval_fraction
        costs = [max_cost * CONFIG.ladder_cost_ratio**index for index in range(CONFIG.max_ladder_length)]
        return tuple(dict.fromkeys(_find_nearest_architecture(architectures, cost) for cost in costs))

    def get_step_count(self, architecture: Architecture, pruned_step_count: int) -> int:
        step_count = pruned_step_count + CONFIG.extra_step_count
        return self._context.training_budget.limit_step_count(step_count, architecture.multiplications)

    def propose_trial(
        self, ladder: tuple[Architecture, ...], hyperparameters: Hyperparameters, pruned_step_count: int
    ) -> TrialSpec:
        """Train as much of `ladder` as fits in one stack. The next ladder gets a random depth."""
        self._depth = int(self._rng.choice(self._depths))
        widest = ladder[0]
        step_count = self.get_step_count(widest, pruned_step_count)
        student_count = max(1, self._context.max_stack_multiplications // widest.multiplications)
        student_count = min(student_count, self._context.max_stack_size)
        ladder = ladder[: max(1, int(min(student_count, self._max_step_count / step_count)))]
        transform = Initialize(ladder, replica_count=student_count // len(ladder))
        return TrialSpec("train", None, transform, widest.multiplications, hyperparameters, step_count * len(ladder))


def _find_nearest_architecture(architectures: list[Architecture], cost: float) -> Architecture:
    return min(architectures, key=lambda architecture: abs(math.log(architecture.cost / cost)))
