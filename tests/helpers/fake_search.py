"""Run policies and the scheduler without a model or a clock.

A fake student is only a size and a training history. Its cost is its number of multiplications, and its file has one
weight for each. A function of the student gives its `bound_ratio`.
"""

import math
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import torch

from swishpress.api.check_id import CheckId
from swishpress.api.report import Tuning
from swishpress.evaluation.base_evaluator import EvaluationResult
from swishpress.evaluation.results import CheckResult, Evaluation
from swishpress.execution.quantization import find_lowest_spec
from swishpress.files import ModelFile
from swishpress.methods.initialization import Architecture
from swishpress.planning import ExecutionPlan, TrainingBudget
from swishpress.progress import StageTracker
from swishpress.search.candidate import Candidate, ModelSummary
from swishpress.search.checkpoint import SearchState
from swishpress.search.deadline import Deadline
from swishpress.search.executor import TrialResult
from swishpress.search.policies.base import SearchContext
from swishpress.search.scheduler import Scheduler
from swishpress.search.trial import (
    AssignFormats,
    CompressToCost,
    Factorize,
    Initialize,
    PruneByFraction,
    PruneToCost,
    PruneTowardBudgets,
    QuantizeTowardBudgets,
    Restore,
)
from swishpress.targets.quantization_spec import FLOAT16, UNQUANTIZED, QuantizationSpec

TEACHER_COST = 10_000
TEACHER_DEPTH = 4
TOLERANCE = 0.01
# The teacher's layers are square matrices of this size.
LAYER_WIDTH = 50
TRAINING_BUDGET = TrainingBudget(vectors_per_step=512)


@dataclass(frozen=True)
class FakeStudent:
    """`step_count` includes the training of its ancestors. `ranks` is by layer index."""

    cost: int = TEACHER_COST
    depth: int = TEACHER_DEPTH
    step_count: int = 0
    ranks: dict[int, int] = field(default_factory=dict)
    quantization: QuantizationSpec = UNQUANTIZED
    formats: dict = field(default_factory=dict)
    # Whether it descends from a new student, and not from the teacher.
    is_new: bool = False

    @property
    def model(self):
        return SimpleNamespace(layers=[SimpleNamespace(rank=self.ranks.get(index)) for index in range(self.depth)])

    @property
    def summary(self):
        return ModelSummary(self.cost, self.cost, self.depth, self.cost)

    @property
    def byte_count(self):
        return self.cost * self.quantization.weight_bits // 8


def create_candidate(student, bound_ratio, hyperparameters=None, *, is_expensive=False):
    """The candidate has one exact check, whose value is proportional to its squared distance from the teacher."""
    check = CheckResult.from_exact_value(CheckId("distance"), bound_ratio * TOLERANCE, TOLERANCE)
    distance = TOLERANCE * math.sqrt(bound_ratio)
    evaluation = Evaluation([check], bound_ratio, distance, quality={}, coverage_gaps=[], tolerance=TOLERANCE)
    steps = student.step_count
    return Candidate(
        student=student,
        summary=student.summary,
        # The content differs between students, since the results of `accept` are cached by a file's hash.
        file=ModelFile.from_bytes(str(steps).encode().ljust(student.byte_count)),
        quantization=student.quantization,
        int8_layer_keys=frozenset(),
        validation_result=EvaluationResult(evaluation, worst_case=None),
        bound_ratio=bound_ratio,
        tuning=Tuning(
            steps=steps, kept_step=steps, signal="outputs", distance_before=distance, distance_after=distance, curve=[]
        ),
        hyperparameters=hyperparameters,
        is_expensive=is_expensive,
    )


class FakeDeadline(Deadline):
    """Time passes only through `add_elapsed_seconds`."""

    elapsed_seconds = 0.0

    def add_elapsed_seconds(self, seconds):
        self.elapsed_seconds += seconds


class FakeExecutor:
    """Implements `Executor`. `trials` and `runs` record its arguments.

    Args:
        compute_bound_ratio: Takes a `FakeStudent`.
        min_cost: No student can be pruned below it.
        is_within_budgets: Takes a `FakeStudent`. It is needed only for `PruneTowardBudgets` and
            `QuantizeTowardBudgets`.
        on_trial: Is called with each trial and its `TrialRun`, on the trial's thread.
    """

    training_budget = TRAINING_BUDGET

    def __init__(self, compute_bound_ratio, *, min_cost=10, is_within_budgets=None, is_expensive=False, on_trial=None):
        self._compute_bound_ratio = compute_bound_ratio
        self._min_cost = min_cost
        self._is_within_budgets = is_within_budgets
        self._is_expensive = is_expensive
        self._on_trial = on_trial
        self.trials = []
        self.runs = []

    def execute_trial(self, trial, run):
        self.trials.append(trial)
        self.runs.append(run)
        if self._on_trial:
            self._on_trial(trial, run)
        if isinstance(trial.transform, Initialize):
            return self._train_new_students(trial, run)
        parent = trial.parent.student if trial.parent else FakeStudent()
        student = self._apply_transform(replace(parent, quantization=trial.quantization), trial.transform)
        if student is None:
            return None
        student = replace(student, step_count=student.step_count + run.step_count)
        hyperparameters = trial.parent.hyperparameters if trial.parent else None
        if run.step_count:
            hyperparameters = trial.hyperparameters
        bound_ratio = self._compute_bound_ratio(student)
        candidate = create_candidate(student, bound_ratio, hyperparameters, is_expensive=self._is_expensive)
        return TrialResult([candidate], run.step_count)

    def _train_new_students(self, trial, run):
        architectures = trial.transform.architectures
        step_count = run.step_count // len(architectures)
        students = [FakeStudent(entry.cost, entry.depth, step_count, is_new=True) for entry in architectures]
        ratios = map(self._compute_bound_ratio, students)
        candidates = [create_candidate(*pair, trial.hyperparameters) for pair in zip(students, ratios, strict=True)]
        return TrialResult(candidates, step_count)

    def _apply_transform(self, student, transform):
        match transform:
            case None:
                return student
            case Restore(restored_student):
                return restored_student
            case Factorize(ranks):
                savings = sum(LAYER_WIDTH**2 - 2 * LAYER_WIDTH * rank for rank in ranks.values())
                return replace(student, cost=TEACHER_COST - savings, ranks=dict(ranks))
            case PruneByFraction(keep_ratio):
                return (
                    self._prune_student(student, keep_ratio * student.cost) if student.cost > self._min_cost else None
                )
            case PruneToCost(cost, depth):
                return self._prune_student(replace(student, depth=min(depth, student.depth)), cost)
            case CompressToCost(cost):
                return self._prune_student(student, cost)
            case AssignFormats(formats):
                return replace(student, formats=formats, quantization=find_lowest_spec(formats))
            case QuantizeTowardBudgets():
                widest = replace(student, quantization=FLOAT16)
                return widest if self._is_within_budgets(widest) else student
            case PruneTowardBudgets(depth):
                shallower = replace(student, depth=min(depth, student.depth))
                costs = range(student.cost, student.cost // 2, -1)
                feasible_costs = (cost for cost in costs if self._is_within_budgets(replace(shallower, cost=cost)))
                return self._prune_student(shallower, next(feasible_costs, student.cost // 2))

    def _prune_student(self, student, cost):
        return replace(student, cost=max(self._min_cost, min(student.cost, int(cost))))


def list_architectures(depth):
    """Pass this to `create_context`, to allow new students."""
    return [Architecture(depth, width, depth * width**2, depth * width**2) for width in range(3, LAYER_WIDTH + 1)]


def create_context(**fields):
    return SearchContext(**{"teacher": FakeStudent().summary, "training_budget": TRAINING_BUDGET} | fields)


def create_scheduler(*, state=None, deadline=None, max_concurrency=1, on_progress=None, **options):
    """`options` are the keyword arguments of `Scheduler`."""
    return Scheduler(
        state or SearchState(fingerprint="job"),
        ExecutionPlan(torch.device("cpu"), max_concurrency),
        deadline or FakeDeadline(100),
        StageTracker(on_progress),
        **options,
    )


def create_expired_deadline():
    deadline = FakeDeadline(100)
    deadline.add_elapsed_seconds(100)
    return deadline


def run_policy(policy, executor, **options):
    """Return the log of trials. `options` are those of `create_scheduler`."""
    scheduler = create_scheduler(**options)
    scheduler.run_policy(policy, executor)
    return scheduler.state.trials
