"""A model's input signature, and how dataset rows are split into the batches that it accepts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from swishpress.api.errors import Code, SwishpressError, format_names
from swishpress.graph.attention import find_caches, get_input_shape
from swishpress.graph.branches import BranchId, MergedDecoder, find_merged_decoder
from swishpress.graph.sequences import SequenceLayout

Array = NDArray[Any]
# One array per input name, with the rows on axis 0.
Inputs = dict[str, Array]
# A shape in which None is a dynamic axis.
_Shape = list[int | None]

# Inputs that a tokenizer may omit. `Signature.build_feed` then generates them.
OPTIONAL_INPUT_NAMES = ("attention_mask", "token_type_ids", "position_ids")


@dataclass(frozen=True)
class InputSpec:
    """One input of a model.

    Attributes:
        row_shape: The shape without the batch axis. None is a dynamic axis.
        batch_axis: 1 for a recurrent state. None for a scalar, and in a model that takes a single row.
    """

    name: str
    dtype: np.dtype[Any]
    row_shape: tuple[int | None, ...]
    batch_axis: int | None = 0

    @property
    def size(self) -> int:
        """The number of elements per row, with each dynamic axis counted as length 1."""
        return math.prod(length or 1 for length in self.row_shape)


@dataclass(frozen=True)
class Signature:
    """How a model is called.

    Attributes:
        inputs: The inputs that the dataset provides.
        fixed_batch_size: The number of rows that every call must have. None for a dynamic batch axis.
        relaxed_batch_size: The file's fixed batch size, if the job runs the graph with a dynamic batch axis instead.
        caches: Key and value caches, which are fed empty.
        generated_inputs: Those of `OPTIONAL_INPUT_NAMES` that are derived from the tokens.
        skipped_branches: The branches that cannot be computed from a feed of `build_feed`.
    """

    inputs: tuple[InputSpec, ...]
    fixed_batch_size: int | None
    relaxed_batch_size: int | None = None
    caches: tuple[InputSpec, ...] = ()
    generated_inputs: tuple[InputSpec, ...] = ()
    sequences: SequenceLayout = field(default_factory=SequenceLayout)
    rows_per_call: int = 1024
    merged_decoder: MergedDecoder | None = None
    skipped_branches: tuple[BranchId, ...] = ()

    @property
    def has_batch_axis(self) -> bool:
        return any(spec.batch_axis is not None for spec in self.inputs)

    @property
    def with_dynamic_batch(self) -> "Signature":
        return replace(self, fixed_batch_size=None, relaxed_batch_size=self.fixed_batch_size)

    @property
    def as_served(self) -> "Signature":
        """The signature with the batch size that the file declares."""
        return replace(self, fixed_batch_size=self.fixed_batch_size or self.relaxed_batch_size, relaxed_batch_size=None)

    @property
    def untrimmed(self) -> "Signature":
        """The signature that feeds sequences with all of their padding."""
        return replace(self, sequences=replace(self.sequences, trimmed_inputs=()))

    def get_served_batch_size(self, requested_size: int) -> int:
        return self.as_served.fixed_batch_size or requested_size

    def iter_call_indices(self, row_count: int, max_batch_size: int) -> Iterator[Array | slice]:
        """Yield the row indices of each call. The last batch of a fixed size is padded with the first rows."""
        batch_size = self.fixed_batch_size or max_batch_size
        for start in range(0, row_count, batch_size):
            stop = start + batch_size
            if self.fixed_batch_size and stop > row_count:
                yield np.arange(start, stop) % row_count
            else:
                yield slice(start, stop)

    def iter_feeds(self, inputs: Inputs, max_batch_size: int) -> Iterator[Inputs]:
        for indices in self.iter_call_indices(count_rows(inputs), max_batch_size):
            yield self.build_feed(select_rows(inputs, indices))

    def build_feed(self, rows: Inputs) -> Inputs:
        """Convert `rows` to the input feed of one onnxruntime call."""
        feed = dict(rows)
        if self.sequences.trimmed_inputs:
            length = max(2, self.sequences.compute_row_lengths(rows).max())
            feed |= {name: np.ascontiguousarray(rows[name][:, :length]) for name in self.sequences.trimmed_inputs}
        for spec in self.generated_inputs:
            feed[spec.name] = _generate_input(spec.name, feed).astype(spec.dtype)
        for spec in self.inputs:
            if spec.batch_axis is None:
                feed[spec.name] = np.array(feed[spec.name][0], order="C")
            elif spec.batch_axis == 1:
                feed[spec.name] = np.array(feed[spec.name].swapaxes(0, 1), order="C")
        for cache in self.caches:
            empty_shape = [length or 0 for length in cache.row_shape]
            feed[cache.name] = np.zeros([count_rows(rows), *empty_shape], cache.dtype)
        if self.merged_decoder:
            feed[self.merged_decoder.switch_input] = np.zeros(self.merged_decoder.switch_shape, bool)
        return feed

    def is_recurrent_state(self, shape: Sequence[int], row_count: int) -> bool:
        """Return whether `shape` is that of a recurrent state, which has its rows on axis 1."""
        if len(shape) == 3 and shape[0] != row_count and shape[1] == row_count:
            return True
        state_shapes = (spec.row_shape for spec in self.inputs if spec.batch_axis == 1)
        return any(tuple(shape) == (layer_count, row_count, width) for layer_count, width in state_shapes)


def count_rows(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))


def select_rows(inputs: Inputs, indices: Array | slice) -> Inputs:
    return {name: values[indices] for name, values in inputs.items()}


def concatenate_rows(first: Inputs, second: Inputs | None) -> Inputs:
    return first if second is None else {name: np.concatenate([first[name], second[name]]) for name in first}


def infer_signature(model: ir.Model) -> Signature:
    """Read the signature from the graph's inputs. Raises `SwishpressError` if they cannot be fed by rows."""
    decoder = find_merged_decoder(model.graph)
    switch_input = decoder.switch_input if decoder else None
    values = [value for value in model.graph.inputs if not value.is_initializer() and value.name != switch_input]
    caches = find_caches(model.graph)
    for value in values:
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            raise SwishpressError(
                Code.UNSUPPORTED_MODEL,
                f"The input {format_names([value.name])} is not a tensor with a declared shape. "
                "Export the model with tensor inputs whose first axis is the batch.",
            )
    if not values:
        raise SwishpressError(Code.UNSUPPORTED_MODEL, "The model has no inputs. Export it with an example input.")
    shapes = {value: get_input_shape(value) for value in values}
    batch_axes = _infer_batch_axes(shapes)

    def create_spec(value: ir.Value) -> InputSpec:
        assert value.dtype is not None
        row_shape = tuple(length for axis, length in enumerate(shapes[value]) if axis != batch_axes[value])
        return InputSpec(str(value.name), value.dtype.numpy(), row_shape, batch_axes[value])

    # A model without a batch axis takes one row per call.
    batch_sizes = {shapes[value][axis] for value, axis in batch_axes.items() if axis is not None} or {1}
    fixed_batch_sizes = batch_sizes - {None}
    if len(fixed_batch_sizes) > 1:
        raise SwishpressError(
            Code.UNSUPPORTED_MODEL,
            f"The inputs {format_names(value.name for value in values)} differ in the size of their first axis. "
            "Export the model with the batch first in each input.",
        )
    inputs = tuple(create_spec(value) for value in values if value not in caches)
    return Signature(
        inputs,
        next(iter(fixed_batch_sizes), None),
        caches=tuple(map(create_spec, caches)),
        merged_decoder=decoder,
        skipped_branches=(decoder.cached_branch,) if decoder else (),
    )


def _generate_input(name: str, feed: Inputs) -> Array:
    """Compute the input `name`, one of `OPTIONAL_INPUT_NAMES`. Without an attention mask, no token is padding."""
    token_shape = next(iter(feed.values())).shape[:2]
    mask = feed.get("attention_mask", np.ones(token_shape, int))
    if name == "token_type_ids":
        return np.zeros_like(mask)
    if name == "position_ids":
        return (mask.cumsum(1) - 1).clip(0)
    return mask


def _infer_batch_axes(shapes: dict[ir.Value, _Shape]) -> dict[ir.Value, int | None]:
    array_shapes = {value: shape for value, shape in shapes.items() if shape}
    # An export from one sample, such as torch.randn(12), has no batch axis.
    if all(_is_fixed_float_vector(value, shape) for value, shape in array_shapes.items()):
        return dict.fromkeys(shapes)
    # An input of rank 3 may be a recurrent state, [layers, batch, width], so prefer another one for the batch size.
    reference_shapes = [shape for shape in array_shapes.values() if len(shape) != 3] or list(array_shapes.values())
    batch_size = reference_shapes[0][0]
    batch_axes: dict[ir.Value, int | None] = dict.fromkeys(shapes)
    for value, shape in array_shapes.items():
        is_state = len(shape) == 3 and shape[1] == batch_size and shape[0] not in (None, batch_size)
        batch_axes[value] = 1 if is_state else 0
    return batch_axes


def _is_fixed_float_vector(value: ir.Value, shape: _Shape) -> bool:
    return len(shape) == 1 and shape[0] is not None and value.dtype is not None and value.dtype.is_floating_point()
