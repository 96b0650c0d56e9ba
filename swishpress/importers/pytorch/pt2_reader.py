"""Read `.pt2` archives from torch.export.save, which hold a JSON list of operations and raw tensors."""

import functools
import json
import re
import zipfile
from typing import Any

import torch
from torch import Tensor

from swishpress.api.errors import format_names
from swishpress.graph.limits import MAX_NODES, require_within_limit
from swishpress.importers.pytorch.aten import AtenDispatcher
from swishpress.importers.pytorch.errors import create_unsupported_model_error, create_unsupported_operation_error
from swishpress.importers.pytorch.primitives import CPU, call_operation
from swishpress.importers.pytorch.program import DynamicAxis, Program, TensorSpec, prepare_tensors
from swishpress.importers.pytorch.tensors import iter_leaves
from swishpress.importers.pytorch.training_mode import is_standard_layer
from swishpress.importers.pytorch.unpickle import get_archive_root

# torch._export.serde.schema.ScalarType
_DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    12: torch.bool,
    13: torch.bfloat16,
}
# Arguments of these kinds do not affect the computed values, so each is decoded as a constant.
_CONSTANT_ARGUMENTS = {
    "as_none": None,
    "as_device": CPU,
    "as_layout": torch.strided,
    "as_memory_format": torch.contiguous_format,
}
# torch._export.serde.schema.ArgumentKind.POSITIONAL
_POSITIONAL = 1
_ATEN_PREFIX = "torch.ops.aten."
_ASSERTION_PREFIXES = (f"{_ATEN_PREFIX}_assert", f"{_ATEN_PREFIX}sym_constrain")
# `with torch.no_grad()` and `with torch.autocast(...)` are saved as these operations on a subgraph.
_CONTEXT_WRAPPERS = ("torch.ops.higher_order.wrap_with_set_grad_enabled", "torch.ops.higher_order.wrap_with_autocast")

JsonObject = dict[str, Any]
# The values that have been computed so far, by name.
Environment = dict[str, Any]


def read_pt2(archive: zipfile.ZipFile) -> Program:
    root = get_archive_root(archive)
    if f"{root}/data/weights/model_weights_config.json" not in archive.namelist():
        raise create_unsupported_model_error(
            "The torch.export archive holds compiled code, or is from a torch before 2.9."
        )
    exported_program = json.loads(archive.read(f"{root}/models/model.json"))
    graph_module = exported_program["graph_module"]
    graph = graph_module["graph"]
    require_within_limit("operations", len(graph["nodes"]), MAX_NODES)
    # Each spec has one key, which gives its kind: user_input, parameter, buffer or tensor_constant.
    graph_inputs = [next(iter(spec.items())) for spec in graph_module["signature"]["input_specs"]]
    output_specs = graph_module["signature"]["output_specs"]
    user_inputs = [entry["arg"] for kind, entry in graph_inputs if kind == "user_input"]
    if not all("as_tensor" in argument for argument in user_inputs):
        raise create_unsupported_model_error("The model has an input that is not a tensor.")
    input_names = [argument["as_tensor"]["name"] for argument in user_inputs]

    def forward(dispatcher: AtenDispatcher, inputs: list[Tensor]) -> list[Any]:
        environment: Environment = dict(zip(input_names, inputs, strict=True))
        for kind, entry in graph_inputs:
            if f"{kind}_name" in entry:
                environment[entry["arg"]["name"]] = dispatcher.tensors[entry[f"{kind}_name"]]
        _execute_graph(dispatcher, graph, environment)
        for spec in output_specs:
            if (mutation := spec.get("buffer_mutation")) is not None:
                dispatcher.tensors[mutation["buffer_name"]] = environment[mutation["arg"]["name"]]
                dispatcher.reassigned_names.add(mutation["buffer_name"])
        user_outputs = (spec["user_output"]["arg"] for spec in output_specs if "user_output" in spec)
        return [_decode_argument(argument, environment) for argument in user_outputs]

    # The archive does not record the module's mode. Only its operators' training flags can show it.
    has_only_standard_layers = all(map(_is_from_standard_layers, graph["nodes"]))
    return Program(
        tensors=prepare_tensors(_load_tensors(archive, "weights") | _load_tensors(archive, "constants")),
        forward=forward,
        input_count=len(input_names),
        input_specs=_parse_input_specs(
            [graph["tensor_values"][name] for name in input_names], exported_program["range_constraints"]
        ),
        has_recorded_branches=not has_only_standard_layers,
        can_clear_training_flags=has_only_standard_layers,
    )


def _is_from_standard_layers(node: JsonObject) -> bool:
    """Return whether every module on the node's call stack is a standard torch.nn layer."""
    # Entries are "key,path,class", separated by semicolons.
    module_stack = node["metadata"].get("nn_module_stack", "")
    return all(is_standard_layer(entry.rpartition(",")[2]) for entry in module_stack.split(";"))


def _parse_input_specs(inputs: list[JsonObject], ranges: JsonObject) -> list[TensorSpec]:
    """A dynamic axis gets the length that it had in the example input. `ranges` has the bounds of each symbol."""
    axes_by_expression: dict[str, DynamicAxis] = {}
    specs = []
    for metadata in inputs:
        shape = []
        dynamic_axes = {}
        for index, size in enumerate(metadata["sizes"]):
            length = (size["as_expr"]["hint"] if "as_expr" in size else size)["as_int"]
            shape.append(length)
            if index and "as_expr" in size:
                expression = size["as_expr"]["expr_str"]
                name = f"sequence_{len(axes_by_expression)}" if axes_by_expression else "sequence"
                axis = DynamicAxis(name, _select_other_length(expression, length, ranges))
                dynamic_axes[index] = axes_by_expression.setdefault(expression, axis)
        specs.append(TensorSpec(tuple(shape), _DTYPES[metadata["dtype"]], dynamic_axes))
    return specs


def _select_other_length(expression: str, length: int, ranges: JsonObject) -> int:
    """Return twice `length`, which keeps any factor of it, or else the end of the symbol's range."""
    symbol = re.fullmatch(r"Symbol\('(\w+)'.*", expression)
    bounds = ranges.get(symbol[1], {}) if symbol else {}
    longer_length = min(2 * length, bounds.get("max_val") or 2 * length)
    return int(longer_length if longer_length > length else max(2, bounds.get("min_val") or 0))


def _load_tensors(archive: zipfile.ZipFile, section: str) -> dict[str, Tensor]:
    """`section` is "weights" or "constants"."""
    directory = f"{get_archive_root(archive)}/data/{section}"

    # Cached, so that tied weights are one tensor.
    @functools.cache
    def load_tensor(
        member: str, dtype: torch.dtype, sizes: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> Tensor:
        content = bytearray(archive.read(f"{directory}/{member}"))
        storage = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        return storage.as_strided(sizes, strides, offset)

    tensors = {}
    for name, entry in json.loads(archive.read(f"{directory}/model_{section}_config.json"))["config"].items():
        metadata = entry["tensor_meta"]
        if entry["use_pickle"] or metadata["dtype"] not in _DTYPES:
            raise create_unsupported_model_error(f"The archive's {format_names([name])} is not a plain numeric tensor.")
        sizes = tuple(size["as_int"] for size in metadata["sizes"])
        strides = tuple(stride["as_int"] for stride in metadata["strides"])
        offset = metadata["storage_offset"]["as_int"]
        tensors[name] = load_tensor(entry["path_name"], _DTYPES[metadata["dtype"]], sizes, strides, offset)
    return tensors


def _execute_graph(dispatcher: AtenDispatcher, graph: JsonObject, environment: Environment) -> None:
    for node in graph["nodes"]:
        target: str = node["target"]
        if target.startswith(_ASSERTION_PREFIXES):
            continue
        args, kwargs = _decode_node_inputs(node, environment)
        if target in _CONTEXT_WRAPPERS:
            result = _execute_wrapped_subgraph(dispatcher, args)
        elif target.startswith(_ATEN_PREFIX):
            name, _, overload = target.removeprefix(_ATEN_PREFIX).partition(".")
            result = call_operation(dispatcher, name, args, kwargs, overload)
        elif target.startswith(("_operator.", "math.", "torch.sym_")):
            result = call_operation(dispatcher, target.partition(".")[2], args, kwargs)
        else:
            raise create_unsupported_operation_error(target)
        _bind_values(node["outputs"], result, environment)


def _execute_wrapped_subgraph(dispatcher: AtenDispatcher, args: list[Any]) -> list[Any]:
    """`args` holds the context's settings, then the subgraph, then the subgraph's inputs."""
    subgraph_index = next(index for index, argument in enumerate(args) if isinstance(argument, dict))
    subgraph = args[subgraph_index]["graph"]
    environment: Environment = {}
    _bind_values(subgraph["inputs"], args[subgraph_index + 1 :], environment)
    _execute_graph(dispatcher, subgraph, environment)
    return [_decode_argument(output, environment) for output in subgraph["outputs"]]


def _bind_values(arguments: list[JsonObject], values: Any, environment: Environment) -> None:
    """Store the leaves of `values` in `environment`, under the names in `arguments`."""
    entries = []
    for argument in arguments:
        for content in argument.values():
            entries += content if isinstance(content, list) else [content]
    for entry, value in zip(entries, iter_leaves(values), strict=bool(entries)):
        # An unused result has no name.
        if isinstance(entry, dict):
            environment[entry.get("name") or entry["as_name"]] = value


def _decode_node_inputs(node: JsonObject, environment: Environment) -> tuple[list[Any], dict[str, Any]]:
    args = []
    kwargs = {}
    for node_input in node["inputs"]:
        value = _decode_argument(node_input["arg"], environment)
        if node_input["kind"] == _POSITIONAL:
            args.append(value)
        else:
            kwargs[node_input["name"]] = value
    return args, kwargs


def _decode_argument(argument: JsonObject, environment: Environment) -> Any:
    ((kind, content),) = argument.items()
    if kind in ("name", "as_name"):
        return environment[content]
    if kind in _CONSTANT_ARGUMENTS:
        return _CONSTANT_ARGUMENTS[kind]
    if kind.startswith(("as_tensor", "as_optional_tensor", "as_sym_")):
        if isinstance(content, list):
            return [_decode_argument(item, environment) for item in content]
        return _decode_argument(content, environment)
    if kind.startswith("as_float"):
        # JSON has no infinity, so such floats are written as strings.
        return [float(item) for item in content] if isinstance(content, list) else float(content)
    return _DTYPES[content] if kind == "as_scalar_type" else content
