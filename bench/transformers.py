"""Compare Swishpress with its peers that prune a language model, on test rows that no tool receives.

Usage: python -m bench.transformers TEXT SECONDS [NAME...], where each NAME is a key of `_BENCHMARKS`.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from bench import text
from bench.language_peers import apply_torch_pruning, apply_whitened_svd
from bench.text import TextWorkload
from swishpress import Report
from swishpress.graph.signature import Array, Inputs
from swishpress.reporting.text import format_table

_MODELS_DIRECTORY = Path(__file__).parent / ".models"


def run_compress_command(workload: TextWorkload, directory: Path, *flags: object) -> Path:
    """Run `swishpress compress` with `flags`, print its resource usage, and return the output path.

    The job runs in a subprocess, so that its peak memory excludes the benchmark's. A failed job writes no model.
    """
    output_path = directory / "compressed.onnx"
    report_path = _MODELS_DIRECTORY / f"{workload.name}.json"
    command = [sys.executable, "-m", "swishpress", "compress", workload.model, "-o", output_path]
    for option, arrays in (("dataset", workload.dataset), ("eval-dataset", workload.eval_dataset)):
        if arrays:
            dataset_path = directory / f"{option}.npz"
            np.savez(dataset_path, allow_pickle=False, **arrays)
            command += [f"--{option}", dataset_path]
    with subprocess.Popen(list(map(str, [*command, "--report", report_path, *flags]))) as process:
        _, _, usage = os.wait4(process.pid, 0)
    report = Report.model_validate_json(report_path.read_text())
    measurements = {
        "seconds": sum(report.seconds.values()),
        "CPU seconds": usage.ru_utime + usage.ru_stime,
        "peak MB": usage.ru_maxrss / 1000,
        "weights MB": report.original.bytes / 1e6,
    }
    print(json.dumps(measurements))
    return output_path


def _create_predictor(model_path: Path) -> Callable[[Inputs], Array]:
    session = onnxruntime.InferenceSession(model_path)
    input_names = [model_input.name for model_input in session.get_inputs()]
    return lambda rows: session.run(None, {name: rows[name] for name in input_names})[0]


@torch.no_grad()
def _print_language_metrics(tool_name: str, workload: TextWorkload, compute_logits: Callable[[Tensor], Tensor]) -> None:
    original = text.load_language_model()
    sequences = torch.from_numpy(workload.test_rows["input_ids"])
    totals = torch.zeros(3)
    for token_ids in sequences.split(1):
        next_token_ids = token_ids[0, 1:]
        original_log_probs = original(token_ids).logits[0, :-1].log_softmax(1)
        log_probs = compute_logits(token_ids)[0, :-1].log_softmax(1)
        totals += torch.stack(
            [
                nll_loss(original_log_probs, next_token_ids),
                nll_loss(log_probs, next_token_ids),
                (original_log_probs.exp() * (original_log_probs - log_probs)).sum(1).mean(),
            ]
        )
    original_loss, loss, kl_divergence = (totals / len(sequences)).tolist()
    header = ["", "original's perplexity", "perplexity", "increase in log perplexity", "KL divergence"]
    table_row = [tool_name, float(np.exp(original_loss)), float(np.exp(loss)), loss - original_loss, kl_divergence]
    print(format_table(header, [table_row]))


def benchmark_smollm2(directory: Path, data_directory: Path, time_budget: float) -> None:
    workload = text.load_smollm2_workload(data_directory, _MODELS_DIRECTORY)
    flags = ("--goal=closest", "--max-multiplications=108000000", "--time-budget", time_budget)
    predict = _create_predictor(run_compress_command(workload, directory, *flags))
    _print_language_metrics(
        "Swishpress", workload, lambda token_ids: torch.from_numpy(predict({"input_ids": token_ids.numpy()}))
    )


def _benchmark_language_peer(
    tool_name: str, data_directory: Path, apply_compression: Callable[[torch.nn.Module, Tensor], None]
) -> None:
    workload = text.load_smollm2_workload(data_directory, _MODELS_DIRECTORY)
    module = text.load_language_model()
    sequences = torch.from_numpy(workload.dataset["input_ids"])
    apply_compression(module, sequences[np.random.default_rng(1).permutation(len(sequences))])
    _print_language_metrics(tool_name, workload, lambda token_ids: module(token_ids).logits)


def benchmark_whitened_svd(directory: Path, data_directory: Path, time_budget: float) -> None:
    _benchmark_language_peer("whitened SVD", data_directory, apply_whitened_svd)


def benchmark_torch_pruning(directory: Path, data_directory: Path, time_budget: float) -> None:
    _benchmark_language_peer(
        "Torch-Pruning", data_directory, lambda module, sequences: apply_torch_pruning(module, sequences, time_budget)
    )


_BENCHMARKS = {
    "smollm2": benchmark_smollm2,
    "svd": benchmark_whitened_svd,
    "pruning": benchmark_torch_pruning,
}


def main(data_directory: Path, time_budget: float, names: list[str]) -> None:
    logging.disable(logging.WARNING)
    _MODELS_DIRECTORY.mkdir(exist_ok=True)
    for name in names or _BENCHMARKS:
        with tempfile.TemporaryDirectory() as temporary_path:
            _BENCHMARKS[name](Path(temporary_path), data_directory, time_budget)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
