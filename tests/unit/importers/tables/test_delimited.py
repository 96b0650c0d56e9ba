"""Each common variant of a CSV file gives the same arrays, or an error that names the cause."""

import gzip

import pytest

from swishpress import SwishpressError
from tests.helpers.tables import BODY, HEADER, assert_sample_table, format_csv, make_signature, read_dataset, write_file

CLEAN_CSV = format_csv([HEADER, *BODY])
EQUIVALENT_FILES = {
    "clean": CLEAN_CSV,
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "CRLF": format_csv([HEADER, *BODY], line_ending="\r\n"),
    "CR": format_csv([HEADER, *BODY], line_ending="\r"),
    "no last newline": CLEAN_CSV.rstrip(),
    "semicolons": format_csv([HEADER, *BODY], ";"),
    "semicolons and decimal commas": format_csv([HEADER, *BODY], ";").replace(".", ","),
    "tabs and decimal commas": format_csv([HEADER, *BODY], "\t").replace(".", ","),
    "quoted decimal commas": format_csv([[f'"{cell.replace(".", ",")}"' for cell in row] for row in [HEADER, *BODY]]),
    "tabs": format_csv([HEADER, *BODY], "\t"),
    "savetxt": "# " + format_csv([HEADER, *BODY], " "),
    "spaces after commas": format_csv([HEADER, *BODY], ", "),
    "trailing commas": format_csv([HEADER, *BODY], line_ending=",\n"),
    "title": "Measurements, March 2026\n\n" + CLEAN_CSV,
    "padded title": "Measurements,,,\n,,,\n" + CLEAN_CSV,
    "sep line": "sep=;\n" + format_csv([HEADER, *BODY], ";"),
    "empty rows": "\n" + format_csv([HEADER, [], *BODY[:9], [""] * 4, ["  "], *BODY[9:], [], []]),
    "index column": format_csv([["", *HEADER], *([str(index), *row] for index, row in enumerate(BODY))]),
    "index column saved twice": format_csv(
        [["", "Unnamed: 0", *HEADER], *([str(index), str(index), *row] for index, row in enumerate(BODY))]
    ),
    "footnote in the index column": format_csv(
        [["", *HEADER], *([str(index), *row] for index, row in enumerate(BODY)), ["Source: survey", "", "", "", ""]]
    ),
    "numbered columns": format_csv([["0", "1", "2", "label"], *BODY]),
    "label first": format_csv([[row[3], *row[:3]] for row in [HEADER, *BODY]]),
    "case and spaces": format_csv([[f" {name.upper()} " for name in HEADER], *BODY]),
    "booleans": format_csv([HEADER, *([*row[:2], str(row[2] == "1"), row[3]] for row in BODY)]),
}


def replace_cell(row_index, column_index, text):
    rows = [list(row) for row in BODY]
    rows[row_index][column_index] = text
    return rows


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_read_delimited_equivalent_variant_gives_same_arrays(tmp_path, variant, compress):
    assert_sample_table(read_dataset(write_file(tmp_path, compress(EQUIVALENT_FILES[variant].encode()))))


@pytest.mark.parametrize(
    "content",
    [format_csv(BODY), "\ufeff" + format_csv(BODY), format_csv(BODY, ";").replace(".", ",")],
    ids=["plain", "byte-order mark", "decimal commas"],
)
def test_read_delimited_without_header_names_columns_by_position(tmp_path, content):
    path = write_file(tmp_path, content)
    assert_sample_table(read_dataset(path, target="4"))
    with pytest.raises(SwishpressError, match="no header, so columns are named by position"):
        read_dataset(path)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (format_csv([HEADER, *replace_cell(5, 1, "")]), "Row 7, column 'width' is empty"),
        (format_csv([HEADER, *replace_cell(0, 0, "n/a")]), "Row 2, column 'length' holds 'n/a'. A number is needed"),
        (format_csv(replace_cell(0, 1, "")), "column '2' is empty|dataset has 4"),
        (
            format_csv([["Title"], [], HEADER, [], [" "], *replace_cell(5, 1, "NaN")]),
            "Row 11, column 'width' holds 'nan'",
        ),
        (format_csv([HEADER, *replace_cell(5, 1, '"1,234"')]), "Row 7, column 'width' holds '1,234'.*thousands"),
        (format_csv([HEADER, *replace_cell(5, 1, "1,234")]), "Row 7 has 5 cells.*thousands"),
        (format_csv([HEADER, *BODY], ";").replace(".", ",") + "1.234;1;1;1", "Row 42, column 'length' holds '1.234'"),
        (format_csv([HEADER, *BODY, BODY[0][:2]]), "Row 42 has 2 cells, and the table has 4"),
        (format_csv([["a", "a", "b", "label"], *BODY]), "More than one column is named 'a'"),
        (format_csv([row[1:] for row in [HEADER, *BODY]]), "takes 3 values.*has 2.*besides the label 'label'"),
        (format_csv([[*HEADER[:3], "price"], *BODY]), "Name the label in target"),
        (format_csv([HEADER]), "no rows"),
        ("", "no rows"),
    ],
    ids=lambda text: text[:30],
)
def test_read_delimited_invalid_file_names_cause(tmp_path, content, expected_message):
    with pytest.raises(SwishpressError, match=expected_message):
        read_dataset(write_file(tmp_path, content))


def test_read_delimited_several_blocks_keeps_row_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("swishpress.importers.tables.delimited._BLOCK_BYTES", 256)
    assert_sample_table(read_dataset(write_file(tmp_path, EQUIVALENT_FILES["empty rows"])))
    content = format_csv([HEADER, *BODY[:20], [" "], *replace_cell(38, 0, "x")[20:]])
    with pytest.raises(SwishpressError, match="Row 41, column 'length'"):
        read_dataset(write_file(tmp_path, content))


@pytest.mark.parametrize("label_columns", [["class"], []])
def test_read_delimited_wavelength_names_are_header(tmp_path, label_columns):
    rows = [[*row[:3], *row[:2], *["rose"] * len(label_columns)] for row in BODY]
    path = write_file(tmp_path, format_csv([["400", "402", "404", "406", "408", *label_columns], *rows]))
    assert len(read_dataset(path, make_signature(input=(5,)))) == 40
