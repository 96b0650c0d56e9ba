import pytest

from swishpress.planning import TrainingBudget
from swishpress.search.policies.bisection import CONFIG, Bisection
from swishpress.search.trial import CompressToCost
from swishpress.targets.quantization_spec import INT4_BLOCKWISE, INT8_DYNAMIC, UNQUANTIZED
from tests.helpers.fake_search import FakeExecutor, create_context, create_expired_deadline, run_policy


def create_executor(min_passing_cost):
    return FakeExecutor(lambda student: 0.5 if student.cost >= min_passing_cost else 5)


@pytest.mark.parametrize("min_passing_cost", [700, 3000, 8000])
def test_bisection_converges_near_cheapest_passing_cost(min_passing_cost):
    policy = Bisection(create_context())
    run_policy(policy, create_executor(min_passing_cost))
    assert min_passing_cost <= policy.best.cost <= min_passing_cost / CONFIG.max_keep_ratio


def test_bisection_halves_until_failure_and_then_takes_geometric_mean():
    trials = run_policy(Bisection(create_context()), create_executor(1500))
    assert [trial.multiplications for trial in trials[:4]] == [5000, 2500, 1250, int((2500 * 1250) ** 0.5)]


def test_every_trial_prunes_teacher_in_final_format():
    executor = create_executor(3000)
    run_policy(Bisection(create_context(), specs=[INT8_DYNAMIC, UNQUANTIZED]), executor)
    assert {(trial.parent, trial.quantization) for trial in executor.trials} == {(None, INT8_DYNAMIC)}


def test_bisection_with_formats_quantizes_teacher_before_pruning():
    executor = FakeExecutor(lambda student: 5 if student.quantization == INT4_BLOCKWISE else 0.5)
    run_policy(Bisection(create_context(), specs=[INT4_BLOCKWISE, INT8_DYNAMIC, UNQUANTIZED]), executor)
    first, second, third = executor.trials[:3]
    assert (first.transform, first.quantization, first.ignores_budget) == (None, INT4_BLOCKWISE, True)
    assert (second.transform, second.quantization, second.step_count) == (None, INT8_DYNAMIC, 0)
    assert isinstance(third.transform, CompressToCost)


def test_training_runs_are_limited_by_training_budget():
    context = create_context(training_budget=TrainingBudget(vectors_per_step=512, max_macs=1))
    trials = run_policy(Bisection(context), create_executor(3000))
    assert trials[0].steps == 0
    assert {trial.steps for trial in trials[1:]} == {8}


def test_bisection_without_time_still_prunes_once():
    trials = run_policy(Bisection(create_context()), create_executor(3000), deadline=create_expired_deadline())
    assert [(trial.multiplications, trial.steps) for trial in trials] == [(5000, 0)]
