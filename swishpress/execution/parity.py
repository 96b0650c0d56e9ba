"""Check the torch interpreter against onnxruntime, which defines what a model computes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from swishpress.api.errors import is_out_of_memory
from swishpress.execution.activations import compute_max_abs
from swishpress.execution.batches import Batch, create_subgraph_runner
from swishpress.execution.prediction import create_torch_predictor
from swishpress.execution.runner import MASK_MAGNITUDE, OnnxRunner, Outputs, Predictor
from swishpress.execution.student import Student
from swishpress.graph.half_precision import cast_half_to_float
from swishpress.graph.model import ModelGraph
from swishpress.graph.signature import Inputs, count_rows


@dataclass(frozen=True)
class ParityConfig:
    # The largest allowed difference, as a fraction of an output's largest magnitude.
    tolerance: float = 1e-4
    # The same, for a model that computes a layer in 16 bits.
    half_precision_tolerance: float = 2e-2


CONFIG = ParityConfig()


def check_parity(student: Student, batch: Batch, expected_outputs: list[Tensor]) -> bool:
    """Return whether `student.run_graph(batch)` gives `expected_outputs`, up to rounding."""
    actual_outputs = _call_interpreter(lambda: student.run_graph(batch))
    if actual_outputs is None:
        return False
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        if actual.ndim == 3 and actual.shape == expected.shape:
            # Padding is never evaluated, and onnxruntime's fused attention computes arbitrary values there.
            actual = student.interpreter.flatten_vectors(batch, actual)
            expected = student.interpreter.flatten_vectors(batch, expected.to(actual.device))
        if not _is_close(student, actual, expected):
            return False
    return True


def load_verified_student(model: ModelGraph, runner: OnnxRunner, sample: Inputs, device: torch.device) -> Student:
    """Load the largest part of `model` on which torch agrees with onnxruntime. `runner` runs the original file."""
    for layers_only in (False, True):
        student = Student.from_model(model, device, layers_only=layers_only)
        expected_outputs = _compute_reference_outputs(student, runner, sample)
        if check_parity(student, student.build_batch(sample), expected_outputs):
            return student
    raise AssertionError("the dense layers that were found do not compute what onnxruntime does")


def create_verified_predictor(teacher: Student, runner: OnnxRunner, sample: Inputs) -> Predictor | None:
    """Return a predictor that runs `teacher` on its device, or None if it differs from `runner` on `sample`."""
    predictor = None if runner.is_random else create_torch_predictor(teacher)
    if predictor is None:
        return None
    expected_outputs = runner(sample)
    actual_outputs = _call_interpreter(lambda: predictor(sample, expected_outputs))
    if actual_outputs is None or not all(
        _is_close(teacher, torch.tensor(actual_outputs[name]), torch.tensor(expected))
        for name, expected in expected_outputs.items()
    ):
        return None

    def predict_outputs(inputs: Inputs, baseline_outputs: Outputs | None = None) -> Outputs:
        try:
            return predictor(inputs, baseline_outputs)
        except IndexError:
            # onnxruntime raises the `RunError` from which the invalid cell is found.
            return runner(inputs, baseline_outputs)

    return predict_outputs


def _call_interpreter[T](function: Callable[[], T]) -> T | None:
    """Return None if the graph uses an operator in a way that the operator table does not cover."""
    try:
        return function()
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return None


def _is_close(student: Student, actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    is_half_precision = any(layer.dtype.bitwidth == 16 for layer in student.model.layers)
    tolerance = CONFIG.half_precision_tolerance if is_half_precision else CONFIG.tolerance
    expected = _clamp_infinity(expected)
    difference = compute_max_abs(_clamp_infinity(actual) - expected.to(actual.device))
    return difference <= tolerance * compute_max_abs(expected)


def _compute_reference_outputs(student: Student, runner: OnnxRunner, sample: Inputs) -> list[Tensor]:
    values = student.interpreter.outputs
    # A second session holds the weights again, so `runner` is reused where possible. Random operators need a new
    # session, to repeat the draws of the batch builder's.
    if runner.is_random or not {value.name for value in values} <= set(runner.names):
        runner = create_subgraph_runner(student.model, values)
    feeds = student.model.signature.iter_feeds(sample, count_rows(sample))
    calls = [dict(zip(runner.names, runner.run_feed(feed), strict=True)) for feed in feeds]
    return [student.interpreter.batch_builder.stack_calls(calls, value) for value in values]


def _clamp_infinity(values: Tensor) -> Tensor:
    """A mask may be infinite, and the difference of two infinities is NaN."""
    return (cast_half_to_float(values) if values.is_floating_point() else values.float()).clamp(
        -MASK_MAGNITUDE, MASK_MAGNITUDE
    )
