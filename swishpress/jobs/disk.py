"""Keep the data directory usable on a full disk, so that jobs can be deleted to free space.

SQLite needs some free space to open its file and to delete a row. A reserve file holds that space until it is needed.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import click

_RESERVE_BYTES = 2**20
# A disk with less free space than this counts as full.
_MIN_FREE_BYTES = 2**18


def is_disk_full(directory: Path) -> bool:
    return directory.is_dir() and shutil.disk_usage(directory).free < _MIN_FREE_BYTES


def release_reserve(directory: Path) -> None:
    """Halve the reserve file if the disk is full. Half is kept, since another process may consume the freed space."""
    with contextlib.suppress(OSError):
        if is_disk_full(directory):
            reserve_path = directory / "reserve"
            os.truncate(reserve_path, reserve_path.stat().st_size // 2)


def restore_reserve(directory: Path) -> None:
    with contextlib.suppress(OSError):
        if shutil.disk_usage(directory).free > 2 * _RESERVE_BYTES:
            with (directory / "reserve").open("ab") as reserve_file:
                # Random bytes, because a compressing file system would allocate no space for zeros.
                reserve_file.write(os.urandom(max(0, _RESERVE_BYTES - reserve_file.tell())))


@contextlib.contextmanager
def translate_startup_errors(directory: Path, *extra_error_types: type[Exception]) -> Iterator[None]:
    """Turn an OSError at start-up, such as a full or read-only disk, into a one-line error without a traceback."""
    error_types: tuple[type[Exception], ...] = (OSError, *extra_error_types)
    try:
        yield
    except error_types as error:
        cause = " ".join(str(getattr(error, "orig", error)).split())
        if is_disk_full(directory):
            advice = f"The disk that holds {directory} is full. Free 1 MB, restart, and delete jobs to free more."
        else:
            advice = f"The database must be reachable, and {directory} and TMPDIR must be writable."
        raise click.ClickException(f"Cannot start ({cause}). {advice}") from None
