"""The report of a verify job."""

from swishpress.api.report import ModelFigures, Report
from swishpress.evaluation.results import INTERFACE
from swishpress.files import JobFiles
from swishpress.progress import StageTracker
from swishpress.reporting.advice import describe_failure, list_limit_remedies, list_row_remedies
from swishpress.reporting.builder import Messages, build_verdict_report
from swishpress.reporting.measurements import (
    Measurements,
    compare_latency,
    count_original_bytes,
    describe_hardware,
    describe_input_files,
)
from swishpress.reporting.messages import (
    describe_constant_columns,
    describe_miss,
    format_budget_usage,
    list_coverage_warnings,
    list_success_sentences,
    list_timing_warnings,
)
from swishpress.reporting.outcome import VerificationOutcome
from swishpress.reporting.quality import measure_quality
from swishpress.supplied_model import measure_size

_MAX_LISTED_DIFFERENCE_COUNT = 4


def build_verification_report(outcome: VerificationOutcome, measurements: Measurements) -> Report:
    if outcome.is_missed:
        summary = f"The candidate {_describe_miss(outcome)}"
    else:
        summary = " ".join(list_success_sentences(outcome, measurements, "The candidate", []))
    messages = Messages(
        summary=summary,
        assumptions=_list_assumptions(outcome),
        warnings=_list_warnings(outcome, measurements),
        failure_cause=_describe_failure(outcome) if outcome.is_missed else None,
        remedies=_list_remedies(outcome) if outcome.is_missed else [],
    )
    report = build_verdict_report("verify", outcome, measurements, messages)
    if dependence := outcome.test_result.batch_dependence:
        report.distance.batch_dependence = dependence.distance
    return report


def measure_verification(outcome: VerificationOutcome, files: JobFiles, stages: StageTracker) -> Measurements:
    problem = outcome.problem
    candidate = outcome.candidate
    quality = measure_quality(outcome)
    problem.runner.close()

    latencies = outcome.latencies
    if latencies is None and outcome.test_result.has_scores:
        rows = outcome.evaluator.test_sample.inputs
        latencies = compare_latency(problem, outcome.options, outcome.file, rows, outcome.target)
    original_latency, candidate_latency = latencies or ([], [])
    served_latencies = (entry for entry in candidate_latency if entry.batch_size == outcome.served_batch_size)
    multiplications, parameters = measure_size(problem.file)
    return Measurements(
        original=ModelFigures(
            multiplications=multiplications,
            parameters=parameters,
            bytes=count_original_bytes(problem),
            quality=quality.original,
            latency=original_latency,
            cuda_latency=[],
        ),
        compressed=ModelFigures(
            multiplications=candidate.multiplications,
            parameters=candidate.parameters,
            bytes=candidate.byte_count,
            quality=quality.compressed,
            latency=candidate_latency,
            cuda_latency=[],
        ),
        served_latency=next(served_latencies, None),
        quality=quality,
        input_files=describe_input_files(problem, files, candidate.onnx_files[1:]),
        hardware=describe_hardware(outcome.target),
        stage_seconds=stages.get_stage_seconds(),
    )


def _describe_miss(outcome: VerificationOutcome) -> str:
    check = outcome.evaluation.worst_check
    if check.option == INTERFACE:
        return "is not a drop-in replacement for the original."
    if check.option in outcome.options.budgets:
        return f"exceeds {check.option}."
    return describe_miss(outcome)


def _describe_failure(outcome: VerificationOutcome) -> str:
    check = outcome.evaluation.worst_check
    if check.option == INTERFACE:
        differences = "; ".join(outcome.interface_differences[:_MAX_LISTED_DIFFERENCE_COUNT])
        return f"The candidate cannot be called in place of the original: {differences}."
    if check.option in outcome.options.budgets:
        return f"The candidate takes {format_budget_usage(check.option, check.value, check.limit)}."
    return describe_failure(outcome)


def _list_remedies(outcome: VerificationOutcome) -> list[str]:
    if outcome.interface_differences:
        return ["export the candidate with the original's input and output names, types and shapes"]
    if not outcome.test_result.has_scores:
        return []
    remedies = list_row_remedies(outcome)
    if outcome.evaluation.worst_check.id.scope == "batches":
        remedies.append("quantize statically, or only the weights, so that no row depends on its batch")
    return remedies + list_limit_remedies(outcome, has_other_remedies=bool(remedies))


def _list_assumptions(outcome: VerificationOutcome) -> list[str]:
    notes = [
        "Every row is a test row. Rows on which the candidate was trained or calibrated must be left out.",
        *outcome.problem.assumptions,
    ]
    sample_size = len(outcome.evaluator.test_sample.rows)
    if outcome.test_result.has_scores and sample_size < len(outcome.problem.dataset):
        notes.append(
            f"The checks cover every row, in batches of about {sample_size:,}. A metric that the tolerance does not "
            "bound, or a segment's metric, is shown for one batch."
        )
    return notes


def _list_warnings(outcome: VerificationOutcome, measurements: Measurements) -> list[str]:
    warnings = []
    dependence = outcome.test_result.batch_dependence
    if dependence and dependence.exceeds_rounding_error:
        warnings.append(
            "A row's output depends on the other rows of its batch, as under dynamic quantization. Alone and in a "
            f"batch, the candidate's outputs differ by {dependence.distance:.2g} standard deviations (RMS). That uses "
            f"up to {max(0.01, dependence.max_limit_fraction):.0%} of each limit, and counts against it."
        )
    if outcome.test_result.worst_case.label_mismatch:
        warnings.append(
            "The candidate beats the original by more than a tenth of its error, so it got no credit for the labels. "
            "Check that it was not trained on these rows, and check the columns' order and scaling."
        )
    warnings += outcome.problem.warnings
    if outcome.problem.constant_columns:
        warnings.append(describe_constant_columns(outcome))
    return warnings + list_coverage_warnings(outcome, measurements) + list_timing_warnings(outcome, measurements)
