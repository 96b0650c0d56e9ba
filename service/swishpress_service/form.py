"""The forms of POST /compress and POST /verify: a job's options, its files, and the service's own fields."""

import json
from collections import Counter
from typing import Annotated, Any, ClassVar, Self

from fastapi import Request, UploadFile
from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator
from starlette import datastructures

from swishpress.api.errors import Code, SwishpressError, format_names
from swishpress.api.options import (
    LIST_OPTION_NAMES,
    SEARCH_OPTION_NAMES,
    Options,
    parse_name_list,
    reject_search_options,
)

METADATA_KEY_PATTERN = r"[A-Za-z0-9_.-]{1,64}"
_METADATA_ADAPTER: TypeAdapter[dict[str, str]] = TypeAdapter(
    Annotated[
        dict[
            Annotated[str, Field(pattern=f"^{METADATA_KEY_PATTERN}$")],
            Annotated[str, Field(max_length=1024, pattern=r"^[^\x00]*$")],
        ],
        Field(max_length=32),
    ],
    config={"coerce_numbers_to_str": True},
)
# Lengths are limited here and not in `Options`, which must also load jobs that were stored without these limits.
# This one applies to each name in a list, and to each field that is not in `_MAX_FIELD_LENGTHS`.
_MAX_VALUE_LENGTH = 1024
# The limit on the number of names in a list option.
_MAX_NAME_COUNT = 200_000
_MAX_FIELD_LENGTHS = {
    "limits": 2**12,
    "metadata": 2**16,
    **dict.fromkeys(
        ["model_uri", "original_uri", "candidate_uri", "dataset_uri", "eval_dataset_uri", "webhook_url"], 2048
    ),
}
_URI_DESCRIPTION = "An s3:// URI, under a prefix that the operator has listed, instead of the upload."


def _is_blank(value: object) -> bool:
    """A browser sends an unused field as an empty string, or as a file with no name and no content."""
    if isinstance(value, datastructures.UploadFile):
        return not (value.filename or value.size)
    return value == ""


def _require_max_length(text: str, max_length: int, subject: str) -> None:
    if len(text) > max_length:
        raise ValueError(f"{subject} has {len(text):,} characters; the limit is {max_length:,}")


class JobForm(Options):
    # The fields that take one file, or its URI, and those that take external data files. Uploads have this order.
    file_fields: ClassVar[tuple[str, ...]]
    external_data_fields: ClassVar[tuple[str, ...]]
    # The fields of `Options` that the route rejects.
    rejected_fields: ClassVar[tuple[str, ...]] = ()

    dataset: UploadFile | None = Field(
        default=None,
        description="NPZ, NPY, CSV, TSV, JSON Lines, xlsx, Parquet, or a zip archive of Parquet parts. "
        "Required, unless dataset_uri is given.",
    )
    dataset_uri: str | None = Field(default=None, description=_URI_DESCRIPTION)
    metadata: str = Field(default="{}", description="A JSON object of up to 32 strings, echoed back and filterable.")
    webhook_url: str | None = Field(default=None, max_length=2048, description="Called when the job ends.")

    @model_validator(mode="before")
    @classmethod
    def _validate_lengths(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, value in fields.items():
            if isinstance(value, str) and name in cls.model_fields and name not in LIST_OPTION_NAMES:
                _require_max_length(value, _MAX_FIELD_LENGTHS.get(name, _MAX_VALUE_LENGTH), f"{name}: the value")
        return fields

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_values(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {
            name: [item for item in value if not _is_blank(item)] if isinstance(value, list) else value
            for name, value in fields.items()
            if name not in cls.model_fields or not _is_blank(value)
        }

    @field_validator(*LIST_OPTION_NAMES)
    @classmethod
    def _parse_name_list(cls, values: list[str]) -> list[str]:
        names = parse_name_list(values)
        if len(names) > _MAX_NAME_COUNT:
            raise ValueError(f"has {len(names):,} names; the limit is {_MAX_NAME_COUNT:,}")
        _require_max_length(max(names, key=len, default=""), _MAX_VALUE_LENGTH, "a name")
        return names

    @field_validator("limits", mode="before")
    @classmethod
    def _parse_limits(cls, value: object) -> object:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            raise ValueError('send a JSON object such as {"log_loss": 0.002}') from None

    @model_validator(mode="after")
    def _validate_file_sources(self) -> Self:
        for field in self.file_fields:
            has_file = getattr(self, field) is not None
            has_uri = getattr(self, f"{field}_uri") is not None
            is_missing = field != "eval_dataset" and not (has_file or has_uri)
            if is_missing or (has_file and has_uri):
                raise ValueError(f"{field}: send it once, as a file or as {field}_uri")
        return self

    def to_options(self) -> Options:
        options = Options(**{name: getattr(self, name) for name in Options.model_fields})
        return options.replace_explicit_names(self.model_fields_set & Options.model_fields.keys())

    def parse_metadata(self) -> dict[str, str]:
        try:
            return _METADATA_ADAPTER.validate_json(self.metadata)
        except ValidationError:
            raise SwishpressError(
                Code.INVALID_REQUEST,
                'metadata: send a JSON object such as {"run": "42"}, with up to 32 keys of letters, digits, "_", '
                '"." and "-", and string values of up to 1024 characters',
            ) from None


class CompressForm(JobForm):
    file_fields = ("model", "dataset", "eval_dataset")
    external_data_fields = ("model_data",)

    model: UploadFile | None = Field(
        default=None, description="ONNX, or a PyTorch file. Required, unless model_uri is given."
    )
    model_data: list[UploadFile] = Field(
        default=[], description="An ONNX model's external data files, under the names that it refers to."
    )
    eval_dataset: UploadFile | None = Field(
        default=None, description="Rows that the model never trained on. Half are validation rows, half test rows."
    )
    model_uri: str | None = Field(default=None, description=_URI_DESCRIPTION)
    eval_dataset_uri: str | None = Field(default=None, description=_URI_DESCRIPTION)
    start_from: str | None = Field(
        default=None, description="The id of an earlier job that succeeded. The search tries its architecture first."
    )


class VerifyForm(JobForm):
    file_fields = ("original", "candidate", "dataset")
    external_data_fields = ("original_data", "candidate_data")
    rejected_fields = SEARCH_OPTION_NAMES

    original: UploadFile | None = Field(
        default=None, description="ONNX, or a PyTorch file. Required, unless original_uri is given."
    )
    candidate: UploadFile | None = Field(
        default=None, description="The ONNX file to verify. Required, unless candidate_uri is given."
    )
    original_data: list[UploadFile] = Field(
        default=[], description="The original's external data files, under the names that it refers to."
    )
    candidate_data: list[UploadFile] = Field(
        default=[], description="The candidate's external data files, under the names that it refers to."
    )
    original_uri: str | None = Field(default=None, description=_URI_DESCRIPTION)
    candidate_uri: str | None = Field(default=None, description=_URI_DESCRIPTION)


def build_field_schemas(form_type: type[JobForm]) -> dict[str, dict[str, Any]]:
    """Return each field's JSON schema, with the files first. A form cannot send null, so no schema allows it."""
    schemas = form_type.model_json_schema()["properties"]
    for schema in schemas.values():
        schema |= schema.pop("anyOf", [{}])[0]
        if schema.get("default") is None:
            schema.pop("default", None)
    uri_fields = (f"{name}_uri" for name in form_type.file_fields)
    names = (*form_type.file_fields, *form_type.external_data_fields, *Options.model_fields, *uri_fields, *schemas)
    return {name: schemas[name] for name in names if name not in form_type.rejected_fields}


async def list_sent_fields(request: Request) -> list[str]:
    """Read the request itself, because a parsed form does not show whether a field with its default was sent."""
    return [name for name, value in (await request.form()).multi_items() if not _is_blank(value)]


async def reject_repeated_fields(request: Request) -> None:
    """Reject a repeated field that is not a list. FastAPI would keep the last value and silently drop the others."""
    counts = Counter(name for name, _ in (await request.form()).multi_items())
    fields = CompressForm.model_fields | VerifyForm.model_fields
    if repeated_names := [name for name, field in fields.items() if field.default != [] and counts[name] > 1]:
        raise SwishpressError(Code.INVALID_REQUEST, f"{format_names(repeated_names)} may be given only once.")


async def reject_compress_fields(request: Request) -> None:
    form = await request.form()
    if model_field := next((name for name in ("model", "model_data", "model_uri") if name in form), None):
        original_field = model_field.replace("model", "original")
        raise SwishpressError(Code.INVALID_REQUEST, f"{model_field}: verify takes two models. Send {original_field}.")
    try:
        reject_search_options(await list_sent_fields(request))
    except ValueError as error:
        raise SwishpressError(Code.INVALID_REQUEST, f"{error}.") from None
