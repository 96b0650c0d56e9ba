"""Find the table in a zip archive: one file, or the parts that Spark, Dask or Arrow wrote to a directory."""

import functools
import re
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from swishpress.api.errors import SwishpressError, format_names
from swishpress.files import File
from swishpress.importers.tables.table import (
    MAX_UNPACKED_BYTES,
    make_dataset_error,
    require_within_limit,
    translate_disk_full,
)

# Members with the first suffixes take precedence, because a JSON file next to a table is usually its metadata.
_SUFFIXES_BY_PRIORITY = ({".csv", ".tsv", ".parquet", ".xlsx"}, {".jsonl", ".ndjson"}, {".json"})
# Spark's rule for paths that hold no data, such as `_SUCCESS` and `_temporary/`. `_key=1/` is a partition.
_METADATA_PATH = re.compile(r"(^|/)(\.[^/.]|_[^/=]*(/|$))")
# The transaction logs of Delta Lake, Hudi and Iceberg.
_TRANSACTION_LOG_PATH = re.compile(r"(^|/)(_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json$)")
_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
_ZIP_ENCRYPTED_FLAG = 1
_CHUNK_BYTES = 2**20


def select_table_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """Return the members that hold the table, sorted by path. A README, checksums and markers are ignored."""
    if any(map(_TRANSACTION_LOG_PATH.search, archive.namelist())):
        raise make_dataset_error(
            "The dataset is a Delta Lake, Hudi or Iceberg table, whose files include deleted and outdated rows. "
            "Read the table, and write it as plain Parquet."
        )
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not PurePosixPath(member.filename).name.startswith(".")
    ]
    # The name of the table's own file or directory may start with an underscore.
    members = [member for member in members if not _METADATA_PATH.search(member.filename)] or members
    for suffixes in _SUFFIXES_BY_PRIORITY:
        if tables := [member for member in members if PurePosixPath(member.filename).suffix.lower() in suffixes]:
            members = tables
            break
    if len(members) != 1 and not _is_multipart_table(members):
        raise make_member_count_error(members)
    if any(member.flag_bits & _ZIP_ENCRYPTED_FLAG for member in members):
        raise make_dataset_error("The zip archive is password-protected. Send the table on its own.")
    require_within_limit("bytes unpacked", sum(member.file_size for member in members), 2 * MAX_UNPACKED_BYTES)
    return sorted(members, key=lambda member: member.filename)


def make_member_count_error(members: list[zipfile.ZipInfo]) -> SwishpressError:
    contents = format_names(member.filename for member in members) or "nothing"
    return make_dataset_error(
        f"A directory or zip archive must hold one table, and it holds {contents}. Send one file, or the numbered "
        "Parquet parts of one table."
    )


def parse_partition_values(member: zipfile.ZipInfo) -> dict[str, str | None]:
    """Return the column values in the member's `key=value` directory names. None is a null."""
    pairs = (name.split("=", 1) for name in PurePosixPath(member.filename).parent.parts if "=" in name)
    return {unquote(key): None if value == _NULL_PARTITION_VALUE else unquote(value) for key, value in pairs}


def extract_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> AbstractContextManager[File]:
    """Extract `member` to a temporary file. Its name in the archive is never used as a path."""

    def iterate_chunks() -> Iterator[bytes]:
        with archive.open(member) as stream:
            yield from iter(functools.partial(stream.read, _CHUNK_BYTES), b"")

    return write_temporary_file(PurePosixPath(member.filename).name, iterate_chunks())


@contextmanager
def write_temporary_file(name: str, chunks: Iterable[bytes]) -> Iterator[File]:
    """Write `chunks` to disk, so that the content never has to fit in memory. The file is deleted on exit."""
    with tempfile.NamedTemporaryFile(prefix="swishpress-", delete=False) as stream:
        try:
            with translate_disk_full(), stream:
                stream.writelines(chunks)
            yield File(name, Path(stream.name))
        finally:
            Path(stream.name).unlink()


def _is_multipart_table(members: list[zipfile.ZipInfo]) -> bool:
    """Parts are numbered or partitioned, and their directories differ only in partition values."""
    paths = [PurePosixPath(member.filename) for member in members]
    directories = {re.sub("=[^/]*", "=", str(path.parent)) for path in paths}
    return len(directories) == 1 and all("=" in str(path.parent) or re.search(r"\d", path.name) for path in paths)
