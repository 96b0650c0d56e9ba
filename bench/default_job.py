"""Compare the duration of a default job, through each interface, with that of bench/plain_script.py as a subprocess.

Usage: python -m bench.default_job DATA
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import swishpress
from bench import plain_script
from bench.harness import compute_output_distance, predict_outputs
from bench.service import Service, run_service
from bench.workloads import FACTORIZATION_WORKLOADS, WORKLOADS, TrainedWorkload, load_trained_workload
from swishpress.reporting.text import format_table

_REPEAT_COUNT = 3


def create_runners(service: Service, workload: TrainedWorkload, directory: Path) -> dict[str, Callable[[], bytes]]:
    """Save `workload` in `directory`. Return functions, by name, that each compress it and return the model."""
    model_path, dataset_path = workload.save_files(directory)
    weights_path = directory / "weights.pt"
    output_path = directory / "out.onnx"
    torch.save(workload.network.state_dict(), weights_path)

    def run_python(*arguments: object) -> bytes:
        subprocess.run([sys.executable, *map(str, arguments), output_path], check=True, capture_output=True)
        return output_path.read_bytes()

    return {
        "script": lambda: run_python(plain_script.__file__, weights_path, dataset_path),
        "HTTP": lambda: service.download_model(service.run_job(model=model_path, dataset=dataset_path)),
        "library": lambda: swishpress.compress(model_path, dataset_path).model,
        "command": lambda: run_python("-m", "swishpress", "compress", model_path, "--dataset", dataset_path, "-o"),
    }


def benchmark_runners(
    runners: dict[str, Callable[[], bytes]], repeat_count: int
) -> tuple[dict[str, float], dict[str, bytes]]:
    """Call each runner `repeat_count` times, interleaved. Return the median seconds and the last outputs, by name."""
    durations: dict[str, list[float]] = {name: [] for name in runners}
    outputs = {}
    for _ in range(repeat_count):
        for name, runner in runners.items():
            start_time = time.perf_counter()
            outputs[name] = runner()
            durations[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(seconds) for name, seconds in durations.items()}, outputs


def main(data_directory: Path) -> None:
    table_rows = []
    with tempfile.TemporaryDirectory() as temporary_path, run_service(Path(temporary_path) / "service") as service:
        directory = Path(temporary_path)
        for workload_name in FACTORIZATION_WORKLOADS:
            workload = load_trained_workload(WORKLOADS[workload_name], data_directory)
            seconds, models = benchmark_runners(create_runners(service, workload, directory), _REPEAT_COUNT)
            original_outputs = predict_outputs((directory / "model.onnx").read_bytes(), workload.test_x)
            distances = [
                compute_output_distance(predict_outputs(models[runner_name], workload.test_x), original_outputs)
                for runner_name in ("script", "HTTP")
            ]
            table_rows.append([workload_name, *seconds.values(), seconds["script"] / seconds["HTTP"], *distances])
    duration_columns = [f"{runner_name} s" for runner_name in seconds]
    header = ["model", *duration_columns, "script/HTTP", "script distance", "Swishpress distance"]
    print(format_table(header, table_rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
