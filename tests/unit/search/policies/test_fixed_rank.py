import pytest
import torch

from swishpress.graph.layer import DenseLayer, LayerUse
from swishpress.search.policies.fixed_rank import FixedRank, RankProblem
from tests.helpers.fake_search import (
    LAYER_WIDTH,
    TEACHER_DEPTH,
    TOLERANCE,
    FakeExecutor,
    create_context,
    create_expired_deadline,
    run_policy,
)

PLANNED_RANKS = {1: 4, 2: 4}
# Each rank halves a layer's error.
RANK_ERRORS = 0.5 ** torch.arange(LAYER_WIDTH + 1, dtype=torch.float64)


def create_policy(*, may_raise_ranks=True, uses_labels=False):
    shape = (LAYER_WIDTH, LAYER_WIDTH)
    layer = DenseLayer(
        "dense", shape, None, True, uses=(LayerUse(None, ()),), dtype=None, stored_dtype=None, stored_products=()
    )
    problem = RankProblem(
        layers=[layer] * TEACHER_DEPTH,
        planned_ranks=PLANNED_RANKS,
        tolerance=TOLERANCE,
        may_raise_ranks=may_raise_ranks,
        can_confirm=True,
        compute_rank_errors=lambda _: RANK_ERRORS,
    )
    return FixedRank(create_context(uses_labels=uses_labels), problem)


def compute_untrainable_ratio(student):
    """A student passes from rank 11 in both layers, and training does not help."""
    return 1000 * sum(RANK_ERRORS[rank].item() for rank in student.ranks.values())


@pytest.mark.parametrize(("uses_labels", "expected_step_count"), [(False, 0), (True, 32)])
def test_accurate_factorization_is_trained_only_on_labels(uses_labels, expected_step_count):
    policy = create_policy(uses_labels=uses_labels)
    trials = run_policy(policy, FakeExecutor(lambda _: 0.01))
    assert [(trial.action, trial.steps) for trial in trials] == [("factorize", expected_step_count)]
    assert [candidate.student.ranks for candidate in policy.candidates] == [PLANNED_RANKS]


def test_distillation_continues_until_candidate_passes():
    policy = create_policy()
    trials = run_policy(policy, FakeExecutor(lambda student: 300 / (student.step_count + 20)))
    assert [(trial.action, trial.steps) for trial in trials] == [("factorize", 0), ("train", 128), ("train", 512)]
    assert [candidate.passes for candidate in policy.candidates] == [True]


def test_ranks_are_raised_until_candidate_passes():
    policy = create_policy()
    run_policy(policy, FakeExecutor(compute_untrainable_ratio))
    *failed_candidates, last_candidate = policy.candidates
    assert failed_candidates[0].student.ranks == PLANNED_RANKS
    assert not any(candidate.passes for candidate in failed_candidates)
    assert last_candidate.passes
    assert set(last_candidate.student.ranks.values()) <= {11, 12, 13}


def test_ranks_set_by_caller_are_not_raised():
    policy = create_policy(may_raise_ranks=False)
    run_policy(policy, FakeExecutor(compute_untrainable_ratio))
    assert [candidate.student.ranks for candidate in policy.candidates] == [PLANNED_RANKS]


def test_search_without_time_still_factorizes_once():
    trials = run_policy(create_policy(), FakeExecutor(compute_untrainable_ratio), deadline=create_expired_deadline())
    assert [trial.action for trial in trials] == ["factorize"]
