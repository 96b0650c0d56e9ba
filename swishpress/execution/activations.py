"""Observe the inputs and outputs of a student's dense layers."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from swishpress.execution.batches import Batch
from swishpress.execution.student import Student
from swishpress.execution.weights import DenseWeights

# A layer to which a router sends fewer of a batch's vectors is left unchanged, since its statistics are unreliable.
MIN_VECTOR_COUNT = 16

# Receives a layer's index, inputs and outputs.
ActivationObserver = Callable[[int, Tensor, Tensor], object]


def collect_activations(
    student: Student, batch: Batch, observe: ActivationObserver, *, requires_grad: bool = False
) -> list[Tensor]:
    """Run `batch`, and call `observe` at each use of a layer. Only what `observe` keeps stays in memory.

    With `requires_grad`, the result can be differentiated by each layer's outputs. Returns as `Student.run_graph`.
    """

    def apply_layer(layer_index: int, inputs: Tensor) -> Tensor:
        outputs = student.apply_layer(layer_index, inputs)
        if requires_grad:
            outputs.requires_grad_()
        observe(layer_index, inputs, outputs)
        return outputs

    return student.run_graph(batch, apply_layer)


def count_layer_vectors(student: Student, batch: Batch) -> dict[int, list[int]]:
    """Return the number of vectors that `batch` sends through each use of a layer, by layer index."""
    counts = defaultdict[int, list[int]](list)
    collect_activations(student, batch, lambda index, inputs, _: counts[index].append(math.prod(inputs.shape[:-1])))
    return counts


def count_vectors_per_row(student: Student, batch: Batch) -> int:
    """Return how many vectors one row sends through a layer, which is more than one for a sequence."""
    max_count = max(counts[0] for counts in count_layer_vectors(student, batch).values())
    return max(1, max_count // batch.padded_row_count)


def compute_max_abs(values: Tensor) -> float:
    """Return the largest magnitude, or 0 for an empty tensor, as behind a router."""
    return torch.stack(values.detach().aminmax()).abs().max().item() if values.numel() else 0


class LayerwiseExecutor:
    """Runs several batches in lockstep, one dense layer at a time, so that memory does not grow with depth.

    `layer_index` is the layer at which it is paused, or None after the last layer.
    """

    def __init__(self, student: Student, batches: Sequence[Batch]) -> None:
        self._interpreter = student.interpreter
        self._batches = batches
        self._environments = [self._interpreter.bind_inputs(batch) for batch in batches]
        self._iterators = [self._interpreter.iterate_layers(environment) for environment in self._environments]
        self._requests = [next(iterator) for iterator in self._iterators]
        self.layer_index: int | None = self._requests[0][0]

    @property
    def is_layer_shared(self) -> bool:
        """Whether the current layer is applied more than once."""
        return self.layer_index is not None and self._interpreter.layer_call_counts[self.layer_index] > 1

    def get_inputs(self) -> Tensor:
        """Return the current layer's inputs from all batches, as [vectors, width]."""
        return self._concatenate_vectors([inputs for _, inputs in self._requests])

    def get_aligned_value(self, value: ir.Value) -> Tensor | None:
        """Return the vectors of `value`, if it has been computed and has one for each of the layer's input vectors."""
        tensors = [environment[value] for environment in self._environments if value in environment]
        input_counts = [inputs.shape[:-1].numel() for _, inputs in self._requests]
        if [tensor.shape[:-1].numel() for tensor in tensors] != input_counts:
            return None
        return self._concatenate_vectors(tensors)

    def apply_layer(self, weights: DenseWeights) -> None:
        """Compute the current layer with `weights`, and run on to the next layer."""
        try:
            for index, iterator in enumerate(self._iterators):
                self._requests[index] = iterator.send(weights(self._requests[index][1]))
            self.layer_index = self._requests[0][0]
        except StopIteration:
            self.layer_index = None

    def _concatenate_vectors(self, tensors: Sequence[Tensor]) -> Tensor:
        pairs = zip(self._batches, tensors, strict=True)
        vectors = [self._interpreter.flatten_vectors(batch, tensor) for batch, tensor in pairs]
        return torch.cat(vectors) if len(vectors) > 1 else vectors[0]
