"""Execute one trial: build the student, train it, export it, and evaluate the file on the validation rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from swishpress.api.report import Tuning
from swishpress.evaluation.evaluator import Evaluator
from swishpress.execution.activations import compute_max_abs
from swishpress.execution.prediction import create_torch_predictor
from swishpress.execution.quantization import find_lowest_spec
from swishpress.execution.student import Student
from swishpress.export.writer import export_student
from swishpress.memory import release_freed_memory
from swishpress.methods.logit_scale import scale_logits
from swishpress.planning import ExecutionPlan, TrainingBudget
from swishpress.search.candidate import Candidate, ModelSummary
from swishpress.search.halving import run_successive_halving
from swishpress.search.student_builder import StudentBuilder
from swishpress.search.trial import Factorize, Initialize, Restore, TrialSpec
from swishpress.search.validation import ValidationMonitor
from swishpress.targets.cost_model import CostModel
from swishpress.tasks.task import LabelMismatch
from swishpress.training.objective import Objective, TrainingSet
from swishpress.training.optimizers.levenberg_marquardt import is_small_regressor, train_by_levenberg_marquardt
from swishpress.training.trainer import train_students


@dataclass(frozen=True)
class ExecutorConfig:
    # The learning rate is scaled by min(1, distance / full_rate_distance) ** distance_exponent, since the full rate
    # degrades a student that is already close to the teacher.
    full_rate_distance: float = 0.2
    distance_exponent: float = 1.2

    # A trained classifier's logits are multiplied by one of these for as long as that helps, if one of
    # `confidence_metrics` is its worst check, with a `bound_ratio` in this range.
    logit_scales: tuple[float, ...] = (1.2, 0.8)
    confidence_metrics: tuple[str, ...] = ("log_loss", "thresholds")
    logit_scale_bound_ratios: tuple[float, float] = (0.5, 5)

    # The fixed cost of generating a batch, in MACs.
    batch_overhead_macs: int = 4 * 10**7
    # Generating new batches may cost this fraction of all training so far.
    batch_budget_fraction: float = 0.25
    # This many batches are always available, or one epoch if that is fewer.
    initial_batch_count: int = 32
    # A search starts with more, since a new student would overfit so few. They may cost this much.
    initial_search_batch_macs: float = 2e10
    # An expensive student soon overfits its batches, so one new batch is added for this many steps.
    steps_per_new_batch: int = 3


CONFIG = ExecutorConfig()


@dataclass(frozen=True)
class TrialRun:
    """What the scheduler gives to one execution of a trial.

    Attributes:
        step_count: The trial's steps, limited by the step budget.
        total_training_macs: The estimate for all trials so far, including this one.
        get_elapsed_fraction: The used fraction of the time that was left when the trial started.
        on_snapshot: Receives a function that returns the student in its current state, for checkpoints.
    """

    step_count: int
    rng: np.random.Generator
    total_training_macs: float
    get_elapsed_fraction: Callable[[], float]
    on_snapshot: Callable[[Callable[[], Student]], object]

    def is_expired(self) -> bool:
        return self.get_elapsed_fraction() >= 1


@dataclass(frozen=True)
class TrialResult:
    """`step_count` is that of each of `candidates`. Only an `Initialize` trial has more than one."""

    candidates: list[Candidate]
    step_count: int


class Executor(Protocol):
    """What the scheduler needs in order to run trials. `execute_trial` is called from several threads at once."""

    training_budget: TrainingBudget

    def execute_trial(self, trial: TrialSpec, run: TrialRun) -> TrialResult | None:
        """Return None if the trial's transform yields no student."""


@dataclass
class TrialExecutor:
    """`checks_labels` enables `LabelMismatchError`. With a `label_mismatch`, the labels give a candidate no credit."""

    objective: Objective
    builder: StudentBuilder
    monitor: ValidationMonitor
    evaluator: Evaluator
    cost_model: CostModel
    plan: ExecutionPlan
    training_budget: TrainingBudget
    checks_labels: bool
    label_mismatch: LabelMismatch | None
    _generated_batch_count: int = 0

    def execute_trial(self, trial: TrialSpec, run: TrialRun) -> TrialResult | None:
        """If training makes the student worse, the untrained one is returned."""
        if isinstance(trial.transform, Initialize):
            return self._train_new_students(trial, trial.transform, run)
        self._release_memory(trial.parent.student if trial.parent else self.objective.teacher.network)
        initial = self.builder.build_student(trial, run.rng, run.is_expired)
        if initial is None:
            return None
        self._release_memory(initial)
        initial_distance = self.monitor.compute_distance(initial)
        trained, step_count = self._train_student(initial, initial_distance, trial, run)
        if step_count:
            self._check_labels(trial, trained)
        elif isinstance(trial.transform, Restore) and self.checks_labels and self.objective.spec.uses_labels:
            # A student that was saved during its training has not been checked.
            self.monitor.check_labels(initial)

        candidates = []
        for student in self._select_students(initial, trained) if step_count else [initial]:
            is_trained = student is not initial
            tuning = self._update_tuning(trial, initial_distance, student if is_trained else None, step_count)
            candidates.append(self._create_candidate(student, trial, tuning, is_trained=is_trained))
        best = min(candidates, key=lambda candidate: candidate.bound_ratio)
        return TrialResult([self._fit_logit_scale(best, trial) if step_count else best], step_count)

    def summarize_model(self, student: Student) -> ModelSummary:
        layers = student.model.layers
        return ModelSummary(
            cost=self.builder.formats.estimate_cost(student),
            multiplications=self.builder.formats.count_multiplications(student),
            depth=len(layers),
            weight_count=sum(layer.weight_count for layer in layers),
        )

    def _is_expensive(self, student: Student) -> bool:
        return self.plan.get_student_profile(student.model).is_expensive

    def _uses_labels(self, trial: TrialSpec) -> bool:
        return bool(self.objective.spec.uses_labels and trial.hyperparameters and trial.hyperparameters.trust)

    def _check_labels(self, trial: TrialSpec, trained: Student) -> None:
        if self.checks_labels and self._uses_labels(trial):
            self.monitor.check_labels(trained)

    def _train_new_students(self, trial: TrialSpec, transform: Initialize, run: TrialRun) -> TrialResult | None:
        hyperparameters = trial.hyperparameters
        assert hyperparameters is not None
        groups = self.builder.initializer.create_students(transform.architectures, transform.replica_count, run.rng)
        data = self._create_training_set(groups[0][0], run)

        def train_round(students: list[Student], step_count: int) -> tuple[list[Student], int]:
            return train_students(students, data, hyperparameters, step_count, run.rng, run.get_elapsed_fraction)

        students, step_count = run_successive_halving(
            groups, run.step_count // len(groups), train_round, self.monitor.compute_error
        )
        candidates = []
        for student, (initial, *_) in zip(students, groups, strict=True):
            if step_count and _is_representable(student):
                self._check_labels(trial, student)
                tuning = self._update_tuning(trial, self.monitor.compute_distance(initial), student, step_count)
                candidate = self._create_candidate(student, trial, tuning, is_trained=True)
                candidates.append(self._fit_logit_scale(candidate, trial))
        return TrialResult(candidates, step_count) if candidates else None

    def _fit_logit_scale(self, candidate: Candidate, trial: TrialSpec) -> Candidate:
        """An overconfident student's log loss has a heavy tail, and an underconfident one moves the thresholds."""
        if candidate.is_expensive or self.objective.spec.max_output_distance:
            return candidate
        best = candidate
        for factor in CONFIG.logit_scales:
            while _is_limited_by_confidence(best):
                student = scale_logits(best.student, factor)
                scaled = self._create_candidate(student, trial, candidate.tuning, is_trained=False)
                if scaled.bound_ratio >= best.bound_ratio:
                    break
                best = scaled
            if best is not candidate:
                break
        return replace(best, hyperparameters=candidate.hyperparameters)

    def _release_memory(self, student: Student) -> None:
        if self._is_expensive(student):
            release_freed_memory()

    def _train_student(self, student: Student, distance: float, trial: TrialSpec, run: TrialRun) -> tuple[Student, int]:
        hyperparameters = trial.hyperparameters
        is_unchanged = student.weights is self.objective.teacher.network.weights
        if hyperparameters is None or not run.step_count or run.is_expired() or is_unchanged:
            return student, 0
        if trial.action == "refine" and is_small_regressor(student, self.objective):
            mac_budget = self.training_budget.estimate_macs(student.model.multiplications, run.step_count)
            return train_by_levenberg_marquardt(
                student, self.objective, hyperparameters.trust, mac_budget, run.rng, run.get_elapsed_fraction
            )

        profile = self.plan.get_student_profile(student.model)
        distance_scale = min(1, distance / CONFIG.full_rate_distance) ** CONFIG.distance_exponent
        # Fine-tuning after a factorization moves toward the labels, however close to the teacher it starts.
        if isinstance(trial.transform, Factorize):
            distance_scale = 1
        learning_rate = distance_scale * hyperparameters.rate * profile.learning_rate_scale
        (trained,), step_count = train_students(
            [student],
            self._create_training_set(student, run),
            hyperparameters.model_copy(update={"rate": learning_rate}),
            run.step_count,
            run.rng,
            run.get_elapsed_fraction,
            uses_adapters=profile.uses_adapters,
            mode=self.plan.get_training_mode(student.model, self.objective.vectors_per_batch),
            on_snapshot=run.on_snapshot,
        )
        return trained, step_count

    def _create_training_set(self, student: Student, run: TrialRun) -> TrainingSet:
        """Choose the trial's window on the stream of batches. Each new batch costs a forward pass of the teacher."""
        objective = self.objective
        window_size = objective.cached_batch_count
        if self._is_expensive(student):
            new_batch_count = math.ceil(run.step_count / CONFIG.steps_per_new_batch) if window_size else run.step_count
            self._generated_batch_count += new_batch_count
            end = self._generated_batch_count
            return objective.create_training_set(range(max(0, end - (window_size or run.step_count)), end))

        teacher_macs = objective.vectors_per_batch * objective.teacher.network.model.multiplications
        available_macs = CONFIG.batch_budget_fraction * run.total_training_macs
        if not objective.spec.max_output_distance:
            available_macs += CONFIG.initial_search_batch_macs
        affordable_count = int(available_macs / (CONFIG.batch_overhead_macs + teacher_macs))
        end = max(min(objective.sampler.batches_per_epoch, CONFIG.initial_batch_count), affordable_count)
        indices = range(max(0, end - window_size), end) if window_size else range(end, end + run.step_count)
        return objective.create_training_set(indices)

    def _select_students(self, initial: Student, trained: Student) -> list[Student]:
        """Return those of the two that are worth exporting and evaluating."""
        if not _is_representable(trained):
            return [initial]
        limits_distance = bool(self.objective.spec.max_output_distance)
        # Evaluating an expensive model twice costs more than an occasional harmful training run does.
        if self._is_expensive(initial) and not limits_distance:
            return [trained]
        if self.monitor.compute_error(trained) < self.monitor.compute_error(initial):
            return [trained]
        # A student with a higher loss may still do better on the checks.
        return [initial] if limits_distance else [initial, trained]

    def _create_candidate(self, student: Student, trial: TrialSpec, tuning: Tuning, *, is_trained: bool) -> Candidate:
        self._release_memory(student)
        quantized = self.builder.formats.quantize_student(student, is_draft=trial.is_draft)
        spec = find_lowest_spec(quantized.quantization.formats)
        # A search retains several candidates, whose weights would not fit the device together.
        if self.plan.has_few_training_steps:
            student = student.offload_weights(self.objective.teacher.network)
        file = export_student(student.replace_quantization(quantized.quantization))
        is_expensive = self._is_expensive(student)
        predictor = create_torch_predictor(quantized) if is_expensive and self.evaluator.validates_on_device else None
        result = self.evaluator.evaluate_on_validation(file, self.label_mismatch, predictor)
        evaluation = result.evaluation
        parent_hyperparameters = trial.parent.hyperparameters if trial.parent else None
        return Candidate(
            student=student,
            summary=self.summarize_model(student),
            file=file,
            quantization=spec,
            int8_layer_keys=frozenset(
                key for key, config in quantized.layer_configs.items() if config.has_integer_weights
            ),
            validation_result=result,
            # With too few rows for any upper bound to pass, the search aims at an inconclusive verdict.
            bound_ratio=evaluation.upper_bound_ratio if self.evaluator.can_confirm else evaluation.point_estimate_ratio,
            tuning=tuning,
            hyperparameters=trial.hyperparameters if is_trained else parent_hyperparameters,
            is_expensive=is_expensive,
            supports_second_order=is_small_regressor(student, self.objective),
        )

    def _update_tuning(
        self, trial: TrialSpec, initial_distance: float, trained: Student | None, step_count: int
    ) -> Tuning:
        """Extend the parent's training history. `trained` is None if the training was discarded."""
        if trial.parent:
            previous = trial.parent.tuning
        else:
            previous = Tuning(
                steps=0,
                kept_step=0,
                signal="outputs",
                distance_before=initial_distance,
                distance_after=initial_distance,
                curve=[(0, initial_distance)],
            )
        final_distance = self.monitor.compute_distance(trained) if trained else initial_distance
        total_step_count = previous.steps + step_count
        return Tuning(
            steps=total_step_count,
            kept_step=total_step_count if trained else previous.kept_step,
            signal="labels_and_outputs" if trained and self._uses_labels(trial) else previous.signal,
            distance_before=initial_distance if trial.transform else previous.distance_before,
            distance_after=final_distance,
            curve=[*previous.curve, (total_step_count, final_distance)] if step_count else previous.curve,
        )


def _is_limited_by_confidence(candidate: Candidate) -> bool:
    min_ratio, max_ratio = CONFIG.logit_scale_bound_ratios
    is_near_limit = min_ratio < candidate.bound_ratio < max_ratio
    return is_near_limit and candidate.validation.worst_check.id.metric in CONFIG.confidence_metrics


def _is_representable(student: Student) -> bool:
    """Return false if training diverged, or a weight exceeds the range of the type that the file stores it in."""
    return all(
        compute_max_abs(tensor) <= float(layer.stored_dtype.max)
        for layer, weights in zip(student.model.layers, student.weights, strict=True)
        for tensor in weights.tensors
    )
