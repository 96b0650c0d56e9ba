"""Stream an object from a store, and resume by range if the connection is lost."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import obstore
from obstore.exceptions import GenericError
from obstore.store import LocalStore, S3Store

from swishpress.jobs.retry import call_with_retries

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult


@dataclass(frozen=True)
class StreamingConfig:
    chunk_bytes: int = 2**20
    # How long each chunk is retried. A worker cannot shut down during these retries.
    resume_timeout_seconds: float = 30
    max_retry_delay_seconds: float = 1


CONFIG = StreamingConfig()
_logger = logging.getLogger("swishpress")


class ObjectStream:
    """An iterable of the chunks of an object, or of its `byte_range` [start, end).

    obstore resumes a download only within `retry_timeout` of its first request. This class resumes at any time, and
    only from the same version of the object: iteration raises PreconditionError if the object was replaced, and
    FileNotFoundError if it was deleted. The constructor sends the first request, and raises the same errors.
    """

    def __init__(
        self, store: LocalStore | S3Store, key: str, byte_range: tuple[int, int] | None = None, etag: str | None = None
    ) -> None:
        self._store = store
        self._key = key
        response = self._send_request(byte_range, etag)
        self._etag = response.meta["e_tag"]
        self._offset, self._end = response.range
        self._chunks: Iterator[bytes] | None = response.stream(CONFIG.chunk_bytes)

    def __iter__(self) -> Iterator[bytes]:
        while self._offset < self._end:
            chunk = call_with_retries(
                self._read_chunk,
                is_retryable=lambda error: isinstance(error, GenericError),
                timeout=CONFIG.resume_timeout_seconds,
                max_delay=CONFIG.max_retry_delay_seconds,
                on_retry=self._discard_connection,
            )
            self._offset += len(chunk)
            yield chunk

    def _send_request(self, byte_range: tuple[int, int] | None, etag: str | None) -> "GetResult":
        # obstore rejects an option whose value is None.
        options: GetOptions = {}
        if byte_range:
            options["range"] = byte_range
        if etag:
            options["if_match"] = etag
        return obstore.get(self._store, self._key, options=options)

    def _read_chunk(self) -> bytes:
        if self._chunks is None:
            self._chunks = self._send_request((self._offset, self._end), self._etag).stream(CONFIG.chunk_bytes)
        return next(self._chunks)

    def _discard_connection(self, error: BaseException) -> None:
        _logger.warning("Resuming the download of %r at byte %d: %s", self._key, self._offset, error)
        self._chunks = None
