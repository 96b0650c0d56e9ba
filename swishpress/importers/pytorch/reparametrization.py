"""Reconstruct the weights that weight_norm, spectral_norm and pruning store as several tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from swishpress.graph.half_precision import cast_half_to_float
from swishpress.graph.limits import MAX_UNPACKED_BYTES, require_within_limit


def _apply_weight_norm(direction: Tensor, magnitude: Tensor) -> Tensor | None:
    """Return `magnitude * direction / |direction|`, with the norm over the axes on which `magnitude` has size 1."""
    sizes = magnitude.shape or [1] * direction.ndim
    if len(sizes) != direction.ndim:
        return None
    if any(size not in (1, full_size) for size, full_size in zip(sizes, direction.shape, strict=True)):
        return None
    norm_axes = [axis for axis, size in enumerate(sizes) if size == 1]
    # weight_norm keeps at most one axis.
    if len(sizes) - len(norm_axes) > 1:
        return None
    norm: Tensor = torch.linalg.vector_norm(direction, dim=norm_axes, keepdim=True) if norm_axes else direction.abs()
    return direction * (magnitude / norm)


def _apply_spectral_norm(weight: Tensor, left_vector: Tensor, right_vector: Tensor) -> Tensor | None:
    """Divide `weight` by its largest singular value, as estimated by the stored singular vectors."""
    if weight.ndim < 2 or left_vector.shape != weight.shape[:1]:
        return None
    return weight / (left_vector @ weight.flatten(1) @ right_vector)


def _apply_pruning_mask(weight: Tensor, mask: Tensor) -> Tensor | None:
    return weight * mask if weight.shape == mask.shape else None


# Key templates, in which {} is the parameter's name, with the function that combines those tensors. It returns None if
# their shapes do not fit. torch.nn.utils has a hook-based and a parametrization-based version of each norm.
_REPARAMETRIZATIONS: list[tuple[tuple[str, ...], Callable[..., Tensor | None]]] = [
    (("{}_orig", "{}_mask"), _apply_pruning_mask),
    (("{}_orig", "{}_u", "{}_v"), _apply_spectral_norm),
    (("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"), _apply_spectral_norm),
    (("{}_v", "{}_g"), _apply_weight_norm),
    (("parametrizations.{}.original1", "parametrizations.{}.original0"), _apply_weight_norm),
]
# The two tensors of weight_norm may themselves be pruned.
_PARAMETER_NAMES = ("weight", "bias", "weight_v", "weight_g")


def remove_reparametrizations(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict with plain parameters. Tensors that match no reparametrization are left unchanged."""
    # Checked before any copy: with zero strides, a few bytes in the file can describe a huge tensor.
    require_within_limit("bytes unpacked", sum(tensor.nbytes for tensor in state.values()), MAX_UNPACKED_BYTES)
    state = dict(state)
    for templates, combine in _REPARAMETRIZATIONS:
        for name in _PARAMETER_NAMES:
            _merge_tensors(state, name, [template.format(name) for template in templates], combine)
    return state


def _merge_tensors(
    state: dict[str, Tensor], name: str, suffixes: list[str], combine: Callable[..., Tensor | None]
) -> None:
    """In each layer of `state` that has all of `suffixes`, replace those tensors by their combination, `name`."""
    prefixes = [key.removesuffix(suffixes[0]) for key in state if f".{key}".endswith(f".{suffixes[0]}")]
    for prefix in prefixes:
        keys = [prefix + suffix for suffix in suffixes]
        if not all(key in state for key in keys):
            continue
        parameter = combine(*(cast_half_to_float(state[key].detach()) for key in keys))
        if parameter is not None:
            state[prefix + name] = parameter
            for key in keys:
                del state[key]
