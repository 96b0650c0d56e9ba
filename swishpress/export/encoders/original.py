"""Weights in the type in which the original file stores them."""

import onnx_ir as ir

from swishpress.export.encoders.base import MatrixSource, WeightEncoder, add_cast
from swishpress.graph.cloning import to_array
from swishpress.graph.editing import GraphEditor


class OriginalEncoder(WeightEncoder):
    def _encode_matrix(self) -> ir.Value:
        return add_parameter(self._editor, self._source)


def add_parameter(editor: GraphEditor, source: MatrixSource) -> ir.Value:
    """Store `source.tensor` in `source.stored_dtype`, and return it in `source.dtype`."""
    value = editor.add_constant(to_array(source.tensor, source.stored_dtype), source.name)
    return add_cast(editor, value, source.stored_dtype, source.dtype)
