"""Decide which inputs a program is exported with, and which of their axes are dynamic.

Stored tensors that the model writes to, such as a recurrent policy's memory, become additional inputs and outputs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from swishpress.api.errors import format_names
from swishpress.importers.pytorch.aten import AtenDispatcher
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.importers.pytorch.program import Program, TensorSpec
from swishpress.importers.pytorch.shape_inference import infer_input_specs
from swishpress.importers.pytorch.tolerance import ROUNDING_TOLERANCE, compute_max_magnitude, is_close

# What torch raises for tensors that an operator does not accept.
INVALID_INPUT_ERRORS = (RuntimeError, IndexError, ValueError)
# Differs from the seeds of the inputs under test.
_FILLER_SEED = 9

TensorFunction = Callable[[Sequence[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class ExportPlan:
    """One way to export `program`. The last of `input_specs` are for the stored tensors in `state_names`."""

    program: Program
    input_specs: list[TensorSpec]
    state_names: list[str]
    has_dynamic_batch: bool = False
    has_dynamic_width: bool = False
    # Whether the `dynamic_axes` of `input_specs` stay dynamic.
    has_dynamic_sequence: bool = False
    # Whether a batch size that is hard-coded in the model is replaced by the dynamic one.
    substitutes_batch_size: bool = False

    @property
    def has_batch_axis(self) -> bool:
        return not all(len(spec.shape) == 1 and spec.dtype.is_floating_point for spec in self.input_specs)

    @property
    def batch_size(self) -> int:
        first_shape = self.input_specs[0].shape
        return first_shape[0] if self.has_batch_axis and first_shape else 1

    def list_dynamic_axes(self) -> list[dict[int, str]]:
        """Return the names of each input's dynamic axes, by index."""
        axes_by_input = []
        for spec in self.input_specs:
            axes = {0: "batch"} if self.has_dynamic_batch else {}
            if self.has_dynamic_width:
                axes[len(spec.shape) - 1 if self.has_batch_axis else 1] = "width"
            if self.has_dynamic_sequence:
                axes |= {index: axis.name for index, axis in spec.dynamic_axes.items()}
            axes_by_input.append(axes)
        return axes_by_input

    def sample_inputs(self, seed: int, *, signed: bool = False) -> list[Tensor]:
        first_seed = seed * len(self.input_specs)
        return [spec.sample_tensor(first_seed + index, signed=signed) for index, spec in enumerate(self.input_specs)]

    def ensure_batch_axis(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [tensor if self.has_batch_axis else tensor[None] for tensor in inputs]

    def build_tripled_batch(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return a batch three times as large, which begins and ends with the rows of `inputs`."""
        fillers = self.ensure_batch_axis(self.sample_inputs(_FILLER_SEED))
        pairs = zip(self.ensure_batch_axis(inputs), fillers, strict=True)
        return [torch.cat([rows, filler, rows]) for rows, filler in pairs]

    def compute_outputs(self, inputs: Sequence[Tensor], dispatcher: AtenDispatcher | None = None) -> list[Tensor]:
        """Return the program's outputs, followed by the new value of each state tensor."""
        dispatcher = dispatcher or AtenDispatcher(dict(self.program.tensors))
        input_count = self.program.input_count
        state = dict(zip(self.state_names, inputs[input_count:], strict=True))
        for name, tensor in state.items():
            dispatcher.tensors[name] = tensor.reshape(dispatcher.tensors[name].shape).clone()
        outputs = self.program.compute_outputs(inputs[:input_count], dispatcher)
        return outputs + [dispatcher.tensors[name].reshape(tensor.shape) for name, tensor in state.items()]


def generate_export_plans(program: Program) -> Iterator[ExportPlan]:
    """Yield plans from the one with the most dynamic axes to the one with the file's own shapes."""
    plans = list(_generate_batch_plans(program))
    if any(spec.dynamic_axes for spec in program.input_specs):
        yield from (replace(plan, has_dynamic_sequence=True) for plan in plans)
    yield from plans


def _generate_batch_plans(program: Program) -> Iterator[ExportPlan]:
    if program.input_specs:
        input_specs = program.input_specs
        accepts_any_width = False
    else:
        input_specs, accepts_any_width = infer_input_specs(program)
    input_specs = [_normalize_dtype(spec, program.dtype) for spec in input_specs]
    plan = _create_static_plan(program, input_specs)
    _require_independent_rows(plan)

    has_common_batch = {spec.shape[:1] for spec in input_specs} == {(plan.batch_size,)}
    if not plan.state_names and (has_common_batch or not plan.has_batch_axis):
        dynamic_plan = replace(plan, has_dynamic_batch=True, substitutes_batch_size=not _supports_any_batch(plan))
        if accepts_any_width:
            yield replace(dynamic_plan, has_dynamic_width=True, input_specs=[input_specs[0].scale_width(2)])
        if plan.has_batch_axis or not dynamic_plan.substitutes_batch_size:
            yield dynamic_plan
    if not program.input_specs and plan.batch_size > 1:
        # Shape inference chose this batch size arbitrarily, so a static export uses 1.
        plan = _create_static_plan(program, [replace(spec, shape=(1, *spec.shape[1:])) for spec in input_specs])
    yield plan


def is_batch_invariant(
    plan: ExportPlan,
    function: TensorFunction,
    inputs: list[Tensor],
    expected_outputs: list[Tensor],
    extra_tolerances: Sequence[float],
) -> bool:
    """Return whether `function` gives `expected_outputs` inside a larger batch, and for the first row alone."""
    tripled_outputs = function(plan.build_tripled_batch(inputs))
    single_outputs = function([tensor[:1] for tensor in plan.ensure_batch_axis(inputs)])
    output_triples = zip(expected_outputs, tripled_outputs, single_outputs, strict=True)
    for outputs, extra_tolerance in zip(output_triples, extra_tolerances, strict=True):
        expected, tripled, single = map(torch.flatten, outputs)
        size = len(expected)
        # An output either has values for each row, or is independent of the batch.
        if (len(tripled), len(single)) not in ((3 * size, size // plan.batch_size), (size, size)):
            return False
        tolerance = extra_tolerance + ROUNDING_TOLERANCE * compute_max_magnitude(expected)
        parts = (tripled[:size], tripled[len(tripled) - size :], single)
        if not all(is_close(part, expected[: len(part)], tolerance) for part in parts):
            return False
    return True


def _normalize_dtype(spec: TensorSpec, float_dtype: torch.dtype) -> TensorSpec:
    if spec.dtype == torch.bool:
        return spec
    return replace(spec, dtype=float_dtype if spec.dtype.is_floating_point else torch.int64)


def _create_static_plan(program: Program, input_specs: list[TensorSpec]) -> ExportPlan:
    """Return a plan with no dynamic axis, and with an input for each state tensor."""
    plan = ExportPlan(program, input_specs, [])
    state_names = _find_state_names(plan)

    def create_state_spec(tensor: Tensor) -> TensorSpec:
        # torch's recurrent layers have the batch on the second axis.
        leading_sizes = tensor.shape[:2] if tensor.ndim == 3 else tensor.shape[:1]
        has_batch_axis = tensor.ndim > 1 and plan.batch_size in leading_sizes
        shape = tuple(tensor.shape) if has_batch_axis or not plan.has_batch_axis else (1, *tensor.shape)
        return TensorSpec(shape, tensor.dtype)

    state_specs = [create_state_spec(program.tensors[name]) for name in state_names]
    return ExportPlan(program, [*input_specs, *state_specs], state_names)


def _find_state_names(plan: ExportPlan) -> list[str]:
    """Run the program once, and return the names of the stored tensors that it wrote to or reassigned."""
    tensors = plan.program.tensors
    dispatcher = AtenDispatcher(dict(tensors))
    plan.compute_outputs(plan.sample_inputs(0), dispatcher)
    addresses = {name: tensor.untyped_storage().data_ptr() for name, tensor in tensors.items() if tensor.numel()}
    written_names = {name for name, address in addresses.items() if address in dispatcher.written_addresses}
    changed_names = written_names | dispatcher.reassigned_names
    # A BatchNorm that was exported in training mode counts its batches, which has no effect in evaluation mode.
    state_names = [name for name in tensors if name in changed_names and not name.endswith("num_batches_tracked")]
    state_addresses = [addresses[name] for name in state_names if name in written_names]
    shares_storage = len(set(state_addresses)) < len(state_addresses)
    if shares_storage or any(dispatcher.tensors[name].shape != tensors[name].shape for name in state_names):
        raise create_unsupported_model_error(
            f"The model keeps {format_names(state_names)} from one call to the next, in tensors that share memory or "
            "change shape."
        )
    return state_names


def _require_independent_rows(plan: ExportPlan) -> None:
    """Refuse a model in which the first row's output changes when the other rows do."""
    if plan.batch_size <= 1 or plan.state_names:
        return
    inputs = plan.sample_inputs(0)
    changed_inputs = [
        torch.cat([tensor[:1], other[1:]]) if tensor.ndim else tensor
        for tensor, other in zip(inputs, plan.sample_inputs(1), strict=True)
    ]
    for expected, actual in zip(plan.compute_outputs(inputs), plan.compute_outputs(changed_inputs), strict=True):
        if expected.shape[:1] == (plan.batch_size,) and not is_close(actual[0], expected[0]):
            raise create_unsupported_model_error("Each row's output depends on the other rows of its batch.")


def _supports_any_batch(plan: ExportPlan) -> bool:
    inputs = plan.sample_inputs(0)
    try:
        expected_outputs = plan.compute_outputs(inputs)
        return is_batch_invariant(plan, plan.compute_outputs, inputs, expected_outputs, [0.0] * len(expected_outputs))
    except INVALID_INPUT_ERRORS:
        return False
