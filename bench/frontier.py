"""Compare goal=smallest and goal=fastest with every peer, at a tolerance of 0.01, on real and published models.

Every tool gets one core, the same CPU time, and the training and validation rows. A model qualifies if `verify`
confirms it on the test rows of Swishpress's job, and it is also within the tolerance on unseen rows, which no tool
receives. A peer is scored by its best qualifying model.
Swishpress is scored by the model that it delivered, or by the original if that model does not qualify.

Usage: python -m bench.frontier DATA MODELS FIGURE CPU_SECONDS SEED_COUNT [WORKLOAD...]
"""

import argparse
import functools
import json
import logging
import math
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import swishpress
from bench.distillation_peer import run_distillation
from bench.harness import (
    ReferenceEvaluator,
    compute_geometric_mean,
    count_multiplications,
    create_empty_model,
    measure_latency_microseconds,
)
from bench.peers import PEER_RUNNERS, quantize_to_int8
from bench.published import PUBLISHED_MODELS, load_published_workload
from bench.workloads import CACHE_DIRECTORY, WORKLOADS, TrainedWorkload, load_trained_workload
from swishpress.files import File, JobFiles
from swishpress.problem import Problem, load_problem
from swishpress.progress import Progress
from swishpress.reporting.text import format_table
from swishpress.staging import stage_candidate
from swishpress.verification import VerificationSession

WORKLOAD_NAMES = (
    "bike-4x256",
    "california-4x256",
    "letter-3x384",
    "mnist-3x512",
    "smooth-4x128",
    "letter-4x1024",
    *PUBLISHED_MODELS,
)
_GOALS = ("smallest", "fastest")
_DISTILLATION = "distillation script"
_PEER_NAMES = (*PEER_RUNNERS, _DISTILLATION)
# Latency is optimized and measured at this batch size.
BATCH_SIZE = 256


@dataclass(frozen=True)
class ToolOutput:
    tool_name: str
    model: bytes


@dataclass(frozen=True)
class SearchRun:
    """The result of one Swishpress job.

    `delivered` is empty unless confirmed. `size_history` holds, for each progress update, the fewest multiplications
    so far and the elapsed CPU seconds.
    """

    delivered: list[ToolOutput]
    candidates: list[bytes]
    size_history: list[tuple[int, float]]

    def get_cpu_seconds_to_reach(self, max_multiplications: int) -> float:
        return next((seconds for size, seconds in self.size_history if size <= max_multiplications), math.inf)


def load_workload(name: str, data_directory: Path, models_directory: Path) -> TrainedWorkload:
    if name in PUBLISHED_MODELS:
        return load_published_workload(name, models_directory)
    return load_trained_workload(WORKLOADS[name], data_directory)


def load_cached_models(name: str, create_models: Callable[[], list[bytes]]) -> list[bytes]:
    cache_directory = CACHE_DIRECTORY / "peers" / name
    if not cache_directory.exists():
        models = create_models()
        cache_directory.mkdir(parents=True)
        for index, model in enumerate(models):
            (cache_directory / f"{index}.onnx").write_bytes(model)
    return [path.read_bytes() for path in sorted(cache_directory.iterdir())]


def _load_job_problem(workload_directory: Path, options: swishpress.Options) -> Problem:
    model, dataset, eval_dataset = (
        File.from_path(workload_directory / name) for name in ("model.onnx", "data.npz", "spare.npz")
    )
    return load_problem(JobFiles(model, dataset, eval_dataset), options)


def create_bound_ratio_function(workload_directory: Path) -> Callable[[bytes], float]:
    """Return a function that is at most 1 for a model that passes on the validation rows of the job with seed 0."""
    options = swishpress.Options(goal="smallest")
    evaluator = _load_job_problem(workload_directory, options).create_evaluator(options)
    return functools.cache(lambda model: evaluator.evaluate_on_validation(model).evaluation.upper_bound_ratio)


def run_peer(peer_name: str, workload: TrainedWorkload, workload_directory: Path, cpu_seconds: float) -> list[bytes]:
    if peer_name == _DISTILLATION:
        return run_distillation(workload, cpu_seconds, create_bound_ratio_function(workload_directory))
    return PEER_RUNNERS[peer_name](workload, cpu_seconds)


def run_swishpress(workload_directory: Path, goal: str, cpu_seconds: float, seed: int = 0) -> SearchRun:
    """Compress the workload that `TrainedWorkload.save_files` wrote to `workload_directory`."""
    start_time = time.process_time()
    size_history: list[tuple[int, float]] = []

    def record_size(progress: Progress) -> None:
        if progress.best_multiplications:
            size_history.append((progress.best_multiplications, time.process_time() - start_time))

    options: dict[str, Any] = {"goal": goal, "seed": seed, "time_budget": cpu_seconds, "batch_size": BATCH_SIZE}
    try:
        with patch("swishpress.search.deadline.time", SimpleNamespace(monotonic=time.process_time)):
            result = swishpress.compress(
                workload_directory / "model.onnx",
                workload_directory / "data.npz",
                eval_dataset=workload_directory / "spare.npz",
                progress=record_size,
                **options,
            )
    except swishpress.SwishpressError as error:
        print(f"{goal} failed: {error}")
        return SearchRun([], [], size_history)
    delivered = [ToolOutput(goal, result.model)] if result.report.verdict == "confirmed" else []
    return SearchRun(delivered, result.candidates, size_history)


def open_verification_session(workload_directory: Path, seed: int) -> VerificationSession:
    """Verify on the test rows of the job with this `seed`, since its search has seen the other rows of spare.npz."""
    problem = _load_job_problem(workload_directory, swishpress.Options(goal="smallest", seed=seed))
    test_indices = problem.split.test_indices - (problem.dataset.first_eval_index or 0)
    test_path = workload_directory / f"test-{seed}.npz"
    with np.load(workload_directory / "spare.npz") as arrays:
        np.savez(test_path, allow_pickle=False, **{name: values[test_indices] for name, values in arrays.items()})
    files = JobFiles(File.from_path(workload_directory / "model.onnx"), File.from_path(test_path))
    return VerificationSession(files, swishpress.Options(seed=seed))


def confirm_model(session: VerificationSession, model: bytes) -> bool:
    with stage_candidate(model) as file:
        return session.evaluate_candidate(file).verdict == "confirmed"


def collect_peer_outputs(
    name: str, workload: TrainedWorkload, original: ToolOutput, directory: Path, cpu_seconds: float
) -> list[ToolOutput]:
    """Return `original`, every peer's models, and INT8 versions of all but NNCF's, which are already quantized."""
    outputs = [original]
    for peer_name in _PEER_NAMES:
        create_models = functools.partial(run_peer, peer_name, workload, directory, cpu_seconds)
        models = load_cached_models(f"{name}-{peer_name}-{cpu_seconds:g}", create_models)
        outputs += [ToolOutput(peer_name, model) for model in models]
    quantized_outputs = [
        ToolOutput(f"{output.tool_name} + INT8", quantized_model)
        for output in outputs
        if output.tool_name != "NNCF"
        for quantized_model in quantize_to_int8(output.model)
    ]
    return outputs + quantized_outputs


def plot_frontier(
    axes: Axes, title: str, candidates: list[bytes], peer_outputs: list[ToolOutput], evaluator: ReferenceEvaluator
) -> None:
    """Plot quality loss against multiplications, for Swishpress's `candidates` and the peers' float32 models."""
    models_by_tool = {"Swishpress": candidates}
    for peer_name in _PEER_NAMES:
        if peer_name != "NNCF":
            models_by_tool[peer_name] = [output.model for output in peer_outputs if output.tool_name == peer_name]
    for (tool_name, models), marker in zip(models_by_tool.items(), "os^xv", strict=True):
        sizes = [count_multiplications(model) for model in models]
        loss_percentages = [100 * evaluator.compute_quality_loss(model) for model in models]
        axes.scatter(sizes, loss_percentages, s=18, marker=marker, label=tool_name)
    axes.axhline(1, color="gray", linestyle=":", label="tolerance")
    axes.set(title=title, xscale="log", ylim=(-6, 10))
    axes.tick_params(which="minor", labelbottom=False)


def benchmark_workload(
    name: str, workload: TrainedWorkload, cpu_seconds: float, seeds: range, axes: Axes
) -> list[dict[str, Any]]:
    """Return the measurements for each seed, and plot the frontier of seed 0 on `axes`."""
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        model_path, _ = workload.save_files(directory)
        original = ToolOutput("original", model_path.read_bytes())
        peer_outputs = collect_peer_outputs(name, workload, original, directory, cpu_seconds)
        runs = {(goal, seed): run_swishpress(directory, goal, cpu_seconds, seed) for seed in seeds for goal in _GOALS}
        sessions = [open_verification_session(directory, seed) for seed in seeds]

    all_outputs = [*peer_outputs, *(output for run in runs.values() for output in run.delivered)]
    empty_call_latency, *model_latencies = measure_latency_microseconds(
        [create_empty_model(), *(output.model for output in all_outputs)], workload.x[:BATCH_SIZE]
    )
    latencies = dict(zip(all_outputs, model_latencies, strict=True))
    sizes = {output: count_multiplications(output.model) for output in all_outputs}
    test_evaluator = ReferenceEvaluator(original.model, workload.test_x, workload.get_labels(workload.test_y))
    validation_evaluator = ReferenceEvaluator(
        original.model, workload.validation_x, workload.get_labels(workload.validation_y)
    )
    passes_test_rows = functools.cache(test_evaluator.is_within_tolerance)

    def select_best(
        outputs: list[ToolOutput], costs: Mapping[ToolOutput, float], is_accepted: Callable[[bytes], bool]
    ) -> ToolOutput:
        """Return the cheapest of `outputs` that passes the test rows and `is_accepted`, or else the original."""
        for output in sorted(outputs, key=costs.__getitem__):
            if passes_test_rows(output.model) and is_accepted(output.model):
                return output
        return original

    unconfirmed_peer = select_best(peer_outputs, sizes, validation_evaluator.is_within_tolerance)
    measurements = []
    for seed, session in zip(seeds, sessions, strict=True):
        is_confirmed = functools.partial(confirm_model, session)
        smallest_peer = select_best(peer_outputs, sizes, is_confirmed)
        fastest_peer = select_best(peer_outputs, latencies, is_confirmed)
        smallest_run = runs["smallest", seed]
        fastest_run = runs["fastest", seed]
        measurements.append(
            {
                "original": sizes[original],
                "smallest peer": smallest_peer.tool_name,
                "peer": sizes[smallest_peer],
                "peer, unconfirmed": sizes[unconfirmed_peer],
                "smallest": sizes[select_best(smallest_run.delivered, sizes, is_confirmed)],
                "CPU s to the peer's size": smallest_run.get_cpu_seconds_to_reach(sizes[smallest_peer]),
                "empty µs": empty_call_latency,
                "original µs": latencies[original],
                "fastest peer": fastest_peer.tool_name,
                "peer µs": latencies[fastest_peer],
                "fastest µs": latencies[select_best(fastest_run.delivered, latencies, is_confirmed)],
            }
        )
    plot_frontier(axes, name, runs["smallest", 0].candidates, peer_outputs, test_evaluator)
    return measurements


def format_summary(measurements_by_workload: dict[str, list[dict[str, Any]]], cpu_seconds: float) -> str:
    """Tabulate each workload's medians over the seeds and their ratios, then each ratio's geometric mean."""
    table_rows: list[dict[str, Any]] = []
    for name, seed_measurements in measurements_by_workload.items():
        medians = {key: median_low(values[key] for values in seed_measurements) for key in seed_measurements[0]}
        sizes = [values["smallest"] for values in seed_measurements]
        overhead = medians["empty µs"]
        ratios = {
            "size ratio": medians["peer"] / medians["smallest"],
            "size ratio, unconfirmed": medians["peer, unconfirmed"] / medians["smallest"],
            "worst seed / best seed": max(sizes) / min(sizes),
            "fraction of the peer's CPU time": medians["CPU s to the peer's size"] / cpu_seconds,
            "speedup": medians["peer µs"] / medians["fastest µs"],
            "speedup without call overhead": (medians["peer µs"] - overhead) / (medians["fastest µs"] - overhead),
        }
        table_rows.append({"model": name, **medians, **ratios})
    means = {key: compute_geometric_mean([row[key] for row in table_rows]) for key in ratios}
    table_rows.append(dict.fromkeys(table_rows[0], "") | {"model": "geometric mean", **means})
    return format_table(list(table_rows[0]), [list(row.values()) for row in table_rows])


def configure_process() -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for path_name in ("data", "models", "figure"):
        parser.add_argument(path_name, type=Path)
    parser.add_argument("cpu_seconds", type=float)
    parser.add_argument("seed_count", type=int)
    parser.add_argument("workloads", nargs="*", default=WORKLOAD_NAMES)
    arguments = parser.parse_args()
    configure_process()
    figure = Figure(figsize=(11, 8), layout="constrained")
    subplots = np.ravel(figure.subplots(3, 3, sharey=True))
    seeds = range(arguments.seed_count)
    measurements = {}
    for name, axes in zip(arguments.workloads, subplots, strict=False):
        workload = load_workload(name, arguments.data, arguments.models)
        measurements[name] = benchmark_workload(name, workload, arguments.cpu_seconds, seeds, axes)
        print(name, json.dumps(measurements[name]), flush=True)
    for axes in subplots[len(measurements) :]:
        axes.remove()
    print(format_summary(measurements, arguments.cpu_seconds))
    figure.supxlabel("multiplications per row")
    figure.supylabel("quality loss on unseen rows, %")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.savefig(arguments.figure, dpi=90)


if __name__ == "__main__":
    main()
