"""Turn dataset rows into the tensors that the torch interpreter starts from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swishpress.execution.runner import OnnxRunner
from swishpress.graph.constants import as_tensor
from swishpress.graph.dependencies import find_row_dependent_values
from swishpress.graph.model import ModelGraph
from swishpress.graph.serialization import extract_subgraph
from swishpress.graph.signature import Inputs, count_rows


@dataclass(frozen=True)
class Batch:
    """The interpreter's inputs, by value name.

    If the model has a fixed batch size, each row-dependent value is stacked over the calls, and `padded_row_count`
    counts the rows that fill the last call too.
    """

    values: dict[str, Tensor]
    row_count: int
    padded_row_count: int


class BatchBuilder:
    """Computes `values` of the original model, in onnxruntime where they are not graph inputs.

    All students of one teacher share its builder, so that they accept the same batches.
    """

    def __init__(
        self, model: ModelGraph, values: Sequence[ir.Value], device: torch.device, host_values: Collection[ir.Value]
    ) -> None:
        self._signature = model.signature
        self._values = values
        self._device = device
        self._host_values = host_values
        self._row_dependent = find_row_dependent_values(model.onnx.graph)
        computed_values = [value for value in values if not value.is_graph_input()]
        self._runner = create_subgraph_runner(model, computed_values) if computed_values else None
        self.value_names = {str(value.name) for value in values}

    def build_batch(self, inputs: Inputs) -> Batch:
        count = count_rows(inputs)
        return self.build_batch_from_feeds(list(self._signature.iter_feeds(inputs, count)), count)

    def build_batch_from_feeds(self, feeds: list[Inputs], count: int) -> Batch:
        """`feeds` are the inputs of consecutive onnxruntime calls, which hold `count` rows besides any padding."""
        if runner := self._runner:
            feeds = [feed | dict(zip(runner.names, runner.run_feed(feed), strict=True)) for feed in feeds]
        padded_count = len(feeds) * (self._signature.fixed_batch_size or count)
        return Batch({str(value.name): self.stack_calls(feeds, value) for value in self._values}, count, padded_count)

    def stack_calls(self, calls: list[Inputs], value: ir.Value) -> Tensor:
        """Return `value` in the interpreter's layout, from its array in each onnxruntime call."""
        name = str(value.name)
        is_stacked = self._signature.fixed_batch_size is not None and value in self._row_dependent
        tensor = as_tensor(np.stack([call[name] for call in calls]) if is_stacked else calls[0][name])
        return tensor if value in self._host_values else tensor.to(self._device)

    def close(self) -> None:
        """Free the session's copy of a large embedding, until the next batch is built."""
        if self._runner:
            self._runner.close()


def create_subgraph_runner(model: ModelGraph, values: Sequence[ir.Value]) -> OnnxRunner:
    """Return a runner that computes only `values` of a model that was read from a file."""
    return OnnxRunner(extract_subgraph(model.onnx, values), model.signature, [str(value.name) for value in values])
