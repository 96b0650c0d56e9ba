"""Convert between ONNX protobuf messages and onnx-ir graphs, and infer types and shapes."""

import logging

import onnx
import onnx_ir as ir

# onnx-ir cannot represent the map type of a ZipMap output. This metadata key stores it until `to_proto` restores it.
_MAP_TYPE_KEY = "swishpress.map_type"
_NON_STANDARD_DOMAIN = "swishpress.non_standard"
# Tensors up to this size stay in the protobuf message, because shape inference reads them (a Reshape's shape, say).
MAX_INLINE_ELEMENTS = 1024

# onnx-ir would log warnings about an invalid graph with unescaped names. The ONNX checker reports the same errors.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    for value in (*proto.graph.output, *proto.graph.value_info):
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField("map_type"):
            value.metadata_props.add(key=_MAP_TYPE_KEY, value=value.type.SerializeToString().hex())
            value.ClearField("type")
    return ir.from_proto(proto)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    for value in (*proto.graph.output, *proto.graph.value_info):
        for entry in [entry for entry in value.metadata_props if entry.key == _MAP_TYPE_KEY]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
    return proto


def serialize_to_bytes(model: ir.Model) -> bytes:
    return bytes(to_proto(model).SerializeToString(deterministic=True))


def clear_debug_metadata(proto: onnx.ModelProto) -> None:
    """Remove what exporters record for debugging: intermediate shapes, and stack traces with local paths."""
    for graph in (proto.graph, *proto.functions):
        _clear_graph_metadata(graph)


def _clear_graph_metadata(graph: onnx.GraphProto | onnx.FunctionProto) -> None:
    graph.ClearField("value_info")
    values = (*graph.input, *graph.output, *graph.initializer) if isinstance(graph, onnx.GraphProto) else ()
    # Only torch's entries start with "pkg.". The others may be the user's, and are kept.
    for message in (graph, *values):
        for entry in [entry for entry in message.metadata_props if entry.key.startswith("pkg.")]:
            message.metadata_props.remove(entry)
    for node in graph.node:
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
        for attribute in node.attribute:
            for subgraph in attribute.graphs:
                _clear_graph_metadata(subgraph)
            if attribute.HasField("g"):
                _clear_graph_metadata(attribute.g)


def strip_initializers(model: ir.Model) -> onnx.ModelProto:
    """Serialize `model` with its large initializers as inputs. The checker and shape inference would copy them."""
    copy = model.clone()
    for name, value in list(copy.graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and tensor.size <= MAX_INLINE_ELEMENTS:
            continue
        del copy.graph.initializers[name]
        # A weight placeholder has no tensor, and already declares its type and shape.
        if tensor is not None:
            value.type = ir.TensorType(tensor.dtype)
            value.shape = ir.Shape(tensor.shape.numpy())
            value.const_value = None
        if not value.is_graph_input():
            copy.graph.inputs.append(value)
    return to_proto(copy)


def check_model(model: ir.Model) -> None:
    """Run the ONNX checker, which raises `onnx.checker.ValidationError`.

    onnxruntime adds operators to the standard domain, such as SimplifiedLayerNormalization, and LayerNormalization
    below opset 17. They are checked as custom operators, and onnxruntime rejects any that it does not know either.
    """
    proto = strip_initializers(model)
    proto.opset_import.add(domain=_NON_STANDARD_DOMAIN, version=1)
    graphs = [proto.graph]
    while graphs:
        for node in graphs.pop().node:
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            if not node.domain and not onnx.defs.has(node.op_type, model.opset_imports.get("", 0)):
                node.domain = _NON_STANDARD_DOMAIN
    onnx.checker.check_model(proto)


class InferredTypes:
    """The results of shape inference. The model is unchanged, so that exports declare the same shapes as it does."""

    def __init__(self, model: ir.Model) -> None:
        graph = onnx.shape_inference.infer_shapes(strip_initializers(model), data_prop=True).graph
        values = (*graph.input, *graph.value_info, *graph.output)
        self._types = {value.name: value.type for value in values if value.HasField("type")}
        self._types |= {
            tensor.name: onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            for tensor in graph.initializer
        }

    def get_dtype(self, *values: ir.Value | None) -> ir.DataType:
        """Return the first known element type among `values`, or else FLOAT. It is UNDEFINED for a non-tensor."""
        known_types = (self._types[str(value.name)] for value in values if value and value.name in self._types)
        return next((ir.DataType(type_proto.tensor_type.elem_type) for type_proto in known_types), ir.DataType.FLOAT)

    def get_shape(self, value: ir.Value) -> ir.Shape | None:
        type_proto = self._types.get(str(value.name))
        return None if type_proto is None else ir.serde.deserialize_type_proto_for_shape(type_proto)

    def get_last_axis_size(self, value: ir.Value) -> int | ir.SymbolicDim | None:
        """Return None for a scalar, and for a value of unknown rank."""
        shape = self.get_shape(value)
        return shape[-1] if shape else None
