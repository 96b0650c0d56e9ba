"""Detect the format of a model or dataset file from its content."""

import re
import zipfile
from enum import Enum

from swishpress.files import File

_HEADER_BYTES = 4096


class FileFormat(Enum):
    """A file format. Each value completes the phrase "it is ..." in an error message."""

    ONNX = "an ONNX model"
    PT2 = "a torch.export model"
    TORCHSCRIPT = "a TorchScript model"
    TORCH = "a PyTorch file"
    LEGACY_TORCH = "a PyTorch file in the old format"
    SAFETENSORS = "a safetensors file"
    KERAS = "a Keras model"
    TFLITE = "a TensorFlow Lite model"
    GGUF = "a GGUF model"
    NPY = "an NPY array"
    NPZ = "an NPZ file of arrays"
    PARQUET = "a Parquet table"
    WORKBOOK = "a workbook"
    XLS = "a workbook in the old format, or with a password"
    TEXT = "text, such as a CSV table"
    ZIP = "a zip archive"
    GZIP = "a gzip archive"
    HDF5 = "an HDF5 file"
    PICKLE = "a Python pickle"
    LFS_POINTER = "a Git LFS pointer"
    UNKNOWN = "of no known format"


TORCH_ARCHIVE_FORMATS = {FileFormat.PT2, FileFormat.TORCHSCRIPT, FileFormat.TORCH}
MODEL_FORMATS = {
    *TORCH_ARCHIVE_FORMATS,
    FileFormat.ONNX,
    FileFormat.LEGACY_TORCH,
    FileFormat.SAFETENSORS,
    FileFormat.KERAS,
    FileFormat.TFLITE,
    FileFormat.GGUF,
}
DATASET_FORMATS = {
    FileFormat.NPY,
    FileFormat.NPZ,
    FileFormat.PARQUET,
    FileFormat.WORKBOOK,
    FileFormat.XLS,
    FileFormat.TEXT,
}
LFS_ADVICE = "Run `git lfs pull`, and send the real file."

# Matched against the start of the file, in this order.
_HEADER_PATTERNS = {
    FileFormat.LFS_POINTER: rb"version https://git-lfs",
    FileFormat.ZIP: rb"PK\x03\x04",
    FileFormat.GZIP: rb"\x1f\x8b",
    FileFormat.NPY: rb"\x93NUMPY",
    FileFormat.PARQUET: rb"PAR1[\x00-\x1f]",
    FileFormat.XLS: rb"\xd0\xcf\x11\xe0",
    FileFormat.HDF5: rb"\x89HDF",
    FileFormat.GGUF: rb"GGUF.\0",
    FileFormat.TFLITE: rb"...\0TFL3",
    # The length of a JSON header, in eight bytes.
    FileFormat.SAFETENSORS: rb"....\0\0\0\0\{",
    # torch's magic number.
    FileFormat.LEGACY_TORCH: rb"\x80.{1,16}l\xfc\x9cF\xf9 j\xa8P\x19",
    FileFormat.PICKLE: rb"\x80[\x02-\x05]",
    # The protobuf field ir_version.
    FileFormat.ONNX: rb"\x08[\x01-\x1f]",
    # A UTF-16 byte-order mark, or at most three zero bytes.
    FileFormat.TEXT: rb"\xff\xfe|\xfe\xff|[^\0]+(\0[^\0]+){0,3}\Z",
}
# A member name that identifies each zip-based format. Tested in this order.
_ZIP_MEMBER_PATTERNS = {
    FileFormat.PT2: r"[^/]*/archive_format",
    FileFormat.TORCHSCRIPT: r"[^/]*/constants\.pkl",
    FileFormat.TORCH: r"[^/]*/data\.pkl",
    FileFormat.KERAS: r"model\.weights\.h5",
    FileFormat.NPZ: r".*\.npy",
    FileFormat.WORKBOOK: r"xl/workbook\..*|content\.xml",
}


def detect_format(file: File) -> FileFormat:
    """Return the file's format. Raises `zipfile.BadZipFile` for a truncated zip archive."""
    header = file.read_prefix(_HEADER_BYTES)
    for file_format, pattern in _HEADER_PATTERNS.items():
        if re.match(pattern, header, re.DOTALL):
            return _detect_zip_format(file) if file_format is FileFormat.ZIP else file_format
    return FileFormat.UNKNOWN


def _detect_zip_format(file: File) -> FileFormat:
    with zipfile.ZipFile(file.path) as archive:
        member_names = archive.namelist()
    for file_format, pattern in _ZIP_MEMBER_PATTERNS.items():
        if any(re.fullmatch(pattern, name) for name in member_names):
            return file_format
    return FileFormat.ZIP
