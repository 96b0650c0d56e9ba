"""Reading Parquet files."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from swishpress import SwishpressError
from tests.helpers.tables import HEADER, X, Y, assert_sample_table, read_dataset


@pytest.mark.parametrize(
    "columns",
    [
        dict(zip(HEADER, [*X.T[:2], X[:, 2] > 0, Y], strict=True)) | {"__index_level_0__": np.arange(40)},
        {"y": Y, "features": X.tolist()},
        {"y": Y, "a": X[:, 0], "b": pa.array(X[:, 1:].tolist(), pa.list_(pa.float64(), 2))},
    ],
)
def test_read_parquet_scalar_and_list_columns_give_same_arrays(tmp_path, columns):
    pq.write_table(pa.table(columns), tmp_path / "data", row_group_size=7)
    assert_sample_table(read_dataset(tmp_path / "data"))


@pytest.mark.parametrize(
    ("cell", "expected_message"), [([1.0, None, 1.0], "is empty"), ([1.0], "needs 3 values"), (None, "is empty")]
)
def test_read_parquet_invalid_list_names_cell(tmp_path, cell, expected_message):
    pq.write_table(pa.table({"x": [*X[:4].tolist(), cell], "y": Y[:5]}), tmp_path / "data")
    with pytest.raises(SwishpressError, match=f"Row 5, column 'x' .*{expected_message}"):
        read_dataset(tmp_path / "data")


SPARK_VECTOR_TYPE = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def encode_spark_vector(row):
    """Store a row that has a zero as a sparse vector, as VectorAssembler may."""
    if row.all():
        return {"type": 1, "values": row.tolist()}
    return {"type": 0, "size": len(row), "indices": np.flatnonzero(row).tolist(), "values": row[row != 0].tolist()}


def test_read_parquet_dense_and_sparse_spark_vectors_give_all_values(tmp_path):
    rows = np.where(np.random.default_rng(0).random(X.shape) < 0.3, 0, X)
    vectors = pa.array(list(map(encode_spark_vector, rows)), SPARK_VECTOR_TYPE)
    pq.write_table(pa.table({"features": vectors, "label": Y}), tmp_path / "data", row_group_size=7)
    np.testing.assert_array_equal(read_dataset(tmp_path / "data").inputs["input"], rows.astype(np.float32))


@pytest.mark.parametrize(
    ("cell", "expected_message"),
    [
        (None, "Row 5, column 'features' is empty"),
        ({"type": 1, "values": [1.0]}, "Row 5, column 'features' .* needs 3 values"),
        ({"type": 0, "size": 3, "indices": [3], "values": [1.0]}, "index outside its size"),
    ],
)
def test_read_parquet_invalid_spark_vector_is_refused(tmp_path, cell, expected_message):
    vectors = pa.array([*map(encode_spark_vector, X[:4]), cell], SPARK_VECTOR_TYPE)
    pq.write_table(pa.table({"features": vectors, "label": Y[:5]}), tmp_path / "data")
    with pytest.raises(SwishpressError, match=expected_message):
        read_dataset(tmp_path / "data")
