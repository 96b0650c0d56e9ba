"""FastAPI dependencies shared by the routes, and the function that builds every job response."""

import re
from typing import Annotated, Any

from fastapi import Depends, Path, Request, Response

from swishpress.jobs.backend import Backend
from swishpress.jobs.database import Row
from swishpress.jobs.job import Status
from swishpress_service.job_reader import BatchedJobReader
from swishpress_service.serialization import encode_job

EXAMPLE_JOB_ID = "6f1c0b7e2a9d4c53b8e4f0a1d2c3b4a5"
_MAX_WAIT_SECONDS = 600
_WAIT_PREFERENCE = re.compile(r'(?:^|,)\s*wait\s*=\s*"?(\d{1,9})\b', re.IGNORECASE)
PREFER_PARAMETER: dict[str, Any] = {
    "name": "Prefer",
    "in": "header",
    "description": f"`wait=N` delays the response until the job ends, for at most N seconds (max {_MAX_WAIT_SECONDS}).",
    "schema": {"type": "string"},
    "example": "wait=1",
}

JobId = Annotated[str, Path(examples=[EXAMPLE_JOB_ID])]


async def _get_backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


def get_job_reader(request: Request) -> BatchedJobReader:
    job_reader: BatchedJobReader = request.app.state.job_reader
    return job_reader


async def find_job(request: Request, id: JobId) -> Row:
    return await get_job_reader(request).read_row(id, request.user)


BackendDependency = Annotated[Backend, Depends(_get_backend)]
JobDependency = Annotated[Row, Depends(find_job)]


async def build_job_response(
    request: Request, row: Row, status_code: int = 200, headers: dict[str, str] | None = None, *, full: bool = False
) -> Response:
    """Apply the request's `Prefer: wait`, and return the job. If it ended during the wait, the status code is 200."""
    headers = headers or {}
    job_reader = get_job_reader(request)
    if preference := _WAIT_PREFERENCE.search(request.headers.get("prefer", "")):
        if job_reader.has_waiter_capacity():
            wait_seconds = min(int(preference[1]), _MAX_WAIT_SECONDS)
            headers["Preference-Applied"] = f"wait={wait_seconds}"
            async for latest_row in job_reader.poll_row(row, wait_seconds):
                row = latest_row
                # A disconnected client must not count against the waiter limit.
                if await request.is_disconnected():
                    break
        else:
            headers["Connection"] = "close"
        if Status(row["status"]).is_final:
            status_code = 200
    if not Status(row["status"]).is_final:
        headers["Retry-After"] = "1"
    return Response(encode_job(row, full=full), status_code, headers, "application/json")
