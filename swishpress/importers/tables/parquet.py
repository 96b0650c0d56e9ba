"""Read Parquet files, including list columns and the vector columns of Spark ML."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from swishpress.files import File
from swishpress.importers.tables.cells import Shapes, get_storage, is_list_type, iterate_blocks
from swishpress.importers.tables.layout import is_pandas_index
from swishpress.importers.tables.table import (
    MAX_COLUMNS,
    MAX_UNPACKED_BYTES,
    Table,
    count_block_rows,
    make_dataset_error,
    require_within_limit,
)

# The struct that stores Spark's VectorUDT. A dense vector has only `values`.
_SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]


def read_parquet(file: File) -> Table:
    shapes = read_shapes(file)
    if not shapes:
        raise make_dataset_error("The Parquet file has no rows.")
    return Table(
        shapes,
        lambda names: iterate_blocks(iterate_batches(file, {name: shapes[name] for name in names}), names, shapes),
    )


def read_shapes(file: File) -> Shapes:
    """Return the shape of each column in the first rows. A file without rows has no columns."""
    with _open_parquet(file) as parquet:
        require_within_limit("columns", len(parquet.schema_arrow), MAX_COLUMNS)
        first_batch = next(parquet.iter_batches(batch_size=16), None)
    if first_batch is None:
        return {}
    return {name: _infer_row_shape(first_batch[name]) for name in first_batch.schema.names if not is_pandas_index(name)}


def iterate_batches(file: File, shapes: Shapes) -> Iterator[pa.RecordBatch]:
    """Yield the columns that are the keys of `shapes`, with Spark's vectors converted to lists."""
    rows_per_block = count_block_rows(shapes.values())
    with _open_parquet(file) as parquet:
        for batch in parquet.iter_batches(batch_size=rows_per_block, columns=list(shapes)):
            for index, field in enumerate(batch.schema):
                if _is_spark_vector(field.type):
                    batch = batch.set_column(index, field.name, _convert_spark_vectors(batch[index]))
            yield batch


def write_parquet(table: pa.Table, path: Path) -> None:
    """Write `table` with dictionary columns decoded, because Parquet has no dictionaries of intervals or periods."""
    for index, column in enumerate(table.columns):
        if pa.types.is_dictionary(column.type):
            values = pa.chunked_array([chunk.dictionary_decode() for chunk in column.chunks], column.type.value_type)
            table = table.set_column(index, table.column_names[index], values)
    pq.write_table(table, path, use_dictionary=False)


def _open_parquet(file: File) -> pq.ParquetFile:
    # By default a whole row group is buffered, however small the blocks are.
    return pq.ParquetFile(file.path, pre_buffer=False, buffer_size=2**16)


def _infer_row_shape(column: pa.Array) -> tuple[int, ...]:
    column = get_storage(column).drop_null()
    if _is_spark_vector(column.type):
        column = _convert_spark_vectors(column[:1])
    if not is_list_type(column.type) or not len(column):
        return ()
    return (len(column[0]), *_infer_row_shape(column.flatten()))


def _is_spark_vector(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_struct(data_type)) and data_type.names == _SPARK_VECTOR_FIELDS


def _convert_spark_vectors(column: pa.StructArray) -> pa.Array:
    """Return dense and sparse vectors as lists of all their values. A null vector is a null list."""
    _, sizes, indices, values = column.flatten()
    value_counts = pc.list_value_length(values).fill_null(0).to_numpy()
    lengths = pc.coalesce(sizes, pa.array(value_counts)).to_numpy()
    offsets = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
    require_within_limit("bytes in one array", 8 * int(offsets[-1]), MAX_UNPACKED_BYTES)

    # For each stored value: its row, and its index in that row.
    row_indices = np.repeat(np.arange(len(column)), value_counts)
    value_indices = np.arange(len(row_indices)) - (value_counts.cumsum() - value_counts)[row_indices]
    value_indices[indices.is_valid().to_numpy(zero_copy_only=False)[row_indices]] = indices.flatten().to_numpy()
    if ((value_indices < 0) | (value_indices >= lengths[row_indices])).any():
        raise make_dataset_error("A sparse vector has an index outside its size. Write the table again.")
    dense_values = np.zeros(offsets[-1])
    dense_values[offsets[row_indices] + value_indices] = values.flatten().to_numpy()
    return pa.LargeListArray.from_arrays(offsets, dense_values, mask=column.is_null())
