"""The operations of TorchScript and torch.export that are outside ATen: on sizes, numbers, strings, lists and dicts."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from swishpress.graph.limits import MAX_NODES, require_within_limit
from swishpress.importers.pytorch.aten import AtenDispatcher
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.importers.pytorch.tensors import SYMBOLIC_TYPES, call_eagerly, is_concrete, iter_leaves

CPU = torch.device("cpu")
# In the order of c10::ScalarType. The empty entries are the complex types.
_DTYPE_NAMES = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "", "", "", "bool")


class AttributeList(list[Any]):
    """A list that is a module's attribute. Mutating it would keep state between calls, and is refused."""


class AttributeDict(dict[Any, Any]):
    """A dict that is a module's attribute. See `AttributeList`."""


def _wrap_mutation(mutate: Callable[..., Any]) -> Callable[..., Any]:
    def update_local_container(container: Any, *args: Any) -> Any:
        if type(container) not in (list, dict):
            raise create_unsupported_model_error("The model keeps a list or a dict from one call to the next.")
        return mutate(container, *args)

    return update_local_container


def _multiply_values(left: Any, right: Any) -> Any:
    for sequence, repeat_count in ((left, right), (right, left)):
        if isinstance(sequence, list | str):
            require_within_limit("items in one list", len(sequence) * repeat_count, MAX_NODES)
    return left * right


def _compute_quotient(dividend: Any, divisor: Any, rounding_mode: str | None = None) -> Any:
    # Only sizes are divided with a rounding mode. They are never negative, so floor and truncation agree.
    return dividend / divisor if rounding_mode is None else dividend // divisor


def _create_reduction(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(combine, iter_leaves(values))


def _create_tensor(values: Any, dtype: int | None = None, **_: object) -> Tensor:
    def build_tensor() -> Any:
        if dtype is None:
            return torch.tensor(values)
        return torch.ops.aten.to(torch.tensor(values, dtype=torch.float64), dtype)

    is_constant = all(map(is_concrete, iter_leaves(values)))
    tensor: Tensor = call_eagerly(build_tensor) if is_constant else build_tensor()
    return tensor


def _format_string(template: str, *values: object) -> str:
    """Format strings and numbers exactly, since they may form a dict key. Other values appear only in messages."""
    for value in values:
        template = template.replace("{}", str(value) if isinstance(value, str | int | float) else "...", 1)
        require_within_limit("characters in one string", len(template), MAX_NODES)
    return template


def _get_size(tensor: Tensor, axis: int | None = None) -> Any:
    return list(tensor.shape) if axis is None else tensor.shape[axis]


def _get_dtype_index(tensor: Tensor) -> int:
    """TorchScript represents a dtype as its index in c10::ScalarType."""
    return _DTYPE_NAMES.index(str(tensor.dtype).removeprefix("torch."))


# These apply when no argument is a tensor.
_SCALAR_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "sub", "neg", "abs", "mod")},
    **{name: getattr(operator, name) for name in ("truediv", "floordiv", "and_", "or_", "__and__", "__or__")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "exp", "log", "sin", "cos", "tanh")},
    **{name: getattr(torch, name) for name in ("sym_not", "sym_int", "sym_float", "sym_max", "sym_min", "sym_ite")},
    "add": operator.add,
    "mul": _multiply_values,
    "div": _compute_quotient,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": lambda base, exponent: torch.sym_float(base) ** exponent,
    "max": _create_reduction(torch.sym_max),
    "min": _create_reduction(torch.sym_min),
    "sum": sum,
    "__not__": torch.sym_not,
    "__range_length": lambda start, end, step: len(range(start, end, step)),
    "__derive_index": lambda index, start, step: start + index * step,
    "lower": str.lower,
    "startswith": str.startswith,
    "tensor": _create_tensor,
    "as_tensor": _create_tensor,
    # A trace converts sizes to tensors and back. A symbolic size stays a number, so that the exporter can track it.
    "NumToTensor": lambda number: _create_tensor(number) if is_concrete(number) else number,
}
# These apply when the first argument is not a tensor, though it may contain tensors.
_CONTAINER_OPERATIONS: dict[str, Callable[..., Any]] = {
    "list": list,
    "dict": dict,
    "copy": lambda items: dict(items) if isinstance(items, dict) else list(items),
    "slice": lambda items, start=None, end=None, step=1: items[start:end:step],
    "keys": list,
    "values": lambda entries: list(entries.values()),
    "items": lambda entries: [list(entry) for entry in entries.items()],
    "get": dict.get,
    "__contains__": operator.contains,
    "add_": _wrap_mutation(operator.iadd),
    "_set_item": _wrap_mutation(operator.setitem),
    **{name: _wrap_mutation(getattr(list, name)) for name in ("append", "extend", "insert", "pop", "reverse")},
}
# These apply to arguments of any type.
_GENERIC_OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["size", "sym_size", "shape"], _get_size),
    **dict.fromkeys(["numel", "sym_numel"], lambda tensor: tensor.numel()),
    "dim": lambda tensor: tensor.ndim,
    "len": lambda value: value.shape[0] if isinstance(value, Tensor) else len(value),
    "dtype": _get_dtype_index,
    "is_floating_point": lambda tensor: tensor.is_floating_point(),
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "device": lambda *_: CPU,
    "layout": lambda _: torch.strided,
    "format": _format_string,
    "str": functools.partial(_format_string, "{}"),
    **dict.fromkeys(["warn", "print", "set_grad_enabled"], lambda *_: None),
    **dict.fromkeys(
        ["is_cuda", "is_nested", "requires_grad", "is_grad_enabled", "is_autocast_enabled"], lambda *_: False
    ),
    **dict.fromkeys(["detach", "detach_", "data", "cpu", "cuda", "requires_grad_"], lambda tensor, *_: tensor),
}


def call_operation(
    dispatcher: AtenDispatcher, name: str, args: list[Any], kwargs: dict[str, Any], overload: str | None = None
) -> Any:
    """Call the operation `name`: in Python for plain values, and through `dispatcher` for tensors."""
    if name in _GENERIC_OPERATIONS:
        return _GENERIC_OPERATIONS[name](*args, **kwargs)
    if name in _SCALAR_OPERATIONS and any(isinstance(arg, SYMBOLIC_TYPES) for arg in args):
        args = [call_eagerly(arg.item) if type(arg) is Tensor and not arg.ndim else arg for arg in args]
    if name in _CONTAINER_OPERATIONS and not any(isinstance(arg, Tensor) for arg in args[:1]):
        result = _CONTAINER_OPERATIONS[name](*args)
    elif name in _SCALAR_OPERATIONS and not any(isinstance(arg, Tensor) for arg in args):
        result = _SCALAR_OPERATIONS[name](*args, **kwargs)
    else:
        return dispatcher.call_operator(name, args, kwargs, overload)
    for value in (result, *args[:1]):
        if isinstance(value, list | str):
            require_within_limit("items in one list", len(value), MAX_NODES)
    # An integer beyond int64 becomes a float, so that repeated squaring cannot exhaust memory.
    return float(result) if isinstance(result, int) and abs(result) > 2**63 else result
