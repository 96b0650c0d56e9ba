"""Messages between the worker and a job's process.

The job's process parses untrusted uploads, so its messages are JSON and are never unpickled.
"""

import signal
from pathlib import Path

from pydantic import BaseModel, ConfigDict, TypeAdapter

from swishpress.api.options import Options
from swishpress.api.report import JobKind, Report
from swishpress.files import File, JobFiles
from swishpress.jobs.job import Failure, Upload
from swishpress.progress import Progress

# Tells a job's process to write a checkpoint and exit. It ignores SIGTERM, which may be sent to its process group.
SUSPEND_SIGNAL = signal.SIGUSR1


class JobRequest(BaseModel):
    working_directory: Path
    uploads: list[Upload]
    options: Options
    cpus: list[int]
    thread_count: int
    gpu_index: int | None
    memory_limit_bytes: int | None
    kind: JobKind = "compress"

    def get_upload_path(self, index: int) -> Path:
        return self.working_directory / f"upload-{index}"

    def get_candidate_path(self, index: int) -> Path:
        return self.working_directory / f"candidate-{index}.onnx"

    def get_external_data_path(self, index: int) -> Path:
        return self.working_directory / f"candidate-{index}.data"

    @property
    def checkpoint_path(self) -> Path:
        return self.working_directory / "checkpoint"

    def get_input_files(self) -> JobFiles:
        model_field = "original" if self.kind == "verify" else "model"
        return JobFiles(
            model=self._get_field_files(model_field)[0],
            dataset=self._get_field_files("dataset")[0],
            eval_dataset=next(iter(self._get_field_files("eval_dataset")), None),
            model_data=self._get_field_files(f"{model_field}_data"),
            candidate=next(iter(self._get_field_files("candidate")), None),
            candidate_data=self._get_field_files("candidate_data"),
            start_from=next(iter(self._get_field_files("start_from")), None),
        )

    def _get_field_files(self, field: str) -> tuple[File, ...]:
        return tuple(
            File(upload.name, self.get_upload_path(index))
            for index, upload in enumerate(self.uploads)
            if upload.field == field
        )


class JobResult(BaseModel):
    """If `report` is set, its candidates' files are in the request's working directory."""

    model_config = ConfigDict(extra="forbid")

    error: Failure | None = None
    report: Report | None = None
    traceback: str | None = None


MESSAGE_ADAPTER: TypeAdapter[Progress | JobResult] = TypeAdapter(Progress | JobResult)
