"""The object store for each job's uploads, checkpoints and models, and the layout of its keys."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import IO

import obstore
from obstore.store import LocalStore, S3Store

from swishpress.jobs.settings import Settings
from swishpress.jobs.streaming import ObjectStream


def open_s3_store(url: str) -> S3Store:
    """Override obstore's defaults, which retry a request for three minutes and abort a download after 30 seconds."""
    # obstore ignores this variable when any client option is passed.
    allow_http = os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true")
    return S3Store.from_url(
        url,
        retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=10)},
        client_options={"allow_http": allow_http, "timeout": timedelta(hours=6), "read_timeout": timedelta(seconds=30)},
    )


def get_job_prefix(job_id: str) -> str:
    return f"jobs/{job_id}"


def get_upload_prefix(job_id: str) -> str:
    return f"{get_job_prefix(job_id)}/uploads"


def get_upload_key(job_id: str, index: int) -> str:
    return f"{get_upload_prefix(job_id)}/{index}"


def get_attempt_prefix(job_id: str, attempt: int) -> str:
    """Each attempt has its own prefix, so that a stale worker cannot overwrite a later attempt's results."""
    return f"{get_job_prefix(job_id)}/attempts/{attempt}"


def get_candidate_key(job_id: str, attempt: int, index: int) -> str:
    return f"{get_attempt_prefix(job_id, attempt)}/{index}.onnx"


def get_external_data_key(job_id: str, attempt: int, index: int) -> str:
    return f"{get_attempt_prefix(job_id, attempt)}/{index}.data"


def get_checkpoint_prefix(job_id: str, attempt: int | None = None) -> str:
    """Return the prefix of one attempt's checkpoint, or of all checkpoints if `attempt` is None."""
    prefix = f"{get_job_prefix(job_id)}/checkpoints"
    return prefix if attempt is None else f"{prefix}/{attempt}"


def get_checkpoint_key(job_id: str, attempt: int) -> str:
    return f"{get_checkpoint_prefix(job_id, attempt)}/state"


class ObjectStore:
    """An S3 bucket, or a subdirectory of the data directory."""

    def __init__(self, settings: Settings) -> None:
        self._store: LocalStore | S3Store
        self._local_root: Path | None = None
        if settings.store_url is None:
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._local_root = settings.data_dir.resolve() / "store"
            self._store = LocalStore(self._local_root, mkdir=True)
        else:
            self._store = open_s3_store(settings.store_url)

    def check_connection(self) -> None:
        """Only reads, so that an API with a full disk stays ready and keeps serving results."""
        obstore.list_with_delimiter(self._store, get_job_prefix("none"))

    def write_object(self, key: str, content: IO[bytes] | Path) -> None:
        obstore.put(self._store, key, content, max_concurrency=2)
        if self._local_root is None:
            return
        # obstore does not fsync local files, and an accepted job must survive a power failure.
        for relative_path in (Path(key), *Path(key).parents):
            descriptor = os.open(self._local_root / relative_path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def read_object(self, key: str, byte_range: tuple[int, int] | None = None) -> Iterable[bytes]:
        """Stream the object, or its `byte_range` [start, end). FileNotFoundError is raised before the first chunk."""
        return ObjectStream(self._store, key, byte_range)

    def delete_prefix(self, prefix: str) -> None:
        if self._local_root is not None:
            # obstore does not list the partial files that a killed process leaves.
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self._local_root / prefix)
            return
        for page in obstore.list(self._store, prefix):
            obstore.delete(self._store, [entry["path"] for entry in page])
