"""Decode the text encodings that Excel writes: UTF-8, UTF-16 and Windows-1252. Files may be gzipped."""

import codecs
from collections.abc import Iterator

import pyarrow as pa
from bs4 import UnicodeDammit

from swishpress.files import File
from swishpress.importers.file_formats import FileFormat, detect_format
from swishpress.importers.tables.table import MAX_UNPACKED_BYTES, require_within_limit

_BLOCK_BYTES = 2**18


def open_decompressed(file: File) -> pa.NativeFile:
    return pa.input_stream(str(file.path), compression="gzip" if detect_format(file) is FileFormat.GZIP else None)


def _iterate_blocks(file: File) -> Iterator[bytes]:
    """Yield blocks of bytes that end on a character boundary in each of the supported encodings."""
    byte_count = 0
    with open_decompressed(file) as stream:
        while block := bytearray(stream.read(_BLOCK_BYTES)):
            while not block[-2:].isascii() and len(block) < 2 * _BLOCK_BYTES:
                next_bytes = stream.read(2)
                if not next_bytes:
                    break
                block += next_bytes
            byte_count += len(block)
            require_within_limit("bytes unpacked", byte_count, 2 * MAX_UNPACKED_BYTES)
            yield bytes(block)


def detect_encoding(file: File) -> str:
    """Return the encoding's name in `codecs`, detected from the first block that is not pure ASCII."""
    sample = next((block for block in _iterate_blocks(file) if not block.isascii()), None)
    encoding = sample and UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252"]).original_encoding
    return codecs.lookup(encoding or "utf-8").name


def convert_to_utf8(file: File, encoding: str) -> Iterator[bytes]:
    return (text.encode() for text in codecs.iterdecode(_iterate_blocks(file), encoding))
