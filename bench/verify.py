"""Measure `verify`: its time and memory on many rows, and how often it confirms a candidate that is at its limit.

Usage: python -m bench.verify [time] [memory] [confirmations]
"""

import argparse
import copy
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

import swishpress
from bench.workloads import build_swish_mlp, write_mlp_onnx, write_onnx_graph
from swishpress.files import File, JobFiles
from swishpress.graph.signature import Array
from swishpress.reporting.text import format_table
from swishpress.targets.sessions import open_session
from swishpress.verification import VerificationSession

_ROW_COUNT = 1_000_000
# Each workload's layer widths and task.
_WORKLOADS = [
    ((32, 256, 256, 256, 1), "imitation"),
    ((32, 256, 256, 256, 1), "regression"),
    ((32, 256, 256, 256, 2), "classification"),
    ((32, 256, 256, 256, 10), "classification"),
    ((16, 128, 128, 1), "regression"),
    ((16, 64, 64, 1), "regression"),
]
_MEMORY_ROW_COUNTS = (100_000, 1_000_000, 4_000_000)
_ROWS_PER_PART = 250_000
_ROWS_PER_CALL = 1024
_TOLERANCE = 0.01
# For each simulated candidate: the fraction of the rows on which it errs, and whether the rows have labels.
LIMIT_SCENARIOS = {
    "distance, every row": (1.0, False),
    "distance, one row in fifty": (0.02, False),
    "RMSE, every row": (1.0, True),
    "RMSE, one row in fifty": (0.02, True),
}
_LABEL_NOISE_STD = 0.5


def write_workload(directory: Path, widths: tuple[int, ...], task: str, row_count: int) -> tuple[Path, Path, Path]:
    """Write an MLP, a copy with slightly different weights, and rows whose labels are the MLP's outputs plus noise."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    network = build_swish_mlp(*widths).requires_grad_(False)
    x = rng.standard_normal((row_count, widths[0]), np.float32)
    sample = network(torch.from_numpy(x[:4096]))
    weight, bias = list(network.parameters())[-2:]
    bias.sub_(sample.mean(0)).mul_(2 / sample.std(0))
    weight.mul_(2 / sample.std(0)[:, None])
    changed_network = copy.deepcopy(network)
    for parameter in changed_network.parameters():
        parameter.copy_(parameter.half())
    original = write_mlp_onnx(network, directory / "original.onnx")
    arrays: dict[str, Array] = {"x": x}
    if task != "imitation":
        outputs = _run_model(original, x)
        outputs += rng.gumbel(-np.euler_gamma, 1, outputs.shape)
        arrays["y"] = outputs.argmax(1) if task == "classification" else outputs[:, 0]
    np.savez(directory / "data.npz", allow_pickle=False, **arrays)
    return original, write_mlp_onnx(changed_network, directory / "candidate.onnx"), directory / "data.npz"


def _run_model(path: Path, x: Array) -> Array:
    session = open_session(path.read_bytes(), torch.get_num_threads())
    starts = range(0, len(x), _ROWS_PER_CALL)
    return np.concatenate([session.run(None, {"x": x[start : start + _ROWS_PER_CALL]})[0] for start in starts])


def measure_cpu_seconds(original: Path, candidate: Path, dataset: Path) -> tuple[float, float]:
    """Return the time to run both models on rows that are in memory, and that of `verify`, from the files."""
    x = np.load(dataset)["x"]
    start_time = time.process_time()
    _run_model(original, x)
    _run_model(candidate, x)
    model_seconds = time.process_time() - start_time
    start_time = time.process_time()
    assert swishpress.verify(original, candidate, dataset).verdict == "confirmed"
    return model_seconds, time.process_time() - start_time


def write_formats(dataset: Path) -> dict[str, Path]:
    """Write the rows of the NPZ file `dataset` in the other formats, to its directory. NPY has no labels."""
    directory = dataset.parent
    arrays = dict(np.load(dataset))
    table = pa.table({f"x{index}": column for index, column in enumerate(arrays["x"].T)} | {"y": arrays["y"]})
    np.save(directory / "data.npy", arrays["x"])
    pyarrow.parquet.write_table(table, directory / "data.parquet")
    pyarrow.csv.write_csv(table, directory / "data.csv")
    parts = directory / f"parts-{len(table)}"
    parts.mkdir(exist_ok=True)
    for start in range(0, len(table), _ROWS_PER_PART):
        pyarrow.parquet.write_table(table.slice(start, _ROWS_PER_PART), parts / f"part-{start:08}.parquet")
    return {
        "NPZ": dataset,
        "NPY": directory / "data.npy",
        "Parquet": directory / "data.parquet",
        "Parquet parts": parts,
        "CSV": directory / "data.csv",
    }


def measure_peak_rss(original: Path, candidate: Path, dataset: Path) -> tuple[int, int]:
    """Return the peak resident set size of a new process, in bytes, after its imports and after `verify`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_run_measured_verification, original, candidate, dataset).result()


def _run_measured_verification(original: Path, candidate: Path, dataset: Path) -> tuple[int, int]:
    def read_peak_rss() -> int:
        # `ru_maxrss` would include the parent's peak. Both count the resident pages of mapped files.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    torch.set_num_threads(1)
    imported_bytes = read_peak_rss()
    assert swishpress.verify(original, candidate, dataset).verdict == "confirmed"
    return imported_bytes, read_peak_rss()


def measure_confirmation_rate(
    directory: Path, scenario: str, row_count: int, trial_count: int, limit_fraction: float = 1.0
) -> float:
    """Return the fraction of random datasets that confirm a candidate whose true loss is `limit_fraction` of its limit.

    The original outputs -x[0]. The candidate's error is a rapid oscillation in x[1], on rows that another in x[2]
    selects. No slice can isolate those rows, so only the confidence bound stands between it and a confirmation.
    """
    error_fraction, has_labels = LIMIT_SCENARIOS[scenario]
    loss = limit_fraction * _TOLERANCE
    error_std = _LABEL_NOISE_STD * np.sqrt((1 + loss) ** 2 - 1) if has_labels else loss
    constants = {
        **{f"index{index}": [index] for index in range(3)},
        "zero": np.float32(0),
        "frequency": np.float32(1000),
        "threshold": np.float32(np.cos(np.pi * error_fraction)),
        "amplitude": np.float32(error_std * np.sqrt(2 / error_fraction)),
    }
    nodes = [
        "score = Gather<axis=1>(x, index0)",
        "phases = Mul(x, frequency)",
        "waves = Sin(phases)",
        "noise = Gather<axis=1>(waves, index1)",
        "draw = Gather<axis=1>(waves, index2)",
        "is_wrong = GreaterOrEqual(draw, threshold)",
        "weight = Where(is_wrong, amplitude, zero)",
        "error = Mul(noise, weight)",
    ]
    signature = "(float[n,3] x) => (float[n,1] y)"
    # The negation keeps the output from being an input plus an increment, which would be a second check.
    original = write_onnx_graph(directory / "original.onnx", signature, [*nodes, "y = Neg(score)"], constants)
    candidate = write_onnx_graph(directory / "candidate.onnx", signature, [*nodes, "y = Sub(error, score)"], constants)

    confirmed_count = 0
    for seed in range(trial_count):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((row_count, 3), np.float32)
        arrays = {"x": x, "y": rng.normal(-x[:, 0], _LABEL_NOISE_STD)} if has_labels else {"x": x}
        np.savez(directory / "data.npz", allow_pickle=False, **arrays)
        files = JobFiles(File.from_path(original), File.from_path(directory / "data.npz"))
        outcome = VerificationSession(files, swishpress.Options()).evaluate_candidate(File.from_path(candidate))
        confirmed_count += outcome.verdict == "confirmed"
    return confirmed_count / trial_count


def print_times(directory: Path) -> None:
    rows = []
    for widths, task in _WORKLOADS:
        model_seconds, seconds = measure_cpu_seconds(*write_workload(directory, widths, task, _ROW_COUNT))
        rows.append(["-".join(map(str, widths)), task, model_seconds, seconds, seconds / model_seconds])
    print(format_table(["widths", "task", "both models, s", "verify, s", "ratio"], rows), end="\n\n")


def print_memory(directory: Path) -> None:
    rows = []
    for row_count in _MEMORY_ROW_COUNTS:
        original, candidate, dataset = write_workload(directory, *_WORKLOADS[-1], row_count)
        for format_name, path in write_formats(dataset).items():
            megabytes = [byte_count // 10**6 for byte_count in measure_peak_rss(original, candidate, path)]
            rows.append([format_name, row_count, *megabytes])
    print(format_table(["format", "rows", "after imports, MB", "peak RSS, MB"], rows), end="\n\n")


def print_confirmation_rates(directory: Path) -> None:
    rows = [
        [scenario, measure_confirmation_rate(directory, scenario, 10_000, trial_count=300)]
        for scenario in LIMIT_SCENARIOS
    ]
    print(format_table(["candidate at its limit", "confirmed"], rows), end="\n\n")


def main() -> None:
    tables = {"time": print_times, "memory": print_memory, "confirmations": print_confirmation_rates}
    parser = argparse.ArgumentParser()
    parser.add_argument("tables", nargs="*", choices=list(tables))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory_name:
        for name in parser.parse_args().tables or tables:
            tables[name](Path(directory_name))


if __name__ == "__main__":
    main()
