"""Convert an Einsum or a convolution that is a dense layer to `x @ W`.

Converted:
- an Einsum of a computed value and constant weights, if each axis of the weights is either contracted with an axis of
  the value or is a new axis of the result;
- a convolution with one group, whose kernel is 1x1 or as large as its input.

An Einsum with separate weights for each head or position, and a convolution that slides a larger kernel, are unchanged.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from swishpress.graph.constants import Constants
from swishpress.graph.dependencies import trace_stored_source
from swishpress.graph.editing import GraphEditor
from swishpress.graph.half_precision import cast_half_to_float
from swishpress.graph.protos import InferredTypes

_ELLIPSIS = "..."
# The axes of an ellipsis get labels from this code point on, which no equation uses.
_FIRST_UNUSED_CODE_POINT = 256


class ContractionConverter:
    """Each `convert` method adds nodes that can replace `node` and returns their output, or None if it cannot."""

    def __init__(self, editor: GraphEditor, constants: Constants, types: InferredTypes) -> None:
        self._editor = editor
        self._constants = constants
        self._types = types
        # Keyed by the arguments of `_get_matrix`, so that weights that are applied twice stay tied.
        self._matrices: dict[tuple[ir.Value, tuple[int, ...], int], ir.Value] = {}

    def convert_einsum(self, node: ir.Node) -> ir.Value | None:
        equation = node.attributes.get_string("equation", "").replace(" ", "")
        left_side, arrow, output_labels = equation.partition("->")
        terms = sorted(zip(node.inputs, left_side.split(","), strict=True), key=lambda term: self._is_weights(term[0]))
        if len(terms) != 2:
            return None
        x, input_labels = terms[0]
        weights, weight_labels = terms[1]
        if x is None or weights is None or x in self._constants or not self._is_weights(weights):
            return None
        if not arrow:
            output_labels = _infer_output_labels(left_side, input_labels)
        shape = self._types.get_shape(x)
        if shape:
            axis_count = len(shape) - (len(input_labels) - len(_ELLIPSIS))
            ellipsis_labels = "".join(chr(_FIRST_UNUSED_CODE_POINT + index) for index in range(axis_count))
            input_labels = input_labels.replace(_ELLIPSIS, ellipsis_labels)
            output_labels = output_labels.replace(_ELLIPSIS, ellipsis_labels)
        elif input_labels[:-1] == output_labels[:-1]:
            # Only the last axis is contracted, so the rank is not needed.
            input_labels = input_labels[-1:]
            output_labels = output_labels[-1:]

        batch_labels = [label for label in input_labels if label not in weight_labels]
        row_labels = [label for label in input_labels if label in weight_labels]
        column_labels = [label for label in output_labels if label in weight_labels]
        matrix_labels = row_labels + column_labels
        product_labels = batch_labels + column_labels
        if not row_labels or any(len(set(labels)) < len(labels) for labels in (input_labels, weight_labels)):
            return None
        if sorted(matrix_labels) != sorted(weight_labels) or sorted(product_labels) != sorted(output_labels):
            return None
        sizes = dict(zip(weight_labels, self._constants[weights].shape, strict=True))
        if shape:
            size_pairs = [(shape[input_labels.index(label)], sizes[label]) for label in row_labels]
            # Einsum broadcasts an axis of size 1, and MatMul does not.
            if any(pair[0] != pair[1] and 1 in pair for pair in size_pairs):
                return None

        batch_shape = [0] * len(batch_labels)
        x = self._add_transpose(x, [input_labels.index(label) for label in batch_labels + row_labels])
        if len(row_labels) != 1:
            x = self._add_reshape(x, [*batch_shape, math.prod(sizes[label] for label in row_labels)])
        matrix = self._get_matrix(weights, [weight_labels.index(label) for label in matrix_labels], len(row_labels))
        y = self._editor.add_op("MatMul", x, matrix)
        if len(column_labels) != 1:
            y = self._add_reshape(y, [*batch_shape, *(sizes[label] for label in column_labels)])
        return self._add_transpose(y, [product_labels.index(label) for label in output_labels])

    def convert_convolution(self, node: ir.Node) -> ir.Value | None:
        x, weights, bias = (*node.inputs, None)[:3]
        if x is None or weights is None or x in self._constants or not self._is_weights(weights):
            return None
        attributes = node.attributes
        if attributes.get_int("group", 1) != 1 or any(attributes.get_ints("pads", [])):
            return None
        _, channel_count, *kernel_shape = self._constants[weights].shape
        spatial_rank = len(kernel_shape)
        spatial_axes = range(2, 2 + spatial_rank)
        shape = self._types.get_shape(x)
        covers_input = shape is not None and list(shape[2:]) == kernel_shape
        has_unit_strides = set(attributes.get_ints("strides", [1])) == {1}
        has_same_padding = attributes.get_string("auto_pad", "").startswith("SAME")
        if set(kernel_shape) == {1} and (covers_input or has_unit_strides):
            # Use Transpose instead of Reshape, because channels can be narrowed through it.
            x = self._add_transpose(x, [0, *spatial_axes, 1])
        elif covers_input and not has_same_padding:
            x = self._add_reshape(x, [0, *[1] * spatial_rank, channel_count * math.prod(kernel_shape)])
        else:
            return None
        y = self._editor.add_op("MatMul", x, self._get_matrix(weights, [1, *spatial_axes, 0], 1 + spatial_rank))
        if bias is not None:
            y = self._editor.add_op("Add", y, bias)
        return self._add_transpose(y, [0, spatial_rank + 1, *(axis - 1 for axis in spatial_axes)])

    def drop_replaced_weights(self) -> None:
        """Remove each converted initializer that has no uses left, and give its name to the new matrix."""
        graph = self._editor.graph
        for (weights, _, _), matrix in self._matrices.items():
            if weights.is_initializer() and not weights.uses() and not weights.is_graph_output():
                if weights.is_graph_input():
                    graph.inputs.remove(weights)
                del graph.initializers[str(weights.name)]
                matrix.name = weights.name

    def _is_weights(self, value: ir.Value | None) -> bool:
        return value is not None and value in self._constants and self._constants[value].is_floating_point()

    def _get_matrix(self, weights: ir.Value, permutation: list[int], row_axis_count: int) -> ir.Value:
        """Permute `weights`, then flatten the first `row_axis_count` axes to rows and the others to columns."""
        if len(permutation) == 2 and row_axis_count == 1:
            return self._add_transpose(weights, permutation)
        key = (weights, tuple(permutation), row_axis_count)
        if key not in self._matrices:
            tensor = self._constants[weights].permute(permutation)
            matrix = tensor.reshape(math.prod(tensor.shape[:row_axis_count]), -1)
            array = np.ascontiguousarray(cast_half_to_float(matrix).numpy(), self._types.get_dtype(weights).numpy())
            source, _ = trace_stored_source(weights)
            self._matrices[key] = self._editor.add_constant(array, str(source.name))
        return self._matrices[key]

    def _add_transpose(self, value: ir.Value, permutation: list[int]) -> ir.Value:
        if permutation == sorted(permutation):
            return value
        return self._editor.add_op("Transpose", value, perm=permutation)

    def _add_reshape(self, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
        """A 0 in `sizes` copies the size of that axis from `value`."""
        return self._editor.add_op("Reshape", value, self._editor.add_constant(np.array(sizes, np.int64), "shape"))


def _infer_output_labels(left_side: str, input_labels: str) -> str:
    """Return the output of an implicit equation: any ellipsis, then the labels that occur once, in sorted order."""
    labels = "".join(sorted(label for label in left_side if label.isalpha() and left_side.count(label) == 1))
    return _ELLIPSIS + labels if _ELLIPSIS in input_labels else labels
