"""The options of a job, defined once for the form, the command line and the library."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)


def _normalize_keyword(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _wrap_in_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _define_optional_field(default: object, description: str, **constraints: Any) -> Any:
    """The field is omitted from dumps while unset, so adding it changes no stored fingerprint and breaks no client."""
    return Field(default=default, description=description, exclude_if=lambda value: value == default, **constraints)


LABEL_NAMES = ("y", "label", "target", "class")
BUDGET_NAMES = ("max_bytes", "max_multiplications", "max_latency_ms")
DEFAULT_TOLERANCE = 0.01
METRICS = (
    "accuracy",
    "auc",
    "average_precision",
    "log_loss",
    "calibration",
    "precision@T",
    "recall@T",
    "agreement",
    "rmse",
    "mae",
    "relative_error",
    "p99_error",
    "cosine",
    "neighbours@K",
)
# Patterns for a metric's argument: T is a probability, and K is a count. They must match in linear time.
_ARGUMENT_PATTERNS = {"@T": r"@(0?\.(?=\d*[1-9])\d+|[1-9](\.\d+)?e-0*[1-9]\d?)", "@K": r"@[1-9]\d{0,2}"}
_METRIC_PATTERN = re.compile(
    "|".join(re.sub("@.", lambda match: _ARGUMENT_PATTERNS[match[0]], name) for name in METRICS)
)
_NAME_LIST_ADAPTER = TypeAdapter(list[str], config={"coerce_numbers_to_str": True})

_Keyword = BeforeValidator(_normalize_keyword)
Names = Annotated[list[str], BeforeValidator(_wrap_in_list)]
Task = Literal["classification", "regression", "imitation"]
Activation = Literal[
    "swish", "silu", "relu", "gelu", "elu", "selu", "tanh", "sigmoid", "leaky_relu", "mish", "softplus", "none"
]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    target: Names = Field(
        default=[],
        description="Label columns. Without it, a column that is not an input and is named "
        "y, label, target or class is the label.",
    )
    ignore: Names = Field(default=[], description="Columns to skip.")
    features: Names = Field(
        default=[], description="Input columns, in the model's order. By default, the file's order."
    )
    group: str | None = Field(
        default=None, description="A column or array (episode, customer) whose groups are never split."
    )
    segment: Names = _define_optional_field(
        [], "Columns, which need not be inputs. The checks must hold for each of their values."
    )
    task: Annotated[Task | None, _Keyword] = Field(
        default=None,
        description="By default, inferred from the model and labels. imitation compares with the original's outputs.",
    )
    classes: Names = Field(
        default=[], description="Label values in the order of the model's outputs. By default, sorted."
    )
    activation: Annotated[Activation | None, _Keyword] = Field(
        default=None, description="The activation between layers, for files that hold only weights."
    )
    goal: Annotated[Literal["rank", "smallest", "fastest", "closest"], _Keyword] = Field(
        default="rank",
        description="rank: the paper's method. smallest: fewest multiplications. fastest: lowest latency. "
        "closest: the best model within max_bytes, max_multiplications or max_latency_ms.",
    )
    rank_ratio: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Rank as a fraction of the width. Unset: a third, relaxed where needed. Set: never relaxed.",
    )
    tolerance: float | None = Field(
        default=None,
        ge=1e-9,
        le=1000,
        description=f"The maximum loss of quality. By default {DEFAULT_TOLERANCE}, or none for closest.",
    )
    limits: dict[str, Annotated[float, Field(ge=1e-12, le=1e15)]] = _define_optional_field(
        {}, f"The maximum degradation of a metric, in its own units. Metrics: {', '.join(METRICS)}.", max_length=32
    )
    derivative_tolerance: float | None = Field(
        default=None, ge=1e-9, le=1000, description="Also bounds the relative RMS error of the input derivatives."
    )
    max_bytes: int | None = _define_optional_field(None, "The maximum file size, in bytes.", ge=1, le=10**15)
    max_multiplications: int | None = _define_optional_field(
        None, "The maximum number of multiplications per row.", ge=1, le=10**15
    )
    max_latency_ms: float | None = _define_optional_field(
        None, "The maximum latency of a call, at batch_size.", gt=0, le=1e9
    )
    layers: Names = _define_optional_field(
        [],
        "Patterns, with * for any text, of the layers that may change. By default every dense layer, or under "
        "goal=rank a transformer's feed-forward blocks.",
    )
    int8: bool = _define_optional_field(True, "false keeps the result in floating point.")
    max_opset: int | None = _define_optional_field(
        None,
        "The highest opset that the result may have. By default, the original's. From 21, weights may be stored in "
        "blocks of 4 or 8 bits.",
        ge=1,
        le=1000,
    )
    trust_labels: bool = _define_optional_field(
        False, "Asserts that the data matches the model, so labels are trained on even if that beats the original."
    )
    time_budget: float = Field(
        default=300, gt=0, le=86_400, description="Seconds of search, after which the best model is evaluated."
    )
    step_budget: int | None = _define_optional_field(
        None,
        "Optimizer steps, after which the best model is evaluated. Unlike time_budget, it is reproducible.",
        ge=0,
        le=10**12,
    )
    batch_size: int = Field(default=1, ge=1, le=65_536, description="The served batch size, which fastest optimizes.")
    sequence_length: int | None = _define_optional_field(
        None,
        "Tokens per row in a served call, for latency. By default, the dataset's. 1 is a decoder's generation step.",
        ge=1,
        le=65_536,
    )
    serving_device: Annotated[Literal["cpu", "cuda"], _Keyword] = _define_optional_field(
        "cpu", "Where the result will run. Candidates are evaluated and timed on that onnxruntime provider."
    )
    threads: int = Field(default=1, ge=1, le=256, description="onnxruntime's threads while timing.")
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seeds the split and the fine-tuning.")
    device: Annotated[Literal["auto", "cpu", "cuda"], _Keyword] = Field(
        default="auto", description="The device for factorization and training. auto: CUDA if it is available."
    )

    @property
    def effective_tolerance(self) -> float:
        """`tolerance`, or its default under goal=closest, where the checks and the loss still need a scale."""
        return self.tolerance or DEFAULT_TOLERANCE

    def get_option_value(self, option: str) -> float:
        """Return the value of the option that sets a check: a tolerance, a budget or `limits.NAME`."""
        field, _, metric = option.partition(".")
        if metric:
            return self.limits[metric]
        return getattr(self, field) or self.effective_tolerance

    def dump_non_default_values(self) -> dict[str, JsonValue]:
        """Return the options that differ from their defaults, as JSON."""
        values = self.model_dump(mode="json", exclude_defaults=True)
        # `_apply_default_tolerance` sets the field for every other goal.
        if self.goal != "closest" and self.tolerance == DEFAULT_TOLERANCE:
            del values["tolerance"]
        return values

    def dump_explicit_values(self) -> dict[str, JsonValue]:
        """Return the options that the caller set, even to their defaults. None or an empty collection sets nothing."""
        values = {name: getattr(self, name) for name in Options.model_fields if name in self.model_fields_set}
        return {name: value for name, value in values.items() if value not in (None, [], {})}

    def replace_explicit_names(self, names: Iterable[str]) -> "Options":
        """Return the same values, of which the caller set only `names`."""
        return Options.model_construct(set(names), **{name: getattr(self, name) for name in Options.model_fields})

    @property
    def budgets(self) -> dict[str, float]:
        """The budgets that are set, by option name."""
        return {name: getattr(self, name) for name in BUDGET_NAMES if getattr(self, name) is not None}

    @model_validator(mode="after")
    def _apply_default_tolerance(self) -> Self:
        if self.tolerance is None and self.goal != "closest":
            # The model is frozen, and this must not count as a value that the caller set.
            vars(self)["tolerance"] = DEFAULT_TOLERANCE
            self.model_fields_set.discard("tolerance")
        return self

    @field_validator("limits")
    @classmethod
    def _normalize_limits(cls, limits: dict[str, float]) -> dict[str, float]:
        """Normalize the metric names. If two keys name the same metric, the lower limit applies."""
        normalized_limits: dict[str, float] = {}
        for key, limit in limits.items():
            metric = normalize_name(key).replace("neighbors", "neighbours")
            if not _METRIC_PATTERN.fullmatch(metric):
                raise ValueError(
                    f"{key[:80]!r} is not a metric. The metrics are {', '.join(METRICS)}, "
                    "with T between 0 and 1 and K from 1 to 999"
                )
            normalized_limits[metric] = min(limit, normalized_limits.get(metric, limit))
        return normalized_limits

    @model_validator(mode="after")
    def _validate_consistency(self) -> "Options":
        column_names = [normalize_name(name) for name in (*self.target, *self.ignore, *self.features)]
        if len(set(column_names)) < len(column_names):
            raise ValueError("a column may be named only once among target, ignore and features")
        if len({normalize_name(name) for name in self.classes}) < len(self.classes):
            raise ValueError("classes contains a duplicate value")
        if self.rank_ratio is not None and self.goal != "rank":
            raise ValueError("rank_ratio is for goal=rank; the other goals choose their own ranks")
        if self.goal == "closest" and not self.budgets:
            raise ValueError("goal=closest needs max_bytes, max_multiplications or max_latency_ms")
        return self


# The options that describe data, limits, segments, budgets and serving. Only a search uses the others.
VERIFY_OPTION_NAMES = (
    *("target", "ignore", "features", "group", "segment", "task", "classes", "activation"),
    *("tolerance", "limits", "derivative_tolerance", *BUDGET_NAMES),
    *("batch_size", "sequence_length", "serving_device", "threads", "seed"),
)
SEARCH_OPTION_NAMES = tuple(name for name in Options.model_fields if name not in VERIFY_OPTION_NAMES)


def reject_search_options(names: Iterable[str]) -> None:
    """Raise `ValueError` if any of `names` is an argument of `compress` that `verify` does not take."""
    for name in names:
        if name in (*SEARCH_OPTION_NAMES, "accept", "checkpoint", "start_from"):
            raise ValueError(f"{name} is only for a search, and verify runs none. Remove it")
        if name in ("eval_dataset", "eval_dataset_uri"):
            raise ValueError(f"{name} is only for a search. verify tests every row, so send those rows as dataset")


class VerifyOptions(Options):
    """Validates the options of `verify`. The search's options keep their defaults, and have no effect."""

    @model_validator(mode="before")
    @classmethod
    def _reject_search_options(cls, fields: Any) -> Any:
        reject_search_options(fields)
        return fields


# The names of the options whose values are lists.
LIST_OPTION_NAMES = [name for name, field in Options.model_fields.items() if field.default == []]


def parse_name_list(values: Sequence[str]) -> list[str]:
    """Parse a list option from a form or a command line, where each value is one name or a JSON array of names."""
    names = []
    for value in values:
        try:
            names += _NAME_LIST_ADAPTER.validate_json(value)
        except ValidationError:
            names.append(value)
    return names


def normalize_name(name: str) -> str:
    """Normalize a name for comparison, ignoring case, Unicode form and surrounding whitespace."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def format_validation_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    """Format the first ten of pydantic's validation `errors` as one line."""
    return "; ".join(_format_validation_error(error) for error in errors[:10])


def _format_validation_error(error: Mapping[str, Any]) -> str:
    location = [str(part)[:80] for part in error["loc"] if part not in ("body", "query", "path")]
    field = location[0] if location else ""
    if field == "limits" and len(location) > 1:
        field += f" {location[1]!r}"
    message: str = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        suggestions = difflib.get_close_matches(field, Options.model_fields, 1)
        message = f"no such field; did you mean {suggestions[0]}?" if suggestions else "no such field"
    elif message.startswith("Expected UploadFile"):
        message = f"send a file, not text; with curl, -F {field}=@path"
    return f"{field}: {message}" if field else message
