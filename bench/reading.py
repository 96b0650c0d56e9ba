"""The time and peak memory to read small and large files of each dataset and model format. Linux only."""

import gzip
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import safetensors.torch
import torch
import xlsxwriter
from torch.jit._script import script

from bench.harness import read_memory_bytes
from bench.workloads import build_swish_mlp
from swishpress import Options
from swishpress.data.dataset import read_datasets
from swishpress.files import File
from swishpress.graph.loading import analyze_model
from swishpress.graph.protos import serialize_to_bytes
from swishpress.graph.signature import Array, InputSpec, Signature
from swishpress.importers.model_file import read_model
from swishpress.importers.tables import delimited, parquet, workbook  # noqa: F401  (loaded before the memory baseline)
from swishpress.reporting.text import format_table

_COLUMN_COUNT = 64
_MEGABYTE = 10**6
# A 1 GB workbook would exceed the reader's limit on uncompressed size.
_MAX_XLSX_MEGABYTES = 50


def _to_arrow_table(x: Array) -> pa.Table:
    return pa.table({f"f{index}": column for index, column in enumerate(x.T)})


def _write_gzip_csv(x: Array, path: Path) -> None:
    with gzip.open(path, "wb", compresslevel=1) as stream:
        pyarrow.csv.write_csv(_to_arrow_table(x), stream)


def _write_xlsx(x: Array, path: Path) -> None:
    with xlsxwriter.Workbook(path, {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        for row_index, row in enumerate(x):
            sheet.write_row(row_index, 0, row.tolist())


# Maps a file suffix to its writer and the approximate number of bytes per value.
_DATASET_FORMATS: dict[str, tuple[Callable[[Array, Path], object], float]] = {
    "npz": (lambda x, path: np.savez(path, x=x), 4),
    "npy": (lambda x, path: np.save(path, x), 4),
    "parquet": (lambda x, path: pyarrow.parquet.write_table(_to_arrow_table(x), path, use_dictionary=False), 4),
    "csv": (lambda x, path: pyarrow.csv.write_csv(_to_arrow_table(x), path), 10.6),
    "csv.gz": (_write_gzip_csv, 10.6),
    "xlsx": (_write_xlsx, 11.5),
}


def _read_file(path: Path) -> tuple[float, int]:
    """Return the seconds to read `path`, and the peak memory in bytes above the baseline. Call it in a new process."""
    baseline_bytes = read_memory_bytes("VmRSS")
    start_time = time.perf_counter()
    if path.stem == "model":
        analyze_model(read_model(File.from_path(path)).get_graph())
    else:
        signature = Signature((InputSpec("x", np.dtype("float32"), (_COLUMN_COUNT,)),), None)
        read_datasets(File.from_path(path), None, signature, Options())
    return time.perf_counter() - start_time, read_memory_bytes("VmHWM") - baseline_bytes


def _measure_file(path: Path, array_bytes: int) -> list[object]:
    """Return the table row for `path`, whose arrays take `array_bytes` in memory."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seconds, peak_bytes = pool.apply(_read_file, (path,))
    file_bytes = path.stat().st_size
    return [
        path.name,
        file_bytes // _MEGABYTE,
        array_bytes // _MEGABYTE,
        seconds,
        round(file_bytes / _MEGABYTE / seconds),
        peak_bytes // _MEGABYTE,
        peak_bytes / array_bytes,
    ]


def measure_dataset_formats(directory: Path) -> Iterator[list[object]]:
    for suffix, megabytes in itertools.product(_DATASET_FORMATS, (10, 1000)):
        write_file, bytes_per_value = _DATASET_FORMATS[suffix]
        if suffix == "xlsx":
            megabytes = min(megabytes, _MAX_XLSX_MEGABYTES)
        row_count = int(megabytes * _MEGABYTE / bytes_per_value / _COLUMN_COUNT)
        x = np.random.default_rng(0).random((row_count, _COLUMN_COUNT), np.float32)
        path = directory / f"data.{suffix}"
        write_file(x, path)
        yield _measure_file(path, x.nbytes)
        path.unlink()


def measure_model_formats(directory: Path) -> Iterator[list[object]]:
    for megabytes in (10, 500):
        # Nearly all the weights are in three square float32 matrices.
        width = int((megabytes * _MEGABYTE / 4 / 3) ** 0.5)
        network = build_swish_mlp(64, width, width, width, width, 1)
        state_dict = network.state_dict()
        torch.save(state_dict, directory / "model.pt")
        safetensors.torch.save_file(state_dict, directory / "model.safetensors")
        architectures = read_model(File.from_path(directory / "model.pt")).content
        assert isinstance(architectures, list)
        (directory / "model.onnx").write_bytes(serialize_to_bytes(architectures[0].build_graph("swish")))
        script(network).save(directory / "model.torchscript")
        weight_bytes = sum(tensor.nbytes for tensor in state_dict.values())
        for suffix in ("onnx", "pt", "safetensors", "torchscript"):
            yield _measure_file(directory / f"model.{suffix}", weight_bytes)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        rows = [*measure_dataset_formats(Path(directory)), *measure_model_formats(Path(directory))]
    print(format_table(["file", "MB", "arrays MB", "seconds", "MB/s", "peak MB", "peak/arrays"], rows))


if __name__ == "__main__":
    main()
