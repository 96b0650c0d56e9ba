"""Routes that poll, stream, list, finish, cancel and delete jobs. A route's `name` is its OpenAPI operationId."""

import math
from collections.abc import AsyncIterable
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from swishpress.api.errors import Code, SwishpressError
from swishpress.jobs.job import Job, JobPage, Status
from swishpress.jobs.table import build_job_summary
from swishpress_service.dependencies import (
    PREFER_PARAMETER,
    BackendDependency,
    JobDependency,
    JobId,
    build_job_response,
    find_job,
    get_job_reader,
)
from swishpress_service.form import METADATA_KEY_PATTERN
from swishpress_service.problems import describe_errors
from swishpress_service.serialization import MAX_LIST_ITEM_BYTES, encode_job, serialize_job_summary, truncate_job_fields

router = APIRouter(tags=["jobs"])


class JobQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    status: Status | None = None
    metadata: list[Annotated[str, Field(pattern=rf"^{METADATA_KEY_PATTERN}:[^\x00]*$", max_length=2000)]] = Field(
        default=[], max_length=32, description="`key:value`. A job must match them all."
    )
    limit: int = Field(default=50, ge=1, le=500)
    cursor: int | None = Field(default=None, ge=0, lt=2**31, description="From the previous page's `next`.")


@router.get(
    "/jobs/{id}",
    response_model=Job,
    responses=describe_errors(404, 422),
    openapi_extra={"parameters": [PREFER_PARAMETER]},
)
async def get_job(
    request: Request, id: JobId, full: Annotated[bool, Query(description="Truncate no field.")] = False
) -> Response:
    """Until the job ends, `Retry-After` says when to poll again. A failed job's `error` gives the cause and the fix."""
    return await build_job_response(request, await find_job(request, id), full=full)


@router.get("/jobs", responses=describe_errors(422))
def list_jobs(request: Request, backend: BackendDependency, query: Annotated[JobQuery, Query()]) -> JobPage:
    """Newest first, without their reports."""
    metadata = dict(pair.split(":", 1) for pair in query.metadata)
    rows, next_cursor = backend.table.list_jobs(request.user, query.status, metadata, query.cursor, query.limit)
    items = [truncate_job_fields(serialize_job_summary(row), MAX_LIST_ITEM_BYTES) for row in rows]
    next_query = urlencode(query.model_dump(mode="json", exclude_none=True) | {"cursor": next_cursor}, doseq=True)
    return JobPage(items=items, next=f"/jobs?{next_query}" if next_cursor else None)


async def _require_waiter_capacity(request: Request) -> None:
    if not get_job_reader(request).has_waiter_capacity():
        raise HTTPException(
            503, "Too many requests are waiting for jobs. Poll instead.", {"Retry-After": "2", "Connection": "close"}
        )


@router.get(
    "/jobs/{id}/events",
    name="follow_job",
    response_class=EventSourceResponse,
    responses=describe_errors(404),
    dependencies=[Depends(_require_waiter_capacity)],
)
async def stream_job_events(request: Request, job: JobDependency) -> AsyncIterable[ServerSentEvent]:
    """A `progress` event at each change, then one `done` event. The data of each is the job."""
    previous_state = None
    try:
        async for row in get_job_reader(request).poll_row(job, math.inf):
            state = (row["status"], row.get("position"), build_job_summary(row).progress)
            if state != previous_state:
                event = "done" if Status(row["status"]).is_final else "progress"
                yield ServerSentEvent(event=event, raw_data=encode_job(row).decode())
            previous_state = state
    except SwishpressError:
        # The job was deleted. The status line has already been sent, so the stream just ends.
        return


@router.post(
    "/jobs/{id}/finish",
    response_model=Job,
    responses=describe_errors(404, 409),
    openapi_extra={"parameters": [PREFER_PARAMETER]},
)
async def finish_job(request: Request, backend: BackendDependency, job: JobDependency) -> Response:
    """Ends the search now, so that the job evaluates its candidates. A queued job does so as soon as it starts."""
    if build_job_summary(job).kind == "verify":
        raise SwishpressError(Code.CONFLICT, "A verify job has no search to end. Wait for it, or cancel it.")
    await run_in_threadpool(backend.table.request_finish, job["id"])
    job = await find_job(request, job["id"])
    # A repeated request is not a conflict, so that a client can retry after a lost response.
    if not job["finish_requested"] or job["status"] == Status.CANCELLED:
        raise SwishpressError(
            Code.CONFLICT, f"The job's status is already {job['status']}, so it has no search to end."
        )
    return await build_job_response(request, job)


@router.post("/jobs/{id}/cancel", response_model=Job, responses=describe_errors(404, 409))
async def cancel_job(request: Request, backend: BackendDependency, job: JobDependency) -> Response:
    """Stops a queued or running job. Cancelling it again changes nothing."""
    await run_in_threadpool(backend.table.cancel_job, job["id"])
    job = await find_job(request, job["id"])
    if job["status"] != Status.CANCELLED:
        raise SwishpressError(Code.CONFLICT, f"The job has already {job['status']}. DELETE removes it.")
    return await build_job_response(request, job)


@router.delete("/jobs/{id}", status_code=204, responses=describe_errors(404))
def delete_job(backend: BackendDependency, job: JobDependency) -> None:
    """Stops the job if it is running, and removes it with its files."""
    backend.delete_job(job["id"])
