"""The top of the page: the recommendation, the job's details and the key metrics."""

from dataclasses import dataclass
from datetime import UTC
from typing import Literal

from pydantic_core import to_json

from swishpress.api.errors import format_names
from swishpress.api.options import BUDGET_NAMES
from swishpress.api.report import Report
from swishpress.reporting import text

_BYTE_UNITS = ("bytes", "kB", "MB", "GB")


@dataclass(frozen=True)
class Recommendation:
    """Whether to deploy the model. `severity` is a CSS class."""

    title: str
    severity: Literal["success", "warning", "error"]
    paragraphs: list[str]
    advice: str | None = None


@dataclass(frozen=True)
class KeyMetric:
    name: str
    change: str
    original: str
    compressed: str


def get_subject_name(report: Report) -> str:
    """Return the name of the file that the page is about."""
    return next((file.name for file in report.inputs if file.field == "candidate"), report.inputs[0].name)


def build_recommendation(report: Report) -> Recommendation:
    is_verification = report.kind == "verify"
    if report.verdict == "missed":
        reason = f"{'' if is_verification else 'Nothing was delivered. '}{report.failure_cause or ''}"
        return Recommendation("Do not ship", "error", [reason], _format_remedies(report.remedies))
    paragraphs = [report.summary, _describe_tightest_check(report)]
    if report.quality_floor and report.quality_floor.change > report.quality_floor.limit:
        return Recommendation("Do not ship", "error", paragraphs, "Keep the original, or allow a larger model.")
    if not report.recommended and is_verification:
        return Recommendation("Do not ship", "error", paragraphs, "Keep the original, unless latency does not matter.")
    if not report.recommended:
        advice = "Keep the original, or run the job with goal=fastest and the batch_size that you serve."
        return Recommendation("Do not ship", "error", paragraphs, advice)
    if report.verdict == "inconclusive":
        advice = "Send more rows to confirm the result, or test the model yourself before you rely on it."
        return Recommendation("Ship with care: not confirmed", "warning", paragraphs, advice)
    # A derived tolerance describes the result. The user has not accepted that loss.
    if report.has_derived_tolerance:
        return Recommendation("Ship if this loss is acceptable", "warning", paragraphs)
    if report.warnings:
        noun = "warning" if len(report.warnings) == 1 else "warnings"
        return Recommendation(f"Ship, but read the {noun}", "warning", paragraphs)
    return Recommendation("Ship", "success", paragraphs)


def _format_remedies(remedies: list[str]) -> str | None:
    if not remedies:
        return None
    sentence = ", or ".join(remedies)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _describe_tightest_check(report: Report) -> str:
    quality_checks = [check for check in report.checks if check.option not in BUDGET_NAMES]
    check = max(quality_checks, key=text.compute_upper_bound_ratio)
    change, upper_bound, limit = (value.replace("<", "under ") for value in text.format_check_values(report, check))
    if text.is_lower_bound(check.metric, check.interval):
        slice_loss = text.format_slice_loss(report, check)
        loss = f"Its loss is {slice_loss}, and at least {change}" if slice_loss else f"Its loss is at least {change}"
    elif check.change <= 0:
        loss = "It shows no loss"
        if upper_bound != change:
            loss += f", but may lose up to {upper_bound}"
    else:
        loss = f"Its loss is {change}"
        if upper_bound != change:
            loss += f", and may be up to {upper_bound}"
    # A unit may end in a period, which would be doubled at the end of a sentence.
    loss = loss.rstrip(".")
    name = f"{check.metric} ({check.where})" if check.where else check.metric
    if not text.has_requested_limit(report, check):
        return f"The worst check is {name}. {loss}. No limit was set for it."
    adjective = "worst" if text.compute_upper_bound_ratio(check) > 1 else "tightest"
    return f"The {adjective} check is {name}. {loss}. The limit is {limit.rstrip('.')}."


def list_job_details(report: Report) -> list[tuple[str, object]]:
    """Return (label, value) pairs, without those that have no value."""
    file_names = {file.field: file.name for file in report.inputs}
    details: list[tuple[str, object]] = [
        ("Job", report.job and report.job.id),
        ("Date", report.created_at and f"{report.created_at.astimezone(UTC):%Y-%m-%d %H:%M} UTC"),
        ("Goal", report.goal),
        ("Tolerance", text.NO_LIMIT if report.has_derived_tolerance else report.tolerance),
        ("Served batch", report.batch_size),
        ("Original", file_names.get("original")),
        ("Dataset", file_names.get("dataset")),
        ("Evaluation dataset", file_names.get("eval_dataset")),
        ("Task", report.task.replace("_", " ")),
        ("Other options", _format_other_options(report)),
    ]
    if report.job:
        details += [(f"Metadata: {key}", value) for key, value in report.job.metadata.items()]
    return [(label, value) for label, value in details if value is not None]


def _format_other_options(report: Report) -> str | None:
    """Return the options that the caller set, except those that `list_job_details` shows for every job."""
    assignments = []
    for name, value in report.options.items():
        if name not in ("goal", "tolerance", "batch_size"):
            assignments.append(f"{name}={format_names(value) if isinstance(value, list) else to_json(value).decode()}")
    return "; ".join(assignments) or None


def _format_byte_count(byte_count: int) -> str:
    exponent = min(len(_BYTE_UNITS) - 1, (len(str(byte_count)) - 1) // 3)
    return f"{text.format_number(byte_count / 1000**exponent)} {_BYTE_UNITS[exponent]}"


def _format_size_change(original_size: int, compressed_size: int, decrease_label: str, increase_label: str) -> str:
    factor = f"{max(original_size, compressed_size) / min(original_size, compressed_size):,.2f}x"
    if factor == "1.00x":
        return "no change"
    return f"{factor} {decrease_label if compressed_size < original_size else increase_label}"


def list_key_metrics(report: Report) -> list[KeyMetric]:
    """Return the headline figures of a delivered model. A failed job has none."""
    if report.verdict == "missed":
        return []
    original = report.original
    compressed = report.compressed
    original_latency = report.get_served_latency(original)
    compressed_latency = report.get_served_latency(compressed)
    key_metrics = []
    if original.multiplications and compressed.multiplications:
        change = _format_size_change(original.multiplications, compressed.multiplications, "fewer", "more")
        counts = (text.format_cell(model.multiplications) for model in (original, compressed))
        key_metrics.append(KeyMetric("Multiplications", change, *counts))
    key_metrics += [
        KeyMetric(
            "File size",
            _format_size_change(original.bytes, compressed.bytes, "smaller", "larger"),
            _format_byte_count(original.bytes),
            _format_byte_count(compressed.bytes),
        ),
        KeyMetric(
            f"Latency at batch {compressed_latency.batch_size:,}",
            text.format_speed_change(compressed_latency),
            f"{text.format_number(original_latency.median_ms)} ms",
            f"{text.format_number(compressed_latency.median_ms)} ms",
        ),
    ]
    metric = text.get_primary_metric(report)
    if metric:
        original_score = text.format_cell(original.quality[metric])
        compressed_score = text.format_cell(compressed.quality[metric])
        key_metrics.append(
            KeyMetric(metric, text.format_quality_change(report, metric), original_score, compressed_score)
        )
    return key_metrics
