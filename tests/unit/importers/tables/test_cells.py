"""Conversion of Arrow columns: empty cells, text and pandas extension types."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from swishpress import Options, SwishpressError
from swishpress.data.labels import read_labels
from swishpress.files import File
from swishpress.importers.tables.cells import ArrowBlock
from swishpress.importers.tables.data_file import open_table
from swishpress.importers.tables.number_format import NumberParser
from swishpress.importers.tables.parquet import write_parquet
from tests.helpers.tables import HEADER, X, Y, assert_sample_table, read_dataset, write_file

MONTHS = pd.period_range("2020-01", periods=40, freq="M")
BINS = pd.cut(Y * 100, [-1, 5, 30, 100])
NON_NUMERIC_COLUMNS = {
    "text": ["red", "blue"] * 20,
    "category": pd.Categorical(["red", "blue"] * 20),
    "bins": BINS,
    "period": MONTHS,
    "category of periods": pd.Categorical(MONTHS),
}


def write_sample_frame(directory, **replaced_columns):
    frame = pd.DataFrame(dict(zip(HEADER, [*X.T, Y], strict=True)) | replaced_columns)
    write_parquet(pa.table(frame), directory / "data")
    return directory / "data"


def test_read_numbers_empty_cell_is_nan(tmp_path):
    columns = {"number": [1.5, None, 2], "whole": [None, 1, 2], "flag": [True, False, None], "text": ["1", " ", None]}
    pq.write_table(pa.table(columns), tmp_path / "parquet")
    csv_path = write_file(tmp_path, "number,whole,flag,text\n1.5,,True,1\n,1,False, \n2,2,,NaN\n")
    expected = [[1.5, np.nan, 2], [np.nan, 1, 2], [1, 0, np.nan], [1, np.nan, np.nan]]
    for path in (tmp_path / "parquet", csv_path):
        with open_table(File.from_path(path), ()) as table:
            (block,) = table.read_blocks(list(columns))
        np.testing.assert_array_equal([block.read_numbers(name) for name in columns], expected)


@pytest.mark.parametrize("column_type", NON_NUMERIC_COLUMNS)
def test_read_dataset_non_numeric_column_is_rejected_only_as_input(tmp_path, column_type):
    column = NON_NUMERIC_COLUMNS[column_type]
    with pytest.raises(
        SwishpressError, match=r"olumn 'flag' holds .* encode text and categories as in training"
    ) as caught:
        read_dataset(write_sample_frame(tmp_path, flag=column))
    assert "ignore" not in caught.value.detail
    for options in ({"ignore": ["other"]}, {"group": "other"}, {"segment": ["other"]}):
        assert_sample_table(read_dataset(write_sample_frame(tmp_path, other=column), **options))


def test_read_numbers_period_type_in_field_metadata_is_rejected():
    schema = pa.schema([pa.field("month", pa.int64(), metadata={"ARROW:extension:name": "pandas.period"})])
    batch = pa.record_batch([[600, 601]], schema=schema)
    block = ArrowBlock.from_batch(batch, ["month"], np.arange(2), {"month": ()}, NumberParser())
    with pytest.raises(SwishpressError, match="holds period values"):
        block.read_numbers("month")


def test_read_labels_intervals_are_sorted_by_endpoints(tmp_path):
    labels = read_labels(read_dataset(write_sample_frame(tmp_path, label=BINS)), [3], Options())
    assert labels.values[:, 0].tolist() == BINS.codes.tolist()
    assert labels.classes == ["(-1, 5]", "(5, 30]", "(30, 100]"]
