"""Make a graph that was exported with a fixed batch size accept any number of rows.

Otherwise a job would have to pad or split every call to that size. The compressed file keeps the fixed batch size.
"""

import numpy as np
import onnx

from swishpress.graph.signature import Array


def make_shape_dynamic(shape: Array, batch_size: int) -> Array:
    """Replace the first size in a Reshape's target `shape`, if it is a multiple of `batch_size`.

    It becomes -1 (inferred), or 0 (copied from the input) if another size is already -1.
    """
    if not len(shape) or shape[0] <= 0 or shape[0] % batch_size:
        return shape
    return np.array([0 if -1 in shape else -1, *shape[1:]], np.int64)


def make_batch_dynamic(graph: onnx.GraphProto, batch_size: int) -> None:
    """Modify `graph` in place. It may depend on `batch_size` in other ways, so the caller must verify the result."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for value in graph.input:
        if value.name in tensors:
            continue
        # A recurrent state has the batch on axis 1.
        for dimension in value.type.tensor_type.shape.dim[:2]:
            if dimension.dim_value == batch_size:
                dimension.Clear()
                break
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    del graph.value_info[:]
    constant_nodes = (node for node in graph.node if node.op_type == "Constant" and node.attribute[0].HasField("t"))
    tensors |= {node.output[0]: node.attribute[0].t for node in constant_nodes}
    for name in {node.input[1] for node in graph.node if node.op_type == "Reshape"} & tensors.keys():
        shape = make_shape_dynamic(onnx.numpy_helper.to_array(tensors[name]), batch_size)
        tensors[name].CopyFrom(onnx.numpy_helper.from_array(shape, name))
