"""Compare a default job with bench/plain_script.py as the row count and the hidden width increase. Linux only."""

import contextlib
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import torch

from bench.default_job import benchmark_runners, create_runners
from bench.harness import read_memory_bytes
from bench.service import Service, run_service
from bench.workloads import TrainedWorkload, build_swish_mlp, sample_friedman_function, train_network
from swishpress.reporting.text import format_table

# Pairs of row count and hidden width.
_PROBLEM_SIZES = [
    *((row_count, 256) for row_count in (150, 1000, 10_000, 100_000, 1_000_000)),
    *((10_000, width) for width in (20, 1024, 4096)),
]


def _poll_peak_memory(service: Service, peak_bytes: list[int], stop_event: threading.Event) -> None:
    """Append the peak resident memory of each job process to `peak_bytes`, until `stop_event` is set."""
    while not stop_event.wait(0.1):
        with contextlib.suppress(psutil.Error, OSError):
            peak_bytes += [read_memory_bytes("VmHWM", process.pid) for process in service.list_job_processes()]


def _create_workload(row_count: int, width: int) -> TrainedWorkload:
    """Train an MLP with four hidden layers, and sample `row_count` new rows. It has no test or validation rows."""
    torch.manual_seed(0)
    network = build_swish_mlp(8, *[width] * 4, 1)
    train_network(
        network,
        *sample_friedman_function(5000, seed=1, noise_std=0.02),
        epochs=2 if width > 1024 else 20,
        learning_rate=min(0.02, 0.5 / width),
    )
    x, y = sample_friedman_function(row_count, seed=2, noise_std=0.02)
    return TrainedWorkload(network, x, y, x[:0], y[:0], x[:0], y[:0])


def benchmark_problem_size(service: Service, row_count: int, width: int, directory: Path) -> list[object]:
    """Return the table row for one problem size."""
    workload = _create_workload(row_count, width)
    runners = create_runners(service, workload, directory)
    peak_bytes = [0]
    stop_event = threading.Event()
    threading.Thread(target=_poll_peak_memory, args=(service, peak_bytes, stop_event)).start()
    try:
        seconds, _ = benchmark_runners({name: runners[name] for name in ("HTTP", "script")}, repeat_count=1)
    finally:
        stop_event.set()
    weight_bytes = sum(parameter.nbytes for parameter in workload.network.parameters())
    input_megabytes = (workload.x.nbytes + workload.y.nbytes + weight_bytes) / 1e6
    speedup = seconds["script"] / seconds["HTTP"]
    return [row_count, width, seconds["script"], seconds["HTTP"], speedup, input_megabytes, max(peak_bytes) // 10**6]


def main() -> None:
    table_rows = []
    with tempfile.TemporaryDirectory() as temporary_path, run_service(Path(temporary_path) / "service") as service:
        for row_count, width in _PROBLEM_SIZES:
            table_rows.append(benchmark_problem_size(service, row_count, width, Path(temporary_path)))
            print(*table_rows[-1], file=sys.stderr, flush=True)
    header = ["rows", "width", "script s", "HTTP s", "ratio", "data and weights MB", "job's peak MB"]
    print(format_table(header, table_rows))


if __name__ == "__main__":
    main()
