"""Write a student's weights into a clone of its graph, and serialize the result."""

import re
from collections.abc import Mapping

import onnx_ir as ir

from swishpress.execution.quantization import OTHER_MATRICES, MatrixId, list_matrix_shapes
from swishpress.execution.student import Student
from swishpress.export.embeddings import create_lookup_writer, create_tied_lookup_writer
from swishpress.export.encoders.base import MatrixSource, WeightEncoder, add_cast
from swishpress.export.encoders.float16 import Float16Encoder, Float16ProductEncoder, convert_initializers_to_float16
from swishpress.export.encoders.integer import BlockwiseEncoder, DynamicEncoder, IntegerEncoder, WeightOnlyEncoder
from swishpress.export.encoders.original import OriginalEncoder, add_parameter
from swishpress.export.nan_guard import add_nan_guard, plan_nan_guards
from swishpress.export.opset import raise_opset
from swishpress.files import ModelFile
from swishpress.graph.analysis.embeddings import EmbeddingTable, find_embedding_tables
from swishpress.graph.cloning import GraphClone
from swishpress.graph.dependencies import is_op
from swishpress.graph.layer import DenseLayer, LayerUse
from swishpress.graph.passes.remove_unused_nodes import remove_unused_nodes
from swishpress.graph.protos import check_model
from swishpress.graph.serialization import serialize_model
from swishpress.targets.quantization_spec import BLOCKWISE_OPSET, FLOAT16, WeightFormat

_INTEGER_ENCODERS: Mapping[WeightFormat, type[IntegerEncoder]] = {
    WeightFormat.WEIGHT_ONLY: WeightOnlyEncoder,
    WeightFormat.DYNAMIC: DynamicEncoder,
    WeightFormat.BLOCKWISE: BlockwiseEncoder,
}
_ENCODERS: Mapping[WeightFormat, type[WeightEncoder]] = {
    WeightFormat.ORIGINAL: OriginalEncoder,
    WeightFormat.FLOAT16: Float16Encoder,
    WeightFormat.FLOAT16_PRODUCT: Float16ProductEncoder,
    **_INTEGER_ENCODERS,
}
# The end of a layer's name, from torch or from an earlier export, that the new initializers' suffixes replace.
_NAME_SUFFIX = re.compile(r"(\.weight|\.[VW](_\d+)?)$")
# The last factor of a layer is W, and the factor before it is V.
_FACTOR_SUFFIXES = ("V", "W")
# A name that is taken already gets a number.
_MATRIX_NAME = re.compile(r"(.*)\.([VW])(_\d+)?")


def get_matrix_stem(layer: DenseLayer) -> str:
    """Return the start of the names of the layer's initializers in an export."""
    return _NAME_SUFFIX.sub("", layer.name)


def parse_matrix_name(name: str) -> tuple[str, bool] | None:
    """Return the stem of an exported matrix, and whether it is the last factor. None for any other initializer."""
    match = _MATRIX_NAME.fullmatch(name)
    return (match[1], match[2] == _FACTOR_SUFFIXES[-1]) if match else None


def export_student(student: Student) -> ModelFile:
    """Return the ONNX file of `student`. A large file shares the memory of contiguous float32 weights on a CPU."""
    model = student.model
    quantization = student.quantization
    tables = find_embedding_tables(model) if quantization.formats else []
    uses_by_key = {layer.key: layer.uses for layer in model.layers} | {table.name: table.products for table in tables}
    quantized_uses = [
        use
        for matrix_id, spec in quantization.formats.items()
        if spec.quantizes_activations and spec.is_integer
        for use in uses_by_key[matrix_id.key]
    ]
    nan_guards = plan_nan_guards(model, quantized_uses)

    clone = GraphClone(model)
    initializers = list(clone.onnx.graph.initializers.values())
    for layer_index in range(len(model.layers)):
        _write_layer(clone, student, layer_index, nan_guards)
    for table in tables:
        if MatrixId(table.name) in quantization.matrices:
            _write_table(clone, student, table, nan_guards)
    if quantized_uses:
        # Layers share the nodes that quantize an input, and are not written in the order of all their uses.
        clone.onnx.graph.sort()
    remove_unused_nodes(clone.onnx.graph)
    default_spec = quantization.get_spec(OTHER_MATRICES)
    half_values = [
        value for value in initializers if quantization.formats.get(MatrixId(str(value.name)), default_spec) == FLOAT16
    ]
    if half_values:
        convert_initializers_to_float16(clone.editor, half_values)
        remove_unused_nodes(clone.onnx.graph)

    is_blockwise = any(spec.weight_format is WeightFormat.BLOCKWISE for spec in quantization.formats.values())
    exported = raise_opset(clone.onnx, BLOCKWISE_OPSET) if is_blockwise else clone.onnx
    check_model(exported)
    return serialize_model(exported, keep_debug_metadata=False)


def _write_layer(
    clone: GraphClone, student: Student, layer_index: int, nan_guards: Mapping[LayerUse, ir.Value]
) -> None:
    """Store the layer's parameters once, and replace the nodes of each of its uses."""
    editor = clone.editor
    opset = clone.onnx.opset_imports[""]
    layer = student.model.layers[layer_index]
    weights = student.weights[layer_index]
    prefix = get_matrix_stem(layer)
    editor.insertion_point = clone.get_producer(layer.uses[0].output)

    encoders = []
    suffixes = _FACTOR_SUFFIXES[-len(weights.factors) :]
    for matrix_id, factor, suffix in zip(list_matrix_shapes(layer), weights.factors, suffixes, strict=True):
        quantized = student.quantization.matrices.get(matrix_id)
        source = MatrixSource(f"{prefix}.{suffix}", factor, layer.dtype, layer.stored_dtype, quantized)
        encoders.append(_ENCODERS[student.quantization.get_spec(matrix_id).weight_format](editor, opset, source))
    last_encoder = encoders[-1]
    bias = None
    if weights.bias is not None:
        stored_bias = -weights.bias if last_encoder.subtracts_bias else weights.bias
        bias = add_parameter(editor, MatrixSource(f"{prefix}.b", stored_bias, layer.dtype, layer.stored_dtype))

    for use in layer.uses:
        editor.insertion_point = clone.get_producer(use.output)
        value = clone.get_value(use.input)
        if use.transposed:
            # A layer with a transposed use has no bias, and only plain products.
            for encoder in reversed(encoders):
                value = encoder.add_transposed_product(value)
        else:
            for encoder in encoders[:-1]:
                value = encoder.add_product(value)
            if bias is None:
                value = last_encoder.add_product(value)
            elif last_encoder.is_plain_product and any(is_op(node, "Gemm") for node in use.nodes):
                # Gemm takes only inputs with two axes, so it is safe only where the original has it.
                value = editor.add_op("Gemm", value, last_encoder.matrix, bias)
            else:
                value = editor.add_op(
                    "Sub" if last_encoder.subtracts_bias else "Add", last_encoder.add_product(value), bias
                )
        _replace_output(clone, use, value, nan_guards)


def _write_table(
    clone: GraphClone, student: Student, table: EmbeddingTable, nan_guards: Mapping[LayerUse, ir.Value]
) -> None:
    """Store the table once in its integer format, and replace its lookups and its products."""
    editor = clone.editor
    quantized = student.quantization.matrices[MatrixId(table.name)]
    dtype = student.model.types.get_dtype(table.value)
    opset = clone.onnx.opset_imports[""]
    editor.insertion_point = clone.get_node(table.lookups[0])
    if table.products:
        source = MatrixSource(table.name, student.model.constants[table.value].T, dtype, dtype, quantized)
        encoder = _INTEGER_ENCODERS[quantized.grid.spec.weight_format](editor, opset, source)
        add_lookup = create_tied_lookup_writer(editor, encoder, quantized)
        for use in table.products:
            _replace_output(clone, use, encoder.add_product(clone.get_value(use.input)), nan_guards)
    else:
        add_lookup = create_lookup_writer(editor, opset, table.name, quantized)
    for lookup in table.lookups:
        editor.insertion_point = clone.get_node(lookup)
        ids = editor.insertion_point.inputs[1]
        assert ids is not None
        clone.replace_value(lookup.outputs[0], add_cast(editor, add_lookup(ids), ir.DataType.FLOAT, dtype))


def _replace_output(clone: GraphClone, use: LayerUse, value: ir.Value, nan_guards: Mapping[LayerUse, ir.Value]) -> None:
    if use in nan_guards:
        value = add_nan_guard(clone.editor, clone.get_value(nan_guards[use]), value, clone.onnx.opset_imports[""])
    clone.replace_value(use.output, value)
