"""The table of candidates, and the figures that it shares with their chart."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from swishpress.api.report import Candidate, Report
from swishpress.reporting import text
from swishpress.reporting.html.tables import AnnotatedCell, LimitRatioCell, Table


@dataclass(frozen=True)
class FileLinksCell:
    """A candidate's files. A URL is None if the job did not run on a service."""

    urls_by_name: dict[str, str | None]
    is_delivered: bool


def get_cost_field(report: Report) -> Literal["median_ms", "bytes", "multiplications"]:
    """Return the field of `Candidate` that the goal minimizes, or that the budget of goal=closest bounds."""
    if report.goal == "fastest":
        return "median_ms"
    if report.goal == "closest" and "max_latency_ms" in report.options:
        return "median_ms"
    if report.goal == "closest" and "max_bytes" in report.options:
        return "bytes"
    return "multiplications"


@dataclass(frozen=True)
class ToleranceLabels:
    """The wording for a comparison of the candidates with `Report.tolerance`."""

    threshold: str
    ratio: str
    passing: str
    failing: str


def get_tolerance_labels(report: Report) -> ToleranceLabels:
    """A derived tolerance is the result's upper bound, and must not be presented as a limit to pass."""
    if report.has_derived_tolerance:
        return ToleranceLabels(
            threshold="the result's upper bound",
            ratio="loss / the result's bound",
            passing="within the result's bound",
            failing="above the result's bound",
        )
    return ToleranceLabels(threshold="limit", ratio="limit used", passing="passes", failing="does not pass")


def is_passing(report: Report, candidate: Candidate) -> bool:
    """Use the result on the test rows if the candidate has one, and otherwise that on the validation rows."""
    if candidate.delivered:
        return True
    if candidate.confirmed is not None:
        return candidate.confirmed
    return bool(candidate.passes) and candidate.steering_tolerance <= report.tolerance


def compute_limit_usage(report: Report, candidate: Candidate) -> tuple[float, str]:
    """Return the fraction of a limit that `candidate` uses, and a description of that figure.

    It is the bound that decides whether the candidate passes. The point estimate replaces it in an earlier release's
    report, and under a derived tolerance, which is not the one that the search's bounds were compared with.
    """
    check = candidate.tightest_check
    if check is None or report.has_derived_tolerance:
        return candidate.steering_tolerance / report.tolerance, "estimate, on validation rows"
    split_name = "validation" if candidate.confirmed is None else "test"
    return text.compute_upper_bound_ratio(check), f"{check.metric}, on {split_name} rows"


def _describe_evidence(report: Report, candidate: Candidate) -> str:
    if candidate.delivered:
        return "confirmed" if report.verdict == "confirmed" else "not confirmed"
    if candidate.confirmed:
        return "confirmed"
    check = candidate.tightest_check
    is_bound_within_limit = check is not None and text.compute_upper_bound_ratio(check) <= 1
    if candidate.confirmed is not None:
        return "too few rows to confirm" if is_bound_within_limit else "not confirmed"
    if is_bound_within_limit and not candidate.passes:
        return "rejected by accept, or too far from the original"
    return "on validation rows"


def _build_status_cell(report: Report, candidate: Candidate) -> AnnotatedCell:
    status = "yes" if is_passing(report, candidate) else "no"
    return AnnotatedCell("yes, delivered" if candidate.delivered else status, _describe_evidence(report, candidate))


def _build_links_cell(report: Report, candidate: Candidate, job_url: str) -> FileLinksCell:
    model_stem = PurePath(report.inputs[0].name).stem
    routes_by_name = {f"{model_stem}.candidate-{candidate.index}.onnx": "model"}
    if candidate.side_file:
        routes_by_name[candidate.side_file.name] = "model_data"
    urls_by_name = {
        name: f"{job_url}candidates/{candidate.index}/{route}" if report.job else None
        for name, route in routes_by_name.items()
    }
    return FileLinksCell(urls_by_name, candidate.delivered)


def _build_candidate_row(report: Report, candidate: Candidate, metric: str, job_url: str) -> list[object]:
    limit_usage, description = compute_limit_usage(report, candidate)
    test_quality = report.compressed.quality if candidate.role == "chosen" else candidate.held_out_quality
    return [
        _build_links_cell(report, candidate, job_url),
        _build_status_cell(report, candidate),
        AnnotatedCell(LimitRatioCell(limit_usage), description),
        candidate.multiplications,
        candidate.bytes,
        candidate.median_ms,
        candidate.steering_quality.get(metric),
        test_quality.get(metric),
    ]


def _build_original_row(report: Report, metric: str) -> list[object]:
    original = report.original
    costs = [original.multiplications, original.bytes, report.get_served_latency(original).median_ms]
    return ["original", None, None, *costs, original.steering_quality.get(metric), original.quality.get(metric)]


def build_candidate_table(report: Report, job_url: str) -> Table:
    """List the candidates by ascending cost, and then the original."""
    cost_field = get_cost_field(report)
    metric = text.get_primary_metric(report) or "quality"
    candidates = sorted(
        report.candidates, key=lambda candidate: (getattr(candidate, cost_field), candidate.steering_tolerance)
    )
    rows = [_build_candidate_row(report, candidate, metric, job_url) for candidate in candidates]
    rows.append(_build_original_row(report, metric))
    labels = get_tolerance_labels(report)
    columns = ["file", labels.passing, labels.ratio, "multiplications", "bytes", "latency, ms"]
    columns += [f"{metric} on validation rows", f"{metric} on test rows"]
    return Table(columns, rows, visible_row_count=len(rows))
