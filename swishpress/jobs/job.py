"""The public schema of a job."""

from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from swishpress.api.errors import Code
from swishpress.api.options import Options
from swishpress.api.report import JobKind, Report
from swishpress.api.upgrade import upgrade_report
from swishpress.progress import Progress


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self in (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED)


class Failure(BaseModel):
    code: Code
    detail: str


STORAGE_FULL_FAILURE = Failure(
    code=Code.STORAGE_FULL, detail="The service's store or temporary directory is full. Free space, then retry."
)


class Upload(BaseModel):
    """An uploaded file, or the object at `uri`. An upload is stored under its index, never under its name.

    The upload `start_from` is a copy of an earlier job's model, and its name is that job's id.
    """

    field: Literal[
        "model",
        "model_data",
        "dataset",
        "eval_dataset",
        "original",
        "original_data",
        "candidate",
        "candidate_data",
        "start_from",
    ]
    name: str
    bytes: int
    uri: str | None = None
    etag: str | None = Field(default=None, description="The ETag of the object at `uri` when the job was accepted.")


def infer_job_kind(upload_fields: Iterable[str]) -> JobKind:
    """The kind is not stored, since the uploads determine it."""
    return "verify" if "candidate" in upload_fields else "compress"


class JobSummary(BaseModel):
    id: str
    kind: JobKind = Field(
        default="compress", description="verify: the job has no model to download, and ignores a search's options."
    )
    status: Status
    position: int | None = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="While it is queued: its position among all owners' jobs. 1 is next.",
    )
    finish_requested: bool = Field(default=False, description="Whether an early end of its search was requested.")
    progress: Progress
    options: Options
    uploads: list[Upload]
    metadata: dict[str, str]
    error: Failure | None
    attempt: int
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    abridged: list[str] = Field(
        default=[],
        exclude_if=lambda value: not value,
        description="Fields that were truncated to keep this response small. `GET /jobs/{id}?full=true` has all data.",
    )


class Job(JobSummary):
    report: Report | None

    @model_validator(mode="before")
    @classmethod
    def _upgrade_report(cls, fields: Any) -> Any:
        """A client may receive the job from a service that runs an earlier release."""
        if isinstance(fields, dict) and isinstance(fields.get("report"), dict):
            return fields | {"report": upgrade_report(fields["report"], job=fields)}
        return fields


class JobPage(BaseModel):
    items: list[JobSummary]
    next: str | None = Field(description="The path and query of the next page, if there is one.")
