"""Constant folding: evaluate the values of a graph that do not depend on its inputs."""

import warnings
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swishpress.api.errors import Code, SwishpressError, format_names
from swishpress.graph.half_precision import HALF_PRECISION_TYPES, is_half_precision, is_large_matrix
from swishpress.graph.limits import MAX_WEIGHT_BYTES, require_within_limit
from swishpress.graph.operators import GENERATOR_OPS, bind_operator, wrap_half_precision
from swishpress.graph.signature import Array
from swishpress.graph.transformer_operators import Operator

Constants = dict[ir.Value, Tensor]


def as_tensor(array: Array) -> Tensor:
    """Return a tensor that shares the memory of `array`. A 16-bit float array is copied to float32."""
    if array.dtype == np.float16 or array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    with warnings.catch_warnings():
        # Weights are read-only views of the file's bytes. Nothing writes to them, and a copy would double the memory.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def _load_stored_tensor(stored: ir.TensorProtocol) -> Tensor:
    """As `as_tensor`, but a large 16-bit matrix keeps its type, and is not copied."""
    array = stored.numpy()
    if stored.dtype in HALF_PRECISION_TYPES and is_large_matrix(array.shape):
        return as_tensor(array.view(np.int16)).view(HALF_PRECISION_TYPES[stored.dtype])
    return as_tensor(array)


def is_bias(tensor: Tensor | None, output_size: int) -> bool:
    """Return whether `tensor` broadcasts as a bias: it is a scalar, or has `output_size` elements on its last axis."""
    if tensor is None:
        return False
    return tensor.numel() in (1, output_size) and tensor.shape[-1:] in ((), (tensor.numel(),))


def find_stored_tensors(graph: ir.Graph) -> dict[ir.Value, ir.TensorProtocol]:
    """Return the tensors of the initializers and of the Constant nodes."""
    values = [*graph.initializers.values()]
    values += [node.outputs[0] for node in graph if node.op_type == "Constant"]
    tensors = {value: ir.convenience.get_const_tensor(value) for value in values}
    return {value: tensor for value, tensor in tensors.items() if tensor is not None}


def fold_constants(model: ir.Model) -> Constants:
    """Return the stored tensors, and every value that supported operators compute from them. `model` is unchanged.

    Floating-point tensors have at least 32 bits, except for those that `half_precision` describes.
    """
    constants = {
        value: _load_stored_tensor(stored)
        for value, stored in find_stored_tensors(model.graph).items()
        if _is_supported_dtype(stored.dtype)
    }
    for value, tensor in constants.items():
        if tensor.is_floating_point() and tensor.numel() > 1 and tensor.max().isnan():
            raise create_non_finite_error(str(value.name))
    opset = model.opset_imports.get("", 0)
    for node in model.graph:
        operator = bind_operator(node, opset)
        has_constant_inputs = all(value is None or value in constants for value in node.inputs)
        if operator is None or node.op_type in GENERATOR_OPS or not has_constant_inputs:
            continue
        results = _fold_node(node, operator, [None if value is None else constants[value] for value in node.inputs])
        constants.update(zip(node.outputs, results if isinstance(results, tuple) else [results], strict=False))
        # A view of a stored tensor may be as large as that tensor.
        max_bytes = max(MAX_WEIGHT_BYTES, *(constants[value].nbytes for value in node.inputs if value))
        require_within_limit("bytes in one constant", constants[node.outputs[0]].nbytes, max_bytes)
    return constants


def _fold_node(node: ir.Node, operator: Operator, inputs: list[Tensor | None]) -> Any:
    """The transpose of a half-precision matrix, and its Cast to float32, are views of it."""
    if not any(map(is_half_precision, inputs)) or node.op_type in ("Identity", "Transpose"):
        return operator(*inputs)
    if node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT:
        return inputs[0]
    return wrap_half_precision(node, operator)(*inputs)


def create_non_finite_error(name: str) -> SwishpressError:
    return SwishpressError(
        Code.INVALID_MODEL,
        f"The weights {format_names([name])} contain NaN or infinity, which suggests that training diverged. "
        "Export an earlier checkpoint.",
    )


def _is_supported_dtype(dtype: ir.DataType) -> bool:
    """Return whether `as_tensor` can convert it. Strings, 8-bit floats and packed sub-byte types are excluded."""
    if dtype == ir.DataType.BOOL:
        return True
    return not dtype.is_string() and dtype.bitwidth >= 8 and not dtype.name.startswith("FLOAT8")
