"""Read input files that a job names by URI, under the S3 prefixes that the operator allows.

A dataset's URI may name a prefix. Its `Upload.uri` then ends with a slash, and it is read as a zip archive.
"""

import contextlib
import hashlib
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import obstore
from obstore.exceptions import GenericError, PermissionDeniedError, PreconditionError
from obstore.store import S3Store

from swishpress.api.errors import Code, SwishpressError, format_names
from swishpress.jobs.job import Upload
from swishpress.jobs.settings import Settings
from swishpress.jobs.store import open_s3_store
from swishpress.jobs.streaming import ObjectStream


@dataclass(frozen=True)
class SourcesConfig:
    # A prefix is listed while its request waits, at 1,000 objects per round trip.
    max_object_count: int = 10_000


CONFIG = SourcesConfig()
_S3_URI = re.compile(r"s3://(?P<bucket>[a-z0-9][a-z0-9.-]+)/(?P<key>[^\x00-\x1f\\]{1,1024})")
_DATASET_FIELDS = ("dataset", "eval_dataset")


class _ListedObject(NamedTuple):
    key: str
    size: int
    etag: str | None


class S3Sources:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        bucket_names = {prefix.split("/")[2] for prefix in settings.source_prefixes}
        self._buckets = {name: open_s3_store(f"s3://{name}") for name in bucket_names}

    def describe_object(self, field: str, uri: str) -> Upload:
        """Return the size and ETag of the object or prefix at `uri`, as the upload for the form field `field`."""
        with _translate_request_errors(uri):
            if field not in _DATASET_FIELDS:
                return self._describe_file(field, uri)
            if not uri.endswith("/") and self._is_allowed(uri):
                with contextlib.suppress(FileNotFoundError):
                    upload = self._describe_file(field, uri)
                    # Some stores and writers represent a directory as an empty object.
                    if upload.bytes:
                        return upload
            return self._describe_prefix(field, f"{uri.removesuffix('/')}/")

    def read_object(self, uri: str, etag: str | None) -> Iterable[bytes]:
        """Stream the object, or a zip archive of the prefix. Raises `conflict` unless it still has `etag`."""
        bucket, key = self._resolve_uri(uri)
        detail = f"{format_names([uri])} was changed or removed after the job was accepted. Submit the job again."
        try:
            if not uri.endswith("/"):
                yield from ObjectStream(bucket, key, etag=etag)
                return
            objects = self._list_objects(uri)
            if _hash_listing(objects) != etag:
                raise SwishpressError(Code.CONFLICT, detail)
            yield from _stream_archive(
                (entry.key.removeprefix(key), ObjectStream(bucket, entry.key, etag=entry.etag)) for entry in objects
            )
        except (FileNotFoundError, PermissionDeniedError, PreconditionError):
            raise SwishpressError(Code.CONFLICT, detail) from None

    def _describe_file(self, field: str, uri: str) -> Upload:
        bucket, key = self._resolve_uri(uri)
        if uri.endswith("/"):
            raise SwishpressError(
                Code.INVALID_REQUEST, f"{field}_uri must name one object, and {format_names([uri])} is a prefix."
            )
        metadata = obstore.head(bucket, key)
        self._require_allowed_size(uri, metadata["size"])
        return Upload(field=field, name=key.rpartition("/")[2], bytes=metadata["size"], uri=uri, etag=metadata["e_tag"])

    def _describe_prefix(self, field: str, uri: str) -> Upload:
        objects = self._list_objects(uri)
        if not objects:
            raise FileNotFoundError(uri)
        size = sum(entry.size for entry in objects)
        self._require_allowed_size(uri, size)
        return Upload(field=field, name=f"{uri.split('/')[-2]}.zip", bytes=size, uri=uri, etag=_hash_listing(objects))

    def _list_objects(self, uri: str) -> list[_ListedObject]:
        """List the prefix recursively, sorted by key. Empty objects, such as directory markers, are omitted."""
        bucket, prefix = self._resolve_uri(uri)
        objects: list[_ListedObject] = []
        for page in obstore.list(bucket, prefix):
            objects += [_ListedObject(entry["path"], entry["size"], entry["e_tag"]) for entry in page]
            if len(objects) > CONFIG.max_object_count:
                raise SwishpressError(
                    Code.LIMIT_EXCEEDED,
                    f"{format_names([uri])} has more than {CONFIG.max_object_count:,} objects. "
                    "Name one partition, or write fewer parts.",
                )
        return sorted(entry for entry in objects if entry.size)

    def _require_allowed_size(self, uri: str, size: int) -> None:
        max_bytes = self._settings.max_upload_bytes
        if size > max_bytes:
            raise SwishpressError(
                Code.LIMIT_EXCEEDED,
                f"{format_names([uri])} has {size:,} bytes; SWISHPRESS_MAX_UPLOAD_BYTES is {max_bytes:,}.",
            )

    def _resolve_uri(self, uri: str) -> tuple[S3Store, str]:
        """Return the bucket and key of `uri`, or raise if jobs may not read it."""
        if not self._is_allowed(uri):
            raise SwishpressError(
                Code.INVALID_REQUEST,
                f"{format_names([uri])} is not under a prefix that the operator has listed in "
                "SWISHPRESS_SOURCE_PREFIXES. Upload the file instead.",
            )
        bucket_name, key = uri.removeprefix("s3://").split("/", 1)
        return self._buckets[bucket_name], key

    def _is_allowed(self, uri: str) -> bool:
        match = _S3_URI.fullmatch(uri)
        if match is None or {"", ".", ".."} & set(match["key"].removesuffix("/").split("/")):
            return False
        if store_url := self._settings.store_url:
            # The service's own store holds other owners' jobs, so `uri` may neither be in it nor contain it.
            jobs_uri = f"{store_url.removesuffix('/')}/jobs/"
            if _is_under_prefix(uri, jobs_uri) or _is_under_prefix(jobs_uri, uri):
                return False
        return any(_is_under_prefix(uri, prefix) for prefix in self._settings.source_prefixes)


def _is_under_prefix(uri: str, prefix: str) -> bool:
    """Compare whole path segments: `s3://b/team` does not cover `s3://b/team-two/`."""
    return uri.startswith(prefix.removesuffix("/") + "/")


@contextlib.contextmanager
def _translate_request_errors(uri: str) -> Iterator[None]:
    """Report the errors that a retry cannot fix as `invalid_request`. The API reports the others as an outage."""
    try:
        yield
    except (FileNotFoundError, PermissionDeniedError):
        detail = f"There is no readable object at {format_names([uri])}, or it is empty."
        raise SwishpressError(Code.INVALID_REQUEST, detail) from None
    except GenericError as error:
        # S3 redirects a request for a bucket in another region, and obstore has no error type for that.
        if "redirect without LOCATION" not in str(error):
            raise
        detail = (
            f"The bucket of {format_names([uri])} is not in this service's AWS_REGION. "
            "Copy the input to a bucket in that region, or upload it."
        )
        raise SwishpressError(Code.INVALID_REQUEST, detail) from None


def _hash_listing(objects: list[_ListedObject]) -> str:
    """Return a prefix's ETag. It is stored with the job, so this format must not change."""
    return hashlib.sha256(json.dumps(objects).encode()).hexdigest()


class _UnseekableBuffer(io.BytesIO):
    """Makes `zipfile` write sequentially, so that the bytes that it has written can be removed."""

    def tell(self) -> int:
        raise io.UnsupportedOperation("tell")

    def pop_content(self) -> bytes:
        content = self.getvalue()
        self.seek(0)
        self.truncate()
        return content


def _stream_archive(members: Iterable[tuple[str, Iterable[bytes]]]) -> Iterator[bytes]:
    """Stream an uncompressed zip archive of `members`, each a name and its chunks.

    The archive has no timestamps, so every attempt of a job reads the same bytes.
    """
    buffer = _UnseekableBuffer()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, chunks in members:
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                for chunk in chunks:
                    member.write(chunk)
                    yield buffer.pop_content()
    yield buffer.pop_content()
