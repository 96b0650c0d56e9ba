"""POST /compress and POST /verify: store the files, commit the job's row, and notify a worker."""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import IO, Annotated, Any

from fastapi import APIRouter, Depends, File, Header, Request, Response, UploadFile
from sqlalchemy.exc import IntegrityError
from starlette.concurrency import run_in_threadpool

from swishpress.api.errors import Code, SwishpressError, require_goal_for_start_from
from swishpress.api.options import Options
from swishpress.jobs.backend import Backend
from swishpress.jobs.database import Row
from swishpress.jobs.job import Job, Upload
from swishpress.jobs.routing import GPU_DEVICES, find_unserved_devices, get_job_device
from swishpress.jobs.store import get_job_prefix, get_upload_key
from swishpress.jobs.table import Submission
from swishpress_service.dependencies import PREFER_PARAMETER, BackendDependency, build_job_response
from swishpress_service.downloads import read_delivered_model
from swishpress_service.form import (
    CompressForm,
    JobForm,
    VerifyForm,
    list_sent_fields,
    reject_compress_fields,
    reject_repeated_fields,
)
from swishpress_service.form_parsing import FormRoute
from swishpress_service.problems import describe_errors
from swishpress_service.webhooks import create_signer, require_listed_host

router = APIRouter(tags=["jobs"], route_class=FormRoute)
_MAX_FILE_NAME_LENGTH = 255
_CHUNK_BYTES = 2**20
_LOCATION_HEADER = {"Location": {"description": "Where to poll the job.", "schema": {"type": "string"}}}
_logger = logging.getLogger("swishpress.api")

# Each input file's description, and its content unless it was given by URI.
_InputFiles = list[tuple[Upload, IO[bytes] | None]]
IdempotencyKey = Annotated[
    str | None, Header(max_length=255, description="A retry with the same key and content returns the same job.")
]


_ROUTE_OPTIONS: dict[str, Any] = {
    "status_code": 202,
    "response_model": Job,
    "responses": {
        200: {"model": Job, "description": "The job ended within `Prefer: wait`.", "headers": _LOCATION_HEADER},
        202: {"description": "The job was accepted, and will end.", "headers": _LOCATION_HEADER},
        **describe_errors(400, 404, 422, 429, 507),
    },
    "openapi_extra": {"parameters": [PREFER_PARAMETER]},
}


@router.post("/compress", name="compress", dependencies=[Depends(reject_repeated_fields)], **_ROUTE_OPTIONS)
async def post_compress_job(
    request: Request,
    form: Annotated[CompressForm, File()],
    backend: BackendDependency,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Start a job. The files are parsed by a worker, so an invalid file fails the job and not this request."""
    return await _accept_job(request, backend, form, idempotency_key)


@router.post(
    "/verify",
    name="verify",
    dependencies=[Depends(reject_repeated_fields), Depends(reject_compress_fields)],
    **_ROUTE_OPTIONS,
)
async def post_verify_job(
    request: Request,
    form: Annotated[VerifyForm, File()],
    backend: BackendDependency,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Start a job that checks whether `candidate` can replace `original`. It fails, with a report, if it cannot.

    Every row is a test row, so leave out those on which the candidate was trained or calibrated.
    """
    return await _accept_job(request, backend, form, idempotency_key)


async def _accept_job(request: Request, backend: Backend, form: JobForm, idempotency_key: str | None) -> Response:
    # FastAPI passes each missing field's default to the form, which then counts it as set.
    form.model_fields_set.intersection_update(await list_sent_fields(request))
    row = await run_in_threadpool(submit_job, backend, form, request.user, idempotency_key or None)
    return await build_job_response(request, row, 202, {"Location": f"/jobs/{row['id']}"})


def submit_job(backend: Backend, form: JobForm, owner: str, idempotency_key: str | None) -> Row:
    """Return the new job's row, or the row of the job that already has `idempotency_key`."""
    files = _collect_input_files(backend, form)
    start_id = form.start_from if isinstance(form, CompressForm) else None
    if start_id is not None:
        # The earlier job is read only after the check for a retry, since it may have been deleted by then.
        files.append((Upload(field="start_from", name=start_id, bytes=0), None))
    submission = Submission(
        options=form.to_options(),
        uploads=[upload for upload, _ in files],
        owner=owner,
        metadata=form.parse_metadata(),
        webhook_url=form.webhook_url,
        idempotency_key=idempotency_key,
    )
    if existing_row := _find_existing_job(backend, submission, files):
        return existing_row
    _validate_against_service(backend, form, owner)
    if start_id is None:
        return _create_job(backend, submission, files)
    require_goal_for_start_from(form.goal)
    with tempfile.TemporaryFile() as copy:
        _copy_earlier_model(backend, start_id, owner, copy)
        files[-1] = (Upload(field="start_from", name=start_id, bytes=copy.tell()), copy)
        copy.seek(0)
        return _create_job(backend, replace(submission, uploads=[upload for upload, _ in files]), files)


def _copy_earlier_model(backend: Backend, job_id: str, owner: str, destination: IO[bytes]) -> None:
    """The new job gets its own copy, so that it does not depend on the earlier job's files."""
    row = backend.table.get_rows([job_id]).get(job_id) if job_id.isascii() and job_id.isalnum() else None
    if row is None or row["owner"] != owner:
        raise SwishpressError(Code.INVALID_REQUEST, "start_from: there is no job with this id. GET /jobs lists yours.")
    try:
        destination.writelines(read_delivered_model(backend, row))
    except SwishpressError as error:
        raise SwishpressError(Code.INVALID_REQUEST, f"start_from: {error.detail}") from None


def _create_job(backend: Backend, submission: Submission, files: _InputFiles) -> Row:
    job_id = uuid.uuid4().hex
    backend.table.schedule_orphan_check(job_id)
    try:
        fingerprint = _store_and_hash_files(backend, job_id, submission, files)
        row = backend.table.create_job(job_id, replace(submission, fingerprint=fingerprint))
    except Exception as error:
        # The commit may have succeeded although its response was lost. Cleanup deletes any files that remain here.
        with contextlib.suppress(Exception):
            if not backend.table.get_rows([job_id]):
                backend.store.delete_prefix(get_job_prefix(job_id))
        # A concurrent request with the same key committed first.
        if isinstance(error, IntegrityError) and (existing_row := _find_existing_job(backend, submission, files)):
            return existing_row
        raise
    _logger.info("accepted", extra={"job_id": job_id, "owner": submission.owner})
    backend.notify_workers([row])
    return row


def _collect_input_files(backend: Backend, form: JobForm) -> _InputFiles:
    files: _InputFiles = []
    for field in form.file_fields:
        if uri := getattr(form, f"{field}_uri"):
            files.append((backend.sources.describe_object(field, uri), None))
        if file := getattr(form, field):
            files.append(_prepare_upload(field, file))
    for field in form.external_data_fields:
        files += [_prepare_upload(field, file) for file in getattr(form, field)]
    return files


def _prepare_upload(field: str, file: UploadFile) -> tuple[Upload, IO[bytes]]:
    # A small upload is spooled in memory. `fileno` moves it to a real file, which the hashing thread needs.
    file.file.fileno()
    file.file.flush()
    name = (file.filename or field)[-_MAX_FILE_NAME_LENGTH:].replace("\0", "")
    return Upload(field=field, name=name, bytes=file.size or 0), file.file


def _store_and_hash_files(backend: Backend, job_id: str, submission: Submission, files: _InputFiles) -> str | None:
    """Store the uploads. Return the request's fingerprint, or None if it has no idempotency key."""
    # Hashing takes about as long as storing, so they run concurrently.
    with ThreadPoolExecutor(1) as pool:
        fingerprint_future = None
        if submission.idempotency_key:
            fingerprint_future = pool.submit(_compute_fingerprint, submission.options.model_dump(), submission, files)
        for index, (_, content) in enumerate(files):
            if content is not None:
                backend.store.write_object(get_upload_key(job_id, index), content)
    return fingerprint_future.result() if fingerprint_future else None


def _compute_fingerprint(options: dict[str, object], submission: Submission, files: _InputFiles) -> str:
    """Hash the whole request. Fingerprints are stored, so this format must not change."""
    description: list[object] = [options, submission.metadata, submission.webhook_url]
    # The id of an earlier job identifies its model.
    description += [[upload.field, upload.name] for upload, _ in files if upload.field == "start_from"]
    files = [(upload, content) for upload, content in files if upload.field != "start_from"]
    description += [[upload.field, upload.bytes, upload.uri, upload.etag] for upload, _ in files]
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for upload, content in files:
        if content is not None:
            # `pread` does not move the file position, which the thread that stores the file is using.
            for offset in range(0, upload.bytes, _CHUNK_BYTES):
                digest.update(os.pread(content.fileno(), _CHUNK_BYTES, offset))
    return digest.hexdigest()


def _find_existing_job(backend: Backend, submission: Submission, files: _InputFiles) -> Row | None:
    """Return the job that has the submission's idempotency key. Raises if that job's request was different."""
    if submission.idempotency_key is None:
        return None
    row = backend.table.find_by_idempotency_key(submission.owner, submission.idempotency_key)
    if row is None:
        return None
    # The stored fingerprint hashes the options as an earlier version dumped them, without the fields added since.
    has_same_options = Options.model_validate(row["options"]).model_dump() == submission.options.model_dump()
    if not has_same_options or row["fingerprint"] != _compute_fingerprint(row["options"], submission, files):
        raise SwishpressError(
            Code.INVALID_REQUEST, "This Idempotency-Key was used with other files or options. Send a new key."
        )
    return row


def _validate_against_service(backend: Backend, form: JobForm, owner: str) -> None:
    """Reject a job that this service's settings or workers cannot serve."""
    max_time_budget = backend.settings.max_time_budget
    if "time_budget" not in form.rejected_fields and form.time_budget > max_time_budget:
        raise SwishpressError(
            Code.INVALID_REQUEST,
            f"time_budget: this service allows at most {max_time_budget:g} seconds; got {form.time_budget:g}",
        )
    device = get_job_device(form)
    if device in GPU_DEVICES and not backend.settings.wait_for_gpu:
        failure = find_unserved_devices(backend.worker_registry.count_live_workers()).get(device)
        if failure:
            raise SwishpressError(failure.code, failure.detail)
    if form.webhook_url is not None:
        require_listed_host(form.webhook_url, backend.settings)
        create_signer(owner, backend.settings)
