"""Reading JSON Lines files."""

import gzip
import json

import numpy as np
import pytest

from swishpress import SwishpressError
from tests.helpers.tables import (
    BODY,
    HEADER,
    X,
    Y,
    assert_sample_table,
    build_zip,
    format_csv,
    read_dataset,
    write_file,
)

RECORDS = [dict(zip(HEADER, row, strict=True)) for row in np.column_stack([X, Y]).tolist()]
LIST_RECORDS = [{"features": x, "y": y} for x, y in zip(X.tolist(), Y.tolist(), strict=True)]


def format_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    "content",
    [
        format_lines(RECORDS),
        "\ufeff\r\n" + format_lines(RECORDS).replace("\n", "\r\n\r\n").strip(),
        format_lines(RECORDS).encode("utf-16"),
        gzip.compress(format_lines(RECORDS).encode()),
        build_zip(format_lines(RECORDS), "export/data.jsonl"),
        format_lines(LIST_RECORDS),
        format_lines(dict(reversed(record.items())) if record["y"] > 0.5 else record for record in LIST_RECORDS),
        format_lines(
            {"input": {name: record[name] for name in HEADER[:3]}, "y": record["label"]} for record in RECORDS
        ),
        format_lines(record | {"flag": record["flag"] == 1} for record in RECORDS),
        format_lines(record | {"width": str(record["width"]), "flag": record["flag"] == 1 or 0} for record in RECORDS),
    ],
    ids=["plain", "blank lines", "utf-16", "gzip", "zip", "lists", "key order", "nested", "booleans", "mixed types"],
)
def test_read_json_lines_variant_gives_same_arrays(tmp_path, monkeypatch, content):
    monkeypatch.setattr("swishpress.importers.tables.json_lines._BLOCK_CHARACTER_COUNT", 500)
    assert_sample_table(read_dataset(write_file(tmp_path, content)))


def test_read_json_lines_key_omitted_in_first_record_keeps_its_position(tmp_path):
    first_record = {name: value for name, value in RECORDS[0].items() if name != "width"}
    path = write_file(tmp_path, format_lines([first_record, *RECORDS[1:]]))
    with pytest.raises(SwishpressError, match="Row 1, column 'width' is empty"):
        read_dataset(path)


def test_read_json_lines_varying_key_order_requires_features(tmp_path):
    path = write_file(tmp_path, format_lines([dict(sorted(RECORDS[0].items())), *RECORDS[1:]]))
    with pytest.raises(SwishpressError, match=r"dataset_mismatch.*JSON keys whose order varies"):
        read_dataset(path)
    assert_sample_table(read_dataset(path, features=HEADER[:3]))


def test_read_json_lines_number_among_text_is_not_ambiguous(tmp_path):
    records = [{"x": [value, "1", 0], "y": 1} for value in (1.125, 2, 3)]
    inputs = read_dataset(write_file(tmp_path, format_lines(records))).inputs["input"]
    assert inputs.tolist() == [[1.125, 1, 0], [2, 1, 0], [3, 1, 0]]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (format_lines(RECORDS)[:-9], "Line 40 is not valid JSON"),
        (json.dumps(RECORDS), "Line 1 is not a JSON object.*lines=True"),
        (json.dumps(RECORDS, indent=2), "Line 1 is not valid JSON.*lines=True"),
        ("# exported\n" + format_lines(RECORDS), "Line 1 is not valid JSON"),
        (format_lines(X.tolist()), "Line 1 is not a JSON object"),
        ("\n" + format_lines([*RECORDS, RECORDS[0] | {"width": "n/a"}]), "Row 42, column 'width' holds 'n/a'"),
        (format_lines([*RECORDS, RECORDS[0] | {"width": [1]}]), "Row 41, column 'width' .* One value is needed"),
        (format_lines([*LIST_RECORDS, {"features": 1, "y": 1}]), "Row 41, column 'features' .* list of 3 values"),
        (format_lines([*LIST_RECORDS, {"features": [1], "y": 1}]), "Row 41, column 'features' .* needs 3 values"),
    ],
    ids=["truncated", "array", "indented", "comment", "rows as arrays", "text", "list", "scalar", "short list"],
)
def test_read_json_lines_invalid_line_is_named(tmp_path, content, expected_message):
    with pytest.raises(SwishpressError, match=f"invalid_dataset: {expected_message}"):
        read_dataset(write_file(tmp_path, content))


def test_is_json_csv_with_brackets_in_header_is_read_as_csv(tmp_path):
    assert_sample_table(read_dataset(write_file(tmp_path, format_csv([["[1]", "{b}", "[s]", "y"], *BODY]))))
