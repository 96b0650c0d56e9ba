"""Serialize a graph without copying its weights. protobuf would make two more copies, and is limited to 2 GiB."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from swishpress.files import MAX_FILE_BYTES, ModelFile, compute_sha256
from swishpress.graph.branches import find_selectors
from swishpress.graph.dependencies import find_ancestor_nodes, get_node_inputs
from swishpress.graph.passes.hoist_branches import hoist_branches
from swishpress.graph.passes.sink_branches import sink_branches
from swishpress.graph.protos import MAX_INLINE_ELEMENTS, clear_debug_metadata, from_proto, to_proto

# Weights of up to this many bytes in total are serialized by protobuf, since copying them is cheap.
_MAX_PROTOBUF_WEIGHT_BYTES = min(2**25, MAX_FILE_BYTES)
# A runtime can memory-map a tensor in external data only if its offset is a multiple of the page size.
_PAGE_BYTES = 4096
# The protobuf wire type of bytes and of messages.
_LENGTH_DELIMITED = 2

Tensors = Mapping[str, ir.TensorProtocol]


def serialize_model(model: ir.Model, *, keep_debug_metadata: bool = True) -> ModelFile:
    """Serialize `model`. Without `keep_debug_metadata`, `clear_debug_metadata` is applied to the result."""
    if find_selectors(model.graph):
        model = _restore_branches(model, [str(value.name) for value in model.graph.outputs])
    large_tensors = _select_large_tensors(model.graph.initializers.values())
    if large_tensors:
        model = model.clone()
        for name in large_tensors:
            del model.graph.initializers[name]
    proto = to_proto(model)
    if not keep_debug_metadata:
        clear_debug_metadata(proto)
    return _build_model_file(proto, large_tensors)


def extract_subgraph(model: ir.Model, values: Sequence[ir.Value]) -> ModelFile:
    """Serialize the part of `model` that computes `values`. It has all of the model's inputs."""
    if find_selectors(model.graph):
        model = _restore_branches(model, [str(value.name) for value in values])
        values = model.graph.outputs
    ancestors = find_ancestor_nodes(values)
    nodes = [node for node in model.graph if node in ancestors]
    used_values = {value for node in nodes for value in get_node_inputs(node)}.union(values)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    proto = onnx.ModelProto(ir_version=model.ir_version)
    proto.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in model.opset_imports.items())
    proto.graph.node.extend(ir.serde.serialize_node(node) for node in nodes)
    proto.graph.input.extend(ir.serde.serialize_value(value) for value in inputs)
    proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in values)
    initializers = [value for value in model.graph.initializers.values() if value in used_values]
    large_tensors = _select_large_tensors(initializers)
    for value in initializers:
        if value.name not in large_tensors and value.const_value is not None:
            tensor = proto.graph.initializer.add()
            ir.serde.serialize_tensor_into(tensor, value.const_value)
            tensor.name = str(value.name)
    return _build_model_file(proto, large_tensors)


def add_graph_outputs(proto: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    """Return `proto`, which may be modified, with the intermediate values `names` as further outputs.

    A value inside a branch is moved to the main graph, and is then computed whichever branch is taken.
    """
    graph = proto.graph
    outer_names = {name for node in graph.node for name in node.output}
    outer_names.update(value.name for value in (*graph.input, *graph.initializer))
    if outer_names.issuperset(names):
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(names))
        return proto
    model = from_proto(proto)
    hoist_branches(model.graph)
    return to_proto(_restore_branches(model, [*(value.name for value in graph.output), *sorted(names)]))


def _restore_branches(model: ir.Model, output_names: Sequence[str]) -> ir.Model:
    """Return a copy of `model` that has the outputs `output_names`, and computes all else inside its branch."""
    model = model.clone()
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    model.graph.outputs[:] = [values[name] for name in output_names]
    sink_branches(model.graph)
    return model


def _select_large_tensors(initializers: Iterable[ir.Value]) -> Tensors:
    """Return the tensors to keep out of the protobuf message, by name. A small model has none."""
    tensors = {str(value.name): value.const_value for value in initializers if value.const_value is not None}
    large_tensors = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.size > MAX_INLINE_ELEMENTS and not tensor.dtype.is_string() and tensor.dtype.bitwidth >= 8
    }
    total_bytes = sum(tensor.nbytes for tensor in large_tensors.values())
    return large_tensors if total_bytes > _MAX_PROTOBUF_WEIGHT_BYTES else {}


def _build_model_file(proto: onnx.ModelProto, large_tensors: Tensors) -> ModelFile:
    """Combine `proto` with the initializers `large_tensors`, which it lacks. `proto` is modified.

    The tensors are stored inline if the file stays within `MAX_FILE_BYTES`, and otherwise as external data.
    """
    if not large_tensors:
        return ModelFile.from_bytes(proto.SerializeToString(deterministic=True))
    arrays = {name: np.ascontiguousarray(tensor.numpy()) for name, tensor in large_tensors.items()}
    buffers = [array.reshape(-1).view(np.uint8) for array in arrays.values()]
    headers = [
        onnx.TensorProto(name=name, dims=tensor.shape.numpy(), data_type=int(tensor.dtype))
        for name, tensor in large_tensors.items()
    ]
    graph_chunks = [proto.graph.SerializeToString(deterministic=True)]
    for header, buffer in zip(headers, buffers, strict=True):
        raw_data = _encode_field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [buffer])
        graph_chunks += _encode_field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, [header.SerializeToString(), *raw_data])

    paddings = [bytes(-len(buffer) % _PAGE_BYTES) for buffer in buffers]
    external_chunks = [chunk for pair in zip(buffers, paddings, strict=True) for chunk in pair]
    external_name = None
    if sum(map(len, graph_chunks)) > MAX_FILE_BYTES:
        # The content hash prevents models in the same directory from overwriting each other's weights.
        external_name = f"weights-{compute_sha256(external_chunks)}.data"
    offset = 0
    for header, buffer, padding in zip(headers, buffers, paddings, strict=True):
        header.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": external_name or "memory", "offset": offset, "length": len(buffer)}.items():
            header.external_data.add(key=key, value=str(value))
        offset += len(buffer) + len(padding)
    proto.graph.initializer.extend(headers)
    skeleton = proto.SerializeToString(deterministic=True)
    if external_name:
        return ModelFile(skeleton, [skeleton], arrays, external_name, external_chunks)
    proto.ClearField("graph")
    graph_field = _encode_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph_chunks)
    return ModelFile(skeleton, [proto.SerializeToString(deterministic=True), *graph_field], arrays)


def _encode_field(field_number: int, chunks: list[Any]) -> list[Any]:
    """Encode a length-delimited protobuf field: its tag, its length as a varint, then `chunks`."""
    length = sum(map(len, chunks))
    prefix = [field_number << 3 | _LENGTH_DELIMITED]
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return [bytes([*prefix, length]), *chunks]
