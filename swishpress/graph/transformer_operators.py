"""Normalization, attention and rotary embeddings as torch functions, including onnxruntime's fused forms.

The conventions are those of `operators`. A cache that reaches these functions is empty, so the new tokens start at
position 0.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# A node's attributes, plus "opset" and "outputs", its number of outputs.
Attributes = dict[str, Any]
Operator = Callable[..., Any]

# The default of the `epsilon` attribute in the standard normalizations, and in those with a skip connection.
DEFAULT_EPSILON = 1e-5
_DEFAULT_SKIP_EPSILON = 1e-12
DEFAULT_MASK_FILTER_VALUE = -10000.0

# These normalize the sum of their first two inputs.
SKIP_NORMALIZATION_OPS = ("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
GROUP_QUERY_ATTENTION = "com.microsoft.GroupQueryAttention"
MULTI_HEAD_ATTENTION = "com.microsoft.MultiHeadAttention"
# The indices of the outputs that an operator implements, if there are several.
IMPLEMENTED_OUTPUTS = {
    **dict.fromkeys(SKIP_NORMALIZATION_OPS, (0, 3)),
    **dict.fromkeys(["Attention", GROUP_QUERY_ATTENTION, MULTI_HEAD_ATTENTION], (0, 1, 2)),
}
# The number of leading inputs that an operator implements, if it has further optional ones.
IMPLEMENTED_INPUT_COUNTS = {"Attention": 6, GROUP_QUERY_ATTENTION: 10, MULTI_HEAD_ATTENTION: 8}


def run_layer_norm(attrs: Attributes, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    normalized_shape = x.shape[attrs.get("axis", -1) :]
    return _add_bias(F.layer_norm(x, normalized_shape, eps=attrs.get("epsilon", DEFAULT_EPSILON)) * scale, bias)


def _run_rms_norm(attrs: Attributes, x: Tensor, scale: Tensor) -> Any:
    axes = list(range(attrs.get("axis", -1) % x.ndim, x.ndim))
    return x * (x.square().mean(axes, keepdim=True) + attrs.get("epsilon", DEFAULT_EPSILON)).rsqrt() * scale


def _wrap_skip_norm(run_norm: Operator, parameter_count: int) -> Operator:
    """Create an operator whose inputs are two addends, the `parameter_count` parameters of `run_norm`, and a bias."""

    def run_skip_norm(attrs: Attributes, x: Tensor, skip: Tensor, *parameters: Tensor | None) -> tuple[Tensor, ...]:
        total = _add_bias(x + skip, *parameters[parameter_count:])
        normalized = run_norm({"epsilon": _DEFAULT_SKIP_EPSILON} | attrs, total, *parameters[:parameter_count])
        # Outputs 1 and 2 are statistics, which are not among `IMPLEMENTED_OUTPUTS`.
        return normalized, total, total, total

    return run_skip_norm


def _add_bias(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return x if bias is None else x + bias


def _split_heads(x: Tensor, head_count: int) -> Tensor:
    """Convert [rows, tokens, heads * head size] to [rows, heads, tokens, head size]. A 4-D tensor is unchanged."""
    return x.unflatten(2, (head_count, -1)).transpose(1, 2) if x.ndim == 3 else x


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _compute_distances(query: Tensor, key: Tensor) -> Tensor:
    """Return [queries, keys]: the number of positions by which each key precedes each query."""
    return torch.arange(query.shape[2], device=query.device)[:, None] - torch.arange(key.shape[2], device=key.device)


def _compute_attention(
    attrs: Attributes, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, is_causal: bool
) -> Tensor:
    """torch does not take a `mask` together with `is_causal`, so the two are combined."""
    if is_causal and mask is not None:
        is_visible = _compute_distances(query, key) >= 0
        mask = mask & is_visible if mask.dtype == torch.bool else mask.where(is_visible, -torch.inf)
        is_causal = False
    scale = attrs.get("scale") or None
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=True)


def _run_attention(
    attrs: Attributes, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *_: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    key = _split_heads(key, attrs.get("kv_num_heads", 0))
    value = _split_heads(value, attrs.get("kv_num_heads", 0))
    heads = _split_heads(query, attrs.get("q_num_heads", 0))
    result = _compute_attention(attrs, heads, key, value, mask, is_causal=bool(attrs.get("is_causal")))
    return _merge_heads(result) if query.ndim == 3 else result, key, value


def _run_multi_head_attention(
    attrs: Attributes,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *_: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`padding_mask` is nonzero at each key that is a token, or holds each row's number of tokens."""
    projections = [query, key, value]
    if bias is not None:
        biases = bias.split([projection.shape[2] for projection in projections])
        projections = list(map(torch.add, projections, biases))
    query, key, value = (_split_heads(projection, attrs["num_heads"]) for projection in projections)
    if padding_mask is not None:
        if padding_mask.ndim == 1:
            padding_mask = torch.arange(key.shape[2], device=key.device) < padding_mask[:, None]
        is_padding = (padding_mask == 0).reshape(len(key), 1, -1, key.shape[2])
        filter_value = attrs.get("mask_filter_value", DEFAULT_MASK_FILTER_VALUE)
        attention_bias = _add_bias(is_padding.to(key.dtype) * filter_value, attention_bias)
    result = _compute_attention(attrs, query, key, value, attention_bias, is_causal=bool(attrs.get("unidirectional")))
    return _merge_heads(result), key, value


def _run_group_query_attention(
    attrs: Attributes, query: Tensor, key: Tensor | None, value: Tensor | None, *inputs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Without `key` and `value`, `query` holds all three. Padding follows the tokens, so causality masks it."""
    head_counts = [attrs["num_heads"], attrs["kv_num_heads"], attrs["kv_num_heads"]]
    if key is None or value is None:
        query, key, value = _split_heads(query, sum(head_counts)).split(head_counts, 1)
    else:
        query, key, value = map(_split_heads, (query, key, value), head_counts)
    if attrs.get("do_rotary"):
        # The preceding inputs are the two caches and two lengths.
        cos, sin = inputs[4:6]
        position_ids = next(iter(inputs[6:]), None)
        rotary_attrs = {"interleaved": attrs.get("rotary_interleaved")}
        query = _run_fused_rotary_embedding(rotary_attrs, query, position_ids, cos, sin)
        key = _run_fused_rotary_embedding(rotary_attrs, key, position_ids, cos, sin)
    window_size = attrs.get("local_window_size", -1)
    mask = _compute_distances(query, key) < window_size if window_size > 0 else None
    return _merge_heads(_compute_attention(attrs, query, key, value, mask, is_causal=True)), key, value


def _run_rotary_embedding(
    attrs: Attributes, x: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None = None
) -> Tensor:
    # [rows, tokens, heads, head size]
    heads = x.unflatten(2, (attrs["num_heads"], -1)) if x.ndim == 3 else x.transpose(1, 2)
    rotary_size = attrs.get("rotary_embedding_dim") or heads.shape[3]
    if position_ids is not None:
        cos = cos[position_ids]
        sin = sin[position_ids]
    cos = cos[:, :, None, : rotary_size // 2]
    sin = sin[:, :, None, : rotary_size // 2]
    pair_shape = (-1, 2) if attrs.get("interleaved") else (2, -1)
    pair_axis = -1 if attrs.get("interleaved") else -2
    first, second = heads[..., :rotary_size].unflatten(3, pair_shape).unbind(pair_axis)
    rotated = torch.stack([cos * first - sin * second, sin * first + cos * second], pair_axis)
    heads = torch.cat([rotated.flatten(3), heads[..., rotary_size:]], 3)
    return heads.flatten(2) if x.ndim == 3 else heads.transpose(1, 2)


def _run_fused_rotary_embedding(
    attrs: Attributes, x: Tensor, position_ids: Tensor | None, cos: Tensor, sin: Tensor
) -> Tensor:
    """`position_ids` has a position for each token, or only the first position, which is 0 if it is None."""
    if position_ids is None or position_ids.numel() == 1:
        token_count = x.shape[1 if x.ndim == 3 else 2]
        position_ids = _add_bias(torch.arange(token_count, device=x.device)[None], position_ids)
    rotary_size = attrs.get("rotary_embedding_dim") or 2 * cos.shape[1]
    head_count = attrs.get("num_heads") or x.shape[-1] // rotary_size
    standard_attrs = attrs | {"num_heads": head_count, "rotary_embedding_dim": rotary_size}
    return _run_rotary_embedding(standard_attrs, x, cos, sin, position_ids)


def _run_fused_matmul(attrs: Attributes, left: Tensor, right: Tensor) -> Any:
    def transpose_operand(operand: Tensor, name: str) -> Tensor:
        operand = operand.movedim(0, -2) if attrs.get(f"transBatch{name}") else operand
        return operand.mT if attrs.get(f"trans{name}") and operand.ndim > 1 else operand

    return attrs.get("alpha", 1.0) * (transpose_operand(left, "A") @ transpose_operand(right, "B"))


TRANSFORMER_OPERATORS: dict[str, Operator] = {
    "LayerNormalization": run_layer_norm,
    "RMSNormalization": _run_rms_norm,
    "SimplifiedLayerNormalization": _run_rms_norm,
    "com.microsoft.SkipLayerNormalization": _wrap_skip_norm(run_layer_norm, 2),
    "com.microsoft.SkipSimplifiedLayerNormalization": _wrap_skip_norm(_run_rms_norm, 1),
    "Attention": _run_attention,
    MULTI_HEAD_ATTENTION: _run_multi_head_attention,
    GROUP_QUERY_ATTENTION: _run_group_query_attention,
    "RotaryEmbedding": _run_rotary_embedding,
    "com.microsoft.RotaryEmbedding": _run_fused_rotary_embedding,
    "com.microsoft.FusedMatMul": _run_fused_matmul,
}
