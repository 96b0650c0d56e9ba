"""The schema of a job's report. Every figure is measured on the exported ONNX file.

Class names are OpenAPI component names, and field names are JSON keys, so neither can be renamed. In field names, `fit`
is the training split, `steering` the validation split, `held_out` the test split, and `side_file` ONNX external data.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, JsonValue, model_validator
from pydantic.json_schema import SkipJsonSchema

from swishpress.api.upgrade import upgrade_report
from swishpress.files import ModelFile

JobKind = Literal["compress", "verify"]


def compute_limit_ratio(value: float, limit: float) -> float:
    """Return the fraction of `limit` that `value` uses. The `interface` check has a limit of 0."""
    if limit:
        return value / limit
    return math.inf if value > 0 else 0.0


StopReason = Literal["converged", "time_budget", "step_budget", "finished"]


class Latency(BaseModel):
    """The duration of one onnxruntime call."""

    batch_size: int
    threads: int
    runs: int
    median_ms: float
    p95_ms: float
    speedup: float | None = Field(default=None, description="The original's latency divided by this model's.")
    verdict: Literal["faster", "slower", "no_difference"] | None = None
    busy: bool = Field(default=False, description="Whether other processes used over a fifth of the core's time.")


class ModelFigures(BaseModel):
    """The size, quality and latency of one model."""

    multiplications: int | SkipJsonSchema[None] = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="Per row, in dense layers: m·n each, or r·(m + n) if factorized. A compress job always has it. "
        "A verify job omits it if the model multiplies by weights in other operators, such as convolutions.",
    )
    parameters: int
    bytes: int
    quality: dict[str, float] = Field(description="Metrics on the test rows.")
    steering_quality: dict[str, float] = Field(
        default={},
        description="Metrics on the validation rows, to compare with each candidate's. Empty in a verify job.",
    )
    latency: list[Latency] = Field(description="On the CPU.")
    cuda_latency: list[Latency] = Field(
        description="Including copies to and from the GPU. Empty without a GPU and onnxruntime-gpu, "
        "and with serving_device=cuda, where latency has these figures."
    )


class Check(BaseModel):
    """One condition of the tolerance, or one limit. A positive change is a loss of quality."""

    metric: str
    change: float
    interval: tuple[float, float] = Field(
        description="Paired confidence bounds on the change, each one-sided at 95% or more."
    )
    limit: float
    where: str | None = Field(default=None, description="The worst slice, threshold, segment or column.")
    option: str | None = Field(
        default=None,
        description="What sets the limit: tolerance, derivative_tolerance, limits.NAME or quality_floor. "
        "In a verify job, also interface or a budget.",
    )


class Segment(BaseModel):
    """The test rows that have one value in a column named in `segment`."""

    column: str
    value: str
    rows: int
    verdict: Literal["confirmed", "unconfirmed", "missed"] = Field(description="unconfirmed: it has too few rows.")
    checks: list[Check] = Field(description="The worst check of each metric. Empty under five rows.")
    original: dict[str, float]
    compressed: dict[str, float]

    @property
    def name(self) -> str:
        return f"{self.column} = {self.value or '(empty)'}"


class Slice(BaseModel):
    """A subset of all evaluated real rows, which the job selected by the values of one column."""

    where: str
    rows: int
    metric: str
    change: float
    beyond_chance: float = Field(description="The change minus its sampling error. `limit` applies to this value.")
    limit: float


class OutputSample(BaseModel):
    """One output column of both models, on the same test rows."""

    name: str
    original: list[float]
    compressed: list[float]


class Distance(BaseModel):
    """The distance from the original's outputs, in standard deviations, on the output where it is largest."""

    rms: float
    worst_row: float
    perturbed_rms: float = Field(description="On rows interpolated a tenth of the way to another row.")
    derivative: float | None = Field(description="Relative RMS error of input derivatives.")
    batch_dependence: float | None = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="In a verify job: the RMS difference between the candidate's outputs alone and in a batch.",
    )


class LayerFigures(BaseModel):
    """One dense layer, before and after compression."""

    name: str
    inputs: int
    outputs: int
    uses: int = Field(description="How many times the graph applies these weights.")
    action: Literal["factorized", "relaxed", "left_dense", "narrowed", "removed", "kept"] = Field(
        description="relaxed and left_dense: the planned rank missed the tolerance."
    )
    original_rank: int | None = Field(description="Set if the layer was already factorized in the original.")
    planned_rank: int | None
    kept_inputs: int
    kept_outputs: int
    rank: int | None
    int8: bool
    spectrum: list[tuple[int, float]] = Field(description="Ranks, each with the relative error of truncating to it.")
    original_multiplications: int
    multiplications: int


class Tuning(BaseModel):
    """The fine-tuning of one candidate."""

    steps: int = Field(description="Optimizer steps taken, including those after `kept_step`.")
    kept_step: int = Field(description="The step whose weights were kept. 0 means no fine-tuning.")
    signal: Literal["labels_and_outputs", "outputs"]
    distance_before: float = Field(description="RMS distance over all outputs, on the validation rows, at step 0.")
    distance_after: float
    curve: list[tuple[int, float]] = Field(description="Steps, each with the distance after it.")


class Hyperparameters(BaseModel, frozen=True):
    rate: float = Field(description="The peak learning rate. It is reduced for a model already close to the original.")
    decay: float = Field(description="Weight decay, per unit of `rate`.")
    jitter: float = Field(description="The scale of the input noise, in standard deviations of the inputs.")
    trust: float = Field(description="The weight of the labels in the targets. The rest is the original's outputs.")


Action = Literal["factorize", "train", "prune", "refine", "quantize"]
Precision = Literal[
    "original", "float16_storage", "int8_storage", "int4_storage", "int8", "int8_blockwise", "int4_blockwise", "float16"
]


class TrialFigures(BaseModel):
    """One model that the search built and evaluated on the validation rows."""

    parent: int | None = Field(description="The index of the trial that it started from. Null is the original.")
    action: Action
    hyperparameters: Hyperparameters | None = Field(description="Null if it was not trained.")
    steps: int
    layers: int
    multiplications: int
    distance: float = Field(description="RMS distance from the original's outputs, in standard deviations.")
    risk: float = Field(description="The largest ratio of a check's upper bound to its limit.")


class SideFile(BaseModel):
    """The external data of a model over 2 GiB. It must be in the ONNX file's directory, under this name."""

    name: str
    bytes: int
    sha256: str


class Candidate(BaseModel):
    """One model whose file can be downloaded."""

    index: int
    role: Literal["chosen", "fallback", "tried"] = Field(
        description="chosen: the delivered model, or the best failing candidate. fallback is no longer used."
    )
    delivered: bool
    widths: list[int] = Field(description="The number of outputs of each entry of `layers`; 0 if it was removed.")
    ranks: list[int | None] = Field(description="The rank of each entry of `layers`; null if it is dense.")
    int8: bool
    precision: Precision | None = Field(
        default=None,
        description="The format with the fewest bits that any matrix has. The storage formats only shrink the file.",
    )
    multiplications: int
    bytes: int = Field(description="Including any external data.")
    median_ms: float = Field(description="At batch_size, or at the model's fixed batch size.")
    sha256: str
    side_file: SideFile | None = None
    passes: bool | None = Field(default=None, description="Whether it passes every check on the validation rows.")
    trial: int | None = Field(default=None, description="Its index in `trials`.")
    tuning: Tuning
    steering_quality: dict[str, float] = Field(description="Metrics on the validation rows.")
    steering_tolerance: float = Field(description="The smallest tolerance that it meets on the validation rows.")
    held_out_tolerance: float | None = Field(description="The same on the test rows, if it was evaluated on them.")
    confirmed: bool | None = Field(
        default=None, description="Whether the test rows confirm it, if it was evaluated on them."
    )
    held_out_quality: dict[str, float] = Field(
        default={}, description="Metrics on the test rows, if it was evaluated on them."
    )
    tightest_check: Check | None = Field(
        default=None,
        description="The check whose upper bound uses most of its limit: on the test rows if it was evaluated on them, "
        "and otherwise on the validation rows. Null in an earlier release's report.",
    )


class DataFigures(BaseModel):
    """The dataset's columns and splits."""

    features: list[str] = Field(description="Columns or arrays, in the order fed to the model.")
    targets: list[str]
    classes: list[str] | None
    split: Literal["rows", "groups", "blocks"]
    fit_rows: int = Field(description="The number of training rows.")
    steering_rows: int = Field(description="The number of validation rows.")
    held_out_rows: int = Field(description="The number of test rows.")
    held_out_mask: str = Field(
        description="The test rows, as base64 of numpy.packbits, over eval_dataset if there is one, else dataset."
    )
    constant_columns: list[str] = Field(default=[], description="Inputs that have the same value in every row.")
    unread_columns: list[str] = Field(default=[], description="Inputs that the original reads and the result does not.")


class InputFile(BaseModel):
    field: str
    name: str
    bytes: int
    sha256: str


class JobReference(BaseModel):
    id: str
    metadata: dict[str, str]


class Report(BaseModel):
    kind: JobKind = Field(
        default="compress",
        description="verify: `compressed` describes the caller's candidate, and there are no layers or candidates.",
    )
    summary: str
    advice: str | None = Field(default=None, description="If missed: `failure_cause` and `remedies`, as one text.")
    failure_cause: str | None = Field(default=None, description="If missed: the cause, in full sentences.")
    remedies: list[str] = Field(
        default=[], description="If missed: alternative changes to the request, each a lower-case clause."
    )
    job: JobReference | None = Field(default=None, description="Null for a job that ran outside a service.")
    created_at: datetime | None = None
    goal: str | None = None
    options: dict[str, JsonValue] = Field(default={}, description="The options that the caller set.")
    batch_size: int | None = Field(default=None, description="The served batch size.")
    assumptions: list[str]
    warnings: list[str]
    verdict: Literal["confirmed", "inconclusive", "missed"] = Field(
        description="confirmed: every interval is within its limit. missed: the job failed its tolerance."
    )
    recommended: bool = Field(
        description="Within every limit, above the quality floor, and not slower at the served batch size."
    )
    rows_to_confirm: int | None = Field(
        default=None,
        description="If inconclusive: about how many rows, in eval_dataset if there is one, would confirm the result.",
    )
    task: Literal["classification", "regression", "imitation", "next_token"]
    tolerance: float = Field(description="The limit. Under goal=closest with none set, it is derived from the result.")
    tolerance_reached: float
    tolerance_confirmed: float | None = Field(
        default=None, description="Under goal=closest: about the smallest tolerance that the test rows confirm."
    )
    original: ModelFigures
    compressed: ModelFigures
    checks: list[Check]
    quality_floor: Check | None = Field(
        default=None, description="The fraction of the original's advantage over a constant prediction that is lost."
    )
    segments: list[Segment] = []
    slices: list[Slice] = Field(default=[], description="The most degraded slices, worst first.")
    outputs: list[OutputSample] = Field(default=[], description="The outputs that differ most, worst first.")
    distance: Distance
    layers: list[LayerFigures]
    candidates: list[Candidate]
    trials: list[TrialFigures] = []
    stop_reason: StopReason | None = Field(
        default=None,
        description="Why the search ended. finished: on request. Null for a verify job, or an earlier release's job.",
    )
    data: DataFigures
    inputs: list[InputFile]
    versions: dict[str, str]
    hardware: dict[str, str]
    seconds: dict[str, float] = Field(description="Time spent in each stage.")

    # Injected by `swishpress/__init__.py`. The renderer imports this module, so this module cannot import it.
    html_renderer: ClassVar[Callable[["Report", str], str]]

    @model_validator(mode="before")
    @classmethod
    def _upgrade_fields(cls, fields: Any) -> Any:
        return upgrade_report(fields) if isinstance(fields, dict) else fields

    @property
    def delivered(self) -> Candidate:
        """The delivered candidate. Only a compress job that succeeded has one."""
        return next(candidate for candidate in self.candidates if candidate.delivered)

    @property
    def chosen(self) -> Candidate:
        """The candidate that the report describes: the delivered one, or the best failing one."""
        return next(candidate for candidate in self.candidates if candidate.role == "chosen")

    @property
    def multiplication_ratio(self) -> float:
        """The original's multiplications divided by the other model's. NaN if either was not counted."""
        return (self.original.multiplications or math.nan) / (self.compressed.multiplications or math.nan)

    @property
    def has_derived_tolerance(self) -> bool:
        """Whether `tolerance`, and the limits that follow from it, were derived from the result and not requested."""
        return self.goal == "closest" and "tolerance" not in self.options

    def get_served_latency(self, model: ModelFigures) -> Latency:
        """Return the CPU latency of `model`, which is `original` or `compressed`, at the served batch size."""
        return next(latency for latency in model.latency if latency.batch_size == self.batch_size)

    def html(self, job_url: str = "") -> str:
        """Render the report as one self-contained page, with charts. Links to the candidates start with `job_url`."""
        return Report.html_renderer(self, job_url)


@dataclass(frozen=True, repr=False)
class Result:
    """A report, and the file of each of its candidates."""

    report: Report
    files: list[ModelFile]

    @property
    def _chosen_file(self) -> ModelFile:
        return self.files[self.report.chosen.index]

    @cached_property
    def model(self) -> bytes:
        """The ONNX file. Over 2 GiB it needs its external data, which `save` also writes."""
        return bytes(self._chosen_file)

    @cached_property
    def candidates(self) -> list[bytes]:
        return list(map(bytes, self.files))

    def save(self, path: str | Path) -> None:
        self._chosen_file.save_to_path(path)
