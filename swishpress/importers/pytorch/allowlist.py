"""The ATen operators that a PyTorch file may call. Each computes on tensor values and has no other effect."""

import functools
from typing import Any

import torch
from torch import Tensor

from swishpress.api.errors import format_names
from swishpress.importers.pytorch.errors import create_unsupported_model_error, create_unsupported_operation_error
from swishpress.importers.pytorch.training_mode import TRAINING_FLAG_INDEX

FACTORY_OPERATORS = {"zeros", "ones", "full", "empty", "randn"}
# The supported random operators, with the replacements that make two runs on real tensors comparable.
NOISE_REPLACEMENTS = {"randn": "zeros", "randn_like": "zeros_like"}
# An operator is allowed if one of these exposes it, if it is in the Core ATen set, or if it is listed below.
_NAMESPACES_BY_PREFIX = {"": (Tensor, torch.nn.functional), "linalg_": (torch.linalg,), "special_": (torch.special,)}
_EXTRA_OPERATORS = {
    *FACTORY_OPERATORS,
    *(f"{name}_like" for name in FACTORY_OPERATORS),
    *("arange", "linspace", "logspace", "eye", "meshgrid", "broadcast_tensors", "atleast_1d", "atleast_2d"),
    *("concat", "concatenate", "stack", "hstack", "vstack", "column_stack", "einsum", "tensordot", "cdist"),
    *("rsub", "numpy_T", "log_sigmoid", "frobenius_norm", "std_mean", "var_mean", "bucketize", "searchsorted"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    *("feature_dropout", "lift_fresh_copy", "_weight_norm", "_index_put_impl", "_unsafe_view", "_safe_softmax"),
}
# These access a tensor's storage or autograd state.
_FORBIDDEN_OPERATORS = {"set", "resize", "resize_as", "as_strided", "as_strided_scatter", "pin_memory", "backward"}


@functools.lru_cache(maxsize=1024)
def resolve_operator(name: str, overload: str | None) -> Any:
    """Return `torch.ops.aten.<name>`, or its `overload`. Raises `SwishpressError` if it is not allowed."""
    # An in-place operator has the name of the functional one, plus an underscore.
    base_name = name if name.endswith("__") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    if packet is None or not hasattr(packet, "overloads") or base_name in _FORBIDDEN_OPERATORS:
        raise create_unsupported_operation_error(name)
    tags = {tag for overload_name in packet.overloads() for tag in getattr(packet, overload_name).tags}
    if not (_is_public_operator(name, base_name) or torch.Tag.core in tags or base_name in _EXTRA_OPERATORS):
        raise create_unsupported_operation_error(name)
    can_be_deterministic = base_name in TRAINING_FLAG_INDEX | NOISE_REPLACEMENTS or "attention" in base_name
    if torch.Tag.nondeterministic_seeded in tags and not can_be_deterministic:
        raise create_unsupported_model_error(
            f"The model draws random numbers with {format_names([name])}, so its conversion cannot be verified."
        )
    if overload is None:
        return packet
    if overload not in packet.overloads():
        raise create_unsupported_operation_error(f"{name}.{overload}")
    return getattr(packet, overload)


def _is_public_operator(name: str, base_name: str) -> bool:
    if name.startswith("_") and not name.endswith("__"):
        return False
    return any(
        hasattr(namespace, name.removeprefix(prefix)) or hasattr(namespace, base_name.removeprefix(prefix))
        for prefix, namespaces in _NAMESPACES_BY_PREFIX.items()
        if base_name.startswith(prefix)
        for namespace in namespaces
    )
