"""Everything that a job has decided, as the input of its report."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from swishpress.api.options import Options
from swishpress.api.report import Latency
from swishpress.evaluation.base_evaluator import BaseEvaluator, EvaluationResult
from swishpress.evaluation.bounds import MIN_CLUSTER_COUNT
from swishpress.evaluation.results import Evaluation
from swishpress.evaluation.verifier import VerificationResult
from swishpress.files import ModelFile
from swishpress.problem import Problem
from swishpress.search.candidate import Candidate
from swishpress.search.driver import SearchResult
from swishpress.search.goal import Goal
from swishpress.search.selection import Selection, round_up
from swishpress.supplied_model import SuppliedCandidate
from swishpress.targets.target import ServingTarget
from swishpress.training.teacher import Teacher


@dataclass(frozen=True)
class Outcome:
    """The verdict on the model `file`, from its `test_result` by `evaluator`."""

    options: Options
    problem: Problem
    verdict: Literal["confirmed", "inconclusive", "missed"]
    file: ModelFile
    evaluator: BaseEvaluator
    test_result: EvaluationResult

    # What the messages call `file` if the verdict is `missed`.
    missed_model_name: ClassVar[str]

    @property
    def evaluation(self) -> Evaluation:
        return self.test_result.evaluation

    @property
    def is_missed(self) -> bool:
        return self.verdict == "missed"

    @property
    def is_above_quality_floor(self) -> bool:
        floor = self.evaluation.quality_floor
        return floor is None or floor.value_ratio <= 1

    @property
    def served_batch_size(self) -> int:
        return self.problem.model.signature.get_served_batch_size(self.options.batch_size)

    @property
    def rows_to_confirm(self) -> int | None:
        """About how many rows the file that holds the test rows needs. None if it has enough, or no number would do."""
        checks = self.evaluation.checks
        if self.evaluation.is_confirmed or any(check.value_ratio >= 1 for check in checks):
            return None
        factor = max(check.required_sample_size_factor for check in checks)
        if self.evaluation.coverage_gaps:
            factor = max(factor, 2, MIN_CLUSTER_COUNT / len(self.evaluator.test_sample.clusters))
        dataset = self.problem.dataset
        return int(round_up(math.ceil(factor * (len(dataset) - (dataset.first_eval_index or 0)))))


@dataclass(frozen=True)
class CompressionOutcome(Outcome):
    goal: Goal
    teacher: Teacher
    search_result: SearchResult
    selection: Selection

    missed_model_name = "the best model"

    @property
    def candidate(self) -> Candidate:
        return self.selection.candidate


@dataclass(frozen=True)
class VerificationOutcome(Outcome):
    """`latencies` are the original's and the candidate's, if they were measured to enforce `max_latency_ms`."""

    test_result: VerificationResult
    candidate: SuppliedCandidate
    target: ServingTarget
    interface_differences: list[str]
    latencies: tuple[list[Latency], list[Latency]] | None

    missed_model_name = "the candidate"
