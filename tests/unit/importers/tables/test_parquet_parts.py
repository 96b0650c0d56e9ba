"""A directory or zip archive of Parquet parts is one table."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest

from swishpress import SwishpressError
from swishpress.files import write_directory_archive
from tests.helpers.tables import HEADER, X, Y, assert_sample_table, read_dataset, write_file, write_spark_directory

COLUMNS = dict(zip(HEADER, [*X.T, Y], strict=True))


def select_rows(start, stop, names=HEADER):
    return {name: COLUMNS[name][start:stop] for name in names}


def read_directory(directory, **options):
    return read_dataset(write_directory_archive(directory, directory.with_suffix(".zip")).path, **options)


def test_read_parquet_parts_with_spark_metadata_and_empty_part_gives_all_rows(tmp_path):
    reordered = select_rows(25, 40, HEADER[::-1]) | {"flag": X[25:, 2].astype(int)}
    parts = [("", select_rows(0, 0)), ("", select_rows(0, 25)), ("", reordered), ("_temporary/0", select_rows(0, 9))]
    directory = write_spark_directory(tmp_path / "table", parts)
    assert_sample_table(read_directory(directory))
    dataset = read_dataset(shutil.make_archive(tmp_path / "export", "zip", tmp_path, "table"))
    assert_sample_table(dataset)
    assert dataset.row_numbers.tolist() == list(range(1, 41))
    assert dataset.roles.notes == ["The table was read from 3 Parquet parts, sorted by path."]


def test_read_parquet_parts_partition_columns_are_decoded_and_not_fed(tmp_path):
    parts = [
        ("day=1/city=Den%20Haag%2FWest", select_rows(0, 10)),
        ("day=1/city=__HIVE_DEFAULT_PARTITION__", select_rows(10, 20)),
        ("day=2/city=Rome", select_rows(20, 40)),
    ]
    dataset = read_directory(write_spark_directory(tmp_path / "table", parts), segment=["city"])
    assert_sample_table(dataset)
    assert dataset.segments["city"].tolist() == ["Den Haag/West"] * 10 + [""] * 10 + ["Rome"] * 20
    assert "The partition columns 'day' were not used as inputs." in dataset.roles.notes


def test_read_parquet_parts_partitioned_by_label_has_row_order_of_pandas(tmp_path):
    frame = pd.DataFrame(COLUMNS).assign(label=np.arange(40) % 12)
    frame.to_parquet(tmp_path / "table", partition_cols=["label"])
    expected = pd.read_parquet(tmp_path / "table")
    dataset = read_directory(tmp_path / "table")
    np.testing.assert_array_equal(dataset.inputs["input"], expected[HEADER[:3]].to_numpy(np.float32))
    assert dataset.targets[:, 0].tolist() == expected["label"].tolist()


@pytest.mark.parametrize("widths", [[1.125], [1.125, 2]])
@pytest.mark.parametrize("task", [None, "imitation"])
def test_read_parquet_parts_partitioned_by_input_requires_features(tmp_path, widths, task):
    parts = [(f"width={width}", select_rows(0, 40, ["length", "flag", "label"])) for width in widths]
    directory = write_spark_directory(tmp_path / "table", parts)
    with pytest.raises(SwishpressError, match=r"dataset_mismatch.*columns 'width' are unknown.*in features"):
        read_directory(directory, task=task)
    inputs = read_directory(directory, features=HEADER[:3]).inputs["input"]
    np.testing.assert_array_equal(inputs[:, 1], np.repeat(widths, 40))


@pytest.mark.parametrize(
    ("parts", "other_file", "expected_message"),
    [
        ([("", COLUMNS), ("", select_rows(0, 9, HEADER[:3]))], None, "differ in the columns 'label'"),
        ([("train", COLUMNS), ("test", COLUMNS)], None, "must hold one table"),
        ([("day=1", COLUMNS), ("city=Rome", COLUMNS)], None, "must hold one table"),
        ([("", COLUMNS)], ("_delta_log/0.json", "{}"), "Delta Lake.*outdated rows"),
        ([("", COLUMNS)], ("part-1.csv", "1,2,3,4\n"), "must hold one table"),
        ([("", COLUMNS)], ("part-1.parquet", "PAR1\x15"), r"part 'part-1\.parquet' is truncated"),
        ([("", COLUMNS)], ("part-1.parquet", ""), r"part 'part-1\.parquet' is truncated"),
        ([("", select_rows(0, 0))] * 2, None, "has no rows"),
        ([("", COLUMNS), ("", select_rows(0, 2) | {"width": [1.0, None]})], None, "Row 42, column 'width' is empty"),
    ],
)
def test_read_parquet_parts_invalid_directory_names_cause(tmp_path, parts, other_file, expected_message):
    directory = write_spark_directory(tmp_path / "table", parts)
    if other_file:
        name, content = other_file
        (directory / name).parent.mkdir(exist_ok=True)
        write_file(directory, content, name)
    with pytest.raises(SwishpressError, match=f"invalid_dataset.*{expected_message}"):
        read_directory(directory)


def test_write_directory_archive_with_new_timestamps_has_same_hash(tmp_path):
    directory = write_spark_directory(tmp_path / "table", [("", COLUMNS)])
    first = write_directory_archive(directory, tmp_path / "first")
    os.utime(directory / "_SUCCESS", (10**9, 10**9))
    second = write_directory_archive(directory, tmp_path / "second")
    assert (second.name, second.sha256) == ("table.zip", first.sha256)
