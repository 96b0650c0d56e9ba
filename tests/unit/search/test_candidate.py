import pytest

from swishpress.search.candidate import evict_candidates
from tests.helpers.configs import replace_config
from tests.helpers.fake_search import FakeStudent, create_candidate


@pytest.mark.parametrize(
    ("max_weight_count", "expected_costs"),
    [(10_000, [1000, 100, 110, 120, 400]), (1700, [1000, 100, 120, 400]), (0, [1000, 100])],
)
def test_evict_candidates_drops_nearest_neighbors_and_keeps_best(monkeypatch, max_weight_count, expected_costs):
    replace_config(monkeypatch, "search.candidate", max_retained_weight_count=max_weight_count)
    candidates = [create_candidate(FakeStudent(cost), bound_ratio=0.5) for cost in (1000, 100, 110, 120, 400)]
    assert [candidate.cost for candidate in evict_candidates(candidates, best=candidates[1])] == expected_costs
