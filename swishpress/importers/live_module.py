"""Export a live PyTorch module with torch's ONNX exporter. Only the library and the client receive live modules."""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from swishpress.api.errors import Code, SwishpressError, is_out_of_memory, truncate_message
from swishpress.importers.graph_networks import DeclaredInput, require_no_edge_list
from swishpress.importers.pytorch.errors import get_root_cause
from swishpress.importers.pytorch.onnx_exporter import disable_exporter_logs
from swishpress.importers.pytorch.onnx_optimizer import optimize_exported_graph

# Up to this size the weights stay in the ONNX file, so that a client uploads one file.
_MAX_EMBEDDED_WEIGHT_BYTES = 2**26


@dataclass(frozen=True)
class ExportedModule:
    """The ONNX `model`, and the evaluation-mode `module` that takes the same inputs as positional arguments."""

    module: torch.nn.Module
    model: ir.Model
    example_inputs: tuple[Tensor, ...]


def export_module(module: torch.nn.Module, example: Any, path: Path) -> Path:
    """Write the module to `path` as ONNX. See `open_export` for `example`."""
    with open_export(module, example, path):
        return path


@contextlib.contextmanager
def open_export(module: torch.nn.Module, example: Any, path: Path) -> Iterator[ExportedModule]:
    """Write the module to `path` as ONNX, and keep it in evaluation mode until the context exits.

    `example` is a batch or a tuple of batches. A mapping of batches is passed as keyword arguments, and the sequence
    axis of its token inputs is dynamic.
    """
    with open_evaluation_copy(module) as module_copy:
        with _translate_export_errors(), warnings.catch_warnings(action="ignore"):
            exported = _export_module(module_copy, example, get_export_dtype(module), path)
        yield exported


@contextlib.contextmanager
def open_evaluation_copy(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield a CPU copy of `module` in evaluation mode, with gradients and autocast disabled."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), contextlib.ExitStack() as stack:
        # nn.TransformerEncoder's fast path gives zeros at padding tokens, unlike its training code and its export.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        with _translate_export_errors(), warnings.catch_warnings(action="ignore"):
            module_copy = _copy_for_evaluation(module, get_export_dtype(module))
            stack.enter_context(_clear_training_flags(module))
        yield module_copy


def get_export_dtype(module: torch.nn.Module) -> torch.dtype:
    has_float64 = any(parameter.dtype == torch.float64 for parameter in module.parameters())
    return torch.float64 if has_float64 else torch.float32


def list_required_parameters(module: torch.nn.Module) -> list[str]:
    """Return the names of the positional parameters of `forward` that have no default."""
    return [
        name
        for name, parameter in inspect.signature(module.forward).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]


@contextlib.contextmanager
def _translate_export_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The exporter runs the caller's code, which may raise any type.
        if isinstance(error, SwishpressError) or is_out_of_memory(error):
            raise
        raise SwishpressError(
            Code.UNSUPPORTED_MODEL,
            "torch could not export the module. Pass example_input, a batch of its inputs, or export it yourself. "
            f"(torch reported: {truncate_message(get_root_cause(error))})",
        ) from error


def _export_module(module: torch.nn.Module, example: Any, dtype: torch.dtype, path: Path) -> ExportedModule:
    example_inputs = _convert_example(module, example, dtype)
    dynamic_shapes: Any
    if isinstance(example, Mapping):
        module = _KeywordAdapter(module, list(example))
        input_names = list(example)
        output_names = list(module.compute_named_outputs(*example_inputs))
        dynamic_shapes = (tuple(map(_get_dynamic_axes, example_inputs)),)
    else:
        input_names = ["input"] if len(example_inputs) == 1 else []
        output_names = ["output"]
        dynamic_shapes = tuple({0: "batch"} for _ in example_inputs)
    with disable_exporter_logs():
        program = torch.onnx.export(
            module,
            example_inputs,
            input_names=input_names,
            output_names=output_names,
            dynamic_shapes=dynamic_shapes,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        optimize_exported_graph(program.model)
        weight_bytes = sum(parameter.nbytes for parameter in module.parameters())
        program.save(path, external_data=weight_bytes > _MAX_EMBEDDED_WEIGHT_BYTES)
    return ExportedModule(module, program.model, example_inputs)


def _convert_example(module: torch.nn.Module, example: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return two rows of each batch in `example`, because the exporter fixes an axis of length 1."""
    if isinstance(example, Mapping):
        names = list(example)
        batches = tuple(example.values())
    else:
        batches = example if isinstance(example, tuple) else (example,)
        names = [*list_required_parameters(module), *["input"] * len(batches)]
    tensors = list(map(torch.as_tensor, batches))
    named_tensors = zip(names, tensors, strict=False)
    require_no_edge_list([DeclaredInput(name, tuple(x.shape), not x.is_floating_point()) for name, x in named_tensors])
    # Integer inputs are indices only if the module has an embedding table.
    has_embedding = any(isinstance(layer, torch.nn.Embedding) for layer in module.modules())
    tensors = [x[[0, -1]].cpu() for x in tensors]
    return tuple(x.long() if has_embedding and not x.is_floating_point() else x.to(dtype) for x in tensors)


def _get_dynamic_axes(batch: Tensor) -> dict[int, str]:
    has_tokens = batch.ndim == 2 and not batch.is_floating_point()
    return {0: "batch", 1: "sequence"} if has_tokens else {0: "batch"}


class _KeywordAdapter(torch.nn.Module):
    """Calls `model` with keyword arguments, and returns the tensors in its result, as for a Hugging Face module."""

    def __init__(self, model: torch.nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.training = False
        self.model = model
        self._input_names = input_names
        takes_use_cache = "use_cache" in inspect.signature(model.forward).parameters
        self._extra_arguments = {"use_cache": False} if takes_use_cache else {}

    def compute_named_outputs(self, *batches: Tensor) -> dict[str, Tensor]:
        result = self.model(**dict(zip(self._input_names, batches, strict=True)), **self._extra_arguments)
        if not isinstance(result, Mapping):
            outputs = result if isinstance(result, tuple | list) else [result]
            result = {f"output_{index}" if index else "output": output for index, output in enumerate(outputs)}
        return {name: output for name, output in result.items() if isinstance(output, Tensor)}

    def forward(self, *batches: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.compute_named_outputs(*batches).values())


def _copy_for_evaluation(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Return a CPU copy in evaluation mode, with floating-point tensors widened to `dtype` and never narrowed."""
    layers = list(module.modules())
    is_training = any(layer.training for layer in layers)
    # An overridden train() may write to the weights, as a LoRA layer does when it merges its adapter.
    eval_may_write = is_training and any(type(layer).train is not torch.nn.Module.train for layer in layers)
    # Keyed by id, as deepcopy's memo is. Unchanged parameters are shared, since they may be most of the memory.
    replacements: dict[int, Any] = {}
    for parameter in module.parameters():
        converted = _convert_tensor(parameter, dtype, force_copy=eval_may_write)
        replacements[id(parameter)] = parameter if converted is parameter else torch.nn.Parameter(converted, False)
    # Pruning and weight_norm leave computed tensors in plain attributes, which deepcopy rejects.
    attributes = [value for layer in layers for value in vars(layer).values() if isinstance(value, Tensor)]
    for tensor in (*module.buffers(), *attributes):
        replacements.setdefault(id(tensor), _convert_tensor(tensor, dtype, force_copy=True))
    module_copy = copy.deepcopy(module, replacements)
    return module_copy.eval() if is_training else module_copy


def _convert_tensor(tensor: Tensor, dtype: torch.dtype, *, force_copy: bool) -> Tensor:
    new_dtype = torch.promote_types(tensor.dtype, dtype) if tensor.is_floating_point() else tensor.dtype
    return tensor.to("cpu", new_dtype, copy=force_copy)


@contextlib.contextmanager
def _clear_training_flags(module: torch.nn.Module) -> Iterator[None]:
    """Clear the flags of the caller's layers temporarily, since closures and hooks in a copy still refer to them."""
    training_layers = [layer for layer in module.modules() if layer.training]
    for layer in training_layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in training_layers:
            layer.training = True
