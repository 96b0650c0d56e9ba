"""Load a PyTorch pickle as plain data, with torch's weights-only loader.

Each class or function that the loader does not allow is replaced by an inert stub with its name and attributes.
"""

import io
import mmap
import pickle
import pickletools
import threading
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch._weights_only_unpickler import _get_allowed_globals

from swishpress.api.errors import truncate_message
from swishpress.graph.limits import MAX_UNPACKED_BYTES, require_within_limit
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.importers.pytorch.pickle_scanner import LEGACY_CLASS_LOADER, PickleScanner

# The legacy format starts with three pickles: a magic number, a version and system information.
_LEGACY_HEADER_COUNT = 3
# torch keeps its list of allowed names in a global.
_LOAD_LOCK = threading.Lock()


class ObjectStub:
    """Replaces an instance of `class_name`, which is never imported."""

    class_name: ClassVar[str]
    container_type: ClassVar[type | None]
    attributes: dict[str, Any]

    def __new__(cls, *arguments: object) -> Any:
        # TorchScript wraps its lists and dicts in calls that only tag their type.
        if cls.class_name.startswith("torch.jit._pickle."):
            return arguments[0]
        if cls.class_name == LEGACY_CLASS_LOADER:
            return arguments[1]
        # The loader adds items only to built-in containers, so these replace a deque or a framework's config class.
        if cls.container_type:
            return cls.container_type()
        stub = super().__new__(cls)
        stub.attributes = {}
        return stub

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.attributes = state


def open_archive(path: Path) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(path)
    require_within_limit("bytes unpacked", sum(info.file_size for info in archive.infolist()), MAX_UNPACKED_BYTES)
    return archive


def get_archive_root(archive: zipfile.ZipFile) -> str:
    """torch puts all members in one directory, which has the name that the file was saved under."""
    return archive.namelist()[0].partition("/")[0]


def load_legacy_file(path: Path) -> Any:
    """Load the format from before torch 1.6, by converting it to the zip format that the weights-only loader needs.

    The main pickle is followed by a pickle of the storages' keys, and then by each storage with its element count.
    """
    # Memory-mapped, because a file object would allocate whatever length a damaged pickle asks it to read.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped_file:
        stream: Any = mapped_file
        for _ in range(_LEGACY_HEADER_COUNT):
            PickleScanner().scan_stream(stream)
        start = stream.tell()
        scanner = PickleScanner().scan_stream(stream)
        pickled = scanner.apply_patches(stream, start, stream.tell())
        storage_keys = [argument for _, argument, _ in pickletools.genops(stream) if isinstance(argument, str)]

        def iter_storages() -> Iterator[tuple[str, bytes]]:
            for key in storage_keys:
                item_size = _get_item_size(scanner.storage_classes[key].rpartition(".")[2])
                element_count = int.from_bytes(stream.read(8), "little")
                yield key, stream.read(item_size * element_count)

        return _load_with_stubs(_build_archive(pickled, iter_storages()), scanner)


def load_zip_file(path: Path, archive: zipfile.ZipFile) -> Any:
    """Load a file from torch.save. `archive` is the same file, opened."""
    with archive.open(f"{get_archive_root(archive)}/data.pkl") as stream:
        scanner = PickleScanner().scan_stream(stream)
    return _load_with_stubs(path, scanner)


def load_torchscript_pickle(archive: zipfile.ZipFile, name: str, device: str = "cpu") -> Any:
    """Load `<name>.pkl`, repacked without the archive's code so that torch reads it as plain data."""
    prefix = f"{get_archive_root(archive)}/{name}"
    members = (member for member in archive.namelist() if member.startswith(f"{prefix}/"))
    storages = ((member.rpartition("/")[2], archive.read(member)) for member in members)
    return load_plain_pickle(archive.read(f"{prefix}.pkl"), storages, device)


def load_plain_pickle(pickled: bytes, storages: Iterable[tuple[str, bytes]] = (), device: str = "cpu") -> Any:
    """`storages` gives the key and the content of each storage that the pickle refers to."""
    scanner = PickleScanner().scan_stream(io.BytesIO(pickled))
    return _load_with_stubs(_build_archive(pickled, storages), scanner, device)


def _get_item_size(storage_class: str) -> int:
    return (
        1 if storage_class == "UntypedStorage" else int(torch.serialization.StorageType(storage_class).dtype.itemsize)
    )


def _build_archive(pickled: bytes, storages: Iterable[tuple[str, bytes]]) -> io.BytesIO:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
        archive.writestr("archive/version", "3")
        for key, content in storages:
            archive.writestr(f"archive/data/{key}", content)
    buffer.seek(0)
    return buffer


def _load_with_stubs(source: Path | io.BytesIO, scanner: PickleScanner, device: str = "cpu") -> Any:
    stub_classes = [
        (type("ObjectStub", (ObjectStub,), {"class_name": name, "container_type": container_type}), name)
        for name, container_type in scanner.global_names.items()
        if name not in _get_allowed_globals()
    ]
    with _LOAD_LOCK, torch.serialization.safe_globals([*stub_classes]), warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(source, map_location=device, weights_only=True)
        except pickle.UnpicklingError as error:
            # Remove the start of torch's message, which advises setting weights_only=False.
            message = str(error).rpartition("WeightsUnpickler error:")[2].rpartition("trusted source.")[2]
            reason = truncate_message(message.partition("Check the doc")[0])
            detail = f"The file holds something that is not plain data (torch reported: {reason})."
            raise create_unsupported_model_error(detail) from error
