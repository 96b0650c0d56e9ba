"""Weights stored in float16, for a float16 product, or behind a Cast that runtimes fold when they load the file."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from swishpress.execution.quantization import should_store_in_float16
from swishpress.export.encoders.base import WeightEncoder
from swishpress.export.encoders.original import add_parameter
from swishpress.graph.constants import as_tensor
from swishpress.graph.dependencies import is_op
from swishpress.graph.editing import GraphEditor


class Float16Encoder(WeightEncoder):
    """A matrix that already has 16 bits, or that `should_store_in_float16` rejects, keeps its type."""

    def _encode_matrix(self) -> ir.Value:
        source = self._source
        if source.stored_dtype.bitwidth > 16 and should_store_in_float16(source.tensor):
            source = replace(source, stored_dtype=ir.DataType.FLOAT16)
        return add_parameter(self._editor, source)


class Float16ProductEncoder(WeightEncoder):
    """`matrix` stays in float16. A weight beyond its range becomes infinite, so the candidate fails its checks."""

    is_plain_product = False

    def _encode_matrix(self) -> ir.Value:
        array = self._source.tensor.half().contiguous().cpu().numpy()
        return self._editor.add_constant(array, self._source.name)

    def add_product(self, inputs: ir.Value) -> ir.Value:
        product = super().add_product(self._editor.add_op("Cast", inputs, to=int(ir.DataType.FLOAT16)))
        return self._editor.add_op("Cast", product, to=int(self._source.dtype))


def convert_initializers_to_float16(editor: GraphEditor, values: Iterable[ir.Value]) -> None:
    """Convert those of the initializers `values` that are matrices. A Gather reads the float16 tensor itself."""
    for value in values:
        tensor = value.const_value
        if tensor is None or not value.uses() or value.is_graph_output():
            continue
        is_wide_float = tensor.dtype.is_floating_point() and tensor.dtype.bitwidth > 16
        if not is_wide_float or not should_store_in_float16(as_tensor(tensor.numpy())):
            continue
        stored = editor.add_constant(tensor.numpy().astype(np.float16), f"{value.name}.half")
        for node in value.consumers():
            if is_op(node, "Gather") and node.graph is editor.graph:
                editor.insertion_point = node
                rows = editor.add_op("Gather", stored, node.inputs[1], axis=node.attributes.get_int("axis", 0))
                editor.replace_value(node.outputs[0], editor.add_op("Cast", rows, to=int(tensor.dtype)))
        editor.insertion_point = editor.graph[0]
        value.replace_all_uses_with(editor.add_op("Cast", stored, to=int(tensor.dtype)))
