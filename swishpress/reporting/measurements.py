"""Everything in a report that takes running a model, reading a file or reading a clock."""

import contextlib
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnxruntime.capi import onnxruntime_pybind11_state

from swishpress.api.errors import SwishpressError
from swishpress.api.options import Options
from swishpress.api.report import InputFile, Latency, ModelFigures
from swishpress.evaluation.data_checks import find_unread_columns
from swishpress.files import File, JobFiles, ModelFile
from swishpress.graph.analysis.size import compute_model_size
from swishpress.graph.loading import load_model
from swishpress.graph.model import ModelGraph
from swishpress.graph.serialization import serialize_model
from swishpress.graph.signature import Inputs
from swishpress.problem import Problem
from swishpress.progress import StageTracker
from swishpress.reporting.outcome import CompressionOutcome
from swishpress.reporting.quality import Quality, QualityMeasurements, measure_quality
from swishpress.targets.cuda import CudaTarget
from swishpress.targets.latency import select_batch_sizes
from swishpress.targets.target import ServingTarget
from swishpress.version import __version__

# The rows whose value ranges are used to find the columns that a model ignores.
_UNREAD_COLUMN_ROW_COUNT = 256


def _get_versions() -> dict[str, str]:
    return {"swishpress": __version__} | {lib.__name__: lib.__version__ for lib in (torch, onnx, onnxruntime)}


@dataclass(frozen=True)
class Measurements:
    """`served_latency` is None if the model could not be run."""

    original: ModelFigures
    compressed: ModelFigures
    served_latency: Latency | None
    quality: QualityMeasurements
    input_files: list[InputFile]
    hardware: dict[str, str]
    stage_seconds: dict[str, float]
    versions: dict[str, str] = field(default_factory=_get_versions, kw_only=True)
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0), kw_only=True)

    @property
    def is_slower_as_served(self) -> bool:
        return self.served_latency is not None and self.served_latency.verdict == "slower"


@dataclass(frozen=True)
class CompressionMeasurements(Measurements):
    """`candidate_latencies_ms` has an entry for each of the selection's `stored_candidates`."""

    candidate_latencies_ms: list[float]
    unread_columns: list[str]


def measure_result(outcome: CompressionOutcome, files: JobFiles, stages: StageTracker) -> CompressionMeasurements:
    problem = outcome.problem
    compressed_model = load_model(outcome.file)
    quality = measure_quality(outcome)
    problem.runner.close()

    original_latency, compressed_latency = _measure_served_target(outcome)
    original_cuda_latency, compressed_cuda_latency = _measure_cuda_target(outcome)
    served_latency = next(entry for entry in compressed_latency if entry.batch_size == outcome.served_batch_size)
    device = outcome.teacher.network.device
    training_device = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return CompressionMeasurements(
        original=_describe_model(
            problem.model, count_original_bytes(problem), quality.original, original_latency, original_cuda_latency
        ),
        compressed=_describe_model(
            compressed_model, len(outcome.file), quality.compressed, compressed_latency, compressed_cuda_latency
        ),
        served_latency=served_latency,
        quality=quality,
        candidate_latencies_ms=_measure_candidates(outcome, served_latency),
        unread_columns=_find_unread_columns(outcome, compressed_model),
        input_files=describe_input_files(problem, files),
        hardware=describe_hardware(outcome.goal.constraints.workload.target) | {"training_device": training_device},
        stage_seconds=stages.get_stage_seconds(),
    )


def count_original_bytes(problem: Problem) -> int:
    """A PyTorch checkpoint may also hold optimizer state, so its size is that of its ONNX form."""
    return sum(onnx_file.size for onnx_file in problem.onnx_files) or len(problem.file)


def _describe_model(
    model: ModelGraph, byte_count: int, quality: Quality, latency: list[Latency], cuda_latency: list[Latency]
) -> ModelFigures:
    size = compute_model_size(model)
    return ModelFigures(**vars(size), bytes=byte_count, quality=quality, latency=latency, cuda_latency=cuda_latency)


def compare_latency(
    problem: Problem, options: Options, file: ModelFile, rows: Inputs, target: ServingTarget
) -> tuple[list[Latency], list[Latency]]:
    """Time the original and `file` at the served batch size, and at the standard ones that are affordable."""
    batch_sizes = select_batch_sizes(
        options.batch_size,
        options.sequence_length or problem.vectors_per_row,
        problem.macs_per_vector,
        options.time_budget,
    )
    return target.compare_latency(problem.file, file, problem.model.signature, rows, batch_sizes)


def _compare_latency(outcome: CompressionOutcome, target: ServingTarget) -> tuple[list[Latency], list[Latency]]:
    return compare_latency(outcome.problem, outcome.options, outcome.file, outcome.evaluator.test_sample.inputs, target)


def _measure_served_target(outcome: CompressionOutcome) -> tuple[list[Latency], list[Latency]]:
    original, compressed = _compare_latency(outcome, outcome.goal.constraints.workload.target)
    # The report gives the measurement on which max_latency_ms was enforced.
    if enforced := outcome.search_result.served_latencies.get(outcome.candidate):
        index = [entry.batch_size for entry in compressed].index(outcome.served_batch_size)
        original[index], compressed[index] = enforced
    return original, compressed


def _measure_cuda_target(outcome: CompressionOutcome) -> tuple[list[Latency], list[Latency]]:
    """This measurement is optional, so its failure does not fail the job."""
    device = outcome.teacher.network.device
    if device.type == "cuda" and outcome.options.serving_device == "cpu":
        target = CudaTarget(outcome.options.threads, outcome.options.sequence_length, device.index)
        with contextlib.suppress(SwishpressError, RuntimeError, onnxruntime_pybind11_state.Fail):
            target.require_provider()
            return _compare_latency(outcome, target)
    return [], []


def _measure_candidates(outcome: CompressionOutcome, served_latency: Latency) -> list[float]:
    files = [candidate.file for candidate in outcome.selection.stored_candidates]
    if len(files) == 1:
        return [served_latency.median_ms]
    return [1000 * seconds for seconds in outcome.goal.constraints.workload.measure_seconds(files)]


def _find_unread_columns(outcome: CompressionOutcome, compressed_model: ModelGraph) -> list[str]:
    problem = outcome.problem
    first_layers = [problem.model.layers[index] for index in sorted(outcome.teacher.network.interpreter.first_layers)]
    layer_pairs = [(layer, outcome.candidate.find_layer(layer)) for layer in first_layers]
    if not any(pruned and pruned.shape[0] < layer.shape[0] for layer, pruned in layer_pairs):
        return []
    models = [(problem.model, serialize_model(problem.model.onnx)), (compressed_model, outcome.candidate.file)]
    return find_unread_columns(models, problem.dataset, problem.split.train_indices[:_UNREAD_COLUMN_ROW_COUNT])


def describe_input_files(problem: Problem, files: JobFiles, candidate_data: Sequence[File] = ()) -> list[InputFile]:
    model_field = "original" if files.candidate else "model"
    named_files = [
        (model_field, files.model),
        *((f"{model_field}_data", file) for file in problem.onnx_files[1:]),
        ("candidate", files.candidate),
        *(("candidate_data", file) for file in candidate_data),
        ("dataset", files.dataset),
        ("eval_dataset", files.eval_dataset),
    ]
    return [
        InputFile(field=name, name=file.name, bytes=file.size, sha256=file.sha256) for name, file in named_files if file
    ]


def describe_hardware(target: ServingTarget) -> dict[str, str]:
    # On Linux, platform.processor() gives only the architecture.
    cpuinfo = Path("/proc/cpuinfo")
    model_name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    hardware = {"cpu": model_name[1] if model_name else platform.machine(), "threads": str(torch.get_num_threads())}
    if isinstance(target, CudaTarget):
        is_named = torch.cuda.is_available()
        hardware["serving_device"] = torch.cuda.get_device_name(target.device_index) if is_named else "cuda"
    return hardware
