"""Arrays with an entry for each dataset row, which are kept in temporary files if they are large.

Such an array is still a NumPy array, so any operation on it is correct. Its memory stays bounded under indexing by
rows and under the functions of `swishpress.data.chunks`. Other operations make the whole file resident.
"""

import contextlib
import contextvars
import math
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from swishpress.graph.signature import Array
from swishpress.importers.tables.table import translate_disk_full


@dataclass(frozen=True)
class StorageConfig:
    # A larger array is written to a file. It is also the length of the region of a file that is resident at one time.
    max_resident_bytes: int = 2**23
    # The size of the chunks in which an array is processed.
    chunk_bytes: int = 2**21


CONFIG = StorageConfig()

_is_spilling_enabled = contextvars.ContextVar("is_spilling_enabled", default=False)


@contextlib.contextmanager
def spill_large_arrays() -> Iterator[None]:
    """Within this context, an `ArrayBuilder` writes a large array to a file. The array outlives the context."""
    token = _is_spilling_enabled.set(True)
    try:
        yield
    finally:
        _is_spilling_enabled.reset(token)


def count_chunk_rows(*arrays: Array) -> int:
    row_bytes = sum(array.itemsize * math.prod(array.shape[1:]) for array in arrays)
    # The results of a function on a row of one byte may be wider.
    return max(1, CONFIG.chunk_bytes // max(row_bytes, np.dtype(np.float64).itemsize))


class MappedArray(np.ndarray[Any, Any]):
    """A read-only view of a file. Indexing by row indices, or by a small slice, returns a copy in memory."""

    _mapping: mmap.mmap | None

    @classmethod
    def from_file(cls, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> "MappedArray":
        """The array remains valid after `stream` is closed."""
        stream.flush()
        mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        array = cls(shape, dtype, mapping)
        array._mapping = mapping
        return array

    def __array_finalize__(self, source: Any) -> None:
        is_view = isinstance(source, MappedArray) and np.may_share_memory(self, source)
        self._mapping = source._mapping if is_view else None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __getitem__(self, key: Any) -> Any:
        if self._mapping is None:
            return np.asarray(self)[key]
        rows, *other_keys = key if isinstance(key, tuple) and key else (key,)
        is_index_array = isinstance(rows, np.ndarray) and rows.ndim == 1 and rows.dtype.kind in "iu"
        if is_index_array and all(isinstance(other_key, slice | None) for other_key in other_keys):
            return self._gather_rows(np.asarray(rows))[:, *other_keys]
        result = super().__getitem__(key)
        if isinstance(key, slice) and len(result) <= count_chunk_rows(self):
            return result._copy_rows()
        return result

    @property
    def _rows_per_window(self) -> int:
        return max(1, CONFIG.max_resident_bytes // max(1, abs(self.strides[0])))

    def _copy_rows(self) -> Array:
        source = np.asarray(self)
        result = np.empty(self.shape, self.dtype)
        for start in range(0, len(self), self._rows_per_window):
            window = slice(start, start + self._rows_per_window)
            result[window] = source[window]
            self._release_pages()
        return result

    def _gather_rows(self, rows: Array) -> Array:
        """Read `rows` one window of the file at a time."""
        source = np.asarray(self)
        # NumPy sorts 16-bit keys in linear time. An overflow only merges two windows.
        window_ids = (rows // self._rows_per_window).astype(np.uint16)
        order = np.argsort(window_ids, kind="stable")
        parts = []
        for window_rows in np.split(rows[order], np.flatnonzero(np.diff(window_ids[order])) + 1):
            # `take` is faster than indexing, but would first copy the whole of a strided array.
            parts.append(source.take(window_rows, 0) if source.flags.c_contiguous else source[window_rows])
            self._release_pages()
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(order))
        return np.concatenate(parts).take(inverse_order, 0)

    def _release_pages(self) -> None:
        """The pages leave this process, and remain in the operating system's cache."""
        assert self._mapping is not None
        self._mapping.madvise(mmap.MADV_DONTNEED)


def iterate_chunks(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """Yield the same consecutive rows of each array. Arrays without rows yield one empty chunk."""
    chunk_size = count_chunk_rows(*arrays)
    for start in range(0, max(1, len(arrays[0])), chunk_size):
        yield tuple(array[start : start + chunk_size] for array in arrays)


class ArrayBuilder:
    """Concatenates chunks of rows without holding a second copy. Python objects are never written to a file."""

    def __init__(self) -> None:
        self._clear_rows()

    def _clear_rows(self) -> None:
        self._buffer = bytearray()
        self._stream: IO[bytes] | None = None
        self._object_chunks: list[Array] = []
        self._row_count = 0
        # An array without rows that has the result's dtype and row shape.
        self._template: Array | None = None

    def append_rows(self, rows: Array) -> None:
        if self._template is None:
            self._template = rows[:0].copy()
        dtype = np.result_type(self._template, rows)
        if dtype != self._template.dtype:
            self._promote_dtype(dtype)
        self._row_count += len(rows)
        if dtype.hasobject:
            self._object_chunks.append(rows.astype(dtype))
        else:
            self._write_bytes(np.ascontiguousarray(rows, dtype).reshape(-1).view(np.uint8).data)

    def build_array(self) -> Array:
        """Return the rows, of which at least one chunk must have been appended, and reset the builder."""
        assert self._template is not None
        dtype = self._template.dtype
        shape = (self._row_count, *self._template.shape[1:])
        array: Array
        if dtype.hasobject:
            array = np.concatenate(self._object_chunks)
        elif self._stream:
            with translate_disk_full(), self._stream:
                array = MappedArray.from_file(self._stream, shape, dtype)
        else:
            array = np.ndarray(shape, dtype, self._buffer)
        self._clear_rows()
        return array

    def close(self) -> None:
        """Delete the file of an array that was not built."""
        if self._stream:
            # Closing writes the stream's buffer, which fails again if the disk is full.
            with translate_disk_full():
                self._stream.close()

    def _promote_dtype(self, dtype: np.dtype[Any]) -> None:
        """Rewrite the earlier rows, as when a later chunk has longer text or has text among numbers."""
        for (rows,) in iterate_chunks(self.build_array()):
            self.append_rows(rows.astype(dtype))

    def _write_bytes(self, content: memoryview) -> None:
        is_large = len(self._buffer) + len(content) > CONFIG.max_resident_bytes
        with translate_disk_full():
            if self._stream is None and is_large and _is_spilling_enabled.get():
                self._stream = tempfile.TemporaryFile(prefix="swishpress-")  # noqa: SIM115
                self._stream.write(self._buffer)
                self._buffer = bytearray()
            if self._stream:
                self._stream.write(content)
            else:
                self._buffer += content


def concatenate_chunks(chunks: Iterable[Array]) -> Array:
    with contextlib.closing(ArrayBuilder()) as builder:
        for chunk in chunks:
            builder.append_rows(chunk)
        return builder.build_array()
