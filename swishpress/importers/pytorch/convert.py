"""Convert a program to an ONNX graph, and accept the graph only if it computes the program's outputs."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor

from swishpress.api.errors import format_names, is_out_of_memory
from swishpress.graph.serialization import serialize_model
from swishpress.importers.graph_networks import DeclaredInput, require_no_edge_list
from swishpress.importers.pytorch.aten import AtenDispatcher
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.importers.pytorch.export_plan import (
    INVALID_INPUT_ERRORS,
    ExportPlan,
    TensorFunction,
    generate_export_plans,
    is_batch_invariant,
)
from swishpress.importers.pytorch.onnx_exporter import export_function
from swishpress.importers.pytorch.program import Program
from swishpress.importers.pytorch.tolerance import compute_max_magnitude, is_close
from swishpress.targets.sessions import open_session

# Floating-point inputs are multiplied by 1 + this value, to measure how much the model amplifies rounding error.
_INPUT_PERTURBATION = 1e-6
# The graph may differ from the program by this multiple of the change that the perturbation causes.
_SENSITIVITY_FACTOR = 10
# Stands for no noise. At a scale of exactly 0, onnxruntime aborts the process.
_NEGLIGIBLE_NOISE_SCALE = 1e-30


def convert_program(program: Program) -> tuple[ir.Model, list[str]]:
    """Return the graph of the first export plan that passes verification, and notes for the report's assumptions."""
    named_specs = zip(_generate_names("input", len(program.input_specs)), program.input_specs, strict=True)
    require_no_edge_list(
        [DeclaredInput(name, spec.shape, not spec.dtype.is_floating_point) for name, spec in named_specs]
    )
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        *dynamic_plans, static_plan = generate_export_plans(program)
        for plan in dynamic_plans:
            try:
                return _export_and_verify(plan), _build_notes(plan)
            except Exception as error:
                # The exporter raises errors of many types, and the next plan has fewer dynamic axes.
                if is_out_of_memory(error):
                    raise
        return _export_and_verify(static_plan), _build_notes(static_plan)


def _export_and_verify(plan: ExportPlan) -> ir.Model:
    model = _export_plan(plan)
    run_graph = _create_noiseless_runner(model)
    _verify_graph(plan, run_graph, signed=False)
    _verify_graph(plan, run_graph, signed=True)
    if plan.has_dynamic_width:
        _verify_graph(replace(plan, input_specs=[plan.input_specs[0].scale_width(2)]), run_graph, signed=False)
    if plan.has_dynamic_sequence:
        resized_specs = [spec.replace_dynamic_lengths() for spec in plan.input_specs]
        _verify_graph(replace(plan, input_specs=resized_specs), run_graph, signed=False)
    return model


def _create_noiseless_runner(model: ir.Model) -> TensorFunction:
    """Return a function that runs `model` in onnxruntime without its noise, as the program runs on real tensors."""
    noiseless_model = model.clone()
    for node in noiseless_model.graph.all_nodes():
        if node.op_type.startswith("RandomNormal"):
            node.attributes["scale"] = ir.AttrFloat32("scale", _NEGLIGIBLE_NOISE_SCALE)
    session = open_session(serialize_model(noiseless_model), torch.get_num_threads())

    def run_graph(inputs: Sequence[Tensor]) -> list[Tensor]:
        feed = {str(value.name): tensor.numpy() for value, tensor in zip(model.graph.inputs, inputs, strict=True)}
        return [torch.tensor(output) for output in session.run(None, feed)]

    return run_graph


def _verify_graph(plan: ExportPlan, run_graph: TensorFunction, *, signed: bool) -> None:
    """Compare the graph with the program on random inputs, which include negative values if `signed`."""
    inputs = plan.sample_inputs(0, signed=signed)
    perturbed_inputs = [x * (1 + _INPUT_PERTURBATION) if x.is_floating_point() else x for x in inputs]
    try:
        expected_outputs = plan.compute_outputs(inputs)
        perturbed_outputs = plan.compute_outputs(perturbed_inputs)
    except INVALID_INPUT_ERRORS:
        # The model may use some inputs as indices, which cannot be negative.
        if signed:
            return
        raise
    tolerances = [
        _SENSITIVITY_FACTOR * compute_max_magnitude(expected.double() - perturbed.double())
        for expected, perturbed in zip(expected_outputs, perturbed_outputs, strict=True)
    ]
    actual_outputs = run_graph(plan.ensure_batch_axis(inputs) if plan.has_dynamic_batch else inputs)
    matches = all(map(is_close, actual_outputs, expected_outputs, tolerances))
    if matches and plan.has_dynamic_batch:
        matches = is_batch_invariant(plan, run_graph, inputs, expected_outputs, tolerances)
    if not matches:
        raise create_unsupported_model_error("torch's exporter gave a graph that does not compute what the model does.")


def _export_plan(plan: ExportPlan) -> ir.Model:
    dispatcher = AtenDispatcher({}, is_exporting=True)
    stored_tensors = plan.program.tensors

    def run_program(inputs: Sequence[Tensor]) -> list[Tensor]:
        dispatcher.tensors = dict(stored_tensors)
        if plan.substitutes_batch_size:
            dispatcher.batch_substitution = (plan.batch_size, inputs[0].shape[0])
        return plan.compute_outputs(inputs, dispatcher)

    def get_tensor_name(tensor: Tensor) -> str:
        """A constant-folded tensor takes the name of the stored tensor that it was computed from."""
        for result, source in reversed(dispatcher.folded_tensors):
            if tensor is result:
                tensor = source
        return next((name for name, stored in stored_tensors.items() if stored is tensor), "constant")

    example_inputs = plan.sample_inputs(0)
    if plan.has_dynamic_batch:
        example_inputs = plan.build_tripled_batch(example_inputs)
    model = export_function(run_program, example_inputs, plan.list_dynamic_axes(), get_tensor_name)
    _rename_inputs_and_outputs(model, plan.state_names)
    return model


def _rename_inputs_and_outputs(model: ir.Model, state_names: list[str]) -> None:
    graph = model.graph
    input_names = _generate_names("input", len(graph.inputs) - len(state_names)) + state_names
    output_names = _generate_names("output", len(graph.outputs) - len(state_names))
    output_names += [f"next_{name}" for name in state_names]
    for value, name in zip((*graph.inputs, *graph.outputs), input_names + output_names, strict=True):
        value.name = name
    NameFixPass()(model)


def _generate_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" if index else prefix for index in range(count)]


def _build_notes(plan: ExportPlan) -> list[str]:
    batch = "a dynamic batch" if plan.has_dynamic_batch else f"its batch fixed at {plan.batch_size}"
    if plan.program.has_recorded_branches:
        notes = [
            f"The PyTorch model was read as it was traced or exported, with {batch}. If its forward depends on "
            "self.training, .eval() must have been called before that."
        ]
    else:
        notes = [f"The PyTorch model was read in evaluation mode, with {batch}."]
    if plan.has_dynamic_width:
        notes.append("The model runs on rows of any width, so every column that is not a label was fed to it.")
    if not plan.has_dynamic_sequence and any(spec.dynamic_axes for spec in plan.input_specs):
        notes.append(
            "The file's dynamic axes after the first could not be converted, so they are fixed at the example's "
            "lengths. To keep them, send the model as ONNX."
        )
    if plan.state_names:
        notes.append(
            f"The model keeps {format_names(plan.state_names)} from one call to the next. Each is now an input, and "
            "its new "
            f"value is an output, such as {format_names([f'next_{plan.state_names[0]}'])}: pass that back in at the "
            "next call."
        )
    return notes
