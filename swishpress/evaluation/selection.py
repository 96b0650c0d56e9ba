"""Select the candidate to deliver by a fixed-sequence test that goes on after a failure.

The candidates are ordered from the most to the least expensive before the test rows are used. Each is tested at a
significance level that falls with the number of failures so far, and the last confirmed one is selected.

The levels sum to `SIGNIFICANCE`, which therefore bounds the probability of a wrong delivery, for any number of
candidates: if the k-th bad candidate is the first to pass, at least k - 1 tests have failed before it. This is the
generalized fixed-sequence procedure of Qiu, Guo and Lynch (2015).
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from swishpress.evaluation.bounds import SIGNIFICANCE
from swishpress.evaluation.results import Evaluation


@dataclass(frozen=True)
class SelectionConfig:
    # The validation split has sampling error too, so a candidate with a slightly negative margin is worth testing.
    min_margin: float = -0.5
    # With this margin, a candidate is tested even if a cheaper one has a larger margin, which may be label noise.
    fallback_margin: float = 0.5
    # The relative significance levels, after no failure and after one. The next failure ends the sequence.
    level_weights: tuple[float, ...] = (0.9, 0.1)


CONFIG = SelectionConfig()


@dataclass(frozen=True)
class SequenceTestResult[T]:
    """`selected` is the candidate to deliver, or the best failing candidate if the verdict is `missed`."""

    verdict: Literal["confirmed", "inconclusive", "missed"]
    selected: T
    test_evaluations: dict[T, Evaluation]

    @property
    def evaluation(self) -> Evaluation:
        return self.test_evaluations[self.selected]


def find_pareto_front[T](items: Iterable[T], cost: Callable[[T], float], loss: Callable[[T], float]) -> Iterator[T]:
    """Yield the items whose `loss` is lower than that of every cheaper item, in order of increasing `cost`."""
    min_loss = math.inf
    for item in sorted(items, key=lambda item: (cost(item), loss(item))):
        if loss(item) < min_loss or min_loss == math.inf:
            min_loss = loss(item)
            yield item


def order_candidates[T](
    candidates: Iterable[T], cost: Callable[[T], float], get_validation_result: Callable[[T], Evaluation]
) -> list[T]:
    """Return the fallbacks, and the candidates with a larger margin than every cheaper one, by decreasing cost."""
    margins = {candidate: get_validation_result(candidate).margin for candidate in candidates}
    eligible = [candidate for candidate, margin in margins.items() if margin >= CONFIG.min_margin]
    front = set(find_pareto_front(eligible, cost, lambda candidate: -margins[candidate]))
    safest_by_cost = {
        cost(candidate): candidate
        for candidate in sorted(eligible, key=margins.__getitem__)
        if candidate in front or margins[candidate] >= CONFIG.fallback_margin
    }
    return sorted(safest_by_cost.values(), key=cost, reverse=True)


def list_significance_levels(candidate_count: int) -> list[float]:
    weights = CONFIG.level_weights[:candidate_count]
    return [SIGNIFICANCE * weight / sum(weights) for weight in weights]


def run_fixed_sequence_test[T](
    candidates: Sequence[T],
    cost: Callable[[T], float],
    get_validation_result: Callable[[T], Evaluation],
    evaluate_on_test: Callable[[T, float], Evaluation],
) -> SequenceTestResult[T]:
    """`evaluate_on_test` takes a significance level, and is called at most once for each candidate."""
    front = find_pareto_front(candidates, cost, lambda candidate: get_validation_result(candidate).baseline_deviation)
    closest_first = list(front)[::-1]
    sequence = order_candidates(candidates, cost, get_validation_result) or closest_first[:1]
    levels = list_significance_levels(len(sequence))
    test_evaluations: dict[T, Evaluation] = {}
    selected = None
    for candidate in sequence:
        test_evaluations[candidate] = evaluate_on_test(candidate, levels[0])
        if test_evaluations[candidate].is_confirmed:
            selected = candidate
        else:
            del levels[0]
        if not levels:
            break
    if selected is not None:
        return SequenceTestResult("confirmed", selected, test_evaluations)

    for candidate in closest_first:
        if candidate not in test_evaluations:
            test_evaluations[candidate] = evaluate_on_test(candidate, list_significance_levels(len(sequence))[-1])
        if test_evaluations[candidate].point_estimate_ratio > 1:
            break
        selected = candidate
    if selected is not None:
        return SequenceTestResult("inconclusive", selected, test_evaluations)
    best_failing = min(test_evaluations, key=lambda candidate: test_evaluations[candidate].upper_bound_ratio)
    return SequenceTestResult("missed", best_failing, test_evaluations)
