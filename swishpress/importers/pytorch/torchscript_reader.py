"""Read scripted or traced TorchScript archives, which hold a pickle of the module's attributes and its code as text."""

import ast
import zipfile
from typing import Any

from torch import Tensor

from swishpress.api.errors import format_names
from swishpress.importers.graph_networks import require_no_edge_list_parameter
from swishpress.importers.pytorch.aten import AtenDispatcher
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.importers.pytorch.program import Program, TensorSpec, prepare_tensors
from swishpress.importers.pytorch.tensors import iter_leaves
from swishpress.importers.pytorch.torchscript_code import ScriptCode
from swishpress.importers.pytorch.torchscript_interpreter import Interpreter, ScriptObject, TensorReference, map_leaves
from swishpress.importers.pytorch.training_mode import create_training_mode_error, is_standard_layer
from swishpress.importers.pytorch.unpickle import ObjectStub, get_archive_root, load_torchscript_pickle


def read_torchscript(archive: zipfile.ZipFile) -> Program:
    code = ScriptCode(archive)
    tensors: dict[str, Tensor] = {}
    modules: list[ObjectStub] = []

    def convert_value(value: Any, path: str) -> Any:
        """Convert an unpickled value for the interpreter, and collect its tensors and modules."""
        code.count_step()
        if isinstance(value, Tensor):
            name = path.removesuffix(".")
            tensors[name] = value
            return TensorReference(name)
        if not isinstance(value, ObjectStub):
            return value
        is_root = not path
        if is_root or "training" in value.attributes:
            modules.append(value)
        return ScriptObject(value.class_name, map_leaves(value.attributes, convert_value, path))

    root_module = convert_value(load_torchscript_pickle(archive, "data"), "")
    constants = map_leaves(load_torchscript_pickle(archive, "constants"), convert_value, "constant.")
    definition = _get_forward_definition(code, root_module)
    traced_inputs = _load_traced_inputs(archive)
    input_specs = [TensorSpec(tuple(tensor.shape), tensor.dtype) for tensor in iter_leaves(traced_inputs)]
    if not input_specs:
        require_no_edge_list_parameter([parameter.arg for parameter in definition.args.args])
    input_count = len(input_specs) or _count_tensor_parameters(definition)

    def forward(dispatcher: AtenDispatcher, inputs: list[Tensor]) -> Any:
        # A traced forward takes its tensors in the same containers as its example.
        input_iterator = iter(inputs)
        args = map_leaves(traced_inputs, lambda *_: next(input_iterator)) if input_specs else inputs
        return Interpreter(code, constants, dispatcher).call_function(definition, [root_module, *args], {})

    _reject_training_trace(code, modules)
    custom_classes = {module.class_name for module in modules if not is_standard_layer(module.class_name)}
    # Freezing inlines the submodules, and removes the training attribute.
    is_frozen = "training" not in root_module.attributes
    return Program(
        tensors=prepare_tensors(tensors),
        forward=forward,
        input_count=input_count,
        input_specs=input_specs,
        has_recorded_branches=is_frozen or any(map(code.is_traced, custom_classes)),
        can_clear_training_flags=not is_frozen and not custom_classes,
    )


def _get_forward_definition(code: ScriptCode, module: ScriptObject) -> ast.FunctionDef:
    members = code.get_members(module.class_name)
    if members.keys() & {"__forward_hooks__", "__forward_pre_hooks__"}:
        raise create_unsupported_model_error("The TorchScript model has hooks around its forward.")
    definition = members.get("forward")
    if not isinstance(definition, ast.FunctionDef):
        raise create_unsupported_model_error("The TorchScript model has no forward method.")
    return definition


def _load_traced_inputs(archive: zipfile.ZipFile) -> Any:
    """Return the example inputs as meta tensors, since only their shapes are saved. A scripted model has none."""
    if f"{get_archive_root(archive)}/traced_inputs.pkl" not in archive.namelist():
        return []
    traced_inputs = load_torchscript_pickle(archive, "traced_inputs", "meta")
    return traced_inputs.get("forward", []) if isinstance(traced_inputs, dict) else traced_inputs


def _count_tensor_parameters(definition: ast.FunctionDef) -> int:
    """Return the number of required parameters after `self`, all of which must be tensors."""
    parameters = definition.args.args
    required_parameters = parameters[1 : len(parameters) - len(definition.args.defaults)]
    if {ast.unparse(parameter.annotation or parameter) for parameter in required_parameters} != {"Tensor"}:
        raise create_unsupported_model_error("The TorchScript forward takes something other than tensors.")
    return len(required_parameters)


def _reject_training_trace(code: ScriptCode, modules: list[ObjectStub]) -> None:
    """Refuse a module that was traced in training mode, unless its evaluation behaviour can be recovered."""
    for class_name in dict.fromkeys(module.class_name for module in modules if module.attributes.get("training")):
        short_name = class_name.rpartition(".")[2]
        # A traced function is saved in a placeholder module, whose flag is always set.
        if short_name == "PlaceholderModule":
            continue
        if not is_standard_layer(class_name) and code.is_traced(class_name):
            raise create_training_mode_error(f"{format_names([short_name])} was traced with training=True")
        if ".batchnorm." in class_name and code.is_traced(class_name):
            raise create_training_mode_error("tracing has updated its BatchNorm statistics with the example input")
