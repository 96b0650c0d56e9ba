"""Iterated local search (Lourenço and others, 2003), on which the pruning policies are built.

Each iteration starts from a retained candidate, and alternates pruning and training until a trial fails. A move that
failed is sampled less often afterwards. Each training run is longer than the one before.
"""

import functools
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from swishpress.api.errors import Code, SwishpressError
from swishpress.api.report import Hyperparameters
from swishpress.search.candidate import Candidate, ModelSummary, evict_candidates
from swishpress.search.policies.base import CandidateGenerator, SearchContext, SearchPolicy, TrialGenerator
from swishpress.search.trial import PruneToShapes, TrialSpec
from swishpress.targets.quantization_spec import UNQUANTIZED, QuantizationSpec


@dataclass(frozen=True)
class LocalSearchConfig:
    initial_step_count: int = 300
    # Added to the step count after each training run.
    step_count_increment: int = 100
    # The fixed cost of pruning, compiling and evaluating. Each run also gets as many steps as cost this much.
    trial_overhead_macs: float = 1e10
    # The limit on those steps, as a fraction of `step_budget`.
    max_extra_step_fraction: float = 0.03
    max_iterations_without_improvement: int = 16
    learning_rate: float = 0.1
    # Used only together with input noise.
    weight_decay: float = 0.01
    label_weight: float = 0.5
    # A trial gets one more core for each this many multiplications per row, so fewer trials run concurrently.
    multiplications_per_core: int = 30_000
    # A failure divides a move's sampling weight by the factor by which it missed, clipped to this range.
    min_failure_penalty: float = 2
    max_failure_penalty: float = 16
    # An earlier result's architecture is approached through these multiples of its widths, with training after each.
    warm_start_width_factors: tuple[float, ...] = (3, 1.7, 1.25, 1.09)
    # Those that exceed this fraction of the teacher's multiplications are skipped.
    max_warm_start_fraction: float = 0.7
    max_warm_start_count: int = 2


CONFIG = LocalSearchConfig()


class LocalSearch(SearchPolicy):
    """Concurrent iterations share `candidates`."""

    def __init__(self, context: SearchContext, deadline_fraction: float = 1.0) -> None:
        super().__init__(deadline_fraction)
        self._context = context
        self._rng = np.random.default_rng(context.seed)
        self._step_count = CONFIG.initial_step_count + CONFIG.step_count_increment * context.previous_training_count
        self._iteration_count = 0
        self._iterations_without_improvement = 0
        # A resumed search that has trained for that long has tried the earlier result already.
        has_warm_started = context.previous_training_count > len(CONFIG.warm_start_width_factors)
        self._remaining_warm_start_count = 0 if has_warm_started else CONFIG.max_warm_start_count
        # By move: how many times its sampling weight has been halved.
        self._failure_penalties = defaultdict[Hashable, float](float)

    @property
    @abstractmethod
    def best(self) -> Candidate | None:
        """None until there is a candidate that could be delivered."""

    @abstractmethod
    def _prune_without_training(self) -> TrialGenerator:
        """Find a first result quickly, in case the time runs out."""

    @abstractmethod
    def _run_iteration(self, hyperparameters: Hyperparameters) -> TrialGenerator: ...

    @abstractmethod
    def _select_pareto_candidates(self, candidates: list[Candidate]) -> set[Candidate]:
        """Return those that are worth retaining."""

    def record_result(self, trial: TrialSpec, *candidates: Candidate) -> None:
        super().record_result(trial, *candidates)
        all_candidates = [*self.candidates, *candidates]
        pareto_candidates = self._select_pareto_candidates(all_candidates)
        self.candidates = [candidate for candidate in all_candidates if candidate in pareto_candidates]
        self.candidates = evict_candidates(self.candidates, self.best)

    def _has_converged(self) -> bool:
        return self._iterations_without_improvement >= CONFIG.max_iterations_without_improvement

    def _iter_stages(self) -> Iterator[list[TrialGenerator]]:
        yield from self._iter_initial_stages()
        if not self.candidates:
            raise SwishpressError(Code.NO_GAIN, "No layer of this model can be made any smaller. Keep the original.")
        yield from self._iter_iteration_stages()

    def _iter_initial_stages(self) -> Iterator[list[TrialGenerator]]:
        yield [self._initialize_candidates()]

    def _iter_iteration_stages(self) -> Iterator[list[TrialGenerator]]:
        """As the best model shrinks, more iterations fit on the cores. Each increase starts a new stage."""
        concurrency = 0
        while self._get_max_concurrency() > concurrency:
            concurrency = self._get_max_concurrency()
            yield [self._repeat_iterations() for _ in range(concurrency)]

    def _get_max_concurrency(self) -> int:
        multiplications = (self.best or self.candidates[0]).multiplications * self._context.vectors_per_row
        cores_per_trial = 1 + multiplications // CONFIG.multiplications_per_core
        return max(1, self._context.max_concurrency // cores_per_trial)

    def _initialize_candidates(self) -> TrialGenerator:
        for trial in self._context.restored_trials:
            yield from self._run_trial(trial)
        if self.best is None:
            yield from self._prune_without_training()

    def _repeat_iterations(self) -> TrialGenerator:
        while not self._has_converged() and self._get_max_concurrency() <= self.concurrency:
            self._iteration_count += 1
            self._iterations_without_improvement += 1
            run_iteration = self._run_warm_start if self._should_warm_start() else self._run_iteration
            yield from run_iteration(self._choose_hyperparameters())

    def _should_warm_start(self) -> bool:
        earlier = self._context.earlier_result
        if earlier is None or not self._remaining_warm_start_count:
            return False
        return not any(entry.passes and entry.multiplications <= earlier.multiplications for entry in self.candidates)

    def _run_warm_start(self, hyperparameters: Hyperparameters) -> TrialGenerator:
        """Prune the teacher to the architecture of the earlier result."""
        earlier = self._context.earlier_result
        assert earlier is not None
        self._remaining_warm_start_count -= 1
        max_multiplications = CONFIG.max_warm_start_fraction * self._context.teacher.multiplications
        max_factor = math.sqrt(max_multiplications / earlier.multiplications)
        candidate = None
        for factor in [*(factor for factor in CONFIG.warm_start_width_factors if factor < max_factor), 1]:
            multiplications = factor**2 * earlier.multiplications
            step_count = self._get_step_count(multiplications)
            transform = PruneToShapes(earlier.shapes, factor)
            trial = TrialSpec(
                "prune", candidate, transform, multiplications, hyperparameters, step_count, self._min_spec
            )
            candidate = yield from self._run_trial(trial)
            # The earlier result passed narrowly after long training, so each wider step is made a fallback.
            candidate = yield from self._refine_candidate(candidate, hyperparameters)

    @property
    def _min_spec(self) -> QuantizationSpec:
        """The cheapest format in which the policy evaluates its candidates."""
        return UNQUANTIZED

    @abstractmethod
    def _refine_candidate(self, candidate: Candidate | None, hyperparameters: Hyperparameters) -> CandidateGenerator:
        """Train `candidate` further, for as long as that is promising."""

    def _run_trial(self, trial: TrialSpec) -> CandidateGenerator:
        if trial.step_count:
            self._step_count += CONFIG.step_count_increment
        return (yield trial)

    def _get_summary(self, parent: Candidate | None) -> ModelSummary:
        return parent.summary if parent else self._context.teacher

    def _get_step_count(self, multiplications: float) -> int:
        budget = self._context.training_budget
        overhead_step_count = CONFIG.trial_overhead_macs / budget.estimate_macs(multiplications, 1)
        extra_step_count = int(min(overhead_step_count, CONFIG.max_extra_step_fraction * self._context.step_budget))
        return budget.limit_step_count(self._step_count + extra_step_count, multiplications)

    def _sample_move[Move: Hashable](self, moves: Sequence[Move]) -> Move:
        penalties = np.array([self._failure_penalties[move] for move in moves])
        weights = 0.5 ** (penalties - penalties.min())
        return moves[self._rng.choice(len(moves), p=weights / weights.sum())]

    def _record_failure(self, move: Hashable, miss_factor: float) -> None:
        penalty = np.clip(miss_factor, CONFIG.min_failure_penalty, CONFIG.max_failure_penalty)
        self._failure_penalties[move] += np.log2(penalty)

    def _list_adjacent_depths(self, depth: int) -> range:
        teacher_depth = self._context.teacher.depth
        return range(max(depth - 1, min(2, teacher_depth)), min(depth + 1, teacher_depth) + 1)

    def _list_hyperparameters(self) -> list[Hyperparameters]:
        """Labels help where the teacher is inaccurate, and mislead where it is overconfident or a limit is tight."""
        distillation_only = Hyperparameters(rate=CONFIG.learning_rate, decay=0, jitter=0, trust=0)
        if not self._context.uses_labels:
            return [distillation_only]
        with_labels = distillation_only.model_copy(update={"trust": CONFIG.label_weight})
        if self._input_noise_std:
            with_labels = with_labels.model_copy(update={"decay": CONFIG.weight_decay, "jitter": self._input_noise_std})
        # Labels would move a biased teacher toward their mean. The first iteration uses them only to detect a mismatch.
        if self._context.has_biased_labels:
            return [distillation_only if self._iteration_count > 1 else with_labels]
        return [with_labels, distillation_only]

    def _choose_hyperparameters(self) -> Hyperparameters:
        """Reuse those that trained the best candidate. Until there is one, alternate."""
        choices = self._list_hyperparameters()
        if self.best and self.best.hyperparameters in choices:
            return self.best.hyperparameters
        return choices[(self._iteration_count - 1) % len(choices)]

    @functools.cached_property
    def _input_noise_std(self) -> float:
        return self._context.calibrate_input_noise()


def find_parent(candidates: Iterable[Candidate], min_cost: float, min_depth: int) -> Candidate | None:
    """Return the cheapest candidate with at least this cost and depth. None stands for the teacher."""
    eligible = (candidate for candidate in candidates if candidate.depth >= min_depth and candidate.cost >= min_cost)
    return min(eligible, key=lambda candidate: candidate.cost, default=None)
