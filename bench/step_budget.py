"""The size that goal=smallest delivers within a step budget, which does not depend on the machine's speed.

Usage: python -m bench.step_budget DATA. It uses only the public API, so it can also measure another commit's library.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

import swishpress
from bench.workloads import WORKLOADS, load_trained_workload

_WORKLOAD_NAMES = ("smooth-4x128", "california-4x256", "bike-4x256", "adult-2x540", "letter-3x384", "mnist-3x512")
_SEEDS = (0, 1, 2)
_STEP_BUDGET = 15_000
_UNLIMITED_SECONDS = 86_400


def measure_workload(name: str, data_directory: Path) -> str:
    workload = load_trained_workload(WORKLOADS[name], data_directory)
    with tempfile.TemporaryDirectory() as directory:
        model, dataset = workload.save_files(Path(directory))
        start_time = time.process_time()
        sizes = [
            swishpress.compress(
                model,
                dataset,
                eval_dataset=(workload.validation_x, workload.validation_y),
                goal="smallest",
                step_budget=_STEP_BUDGET,
                time_budget=_UNLIMITED_SECONDS,
                seed=seed,
            ).report.compressed.multiplications
            for seed in _SEEDS
        ]
    cpu_seconds = (time.process_time() - start_time) / len(_SEEDS)
    return f"{name}: {sizes} multiplications by seed, {cpu_seconds:.0f} CPU seconds a job"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for workload_name in _WORKLOAD_NAMES:
        print(measure_workload(workload_name, Path(sys.argv[1])), flush=True)
