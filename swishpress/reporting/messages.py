"""A report's summary, assumptions and warnings."""

from swishpress.api.errors import format_names
from swishpress.api.report import ModelFigures
from swishpress.evaluation.results import QUALITY_FLOOR
from swishpress.reporting.advice import (
    MAX_LISTED_GAP_COUNT,
    describe_option,
    describe_quality_floor,
    describe_required_rows,
    is_set_by_caller,
)
from swishpress.reporting.formats import describe_formats, describe_storage_type, suggest_higher_opset
from swishpress.reporting.measurements import CompressionMeasurements, Measurements
from swishpress.reporting.outcome import CompressionOutcome, Outcome
from swishpress.reporting.text import format_speed_factor

# A search is suggested if no check's upper bound exceeds this fraction of its limit.
_UNUSED_TOLERANCE_RATIO = 0.5
# A result gets a warning if it exceeds its goal's `max_output_distance` by this factor.
_DISTANCE_WARNING_FACTOR = 1.5
_MAX_LISTED_SEGMENT_COUNT = 20


def list_success_sentences(
    outcome: Outcome,
    measurements: Measurements,
    model_name: str,
    format_sentences: list[str],
    confirmed_tolerance: float | None = None,
) -> list[str]:
    """Return the summary of a model that did not miss. `model_name` starts a sentence."""
    slowdowns = _format_speed_factors(measurements.compressed, "slower")
    speedups = _format_speed_factors(measurements.compressed, "faster")
    is_slower_as_served = measurements.is_slower_as_served
    success = _describe_success(outcome, confirmed_tolerance)
    if is_slower_as_served:
        sentences = [
            f"{model_name} is slower than the original ({slowdowns}), so it is not recommended.",
            f"It {success}",
        ]
    else:
        sentences = [f"{model_name} {success}"]
    floor = outcome.evaluation.quality_floor
    if floor and not outcome.is_above_quality_floor:
        sentences.append(f"It is not recommended: it {describe_quality_floor(floor)}.")
    segments = measurements.quality.segments
    if unconfirmed := _list_unconfirmed_segments(measurements):
        sentences.append(f"In {len(unconfirmed):,} of {len(segments):,} segments, the rows are too few to confirm it.")
    sentences += _describe_size(outcome, measurements, format_sentences)
    if speedups:
        sentences.append(
            f"It is faster elsewhere: {speedups}." if is_slower_as_served else f"It is faster: {speedups}."
        )
    if slowdowns and not is_slower_as_served:
        sentences.append(f"It is slower away from the batch that is served: {slowdowns}.")
    return sentences


def format_summary(outcome: CompressionOutcome, measurements: Measurements) -> str:
    if outcome.is_missed:
        return f"Nothing was delivered: the best model that was found {describe_miss(outcome)}"
    sentences = list_success_sentences(
        outcome,
        measurements,
        "The compressed model",
        describe_formats(outcome.candidate),
        outcome.selection.confirmed_tolerance,
    )
    has_unused_tolerance = outcome.evaluation.upper_bound_ratio < _UNUSED_TOLERANCE_RATIO
    if _only_fine_tunes(outcome) and outcome.verdict == "confirmed" and has_unused_tolerance:
        sentences.append("Most of the tolerance is unused, so goal=smallest can go much further.")
    sentences += suggest_higher_opset(outcome.candidate, outcome.goal, outcome.options)
    if outcome.search_result.stop_reason == "time_budget":
        sentences.append(
            f"The search reached its time_budget of {outcome.options.time_budget:g} s, so a longer one may do better."
        )
    if outcome.search_result.stop_reason == "finished":
        sentences.append("The search was finished early on request, so a full one may do better.")
    return " ".join(sentences)


def list_assumptions(outcome: CompressionOutcome, measurements: CompressionMeasurements) -> list[str]:
    notes = list(outcome.problem.assumptions)
    mismatch = outcome.search_result.label_mismatch
    if mismatch and not mismatch.suggests_mismatch and mismatch.is_biased:
        notes.append(
            "The original is biased for the labels, as class weights or a quantile loss make it. The result copies "
            "the original, so that it keeps that bias."
        )
    elif mismatch and not mismatch.suggests_mismatch:
        notes.append(
            "The original fits the labels well, but tuning on them beat it by more than a tenth of its error. The "
            "result copies the original instead. With trust_labels, a search can find a smaller model."
        )
    if outcome.problem.constant_columns and _only_fine_tunes(outcome):
        notes.append(describe_constant_columns(outcome))
    if measurements.unread_columns:
        columns = format_names(measurements.unread_columns)
        notes.append(f"The result no longer reads {columns}.")
    if storage_type := describe_storage_type(outcome.candidate):
        notes.append(f"Weights are stored in {storage_type}, and converted back to be used.")
    if outcome.options.trust_labels:
        notes.append("The data matches the model, as trust_labels says.")
    return notes


def list_warnings(outcome: CompressionOutcome, measurements: Measurements) -> list[str]:
    warnings = []
    mismatch = outcome.search_result.label_mismatch
    if mismatch and mismatch.suggests_mismatch:
        sentences = [
            "The data may not match the model: tuning on the labels beat the original by more than a tenth of its "
            "error.",
            mismatch.evidence,
            "The model was tuned on the original's outputs alone. Check the columns' order and scaling, and any "
            "architecture that was assumed. If all is right, the original is undertrained, and with trust_labels a "
            "search can find a smaller model.",
        ]
        warnings.append(" ".join(filter(None, sentences)))
    warnings += outcome.problem.warnings
    # A search removes a constant column's effect, whereas factorizing hidden layers leaves the first layer intact.
    if outcome.problem.constant_columns and not _only_fine_tunes(outcome):
        warnings.append(describe_constant_columns(outcome))
    warnings += list_coverage_warnings(outcome, measurements)
    distance = outcome.evaluation.distance
    max_distance = outcome.goal.max_output_distance
    if max_distance and distance > _DISTANCE_WARNING_FACTOR * max_distance:
        warnings.append(
            f"The outputs are {distance:.2g} standard deviations from the original's, whatever their score."
        )
    if operators := dict.fromkeys(node.op_type for node in outcome.teacher.network.interpreter.boundary_nodes):
        warnings.append(
            f"Fine-tuning stopped at {format_names(operators)}; the parts on each side were tuned separately."
        )
    return warnings + list_timing_warnings(outcome, measurements)


def list_coverage_warnings(outcome: Outcome, measurements: Measurements) -> list[str]:
    warnings = []
    if gaps := outcome.evaluation.coverage_gaps:
        warnings.append(f"The test rows cannot confirm the result: {'; '.join(gaps[:MAX_LISTED_GAP_COUNT])}.")
    if unconfirmed := _list_unconfirmed_segments(measurements):
        names = format_names(unconfirmed, _MAX_LISTED_SEGMENT_COUNT)
        warnings.append(f"These segments have too few test rows, and are unconfirmed: {names}.")
    return warnings


def list_timing_warnings(outcome: Outcome, measurements: Measurements) -> list[str]:
    # With one thread, CPU time excludes the waits for a busy core. With several threads it cannot.
    if measurements.served_latency and measurements.served_latency.busy and outcome.options.threads > 1:
        return ["The machine was busy while the models were timed, so the latencies may be inaccurate."]
    return []


def _only_fine_tunes(outcome: CompressionOutcome) -> bool:
    return outcome.goal.max_output_distance is not None


def _format_test_rows(outcome: Outcome) -> str:
    return f"{len(outcome.problem.split.test_indices):,} test rows"


def describe_miss(outcome: Outcome) -> str:
    option = outcome.evaluation.worst_check.option
    rows = _format_test_rows(outcome)
    if option == QUALITY_FLOOR:
        return f"misses the quality floor on {rows}."
    if not is_set_by_caller(outcome, option):
        return f"meets no tolerance up to {outcome.evaluation.tolerance:g} on {rows}."
    return f"misses the {describe_option(option)} of {outcome.options.get_option_value(option):g} on {rows}."


def _describe_success(outcome: Outcome, confirmed_tolerance: float | None) -> str:
    options = outcome.options
    tolerance = outcome.evaluation.tolerance
    claim = f"is within the tolerance of {tolerance:g}"
    if options.tolerance is None:
        claim = f"had no tolerance to meet, and would meet a tolerance of {tolerance:g}"
    if options.limits:
        claim += f" and the {'limits' if len(options.limits) > 1 else 'limit'} on {', '.join(options.limits)}"

    rows = _format_test_rows(outcome)
    if outcome.verdict == "confirmed":
        sentence = f"{claim}, confirmed on {rows}."
        if confirmed_tolerance and confirmed_tolerance < tolerance:
            sentence += f" They confirm a tolerance of {confirmed_tolerance:g}."
        return sentence
    sentence = f"{claim} on the rows sent, but {rows} are too few to confirm it."
    if row_count := outcome.rows_to_confirm:
        sentence += f" About {describe_required_rows(outcome, row_count)} would."
    return sentence


def _describe_size(outcome: Outcome, measurements: Measurements, format_sentences: list[str]) -> list[str]:
    original = measurements.original
    compressed = measurements.compressed
    sentences = []
    if (
        original.multiplications
        and compressed.multiplications
        and compressed.multiplications < original.multiplications
    ):
        sentences.append(
            f"Multiplications per row fall from {original.multiplications:,} to {compressed.multiplications:,} "
            f"({original.multiplications / compressed.multiplications:.2f}x)."
        )
    sentences += format_sentences
    usage = {
        "max_bytes": compressed.bytes,
        "max_multiplications": compressed.multiplications,
        "max_latency_ms": measurements.served_latency.median_ms if measurements.served_latency else None,
    }
    if budgets := [format_budget_usage(name, usage[name], budget) for name, budget in outcome.options.budgets.items()]:
        sentences.append(f"It takes {' and '.join(budgets)}.")
    if compressed.bytes > original.bytes:
        sentences.append(f"The file is larger: {compressed.bytes:,} bytes, against {original.bytes:,}.")
    return sentences


def format_budget_usage(name: str, usage: float | None, budget: float) -> str:
    amount = f"{usage:.3g} ms a call" if name == "max_latency_ms" else f"{usage:,.0f} {name.removeprefix('max_')}"
    return f"{amount} ({name}={budget:.15g})"


def _format_speed_factors(model: ModelFigures, verdict: str) -> str:
    return ", ".join(
        f"{format_speed_factor(latency.speedup)} at batch {latency.batch_size}"
        for latency in model.latency
        if latency.speedup and latency.verdict == verdict
    )


def _list_unconfirmed_segments(measurements: Measurements) -> list[str]:
    return [segment.name for segment in measurements.quality.segments if segment.verdict == "unconfirmed"]


def describe_constant_columns(outcome: Outcome) -> str:
    return (
        f"The input {format_names(outcome.problem.constant_columns)} is constant in the rows, so nothing shows how "
        "the result responds to another value."
    )
