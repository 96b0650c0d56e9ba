"""Encoded, gzipped and zipped tables."""

import gzip

import pytest

from swishpress import SwishpressError
from tests.helpers.tables import BODY, HEADER, assert_sample_table, build_zip, format_csv, read_dataset, write_file


@pytest.mark.parametrize("encoding", ["utf-8", "windows-1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, build_zip])
@pytest.mark.parametrize("first_name", ["Länge in µm", "length"])
def test_open_table_excel_encoding_is_decoded(tmp_path, monkeypatch, encoding, compress, first_name):
    # With an ASCII header, many blocks precede the first one that identifies the encoding.
    monkeypatch.setattr("swishpress.importers.tables.encoding._BLOCK_BYTES", 64)
    kinds = ["plain"] * 37 + ["€", "café", "€"]
    rows = [[first_name, *HEADER[1:], "kind"], *([*row, kind] for row, kind in zip(BODY, kinds, strict=True))]
    byte_order_mark = "\ufeff" if "16" in encoding else ""
    path = write_file(tmp_path, compress((byte_order_mark + format_csv(rows, "\t", "\r\n")).encode(encoding)))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    dataset = read_dataset(path, features=[first_name, "width", "flag"], segment=["kind"])
    assert_sample_table(dataset)
    assert dataset.segments["kind"].tolist() == kinds
    assert list(tmp_path.iterdir()) == [path]


def test_open_table_zip_archive_requires_single_table(tmp_path):
    content = format_csv([HEADER, *BODY])
    assert_sample_table(read_dataset(write_file(tmp_path, build_zip(content, "a.txt", ()))))
    with pytest.raises(SwishpressError, match=r"one table, and it holds 'train\.csv', 'test\.csv'"):
        read_dataset(write_file(tmp_path, build_zip(content, "test.csv", ["train.csv"])))
