"""Replace a residual block with a constant."""

import torch
from torch import Tensor

from swishpress.graph.analysis.blocks import ResidualBlock
from swishpress.graph.cloning import GraphClone, to_array
from swishpress.graph.dependencies import is_op


def remove_block(clone: GraphClone, block: ResidualBlock, mean_output: Tensor | None) -> None:
    """Add `mean_output`, if there is one, to the skip connection. The block's own nodes become unused."""
    editor = clone.editor
    add_node = clone.get_node(block.add_node)
    editor.insertion_point = add_node
    skip = clone.get_value(block.skip)
    dtype = clone.source.layers[block.last_layer].dtype
    if not is_op(add_node, "Add"):
        # A fused normalization remains, and requires two addends of the same shape.
        mean = editor.add_constant(to_array(torch.zeros(1) if mean_output is None else mean_output, dtype), "mean")
        addend = editor.add_op("Expand", mean, editor.add_op("Shape", skip))
        add_node.replace_input_with(block.add_node.inputs.index(block.output), addend)
    elif mean_output is None:
        clone.replace_value(block.add_node.outputs[0], editor.add_op("Identity", skip))
    else:
        mean = editor.add_constant(to_array(mean_output, dtype), "mean")
        clone.replace_value(block.add_node.outputs[0], editor.add_op("Add", skip, mean))
