"""Export a function of tensors as a simplified ONNX graph, using torch's exporter."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from swishpress.graph.editing import GraphEditor

_IR_VERSION = 8
# The exporter keeps its state in globals.
_EXPORT_LOCK = threading.Lock()
# These log errors that are also raised, and a warning that torchvision is not installed.
_EXPORTER_LOGGERS = ("torch.onnx", "torch.export", "torch._subclasses.fake_tensor")


@functools.cache
def _get_registry() -> Any:
    """torch.onnx.export rebuilds the operator registry at every call, which takes twice as long as an MLP's export."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry.from_torchlib()


@contextlib.contextmanager
def disable_exporter_logs() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _EXPORTER_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def export_function(
    function: Callable[[Sequence[Tensor]], list[Tensor]],
    example_inputs: Sequence[Tensor],
    dynamic_axes: Sequence[Mapping[int, str]],
    get_tensor_name: Callable[[Tensor], str],
) -> ir.Model:
    """`dynamic_axes` names the dynamic axes of each input. `get_tensor_name` names the initializers."""
    # Imported on first use, since it takes a second or two and other formats do not need it.
    from torch.onnx._internal.exporter._core import exported_program_to_ir

    class FunctionModule(torch.nn.Module):
        def forward(self, inputs: list[Tensor]) -> list[Tensor]:
            return function(inputs)

    dynamic_shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) or None for axes in dynamic_axes]
    with _EXPORT_LOCK, disable_exporter_logs():
        program = torch.export.export(
            FunctionModule(), (list(example_inputs),), dynamic_shapes=(dynamic_shapes,), strict=False
        )
        model = exported_program_to_ir(program, registry=_get_registry())
    editor = GraphEditor(model.graph)
    for name, initializer in list(model.graph.initializers.items()):
        tensor = program.constants.get(name)
        if isinstance(tensor, Tensor):
            renamed = editor.add_constant(tensor.contiguous().numpy(), get_tensor_name(tensor))
            initializer.replace_all_uses_with(renamed, replace_graph_outputs=True)
    _simplify_graph(model)
    _rename_dynamic_axes(model.graph, dynamic_axes)
    return model


def _simplify_graph(model: ir.Model) -> None:
    """Fold constants and remove dead code. onnxscript's rewrite rules would merge layers and drop small epsilons."""
    from onnxscript.optimizer import fold_constants

    passes.InlinePass()(model)
    # A matrix keeps its name, and stays tied, only if its Transpose is not folded.
    fold_constants(
        model, onnx_shape_inference=True, should_fold=lambda node: False if node.op_type == "Transpose" else None
    )
    for graph_pass in (
        passes.IdentityEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.OutputFixPass(),
        passes.ClearMetadataAndDocStringPass(),
    ):
        graph_pass(model)
    model.ir_version = _IR_VERSION
    model.producer_name = "swishpress"
    model.producer_version = None


def _rename_dynamic_axes(graph: ir.Graph, dynamic_axes: Sequence[Mapping[int, str]]) -> None:
    """Replace the exporter's symbols by the names in `dynamic_axes`, and clear each value's metadata."""
    names_by_symbol = {
        value.shape[axis]: name
        for value, axes in zip(graph.inputs, dynamic_axes, strict=True)
        for axis, name in axes.items()
        if value.shape
    }
    for value in ir.convenience.create_value_mapping(graph).values():
        value.metadata_props.clear()
        if value.shape is not None:
            sizes = [size if isinstance(size, int) else names_by_symbol.get(size) for size in value.shape]
            value.shape = ir.Shape(sizes)
