"""Check that a candidate can be called in place of the original: with the same names, types and shapes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime

from swishpress.api.errors import format_names

# The relative difference up to which two constant outputs are equal.
_CONSTANT_TOLERANCE = 1e-3

# A declared input or output: an `onnxruntime.NodeArg`.
_Argument = Any


def pair_names(expected_names: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Map each of `names` that is not expected to an expected name that is missing, in order of position.

    The result is empty if the two lists differ in length.
    """
    if len(names) != len(expected_names):
        return {}
    unexpected_names = [name for name in names if name not in expected_names]
    missing_names = [name for name in expected_names if name not in names]
    return dict(zip(unexpected_names, missing_names, strict=True))


def find_name_differences(kind: str, expected_names: Sequence[str], names: Sequence[str]) -> list[str]:
    """`kind` is `inputs` or `outputs`. A caller names each input, but may read the outputs by position."""
    is_equal = set(names) == set(expected_names) if kind == "inputs" else list(names) == list(expected_names)
    if is_equal:
        return []
    return [f"its {kind} are {format_names(names)}, where the original's are {format_names(expected_names)}"]


def find_declared_differences(
    original: onnxruntime.InferenceSession, candidate: onnxruntime.InferenceSession
) -> Iterator[str]:
    """Compare the declared types, and the inputs' shapes. The candidate has every name that the original has."""
    inputs = {argument.name: argument for argument in candidate.get_inputs()}
    outputs = {argument.name: argument for argument in candidate.get_outputs()}
    for kind, expected_arguments, arguments in (
        ("input", original.get_inputs(), inputs),
        ("output", original.get_outputs(), outputs),
    ):
        for expected in expected_arguments:
            actual = arguments[expected.name]
            subject = f"its {kind} {format_names([expected.name])}"
            if actual.type != expected.type:
                yield f"{subject} has the type {actual.type}, where the original's has {expected.type}"
            if kind == "input" and not _accepts_shape(actual, expected):
                yield (
                    f"{subject} has the shape {_format_shape(actual.shape)}, where the original's has "
                    f"{_format_shape(expected.shape)}"
                )


def find_output_differences(
    names: Sequence[str], expected_outputs: Sequence[Any], outputs: Sequence[Any], constant_names: Sequence[str]
) -> Iterator[str]:
    """Compare the results of one call, since declared output shapes are not binding.

    The values of `constant_names` are compared too, because no check covers an output that is the same for all rows.
    """
    for name, expected, actual in zip(names, expected_outputs, outputs, strict=True):
        subject = f"its output {format_names([name])}"
        expected_layout = _describe_layout(expected)
        if _describe_layout(actual) != expected_layout:
            yield f"{subject} has {_describe_layout(actual)}, where the original's has {expected_layout}"
        elif name in constant_names and not _is_equal(actual, expected):
            yield f"{subject}, which is constant in the original, has other values"


def _accepts_shape(actual: _Argument, expected: _Argument) -> bool:
    """An axis may be dynamic where the original's is fixed. onnxruntime gives an undeclared shape as an empty list."""
    if not actual.shape:
        return True
    if len(actual.shape) != len(expected.shape):
        return False
    pairs = zip(actual.shape, expected.shape, strict=True)
    return all(length == expected_length or not isinstance(length, int) for length, expected_length in pairs)


def _format_shape(shape: Sequence[object]) -> str:
    return f"[{', '.join(str(length) if isinstance(length, int) else 'any' for length in shape)}]"


def _describe_layout(value: Any) -> str:
    """`value` is a tensor, a sequence of tensors, or a map for each row."""
    if not isinstance(value, list):
        return f"the shape {_format_shape(value.shape)}"
    if value and isinstance(value[0], Mapping):
        return f"the keys {format_names(value[0], len(value[0]))}"
    return f"the shapes {', '.join(_format_shape(tensor.shape) for tensor in value)}"


def _is_equal(actual: Any, expected: Any) -> bool:
    if np.asarray(expected).dtype.kind != "f":
        return np.array_equal(actual, expected)
    return np.allclose(actual, expected, rtol=_CONSTANT_TOLERANCE, atol=0, equal_nan=True)
