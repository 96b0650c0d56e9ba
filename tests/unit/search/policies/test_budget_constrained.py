from dataclasses import replace

import pytest

from swishpress.api.check_id import CheckId
from swishpress.evaluation.results import CheckResult
from swishpress.planning import TrainingBudget
from swishpress.search.checkpoint import CandidateCheckpoint
from swishpress.search.constraints import ConstraintSet
from swishpress.search.policies.budget_constrained import BudgetConstrainedSearch, compute_quality_loss
from swishpress.search.trial import QuantizeTowardBudgets, Restore, TrialSpec
from swishpress.targets.quantization_spec import FLOAT16, INT8_WEIGHT_ONLY, UNQUANTIZED
from tests.helpers.fake_search import (
    TEACHER_COST,
    FakeExecutor,
    FakeStudent,
    create_candidate,
    create_context,
    create_expired_deadline,
    run_policy,
)


def compute_bound_ratio(student):
    """Training lowers it by nearly a half, and has no effect after 20,000 steps."""
    return 1000 / student.cost * (1 + 1000 / (1000 + min(student.step_count, 20_000)))


def create_search(max_bytes, quantizations=(UNQUANTIZED,), context=None, quantizes_first=False, **executor_options):
    constraints = ConstraintSet({"max_bytes": max_bytes}, workload=None, accept=None)
    policy = BudgetConstrainedSearch(
        context or create_context(), constraints, quantizations, quantizes_first=quantizes_first
    )
    executor_options.setdefault("compute_bound_ratio", compute_bound_ratio)
    return policy, FakeExecutor(is_within_budgets=lambda student: student.byte_count <= max_bytes, **executor_options)


def test_search_without_time_prunes_until_within_budget():
    policy, executor = create_search(max_bytes=4000)
    trials = run_policy(policy, executor, deadline=create_expired_deadline())
    assert [trial.multiplications for trial in trials] == [5000, 2500, 1250, 1000]
    assert len(policy.best.file) == 4000


def test_search_returns_lowest_loss_within_budget():
    policy, executor = create_search(max_bytes=4000)
    trials = run_policy(policy, executor)
    feasible_ratios = [trial.risk for trial in trials if trial.multiplications <= 1000]
    assert policy.best.cost == 1000
    assert policy.best.bound_ratio == min(feasible_ratios) < 0.6 * feasible_ratios[0]


def test_search_selects_format_that_fits_most_weights():
    policy, executor = create_search(max_bytes=1000, quantizations=(FLOAT16, INT8_WEIGHT_ONLY))
    run_policy(policy, executor)
    assert policy.best.quantization == INT8_WEIGHT_ONLY
    assert len(policy.best.file) == 1000


def test_search_stops_at_lossless_candidate():
    policy, executor = create_search(max_bytes=4 * TEACHER_COST, compute_bound_ratio=lambda _: 0)
    assert [trial.multiplications for trial in run_policy(policy, executor)] == [TEACHER_COST]


def test_search_with_infeasible_budget_stops_without_training():
    policy, executor = create_search(max_bytes=100, min_cost=2000)
    trials = run_policy(policy, executor)
    assert policy.best is None
    assert min(candidate.cost for candidate in policy.candidates) == 2000
    assert not any(trial.steps for trial in trials)


def test_expensive_candidate_is_trained_for_whole_budget_and_not_pruned_again():
    training_budget = TrainingBudget(vectors_per_step=512, max_macs=1e11)
    context = create_context(training_budget=training_budget)
    policy, executor = create_search(max_bytes=24_000, context=context, is_expensive=True)
    step_count = int(1e11 / training_budget.estimate_macs(6000, 1))
    trials = run_policy(policy, executor, step_budget=step_count + 1)
    assert [(trial.action, trial.steps) for trial in trials] == [("prune", 0), ("refine", step_count), ("refine", 1)]


def test_expensive_search_quantizes_first_and_does_not_train_unpruned_model():
    policy, executor = create_search(12_000, [INT8_WEIGHT_ONLY], quantizes_first=True, is_expensive=True)
    trials = run_policy(policy, executor)
    assert [(trial.action, trial.steps) for trial in trials] == [("quantize", 0), ("prune", 0)]
    assert (policy.best.cost, policy.best.quantization) == (TEACHER_COST, INT8_WEIGHT_ONLY)


@pytest.mark.parametrize(("pass_count", "expected_drafts"), [(10**4, [False]), (10**6, [True, False])])
def test_search_with_long_budget_starts_with_draft(pass_count, expected_drafts):
    context = replace(create_context(), training_budget=TrainingBudget(512, pass_count * TEACHER_COST))
    policy, executor = create_search(25_000, [INT8_WEIGHT_ONLY], context, quantizes_first=True, is_expensive=True)
    run_policy(policy, executor, step_budget=0)
    assert [trial.is_draft for trial in executor.trials if trial.action == "quantize"] == expected_drafts


def test_search_resumed_after_draft_still_allocates_formats():
    restore = Restore(FakeStudent(quantization=INT8_WEIGHT_ONLY), CandidateCheckpoint())
    context = replace(
        create_context(),
        training_budget=TrainingBudget(512, 10**6 * TEACHER_COST),
        restored_trials=[TrialSpec("train", None, restore, quantization=INT8_WEIGHT_ONLY)],
    )
    policy, executor = create_search(25_000, [INT8_WEIGHT_ONLY], context, quantizes_first=True, is_expensive=True)
    run_policy(policy, executor, step_budget=0)
    assert [trial.transform for trial in executor.trials[:2]] == [restore, QuantizeTowardBudgets()]


def test_quality_loss_ranks_violation_after_any_tolerance():
    constraints = ConstraintSet({"max_bytes": 10**6}, workload=None, accept=lambda file: len(file) != 400)
    inaccurate = create_candidate(FakeStudent(cost=200), bound_ratio=1000)
    rejected = create_candidate(FakeStudent(cost=100), bound_ratio=0.5)
    over_limit = create_candidate(FakeStudent(cost=300), bound_ratio=0.5)
    over_limit.validation.checks.append(
        replace(CheckResult.from_exact_value(CheckId("mae"), value=1.1, limit=1), option="limits.mae")
    )
    assert compute_quality_loss(inaccurate, constraints) == pytest.approx(1000)
    assert compute_quality_loss(rejected, constraints) > 1000
    assert compute_quality_loss(over_limit, constraints) > 1000


def test_resumed_search_prunes_on_from_smallest_restored_candidate():
    restored_trials = [
        TrialSpec("train", None, Restore(FakeStudent(cost), CandidateCheckpoint()), ignores_budget=True)
        for cost in (5000, 2500)
    ]
    policy, executor = create_search(max_bytes=4000, context=create_context(restored_trials=restored_trials))
    trials = run_policy(policy, executor, deadline=create_expired_deadline())
    assert [trial.multiplications for trial in trials if trial.action == "prune"] == [1250, 1000]
