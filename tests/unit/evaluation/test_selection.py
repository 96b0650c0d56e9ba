"""Fixed-sequence testing on synthetic evaluations. Each candidate is represented by its cost."""

import numpy as np
import pytest
from scipy import special

from swishpress.api.check_id import CheckId
from swishpress.evaluation.results import CheckResult, Evaluation
from swishpress.evaluation.selection import run_fixed_sequence_test


def make_evaluation(value, half_width=0.2, deviation=None, coverage_gaps=()):
    """Return an evaluation with one check, whose limit is 1."""
    check = CheckResult(CheckId("rmse"), value, value - half_width, value + half_width, 1.0)
    return Evaluation([check], value if deviation is None else deviation, 0, {}, list(coverage_gaps), 1.0)


def run_selection(validation, test):
    return run_fixed_sequence_test(list(validation), float, validation.__getitem__, lambda cost, _: test[cost])


def record_significance_levels(validation, test):
    levels = {}

    def evaluate_on_test(cost, significance):
        levels[cost] = significance
        return test[cost]

    run_fixed_sequence_test(list(validation), float, validation.__getitem__, evaluate_on_test)
    return levels


def test_selection_after_failed_test_continues_at_lower_significance():
    values = {900: 0.0, 400: 0.4, 200: 0.6, 100: 0.8, 50: 3}
    validation = {cost: make_evaluation(value) for cost, value in values.items()}
    test = validation | {200: make_evaluation(0.9), 100: make_evaluation(0.1)}
    result = run_selection(validation, test)
    assert (result.verdict, result.selected) == ("confirmed", 100)
    assert record_significance_levels(validation, test) == pytest.approx(
        {900: 0.045, 400: 0.045, 200: 0.045, 100: 0.005}
    )


@pytest.mark.parametrize("candidate_count", [1, 2, 3, 10])
def test_selection_when_every_test_fails_spends_exactly_five_percent(candidate_count):
    validation = {cost: make_evaluation(0) for cost in range(1, candidate_count + 1)}
    test = dict.fromkeys(validation, make_evaluation(2))
    levels = list(record_significance_levels(validation, test).values())
    assert sum(levels[:2]) == pytest.approx(0.05)


def test_selection_with_margin_from_label_noise_tests_safe_candidate_first():
    validation = {900: make_evaluation(0.01), 100: make_evaluation(-5, deviation=8)}
    result = run_selection(validation, validation | {100: make_evaluation(2, deviation=8)})
    assert (result.verdict, result.selected) == ("confirmed", 900)


def test_selection_skips_narrowly_passing_candidate_if_cheaper_one_is_safer():
    validation = {9000: make_evaluation(0), 150: make_evaluation(0.78), 100: make_evaluation(0.66)}
    assert list(run_selection(validation, validation).test_evaluations) == [9000, 100]


def test_selection_with_overestimated_cheap_candidate_falls_back_to_similar_cost():
    margins = {11616: 1.35, 4902: 1.14, 3655: 0.66, 3121: 0.38, 2729: 0.27, 2439: 0.52, 2157: 0.01}
    validation = {cost: make_evaluation(1 - 0.9 * (1 + margin), 0.9, 20) for cost, margin in margins.items()}
    test = {cost: make_evaluation(0 if cost > 3000 else 1) for cost in margins}
    assert run_selection(validation, test).selected <= 3655


@pytest.mark.parametrize("seed", range(20))
def test_selection_for_any_test_results_uses_same_descending_order(seed):
    rng = np.random.default_rng(seed)
    validation = {cost: make_evaluation(rng.uniform(0, 0.9)) for cost in range(10, 200, 10)}
    test = {cost: make_evaluation(rng.uniform(0, 0.9)) for cost in validation}
    full_sequence = list(run_selection(validation, dict.fromkeys(validation, make_evaluation(0))).test_evaluations)
    tested = list(run_selection(validation, test).test_evaluations)
    safest = min(validation, key=lambda cost: validation[cost].upper_bound_ratio)
    assert full_sequence == sorted(full_sequence, reverse=True)
    assert full_sequence[0] >= safest >= full_sequence[-1]
    assert tested == full_sequence[: len(tested)]


def test_selection_when_inconclusive_requires_baseline_deviation_within_limit():
    deviations = {900: 0.1, 400: 0.9, 100: 1.1}
    evaluations = {cost: make_evaluation(0, half_width=5, deviation=value) for cost, value in deviations.items()}
    result = run_selection(evaluations, evaluations)
    assert (result.verdict, result.selected) == ("inconclusive", 400)
    assert run_selection({100: evaluations[100]}, evaluations).verdict == "missed"


def test_selection_with_cheaper_unconfirmed_candidate_prefers_confirmed():
    validation = {900: make_evaluation(0), 100: make_evaluation(0.5, half_width=2)}
    assert run_selection(validation, validation).selected == 900


def test_selection_with_coverage_gap_is_inconclusive():
    test = {9: make_evaluation(0, coverage_gaps=["no class"])}
    assert run_selection({9: make_evaluation(0)}, test).verdict == "inconclusive"


@pytest.mark.parametrize(("candidate_count", "good_fraction"), [(1, 0), (3, 0), (40, 0), (12, 0.5)])
def test_selection_for_any_candidates_delivers_bad_one_at_most_five_percent_of_the_time(candidate_count, good_fraction):
    """A bad candidate is just over its limit, and the errors are independent: the worst case for a union bound."""
    rng = np.random.default_rng(0)
    standard_error = 0.2
    costs = range(1, candidate_count + 1)
    validation = dict.fromkeys(costs, make_evaluation(0, deviation=2))

    def is_bad_candidate_confirmed():
        true_values = {cost: 0.4 if rng.random() < good_fraction else 1.001 for cost in costs}

        def evaluate_on_test(cost, significance):
            half_width = -special.ndtri(significance) * standard_error
            return make_evaluation(rng.normal(true_values[cost], standard_error), half_width, 2)

        result = run_fixed_sequence_test(list(costs), float, validation.__getitem__, evaluate_on_test)
        return result.verdict == "confirmed" and true_values[result.selected] > 1

    # The limit is 5% plus three standard errors of the simulation.
    assert 0 < np.mean([is_bad_candidate_confirmed() for _ in range(3000)]) < 0.062
