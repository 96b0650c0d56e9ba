"""Measure `start_from`: compress a teacher, retrain it from another initialization, and compress that in fewer steps.

Usage: python -m bench.warm_start SUITE_SEED WORKLOAD_INDEX ...
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import swishpress
from bench.frontier import configure_process
from bench.generated import GeneratedSpec, list_generated_specs, load_generated_workload
from swishpress.reporting.text import format_table

_EARLIER_STEP_BUDGET = 25_000
_LATER_STEP_BUDGET = _EARLIER_STEP_BUDGET // 5
# Only the step budget ends a search.
_TIME_BUDGET = 900


def compress_workload(directory: Path, **options: Any) -> swishpress.Result:
    model, dataset, eval_dataset = (directory / name for name in ("model.onnx", "data.npz", "spare.npz"))
    return swishpress.compress(
        model, dataset, eval_dataset=eval_dataset, goal="smallest", time_budget=_TIME_BUDGET, **options
    )


def benchmark_workload(spec: GeneratedSpec) -> list[object]:
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        load_generated_workload(spec).save_files(directory)
        earlier = compress_workload(directory, step_budget=_EARLIER_STEP_BUDGET)
        earlier.save(directory / "earlier.onnx")
        load_generated_workload(spec, is_retrained=True).save_files(directory)
        warm = compress_workload(directory, step_budget=_LATER_STEP_BUDGET, start_from=directory / "earlier.onnx")
        cold = compress_workload(directory, step_budget=_LATER_STEP_BUDGET)
    return [spec.name, *(result.report.compressed.multiplications for result in (earlier, warm, cold))]


def main(suite_seed: int, indices: list[int]) -> None:
    configure_process()
    specs = list_generated_specs(suite_seed)
    rows = [benchmark_workload(specs[index]) for index in indices]
    print(format_table(["workload", "earlier", "with start_from", "without"], rows))


if __name__ == "__main__":
    main(int(sys.argv[1]), list(map(int, sys.argv[2:])))
