"""Checks that run before a request's body is read: its API key, origin, declared size and the owner's queue quota."""

import hashlib
import re

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from swishpress.api.errors import Code, SwishpressError
from swishpress.jobs.settings import Settings
from swishpress_service.error_pages import render_error_response
from swishpress_service.problems import REQUEST_TOO_LARGE_DETAIL, UNAUTHORIZED_DETAIL, build_error_response

_PUBLIC_PATH = re.compile(r"/(healthz|readyz|docs|openapi\.json|static/.*|swagger/.*)?")
_LOOPBACK_HOST = re.compile(rb"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class AdmissionMiddleware:
    """Sets `scope["user"]` to the owner of the request's API key, or to "" if the service has no keys."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        # Keys are looked up by hash, so that the lookup time reveals nothing about a key.
        self._owners_by_key_hash = {_hash_key(key.encode()): owner for key, owner in settings.api_keys.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler: ASGIApp | Response = self._app
        if scope["type"] == "http":
            try:
                await self._check_request(scope, dict(scope["headers"]))
            except Exception as error:
                handler = render_error_response(scope, build_error_response(error))
        await handler(scope, receive, send)

    async def _check_request(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        if not self._owners_by_key_hash:
            _require_local_origin(headers)
            scope["user"] = ""
        elif not _PUBLIC_PATH.fullmatch(scope["path"]):
            scope["user"] = self._authenticate_owner(headers)
        if int(headers.get(b"content-length", 0)) > self._settings.max_upload_bytes:
            raise SwishpressError(Code.LIMIT_EXCEEDED, REQUEST_TOO_LARGE_DETAIL)
        if scope["method"] == "POST" and scope["path"] in ("/compress", "/verify"):
            idempotency_key = headers.get(b"idempotency-key", b"").decode("latin-1")
            await run_in_threadpool(self._check_queue_quota, scope, idempotency_key)

    def _authenticate_owner(self, headers: dict[bytes, bytes]) -> str:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        owner = self._owners_by_key_hash.get(_hash_key(key.strip()))
        if scheme.lower() != b"bearer" or owner is None:
            raise SwishpressError(Code.UNAUTHORIZED, UNAUTHORIZED_DETAIL)
        return owner

    def _check_queue_quota(self, scope: Scope, idempotency_key: str) -> None:
        table = scope["app"].state.backend.table
        max_count = self._settings.max_queued_jobs
        if table.count_queued_jobs(scope["user"]) < max_count:
            return
        # A retried submission adds no job.
        if idempotency_key and table.find_by_idempotency_key(scope["user"], idempotency_key):
            return
        raise SwishpressError(
            Code.TOO_MANY_JOBS,
            f"You have {max_count} queued jobs, which is the limit. Wait until one starts, or cancel one.",
        )


def _hash_key(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _require_local_origin(headers: dict[bytes, bytes]) -> None:
    """Any web page can make a browser call a loopback address, by a cross-origin request or by DNS rebinding."""
    host = headers.get(b"host", b"")
    is_proxied = any(name.startswith((b"forwarded", b"x-forwarded-", b"x-real-ip")) for name in headers)
    is_cross_origin = headers.get(b"origin") not in (None, b"http://" + host)
    if is_proxied or is_cross_origin or not _LOOPBACK_HOST.fullmatch(host):
        raise SwishpressError(
            Code.FORBIDDEN,
            "Without API keys, the service accepts only same-origin requests to localhost, with no proxy. "
            "Set SWISHPRESS_API_KEYS.",
        )
