"""Limit what a connection can consume: close stalled ones, cap their headers, and log when descriptors run low."""

import asyncio
import contextlib
import logging
import resource
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# How many times a connection is checked within `stall_seconds`.
_STALL_CHECK_COUNT = 4
# The soft limit to request where the hard limit is infinite.
_DEFAULT_OPEN_FILE_LIMIT = 2**16
# An error is logged when connections reach this fraction of the open file limit.
_CONNECTION_WARNING_FRACTION = 0.9
# The limit on a request's URL and headers, or on its trailers. It is checked after each read from the socket.
_MAX_HEADER_BYTES = 2**17
_logger = logging.getLogger("swishpress.api")


def raise_open_file_limit() -> int:
    """Raise the soft limit on open files, which shells and systemd set to 1,024, and return the new limit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    target = max(soft_limit, _DEFAULT_OPEN_FILE_LIMIT) if hard_limit == resource.RLIM_INFINITY else hard_limit
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard_limit))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class LimitedHttpProtocol(HttpToolsProtocol):
    """uvicorn times out only between requests, and would wait indefinitely on a partial request or response."""

    stall_seconds: ClassVar[float]
    open_file_limit: ClassVar[int]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._stalled_check_count = 0
        self._unsent_bytes = 0
        self._header_bytes = 0
        self._schedule_stall_check()
        if len(self.connections) == int(_CONNECTION_WARNING_FRACTION * self.open_file_limit):
            _logger.error(
                "%d connections are open, and new ones are dropped at the open file limit of %d. "
                "Raise the limit (ulimit -n), or add an API process.",
                len(self.connections),
                self.open_file_limit,
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._stall_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._stalled_check_count = 0
        # httptools buffers a URL or a header of any length.
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's URL and headers exceed {_MAX_HEADER_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def resume_writing(self) -> None:
        self._stalled_check_count = 0
        super().resume_writing()

    def _schedule_stall_check(self) -> None:
        self._stall_timer = self.loop.call_later(self.stall_seconds / _STALL_CHECK_COUNT, self._check_stall)

    def _check_stall(self) -> None:
        """A connection is stalled while it waits on the client, to read or to write, and no bytes move."""
        unsent_bytes = self.transport.get_write_buffer_size()
        has_active_request = self.cycle is not None and not self.cycle.response_complete
        awaits_input = not has_active_request or (self.cycle.more_body and not self.flow.read_paused)
        if unsent_bytes == self._unsent_bytes and (awaits_input or unsent_bytes > 0):
            self._stalled_check_count += 1
        else:
            self._stalled_check_count = 0
        self._unsent_bytes = unsent_bytes
        if self._stalled_check_count <= _STALL_CHECK_COUNT:
            self._schedule_stall_check()
            return
        # Idle connections are closed without a log line.
        if unsent_bytes or has_active_request:
            _logger.warning("Closed a connection that stalled for %g s", self.stall_seconds)
        self.transport.abort()
