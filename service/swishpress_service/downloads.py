"""Routes that download a job's models and report."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from pydantic import BaseModel
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from swishpress.api.errors import Code, SwishpressError
from swishpress.api.report import Candidate, Report
from swishpress.api.upgrade import JsonObject
from swishpress.jobs.backend import Backend
from swishpress.jobs.database import Row
from swishpress.jobs.job import Status
from swishpress.jobs.store import get_candidate_key, get_external_data_key
from swishpress.jobs.table import build_job_summary
from swishpress_service.dependencies import BackendDependency, JobDependency
from swishpress_service.problems import describe_errors
from swishpress_service.serialization import serialize_job

router = APIRouter(tags=["results"])
_BINARY_MEDIA_TYPE = "application/octet-stream"
_BINARY_CONTENT = {_BINARY_MEDIA_TYPE: {"schema": {"type": "string", "contentMediaType": _BINARY_MEDIA_TYPE}}}
_FILE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The file. Its ETag is its SHA-256.", "content": _BINARY_CONTENT},
    206: {"description": "The requested range.", "content": _BINARY_CONTENT},
    304: {"description": "The file matches If-None-Match."},
    **describe_errors(404, 409, 416, 422),
}
_SINGLE_RANGE = re.compile(r"bytes=(\d{0,18})-(\d{0,18})")


class DownloadHeaders(BaseModel):
    range: str | None = None
    if_range: str | None = None
    if_none_match: str | None = None


HeadersDependency = Annotated[DownloadHeaders, Header()]


@dataclass(frozen=True)
class _StoredFile:
    key: str
    download_name: str
    size: int
    sha256: str


@router.get("/jobs/{id}/report", response_model=Report, responses=describe_errors(404, 409))
def get_report(job: JobDependency) -> Response:
    """A job that failed its tolerance also has a report."""
    return Response(to_json(_require_report(job, "report")), media_type="application/json")


@router.get("/jobs/{id}/report.html", response_class=HTMLResponse, responses=describe_errors(404, 409))
def get_report_page(request: Request, job: JobDependency) -> Response:
    """The report with its charts, as one self-contained file."""
    report = Report.model_validate(_require_report(job, "report"))
    return HTMLResponse(report.html(f"{_get_public_url(request)}/jobs/{job['id']}/"))


@router.get("/jobs/{id}/model", response_class=Response, responses=_FILE_RESPONSES)
def get_model(backend: BackendDependency, job: JobDependency, headers: HeadersDependency) -> Response:
    """The delivered model. Only a compress job that succeeded has one."""
    return _stream_file(backend, _locate_model(job, _find_delivered_candidate(job)), headers)


@router.get("/jobs/{id}/model_data", response_class=Response, responses=_FILE_RESPONSES)
def get_model_data(backend: BackendDependency, job: JobDependency, headers: HeadersDependency) -> Response:
    """The external data of a model over 2 GiB. Save it beside the model, under the name in the report's `side_file`."""
    return _stream_file(backend, _locate_external_data(job, _find_delivered_candidate(job)), headers)


@router.get("/jobs/{id}/candidates/{n}/model", response_class=Response, responses=_FILE_RESPONSES)
def get_candidate(backend: BackendDependency, job: JobDependency, n: int, headers: HeadersDependency) -> Response:
    """Any model that the report lists. Only the delivered one is guaranteed to be within the tolerance."""
    return _stream_file(backend, _locate_model(job, _find_candidate(job, n)), headers)


@router.get("/jobs/{id}/candidates/{n}/model_data", response_class=Response, responses=_FILE_RESPONSES)
def get_candidate_data(backend: BackendDependency, job: JobDependency, n: int, headers: HeadersDependency) -> Response:
    """That candidate's external data file, if it has one."""
    return _stream_file(backend, _locate_external_data(job, _find_candidate(job, n)), headers)


def _get_public_url(request: Request) -> str:
    """Return the service's URL as the caller sees it. A forged header changes only the links in the forger's copy."""

    def get_forwarded_value(name: str) -> str:
        # Each proxy in a chain appends its own value.
        return request.headers.get(f"x-forwarded-{name}", "").partition(",")[0].strip()

    scheme = "https" if get_forwarded_value("proto") == "https" else request.url.scheme
    host = get_forwarded_value("host") or request.url.netloc
    return f"{scheme}://{host}/{get_forwarded_value('prefix').strip('/')}".rstrip("/")


def read_delivered_model(backend: Backend, job: Row) -> Iterable[bytes]:
    """Stream the ONNX file, without its external data."""
    return _read_stored_file(backend, _locate_model(job, _find_delivered_candidate(job)))


def _read_stored_file(
    backend: Backend, file: _StoredFile, byte_range: tuple[int, int] | None = None
) -> Iterable[bytes]:
    try:
        return backend.store.read_object(file.key, byte_range)
    except FileNotFoundError:
        raise SwishpressError(Code.NOT_FOUND, "The job's files have been deleted.") from None


def _require_compression_job(job: Row) -> None:
    if build_job_summary(job).kind == "verify":
        raise SwishpressError(Code.CONFLICT, "A verify job has a report, and no model to download.")


def _find_delivered_candidate(job: Row) -> Candidate:
    _require_compression_job(job)
    if job["status"] != Status.SUCCEEDED:
        raise _create_missing_result_error(job, "model")
    return Report.model_validate(_require_report(job, "model")).delivered


def _find_candidate(job: Row, index: int) -> Candidate:
    _require_compression_job(job)
    candidates = Report.model_validate(_require_report(job, "candidates")).candidates
    if not 0 <= index < len(candidates):
        raise SwishpressError(Code.NOT_FOUND, f"The report lists candidates 0 to {len(candidates) - 1}.")
    return candidates[index]


def _locate_model(job: Row, candidate: Candidate) -> _StoredFile:
    external_data_size = candidate.side_file.bytes if candidate.side_file else 0
    key = get_candidate_key(job["id"], job["attempt"], candidate.index)
    suffix = "" if candidate.delivered else f".candidate-{candidate.index}"
    return _StoredFile(key, f"{job['id']}{suffix}.onnx", candidate.bytes - external_data_size, candidate.sha256)


def _locate_external_data(job: Row, candidate: Candidate) -> _StoredFile:
    external_data = candidate.side_file
    if external_data is None:
        raise SwishpressError(Code.NOT_FOUND, "This model has no external data: its ONNX file holds all its weights.")
    key = get_external_data_key(job["id"], job["attempt"], candidate.index)
    return _StoredFile(key, external_data.name, external_data.bytes, external_data.sha256)


def _require_report(job: Row, resource_name: str) -> JsonObject:
    """Return the job's report, or raise an error that names `resource_name` as missing."""
    if job["report"] is None:
        raise _create_missing_result_error(job, resource_name)
    report: JsonObject = serialize_job(job)["report"]
    return report


def _create_missing_result_error(job: Row, resource_name: str) -> SwishpressError:
    detail = f"The job's status is {job['status']}, and it has no {resource_name}."
    if job["error"]:
        detail += f" {job['error']['detail']}"
    elif not job["finished_at"]:
        detail += " Poll it until it ends."
    return SwishpressError(Code.CONFLICT, detail)


def _stream_file(backend: Backend, file: _StoredFile, request_headers: DownloadHeaders) -> Response:
    etag = f'"{file.sha256}"'
    headers = {"ETag": etag, "Accept-Ranges": "bytes"}
    if request_headers.if_none_match == "*" or etag in (request_headers.if_none_match or ""):
        return Response(status_code=304, headers=headers)
    byte_range = _parse_range(request_headers.range, file.size) if request_headers.if_range in (None, etag) else None
    start, end = byte_range or (0, file.size)
    headers["Content-Length"] = str(end - start)
    headers["Content-Disposition"] = f'attachment; filename="{quote(file.download_name, safe="")}"'
    if byte_range:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{file.size}"
    chunks = _read_stored_file(backend, file, byte_range)
    return StreamingResponse(map(memoryview, chunks), 206 if byte_range else 200, headers, _BINARY_MEDIA_TYPE)


def _parse_range(header: str | None, file_size: int) -> tuple[int, int] | None:
    """Return [start, end). As RFC 9110 allows, any header but one well-formed range gives None: the whole file."""
    match = _SINGLE_RANGE.fullmatch(header or "")
    first, last = match.groups() if match else ("", "")
    if not (first or last) or (first and last and int(last) < int(first)):
        return None
    # Without `first`, `last` is the length of a suffix.
    start = int(first) if first else max(0, file_size - int(last))
    if start >= file_size:
        raise HTTPException(
            416, "The range starts past the end of the file.", {"Content-Range": f"bytes */{file_size}"}
        )
    end = min(file_size, int(last) + 1) if first and last else file_size
    return start, end
