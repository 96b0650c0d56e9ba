"""Convert a report that an earlier release wrote to the current schema. No other module handles old reports."""

from typing import Any

from swishpress.api.options import Options

JsonObject = dict[str, Any]

# Release 958c63e wrote the advice as "{cause} To succeed, {remedy}, or {remedy}. The report lists the near miss."
_REMEDIES_PREFIX = " To succeed, "
_REMEDIES_SUFFIX = ". The report lists the near miss."
_REMEDY_SEPARATOR = ", or "


def upgrade_report(report: JsonObject, job: JsonObject | None = None) -> JsonObject:
    """Return `report` with the fields that its release did not write. A current report is returned as it is.

    It works on JSON without validating it, because the service calls it on every poll. The arguments are not modified.

    Args:
        job: The JSON form of the job that stored `report`, which supplies the options and the date. Without it,
            `options` has only what the report itself records: the goal and the tolerance.
    """
    # No earlier release wrote `options`.
    if report.get("options") is not None:
        return report
    try:
        return report | _build_missing_fields(report, job)
    except (LookupError, TypeError):
        # No release wrote this JSON. Validation against `Report` names the missing or malformed field.
        return report


def _build_missing_fields(report: JsonObject, job: JsonObject | None) -> JsonObject:
    if job:
        job_options = Options.model_validate(job["options"])
        options = job_options.dump_non_default_values()
        fields = {"goal": job_options.goal, "created_at": report.get("created_at") or job["finished_at"]}
    else:
        options = _infer_options(report)
        fields = {}
    fields["kind"] = "compress"
    fields["options"] = options
    fields["batch_size"] = report.get("batch_size") or _infer_served_batch_size(report, options)
    fields["checks"] = [_upgrade_check(check) for check in report["checks"]]
    fields["candidates"] = [_upgrade_candidate(candidate, report) for candidate in report["candidates"]]
    if report["verdict"] == "missed":
        fields["failure_cause"], fields["remedies"] = _infer_failure(report, options)
    return fields


def _infer_options(report: JsonObject) -> JsonObject:
    goal = report.get("goal") or Options().goal
    if goal != "closest":
        return Options(goal=goal, tolerance=report["tolerance"]).dump_non_default_values()
    # Without a tolerance, goal=closest reported the confirmed tolerance in both fields.
    if report["tolerance"] == report.get("tolerance_confirmed"):
        return {"goal": goal}
    return {"goal": goal, "tolerance": report["tolerance"]}


def _infer_served_batch_size(report: JsonObject, options: JsonObject) -> int:
    """Return the requested batch size, unless it was not timed because the model has a fixed one."""
    timed_sizes: list[int] = [latency["batch_size"] for latency in report["compressed"]["latency"]]
    requested_size: int = options.get("batch_size", Options().batch_size)
    return requested_size if requested_size in timed_sizes else timed_sizes[0]


def _upgrade_check(check: JsonObject) -> JsonObject:
    """Releases before 958c63e had no `limits`, so one of the two tolerances set each check."""
    if check.get("option"):
        return check
    return check | {"option": "derivative_tolerance" if check["metric"] == "derivative" else "tolerance"}


def _upgrade_candidate(candidate: JsonObject, report: JsonObject) -> JsonObject:
    """Releases before 958c63e had no `precision` or `passes`, and could deliver a fallback to the chosen model."""
    if candidate.get("precision"):
        return candidate
    is_chosen = candidate["role"] == "chosen" if report["verdict"] == "missed" else candidate["delivered"]
    return candidate | {
        "role": "chosen" if is_chosen else "tried",
        "precision": "int8" if candidate["int8"] else "original",
        "passes": candidate["steering_tolerance"] <= report["tolerance"],
    }


def _infer_failure(report: JsonObject, options: JsonObject) -> tuple[str, list[str]]:
    """Return `failure_cause` and `remedies`. Releases before 958c63e wrote no advice to take them from."""
    if report.get("advice"):
        cause, _, remedies = report["advice"].removesuffix(_REMEDIES_SUFFIX).partition(_REMEDIES_PREFIX)
        return cause, remedies.split(_REMEDY_SEPARATOR) if remedies else []
    check = max(report["checks"], key=lambda check: check["change"] / check["limit"])
    cause = f"The check {check['metric']!r} is worse by {check['change']:.3g}, where its limit is {check['limit']:g}."
    search_remedy = "raise or unset rank_ratio" if "rank_ratio" in options else "raise time_budget"
    return cause, [f"raise {_upgrade_check(check)['option']}", search_remedy]
