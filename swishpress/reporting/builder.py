"""Assemble the report. This is a pure function of a job's outcome and its measurements."""

import base64
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from swishpress.api import report
from swishpress.api.report import DataFigures, JobKind, LayerFigures, Report, SideFile
from swishpress.data.storage import iterate_chunks
from swishpress.export.precision import format_precision
from swishpress.files import ModelFile, compute_sha256
from swishpress.graph.layer import DenseLayer
from swishpress.reporting.advice import describe_failure, format_advice, list_remedies
from swishpress.reporting.measurements import CompressionMeasurements, Measurements
from swishpress.reporting.messages import format_summary, list_assumptions, list_warnings
from swishpress.reporting.outcome import CompressionOutcome, Outcome
from swishpress.reporting.quality import convert_checks, get_original_quality
from swishpress.search.candidate import Candidate

_SPECTRUM_POINT_COUNT = 24


@dataclass(frozen=True)
class Messages:
    """The fields of `Report` that have the same names."""

    summary: str
    assumptions: list[str]
    warnings: list[str]
    failure_cause: str | None
    remedies: list[str]


def build_report(outcome: CompressionOutcome, measurements: CompressionMeasurements) -> Report:
    selection = outcome.selection
    messages = Messages(
        summary=format_summary(outcome, measurements),
        assumptions=list_assumptions(outcome, measurements),
        warnings=list_warnings(outcome, measurements),
        failure_cause=describe_failure(outcome) if outcome.is_missed else None,
        remedies=list_remedies(outcome) if outcome.is_missed else [],
    )
    result = build_verdict_report("compress", outcome, measurements, messages)
    if messages.remedies:
        result.advice = f"{result.advice} The report lists the best failing candidate."
    latencies = zip(selection.stored_candidates, measurements.candidate_latencies_ms, strict=True)
    result.goal = outcome.options.goal
    result.tolerance_confirmed = selection.confirmed_tolerance
    result.original.steering_quality = get_original_quality(outcome.candidate.validation)
    result.compressed.steering_quality = outcome.candidate.validation.quality
    result.layers = _describe_layers(outcome)
    result.candidates = [
        _describe_candidate(outcome, index, candidate, latency_ms)
        for index, (candidate, latency_ms) in enumerate(latencies)
    ]
    result.stop_reason = outcome.search_result.stop_reason
    result.trials = outcome.search_result.trials
    result.data.unread_columns = measurements.unread_columns
    return result


def build_verdict_report(kind: JobKind, outcome: Outcome, measurements: Measurements, messages: Messages) -> Report:
    """Return a report with every field that does not describe a search."""
    evaluation = outcome.evaluation
    return Report(
        kind=kind,
        **vars(messages),
        advice=format_advice(messages.failure_cause, messages.remedies) if messages.failure_cause else None,
        created_at=measurements.created_at,
        options=outcome.options.dump_explicit_values(),
        batch_size=outcome.served_batch_size,
        verdict=outcome.verdict,
        recommended=not outcome.is_missed and outcome.is_above_quality_floor and not measurements.is_slower_as_served,
        rows_to_confirm=None if outcome.is_missed else outcome.rows_to_confirm,
        task=outcome.problem.tasks.kind,
        tolerance=evaluation.tolerance,
        tolerance_reached=evaluation.tolerance_reached,
        original=measurements.original,
        compressed=measurements.compressed,
        checks=convert_checks(evaluation.checks),
        quality_floor=convert_checks([evaluation.quality_floor])[0] if evaluation.quality_floor else None,
        segments=measurements.quality.segments,
        slices=measurements.quality.slices,
        outputs=measurements.quality.outputs,
        distance=measurements.quality.distance,
        layers=[],
        candidates=[],
        data=_describe_data(outcome),
        inputs=measurements.input_files,
        versions=measurements.versions,
        hardware=measurements.hardware,
        seconds=measurements.stage_seconds,
    )


def _describe_layers(outcome: CompressionOutcome) -> list[LayerFigures]:
    model = outcome.problem.model
    planned_ranks = {layer.key: rank for layer, rank in zip(model.layers, outcome.problem.rank_plan, strict=True)}
    descriptions = []
    for layer in model.all_layers:
        compressed = outcome.candidate.find_layer(layer)
        planned_rank = planned_ranks.get(layer.key)
        rank_errors = outcome.search_result.rank_errors.get(layer.key)
        input_size, output_size = compressed.shape if compressed else (0, 0)
        descriptions.append(
            LayerFigures(
                name=layer.name,
                inputs=layer.shape[0],
                outputs=layer.shape[1],
                uses=layer.use_count,
                action=_classify_change(layer, compressed, planned_rank),
                original_rank=layer.rank,
                planned_rank=planned_rank,
                spectrum=[] if rank_errors is None else _sample_spectrum(rank_errors, min(layer.shape)),
                original_multiplications=layer.multiplications,
                kept_inputs=input_size,
                kept_outputs=output_size,
                rank=compressed.rank if compressed else None,
                int8=layer.key in outcome.candidate.int8_layer_keys,
                multiplications=compressed.multiplications if compressed else 0,
            )
        )
    return descriptions


def _classify_change(
    original: DenseLayer, compressed: DenseLayer | None, planned_rank: int | None
) -> Literal["factorized", "relaxed", "left_dense", "narrowed", "removed", "kept"]:
    if compressed is None:
        return "removed"
    if planned_rank is not None and compressed.rank != planned_rank:
        return "left_dense" if compressed.rank == original.rank else "relaxed"
    if compressed.rank not in (None, original.rank):
        return "factorized"
    return "kept" if compressed.shape == original.shape else "narrowed"


def _sample_spectrum(rank_errors: Tensor, full_rank: int) -> list[tuple[int, float]]:
    """Return evenly spaced ranks, each with its RMS error relative to that of rank 0."""
    relative_errors = (rank_errors / rank_errors[0].clamp(min=1e-300)).sqrt()
    max_rank = min(full_rank, len(relative_errors) - 1) - 1
    ranks = np.unique(np.linspace(0, max_rank, _SPECTRUM_POINT_COUNT).round().astype(int))
    return [(int(rank), float(f"{relative_errors[rank]:.3g}")) for rank in ranks]


def _describe_candidate(
    outcome: CompressionOutcome, index: int, candidate: Candidate, latency_ms: float
) -> report.Candidate:
    layers = [candidate.find_layer(layer) for layer in outcome.problem.model.all_layers]
    test_evaluation = outcome.selection.test_evaluations.get(candidate)
    is_selected = candidate is outcome.candidate
    return report.Candidate(
        index=index,
        role="chosen" if is_selected else "tried",
        delivered=is_selected and outcome.selection.is_delivered,
        widths=[layer.shape[1] if layer else 0 for layer in layers],
        ranks=[layer.rank if layer else None for layer in layers],
        int8=bool(candidate.int8_layer_keys),
        precision=format_precision(candidate.quantization),
        multiplications=candidate.multiplications,
        bytes=len(candidate.file),
        median_ms=latency_ms,
        sha256=candidate.file.sha256,
        side_file=_describe_external_data(candidate.file),
        passes=candidate.passes,
        trial=candidate.trial_index,
        tuning=candidate.tuning,
        steering_quality=candidate.validation.quality,
        steering_tolerance=candidate.validation.tolerance_reached,
        held_out_tolerance=test_evaluation.tolerance_reached if test_evaluation else None,
        confirmed=test_evaluation.is_confirmed if test_evaluation else None,
        held_out_quality=test_evaluation.quality if test_evaluation else {},
        tightest_check=convert_checks([(test_evaluation or candidate.validation).worst_check])[0],
    )


def _describe_external_data(file: ModelFile) -> SideFile | None:
    if file.external_data_name is None:
        return None
    sha256 = compute_sha256(file.external_data_buffers)
    return SideFile(name=file.external_data_name, bytes=file.external_data_bytes, sha256=sha256)


def _describe_data(outcome: Outcome) -> DataFigures:
    problem = outcome.problem
    split = problem.split
    is_test_row = np.zeros(len(problem.dataset), bool)
    for (rows,) in iterate_chunks(split.test_indices):
        is_test_row[rows] = True
    packed_mask = np.packbits(is_test_row[problem.dataset.first_eval_index :])
    return DataFigures(
        features=problem.dataset.roles.features,
        targets=problem.dataset.roles.targets,
        classes=problem.labels.classes if problem.labels else None,
        split=split.cluster_kind,
        fit_rows=len(split.train_indices),
        steering_rows=len(split.validation_indices),
        held_out_rows=len(split.test_indices),
        held_out_mask=base64.b64encode(packed_mask.tobytes()).decode(),
        constant_columns=problem.constant_columns,
    )
