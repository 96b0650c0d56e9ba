"""Dispatch the ATen calls in a PyTorch file, in evaluation mode.

The same calls run on real tensors, to get the reference outputs, and on the exporter's fake tensors.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from swishpress.graph.half_precision import cast_half_to_float
from swishpress.importers.pytorch.allowlist import FACTORY_OPERATORS, NOISE_REPLACEMENTS, resolve_operator
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.importers.pytorch.tensors import call_eagerly, is_concrete, iter_leaves
from swishpress.importers.pytorch.training_mode import convert_to_evaluation

# Never constant-folded: a transposed matrix must stay tied to the stored one, and a clone may be written to.
_UNFOLDABLE_OPERATORS = {"t", "permute", "transpose", "numpy_T", "mT", "clone", *NOISE_REPLACEMENTS}
_RESHAPE_OPERATORS = {"view", "reshape", "_unsafe_view"}
# These take a list of sizes, whose first item may be the batch size.
_SIZED_OPERATORS = {
    *FACTORY_OPERATORS,
    *_RESHAPE_OPERATORS,
    *("expand", "repeat", "new_zeros", "new_ones", "new_full", "new_empty"),
}
_CONVOLUTION_ARGUMENT_COUNT = 9


@dataclass
class AtenDispatcher:
    """The state of one run of a model. `tensors` maps the stored tensors' names to their current values."""

    tensors: dict[str, Tensor]
    is_exporting: bool = False
    can_clear_training_flags: bool = False
    # The batch size that is hard-coded in the model, and the exporter's symbolic size that replaces it.
    batch_substitution: tuple[int, Any] | None = None
    # The stored tensors that were read and then reassigned.
    reassigned_names: set[str] = field(default_factory=set)
    # The addresses of all storages that were written in place.
    written_addresses: set[int] = field(default_factory=set)
    # Each constant-folded tensor, with the largest tensor that it was computed from.
    folded_tensors: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def call_operator(self, name: str, args: list[Any], kwargs: dict[str, Any], overload: str | None = None) -> Any:
        if name == "_convolution":
            # A trace records this private operator, with trailing cuDNN flags. The exporter knows only the public one.
            name = "convolution"
            args = args[:_CONVOLUTION_ARGUMENT_COUNT]
        if name == "batch_norm" and args[3] is None:
            raise create_unsupported_model_error(
                "A BatchNorm layer has no running statistics, so each row's output depends on its batch."
            )
        args, kwargs = convert_to_evaluation(
            name.removesuffix("_"), args, kwargs, can_clear_flags=self.can_clear_training_flags
        )
        operator = resolve_operator(name, overload)
        if self.batch_substitution:
            args = _replace_batch_size(name, args, *self.batch_substitution)
        operator, args = self._replace_operator(name, operator, args)

        arguments = list(iter_leaves([args, kwargs]))
        tensor_arguments = [argument for argument in arguments if isinstance(argument, Tensor)]
        if not self.is_exporting:
            self._record_writes(name, args, kwargs)
        elif tensor_arguments and all(map(is_concrete, arguments)) and name not in _UNFOLDABLE_OPERATORS:
            result = call_eagerly(lambda: _cast_results(operator(*args, **kwargs)))
            source = max(tensor_arguments, key=Tensor.numel)
            self.folded_tensors += [(leaf, source) for leaf in iter_leaves(result) if isinstance(leaf, Tensor)]
            return result
        return _cast_results(operator(*args, **kwargs))

    def _replace_operator(self, name: str, operator: Any, args: list[Any]) -> tuple[Any, list[Any]]:
        """Return an equivalent operator and its arguments, where the file's own is unsafe or exports badly."""
        if name in _RESHAPE_OPERATORS and isinstance(args[-1], list):
            # Whether a view is possible may depend on the batch size.
            return torch.ops.aten.reshape, args
        if name in NOISE_REPLACEMENTS and not self.is_exporting:
            return resolve_operator(NOISE_REPLACEMENTS[name], None), args
        if name == "lstm" and all(map(is_concrete, iter_leaves(args))):
            return _run_lstm_in_float64, args
        if name.startswith(("index", "_index")) and isinstance(args[1], list):
            indices = [index for index_or_mask in args[1] for index in _convert_mask_to_indices(index_or_mask)]
            *leading_indices, last_index = indices
            if name == "index" and all(index is None for index in leading_indices) and _is_constant_index(last_index):
                # This exports as Gather, which training supports. Any other index exports as GatherND.
                return torch.ops.aten.index_select, [args[0], len(leading_indices), last_index]
            return operator, [args[0], indices, *args[2:]]
        return operator, args

    def _record_writes(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        is_inplace = name.endswith("_") and (not name.endswith("__") or name.startswith("__i"))
        for target in (args[0] if is_inplace else None, kwargs.get("out")):
            if isinstance(target, Tensor):
                self.written_addresses.add(target.untyped_storage().data_ptr())


def _run_lstm_in_float64(inputs: Tensor, state: list[Tensor], weights: list[Tensor], *settings: Any) -> list[Tensor]:
    """torch's float32 kernel does not validate shapes, and overruns its buffers if they are wrong."""
    state = [tensor.double() for tensor in state]
    weights = [tensor.double() for tensor in weights]
    return [result.to(inputs.dtype) for result in torch.ops.aten.lstm(inputs.double(), state, weights, *settings)]


def _cast_results(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return [_cast_results(item) for item in result]
    return cast_half_to_float(result) if isinstance(result, Tensor) else result


def _convert_mask_to_indices(index: Tensor | None) -> list[Tensor | None]:
    """Replace a constant boolean mask by its nonzero indices, whose count the exporter could not infer."""
    if index is None or not is_concrete(index) or index.dtype != torch.bool or not index.ndim:
        return [index]
    return list(call_eagerly(torch.nonzero, index, as_tuple=True))


def _is_constant_index(index: Tensor | None) -> bool:
    """Return whether `index` is a concrete, non-empty vector with no negative element."""
    return type(index) is Tensor and index.ndim == 1 and min(call_eagerly(index.tolist), default=-1) >= 0


def _replace_batch_size(name: str, args: list[Any], fixed_batch: int, symbolic_batch: Any) -> list[Any]:
    """Express a leading size in terms of `symbolic_batch` where it appears to derive from `fixed_batch`.

    This is a heuristic. The exported graph is compared with the model afterwards.
    """
    if name not in _SIZED_OPERATORS:
        return args
    is_factory = name in FACTORY_OPERATORS
    sizes_index = 0 if is_factory else 1
    sizes = args[sizes_index]
    if not isinstance(sizes, list) or not sizes or not is_concrete(sizes[0]):
        return args
    if sizes[0] <= 0 or sizes[0] % fixed_batch:
        return args
    operand_has_batch = not is_factory and not is_concrete(args[0].numel())
    if name in _RESHAPE_OPERATORS:
        derives_from_batch = operand_has_batch
    elif name == "repeat":
        derives_from_batch = not operand_has_batch and sizes[0] == fixed_batch
    else:
        derives_from_batch = sizes[0] == fixed_batch or (name == "expand" and operand_has_batch)
    if not derives_from_batch:
        return args
    new_sizes = [sizes[0] // fixed_batch * symbolic_batch, *sizes[1:]]
    return [*args[:sizes_index], new_sizes, *args[sizes_index + 1 :]]
