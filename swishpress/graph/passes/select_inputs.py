"""Make a first layer read only some of its input columns, through a Gather.

The other columns no longer affect any output, even if they are NaN. The report lists them as `unread_columns`.
"""

from collections.abc import Collection

import onnx_ir as ir
from torch import Tensor

from swishpress.graph.cloning import GraphClone
from swishpress.graph.dependencies import get_single_consumer, is_op


def select_inputs(
    clone: GraphClone, product: ir.Node, source_input: ir.Value, indices: Tensor, batch_value_names: Collection[str]
) -> None:
    """Feed the `indices` of `source_input` to `product`, a node of the clone.

    An earlier selection is folded into this one, unless its result is in `batch_value_names`.
    """
    indices = indices.cpu()
    constants = clone.source.constants
    producer = source_input.producer()
    is_selection = producer and is_op(producer, "Gather") and producer.attributes.get_int("axis") == -1
    if producer and is_selection and get_single_consumer(source_input) and source_input.name not in batch_value_names:
        data, earlier_indices = producer.inputs
        if data and earlier_indices and earlier_indices in constants and constants[earlier_indices].ndim == 1:
            source_input = data
            indices = constants[earlier_indices][indices]
    editor = clone.editor
    editor.insertion_point = product
    selected = editor.add_op(
        "Gather", clone.get_value(source_input), editor.add_constant(indices.numpy(), "kept"), axis=-1
    )
    product.replace_input_with(0, selected)
