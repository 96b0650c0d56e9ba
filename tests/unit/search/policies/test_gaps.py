import numpy as np
import pytest

from swishpress.search.policies.gaps import Gap, estimate_confirmation_probability, list_gaps
from tests.helpers.fake_search import FakeStudent, create_candidate


def test_list_gaps_without_candidates_returns_gap_below_teacher():
    assert list_gaps([]) == [Gap(None, None, 1)]


def test_list_gaps_skips_candidate_if_cheaper_one_is_safer():
    cheap, dominated, safe = (
        create_candidate(FakeStudent(cost), bound_ratio) for cost, bound_ratio in [(100, 0.9), (200, 0.95), (400, 0.5)]
    )
    gaps = list_gaps([safe, dominated, cheap])
    assert [(gap.lower, gap.upper) for gap in gaps] == [(None, cheap), (cheap, safe), (safe, None)]


@pytest.mark.parametrize("seed", range(5))
def test_list_gaps_for_any_candidates_returns_probability_distribution(seed):
    rng = np.random.default_rng(seed)
    candidates = [create_candidate(FakeStudent(int(cost)), rng.uniform(0.7, 1)) for cost in rng.integers(10, 999, 12)]
    probabilities = [gap.probability for gap in list_gaps(candidates)]
    assert min(probabilities) >= 0
    assert sum(probabilities) == pytest.approx(1)


@pytest.mark.parametrize(("bound_ratio", "expected"), [(1, 0.5), (1 / 1.15, 0.878), (0.1, 1)])
def test_estimate_confirmation_probability_rises_with_margin(bound_ratio, expected):
    candidate = create_candidate(FakeStudent(), bound_ratio)
    assert estimate_confirmation_probability(candidate) == pytest.approx(expected, abs=1e-3)
