"""Parse responses from a newer service: unknown fields are dropped, and unknown values are passed through."""

import functools
import types
from enum import StrEnum
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import from_json

_get_adapter = functools.cache(TypeAdapter)


def parse_forward_compatible[Model: BaseModel](model_type: type[Model], content: bytes) -> Model:
    """Raises ValueError if `content` is not JSON, or lacks a field that `model_type` requires."""
    parsed: Model = _convert_value(model_type, from_json(content))
    return parsed if isinstance(parsed, model_type) else model_type.model_validate(parsed)


def _convert_value(annotation: Any, value: Any) -> Any:
    """Validate `value` as `annotation`. If that fails, recurse into it and leave the invalid leaves unvalidated."""
    try:
        return _get_adapter(annotation).validate_python(value, extra="ignore")
    except ValidationError as error:
        if any(detail["type"] == "missing" for detail in error.errors()):
            raise
    origin = get_origin(annotation)
    if origin in (Annotated, Union, types.UnionType):
        return _convert_value(get_args(annotation)[0], value)
    if origin is list and isinstance(value, list):
        return [_convert_value(get_args(annotation)[0], item) for item in value]
    if isinstance(annotation, type) and issubclass(annotation, BaseModel) and isinstance(value, dict):
        fields = annotation.model_fields
        known_names = value.keys() & fields.keys()
        return annotation.model_construct(
            **{name: _convert_value(fields[name].annotation, value[name]) for name in known_names}
        )
    if isinstance(annotation, type) and issubclass(annotation, StrEnum) and isinstance(value, str):
        # An instance of the enum that is not a member, so that it prints, compares and serializes like one.
        unknown_member = str.__new__(annotation, value)
        unknown_member._name_ = value.upper()
        unknown_member._value_ = value
        return unknown_member
    return value
