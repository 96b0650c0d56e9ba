"""Every HTTP error is an RFC 9457 problem document, with the same `code` and `detail` fields as a failed job."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from obstore.exceptions import BaseError as StoreError
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException

from swishpress.api.errors import Code, SwishpressError, is_out_of_space
from swishpress.api.options import format_validation_errors
from swishpress.jobs.job import STORAGE_FULL_FAILURE, Failure
from swishpress_service.error_pages import render_error_response

REQUEST_TOO_LARGE_DETAIL = "The request exceeds SWISHPRESS_MAX_UPLOAD_BYTES. Send fewer rows, or raise that setting."
UNAUTHORIZED_DETAIL = "Send a valid API key, as Authorization: Bearer KEY."
_INTERNAL_ERROR_DETAIL = "The request hit a bug in Swishpress. The service's log has the traceback."
_OUTAGE_DETAIL = "The service cannot reach its database or store. Try again shortly."
_MEDIA_TYPE = "application/problem+json"
# The error code for each HTTP status, and an example detail for the OpenAPI document.
_ERRORS_BY_STATUS: dict[int, tuple[Code, str]] = {
    400: (Code.INVALID_REQUEST, "Invalid multipart data."),
    401: (Code.UNAUTHORIZED, UNAUTHORIZED_DETAIL),
    403: (Code.FORBIDDEN, "Without API keys, the service accepts only same-origin requests to localhost."),
    404: (Code.NOT_FOUND, "There is no job with this id."),
    409: (Code.CONFLICT, "The job is running, so it has no model."),
    413: (Code.LIMIT_EXCEEDED, REQUEST_TOO_LARGE_DETAIL),
    416: (Code.INVALID_REQUEST, "The range starts past the end of the file."),
    422: (Code.INVALID_REQUEST, "tolerence: no such field; did you mean tolerance?"),
    429: (Code.TOO_MANY_JOBS, "You have 1000 queued jobs, which is the limit."),
    500: (Code.INTERNAL, _INTERNAL_ERROR_DETAIL),
    503: (Code.UNAVAILABLE, _OUTAGE_DETAIL),
    507: (STORAGE_FULL_FAILURE.code, STORAGE_FULL_FAILURE.detail),
}
# A code with several statuses maps to the last of them.
_STATUS_BY_CODE = {code: status for status, (code, _) in _ERRORS_BY_STATUS.items()} | {Code.DEVICE_UNAVAILABLE: 422}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "10"}, 503: {"Retry-After": "2"}}
_OUTAGE_ERRORS = (OperationalError, PoolTimeoutError, StoreError, OSError)
_logger = logging.getLogger("swishpress.api")


class Problem(Failure):
    type: str = "about:blank"
    title: str
    status: int


def _build_problem(status: int, detail: str, code: Code | None = None) -> dict[str, Any]:
    default_code, _ = _ERRORS_BY_STATUS.get(status, _ERRORS_BY_STATUS[400])
    problem = Problem(code=code or default_code, detail=detail, title=HTTPStatus(status).phrase, status=status)
    return problem.model_dump(mode="json")


def _build_problem_response(
    status: int, detail: str, headers: Mapping[str, str] | None = None, code: Code | None = None
) -> JSONResponse:
    headers = headers or _HEADERS_BY_STATUS.get(status)
    return JSONResponse(_build_problem(status, detail, code), status, headers, _MEDIA_TYPE)


def describe_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI responses for a route's error `statuses`, and for those that any route may return."""
    responses: dict[int | str, dict[str, Any]] = {}
    for status in sorted({*statuses, 401, 403, 413, 500, 503}):
        code, detail = _ERRORS_BY_STATUS[status]
        content = {"schema": {"$ref": "#/components/schemas/Problem"}, "example": _build_problem(status, detail)}
        responses[status] = {"description": f"`{code}`", "content": {_MEDIA_TYPE: content}}
    return responses


def build_error_response(error: Exception) -> JSONResponse:
    match error:
        case SwishpressError():
            return _build_problem_response(_STATUS_BY_CODE[error.code], error.detail, code=error.code)
        case RequestValidationError():
            return _build_problem_response(422, format_validation_errors(error.errors()))
        case _ if is_out_of_space(error):
            return _build_problem_response(507, STORAGE_FULL_FAILURE.detail)
        case HTTPException(status_code=413):
            return _build_problem_response(413, REQUEST_TOO_LARGE_DETAIL)
        case HTTPException():
            return _build_problem_response(error.status_code, error.detail, error.headers)
        case _ if isinstance(error, _OUTAGE_ERRORS):
            _logger.error("A request failed: %s", error)
            return _build_problem_response(503, _OUTAGE_DETAIL)
    _logger.error("A request raised an unexpected error", exc_info=error)
    return _build_problem_response(500, _INTERNAL_ERROR_DETAIL)


def install_error_handlers(app: FastAPI) -> None:
    async def handle_error(request: Request, error: Exception) -> Response:
        return render_error_response(request.scope, build_error_response(error))

    for error_type in (SwishpressError, RequestValidationError, HTTPException, *_OUTAGE_ERRORS, Exception):
        app.add_exception_handler(error_type, handle_error)
