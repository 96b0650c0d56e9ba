"""Raise a model's opset with onnx's version converter, without copying its weights."""

import onnx
import onnx_ir as ir

from swishpress.graph.protos import check_model, from_proto, strip_initializers


def raise_opset(model: ir.Model, opset: int) -> ir.Model:
    """Return `model` at `opset` or above, with the same inputs, outputs and metadata. It shares the weights."""
    if model.opset_imports[""] >= opset:
        return model
    proto = strip_initializers(model)
    converted = onnx.version_converter.convert_version(proto, opset)
    # The converter drops metadata, and replaces the declared shapes with inferred ones. Only its nodes are taken.
    for field in ("node", "initializer", "value_info"):
        proto.graph.ClearField(field)
    proto.graph.node.extend(converted.graph.node)
    proto.graph.initializer.extend(converted.graph.initializer)
    result = from_proto(proto)
    result.opset_imports[""] = opset
    result.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    )

    metadata = {node.outputs[0].name: node.metadata_props for node in model.graph}
    for node in result.graph:
        node.metadata_props.update(metadata.get(node.outputs[0].name, {}))

    declared_inputs = {value.name for value in model.graph.inputs}
    for value in list(result.graph.inputs):
        source = model.graph.initializers.get(str(value.name))
        if source is not None and not value.is_initializer():
            value.const_value = source.const_value
            result.graph.initializers.add(value)
        if value.name not in declared_inputs:
            result.graph.inputs.remove(value)
    return result


def can_raise_opset(model: ir.Model, opset: int) -> bool:
    """The converter does not convert functions, and rejects operators that the model's opset does not define."""
    if model.opset_imports[""] >= opset:
        return True
    if model.functions:
        return False
    try:
        check_model(raise_opset(model, opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.checker.ValidationError):
        return False
    return True
