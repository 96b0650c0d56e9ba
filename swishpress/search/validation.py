"""Quick measurements of a student in torch, on a sample of the validation rows. They export no file."""

import functools
import math
from dataclasses import dataclass, replace

from torch import Tensor

from swishpress.evaluation.mismatch import MismatchDiagnoser
from swishpress.execution.runner import Outputs
from swishpress.execution.student import Student
from swishpress.graph.signature import Array, Inputs
from swishpress.tasks.significance import is_significantly_lower
from swishpress.tasks.task import LabelMismatch
from swishpress.training.objective import Objective
from swishpress.training.teacher import TeacherOutputs


@dataclass(frozen=True)
class ValidationConfig:
    # The sample has this many vectors, or fewer if they would exceed `max_macs`.
    vector_count: int = 2048
    max_macs: float = 2e10
    min_row_count: int = 32
    # The weight of the labels in the loss by which students are compared.
    label_weight: float = 0.75


CONFIG = ValidationConfig()


class LabelMismatchError(Exception):
    """Training on the labels beat the original by so much that they may not be the labels it was trained for."""

    def __init__(self, mismatch: LabelMismatch) -> None:
        super().__init__(mismatch)
        self.mismatch = mismatch


class ValidationMonitor:
    """Without a `diagnoser`, no student may clearly beat the teacher."""

    def __init__(self, objective: Objective, validation_indices: Array, diagnoser: MismatchDiagnoser | None) -> None:
        self._diagnoser = diagnoser
        # The validation outputs of the last student for which `diagnoser` found no evidence of a mismatch.
        self._diagnosed_outputs: Outputs | None = None
        self._has_checked_columns = False
        self._objective = objective
        teacher = objective.teacher
        self._teacher = teacher
        vector_count = min(CONFIG.vector_count, int(CONFIG.max_macs / teacher.network.model.multiplications))
        row_count = max(CONFIG.min_row_count, vector_count // teacher.vectors_per_row)
        self._row_count = min(row_count, len(validation_indices), teacher.max_rows_per_batch)
        self._teacher_outputs = teacher.compute_outputs(validation_indices[: self._row_count])
        self._batch = objective.loss.build_batch(self._teacher_outputs)

    def compute_distance(self, student: Student) -> float:
        """Return the RMS distance from the teacher's outputs, in their standard deviations."""
        return self._teacher.compute_distance(self._teacher_outputs, student(self._teacher_outputs.batch))

    def compute_error(self, student: Student) -> float:
        """Return the distance from the teacher if the objective limits it, and otherwise the loss."""
        if self._objective.spec.max_output_distance:
            return self.compute_distance(student)
        outputs = student(self._teacher_outputs.batch)
        loss = self._objective.loss.compute_loss(self._batch, outputs, CONFIG.label_weight, include_derivatives=False)
        return loss.item() if loss.isfinite() else math.inf

    def check_labels(self, student: Student) -> None:
        """Raise `LabelMismatchError` if `student` clearly beats the teacher, and undertraining does not explain it.

        It must do so on validation and on training rows. A teacher with matching data fits its own training rows,
        however much better a student generalizes.
        """
        # After a diagnosis, only a student that is clearly better again may reveal something new.
        if self._diagnosed_outputs and not self._detect_mismatch(
            student, self._teacher_outputs, self._diagnosed_outputs
        ):
            return
        mismatch = self._detect_mismatch(student, self._teacher_outputs)
        training_indices = self._teacher.train_indices[: self._row_count]
        if mismatch is None or not self._detect_mismatch(student, self._teacher.compute_outputs(training_indices)):
            self._check_columns(student)
            return
        if self._diagnoser is None or (mismatch.is_biased and not mismatch.suggests_mismatch):
            raise LabelMismatchError(mismatch)
        if evidence := self._diagnoser.find_evidence(functools.partial(_run_student, student)):
            raise LabelMismatchError(replace(mismatch, evidence=evidence))
        # The data matches, but the labels would remove the bias.
        if mismatch.is_biased:
            raise LabelMismatchError(replace(mismatch, suggests_mismatch=False))
        self._diagnosed_outputs = _to_arrays(student, student(self._teacher_outputs.batch))

    def _check_columns(self, student: Student) -> None:
        """Look for a faulty column, the first time that a student gains anything from the labels."""
        if self._diagnoser is None or self._has_checked_columns:
            return
        sample = self._teacher_outputs
        errors, teacher_errors = (
            self._diagnoser.task.compute_row_errors(_to_arrays(student, outputs), sample.row_indices)
            for outputs in (student(sample.batch), sample.outputs)
        )
        if is_significantly_lower(errors, teacher_errors, 0):
            self._has_checked_columns = True
            if mismatch := self._diagnoser.detect_column_fault(functools.partial(_run_student, student)):
                raise LabelMismatchError(mismatch)

    def _detect_mismatch(
        self, student: Student, teacher_outputs: TeacherOutputs, reference: Outputs | None = None
    ) -> LabelMismatch | None:
        """Compare `student` with the outputs `reference`, which are by default the teacher's."""
        task = self._teacher.supervised_task
        if task is None:
            return None
        expected = reference or _to_arrays(student, teacher_outputs.outputs)
        actual = _to_arrays(student, student(teacher_outputs.batch))
        return task.detect_label_mismatch(expected, actual, teacher_outputs.row_indices)


def _run_student(student: Student, inputs: Inputs) -> Outputs:
    return _to_arrays(student, student(student.build_batch(inputs)))


def _to_arrays(student: Student, outputs: list[Tensor]) -> Outputs:
    return {name: head.cpu().numpy() for name, head in student.map_head_names(outputs).items()}
