import pytest

from swishpress import Code, SwishpressError
from swishpress.search.checkpoint import CandidateCheckpoint
from swishpress.search.policies import local_search
from swishpress.search.policies.iterative_pruning import IterativePruning
from swishpress.search.trial import Restore, TrialSpec
from tests.helpers.configs import replace_config
from tests.helpers.fake_search import (
    TEACHER_COST,
    FakeExecutor,
    FakeStudent,
    create_context,
    create_expired_deadline,
    run_policy,
)


def compute_bound_ratio(student):
    """A student passes from a cost of 2000 without training, and from 500 with training."""
    return (500 if student.step_count else 2000) / student.cost


def test_search_converges_to_cheapest_passing_cost():
    policy = IterativePruning(create_context())
    trials = run_policy(policy, FakeExecutor(compute_bound_ratio))
    assert 500 <= policy.best.cost < 550
    assert policy.best.cost == min(trial.multiplications for trial in trials if trial.risk <= 1)
    # Larger candidates are retained, in case the test rows reject the best one.
    assert any(candidate.passes and candidate.cost > 1.2 * policy.best.cost for candidate in policy.candidates)


def test_search_without_steps_halves_cost_until_near_limit():
    trials = run_policy(IterativePruning(create_context()), FakeExecutor(compute_bound_ratio), step_budget=0)
    assert [(trial.parent, trial.multiplications) for trial in trials] == [(None, 5000), (0, 2500), (1, 1250)]


@pytest.mark.parametrize(("has_time", "expected_costs"), [(True, [5000, 7500, 9000]), (False, [5000, 9700])])
def test_failed_first_halving_tries_larger_keep_ratios_even_without_time(has_time, expected_costs):
    policy = IterativePruning(create_context())
    options = {"step_budget": 0} if has_time else {"deadline": create_expired_deadline()}
    trials = run_policy(policy, FakeExecutor(lambda student: 8000 / student.cost), **options)
    assert [trial.multiplications for trial in trials] == expected_costs
    assert policy.best.cost == expected_costs[-1]


def test_search_on_incompressible_model_raises_no_gain():
    with pytest.raises(SwishpressError) as error_info:
        run_policy(IterativePruning(create_context()), FakeExecutor(compute_bound_ratio, min_cost=TEACHER_COST))
    assert error_info.value.code == Code.NO_GAIN


def test_search_ends_at_minimum_cost_if_everything_passes():
    policy = IterativePruning(create_context())
    run_policy(policy, FakeExecutor(lambda _: 0.1, min_cost=100))
    assert policy.best.cost == 100


def test_search_removes_layers_if_shallower_students_are_better():
    policy = IterativePruning(create_context())
    run_policy(policy, FakeExecutor(lambda student: compute_bound_ratio(student) * student.depth / 4))
    assert policy.best.depth == 2
    assert policy.best.cost < 300


@pytest.mark.parametrize(("has_layer_cost", "expected_depths"), [(False, [4, 4, 4]), (True, [3, 2, 3])])
def test_pruning_steps_remove_layers_until_failure_only_if_layers_have_fixed_cost(has_layer_cost, expected_depths):
    executor = FakeExecutor(
        lambda student: 0.1 if student.depth > 2 and (student.step_count or student.cost > 4000) else 5
    )
    trials = run_policy(IterativePruning(create_context(has_layer_cost=has_layer_cost)), executor)
    assert [trial.layers for trial in trials if trial.steps][:3] == expected_depths


def test_failed_candidate_is_refined_only_if_it_failed_narrowly():
    executor = FakeExecutor(lambda student: compute_bound_ratio(student) ** 4)
    run_policy(IterativePruning(create_context()), executor)
    parents = [trial.parent for trial in executor.trials if trial.action == "refine"]
    refined_ratios = [parent.bound_ratio for parent in parents if not parent.passes]
    assert refined_ratios
    assert all(1 < ratio < 3 for ratio in refined_ratios)


def test_each_training_run_is_longer_than_previous_one(monkeypatch):
    replace_config(monkeypatch, "search.policies.local_search", trial_overhead_macs=0)
    trials = run_policy(IterativePruning(create_context()), FakeExecutor(compute_bound_ratio))
    assert [trial.steps for trial in trials if trial.steps][:4] == [300, 400, 500, 600]


def test_restored_search_continues_from_checkpoint_without_initial_pruning(monkeypatch):
    replace_config(monkeypatch, "search.policies.local_search", trial_overhead_macs=0)
    restored = TrialSpec("train", None, Restore(FakeStudent(cost=800, step_count=1), CandidateCheckpoint()))
    executor = FakeExecutor(compute_bound_ratio)
    run_policy(IterativePruning(create_context(restored_trials=[restored], previous_training_count=5)), executor)
    first_trial, second_trial, *_ = executor.trials
    assert first_trial is restored
    assert second_trial.parent.cost == 800
    assert second_trial.step_count == 800


@pytest.mark.parametrize(
    ("context_fields", "expected_label_weight"),
    [
        ({}, 0),
        ({"uses_labels": True}, local_search.CONFIG.label_weight),
        ({"uses_labels": True, "has_biased_labels": True}, 0),
    ],
)
def test_later_training_uses_labels_only_if_they_are_unbiased(context_fields, expected_label_weight):
    trials = run_policy(IterativePruning(create_context(**context_fields)), FakeExecutor(compute_bound_ratio))
    assert trials[-1].hyperparameters.trust == expected_label_weight


def test_search_with_narrowly_passing_best_lowers_cost_of_safe_fallback():
    def compute_plateau_bound_ratio(student):
        """A trained student passes narrowly from a cost of 300, and safely from 1500."""
        if not student.step_count:
            return 0.1 if student.cost > 4000 else 5
        return 5 if student.cost < 300 else 0.99 if student.cost < 1500 else 0.1

    policy = IterativePruning(create_context())
    run_policy(policy, FakeExecutor(compute_plateau_bound_ratio))
    assert policy.best.cost < 330
    assert min(candidate.cost for candidate in policy.candidates if candidate.bound_ratio < 0.5) < 1900


def test_narrow_failure_is_refined_with_other_hyperparameters_only():
    executor = FakeExecutor(lambda student: 500 / student.cost)
    run_policy(IterativePruning(create_context(uses_labels=True)), executor)
    refinements = [trial for trial in executor.trials if trial.action == "refine" and trial.parent.hyperparameters]
    first_refinements = [trial for trial in refinements if trial.parent.student.step_count]
    assert first_refinements
    assert all(trial.hyperparameters != trial.parent.hyperparameters for trial in first_refinements)


def test_search_switches_to_distillation_if_labels_make_candidates_fail():
    executor = FakeExecutor(
        lambda student: (
            500
            / student.cost
            * (1.5 if executor.trials[-1].hyperparameters and executor.trials[-1].hyperparameters.trust else 1)
        )
    )
    policy = IterativePruning(create_context(uses_labels=True))
    run_policy(policy, executor)
    assert policy.best.hyperparameters.trust == 0
    assert policy.best.cost < 550


def test_concurrent_search_is_reproducible():
    def run_search():
        policy = IterativePruning(create_context(max_concurrency=3))
        trials = run_policy(policy, FakeExecutor(compute_bound_ratio), max_concurrency=3)
        assert policy.concurrency == 3
        return trials

    assert run_search() == run_search()
