"""Choose the result among a search's candidates. This is the only decision that uses the test rows."""

import decimal
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from swishpress.evaluation.base_evaluator import EvaluationResult
from swishpress.evaluation.evaluator import Evaluator
from swishpress.evaluation.results import Evaluation
from swishpress.evaluation.selection import run_fixed_sequence_test
from swishpress.search.candidate import Candidate
from swishpress.search.driver import SearchResult


@dataclass(frozen=True)
class SelectionConfig:
    # The range of the tolerances that can be derived for a result.
    min_tolerance: float = 1e-6
    max_tolerance: float = 1000
    max_tolerance_iterations: int = 8
    # The total size of the files that are stored besides the result.
    max_alternative_bytes: int = 2**28


CONFIG = SelectionConfig()


@dataclass(frozen=True)
class Selection:
    """The verdict.

    Attributes:
        candidate: The one to deliver or, if `verdict` is `missed`, the one that came nearest.
        test_result: Its evaluation on the test rows, by `evaluator`.
        test_evaluations: The evaluation of every candidate that was tested.
        stored_candidates: Those that can be downloaded, including `candidate`.
        confirmed_tolerance: For a goal that minimizes the loss, the least tolerance that the test rows confirm.
    """

    verdict: Literal["confirmed", "inconclusive", "missed"]
    candidate: Candidate
    test_result: EvaluationResult
    evaluator: Evaluator
    test_evaluations: dict[Candidate, Evaluation]
    stored_candidates: list[Candidate]
    confirmed_tolerance: float | None = None

    @property
    def evaluation(self) -> Evaluation:
        return self.test_result.evaluation

    @property
    def is_delivered(self) -> bool:
        return self.verdict != "missed"


def select_candidate(
    result: SearchResult,
    evaluator: Evaluator,
    create_evaluator: Callable[[float], Evaluator],
    *,
    requires_tolerance: bool = True,
    has_tolerance: bool = True,
) -> Selection:
    """Test the candidates in a fixed sequence, and choose the cheapest that is confirmed.

    Args:
        create_evaluator: Returns an evaluator like `evaluator` at another tolerance.
        requires_tolerance: If false, the objectives are validation losses, and only the lowest is tested.
        has_tolerance: If false, the caller set none, and the verdict is taken at the one that the result meets.
    """
    costs = result.objectives
    confirmed_tolerance = None
    test_results: dict[Candidate, EvaluationResult] = {}
    final_evaluator = evaluator
    if not requires_tolerance:
        best = min(costs, key=costs.__getitem__)
        costs = {best: best.cost}
        test_results[best] = evaluator.evaluate_on_test(best.file, best.validation_result)
        derived_evaluator, derived_result = _derive_tolerance(best, test_results[best], create_evaluator)
        if not derived_evaluator.test_sample.coverage_gaps:
            confirmed_tolerance = derived_result.evaluation.tolerance
        if not has_tolerance:
            final_evaluator = derived_evaluator
            test_results[best] = derived_result

    def evaluate_on_test(candidate: Candidate, significance: float) -> Evaluation:
        if candidate not in test_results:
            test_results[candidate] = evaluator.evaluate_on_test(
                candidate.file, candidate.validation_result, significance
            )
        return test_results[candidate].evaluation

    sequence = run_fixed_sequence_test(
        list(costs), costs.__getitem__, lambda candidate: candidate.validation, evaluate_on_test
    )
    reported_candidates = list(dict.fromkeys([*result.alternatives, *sequence.test_evaluations]))
    return Selection(
        verdict=sequence.verdict,
        candidate=sequence.selected,
        test_result=test_results[sequence.selected],
        evaluator=final_evaluator,
        test_evaluations=sequence.test_evaluations,
        stored_candidates=_limit_total_size(reported_candidates, sequence.selected),
        confirmed_tolerance=confirmed_tolerance,
    )


def _derive_tolerance(
    candidate: Candidate, result: EvaluationResult, create_evaluator: Callable[[float], Evaluator]
) -> tuple[Evaluator, EvaluationResult]:
    """Evaluate `candidate` at the least tolerance that it meets. Not all limits scale with it, so this iterates."""
    label_mismatch = candidate.validation_result.worst_case.label_mismatch
    for _ in range(CONFIG.max_tolerance_iterations):
        tolerance = result.evaluation.tolerance * result.evaluation.required_limit_factors["tolerance"]
        evaluator = create_evaluator(round_up(min(max(tolerance, CONFIG.min_tolerance), CONFIG.max_tolerance)))
        validation_result = evaluator.evaluate_on_validation(candidate.file, label_mismatch)
        result = evaluator.evaluate_on_test(candidate.file, validation_result)
        if result.evaluation.required_limit_factors["tolerance"] <= 1:
            break
    return evaluator, result


def _limit_total_size(candidates: Sequence[Candidate], selected: Candidate) -> list[Candidate]:
    """Keep `selected`, and the candidates nearest to it in cost that fit in `max_alternative_bytes`."""
    others = [candidate for candidate in candidates if candidate is not selected]
    others.sort(key=lambda candidate: abs(math.log(candidate.cost / selected.cost)))
    cumulative_sizes = itertools.accumulate(len(candidate.file) for candidate in others)
    stored = {
        candidate
        for candidate, size in zip(others, cumulative_sizes, strict=True)
        if size <= CONFIG.max_alternative_bytes
    }
    return [candidate for candidate in candidates if candidate is selected or candidate in stored]


def round_up(value: float) -> float:
    """Round away from zero to two significant digits."""
    return float(decimal.Context(2, decimal.ROUND_UP).create_decimal(repr(value)))
