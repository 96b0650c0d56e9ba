"""ONNX operators as torch functions, for constant folding and for the interpreter.

Each function in `OPERATORS` takes the node's attributes, then its inputs. Every job checks the interpreter's results
against onnxruntime.
"""

import functools
import itertools
import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from swishpress.graph.dependencies import get_operator_name
from swishpress.graph.half_precision import cast_half_to_float, multiply_matrix
from swishpress.graph.transformer_operators import (
    DEFAULT_EPSILON,
    IMPLEMENTED_INPUT_COUNTS,
    IMPLEMENTED_OUTPUTS,
    TRANSFORMER_OPERATORS,
    Attributes,
    Operator,
    run_layer_norm,
)

_CAST_TYPES = {
    ir.DataType.DOUBLE: torch.float64,
    ir.DataType.BOOL: torch.bool,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64,
    # 16-bit floats are computed in float32.
    **dict.fromkeys([ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16], torch.float32),
}
# Before this opset, Softmax and LogSoftmax flatten all axes from `axis` on.
_SINGLE_AXIS_SOFTMAX_OPSET = 13


def bind_operator(node: ir.Node, opset: int) -> Operator | None:
    """Return `node` as a function of its inputs, or None if its operator or its options are unsupported."""
    operator_name = get_operator_name(node)
    operator = OPERATORS.get(operator_name)
    attrs = {name: attribute.value for name, attribute in node.attributes.items()}
    used_outputs = {index for index, value in enumerate(node.outputs) if value.uses() or value.is_graph_output()}
    has_other_outputs = not used_outputs.issubset(IMPLEMENTED_OUTPUTS.get(operator_name, [0]))
    if operator is None or (has_other_outputs and operator_name != "Split"):
        return None
    if any(node.inputs[IMPLEMENTED_INPUT_COUNTS.get(operator_name, len(node.inputs)) :]) or attrs.get("softcap"):
        return None
    if node.op_type == "Cast" and attrs["to"] not in _CAST_TYPES:
        return None
    return functools.partial(operator, {**attrs, "opset": opset, "outputs": len(node.outputs)})


def wrap_half_precision(node: ir.Node, operator: Operator) -> Operator:
    """Let the `operator` of `node` take half-precision constants. Its results are in float32."""
    if node.op_type == "Gather":
        return lambda table, indices: cast_half_to_float(operator(table, indices))
    matrix_index = 1 if node.op_type in ("MatMul", "Gemm") else None

    def run_in_float32(*inputs: Tensor | None) -> Any:
        return operator(
            *(
                tensor if tensor is None or index == matrix_index else cast_half_to_float(tensor)
                for index, tensor in enumerate(inputs)
            )
        )

    return run_in_float32


def _wrap_function(function: Operator) -> Operator:
    """Create an operator that has no attributes."""
    return lambda _, *inputs: function(*inputs)


def _wrap_variadic(binary_function: Operator) -> Operator:
    """Create an operator that combines any number of inputs with `binary_function`."""
    return lambda _, *inputs: functools.reduce(binary_function, inputs)


def _wrap_softmax(function: Operator) -> Operator:
    def run_softmax(attrs: Attributes, x: Tensor) -> Any:
        if attrs["opset"] >= _SINGLE_AXIS_SOFTMAX_OPSET:
            return function(x, attrs.get("axis", -1))
        return function(x.flatten(attrs.get("axis", 1)), -1).reshape(x.shape)

    return run_softmax


def _wrap_reduction(function: Operator) -> Operator:
    """Create a Reduce operator from `function(x, axes, keepdims)`."""

    def run_reduction(attrs: Attributes, x: Tensor, axes_input: Tensor | None = None) -> Any:
        axes = _get_integers(attrs, "axes", axes_input)
        if not axes and attrs.get("noop_with_empty_axes"):
            return function(x[None], [0], False)
        return function(x, axes or list(range(x.ndim)), bool(attrs.get("keepdims", 1)))

    return run_reduction


def _get_integers(attrs: Attributes, attribute_name: str, operand: Tensor | None) -> list[int]:
    """Return `operand` as a list, or else the attribute that earlier opsets use instead."""
    return list(attrs.get(attribute_name, [])) if operand is None else operand.reshape(-1).tolist()


def _select_on_axis(x: Tensor, axis: int, index: Tensor | slice) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (index,)]


def _run_gemm(attrs: Attributes, left: Tensor, right: Tensor, addend: Tensor | None = None) -> Any:
    left = left.T if attrs.get("transA") else left
    right = right.T if attrs.get("transB") else right
    product = attrs.get("alpha", 1.0) * multiply_matrix(left, right)
    return product if addend is None else product + attrs.get("beta", 1.0) * addend


def _run_div(_: Attributes, x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def _run_clip(attrs: Attributes, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x.clamp(min=attrs.get("min", -math.inf)) if low is None else x.maximum(low)
    return x.clamp(max=attrs.get("max", math.inf)) if high is None else x.minimum(high)


def _run_batch_norm(attrs: Attributes, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Any:
    channel_shape = (-1,) + (1,) * (x.ndim - 2)
    gain = scale * (variance + attrs.get("epsilon", DEFAULT_EPSILON)).rsqrt()
    return x * gain.reshape(channel_shape) + (bias - mean * gain).reshape(channel_shape)


def _run_instance_norm(attrs: Attributes, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    channel_shape = (-1,) + (1,) * (x.ndim - 2)
    return run_layer_norm({**attrs, "axis": 2}, x, scale.reshape(channel_shape), bias.reshape(channel_shape))


def _run_reshape(attrs: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    sizes = shape.tolist()
    if not attrs.get("allowzero"):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


def _run_squeeze(attrs: Attributes, x: Tensor, axes_input: Tensor | None = None) -> Tensor:
    axes = _get_integers(attrs, "axes", axes_input)
    return x.squeeze(axes) if axes else x.squeeze()


def _run_unsqueeze(attrs: Attributes, x: Tensor, axes_input: Tensor | None = None) -> Tensor:
    axes = _get_integers(attrs, "axes", axes_input)
    output_rank = x.ndim + len(axes)
    return functools.reduce(torch.unsqueeze, sorted(axis % output_rank for axis in axes), x)


def _run_split(attrs: Attributes, x: Tensor, sizes_input: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = attrs.get("axis", 0)
    sizes = _get_integers(attrs, "split", sizes_input)
    return tuple(torch.split(x, sizes or math.ceil(x.shape[axis] / attrs["outputs"]), axis))


def _run_slice(attrs: Attributes, x: Tensor, *bounds: Tensor | None) -> Tensor:
    named_bounds = itertools.zip_longest(("starts", "ends", "axes", "steps"), bounds)
    starts, ends, axes, steps = (_get_integers(attrs, name, bound) for name, bound in named_bounds)
    for index, axis in enumerate(axes or range(len(starts))):
        step = steps[index] if steps else 1
        selected = range(x.shape[axis])[starts[index] : ends[index] : step]
        # torch has no negative steps, so select in ascending order and then flip.
        ascending = selected if step > 0 else selected[::-1]
        x = _select_on_axis(x, axis, slice(ascending.start, ascending.stop, ascending.step) if selected else slice(0))
        if step < 0:
            x = x.flip(axis)
    return x


def _run_gather_nd(attrs: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    batch_indices = [
        torch.arange(size, device=indices.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[: attrs.get("batch_dims", 0)])
    ]
    return x[(*batch_indices, *indices.long().unbind(-1))]


def _run_constant_of_shape(attrs: Attributes, shape: Tensor) -> Tensor:
    """Return an expanded view, so that a large `shape` allocates no memory."""
    fill_value = attrs["value"].numpy() if "value" in attrs else 0.0
    return torch.tensor(fill_value).reshape(()).expand(shape.tolist())


def _compute_swish(alpha: float, x: Tensor) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


# Each output element depends only on the input elements at the same index, after broadcasting.
ELEMENTWISE_OPERATORS: dict[str, Operator] = {
    "Swish": lambda attrs, x: _compute_swish(attrs.get("alpha", 1.0), x),
    "com.microsoft.QuickGelu": lambda attrs, x: _compute_swish(attrs.get("alpha", 1.702), x),
    "HardSwish": _wrap_function(F.hardswish),
    "Sigmoid": _wrap_function(torch.sigmoid),
    "HardSigmoid": lambda attrs, x: (attrs.get("alpha", 0.2) * x + attrs.get("beta", 0.5)).clamp(0, 1),
    "Relu": _wrap_function(torch.relu),
    "LeakyRelu": lambda attrs, x: F.leaky_relu(x, attrs.get("alpha", 0.01)),
    "PRelu": lambda _, x, slope: torch.where(x < 0, slope * x, x),
    "Elu": lambda attrs, x: F.elu(x, attrs.get("alpha", 1.0)),
    "Celu": lambda attrs, x: F.celu(x, attrs.get("alpha", 1.0)),
    "Selu": lambda attrs, x: attrs.get("gamma", 1.05070102) * F.elu(x, attrs.get("alpha", 1.67326319)),
    "Gelu": lambda attrs, x: F.gelu(x, approximate=attrs.get("approximate", "none")),
    "com.microsoft.Gelu": _wrap_function(F.gelu),
    "com.microsoft.BiasGelu": lambda _, x, bias: F.gelu(x + bias),
    "com.microsoft.FastGelu": lambda _, x, bias=0: F.gelu(x + bias, approximate="tanh"),
    "Mish": _wrap_function(F.mish),
    "Softplus": _wrap_function(F.softplus),
    "Softsign": _wrap_function(F.softsign),
    "Tanh": _wrap_function(torch.tanh),
    "Clip": _run_clip,
    "Dropout": lambda _, x, *ratio_and_mode: x,
    "Add": _wrap_function(torch.add),
    "Sub": _wrap_function(torch.sub),
    "Mul": _wrap_function(torch.mul),
    "Div": _run_div,
    "Pow": lambda _, x, exponent: torch.pow(x, exponent).to(x.dtype),
    "Sum": _wrap_variadic(torch.add),
    "Max": _wrap_variadic(torch.maximum),
    "Min": _wrap_variadic(torch.minimum),
    "Neg": _wrap_function(torch.neg),
    "Abs": _wrap_function(torch.abs),
    "Exp": _wrap_function(torch.exp),
    "Log": _wrap_function(torch.log),
    "Sqrt": _wrap_function(torch.sqrt),
    "Reciprocal": _wrap_function(torch.reciprocal),
    "Erf": _wrap_function(torch.erf),
    "Sin": _wrap_function(torch.sin),
    "Cos": _wrap_function(torch.cos),
    "Greater": _wrap_function(torch.gt),
    "GreaterOrEqual": _wrap_function(torch.ge),
    "Less": _wrap_function(torch.lt),
    "LessOrEqual": _wrap_function(torch.le),
    "Equal": _wrap_function(torch.eq),
    "Not": _wrap_function(torch.logical_not),
    "And": _wrap_function(torch.logical_and),
    "Or": _wrap_function(torch.logical_or),
    "IsNaN": _wrap_function(torch.isnan),
    "Where": _wrap_function(torch.where),
    "Identity": lambda _, x: x,
    "Cast": lambda attrs, x: x.to(_CAST_TYPES[attrs["to"]]),
}
OPERATORS: dict[str, Operator] = {
    **ELEMENTWISE_OPERATORS,
    **TRANSFORMER_OPERATORS,
    "Softmax": _wrap_softmax(torch.softmax),
    "LogSoftmax": _wrap_softmax(torch.log_softmax),
    "BatchNormalization": _run_batch_norm,
    "InstanceNormalization": _run_instance_norm,
    "LpNormalization": lambda attrs, x: F.normalize(x, attrs.get("p", 2), attrs.get("axis", -1)),
    "Gemm": _run_gemm,
    "MatMul": _wrap_function(multiply_matrix),
    "ReduceMean": _wrap_reduction(torch.mean),
    "ReduceSum": _wrap_reduction(torch.sum),
    "ReduceMax": _wrap_reduction(torch.amax),
    "ReduceMin": _wrap_reduction(torch.amin),
    "ReduceLogSumExp": _wrap_reduction(torch.logsumexp),
    "ReduceSumSquare": _wrap_reduction(lambda x, axes, keepdims: x.square().sum(axes, keepdims)),
    "ReduceL2": _wrap_reduction(lambda x, axes, keepdims: torch.linalg.vector_norm(x, 2, axes, keepdims)),
    "CastLike": lambda _, x, target: x.to(target.dtype),
    "Shape": lambda attrs, x: torch.tensor(x.shape[attrs.get("start", 0) : attrs.get("end")], dtype=torch.int64),
    "Reshape": _run_reshape,
    "Flatten": lambda attrs, x: x.reshape(math.prod(x.shape[: attrs.get("axis", 1)]), -1),
    "Transpose": lambda attrs, x: x.permute(list(attrs.get("perm", reversed(range(x.ndim))))),
    "Squeeze": _run_squeeze,
    "Unsqueeze": _run_unsqueeze,
    "Expand": lambda _, x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Concat": lambda attrs, *parts: torch.cat(parts, attrs["axis"]),
    "Split": _run_split,
    "Slice": _run_slice,
    "Gather": lambda attrs, x, indices: _select_on_axis(x, attrs.get("axis", 0), indices.long()),
    "GatherElements": lambda attrs, x, indices: x.gather(
        attrs.get("axis", 0), indices.long() % x.shape[attrs.get("axis", 0)]
    ),
    "GatherND": _run_gather_nd,
    "Einsum": lambda attrs, *operands: torch.einsum(attrs["equation"], *operands),
    "Trilu": lambda attrs, x, k=0: (torch.triu if attrs.get("upper", 1) else torch.tril)(x, int(k)),
    "Mod": lambda attrs, x, y: torch.fmod(x, y) if attrs.get("fmod") else torch.remainder(x, y),
    "ConstantOfShape": _run_constant_of_shape,
    "Range": lambda _, start, end, step: torch.arange(start.item(), end.item(), step.item(), dtype=start.dtype),
}
# These can produce a huge tensor from small inputs, so they are not constant-folded.
GENERATOR_OPS = ("ConstantOfShape", "Range")
# The index from which an operator's inputs are sizes or axes, which are read as Python integers.
FIRST_SHAPE_INPUT_INDEX = {
    **dict.fromkeys(GENERATOR_OPS, 0),
    **dict.fromkeys(["Reshape", "Expand", "Slice", "Split", "Squeeze", "Unsqueeze", "Trilu"], 1),
    **{name: 1 for name in OPERATORS if name.startswith("Reduce")},
}
