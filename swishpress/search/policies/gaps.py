"""Where a new candidate would lower the expected cost of the delivered model most.

The cheapest passing candidate passes narrowly, so the test rows often reject it. The selection then falls back on a
more expensive one with a larger margin. The expected log cost is a sum over that Pareto front of cost and margin.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from scipy import special

from swishpress.evaluation.bounds import SIGNIFICANCE
from swishpress.evaluation.selection import find_pareto_front
from swishpress.search.candidate import Candidate


@dataclass(frozen=True)
class Gap:
    """The costs between two adjacent candidates of the front.

    Attributes:
        lower: None for the gap below the cheapest candidate.
        upper: None for the teacher.
        probability: That the test rows confirm `upper`, and no cheaper candidate.
    """

    lower: Candidate | None
    upper: Candidate | None
    probability: float


def list_gaps(passing_candidates: Iterable[Candidate]) -> list[Gap]:
    """Return them in order of cost."""
    front = list(
        find_pareto_front(passing_candidates, lambda entry: entry.cost, lambda entry: -entry.validation.margin)
    )
    probabilities = [0, *map(estimate_confirmation_probability, front), 1]
    bounds = [None, *front, None]
    return [
        Gap(bounds[index], bounds[index + 1], probabilities[index + 1] - probabilities[index])
        for index in range(len(front) + 1)
    ]


def estimate_confirmation_probability(passing_candidate: Candidate) -> float:
    """A margin is in half-widths of an interval, and the validation and test rows each add one standard error.

    The margin is negative if the rows are too few to confirm any model.
    """
    standard_errors = max(passing_candidate.validation.margin, 0) * special.ndtri(1 - SIGNIFICANCE)
    return float(special.ndtr(standard_errors / math.sqrt(2)))
