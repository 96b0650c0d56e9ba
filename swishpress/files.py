"""A job's input files, and the in-memory representation of the ONNX files that it produces."""

import hashlib
import mmap
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

# A protobuf message is limited to 2 GiB, so a larger model keeps its weights in an external data file.
MAX_FILE_BYTES = int(os.environ.get("SWISHPRESS_MAX_FILE_BYTES", 2**31 - 2**24))
# A metadata key that marks an ONNX file as the export of a live module, whose input and output names are arbitrary.
MODULE_EXPORT_KEY = "swishpress.module_export"
# The protobuf encoding of an external tensor's "location" entry. The group is the value's length, as a varint.
_LOCATION_ENTRY = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


@dataclass(frozen=True)
class File:
    """`name` is the user's name for the file. `path` is local, and must not appear in messages."""

    name: str
    path: Path

    @classmethod
    def from_path(cls, path: str | Path) -> "File":
        return cls(Path(path).name, Path(path))

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def read_prefix(self, byte_count: int) -> bytes:
        with self.path.open("rb") as stream:
            return stream.read(byte_count)

    @cached_property
    def sha256(self) -> str:
        with self.path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def find_external_data_names(self) -> set[str]:
        """Return the names of the external data files that this ONNX file refers to, without importing onnx."""
        if not self.size:
            return set()
        names = set()
        with self.path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            for match in _LOCATION_ENTRY.finditer(content):
                location = content[match.end() : match.end() + _decode_varint(match[1])]
                # Only the base name counts, whichever separator the exporter wrote.
                names.add(PureWindowsPath(location.decode(errors="replace")).name)
        return names

    def find_external_data_files(self) -> tuple["File", ...]:
        """Return the external data files that this ONNX file refers to and that are in its directory."""
        names = self.find_external_data_names()
        if not names:
            return ()
        paths = sorted(self.path.parent.iterdir())
        return tuple(File.from_path(path) for path in paths if path.name in names and path.is_file())


@dataclass(frozen=True)
class JobFiles:
    """A verify job has a `candidate`, and its `model` is the original."""

    model: File
    dataset: File
    eval_dataset: File | None = None
    model_data: tuple[File, ...] = ()
    candidate: File | None = None
    candidate_data: tuple[File, ...] = ()
    start_from: File | None = None


@dataclass(frozen=True, eq=False, repr=False)
class ModelFile:
    """An ONNX file and its optional external data file, as buffers that share memory with the weights.

    `len()` is the size of both files. A runtime can load the model from memory, using `skeleton` and `arrays`.
    """

    # The serialized model, in which the tensors in `arrays` are marked as external.
    skeleton: bytes
    # The buffers whose concatenation is the ONNX file.
    buffers: Sequence[Any]
    # The large initializers, by name.
    arrays: Mapping[str, Any] = field(default_factory=dict)
    # The name of the external data file, if there is one.
    external_data_name: str | None = None
    # The buffers whose concatenation is the external data file.
    external_data_buffers: Sequence[Any] = ()

    @classmethod
    def from_bytes(cls, file: "bytes | ModelFile") -> "ModelFile":
        """Wrap the bytes of an ONNX file. A `ModelFile` is returned unchanged."""
        return cls(file, [file]) if isinstance(file, bytes) else file

    def __bytes__(self) -> bytes:
        return b"".join(self.buffers)

    def __len__(self) -> int:
        return sum(map(len, self.buffers)) + self.external_data_bytes

    @property
    def external_data_bytes(self) -> int:
        return sum(map(len, self.external_data_buffers))

    @cached_property
    def sha256(self) -> str:
        return compute_sha256(self.buffers)

    def save_to_path(self, path: str | Path) -> None:
        """Write the ONNX file to `path`, and any external data file to the same directory, under its own name."""
        if self.external_data_name:
            _write_buffers(Path(path).with_name(self.external_data_name), self.external_data_buffers)
        _write_buffers(Path(path), self.buffers)


def write_directory_archive(directory: Path, archive_path: Path) -> File:
    """Write the files under `directory` to an uncompressed zip archive, which is named after it.

    The archive has no timestamps, so that a repeated request with one idempotency key sends the same bytes.
    """
    with zipfile.ZipFile(archive_path, "w") as archive:
        for path in sorted(directory.rglob("*")):
            if path.is_file() and path != archive_path:
                member = zipfile.ZipInfo(path.relative_to(directory).as_posix())
                with path.open("rb") as source, archive.open(member, "w", force_zip64=True) as destination:
                    shutil.copyfileobj(source, destination)
    return File(f"{directory.resolve().name}.zip", archive_path)


def compute_sha256(buffers: Iterable[Any]) -> str:
    """Return the hexadecimal SHA-256 digest of the concatenated `buffers`."""
    digest = hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer)
    return digest.hexdigest()


def _write_buffers(path: Path, buffers: Iterable[Any]) -> None:
    with path.open("wb") as stream:
        stream.writelines(buffers)


def _decode_varint(encoded: bytes) -> int:
    return sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(encoded))
