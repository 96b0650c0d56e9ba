"""Compare goal=closest with Torch-Pruning followed by INT8 quantization, at equal file size and CPU time.

The peer uses the largest hidden width whose INT8 file fits the budget. It runs with per-tensor and with per-channel
scales, and the better result counts. Debug metadata is stripped from its files, as it is from Swishpress's.

Usage: python -m bench.budgets DATA MODELS
"""

import bisect
import logging
import multiprocessing
import sys
import tempfile
from pathlib import Path

import onnx
import torch

import swishpress
from bench.frontier import load_workload
from bench.harness import ReferenceEvaluator
from bench.peers import export_to_onnx, prune_to_width, quantize_to_int8, train_with_distillation
from swishpress.graph.protos import from_proto
from swishpress.graph.serialization import serialize_model
from swishpress.reporting.text import format_table

BYTE_BUDGETS = {"letter-3x384": (6000, 12_000), "mnist-3x512": (10_000, 20_000), "go1": (20_000, 60_000)}
_TIME_BUDGET_SECONDS = 20


def _run_peer(name: str, data_directory: Path, models_directory: Path, max_bytes: int, per_channel: bool) -> bytes:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    workload = load_workload(name, data_directory, models_directory)

    def quantize_model(model: bytes) -> bytes:
        per_tensor_model, per_channel_model = quantize_to_int8(model)
        proto = onnx.load_model_from_string(per_channel_model if per_channel else per_tensor_model)
        return bytes(serialize_model(from_proto(proto), keep_debug_metadata=False))

    def compute_file_size(width: int) -> int:
        return len(quantize_model(export_to_onnx(prune_to_width(workload, width), workload)))

    widths = range(1, len(workload.network.state_dict()["0.bias"]))
    max_width = widths[bisect.bisect(widths, max_bytes, key=compute_file_size) - 1]
    return quantize_model(train_with_distillation(prune_to_width(workload, max_width), workload, _TIME_BUDGET_SECONDS))


def _benchmark_workload(name: str, data_directory: Path, models_directory: Path) -> list[list[object]]:
    """Return one table row for each byte budget of the workload `name`."""
    workload = load_workload(name, data_directory, models_directory)
    table_rows: list[list[object]] = []
    with tempfile.TemporaryDirectory() as temporary_path, multiprocessing.get_context("spawn").Pool(2) as pool:
        directory = Path(temporary_path)
        model_path, dataset_path = workload.save_files(directory)
        evaluator = ReferenceEvaluator(model_path.read_bytes(), workload.test_x, workload.get_labels(workload.test_y))
        for max_bytes in BYTE_BUDGETS[name]:
            peer_arguments = [
                (name, data_directory, models_directory, max_bytes, per_channel) for per_channel in (False, True)
            ]
            peer_model = min(pool.starmap(_run_peer, peer_arguments), key=evaluator.compute_quality_loss)
            result = swishpress.compress(
                model_path,
                dataset_path,
                eval_dataset=directory / "spare.npz",
                goal="closest",
                max_bytes=max_bytes,
                time_budget=_TIME_BUDGET_SECONDS,
            )
            table_rows.append(
                [
                    name,
                    max_bytes,
                    len(peer_model),
                    evaluator.compute_quality_loss(peer_model),
                    len(result.model),
                    evaluator.compute_quality_loss(result.model),
                    result.report.tolerance,
                    result.report.delivered.precision,
                ]
            )
            print(table_rows[-1], file=sys.stderr, flush=True)
    return table_rows


def main(data_directory: Path, models_directory: Path) -> None:
    table_rows = [row for name in BYTE_BUDGETS for row in _benchmark_workload(name, data_directory, models_directory)]
    header = [
        "model",
        "max_bytes",
        "peer bytes",
        "peer quality loss",
        "Swishpress bytes",
        "Swishpress quality loss",
        "tolerance confirmed",
        "precision",
    ]
    print(format_table(header, table_rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
