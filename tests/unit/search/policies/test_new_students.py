"""New students within iterative pruning, against a fake executor."""

import pytest

from swishpress.search.policies.iterative_pruning import IterativePruning
from swishpress.search.trial import Initialize
from tests.helpers.fake_search import TEACHER_COST, FakeExecutor, create_context, list_architectures, run_policy


def run_search(new_student_cost, pruned_student_cost, **context_fields):
    """Each argument is the least cost at which that kind of student passes."""
    executor = FakeExecutor(
        lambda student: (new_student_cost if student.is_new else pruned_student_cost) / student.cost
    )
    policy = IterativePruning(create_context(list_architectures=list_architectures, **context_fields))
    run_policy(policy, executor, step_budget=40_000)
    return policy, [trial for trial in executor.trials if isinstance(trial.transform, Initialize)]


@pytest.mark.parametrize("new_student_cost", [60, 200, 900])
def test_search_finds_new_student_where_pruning_the_teacher_fails(new_student_cost):
    policy, _ = run_search(new_student_cost, pruned_student_cost=TEACHER_COST / 2)
    assert policy.best.student.is_new
    assert policy.best.cost < 1.15 * new_student_cost


def test_search_spends_few_trials_on_new_students_that_fail():
    policy, trials = run_search(new_student_cost=100 * TEACHER_COST, pruned_student_cost=1000)
    assert policy.best.cost < 1150
    assert 1 <= len(trials) <= 4


def test_small_step_budget_is_not_spent_on_new_students():
    _, trials = run_search(100, TEACHER_COST / 2, step_budget=4000)
    assert not trials


def test_small_new_students_are_stacked_within_limits():
    _, trials = run_search(100, TEACHER_COST / 2, max_stack_size=64, max_stack_multiplications=10_000)
    for trial in trials:
        architectures = trial.transform.architectures
        student_count = len(architectures) * trial.transform.replica_count
        assert 1 < student_count <= 64
        assert student_count * architectures[0].multiplications <= 10_000
        assert [entry.width for entry in architectures] == sorted({entry.width for entry in architectures})[::-1]
    assert max(trial.transform.replica_count for trial in trials) > 1
