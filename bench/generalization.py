"""Compare goal=smallest and goal=fastest with the best peer, on a suite of generated workloads.

Every tool gets one core and the same CPU time. The peer is the distillation script and, where none of its students
passes on the validation rows, Torch-Pruning. It is scored by its best model that `verify` confirms on the job's test
rows. A tool without a confirmed model is scored by the original.

Usage: python -m bench.generalization SUITE_SEED CPU_SECONDS [WORKLOAD_INDEX ...]
"""

import functools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.distillation_peer import run_distillation
from bench.frontier import (
    BATCH_SIZE,
    configure_process,
    confirm_model,
    create_bound_ratio_function,
    load_cached_models,
    open_verification_session,
    run_swishpress,
)
from bench.generated import GeneratedSpec, list_generated_specs, load_generated_workload
from bench.harness import (
    compute_geometric_mean,
    count_multiplications,
    create_empty_model,
    measure_latency_microseconds,
)
from bench.peers import run_torch_pruning
from bench.workloads import TrainedWorkload
from swishpress.reporting.text import format_table

_RATIO_NAMES = ("size ratio", "speed ratio", "delivered / cheapest confirmed")


def run_peers(workload: TrainedWorkload, directory: Path, cpu_seconds: float) -> list[bytes]:
    """`directory` holds the workload's files."""
    compute_bound_ratio = create_bound_ratio_function(directory)
    models = run_distillation(workload, cpu_seconds, compute_bound_ratio)
    if min(map(compute_bound_ratio, models)) > 1:
        models += run_torch_pruning(workload, cpu_seconds)
    return models


def benchmark_workload(spec: GeneratedSpec, cpu_seconds: float) -> dict[str, Any]:
    workload = load_generated_workload(spec)
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        original = workload.save_files(directory)[0].read_bytes()
        cache_name = f"generated-{spec.suite_seed}-{spec.index}-{cpu_seconds:g}"
        peer_models = load_cached_models(cache_name, lambda: run_peers(workload, directory, cpu_seconds))
        runs = [run_swishpress(directory, goal, cpu_seconds) for goal in ("smallest", "fastest")]
        smallest, fastest = (run.delivered[0].model if run.delivered else original for run in runs)
        is_confirmed = functools.partial(confirm_model, open_verification_session(directory, seed=0))
        peer_models = [original, *filter(is_confirmed, peer_models)]
        size = count_multiplications(smallest)
        cheaper_candidates = [model for model in runs[0].candidates if count_multiplications(model) < size]
        min_size = min(map(count_multiplications, [smallest, *filter(is_confirmed, cheaper_candidates)]))

    empty_latency, *latencies = measure_latency_microseconds(
        [create_empty_model(), fastest, *peer_models], workload.x[:BATCH_SIZE]
    )
    latency, *peer_latencies = (latency - empty_latency for latency in latencies)
    peer_size = min(map(count_multiplications, peer_models))
    ratios = (peer_size / size, min(peer_latencies) / latency, size / min_size)
    return {
        "workload": spec.name,
        "original": count_multiplications(original),
        "peer": peer_size,
        "smallest": size,
        "peer µs": min(peer_latencies),
        "fastest µs": latency,
        **dict(zip(_RATIO_NAMES, ratios, strict=True)),
    }


def format_summary(rows: list[dict[str, Any]]) -> str:
    summaries = [
        {"workload": name, **{key: summarize([row[key] for row in rows]) for key in _RATIO_NAMES}}
        for name, summarize in (("geometric mean", compute_geometric_mean), ("minimum", min), ("maximum", max))
    ]
    return format_table(list(rows[0]), [[row.get(key, "") for key in rows[0]] for row in [*rows, *summaries]])


def main(suite_seed: int, cpu_seconds: float, indices: list[int]) -> None:
    configure_process()
    specs = list_generated_specs(suite_seed)
    rows = []
    for index in indices or range(len(specs)):
        rows.append(benchmark_workload(specs[index], cpu_seconds))
        print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
    print(format_summary(rows))


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), list(map(int, sys.argv[3:])))
