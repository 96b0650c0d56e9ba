"""ONNX definitions of the layers and activations of a sequential network, by their ATen names.

A file of weights is tested as dozens of architectures, for which torch's exporter would be far too slow.
"""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from swishpress.importers.pytorch.graph_builder import GraphBuilder


def add_operation(builder: GraphBuilder, name: str, *args: Any) -> ir.Value:
    """Add the nodes of the operation `name` to `builder`, and return their output."""
    return _OPERATIONS[name](builder, *args)


def _add_linear(builder: GraphBuilder, x: ir.Value, weight: Tensor, bias: Tensor | None = None) -> ir.Value:
    builder.input_width = builder.input_width or weight.shape[1]
    if bias is None:
        return builder.add_node("MatMul", x, builder.add_node("Transpose", weight, perm=[1, 0]))
    return builder.add_node("Gemm", x, weight, bias, transB=1)


def _add_batch_norm(
    builder: GraphBuilder,
    x: ir.Value,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
) -> ir.Value:
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    return builder.add_node("BatchNormalization", x, weight, bias, mean, variance, epsilon=epsilon)


def _add_silu(builder: GraphBuilder, x: ir.Value) -> ir.Value:
    return builder.add_node("Mul", x, builder.add_node("Sigmoid", x))


def _add_gelu(builder: GraphBuilder, x: ir.Value) -> ir.Value:
    """x * (erf(x / sqrt(2)) + 1) / 2."""
    erf = builder.add_node("Erf", builder.add_node("Div", x, math.sqrt(2)))
    product = builder.add_node("Mul", x, builder.add_node("Add", erf, 1.0))
    return builder.add_node("Mul", product, 0.5)


def _add_mish(builder: GraphBuilder, x: ir.Value) -> ir.Value:
    return builder.add_node("Mul", x, builder.add_node("Tanh", builder.add_node("Softplus", x)))


def _wrap_operator(op_type: str) -> Callable[..., ir.Value]:
    return lambda builder, *operands: builder.add_node(op_type, *operands)


_OPERATIONS: dict[str, Callable[..., ir.Value]] = {
    "linear": _add_linear,
    "batch_norm": _add_batch_norm,
    "silu": _add_silu,
    "gelu": _add_gelu,
    "mish": _add_mish,
    "leaky_relu": _wrap_operator("LeakyRelu"),
    **{name.lower(): _wrap_operator(name) for name in ("Add", "Relu", "Elu", "Selu", "Tanh", "Sigmoid", "Softplus")},
}
