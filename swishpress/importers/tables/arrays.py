"""Read NPZ and NPY files in blocks. Pickled arrays are never loaded."""

import math
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from swishpress.api.errors import format_names
from swishpress.files import File
from swishpress.graph.signature import Array
from swishpress.importers.tables.archive import extract_member
from swishpress.importers.tables.table import (
    MAX_UNPACKED_BYTES,
    Block,
    Table,
    count_block_rows,
    make_dataset_error,
    require_within_limit,
)


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_column_major: bool
    dtype: np.dtype


def read_npz(file: File) -> Table:
    headers = {}
    with zipfile.ZipFile(file.path) as archive:
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as stream:
                    headers[member.removesuffix(".npy")] = _read_header(stream)
    # A zero-dimensional array, such as a seed, is not a column.
    shapes = {name: header.shape[1:] for name, header in headers.items() if header.shape}

    def read_blocks(names: list[str]) -> Iterator[Block]:
        for name in names:
            _validate_header(name, headers[name])
        if len({headers[name].shape[0] for name in names}) > 1:
            row_counts = ", ".join(f"{format_names([name])} has {headers[name].shape[0]}" for name in names[:8])
            raise make_dataset_error(f"The arrays differ in row count: {row_counts}. Save one entry per row in each.")
        block_size = count_block_rows(shapes[name] for name in names)
        with zipfile.ZipFile(file.path) as archive:
            readers = [_iterate_member_rows(archive, archive.getinfo(f"{name}.npy"), block_size) for name in names]
            yield from _build_blocks(dict(zip(names, arrays, strict=True)) for arrays in zip(*readers, strict=True))

    return Table(shapes, read_blocks)


def read_npy(file: File) -> Table:
    with file.path.open("rb") as stream:
        _validate_header("x", _read_header(stream))
    shapes = {name: column.shape[1:] for name, column in _split_fields(_map_array(file.path)).items()}
    block_size = count_block_rows(shapes.values())
    return Table(shapes, lambda _: _build_blocks(map(_split_fields, _iterate_file_rows(file.path, block_size))))


def _split_fields(array: Array) -> dict[str, Array]:
    return {name: array[name] for name in array.dtype.names} if array.dtype.names else {"x": array}


def _map_array(path: Path) -> Array:
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def _iterate_file_rows(path: Path, block_size: int) -> Iterator[Array]:
    """The file is mapped again for each block, so that the earlier blocks do not stay resident."""
    for start in range(0, len(_map_array(path)), block_size):
        yield _map_array(path)[start : start + block_size].copy()


def _iterate_member_rows(archive: zipfile.ZipFile, member: zipfile.ZipInfo, block_size: int) -> Iterator[Array]:
    with archive.open(member) as stream:
        (row_count, *row_shape), is_column_major, dtype = _read_header(stream)
        if is_column_major:
            # The values of a row are far apart, and a compressed stream cannot seek.
            with extract_member(archive, member) as file:
                yield from _iterate_file_rows(file.path, block_size)
            return
        for start in range(0, row_count, block_size):
            shape = (min(block_size, row_count - start), *row_shape)
            yield np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def _build_blocks(blocks: Iterable[dict[str, Array]]) -> Iterator[Block]:
    first_row_number = 1
    for columns in blocks:
        row_count = len(next(iter(columns.values())))
        yield Block(columns, first_row_number + np.arange(row_count))
        first_row_number += row_count


def _read_header(stream: IO[bytes]) -> _Header:
    """Read the header of the NPY array in `stream`, and leave `stream` at its data."""
    major_version, _ = np.lib.format.read_magic(stream)
    read_header = np.lib.format.read_array_header_1_0 if major_version == 1 else np.lib.format.read_array_header_2_0
    return _Header(*read_header(stream))


def _validate_header(name: str, header: _Header) -> None:
    if header.dtype.hasobject:
        raise make_dataset_error(
            f"The array {format_names([name])} holds pickled Python objects, which are never loaded. "
            "Save it with .astype('float32'), or .astype(str) for text labels."
        )
    if not header.shape:
        raise make_dataset_error(f"The array {format_names([name])} is a scalar. Save one entry per row.")
    require_within_limit("bytes in one array", math.prod(header.shape) * header.dtype.itemsize, MAX_UNPACKED_BYTES)
