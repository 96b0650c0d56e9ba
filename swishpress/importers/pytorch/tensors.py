"""Helpers for values that are either real tensors or symbolic values of torch's exporter."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


def iter_leaves(tree: Any) -> Iterator[Any]:
    """Yield the values in nested lists, tuples and dicts, depth first."""
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from iter_leaves(item)
    else:
        yield tree


def is_concrete(value: object) -> bool:
    """Return whether `value` is neither a fake tensor nor a symbolic number."""
    return type(value) is Tensor or not isinstance(value, (Tensor, *SYMBOLIC_TYPES))


def call_eagerly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` on real tensors, even while the exporter is tracing."""
    with _disable_current_modes():
        return function(*args, **kwargs)


def has_float64_matrix(tensors: Iterable[Tensor]) -> bool:
    """Weight matrices in float64 give a float64 graph. Any others give a float32 graph."""
    return any(tensor.dtype == torch.float64 and tensor.ndim == 2 for tensor in tensors)
