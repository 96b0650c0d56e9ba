"""Operations on all rows of an array that hold only a chunk of them in memory. See `swishpress.data.storage`."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from swishpress.data import storage
from swishpress.data.storage import concatenate_chunks, count_chunk_rows, iterate_chunks
from swishpress.graph.signature import Array


def map_chunks(function: Callable[..., Array], *arrays: Array) -> Array:
    """Return `function(*arrays)`, for a `function` that treats each row independently."""
    return concatenate_chunks(itertools.starmap(function, iterate_chunks(*arrays)))


def stack_columns(columns: Sequence[Array]) -> Array:
    return map_chunks(lambda *chunks: np.column_stack(chunks), *columns)


def is_true_for_all(predicate: Callable[[Array], Array], values: Array) -> bool:
    return all(predicate(chunk).all() for (chunk,) in iterate_chunks(values))


def is_integral(values: Array) -> bool:
    return is_true_for_all(lambda chunk: chunk == chunk.round(), values)


def find_first_row(predicate: Callable[[Array], Array], values: Array) -> int | None:
    offset = 0
    for (chunk,) in iterate_chunks(values):
        is_match = predicate(chunk)
        if is_match.any():
            return offset + int(is_match.argmax())
        offset += len(chunk)
    return None


def create_range(row_count: int) -> Array:
    chunk_size = count_chunk_rows()
    starts = range(0, max(1, row_count), chunk_size)
    return concatenate_chunks(np.arange(start, min(start + chunk_size, row_count)) for start in starts)


def count_classes(classes: Array, class_count: int) -> Array:
    """Map the class indices [rows, columns] to counts [columns, class_count]."""
    counts = np.zeros((classes.shape[1], class_count), int)
    for (chunk,) in iterate_chunks(classes):
        counts += [np.bincount(column, minlength=class_count) for column in chunk.T]
    return counts


def _to_sortable(values: Array) -> Array:
    return values.astype(str) if values.dtype == object else values


def count_values(values: Array, max_count: float = math.inf) -> tuple[Array, Array]:
    """Return the sorted distinct `values` and the count of each. Python objects are compared as text.

    The search stops, with an incomplete result, once it has more than `max_count` distinct values.
    """
    parts: list[tuple[Array, Array]] = []
    for (chunk,) in iterate_chunks(values):
        parts.append(np.unique(_to_sortable(chunk), return_counts=True))
        # Merging only when the later parts are as large as the first keeps the total time near linear.
        if sum(len(distinct) for distinct, _ in parts) >= min(2 * len(parts[0][0]), max_count):
            parts = [_merge_counts(parts)]
            if len(parts[0][0]) > max_count:
                break
    return _merge_counts(parts)


def _merge_counts(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    if len(parts) == 1:
        return parts[0]
    values, counts = map(np.concatenate, zip(*parts, strict=True))
    distinct, indices = np.unique(values, return_inverse=True)
    return distinct, np.bincount(indices, counts).astype(int)


def has_more_values(values: Array, max_count: int) -> bool:
    """Return whether there are more than `max_count` distinct `values`."""
    return len(count_values(values, max_count)[0]) > max_count


def replace_values(values: Array, distinct: Array, replacements: Array) -> Array:
    """Replace each of `values` with the entry of `replacements` at its index in `distinct`, from `count_values`."""
    return map_chunks(lambda chunk: replacements[np.searchsorted(distinct, _to_sortable(chunk))], values)


def sort_by_key(values: Array, keys: Array, key_count: int) -> tuple[Array, Array]:
    """Return `values` in the stable order of `keys`, which are below `key_count`, and the count of each key."""
    key_type = np.min_scalar_type(key_count)
    counts_by_chunk = []

    def sort_chunk(chunk: Array, chunk_keys: Array) -> Array:
        counts_by_chunk.append(np.bincount(chunk_keys, minlength=key_count))
        return chunk[np.argsort(chunk_keys.astype(key_type), kind="stable")]

    runs = map_chunks(sort_chunk, values, keys)
    # [chunks, keys]: the length and the end of each run of equal keys.
    counts = np.array(counts_by_chunk)
    stops = counts.cumsum().reshape(counts.shape)
    if len(counts) == 1:
        return runs, counts[0]
    merged_runs = (runs[stop - count : stop] for count, stop in zip(counts.T.flat, stops.T.flat, strict=True) if count)
    return concatenate_chunks(merged_runs), counts.sum(0)


def iterate_groups(values: Array, keys: Array, key_count: int) -> Iterator[Array]:
    """Yield the `values` of each key below `key_count`, in their original order."""
    sorted_values, counts = sort_by_key(values, keys, key_count)
    for count, stop in zip(counts, counts.cumsum(), strict=True):
        yield sorted_values[stop - count : stop]


def _iterate_partitions(values: Array, get_keys: Callable[[Array, int], Array]) -> Iterator[Array]:
    """Yield writable parts of `values` that fit in memory. `get_keys(chunk, count)` spreads rows evenly over them."""
    partition_count = math.ceil(values.nbytes / storage.CONFIG.max_resident_bytes)
    if partition_count <= 1:
        yield np.array(values)
        return
    keys = map_chunks(lambda chunk: get_keys(chunk, partition_count), values)
    for partition in iterate_groups(values, keys, partition_count):
        yield np.concatenate([chunk for (chunk,) in iterate_chunks(partition)])


def create_permutation(row_count: int, rng: np.random.Generator) -> Array:
    """Return the indices below `row_count` in uniformly random order: each random partition is shuffled."""
    partitions = _iterate_partitions(create_range(row_count), lambda chunk, count: rng.integers(count, size=len(chunk)))
    return concatenate_chunks(map(rng.permutation, partitions))


def reduce_ids(ids: Array, bucket_count: int) -> Array:
    """Map integer `ids` evenly to buckets, even if they are hashes with equal low bits. Small ids keep their order."""
    return np.asarray(ids % np.int64(2**31 - 1) % bucket_count).astype(int)


def count_distinct_ids(ids: Array) -> int:
    """Return the number of distinct integers in `ids`, which may be as many as the rows."""

    def remove_duplicates(chunk: Array) -> Array:
        chunk = np.sort(chunk)
        return np.delete(chunk, np.flatnonzero(chunk[1:] == chunk[:-1]))

    # Removing each chunk's duplicates first keeps a frequent id from filling its partition.
    partitions = _iterate_partitions(map_chunks(remove_duplicates, ids), reduce_ids)
    return sum(len(remove_duplicates(partition)) for partition in partitions)
