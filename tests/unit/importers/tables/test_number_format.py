"""A number with separators is parsed correctly, or the error names its cell."""

import numpy as np
import pandas as pd
import pytest

from swishpress import SwishpressError
from tests.helpers.tables import X, format_csv, read_dataset, write_file, write_xlsx

DELIMITERS = [",", ";", "\t", "|", " "]
ROW_COUNT = 300
# The index of the changed row. It is past the rows from which the layout is detected.
LATE_INDEX = 250


def write_integer_table(directory, delimiter, changed_cells):
    """`changed_cells` maps (row index, column index) to text. The columns are x0, x1, x2 and y."""
    rows = np.random.default_rng(0).integers(100, 1000, (ROW_COUNT, 4)).astype(str).tolist()
    for (row_index, column_index), text in changed_cells.items():
        rows[row_index][column_index] = f'"{text}"' if delimiter in text else text
    return write_file(directory, format_csv([["x0", "x1", "x2", "y"], *rows], delimiter))


@pytest.mark.parametrize("cells", ["1,234.5;0.5", "1.234,5;0,5", "1\xa0234,5;0,5", "1'234.5;0.5"])
def test_parse_column_grouped_decimal_gives_right_value(tmp_path, cells):
    path = write_file(tmp_path, "x0;x1;x2\n" + f"{cells};7\n" * 3)
    assert read_dataset(path).inputs["input"][0].tolist() == [1234.5, 0.5, 7]


@pytest.mark.parametrize("delimiter", DELIMITERS)
@pytest.mark.parametrize("text", ["1 100", "1'100", "1\u2019100", "1\xa0100", "1\u202f100"])
def test_parse_column_unambiguous_separator_gives_right_value(tmp_path, delimiter, text):
    dataset = read_dataset(write_integer_table(tmp_path, delimiter, {(5, 0): text, (LATE_INDEX, 3): f"-{text}"}))
    assert (dataset.inputs["input"][5, 0], dataset.targets[LATE_INDEX, 0]) == (1100, -1100)


@pytest.mark.parametrize("delimiter", DELIMITERS)
@pytest.mark.parametrize("text", ["1,100", "1.100", "-12,345", "12.345"])
@pytest.mark.parametrize(
    ("row_index", "column_index", "name"), [(5, 0, "x0"), (LATE_INDEX, 1, "x1"), (LATE_INDEX, 3, "y")]
)
def test_read_dataset_ambiguous_separator_names_cell(tmp_path, delimiter, text, row_index, column_index, name):
    path = write_integer_table(tmp_path, delimiter, {(row_index, column_index): text})
    with pytest.raises(SwishpressError, match=f"Row {row_index + 2}, column '{name}' holds '{text}'.*thousands"):
        read_dataset(path)


@pytest.mark.parametrize("mark", [",", "."])
def test_read_dataset_decimal_in_other_column_confirms_mark_unless_zero_padded(tmp_path, mark):
    path = write_integer_table(tmp_path, ";", {(5, 0): f"1{mark}125", (7, 1): f"0{mark}5"})
    assert read_dataset(path).inputs["input"][5, 0] == 1.125
    path = write_integer_table(tmp_path, ";", {(5, 0): f"1{mark}100", (7, 1): f"0{mark}5"})
    with pytest.raises(SwishpressError, match=r"Row 7, column 'x0' .* could be 1100 or the decimal 1\.100"):
        read_dataset(path)


@pytest.mark.parametrize("mark", [",", "."])
def test_read_dataset_decimal_in_later_block_confirms_mark(tmp_path, monkeypatch, mark):
    monkeypatch.setattr("swishpress.importers.tables.delimited._BLOCK_BYTES", 256)
    path = write_integer_table(tmp_path, ";", {(5, 0): f"1{mark}250", (LATE_INDEX, 0): f"2{mark}5"})
    assert read_dataset(path).inputs["input"][[5, LATE_INDEX], 0].tolist() == [1.25, 2.5]


def test_read_dataset_three_decimals_everywhere_is_ambiguous_unless_comma_separated(tmp_path):
    rows = [["x0", "x1", "x2"], *([f"{value + 5:.3f}" for value in row] for row in X)]
    actual = read_dataset(write_file(tmp_path, format_csv(rows))).inputs["input"]
    np.testing.assert_allclose(actual, X + 5, atol=6e-4)
    with pytest.raises(SwishpressError, match=f"Row 2, column 'x0' holds '{rows[1][0]}'"):
        read_dataset(write_file(tmp_path, format_csv(rows, ";")))


def test_read_dataset_comma_separated_three_decimals_with_integer_columns_gives_decimals(tmp_path):
    dataset = read_dataset(write_file(tmp_path, "a,b,year,y\n1.100,0,2020,1.000\n12.345,2.500,2021,7.250\n"))
    np.testing.assert_array_equal(dataset.inputs["input"], np.float32([[1.1, 0, 2020], [12.345, 2.5, 2021]]))
    assert dataset.targets[:, 0].tolist() == [1, 7.25]


def test_read_dataset_ambiguous_text_in_workbook_or_parquet_names_cell(tmp_path):
    rows = np.random.default_rng(0).integers(100, 1000, (40, 3)).tolist()
    rows[5][0] = 1.125
    assert read_dataset(write_xlsx(tmp_path / "xlsx", [["x0", "x1", "x2"], *rows])).inputs["input"][5, 0] == 1.125
    rows[5][0] = "1.125"
    with pytest.raises(SwishpressError, match=r"Row 7, column 'x0' holds '1\.125'"):
        read_dataset(write_xlsx(tmp_path / "xlsx", [["x0", "x1", "x2"], *rows]))
    pd.DataFrame(rows).add_prefix("x").astype(str).to_parquet(tmp_path / "parquet")
    with pytest.raises(SwishpressError, match=r"Row 6, column 'x0' holds '1\.125'"):
        read_dataset(tmp_path / "parquet")
