"""The ask-and-tell interface between a policy and the scheduler, implemented with generators."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

from swishpress.methods.initialization import Architecture
from swishpress.planning import TrainingBudget
from swishpress.search.candidate import Candidate, ModelSummary
from swishpress.search.earlier_result import EarlierResult
from swishpress.search.trial import TrialSpec

# Yields trials one at a time, and is sent each one's candidate, or None if the trial produced no student.
TrialGenerator = Generator[TrialSpec, Candidate | None, None]
# The same, for a subroutine that returns its last candidate.
CandidateGenerator = Generator[TrialSpec, Candidate | None, Candidate | None]


@dataclass(frozen=True)
class SearchContext:
    """What a policy knows about the job.

    Attributes:
        uses_labels: Whether training may use the labels.
        has_biased_labels: Whether the teacher does not aim at the labels' mean, as a quantile forecast does not.
        has_layer_cost: Whether each layer has a fixed cost, as a kernel call does, which no narrowing removes.
        calibrate_input_noise: Returns the standard deviation of the noise to add to the inputs in training.
        list_architectures: Returns the new students that can be built with a given depth, in order of width.
        max_stack_size: How many new students may be trained together,
        max_stack_multiplications: and the limit on their total multiplications.
        earlier_result: The architecture to try first.
        restored_trials: The trials that restore a checkpoint's candidates.
        previous_training_count: The number of training runs before that checkpoint.
    """

    teacher: ModelSummary
    training_budget: TrainingBudget
    seed: int = 0
    max_concurrency: int = 1
    vectors_per_row: int = 1
    uses_labels: bool = False
    has_biased_labels: bool = False
    has_layer_cost: bool = False
    calibrate_input_noise: Callable[[], float] = lambda: 0
    list_architectures: Callable[[int], list[Architecture]] = lambda _: []
    step_budget: float = math.inf
    max_stack_size: int = 1
    max_stack_multiplications: int = 0
    earlier_result: EarlierResult | None = None
    restored_trials: Sequence[TrialSpec] = ()
    previous_training_count: int = 0


class SearchPolicy(ABC):
    """Proposes trials, and learns from their results. Every method is called on the job's own thread.

    A subclass writes its logic as generators, in stages. The generators of one stage run concurrently, with one trial
    outstanding each. The next stage starts when they have all ended.

    Attributes:
        candidates: Those that the policy retains, for checkpoints and for the final selection.
        deadline_fraction: The fraction of the time budget by which its trials must end.
        concurrency: The number of generators in the current stage, among which the cores are divided.
    """

    def __init__(self, deadline_fraction: float = 1.0) -> None:
        self.candidates: list[Candidate] = []
        self.deadline_fraction = deadline_fraction
        self.concurrency = 1
        self._stages = self._iter_stages()
        self._resumable: deque[tuple[TrialGenerator, Candidate | None]] = deque()
        self._waiting: dict[TrialSpec, TrialGenerator] = {}

    @abstractmethod
    def _iter_stages(self) -> Iterator[list[TrialGenerator]]: ...

    def propose_trials(self, max_count: int) -> list[TrialSpec]:
        """Return up to `max_count` trials. The policy has finished if it returns none while none is outstanding."""
        trials: list[TrialSpec] = []
        while len(trials) < max_count and (self._resumable or self._start_next_stage()):
            generator, candidate = self._resumable.popleft()
            try:
                trial = generator.send(candidate)
            except StopIteration:
                continue
            self._waiting[trial] = generator
            trials.append(trial)
        return trials

    def record_result(self, trial: TrialSpec, *candidates: Candidate) -> None:
        """The generator is sent the cheapest of `candidates` that passes, or else the one that came nearest."""
        best = min(candidates, key=lambda candidate: (max(candidate.bound_ratio, 1), candidate.cost), default=None)
        self._resumable.append((self._waiting.pop(trial), best))

    def cancel_trial(self, trial: TrialSpec) -> None:
        """End the generator that proposed `trial`, which the budgets do not allow."""
        self._waiting.pop(trial).close()

    def _start_next_stage(self) -> bool:
        generators = None if self._waiting else next(self._stages, None)
        if not generators:
            return False
        self.concurrency = len(generators)
        self._resumable.extend((generator, None) for generator in generators)
        return True
