"""Infer input shapes that a file does not record, by testing which shapes the model runs on."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from swishpress.api.errors import is_out_of_memory, truncate_message
from swishpress.importers.pytorch.aten import AtenDispatcher
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.importers.pytorch.program import Program, Shape, TensorSpec
from swishpress.importers.pytorch.tolerance import is_close


@dataclass(frozen=True)
class ShapeSearchConfig:
    # Few layers have this width, so the batch axis is seldom confused with another.
    batch_size: int = 7
    # The limit on an input's width, and on the number of shape combinations that are tested.
    max_attempts: int = 4096
    # Widths are tested up to this multiple of the largest size of any stored tensor.
    max_width_factor: int = 8
    max_sequence_length: int = 64


_CONFIG = ShapeSearchConfig()


def infer_input_specs(program: Program) -> tuple[list[TensorSpec], bool]:
    """Return the input specs, and whether the model accepts other widths too, as when it reads only `x[:, :48]`."""
    search = _ShapeSearch(program)
    spec = search.find_vector_input() if program.input_count == 1 else None
    if spec is None:
        return search.find_unique_specs(), False
    unbatched_spec = TensorSpec(spec.shape[-1:], spec.dtype)
    if search.requires_unbatched_input(unbatched_spec):
        spec = unbatched_spec
    return [spec], search.can_run(spec.scale_width(2)) and search.can_run(spec.scale_width(4))


class _ShapeSearch:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._first_error = ""
        # Matrices come first, and their last axis first: a dense layer's input width is the likeliest size.
        shapes = sorted((tensor.shape for tensor in program.tensors.values()), key=lambda shape: len(shape) != 2)
        self._stored_sizes = list(dict.fromkeys(size for shape in shapes for size in reversed(shape) if size > 1))

    def can_run(self, *specs: TensorSpec) -> bool:
        try:
            outputs = self._program.compute_outputs([torch.zeros(spec.shape, dtype=spec.dtype) for spec in specs])
        except (RuntimeError, IndexError, ValueError, ArithmeticError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            self._first_error = self._first_error or truncate_message(error)
            return False
        # The output must keep the batch size. A model that reshapes wider rows into more rows is not meant for them.
        batch_shape = specs[0].shape[:-1][:1]
        output_shape = outputs[0].shape
        if batch_shape in ((), output_shape[:1]):
            return True
        # A batch of one row may be squeezed away.
        return batch_shape == (1,) and len(output_shape) <= 1

    def find_vector_input(self) -> TensorSpec | None:
        """Return the spec of a single input whose rows are vectors, or None if the model runs on no such input."""
        spec = next(filter(self.can_run, self._generate_vector_specs()), None)
        if spec is None:
            return None
        # A slice of width 1 broadcasts against a stored vector, whose length is then the slice's real width.
        for size in self._stored_sizes:
            widened_spec = spec.extend_width(size - 1)
            if not self.can_run(spec.extend_width(1)) and self.can_run(widened_spec):
                spec = widened_spec
        return spec

    def _generate_vector_specs(self) -> Iterator[TensorSpec]:
        dtype = self._program.dtype
        for batch_size, width in itertools.product((_CONFIG.batch_size, 1), self._stored_sizes):
            yield TensorSpec((batch_size, width), dtype)
        max_width = _CONFIG.max_width_factor * max(self._stored_sizes, default=1)
        widths = range(1, min(_CONFIG.max_attempts, max_width))
        # An embedding names its 'indices' argument when it is given floats.
        if "'indices'" in self._first_error:
            for length in widths[: _CONFIG.max_sequence_length]:
                yield TensorSpec((_CONFIG.batch_size, length), torch.int64)
        for batch_shape in ((_CONFIG.batch_size,), (1,), ()):
            for width in widths:
                yield TensorSpec((*batch_shape, width), dtype)

    def requires_unbatched_input(self, unbatched_spec: TensorSpec) -> bool:
        """Code such as `x[3:6] *= 2` also runs on a batch, but then it changes rows instead of columns."""
        batched_spec = TensorSpec((1, *unbatched_spec.shape), unbatched_spec.dtype)
        if not (unbatched_spec.dtype.is_floating_point and self.can_run(unbatched_spec) and self.can_run(batched_spec)):
            return False
        vector = unbatched_spec.sample_tensor(0)
        return not is_close(self._compute_flat_output(vector[None]), self._compute_flat_output(vector))

    def _compute_flat_output(self, model_input: Tensor) -> Tensor:
        # The stored tensors are cloned, so that every run starts from the same state.
        dispatcher = AtenDispatcher({name: tensor.clone() for name, tensor in self._program.tensors.items()})
        return torch.cat([output.flatten() for output in self._program.compute_outputs([model_input], dispatcher)])

    def find_unique_specs(self) -> list[TensorSpec]:
        """Return the specs of several vector inputs, or of one matrix input. Ambiguous shapes are refused."""
        row_shapes = dict.fromkeys(itertools.islice(self._generate_row_shapes(), _CONFIG.max_attempts))
        matches = list(itertools.islice(self._filter_runnable(row_shapes), 2))
        if len(matches) == 1 and not any(self.can_run(*specs) for specs in _generate_adjacent_specs(matches[0])):
            return matches[0]
        cause = "several fit" if matches else f"none that was tried fits (torch reported: {self._first_error})"
        raise create_unsupported_model_error(f"The file does not record the shapes of the model's inputs, and {cause}.")

    def _generate_row_shapes(self) -> Iterator[tuple[Shape, ...]]:
        """Yield tuples with one row shape for each input."""
        if self._program.input_count == 1:
            for size, length in itertools.product(self._stored_sizes, range(2, _CONFIG.max_sequence_length + 1)):
                yield ((length, size),)
                yield ((size, length),)
            return
        # An input may be concatenated with a layer's output, so that its width is the difference of two sizes.
        differences = (abs(first - second) for first, second in itertools.combinations(self._stored_sizes, 2))
        vector_shapes = [(width,) for width in dict.fromkeys([*self._stored_sizes, *differences])]
        yield from itertools.product(vector_shapes, repeat=self._program.input_count)

    def _filter_runnable(self, candidates: Iterable[tuple[Shape, ...]]) -> Iterator[list[TensorSpec]]:
        for row_shapes in candidates:
            specs = [TensorSpec((_CONFIG.batch_size, *shape), self._program.dtype) for shape in row_shapes]
            if self.can_run(*specs):
                yield specs


def _generate_adjacent_specs(specs: list[TensorSpec]) -> Iterator[list[TensorSpec]]:
    """Yield `specs` with one input wider by 1, both alone and with another input narrower by 1."""
    for wider_index, narrower_index in itertools.product(range(len(specs)), repeat=2):
        adjacent_specs = list(specs)
        adjacent_specs[narrower_index] = specs[narrower_index].extend_width(-1)
        adjacent_specs[wider_index] = specs[wider_index].extend_width(1)
        yield adjacent_specs
