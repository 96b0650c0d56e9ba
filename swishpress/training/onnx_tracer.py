"""Trace a torch function, including its backward pass, to an ONNX graph with static input shapes.

torch's exporter takes seconds, which is too slow for a search that compiles about one hundred training steps. This
module records the ATen operators of one call instead. Values that do not depend on the inputs become constants.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_OPSET = 20
_IR_VERSION = 9
# Entering a `TorchDispatchMode` sets process-wide flags, so only one thread may trace at a time.
_TRACE_LOCK = threading.Lock()


class UnsupportedOperatorError(Exception):
    """The traced function uses an operator, or an overload of one, that has no converter."""


def trace_to_onnx(function: Callable[[list[Tensor]], list[Tensor]], inputs: list[Tensor]) -> bytes:
    """Return a serialized model whose inputs and outputs are in the order of `function`. `inputs` must not alias."""
    tracer = _Tracer()
    graph_inputs = []
    for index, tensor in enumerate(inputs):
        name = f"input {index}"
        tracer.register_tensor(tensor, name)
        graph_inputs.append(_create_value_info(name, tensor))
    with _TRACE_LOCK, tracer:
        outputs = function(inputs)
    graph_outputs = [_create_value_info(tracer.add_op("Identity", tensor), tensor) for tensor in outputs]
    graph = onnx.helper.make_graph(tracer.nodes, "step", graph_inputs, graph_outputs, tracer.constants)
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    return bytes(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString())


def _run_decomposition(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the ATen operator `func` as a sequence of simpler operators."""
    if not func._schema.is_mutable:
        result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func in decomposition_table:
            return decomposition_table[func](*args, **kwargs)
    raise UnsupportedOperatorError(str(func))


def _get_tensor_key(tensor: Tensor) -> Hashable:
    """Return a key that is equal for identical views of the same memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _get_onnx_dtype(tensor: Tensor) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=tensor.dtype).numpy().dtype)


def _create_value_info(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, _get_onnx_dtype(tensor), tensor.shape)


class _Tracer(TorchDispatchMode):
    """Runs each ATen operator, and appends the equivalent ONNX nodes.

    Attributes:
        result: The torch result of the operator that is being converted.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.result: Any = None
        # The ONNX name of each tensor that depends on the inputs. Holding the tensor prevents reuse of its address.
        self._traced_tensors: dict[Hashable, tuple[str, Tensor]] = {}
        # The type to which the current operator's Python scalars are converted.
        self._scalar_dtype = torch.float32

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # To skip dynamo, torch would import it, which takes a second.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op_name = func.__name__.partition(".")[0]
        operands = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if op_name in _SHAPE_ONLY_OPS or not any(map(self._is_traced, operands)):
            return func(*args, **kwargs)
        if op_name in _IN_PLACE_OPS:
            out_of_place_op = getattr(torch.ops.aten, op_name.removesuffix("_"))
            updated = self.__torch_dispatch__(out_of_place_op, types, args, kwargs)
            self.register_tensor(args[0].copy_(updated), self._resolve_operand(updated))
            return args[0]
        if op_name not in _CONVERTERS:
            with self:
                return _run_decomposition(func, args, kwargs)
        self.result = func(*args, **kwargs)
        float_dtypes = (tensor.dtype for tensor in operands if tensor.is_floating_point())
        self._scalar_dtype = next(float_dtypes, operands[0].dtype)
        outputs = tree_leaves(self.result)
        if not all(map(self._is_traced, outputs)):
            try:
                output_names = tree_leaves(_CONVERTERS[op_name](self, *args, **kwargs))
            except TypeError as error:
                # This overload of the operator has arguments that the converter does not accept.
                raise UnsupportedOperatorError(str(func)) from error
            for tensor, name in zip(outputs, output_names, strict=True):
                self.register_tensor(tensor, name)
        return self.result

    def register_tensor(self, tensor: Tensor, name: str) -> None:
        """Record that the ONNX value `name` holds `tensor`."""
        self._traced_tensors[_get_tensor_key(tensor)] = (name, tensor)

    def add_node(self, op_type: str, operands: Sequence[Any], output_count: int, **attributes: Any) -> list[str]:
        """Append a node, and return the names of its outputs. `_resolve_operand` converts each of `operands`."""
        input_names = [self._resolve_operand(operand) for operand in operands]
        output_names = [f"{op_type} {len(self.nodes)}.{index}" for index in range(output_count)]
        self.nodes.append(onnx.helper.make_node(op_type, input_names, output_names, **attributes))
        return output_names

    def add_op(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        return self.add_node(op_type, operands, 1, **attributes)[0]

    def scale_by(self, x: Any, factor: float) -> Any:
        return x if factor == 1 else self.add_op("Mul", x, factor)

    def _is_traced(self, tensor: Tensor) -> bool:
        return _get_tensor_key(tensor) in self._traced_tensors

    def _resolve_operand(self, operand: str | Tensor | Sequence[int] | float) -> str:
        """Return the ONNX name of `operand`. Anything but a name or a traced tensor is added as a constant."""
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Tensor) and self._is_traced(operand):
            name, _ = self._traced_tensors[_get_tensor_key(operand)]
            return name
        if isinstance(operand, Sequence):
            array = np.array(operand, np.int64)
        else:
            tensor = operand if isinstance(operand, Tensor) else torch.tensor(operand, dtype=self._scalar_dtype)
            array = tensor.detach().numpy()
        self.constants.append(onnx.numpy_helper.from_array(array, f"constant {len(self.constants)}"))
        return self.constants[-1].name


# Takes the tracer and the arguments of an ATen operator. Adds nodes, and returns the names of the outputs.
_Converter = Callable[..., Any]


def _create_converter(op_type: str, *attribute_names: str) -> _Converter:
    """Convert to a single node. Arguments after the first are its `attribute_names` if it has any, or else inputs."""

    def convert_operator(tracer: _Tracer, x: Tensor, *arguments: Any) -> str:
        if attribute_names:
            return tracer.add_op(op_type, x, **dict(zip(attribute_names, arguments, strict=False)))
        return tracer.add_op(op_type, x, *arguments)

    return convert_operator


def _create_reduction_converter(op_type: str) -> _Converter:
    def convert_reduction(
        tracer: _Tracer, x: Tensor, axes: Sequence[int] | None = None, keep_axes: bool = False, dtype: Any = None
    ) -> str:
        return tracer.add_op(op_type, x, axes or range(x.ndim), keepdims=int(keep_axes))

    return convert_reduction


def _convert_reshape(tracer: _Tracer, x: Tensor, *_: Any) -> str:
    return tracer.add_op("Reshape", x, tracer.result.shape, allowzero=1)


def _convert_transpose(tracer: _Tracer, x: Tensor, first_axis: int, second_axis: int) -> str:
    permutation = list(range(x.ndim))
    permutation[first_axis], permutation[second_axis] = permutation[second_axis], permutation[first_axis]
    return tracer.add_op("Transpose", x, perm=permutation)


def _convert_split(tracer: _Tracer, x: Tensor, _sizes: Any, axis: int = 0) -> list[str]:
    sizes = [part.shape[axis] for part in tracer.result]
    return tracer.add_node("Split", [x, sizes], len(sizes), axis=axis)


def _convert_slice(
    tracer: _Tracer, x: Tensor, axis: int = 0, start: int | None = None, _end: int | None = None, step: int = 1
) -> str:
    first_index = range(x.shape[axis])[start:].start
    end_index = first_index + step * tracer.result.shape[axis]
    return tracer.add_op("Slice", x, [first_index], [end_index], [axis], [step])


def _convert_slice_backward(
    tracer: _Tracer, gradient: Tensor, input_shape: Sequence[int], axis: int, start: int, _end: int, step: int
) -> str:
    if step != 1:
        raise UnsupportedOperatorError(f"slice_backward is supported only with step=1, not step={step}")
    leading_padding = range(input_shape[axis])[start:].start
    trailing_padding = input_shape[axis] - leading_padding - gradient.shape[axis]
    return tracer.add_op("Pad", gradient, [leading_padding, trailing_padding], 0, [axis])


def _convert_index(tracer: _Tracer, x: Tensor, indices: list[Tensor | None]) -> str:
    if any(index is not None for index in indices[:-1]):
        raise UnsupportedOperatorError("index is supported only with indices on a single axis")
    return tracer.add_op("Gather", x, indices[-1], axis=len(indices) - 1)


def _convert_index_put(
    tracer: _Tracer, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> str:
    """Convert the backward pass of a column selection."""
    columns = indices[-1]
    selects_columns = len(indices) == x.ndim and all(index is None for index in indices[:-1])
    if not (accumulate and selects_columns and columns is not None and columns.ndim == 1):
        raise UnsupportedOperatorError("index_put is supported only as accumulation along the last axis")
    expanded_columns = tracer.add_op("Expand", columns, values.shape)
    return tracer.add_op("ScatterElements", x, expanded_columns, values, axis=-1, reduction="add")


def _convert_clamp(tracer: _Tracer, x: Any, low: float | None = None, high: float | None = None) -> str:
    return tracer.add_op("Clip", x, -np.inf if low is None else low, np.inf if high is None else high)


def _convert_div(tracer: _Tracer, x: Any, y: Any, rounding_mode: str | None = None) -> str:
    if rounding_mode:
        raise UnsupportedOperatorError(f"div is not supported with rounding_mode={rounding_mode!r}")
    return tracer.add_op("Div", x, y)


def _convert_pow(tracer: _Tracer, x: Tensor, exponent: Any) -> str:
    if isinstance(exponent, Tensor) or exponent not in (1, 2):
        return tracer.add_op("Pow", x, exponent)
    return tracer.add_op("Mul", x, x) if exponent == 2 else tracer.add_op("Identity", x)


def _convert_lerp(tracer: _Tracer, start: Tensor, end: Tensor, weight: Any) -> str:
    difference = tracer.add_op("Sub", end, start)
    return tracer.add_op("Add", start, tracer.add_op("Mul", difference, weight))


def _convert_silu_backward(tracer: _Tracer, gradient: Tensor, x: Tensor) -> str:
    # With s = sigmoid(x), the derivative of x * s is s * (1 + x - x * s).
    sigmoid = tracer.add_op("Sigmoid", x)
    scaled_gradient = tracer.add_op("Mul", gradient, sigmoid)
    factor = tracer.add_op("Sub", tracer.add_op("Add", x, 1), tracer.add_op("Mul", x, sigmoid))
    return tracer.add_op("Mul", scaled_gradient, factor)


def _convert_elu(tracer: _Tracer, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    # ATen applies `input_scale` only to negative inputs, so it is divided out of the positive ones.
    elu = tracer.add_op("Elu", tracer.scale_by(x, input_scale), alpha=float(alpha * input_scale))
    return tracer.scale_by(tracer.scale_by(elu, 1 / input_scale), scale)


def _convert_layer_norm(
    tracer: _Tracer, x: Tensor, shape: Sequence[int], scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> list[str]:
    """Return the names of the output, the mean and the reciprocal standard deviation."""
    scale = x.new_ones(shape) if scale is None else scale
    # onnxruntime crashes if the name of the bias is empty.
    bias = x.new_zeros(shape) if bias is None else bias
    return tracer.add_node("LayerNormalization", [x, scale, bias], 3, axis=-len(shape), epsilon=epsilon)


# The in-place operators in torch's backward passes. They modify temporaries that have no views.
_IN_PLACE_OPS = {"logical_and_", "masked_fill_"}
# These read only the shape of their input, so their results are constants.
_SHAPE_ONLY_OPS = {"ones_like", "zeros_like", "empty_like", "new_zeros", "new_ones", "new_full"}
# These have the same name in ONNX, capitalized.
_SAME_NAME_OPS = (
    *("abs", "cos", "erf", "exp", "log", "neg", "reciprocal", "relu"),
    *("mul", "sigmoid", "sign", "sin", "sqrt", "tanh", "where"),
)
_CONVERTERS: dict[str, _Converter] = {
    **{name: _create_converter(name.title()) for name in _SAME_NAME_OPS},
    **dict.fromkeys(["view", "_unsafe_view", "squeeze", "unsqueeze"], _convert_reshape),
    **dict.fromkeys(["alias", "clone", "detach"], lambda tracer, x, **_: tracer.add_op("Identity", x)),
    **dict.fromkeys(["mm", "bmm"], _create_converter("MatMul")),
    "addmm": lambda tracer, bias, x, y: tracer.add_op("Gemm", x, y, bias),
    "add": lambda tracer, x, y, alpha=1: tracer.add_op("Add", x, tracer.scale_by(y, alpha)),
    "sub": lambda tracer, x, y, alpha=1: tracer.add_op("Sub", x, tracer.scale_by(y, alpha)),
    "rsub": lambda tracer, x, y, alpha=1: tracer.add_op("Sub", y, tracer.scale_by(x, alpha)),
    "lerp": _convert_lerp,
    "div": _convert_div,
    "pow": _convert_pow,
    "rsqrt": lambda tracer, x: tracer.add_op("Reciprocal", tracer.add_op("Sqrt", x)),
    "clamp": _convert_clamp,
    "maximum": _create_converter("Max"),
    "minimum": _create_converter("Min"),
    "sgn": _create_converter("Sign"),
    "eq": _create_converter("Equal"),
    "ge": _create_converter("GreaterOrEqual"),
    "gt": _create_converter("Greater"),
    "le": _create_converter("LessOrEqual"),
    "lt": _create_converter("Less"),
    **dict.fromkeys(["logical_and", "bitwise_and"], _create_converter("And")),
    "masked_fill": lambda tracer, x, mask, value: tracer.add_op("Where", mask, value, x),
    "logical_not": _create_converter("Not"),
    "_to_copy": lambda tracer, x, **_: tracer.add_op("Cast", x, to=_get_onnx_dtype(tracer.result)),
    "sum": _create_reduction_converter("ReduceSum"),
    "mean": _create_reduction_converter("ReduceMean"),
    "silu": lambda tracer, x: tracer.add_op("Mul", x, tracer.add_op("Sigmoid", x)),
    "silu_backward": _convert_silu_backward,
    "gelu": lambda tracer, x, approximate="none": tracer.add_op("Gelu", x, approximate=approximate),
    "elu": _convert_elu,
    "leaky_relu": _create_converter("LeakyRelu", "alpha"),
    "softplus": _create_converter("Softplus"),
    "_softmax": _create_converter("Softmax", "axis"),
    "_log_softmax": _create_converter("LogSoftmax", "axis"),
    "native_layer_norm": _convert_layer_norm,
    "t": lambda tracer, x: tracer.add_op("Transpose", x, perm=[1, 0]),
    "transpose": _convert_transpose,
    "permute": lambda tracer, x, axes: tracer.add_op("Transpose", x, perm=[axis % x.ndim for axis in axes]),
    "expand": lambda tracer, x, _: tracer.add_op("Expand", x, tracer.result.shape),
    "cat": lambda tracer, parts, axis=0: tracer.add_op("Concat", *parts, axis=axis),
    "select": lambda tracer, x, axis, index: tracer.add_op("Gather", x, torch.tensor(index), axis=axis),
    "slice": _convert_slice,
    "slice_backward": _convert_slice_backward,
    "index": _convert_index,
    "index_put": _convert_index_put,
    **dict.fromkeys(["split", "split_with_sizes"], _convert_split),
}
