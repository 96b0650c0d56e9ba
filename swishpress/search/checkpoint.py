"""Save a search's state in one file, so that another attempt can resume it.

The file is a zip archive of JSON and ONNX. Its models are validated again, so no verdict depends on its contents.
The aliases are the keys of the released format.
"""

import contextlib
import logging
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from swishpress.api.errors import Code, SwishpressError, translate_errors
from swishpress.api.report import Hyperparameters, Precision, StopReason, TrialFigures, Tuning
from swishpress.execution.quantization import MatrixId
from swishpress.execution.student import Student
from swishpress.export.writer import export_student
from swishpress.files import File
from swishpress.importers.onnx_file import read_onnx
from swishpress.planning import DEFAULT_SPLIT_CORE_COUNT
from swishpress.targets.quantization_spec import QuantizationSpec
from swishpress.tasks.task import LabelMismatch

_STATE_FILE_NAME = "state.json"
_logger = logging.getLogger("swishpress")


class CandidateCheckpoint(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """A candidate's metadata. A student that was still in training has no `trial_index`.

    `formats` lists each matrix's `MatrixId` with its format. Without it, as in a released checkpoint, all matrices have
    the format `precision`.
    """

    trial_index: int | None = Field(default=None, alias="trial")
    precision: Precision = "original"
    formats: list[tuple[MatrixId, QuantizationSpec]] = Field(default=[], exclude_if=lambda formats: not formats)
    tuning: Tuning | None = None
    hyperparameters: Hyperparameters | None = None


class SearchState(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """`fingerprint` covers the model, options and split. Under another split, test rows may have been trained on.

    `stop_reason` is None until the search has ended.
    """

    fingerprint: str = Field(alias="job")
    split_core_count: int = Field(default=DEFAULT_SPLIT_CORE_COUNT, ge=1)
    elapsed_seconds: float = Field(default=0, alias="seconds")
    step_count: int = Field(default=0, alias="steps")
    training_macs: float = Field(default=0, alias="work")
    label_mismatch: LabelMismatch | None = Field(default=None, alias="doubt")
    stop_reason: StopReason | None = None
    trials: list[TrialFigures] = []
    candidates: list[CandidateCheckpoint] = Field(default=[], alias="saved")


def save_checkpoint(path: Path, state: SearchState, students: Sequence[Student]) -> None:
    """Replace the file atomically. `students` has one entry for each of `state.candidates`."""
    temporary_path = path.with_name(f"{path.name}.new")
    for entry, student in zip(state.candidates, students, strict=True):
        entry.formats = list(student.formats.items())
    with zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(_STATE_FILE_NAME, state.model_dump_json())
        for index, student in enumerate(students):
            file = export_student(student)
            for name, buffers in ((f"{index}.onnx", file.buffers), (f"{index}.data", file.external_data_buffers)):
                with archive.open(name, "w", force_zip64=True) as stream:
                    stream.writelines(buffers)
    temporary_path.replace(path)


def read_split_core_count(path: Path | None) -> int | None:
    """Return None without a readable checkpoint. `load_checkpoint` logs a corrupt one."""
    if path and path.exists():
        with (
            contextlib.suppress(SwishpressError),
            translate_errors(Code.INTERNAL, ""),
            zipfile.ZipFile(path) as archive,
        ):
            return SearchState.model_validate_json(archive.read(_STATE_FILE_NAME)).split_core_count
    return None


def load_checkpoint(path: Path | None, fingerprint: str, teacher: Student) -> tuple[SearchState, list[Student]]:
    """Return an empty state, unless `path` holds a valid checkpoint with this `fingerprint`."""
    if path and path.exists():
        try:
            with translate_errors(Code.INTERNAL, "The file is corrupt."), zipfile.ZipFile(path) as archive:
                state = SearchState.model_validate_json(archive.read(_STATE_FILE_NAME))
                if state.fingerprint == fingerprint:
                    entries = enumerate(state.candidates)
                    return state, [_load_student(archive, index, entry, teacher) for index, entry in entries]
        except SwishpressError as error:
            _logger.warning("The search starts again without its checkpoint. %s", error.detail)
    return SearchState(fingerprint=fingerprint), []


def _load_student(archive: zipfile.ZipFile, index: int, entry: CandidateCheckpoint, teacher: Student) -> Student:
    with tempfile.TemporaryDirectory() as directory:
        model_file = File.from_path(archive.extract(f"{index}.onnx", directory))
        data_path = Path(archive.extract(f"{index}.data", directory))
        data_files = [File(name, data_path) for name in model_file.find_external_data_names()]
        student = teacher.load_descendant(read_onnx(model_file, data_files)[0])
    return student.replace_formats(dict(entry.formats))
