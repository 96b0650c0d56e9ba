"""After a missed limit: the cause, and the changes to the request that would succeed."""

import math
from collections.abc import Sequence
from dataclasses import replace

from swishpress.api.errors import format_names
from swishpress.evaluation.results import JSON_INFINITY, QUALITY_FLOOR, CheckResult
from swishpress.reporting.outcome import CompressionOutcome, Outcome
from swishpress.reporting.text import format_with_unit, is_lower_bound

# A suggested limit is this much above the required one, so that it is still enough after rounding.
_SUGGESTION_MARGIN = 1.1
MAX_LISTED_GAP_COUNT = 3
_REMEDY_BY_STOP_REASON = {
    "time_budget": "raise time_budget",
    "step_budget": "raise step_budget",
    "finished": "let the search run without finish",
}


def is_set_by_caller(outcome: Outcome, option: str) -> bool:
    """Return false for the quality floor, and for a tolerance that was derived from the result."""
    return option != QUALITY_FLOOR and (option != "tolerance" or outcome.options.tolerance is not None)


def describe_option(option: str) -> str:
    """Return `limit on recall@0.1` for `limits.recall@0.1`, and any other option as it is."""
    return option.replace("limits.", "limit on ")


def describe_quality_floor(floor: CheckResult) -> str:
    location = f" on {format_names([floor.location])}" if floor.location else ""
    loss = f"loses {floor.value:.0%}" if floor.value_ratio > 1 else f"may lose up to {floor.upper:.0%}"
    return (
        f"{loss} of the original's advantage over a constant prediction{location}, "
        f"where the quality floor allows {floor.limit:.0%}"
    )


def describe_required_rows(outcome: Outcome, row_count: int) -> str:
    """Also give the number of groups, since more rows from the same groups would not help."""
    problem = outcome.problem
    if problem.split.cluster_kind != "groups":
        return f"{row_count:,} rows in all"
    group_ids = problem.split.cluster_ids[problem.dataset.first_eval_index :]
    group_count = math.ceil((group_ids.max() + 1) * row_count / len(group_ids))
    return f"{row_count:,} rows in all (from {group_count:,} groups)"


def format_advice(cause: str, remedies: Sequence[str]) -> str:
    if not remedies:
        return cause
    return f"{cause} To succeed, {', or '.join(remedies)}."


def describe_failure(outcome: Outcome) -> str:
    evaluation = outcome.evaluation
    check = outcome.evaluation.worst_check
    name = outcome.missed_model_name
    if check.value >= JSON_INFINITY:
        subject = "Every candidate" if isinstance(outcome, CompressionOutcome) else "The candidate"
        return f"{subject} gives NaN or infinity on some rows where the original does not. Keep the original."
    if not is_set_by_caller(outcome, check.option) and evaluation.quality_floor:
        return f"{name.capitalize()} {describe_quality_floor(evaluation.quality_floor)}."

    option = describe_option(check.option)
    requested = outcome.options.get_option_value(check.option)
    if check.value_ratio > 1:
        reached = evaluation.tolerance_reached if check.option == "tolerance" else check.value
        return (
            f"{name.capitalize()} reached a {option} of {reached:.3g}, where {requested:g} was asked for: "
            f"{_describe_check(check)}."
        )
    reason = "; ".join(evaluation.coverage_gaps[:MAX_LISTED_GAP_COUNT]) or _describe_check(check)
    return (
        f"The test rows cannot confirm the {option} of {requested:g}: {reason}. Nor is {name} close enough to "
        "the original, on all real and synthetic rows, to be delivered unconfirmed."
    )


def list_remedies(outcome: CompressionOutcome) -> list[str]:
    """Return lower-case clauses. Those that cost no quality come first."""
    options = outcome.options
    check = outcome.evaluation.worst_check
    if check.value >= JSON_INFINITY:
        return []
    remedies = []
    if options.rank_ratio:
        remedies.append("raise or unset rank_ratio")
    search_result = outcome.search_result
    has_infeasible_alternative = not search_result.objectives.keys() >= set(search_result.alternatives)
    if has_infeasible_alternative or not outcome.goal.requires_tolerance:
        remedies += [f"raise {name}" for name in options.budgets]
    remedies += list_row_remedies(outcome)
    if remedy := _REMEDY_BY_STOP_REASON.get(search_result.stop_reason):
        remedies.append(remedy)
    if _is_scored_on_labels(outcome, check) and outcome.problem.dataset.first_eval_index is None:
        remedies.append("if the original was trained on these rows, send unseen ones as eval_dataset")
    return remedies + list_limit_remedies(outcome, has_other_remedies=bool(remedies))


def list_row_remedies(outcome: Outcome) -> list[str]:
    row_count = outcome.rows_to_confirm
    return [f"send about {describe_required_rows(outcome, row_count)}"] if row_count else []


def list_limit_remedies(outcome: Outcome, *, has_other_remedies: bool) -> list[str]:
    options = outcome.options
    raised_limits = [
        _describe_raised_limit(option, _SUGGESTION_MARGIN * factor * options.get_option_value(option))
        for option, factor in outcome.evaluation.required_limit_factors.items()
        if factor > 1 and is_set_by_caller(outcome, option)
    ]
    if raised_limits:
        return [f"raise {' and '.join(raised_limits)}"]
    if outcome.evaluation.worst_check.option == QUALITY_FLOOR and not has_other_remedies:
        return ["set another tolerance than the default, which turns the quality floor off"]
    return []


def _describe_raised_limit(option: str, value: float) -> str:
    name = describe_option(option)
    number = float(f"{value:.2g}")
    return f"{name} to {number:.15g}" if name == option else f"the {name} to {number:.15g}"


def _is_scored_on_labels(outcome: Outcome, check: CheckResult) -> bool:
    check_id = replace(check.id, scope=None)
    return check_id.metric != "distance" and str(check_id) in outcome.evaluation.quality


def _describe_check(check: CheckResult) -> str:
    value, upper, limit = (
        format_with_unit(number, check.metric, check.option) for number in (check.value, check.upper, check.limit)
    )
    if is_lower_bound(check.metric, (check.lower, check.upper)):
        change = f"is worse by at least {value}"
    elif check.value_ratio <= 1:
        change = f"may be worse by up to {upper}"
    elif upper == value:
        change = f"is worse by {value}"
    else:
        change = f"is worse by {value}, and perhaps by {upper}"
    location = f" ({check.location})" if check.location else ""
    return f"{format_names([check.metric])}{location} {change}, where its limit is {limit.rstrip('.')}"
