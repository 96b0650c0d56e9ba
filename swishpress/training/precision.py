"""Reduced precision for the steps of a large student on a GPU. Everything else in a job runs in full precision."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from swishpress.execution.batches import Batch
from swishpress.execution.interpreter import LayerFunction
from swishpress.execution.student import Student
from swishpress.planning import TrainingMode


@contextlib.contextmanager
def use_training_precision(mode: TrainingMode) -> Iterator[None]:
    """The TF32 setting is global to the process, which runs one trial at a time on a GPU."""
    if not mode.uses_tf32:
        yield
        return
    backend = torch.backends.cuda.matmul
    previous_precision = backend.fp32_precision
    backend.fp32_precision = "tf32"
    try:
        yield
    finally:
        backend.fp32_precision = previous_precision


def run_forward_pass(student: Student, batch: Batch, apply_layer: LayerFunction, mode: TrainingMode) -> list[Tensor]:
    """As `student(batch, apply_layer)`. Each layer's result is widened, so the residual stream stays in float32."""
    interpreter = student.interpreter
    run_graph = interpreter.run_graph_in_segments if mode.recomputes_activations else interpreter.run_graph
    autocast: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if mode.uses_bfloat16:
        # A CUDA graph cannot capture autocast's cache of converted weights.
        autocast = torch.autocast(student.device.type, torch.bfloat16, cache_enabled=False)
    with autocast:
        outputs = run_graph(batch, lambda index, inputs: _widen_bfloat16(apply_layer(index, inputs)))
    return interpreter.flatten_outputs(batch, list(map(_widen_bfloat16, outputs)))


def _widen_bfloat16(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
