"""Detect a data file's format from its content, and open it as a table."""

import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

from swishpress.api.errors import format_names
from swishpress.files import File
from swishpress.importers.file_formats import LFS_ADVICE, MODEL_FORMATS, FileFormat, detect_format
from swishpress.importers.tables.archive import (
    extract_member,
    parse_partition_values,
    select_table_members,
    write_temporary_file,
)
from swishpress.importers.tables.arrays import read_npy, read_npz
from swishpress.importers.tables.table import Table, make_dataset_error

_FORMAT_ADVICE = "Save the data as NPZ, NPY, Parquet, xlsx, CSV or JSON Lines."
_SWAPPED_FILES_ADVICE = "If it is the model, the two files are swapped: the dataset is the second argument."
_ADVICE_BY_UNSUPPORTED_KIND = {
    **dict.fromkeys(MODEL_FORMATS, _SWAPPED_FILES_ADVICE),
    **dict.fromkeys(
        [FileFormat.TORCH, FileFormat.LEGACY_TORCH, FileFormat.SAFETENSORS, FileFormat.HDF5, FileFormat.PICKLE],
        f"{_SWAPPED_FILES_ADVICE} {_FORMAT_ADVICE}",
    ),
    **dict.fromkeys([FileFormat.XLS, FileFormat.ZIP, FileFormat.UNKNOWN], _FORMAT_ADVICE),
    FileFormat.LFS_POINTER: LFS_ADVICE,
}


@contextmanager
def open_table(file: File, known_names: Collection[str]) -> Iterator[Table]:
    """`known_names` are the normalized column names in the options, which help to recognize a header.

    The readers that need pyarrow are imported on demand, so that arrays can be read where it is not installed.
    """
    with ExitStack() as resources:
        read_table = _read_archive if detect_format(file) is FileFormat.ZIP else _read_file
        yield read_table(file, known_names, resources)


def _read_archive(file: File, known_names: Collection[str], resources: ExitStack) -> Table:
    archive = resources.enter_context(zipfile.ZipFile(file.path))
    members = select_table_members(archive)
    if len(members) == 1:
        member_file = resources.enter_context(extract_member(archive, members[0]))
        if not parse_partition_values(members[0]) or detect_format(member_file) is not FileFormat.PARQUET:
            return _read_file(member_file, known_names, resources)
    from swishpress.importers.tables.parquet_parts import read_parquet_parts

    return read_parquet_parts(archive, members)


def _read_file(file: File, known_names: Collection[str], resources: ExitStack) -> Table:
    if not file.size:
        raise make_dataset_error("The dataset has no rows.")
    kind = detect_format(file)
    if kind in _ADVICE_BY_UNSUPPORTED_KIND:
        advice = _ADVICE_BY_UNSUPPORTED_KIND[kind]
        raise make_dataset_error(f"{format_names([file.name])} is not a dataset: it is {kind.value}. {advice}")
    if kind is FileFormat.NPY:
        return read_npy(file)
    if kind is FileFormat.NPZ:
        return read_npz(file)
    if kind is FileFormat.PARQUET:
        from swishpress.importers.tables.parquet import read_parquet

        return read_parquet(file)
    if kind is FileFormat.WORKBOOK:
        from swishpress.importers.tables.workbook import read_workbook

        return read_workbook(file, known_names)
    return _read_text(file, known_names, resources)


def _read_text(file: File, known_names: Collection[str], resources: ExitStack) -> Table:
    from swishpress.importers.tables.delimited import read_delimited
    from swishpress.importers.tables.encoding import convert_to_utf8, detect_encoding
    from swishpress.importers.tables.json_lines import is_json, read_json_lines

    encoding = detect_encoding(file)
    if encoding != "utf-8":
        file = resources.enter_context(write_temporary_file(file.name, convert_to_utf8(file, encoding)))
    return read_json_lines(file) if is_json(file) else read_delimited(file, known_names)
