"""Run a goal's policies, and restart them without the labels if those turn out not to match the model."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from swishpress.api.report import Latency, StopReason, TrialFigures
from swishpress.evaluation.evaluator import Evaluator
from swishpress.evaluation.mismatch import MismatchDiagnoser
from swishpress.execution.student import Student
from swishpress.export.precision import parse_precision
from swishpress.graph.signature import Array
from swishpress.planning import ExecutionPlan, TrainingBudget
from swishpress.search.candidate import Candidate
from swishpress.search.earlier_result import EarlierResult
from swishpress.search.executor import TrialExecutor
from swishpress.search.formats import FormatPlanner, create_table_quantizer
from swishpress.search.goal import Goal
from swishpress.search.policies.base import SearchContext
from swishpress.search.scheduler import Scheduler
from swishpress.search.student_builder import StudentBuilder
from swishpress.search.trial import Restore, TrialSpec
from swishpress.search.validation import LabelMismatchError, ValidationMonitor
from swishpress.tasks.classification import Classification
from swishpress.tasks.task import LabelMismatch
from swishpress.training.input_noise import calibrate_input_noise
from swishpress.training.objective import Objective, ObjectiveSpec
from swishpress.training.teacher import Teacher


@dataclass(frozen=True)
class DriverConfig:
    # Vectors per training batch.
    fine_tuning_batch_size: int = 256
    search_batch_size: int = 512


CONFIG = DriverConfig()


@dataclass(frozen=True)
class SearchSetup:
    """The inputs of a search.

    Attributes:
        trusts_labels: The caller vouches that the data matches the model, so no mismatch is looked for.
        limits_agreement: The caller limits the fraction of changed predictions, which training on labels would raise.
    """

    goal: Goal
    teacher: Teacher
    evaluator: Evaluator
    plan: ExecutionPlan
    validation_indices: Array
    tolerance: float
    derivative_tolerance: float | None
    trusts_labels: bool
    diagnoser: MismatchDiagnoser | None
    limits_agreement: bool
    earlier_result: EarlierResult | None = None


@dataclass(frozen=True)
class SearchResult:
    """The candidates that satisfy every constraint, before any test row is used.

    Attributes:
        objectives: The value that the goal minimizes, for each candidate that may be delivered: its cost, latency
            or loss of quality. These are unrelated to the training `Objective`.
        alternatives: The candidates to offer in the report.
        served_latencies: Under `max_latency_ms`, the original's and each candidate's latency, as it was enforced.
        rank_errors: By layer key, the teacher's squared error at each rank.
    """

    objectives: dict[Candidate, float]
    alternatives: list[Candidate]
    served_latencies: dict[Candidate, tuple[Latency, Latency]]
    label_mismatch: LabelMismatch | None
    rank_errors: dict[str, Tensor]
    trials: list[TrialFigures]
    stop_reason: StopReason


def run_search(setup: SearchSetup, scheduler: Scheduler, restored_students: Sequence[Student]) -> SearchResult:
    """`restored_students` has one entry for each candidate in the scheduler's initial state."""
    goal = setup.goal
    state = scheduler.state
    restored_trials = [
        TrialSpec(
            "train",
            None,
            Restore(student, checkpoint),
            quantization=parse_precision(checkpoint.precision),
            ignores_budget=True,
        )
        for student, checkpoint in zip(restored_students, state.candidates, strict=True)
    ]
    try:
        candidates, rank_errors = _run_policies(setup, scheduler, restored_trials)
        detected_mismatch = None
    except LabelMismatchError as error:
        detected_mismatch = error.mismatch
    # This is outside the handler, whose traceback would keep the first attempt's models in memory.
    if detected_mismatch:
        scheduler.record_label_mismatch(detected_mismatch)
        candidates, rank_errors = _run_policies(setup, scheduler, [])
    stop_reason = scheduler.end_search(candidates)

    objectives = goal.compute_objectives(candidates)
    alternatives = goal.list_alternatives(candidates, objectives)
    feasible, latencies = goal.constraints.filter_candidates(
        objectives, goal.original_file, requires_tolerance=goal.requires_tolerance
    )
    feasible_objectives = {candidate: objectives[candidate] for candidate in feasible}
    return SearchResult(
        feasible_objectives, alternatives, latencies, state.label_mismatch, rank_errors, state.trials, stop_reason
    )


def _run_policies(
    setup: SearchSetup, scheduler: Scheduler, restored_trials: Sequence[TrialSpec]
) -> tuple[list[Candidate], dict[str, Tensor]]:
    teacher = setup.teacher
    executor = _create_executor(setup, scheduler.state.label_mismatch)
    training_count = len([trial for trial in scheduler.state.trials if trial.steps])
    context = SearchContext(
        teacher=executor.summarize_model(teacher.network),
        training_budget=executor.training_budget,
        seed=teacher.seed,
        max_concurrency=setup.plan.max_concurrency,
        vectors_per_row=teacher.vectors_per_row,
        uses_labels=executor.objective.spec.uses_labels,
        has_biased_labels=bool(teacher.supervised_task and teacher.supervised_task.is_biased),
        has_layer_cost=executor.cost_model.product_cost > 0,
        calibrate_input_noise=functools.partial(_calibrate_input_noise, executor.objective),
        list_architectures=executor.builder.initializer.list_architectures,
        step_budget=math.inf if scheduler.step_budget is None else scheduler.step_budget,
        max_stack_size=setup.plan.max_stack_size if executor.builder.initializer.supports_padding else 1,
        max_stack_multiplications=setup.plan.max_stack_multiplications,
        earlier_result=setup.earlier_result,
        restored_trials=restored_trials,
        previous_training_count=training_count if restored_trials else 0,
    )
    candidates: list[Candidate] = []
    for policy in setup.goal.iter_policies(context, executor):
        scheduler.run_policy(policy, executor)
        candidates = policy.candidates
    return candidates, executor.builder.rank_errors


def _create_executor(setup: SearchSetup, label_mismatch: LabelMismatch | None) -> TrialExecutor:
    goal = setup.goal
    objective = Objective(setup.teacher, _create_objective_spec(setup, label_mismatch), setup.plan)
    monitor = ValidationMonitor(objective, setup.validation_indices, setup.diagnoser)
    cost_model = goal.create_cost_model()
    formats = FormatPlanner(
        cost_model=cost_model,
        storage_cost_model=goal.create_storage_cost_model(),
        constraints=goal.constraints,
        plan=setup.plan,
        batches=setup.teacher.build_calibration_batches(setup.plan.calibration_vector_count),
        tables=create_table_quantizer(objective, is_enabled=goal.quantizes_tables),
    )
    return TrialExecutor(
        objective=objective,
        builder=StudentBuilder(objective, monitor, formats, setup.plan),
        monitor=monitor,
        evaluator=setup.evaluator,
        cost_model=cost_model,
        plan=setup.plan,
        training_budget=TrainingBudget(objective.vectors_per_batch, setup.plan.max_macs),
        # A language model's labels are its inputs, so they cannot belong to another model.
        checks_labels=not setup.trusts_labels and not setup.teacher.sequences.logits_output,
        # A limit on the output distance already holds the result to the teacher.
        label_mismatch=None if goal.max_output_distance else label_mismatch,
    )


def _create_objective_spec(setup: SearchSetup, label_mismatch: LabelMismatch | None) -> ObjectiveSpec:
    has_usable_labels = setup.teacher.supervised_task is not None and label_mismatch is None
    if max_output_distance := setup.goal.max_output_distance:
        return ObjectiveSpec(
            setup.tolerance,
            CONFIG.fine_tuning_batch_size,
            has_usable_labels,
            max_output_distance=max_output_distance,
            derivative_tolerance=setup.derivative_tolerance,
        )
    # In a few steps, one label per row is mostly noise. A language model has one per token.
    has_enough_steps = not setup.plan.has_few_training_steps or bool(setup.teacher.sequences.logits_output)
    # Any deviation from the teacher that the labels cause must be confirmed, which takes enough rows.
    uses_labels = has_usable_labels and has_enough_steps and setup.evaluator.can_confirm and not setup.limits_agreement
    return ObjectiveSpec(
        setup.tolerance,
        CONFIG.search_batch_size,
        uses_labels,
        effects=setup.evaluator.effects,
        derivative_tolerance=setup.derivative_tolerance,
    )


def _calibrate_input_noise(objective: Objective) -> float:
    """Input noise helps only an MLP that would overfit class labels. It would also corrupt the derivative targets."""
    teacher = objective.teacher
    task = teacher.supervised_task
    if not (objective.spec.uses_labels and isinstance(task, Classification)):
        return 0
    if objective.sampler.derivative_row_count or teacher.network.model.attention_nodes:
        return 0
    real_rows = teacher.compute_outputs(teacher.train_indices[: 2 * objective.vectors_per_batch]).batch
    return calibrate_input_noise(teacher.network, real_rows, task, teacher.seed)
