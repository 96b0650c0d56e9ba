"""The common representation of the PyTorch formats that contain a model's architecture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from swishpress.graph.half_precision import cast_half_to_float
from swishpress.graph.limits import MAX_WEIGHT_BYTES, require_within_limit
from swishpress.importers.pytorch.aten import AtenDispatcher
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.importers.pytorch.tensors import has_float64_matrix, iter_leaves

Shape = tuple[int, ...]


@dataclass(frozen=True)
class DynamicAxis:
    """An axis after the first that the file declares dynamic. `other_length` is valid, and is not the example's."""

    name: str
    other_length: int


@dataclass(frozen=True)
class TensorSpec:
    """The shape and dtype of one input. `dynamic_axes` is keyed by the axis's index."""

    shape: Shape
    dtype: torch.dtype
    dynamic_axes: dict[int, DynamicAxis] = field(default_factory=dict)

    def replace_dynamic_lengths(self) -> "TensorSpec":
        """Return a spec in which each of `dynamic_axes` has its other length."""
        other_lengths = {index: axis.other_length for index, axis in self.dynamic_axes.items()}
        return replace(self, shape=tuple(other_lengths.get(index, length) for index, length in enumerate(self.shape)))

    def scale_width(self, factor: int) -> "TensorSpec":
        """Return a spec whose last axis is `factor` times as long."""
        return TensorSpec((*self.shape[:-1], self.shape[-1] * factor), self.dtype)

    def extend_width(self, increment: int) -> "TensorSpec":
        """Return a spec whose last axis is longer by `increment`."""
        return TensorSpec((*self.shape[:-1], self.shape[-1] + increment), self.dtype)

    def sample_tensor(self, seed: int, *, signed: bool = False) -> Tensor:
        """Floats are normal if `signed`. Otherwise they are in [0, 1), which suits logarithms, roots and indices."""
        generator = torch.Generator().manual_seed(seed)
        if not self.dtype.is_floating_point:
            return torch.randint(2, self.shape, generator=generator).to(self.dtype)
        sampler = torch.randn if signed else torch.rand
        return sampler(self.shape, generator=generator, dtype=self.dtype)


@dataclass(frozen=True)
class Program:
    """A model's stored `tensors`, and a `forward` function that runs it on `input_count` tensors."""

    tensors: dict[str, Tensor]
    forward: Callable[[AtenDispatcher, list[Tensor]], object]
    input_count: int = 1
    # The example inputs that the model was saved with. Empty if the file has none.
    input_specs: list[TensorSpec] = field(default_factory=list)
    # Whether it was recorded from one run of code whose mode cannot be verified.
    has_recorded_branches: bool = False
    # Whether clearing the operators' training flags gives its evaluation behaviour.
    can_clear_training_flags: bool = False

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of the largest matrix, since a float32 model may store its input statistics in float64."""
        matrices = sorted((tensor for tensor in self.tensors.values() if tensor.ndim == 2), key=Tensor.numel)
        return torch.float64 if has_float64_matrix(matrices[-1:]) else torch.float32

    def compute_outputs(self, inputs: Sequence[Tensor], dispatcher: AtenDispatcher | None = None) -> list[Tensor]:
        """Return the output tensors in order, flattened out of any tuples, lists and dicts."""
        dispatcher = dispatcher or AtenDispatcher(dict(self.tensors))
        dispatcher.can_clear_training_flags = self.can_clear_training_flags
        # The inputs are cloned, since a model may write to them.
        result = self.forward(dispatcher, [tensor.clone() for tensor in inputs])
        outputs = [leaf for leaf in iter_leaves(result) if leaf is not None]
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            raise create_unsupported_model_error("The model returns something other than tensors.")
        return [output.to(self.dtype) if output.is_floating_point() else output for output in outputs]


def prepare_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Detach the tensors and convert half precision to float32. Tied tensors remain one object."""
    tensors_by_id = {id(tensor): tensor for tensor in tensors.values()}
    # Checked before any copy: with zero strides, a few bytes in the file can describe a huge tensor.
    byte_count = sum(tensor.numel() * max(4, tensor.itemsize) for tensor in tensors_by_id.values())
    require_within_limit("bytes of weights", byte_count, MAX_WEIGHT_BYTES)
    prepared = {tensor_id: cast_half_to_float(tensor.detach()) for tensor_id, tensor in tensors_by_id.items()}
    return {name: prepared[id(tensor)] for name, tensor in tensors.items()}
