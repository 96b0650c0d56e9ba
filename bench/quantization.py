"""Compare Swishpress with the one-call quantizers of onnxruntime and NNCF.

`swishpress.verify` scores each on unseen rows.
Usage: python -m bench.quantization TEXT SECONDS [NAME...], where each NAME is a key of `_BENCHMARKS`.
"""

import functools
import logging
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import swishpress
from bench import text
from bench.recommender import load_recommender_workload
from bench.text import TextWorkload
from swishpress.files import ModelFile
from swishpress.graph.loading import load_model
from swishpress.graph.signature import select_rows
from swishpress.reporting.text import format_table
from swishpress.targets.cpu import CpuTarget

_MODELS_DIRECTORY = Path(__file__).parent / ".models"
_BLOCK_SIZE = 32
# Evaluating a language model is slow, and each of these rows has 127 predictions.
_LANGUAGE_TEST_ROW_COUNT = 32


def apply_dynamic_quantizer(model: onnx.ModelProto, path: Path) -> None:
    # quantize_dynamic rejects the intermediate shapes that torch's exporter records in `value_info`.
    del model.graph.value_info[:]
    quantize_dynamic(model, path, weight_type=QuantType.QInt8)


def _convert_to_blockwise_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """The converter leaves the IR version as it is, and INT4 needs version 10."""
    model = onnx.version_converter.convert_version(model, 21)
    model.ir_version = max(model.ir_version, 10)
    return model


def apply_blockwise_quantizer(model: onnx.ModelProto, path: Path, bits: int) -> None:
    """The quantizer converts embedding tables only to 4 bits. It then declares opset 21, without converting."""
    model = _convert_to_blockwise_opset(model)
    operators = ("MatMul", "Gather") if bits == 4 else ("MatMul",)
    quantizer = MatMulNBitsQuantizer(model, bits, _BLOCK_SIZE, accuracy_level=4, op_types_to_quantize=operators)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def apply_nncf_compression(model: onnx.ModelProto, path: Path) -> None:
    """Tables and the last layer get 8 bits. At opset 21, NNCF's blockwise Gemm does not run in onnxruntime."""
    import nncf

    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    mode = nncf.CompressWeightsMode.INT4_SYM
    model = nncf.compress_weights(model, mode=mode, group_size=_BLOCK_SIZE)
    # NNCF writes MatMulNBits without importing its domain.
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)


_PEERS: Mapping[str, Callable[[onnx.ModelProto, Path], None]] = {
    "quantize_dynamic": apply_dynamic_quantizer,
    "blockwise, 8 bits": functools.partial(apply_blockwise_quantizer, bits=8),
    "blockwise, 4 bits": functools.partial(apply_blockwise_quantizer, bits=4),
    "NNCF, 4 bits": apply_nncf_compression,
}


@dataclass(frozen=True)
class Benchmark:
    """`limits` are options of both the job and `verify`, and `search_options` are the job's alone."""

    load_workload: Callable[[Path, Path], TextWorkload]
    search_options: Mapping[str, Any]
    limits: Mapping[str, Any] = field(default_factory=dict)
    test_row_count: int | None = None


_BENCHMARKS = {
    "smollm2-closest": Benchmark(
        text.load_smollm2_workload,
        {"goal": "closest", "max_bytes": 100_000_000, "max_opset": 21},
        {"tolerance": 0.15, "sequence_length": 1},
        _LANGUAGE_TEST_ROW_COUNT,
    ),
    "smollm2-fastest": Benchmark(
        text.load_smollm2_workload,
        {"goal": "fastest", "max_opset": 21},
        {"tolerance": 0.25, "sequence_length": 1},
        _LANGUAGE_TEST_ROW_COUNT,
    ),
    "distilbert": Benchmark(text.load_distilbert_workload, {"goal": "fastest"}, {"tolerance": 0.04}),
    "minilm": Benchmark(
        lambda text_directory, _: text.load_minilm_workload(text_directory),
        {"goal": "fastest", "max_bytes": 23_000_000},
        {"tolerance": 2, "limits": {"neighbours@10": 0.25}},
        test_row_count=400,
    ),
    "recommender": Benchmark(load_recommender_workload, {"goal": "closest", "max_bytes": 600_000}, {"tolerance": 0.01}),
}


def run_job(benchmark: Benchmark, workload: TextWorkload, time_budget: float, path: Path) -> None:
    options = {**benchmark.search_options, **benchmark.limits, "time_budget": time_budget}
    result = swishpress.compress(workload.model, workload.dataset, eval_dataset=workload.eval_dataset, **options)
    result.save(path)
    print(result.report.summary, flush=True)


def run_benchmark(benchmark: Benchmark, text_directory: Path, time_budget: float, directory: Path) -> None:
    workload = benchmark.load_workload(text_directory, _MODELS_DIRECTORY)
    test_rows = select_rows(workload.test_rows, slice(benchmark.test_row_count))
    tools: dict[str, Callable[[Path], None]] = {
        "Swishpress": functools.partial(run_job, benchmark, workload, time_budget)
    }
    for name, apply_quantizer in _PEERS.items():
        tools[name] = functools.partial(_run_peer, apply_quantizer, workload.model)

    records = {}
    files = {}
    for index, (name, write_model) in enumerate(tools.items()):
        path = directory / f"{index}.onnx"
        start_seconds = time.process_time()
        try:
            write_model(path)
            cpu_seconds = time.process_time() - start_seconds
            report = swishpress.verify(workload.model, path, test_rows, **benchmark.limits)
        except swishpress.SwishpressError as error:
            print(f"{name}: {error.detail}", flush=True)
            continue
        if not report.checks:
            print(f"{name}: {report.summary}", flush=True)
            continue
        files[name] = ModelFile.from_bytes(path.read_bytes())
        records[name] = [report.verdict, cpu_seconds, report.compressed.bytes / 1e6]
        changes = {check.metric: check.change for check in report.checks if check.where is None}
        print(f"{name}: changes {changes}", flush=True)
        print(f"{name}: {report.compressed.quality}, where the original has {report.original.quality}", flush=True)

    if not files:
        return
    # The calls alternate between the files, and none counts for more than its CPU time.
    signature = load_model(next(iter(files.values()))).signature
    target = CpuTarget(sequence_length=benchmark.limits.get("sequence_length"))
    rows = {spec.name: test_rows[spec.name] for spec in signature.inputs}
    seconds = np.median([target.measure_latency(list(files.values()), signature, rows, 1) for _ in range(3)], 0)
    table_rows = [
        [name, *record, 1000 * latency] for (name, record), latency in zip(records.items(), seconds, strict=True)
    ]
    print(format_table(["", "verdict", "CPU seconds", "MB", "ms at batch 1"], table_rows), flush=True)


def _run_peer(apply_quantizer: Callable[[onnx.ModelProto, Path], None], model_path: Path, path: Path) -> None:
    apply_quantizer(onnx.load(model_path), path)


def main(text_directory: Path, time_budget: float, names: list[str]) -> None:
    logging.disable(logging.WARNING)
    _MODELS_DIRECTORY.mkdir(exist_ok=True)
    for name in names or _BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            run_benchmark(_BENCHMARKS[name], text_directory, time_budget, Path(directory))


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
