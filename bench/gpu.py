"""Run the GPU tests and benchmarks, and print one table. Nothing is downloaded.

Usage: python -m bench.gpu [--device cpu --tiny] [--timeout SECONDS] [tests|students|smallest|distillation|jobs ...]

The tests, the exports and the CPU's search run first, at the same time. The GPU measurements then run one at a time.
"""

import argparse
import contextlib
import multiprocessing
import multiprocessing.pool
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench import gpu_measurements as measurements
from bench.gpu_measurements import Setup
from swishpress.reporting.text import format_table

_PART_NAMES = ("tests", "students", "smallest", "distillation", "jobs")
_CONTEXT = multiprocessing.get_context("forkserver")
# A measurement's name, its result, what it is compared with, and the target.
Row = list[object]


class _Runner:
    """Runs each function in a new process, so that a failure or a timeout costs only its own row."""

    def __init__(self, setup: Setup, timeout: float) -> None:
        self.setup = setup
        self.has_failure = False
        self._deadline = time.monotonic() + timeout

    @contextlib.contextmanager
    def start_function(self, function: Callable[..., Any], *arguments: object) -> Iterator[Callable[[], Any]]:
        """Yield a function that waits for the result, which is None after a failure. Exiting kills the process."""
        with _CONTEXT.Pool(1) as pool:
            pending = pool.apply_async(function, (self.setup, *arguments))
            yield lambda: self._wait_for_result(pending, f"{function.__name__}{arguments}")
            if pending.ready():
                pool.close()
                pool.join()

    def call_function(self, function: Callable[..., Any], *arguments: object) -> Any:
        with self.start_function(function, *arguments) as wait_for_result:
            return wait_for_result()

    def _wait_for_result(self, pending: "multiprocessing.pool.AsyncResult[Any]", description: str) -> Any:
        result = None
        try:
            result = pending.get(max(0, self._deadline - time.monotonic()))
        except Exception:
            traceback.print_exc()
            self.has_failure = True
        print(f"{description}: {result}, {self._deadline - time.monotonic():.0f} s left", file=sys.stderr, flush=True)
        return result


def _run_tests(_: Setup, timeout: float) -> str:
    """Return pytest's summary line."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/gpu"]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=timeout)
    print(result.stdout, file=sys.stderr, flush=True)
    result.check_returncode()
    return result.stdout.splitlines()[-1]


def _format_rates(name: str, rates: tuple[float, float] | None, reference: str, target: str) -> Row:
    if rates is None:
        return [name, "failed", "", target]
    return [name, f"{rates[0]:,.0f} ({rates[0] / rates[1]:.1f}x)", f"{rates[1]:,.0f}, {reference}", target]


def _iter_rows(runner: _Runner, parts: list[str], timeout: float) -> Iterator[Row]:
    largest_name = "tiny" if runner.setup.is_tiny else "1B"
    llama_names = [largest_name] if {"distillation", "jobs"} & set(parts) else []
    if "distillation" in parts and not runner.setup.is_tiny:
        llama_names.insert(0, "135M")
    tasks: dict[str, tuple[Any, ...]] = {name: (measurements.export_llama, name) for name in llama_names}
    if "tests" in parts:
        tasks["tests"] = (_run_tests, timeout / 2)
    if "smallest" in parts:
        tasks["smallest"] = (measurements.measure_smallest_size, "cpu", 60)
    with contextlib.ExitStack() as stack:
        pending = {name: stack.enter_context(runner.start_function(*task)) for name, task in tasks.items()}
        results = {name: wait_for_result() for name, wait_for_result in pending.items()}

    if "tests" in parts:
        yield ["tests/gpu", results["tests"] or "failed", "", "all pass"]
    if "students" in parts:
        rates = runner.call_function(measurements.measure_student_steps)
        yield _format_rates("student steps a second", rates, "eager Adam", "20x")
    if "smallest" in parts:
        size = runner.call_function(measurements.measure_smallest_size, runner.setup.device, 6)
        reference = f"{results['smallest'] or 'failed'}, two cores in 60 s"
        yield ["smallest in 6 s, multiplications", size or "failed", reference, "no larger"]
    for name in llama_names if "distillation" in parts else ():
        rates = runner.call_function(measurements.measure_distillation, name)
        yield _format_rates(f"distillation tokens a second, {name}", rates, "eager bfloat16", "1.5x")
    for name, is_four_bit in (("default job", False), ("4-bit closest", True)) if "jobs" in parts else ():
        result = runner.call_function(measurements.measure_job, largest_name, is_four_bit)
        yield [
            f"{name}, {largest_name}",
            f"{result[0]:.0f} s ({result[1]})" if result else "failed or timed out",
            "",
            "120 s",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="By default, all of them.")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="Only check that the benchmark runs.")
    parser.add_argument("--timeout", type=float, default=460, help="Seconds for all the parts.")
    arguments = parser.parse_args()
    # Python 3.12's argparse rejects an empty list for an argument that has `choices`.
    if not set(arguments.parts) <= set(_PART_NAMES):
        parser.error(f"the parts are {', '.join(_PART_NAMES)}")
    _CONTEXT.set_forkserver_preload(["bench.gpu_measurements", "transformers.models.llama.modeling_llama"])
    with tempfile.TemporaryDirectory() as directory:
        runner = _Runner(Setup(arguments.device, Path(directory), arguments.tiny), arguments.timeout)
        rows = list(_iter_rows(runner, arguments.parts or list(_PART_NAMES), arguments.timeout))
    print(format_table(["measurement", "result", "compared with", "target"], rows))
    sys.exit(runner.has_failure)


if __name__ == "__main__":
    main()
