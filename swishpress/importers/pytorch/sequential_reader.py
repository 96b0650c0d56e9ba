"""Read a pickled `nn.Sequential` of torch's own layers, whose order determines the architecture."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor

from swishpress.api.errors import format_names
from swishpress.graph.limits import MAX_NODES, require_within_limit
from swishpress.importers.pytorch.aten import AtenDispatcher
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.importers.pytorch.program import Program, prepare_tensors
from swishpress.importers.pytorch.reparametrization import remove_reparametrizations
from swishpress.importers.pytorch.tensors import iter_leaves
from swishpress.importers.pytorch.unpickle import ObjectStub

# The layers in these submodules of torch.nn.modules take one tensor, and their settings are plain data.
_SUPPORTED_SUBMODULES = (
    *("linear", "activation", "dropout", "flatten", "sparse"),
    *("normalization", "batchnorm", "instancenorm", "conv", "pooling", "padding"),
)
# These hooks only compute a weight from other tensors of the layer.
_SUPPORTED_HOOKS = tuple(f"torch.nn.utils.{name}." for name in ("weight_norm", "spectral_norm", "prune"))
# Attributes that layers from an older torch lack.
_DEFAULT_ATTRIBUTES = {"approximate": "none", "dim": None}
_PLAIN_TYPES = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class _LayerRecord:
    """`prefix` starts the layer's keys in a state dict. `attributes` holds only plain data and tensors."""

    prefix: str
    layer_class: type[torch.nn.Module]
    attributes: dict[str, Any]


def is_module(content: object) -> TypeGuard[ObjectStub]:
    return isinstance(content, ObjectStub) and "_modules" in content.attributes


def read_sequential(module: ObjectStub) -> Program:
    records = []
    stored_tensors = {}
    for record in _iter_layers(module, ""):
        records.append(record)
        require_within_limit("layers", len(records), MAX_NODES)
        for name, value in record.attributes.items():
            if isinstance(value, Tensor):
                stored_tensors[record.prefix + name] = value
    tensors = prepare_tensors(stored_tensors)
    layers = [_build_layer(record, tensors) for record in records]

    def forward(_: AtenDispatcher, inputs: list[Tensor]) -> Tensor:
        activations = inputs[0]
        for layer in layers:
            activations = layer.forward(activations)
        return activations

    return Program(tensors, forward)


def _build_layer(record: _LayerRecord, tensors: dict[str, Tensor]) -> torch.nn.Module:
    """Return an instance of the installed torch's class, in evaluation mode. Only data comes from the file."""
    layer = record.layer_class.__new__(record.layer_class)
    attributes = {name: tensors.get(record.prefix + name, value) for name, value in record.attributes.items()}
    vars(layer).update(_DEFAULT_ATTRIBUTES | attributes | {"training": False})
    return layer


def _iter_layers(module: ObjectStub, prefix: str) -> Iterator[_LayerRecord]:
    """Yield the leaf layers of `module`, in execution order."""
    state = module.attributes
    package, _, name = module.class_name.rpartition(".")
    hooks = (*state.get("_forward_hooks", {}).values(), *state.get("_forward_pre_hooks", {}).values())
    if "forward" in state or not all(map(_is_supported_hook, hooks)):
        raise create_unsupported_model_error(
            f"The pickled {format_names([name])} has hooks, whose code is not in the file."
        )
    if package.startswith("torch.nn.") and name in ("Sequential", "DataParallel"):
        for key, child in state["_modules"].items():
            yield from _iter_layers(child, f"{prefix}{key}.")
        return
    if not _is_supported_layer(package, name):
        raise create_unsupported_model_error(
            f"The file pickles a {format_names([module.class_name])}, whose forward code is not in it."
        )
    settings = {key: value for key, value in state.items() if _is_plain_data(value)}
    parameters_and_buffers = {**state["_parameters"], **state["_buffers"]}
    tensors = {key: value for key, value in parameters_and_buffers.items() if isinstance(value, Tensor)}
    # Such as the bias of a layer with bias=False.
    absent_tensors = dict.fromkeys(parameters_and_buffers.keys() - tensors.keys())
    if hooks:
        tensors = remove_reparametrizations(tensors)
    yield _LayerRecord(prefix, getattr(torch.nn, name), settings | absent_tensors | tensors)


def _is_plain_data(value: object) -> bool:
    return all(isinstance(leaf, _PLAIN_TYPES) for leaf in iter_leaves(value))


def _is_supported_hook(hook: object) -> bool:
    return isinstance(hook, ObjectStub) and hook.class_name.startswith(_SUPPORTED_HOOKS)


def _is_supported_layer(package: str, name: str) -> bool:
    """Both the pickled class and the installed torch's class of that name must be in a supported submodule."""
    supported_packages = [f"torch.nn.modules.{submodule}" for submodule in _SUPPORTED_SUBMODULES]
    installed_package = getattr(getattr(torch.nn, name, None), "__module__", "")
    return package in supported_packages and installed_package in supported_packages
