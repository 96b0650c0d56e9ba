"""A client for a running service. Importing it does not load torch."""

import contextlib
import hashlib
import io
import json
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import httpx

from swishpress.api.errors import Code, SwishpressError
from swishpress.api.options import Options, VerifyOptions
from swishpress.api.report import Candidate
from swishpress.files import File
from swishpress.jobs.forward_compatibility import parse_forward_compatible
from swishpress.jobs.job import Failure, Job, JobPage, JobSummary, Status
from swishpress.jobs.retry import call_with_retries
from swishpress.progress import Progress
from swishpress.staging import CandidateLike, DatasetLike, ModelLike, stage_input_files, stage_verification_files

_LONG_POLL_SECONDS = 30
_REQUEST_TIMEOUT_SECONDS = 300
_MAX_RETRY_DELAY_SECONDS = 5
# The slowest rate at which the service is expected to copy uploads to its object store.
_MIN_STORE_BYTES_PER_SECOND = 5e6
_CHUNK_BYTES = 2**20
_RETRYABLE_STATUSES = (429, 502, 503, 504)


class _RetryableError(Exception):
    """Wraps the `error` to raise if retries run out. `retry_after` is the delay that the service requested."""

    def __init__(self, error: SwishpressError, retry_after: float = 0) -> None:
        self.error = error
        self.retry_after = retry_after


class _LargeChunkReader(io.FileIO):
    """Ignores the 64 kB read size of httpx, at which the overhead of each chunk dominates the upload time."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(_CHUNK_BYTES)


class Client:
    """`url` and `api_key` default to SWISHPRESS_URL and SWISHPRESS_API_KEY.

    While the service is unreachable or busy, a request is retried for `retry_timeout` seconds. A retry never starts a
    second job.
    """

    def __init__(self, url: str | None = None, *, api_key: str | None = None, retry_timeout: float = 60) -> None:
        api_key = api_key or os.environ.get("SWISHPRESS_API_KEY")
        self.url = url or os.environ.get("SWISHPRESS_URL", "http://127.0.0.1:8000")
        self._retry_timeout = retry_timeout
        if not self.url.startswith(("http://", "https://")):
            raise SwishpressError(
                Code.INVALID_REQUEST, f"The service's URL must start with http:// or https://; got {self.url!r}."
            )
        is_loopback = re.fullmatch(r"localhost|127[.\d]+|::1", httpx.URL(self.url).host)
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=_create_timeout(_REQUEST_TIMEOUT_SECONDS),
            # A proxy cannot reach this machine's loopback address, and must not receive the files and the API key.
            trust_env=not is_loopback,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def submit(
        self,
        model: ModelLike,
        dataset: DatasetLike,
        *,
        eval_dataset: DatasetLike | None = None,
        model_data: Sequence[str | Path] | None = None,
        example_input: Any = None,
        metadata: Mapping[str, str] | None = None,
        webhook_url: str | None = None,
        idempotency_key: str | None = None,
        start_from: JobSummary | str | None = None,
        **options: Any,
    ) -> Job:
        """Takes the arguments of `swishpress.compress`, except `accept` and `checkpoint`.

        A model or dataset may be an `s3://` URI. `start_from` is an earlier job that succeeded, or its id.
        """
        job_options = Options(**options)
        start_id = start_from.id if isinstance(start_from, JobSummary) else start_from
        uris = _select_uris(model=model, dataset=dataset, eval_dataset=eval_dataset)
        with stage_input_files(model, dataset, eval_dataset, model_data, example_input, job_options) as files:
            uploads = [("model", files.model), ("dataset", files.dataset), ("eval_dataset", files.eval_dataset)]
            uploads += [("model_data", file) for file in files.model_data]
            return self._post_job(
                "/compress", job_options, uploads, uris, metadata, webhook_url, idempotency_key, start_id
            )

    def verify(
        self,
        original: ModelLike,
        candidate: CandidateLike,
        dataset: DatasetLike,
        *,
        original_data: Sequence[str | Path] | None = None,
        candidate_data: Sequence[str | Path] | None = None,
        example_input: Any = None,
        metadata: Mapping[str, str] | None = None,
        webhook_url: str | None = None,
        idempotency_key: str | None = None,
        **options: Any,
    ) -> Job:
        """Like `submit`, with the arguments of `swishpress.verify`. `wait` for the job, which raises on a miss."""
        job_options = VerifyOptions(**options)
        uris = _select_uris(original=original, candidate=candidate, dataset=dataset)
        with stage_verification_files(
            original, candidate, dataset, original_data, candidate_data, example_input, job_options
        ) as files:
            uploads = [("original", files.model), ("candidate", files.candidate), ("dataset", files.dataset)]
            uploads += [("original_data", file) for file in files.model_data]
            uploads += [("candidate_data", file) for file in files.candidate_data]
            return self._post_job("/verify", job_options, uploads, uris, metadata, webhook_url, idempotency_key)

    def get(self, job: JobSummary | str) -> Job:
        return parse_forward_compatible(Job, self._send_request("GET", f"{_get_job_path(job)}?full=true"))

    def wait(
        self, job: JobSummary | str, *, timeout: float | None = None, progress: Callable[[Progress], None] | None = None
    ) -> Job:
        """Return the job once it has succeeded.

        Raises `SwishpressError` if it ends with another status, and `TimeoutError` after `timeout` seconds.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        max_wait_seconds = 0 if progress else _LONG_POLL_SECONDS
        while True:
            wait_seconds = int(max(0, min(deadline - time.monotonic(), max_wait_seconds)))
            # A busy service may ignore `Prefer: wait` and respond immediately, so polls have a minimum interval.
            next_poll_time = time.monotonic() + (1 if wait_seconds else 0.1)
            latest = self._request_job("GET", _get_job_path(job), headers={"Prefer": f"wait={wait_seconds}"})
            if progress:
                progress(latest.progress)
            if latest.finished_at:
                _raise_unless_succeeded(latest)
                return latest
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {latest.id} is still {latest.status} after {timeout} s. It was not cancelled.")
            time.sleep(max(0, next_poll_time - time.monotonic()))

    def download(self, job: JobSummary | str, path: str | Path, *, candidate: int | None = None) -> Path:
        """Save the delivered model, or the candidate with that index. `path` is created only once its hash matches.

        A model over 2 GiB has an external data file. That file is saved first, in the same directory, under the name
        that the model refers to.
        """
        path = Path(path)
        url = _get_job_path(job)
        if candidate is not None:
            url += f"/candidates/{candidate}"
        entry = self._find_candidate(job, candidate)
        if entry and entry.side_file:
            name = entry.side_file.name
            if not re.fullmatch(r"\w[\w.-]*", name) or name == path.name:
                raise SwishpressError(Code.CONFLICT, f"The model's external data file cannot be saved as {name!r}.")
            self._download_file(f"{url}/model_data", path.with_name(name), entry.side_file.sha256)
        # If the report has no such candidate, the service responds with an error that gives the reason.
        self._download_file(f"{url}/model", path, entry.sha256 if entry else None)
        return path

    def finish(self, job: JobSummary | str) -> Job:
        """End the search now. The job still evaluates its candidates, so `wait` for it as usual."""
        return self._request_job("POST", f"{_get_job_path(job)}/finish")

    def cancel(self, job: JobSummary | str) -> Job:
        return self._request_job("POST", f"{_get_job_path(job)}/cancel")

    def delete(self, job: JobSummary | str) -> None:
        self._send_request("DELETE", _get_job_path(job))

    def list(
        self, *, status: Status | str | None = None, metadata: Mapping[str, str] | None = None
    ) -> Iterator[JobSummary]:
        """Yield jobs, newest first. Pages are fetched on demand."""
        query = {"metadata": [f"{key}:{value}" for key, value in (metadata or {}).items()]}
        if status:
            query["status"] = [str(status)]
        url: str | None = f"/jobs?{httpx.QueryParams(query)}"
        while url:
            page = parse_forward_compatible(JobPage, self._send_request("GET", url))
            yield from page.items
            url = page.next

    def _post_job(
        self,
        route: str,
        options: Options,
        files: Sequence[tuple[str, File | None]],
        uris: Mapping[str, str],
        metadata: Mapping[str, str] | None,
        webhook_url: str | None,
        idempotency_key: str | None,
        start_from: str | None = None,
    ) -> Job:
        """`files` and `uris` are by form field. A field that has a URI is not uploaded."""
        fields = options.dump_explicit_values() | {f"{field}_uri": uri for field, uri in uris.items()}
        fields |= {"metadata": dict(metadata) if metadata else None, "webhook_url": webhook_url or None}
        fields["start_from"] = None if start_from is None else str(start_from)
        text_parts = [
            (name, (None, value if isinstance(value, str) else json.dumps(value)))
            for name, value in fields.items()
            if value is not None
        ]
        uploads = [(field, file) for field, file in files if file is not None and field not in uris]
        with contextlib.ExitStack() as stack:
            file_parts = [
                (field, (file.name, stack.enter_context(_LargeChunkReader(file.path)))) for field, file in uploads
            ]
            # The service responds only after it has copied the files to its store.
            store_seconds = sum(file.size for _, file in uploads) / _MIN_STORE_BYTES_PER_SECOND
            return self._request_job(
                "POST",
                route,
                files=[*text_parts, *file_parts],
                headers={"Idempotency-Key": idempotency_key or uuid.uuid4().hex},
                timeout=_create_timeout(_REQUEST_TIMEOUT_SECONDS + store_seconds),
            )

    def _find_candidate(self, job: JobSummary | str, index: int | None) -> Candidate | None:
        """Return the report's candidate with that `index`, or the delivered one if `index` is None."""
        if not (isinstance(job, Job) and job.report and not job.abridged):
            job = self.get(job)
        candidates = job.report.candidates if job.report else []
        if index is None:
            return next((candidate for candidate in candidates if candidate.delivered), None)
        return next((candidate for candidate in candidates if candidate.index == index), None)

    def _download_file(self, url: str, path: Path, expected_sha256: str | None) -> None:
        temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}")

        def fetch_file() -> None:
            digest = hashlib.sha256()
            with self._http.stream("GET", url) as response, temporary_path.open("wb") as file:
                for chunk in _require_success(response).iter_bytes():
                    digest.update(chunk)
                    file.write(chunk)
            if digest.hexdigest() != expected_sha256:
                detail = f"The download's SHA-256 is {digest.hexdigest()}, but the report's is {expected_sha256}."
                raise _RetryableError(SwishpressError(Code.UNAVAILABLE, detail))

        try:
            self._retry_request(fetch_file)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def _request_job(self, method: str, url: str, **request_options: Any) -> Job:
        """Send a request whose response is a job. A job that has ended is never returned abridged."""
        job = parse_forward_compatible(Job, self._send_request(method, url, **request_options))
        return self.get(job) if job.abridged and job.finished_at else job

    def _send_request(self, method: str, url: str, **request_options: Any) -> bytes:
        return self._retry_request(lambda: _require_success(self._http.request(method, url, **request_options)).content)

    def _retry_request[T](self, send: Callable[[], T]) -> T:
        try:
            return call_with_retries(
                send,
                is_retryable=lambda error: isinstance(error, httpx.TransportError | _RetryableError),
                timeout=self._retry_timeout,
                max_delay=_MAX_RETRY_DELAY_SECONDS,
                get_min_delay=lambda error: error.retry_after if isinstance(error, _RetryableError) else 0,
            )
        except httpx.TransportError as error:
            raise SwishpressError(Code.UNAVAILABLE, f"No service answers at {self.url}: {error}") from None
        except _RetryableError as error:
            raise error.error from None


def _select_uris(**inputs: object) -> dict[str, str]:
    return {field: value for field, value in inputs.items() if isinstance(value, str) and value.startswith("s3://")}


def _create_timeout(seconds: float) -> httpx.Timeout:
    return httpx.Timeout(seconds, connect=5)


def _get_job_path(job: JobSummary | str) -> str:
    job_id = job if isinstance(job, str) else job.id
    if not job_id.isalnum():
        raise SwishpressError(Code.NOT_FOUND, f"{job_id!r} is not a job's id.")
    return f"/jobs/{job_id}"


def _raise_unless_succeeded(job: Job) -> None:
    if job.status == Status.CANCELLED:
        raise SwishpressError(Code.CANCELLED, f"Job {job.id} was cancelled.")
    if job.error:
        raise SwishpressError(job.error.code, job.error.detail, report=job.report)
    if job.status != Status.SUCCEEDED:
        raise SwishpressError(Code.CONFLICT, f"Job {job.id} ended with status {job.status}.", report=job.report)


def _require_success(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    if response.headers.get("content-type") == "application/problem+json":
        failure = parse_forward_compatible(Failure, response.read())
        error = SwishpressError(failure.code, failure.detail)
    else:
        detail = f"{response.url} responded with status {response.status_code}, but not with a Swishpress error."
        error = SwishpressError(Code.UNAVAILABLE, detail)
    if response.status_code in _RETRYABLE_STATUSES:
        retry_after = response.headers.get("retry-after", "")
        raise _RetryableError(error, float(retry_after) if retry_after.isdecimal() else 0)
    raise error
