import re
import tempfile
from pathlib import Path

import numpy as np
import pytest

from swishpress import Code, SwishpressError
from swishpress.data.storage import MappedArray, concatenate_chunks, iterate_chunks, spill_large_arrays
from tests.helpers.configs import use_small_storage

VALUES = np.random.default_rng(0).normal(size=(1000, 3)).astype("f")
ROWS = np.random.default_rng(1).integers(-1000, 1000, 300)


def build_mapped_array(values):
    with spill_large_arrays():
        array = concatenate_chunks(np.array_split(values, 7))
    assert isinstance(array, MappedArray)
    return array


def read_resident_file_bytes():
    sizes = re.findall(r"Rss(?:File|Shmem):\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * sum(map(int, sizes))


@pytest.mark.parametrize(
    "select",
    [
        lambda values: values[ROWS],
        lambda values: values[ROWS[:0]],
        lambda values: values[ROWS, :, None],
        lambda values: values[ROWS, ROWS % 3],
        lambda values: values[ROWS.reshape(2, -1)],
        lambda values: values[values[:, 0] > 0],
        lambda values: values[5::77],
        lambda values: values[:900][::-1][:20],
        lambda values: values[:, ::2][ROWS],
        lambda values: values.T[1][ROWS],
        lambda values: values.astype(float)[ROWS],
        lambda values: (values * 2).max(),
    ],
)
def test_mapped_array_indexing_equals_numpy(monkeypatch, select):
    use_small_storage(monkeypatch, 1024)
    result = select(build_mapped_array(VALUES))
    np.testing.assert_array_equal(result, select(VALUES), strict=True)
    assert np.isscalar(result) == np.isscalar(select(VALUES))


def test_mapped_array_with_index_out_of_range_raises(monkeypatch):
    use_small_storage(monkeypatch, 1024)
    with pytest.raises(IndexError):
        build_mapped_array(VALUES)[np.array([0, 1000])]


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs procfs")
def test_mapped_array_after_reading_rows_has_no_resident_pages():
    array = build_mapped_array(np.ones((2**16, 128)))
    rows = np.random.default_rng(0).permutation(len(array))[:4096]
    initial_bytes = read_resident_file_bytes()
    assert array[rows].sum() == 4096 * 128
    assert sum(chunk.sum() for (chunk,) in iterate_chunks(array)) == array.size
    assert read_resident_file_bytes() - initial_bytes < array.nbytes / 8
    # A whole-array operation shows that the measurement sees the file.
    assert array.sum() == array.size
    assert read_resident_file_bytes() - initial_bytes > array.nbytes / 2


def test_concatenate_chunks_outside_context_returns_writable_array_in_memory(monkeypatch):
    use_small_storage(monkeypatch, 1024)
    array = concatenate_chunks(np.array_split(VALUES, 7))
    assert type(array) is np.ndarray
    assert array.flags.writeable
    np.testing.assert_array_equal(array, VALUES, strict=True)


@pytest.mark.parametrize(
    "chunks",
    [
        [np.array(["a"] * 500), np.array(["longer"]), np.array(["b"])],
        [np.arange(500), np.array([0.5])],
        [np.arange(500.0), np.array(["n/a"])],
        [np.arange(500), np.array([None])],
        [np.arange(500).astype(">i4"), np.zeros(0, ">i4")],
        [np.arange(500).astype("datetime64[D]")],
    ],
)
def test_concatenate_chunks_with_different_dtypes_equals_numpy(monkeypatch, chunks):
    use_small_storage(monkeypatch, 1024)
    with spill_large_arrays():
        np.testing.assert_array_equal(concatenate_chunks(chunks), np.concatenate(chunks), strict=True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("row_count", [100, 1000])
def test_concatenate_chunks_with_full_disk_names_temporary_directory(monkeypatch, row_count):
    use_small_storage(monkeypatch, 1024)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("wb"))  # noqa: SIM115
    with pytest.raises(SwishpressError, match="temporary directory has no space") as caught:
        build_mapped_array(VALUES[:row_count])
    assert caught.value.code == Code.STORAGE_FULL
