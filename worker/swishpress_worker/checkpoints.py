"""Copy a search's checkpoint between the working directory and the store, so that a later attempt can resume."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from swishpress.jobs.store import ObjectStore, get_checkpoint_key, get_checkpoint_prefix
from swishpress.jobs.table import Lease


class CheckpointSync:
    """The job replaces the file at `path` atomically, so any version that is opened is complete."""

    def __init__(self, store: ObjectStore, lease: Lease, path: Path) -> None:
        self._store = store
        self._lease = lease
        self._path = path
        self._upload_lock = threading.Lock()
        # The modification time of the local file when it last matched the store.
        self._synced_mtime_ns: int | None = None
        # The earlier attempt whose checkpoint was downloaded, until a new checkpoint replaces it.
        self._source_attempt: int | None = None

    def download_latest(self, write_chunks: Callable[[Iterable[bytes], Path], None]) -> int | None:
        """Download the newest checkpoint of an earlier attempt. Return that attempt's number, or None."""
        for attempt in range(self._lease.attempt - 1, 0, -1):
            with contextlib.suppress(FileNotFoundError):
                write_chunks(self._store.read_object(get_checkpoint_key(self._lease.job_id, attempt)), self._path)
                self._synced_mtime_ns = self._path.stat().st_mtime_ns
                self._source_attempt = attempt
                break
            # A checkpoint that was deleted during its download leaves a partial file.
            self._path.unlink(missing_ok=True)
        return self._source_attempt

    def upload_if_changed(self) -> None:
        """Upload a new local checkpoint, and then delete the earlier attempt's."""
        with self._upload_lock, contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            mtime_ns = os.fstat(file.fileno()).st_mtime_ns
            if mtime_ns == self._synced_mtime_ns:
                return
            self._store.write_object(get_checkpoint_key(self._lease.job_id, self._lease.attempt), file)
            self._synced_mtime_ns = mtime_ns
            if self._source_attempt is not None:
                self._store.delete_prefix(get_checkpoint_prefix(self._lease.job_id, self._source_attempt))
                self._source_attempt = None

    def delete_all(self) -> None:
        """Delete the job's checkpoints from the store, after the job has ended."""
        with self._upload_lock:
            if self._synced_mtime_ns is not None:
                self._store.delete_prefix(get_checkpoint_prefix(self._lease.job_id))
