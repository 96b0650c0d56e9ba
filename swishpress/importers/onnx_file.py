"""Read an ONNX file and its external data files into a validated graph."""

import math
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import Message
from onnx.external_data_helper import uses_external_data
from onnx_ir.passes import common as passes

from swishpress.api.errors import Code, SwishpressError, format_names, translate_errors
from swishpress.files import File
from swishpress.graph.limits import MAX_EXTERNAL_DATA_BYTES, MAX_NODES, MAX_WEIGHT_BYTES, require_within_limit
from swishpress.graph.protos import MAX_INLINE_ELEMENTS, check_model, from_proto
from swishpress.graph.signature import Array
from swishpress.importers.pytorch.training_mode import create_training_mode_error

# The first IR version in which an initializer need not be a graph input.
_MIN_IR_VERSION = 4


def read_onnx(file: File, external_data_files: Sequence[File]) -> tuple[ir.Model, list[File]]:
    """Return the normalized graph, and the external data files that it used."""
    model, used_files = parse_onnx(file, external_data_files)
    return normalize_onnx(model, file), used_files


def parse_onnx(file: File, external_data_files: Sequence[File]) -> tuple[ir.Model, list[File]]:
    """Return the graph as the file has it, and the external data files that it used."""
    require_within_limit("bytes", file.size, MAX_WEIGHT_BYTES)
    with translate_errors(Code.INVALID_MODEL, _describe_damage(file)):
        proto = onnx.load_model_from_string(file.path.read_bytes())
        if not proto.graph.node or not proto.opset_import:
            raise SwishpressError(Code.INVALID_MODEL, _describe_damage(file))
        require_within_limit("nodes", len(proto.graph.node), MAX_NODES)
        large_weights, used_files = _extract_weights(proto, external_data_files)
        # protobuf frees the cleared weights only with the whole message, so replace it by a copy.
        proto = onnx.load_model_from_string(proto.SerializeToString())
        model = from_proto(proto)
        for name, array in large_weights.items():
            model.graph.initializers[name].const_value = ir.Tensor(array, name=name)
        passes.TopologicalSortPass()(model)
    return model, used_files


def normalize_onnx(parsed_model: ir.Model, file: File) -> ir.Model:
    """Return a validated copy with its functions inlined, at an IR version that allows new initializers."""
    with translate_errors(Code.INVALID_MODEL, _describe_damage(file)):
        model = parsed_model.clone()
        if model.ir_version < _MIN_IR_VERSION:
            # IR 3 lists every initializer as an input. From IR 4, such an input can be overridden, which stops
            # onnxruntime from folding and prepacking it.
            passes.RemoveInitializersFromInputsPass()(model)
            model.ir_version = _MIN_IR_VERSION
        check_model(model)
        inline_functions(model)
    for node in model.graph.all_nodes():
        if node.op_type == "BatchNormalization" and (node.attributes.get_int("training_mode") or node.outputs[1:]):
            raise create_training_mode_error("its BatchNormalization uses the statistics of each batch")
    return model


def inline_functions(model: ir.Model) -> None:
    require_within_limit("nodes", _count_inlined_nodes(model.graph, model, {}), MAX_NODES)
    passes.InlinePass()(model)


def _describe_damage(file: File) -> str:
    return (
        f"{format_names([file.name])} is not an ONNX or PyTorch model, or it is a truncated or damaged file. "
        "Export or copy it again."
    )


def _count_inlined_nodes(graph: ir.Graph | ir.Function, model: ir.Model, function_sizes: dict[object, int]) -> int:
    """Count without inlining, since nested functions can expand exponentially. `function_sizes` is a cache."""
    node_count = 0
    for node in graph.all_nodes():
        identifier = node.op_identifier()
        if identifier in model.functions and identifier not in function_sizes:
            function_sizes[identifier] = _count_inlined_nodes(model.functions[identifier], model, function_sizes)
        node_count += function_sizes.get(identifier, 1)
    return node_count


def _iter_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yield every tensor in `message`, including those in attributes, subgraphs, functions and sparse tensors."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, content in message.ListFields():
        if field.message_type is not None:
            for child in [content] if isinstance(content, Message) else content:
                yield from _iter_tensors(child)


def _extract_weights(
    proto: onnx.ModelProto, external_data_files: Sequence[File]
) -> tuple[dict[str, Array], list[File]]:
    """Move the large initializers out of `proto`, and embed all other external data in it.

    Returns those initializers by name, and the files that were read. This must run before any library sees the graph,
    since a library would follow a tensor's location to an arbitrary path.
    """
    large_tensors = [tensor for tensor in proto.graph.initializer if _is_large_raw_tensor(tensor)]
    total_bytes = sum(map(_compute_byte_count, _iter_tensors(proto)))
    large_bytes = sum(map(_compute_byte_count, large_tensors))
    require_within_limit("bytes of weights", total_bytes, MAX_EXTERNAL_DATA_BYTES)
    require_within_limit("bytes outside its large initializers", total_bytes - large_bytes, MAX_WEIGHT_BYTES)
    used_files: dict[str, File] = {}

    def load_external_data(tensor: onnx.TensorProto) -> Array:
        """Return the tensor's bytes, and clear its reference to the external file."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        data_file = _find_external_data_file(entries["location"], external_data_files)
        offset = int(entries.get("offset", 0))
        byte_count = _compute_byte_count(tensor)
        if offset + byte_count > data_file.size:
            raise SwishpressError(
                Code.INVALID_MODEL,
                f"The external data file {format_names([data_file.name])} is truncated or from another export: it has "
                f"{data_file.size:,} bytes, and the model needs {offset + byte_count:,}. Export both files again.",
            )
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        used_files[data_file.name] = data_file
        return np.fromfile(data_file.path, np.uint8, byte_count, offset=offset)

    arrays = {}
    for tensor in large_tensors:
        content = load_external_data(tensor) if uses_external_data(tensor) else np.frombuffer(tensor.raw_data, np.uint8)
        arrays[tensor.name] = content.view(ir.DataType(tensor.data_type).numpy()).reshape(tensor.dims)
        tensor.ClearField("raw_data")
    for tensor in filter(uses_external_data, _iter_tensors(proto)):
        tensor.raw_data = load_external_data(tensor).tobytes()
    return arrays, list(used_files.values())


def _is_large_raw_tensor(tensor: onnx.TensorProto) -> bool:
    """Types of less than one byte are excluded, since numpy cannot view them."""
    has_raw_data = tensor.HasField("raw_data") or uses_external_data(tensor)
    return has_raw_data and _get_item_size(tensor) >= 1 and math.prod(tensor.dims) > MAX_INLINE_ELEMENTS


def _compute_byte_count(tensor: onnx.TensorProto) -> int:
    return math.ceil(abs(math.prod(tensor.dims)) * _get_item_size(tensor))


def _get_item_size(tensor: onnx.TensorProto) -> float:
    dtype = ir.DataType(tensor.data_type)
    return 1 if dtype.is_string() else dtype.itemsize


def _find_external_data_file(location: str, external_data_files: Sequence[File]) -> File:
    # Only the base name counts, whichever separator the exporter wrote.
    name = PureWindowsPath(location).name
    for file in external_data_files:
        if PureWindowsPath(file.name).name == name:
            return file
    raise SwishpressError(
        Code.INVALID_MODEL,
        f"The model keeps its weights in the external data file {format_names([name])}, which is missing. Send it as "
        "model_data under that name, or export one file with "
        "torch.onnx.export(..., external_data=False, optimize=False).",
    )
