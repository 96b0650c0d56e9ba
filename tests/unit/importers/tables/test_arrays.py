"""Reading NPZ and NPY files."""

import io

import numpy as np
import pytest

from swishpress import SwishpressError
from tests.helpers.configs import use_small_storage
from tests.helpers.tables import X, Y, assert_sample_table, build_zip, make_signature, read_dataset, write_file
from tests.helpers.workloads import save_npz


def test_read_npz_unused_arrays_are_ignored(tmp_path):
    path = save_npz(tmp_path, X=np.asfortranarray(X), Y=Y[:, None], seed=3, ids=np.arange(9))
    assert_sample_table(read_dataset(path))


def test_read_npy_matrix_is_reshaped_to_input(tmp_path):
    np.save(tmp_path / "data.npy", X)
    assert read_dataset(tmp_path / "data.npy", make_signature(image=(1, 3))).inputs["image"].shape == (40, 1, 3)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_read_npz_in_several_blocks_keeps_rows_aligned(monkeypatch, tmp_path, save, order):
    use_small_storage(monkeypatch, 256)
    save(tmp_path / "data.npz", x=np.array(X, ">f8", order=order), y=Y)
    dataset = read_dataset(tmp_path / "data.npz")
    assert_sample_table(dataset)
    assert dataset.row_numbers.tolist() == list(range(1, 41))


@pytest.mark.parametrize("values", [X, np.asfortranarray(X), np.rec.fromarrays(X.T, names=["a", "b", "c"])])
def test_read_npy_in_several_blocks_keeps_row_order(monkeypatch, tmp_path, values):
    use_small_storage(monkeypatch, 256)
    np.save(tmp_path / "data.npy", values)
    dataset = read_dataset(tmp_path / "data.npy", task="imitation")
    np.testing.assert_array_equal(dataset.inputs["input"], X.astype("f"))


@pytest.mark.parametrize(("row_count", "byte_count", "expected"), [(0, None, "has no rows"), (40, -24, "is truncated")])
@pytest.mark.parametrize("is_archive", [False, True])
def test_read_arrays_with_missing_rows_is_rejected(tmp_path, is_archive, row_count, byte_count, expected):
    buffer = io.BytesIO()
    np.save(buffer, X[:row_count])
    content = buffer.getvalue()[:byte_count]
    with pytest.raises(SwishpressError, match=expected):
        read_dataset(write_file(tmp_path, build_zip(content, "x.npy", ()) if is_archive else content))
