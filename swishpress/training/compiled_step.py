"""Compile a training step, to avoid Python's overhead on each of its roughly one hundred small operators.

On a CPU the step runs as an onnxruntime graph, which also releases the GIL for the steps of other threads. On a GPU it
runs as a CUDA graph. A step that cannot be compiled runs eagerly in torch.
"""

import contextlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from swishpress.api.errors import SwishpressError
from swishpress.graph.signature import Array
from swishpress.targets.sessions import open_session
from swishpress.training.onnx_tracer import UnsupportedOperatorError, trace_to_onnx

# Takes the state and one step's inputs, and returns the next state.
StepFunction = Callable[[list[Tensor], list[Tensor]], list[Tensor]]
# Takes one step's inputs, and updates the state in place.
InPlaceStep = Callable[[list[Tensor]], None]

_logger = logging.getLogger("swishpress")


@dataclass(frozen=True)
class CompilationConfig:
    # With fewer steps than this, compiling takes longer than it saves.
    min_step_count: int = 50
    # On a CPU, a larger state makes Python's overhead negligible, and tracing would hold every intermediate at once.
    max_state_elements: int = 2**22
    # Steps that run, and are discarded, before a CUDA graph is captured.
    cuda_warmup_steps: int = 3


CONFIG = CompilationConfig()


def compile_step(
    step: StepFunction, state: list[Tensor], example_inputs: list[Tensor], step_count: int
) -> tuple[list[Tensor], InPlaceStep]:
    """Return the tensors that replace `state`, and a function that runs `step` on them in place.

    `step_count` is the number of calls to expect. Inputs whose shapes differ from `example_inputs` run eagerly.
    """
    is_on_cpu = state[0].is_cpu
    if step_count < CONFIG.min_step_count or (is_on_cpu and sum(map(Tensor.numel, state)) > CONFIG.max_state_elements):
        return state, _create_eager_step(step, state)
    state = _pack_tensors(state)
    run_eagerly = _create_eager_step(step, state)
    static_inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in example_inputs]
    compile_graph = _compile_for_onnxruntime if is_on_cpu else _capture_cuda_graph
    run_compiled = compile_graph(step, state, static_inputs)
    compiled_shapes = [tensor.shape for tensor in static_inputs]

    def run_step(inputs: list[Tensor]) -> None:
        # After a mixture-of-experts router, a layer's row count varies between steps.
        if run_compiled and [tensor.shape for tensor in inputs] == compiled_shapes:
            run_compiled(inputs)
        else:
            run_eagerly(inputs)

    return state, run_step


def _create_eager_step(step: StepFunction, state: list[Tensor]) -> InPlaceStep:
    def run_eagerly(inputs: list[Tensor]) -> None:
        torch._foreach_copy_(state, step(state, inputs))

    return run_eagerly


def _pack_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Copy `tensors` into one contiguous buffer, so that a single call can copy all of them."""
    buffer = torch.cat([tensor.reshape(-1) for tensor in tensors])
    parts = buffer.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _get_packed_buffer(tensors: list[Tensor]) -> Array:
    """Return a view of the buffer that holds `tensors`, a result of `_pack_tensors`."""
    return tensors[0].as_strided([sum(map(Tensor.numel, tensors))], [1]).numpy()


def _compile_for_onnxruntime(
    step: StepFunction, state: list[Tensor], static_inputs: list[Tensor]
) -> InPlaceStep | None:
    """Return None if `step` uses an operator that the tracer or onnxruntime does not support."""
    state_count = len(state)
    try:
        file = trace_to_onnx(
            lambda tensors: step(tensors[:state_count], tensors[state_count:]), [*state, *static_inputs]
        )
        # onnxruntime lacks some operators for float64.
        session = open_session(file, torch.get_num_threads())
    except (UnsupportedOperatorError, SwishpressError):
        return None
    input_names = [value.name for value in session.get_inputs()]
    output_names = [value.name for value in session.get_outputs()]
    next_state = _pack_tensors(state)
    binding = session.io_binding()
    for name, tensor in zip(input_names[:state_count], state, strict=True):
        binding.bind_input(name, "cpu", 0, tensor.numpy().dtype, tensor.shape, tensor.data_ptr())
    for name, tensor in zip(output_names, next_state, strict=True):
        binding.bind_output(name, "cpu", 0, tensor.numpy().dtype, tensor.shape, tensor.data_ptr())
    state_buffer = _get_packed_buffer(state)
    next_state_buffer = _get_packed_buffer(next_state)

    def run_session(inputs: list[Tensor]) -> None:
        # The binding does not copy the arrays, so this list must keep them alive during the call.
        arrays = [tensor.contiguous().numpy() for tensor in inputs]
        for name, array in zip(input_names[state_count:], arrays, strict=True):
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        np.copyto(state_buffer, next_state_buffer)

    return run_session


@contextlib.contextmanager
def _forbid_cuda_sync() -> Iterator[None]:
    """Raise at exit if this thread synchronized, as a router does to count its rows. A CUDA graph cannot capture that.

    torch's debug mode is global to the process, so its "error" level would also fail a thread that writes a checkpoint.
    """
    previous_mode = torch.cuda.get_sync_debug_mode()
    synchronized_threads = set[threading.Thread]()

    def record_warning(message: Warning | str, *_: object, **__: object) -> None:
        if "called a synchronizing CUDA operation" in str(message):
            synchronized_threads.add(threading.current_thread())

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = record_warning
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    if threading.current_thread() in synchronized_threads:
        raise RuntimeError("it synchronizes with the host")


def _capture_cuda_graph(step: StepFunction, state: list[Tensor], static_inputs: list[Tensor]) -> InPlaceStep | None:
    """Return None if `step` cannot be captured. The graph reads its inputs from `static_inputs`."""
    run_eagerly = _create_eager_step(step, state)
    current_stream = torch.cuda.current_stream()
    warmup_stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    warmup_stream.wait_stream(current_stream)
    try:
        with _forbid_cuda_sync(), torch.cuda.stream(warmup_stream):
            for _ in range(CONFIG.cuda_warmup_steps):
                step(state, static_inputs)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run_eagerly(static_inputs)
    except RuntimeError as error:
        _logger.warning("The training step could not be captured as a CUDA graph, and runs eagerly: %s", error)
        return None
    finally:
        # If ending the capture fails, torch leaves its capture stream as the current stream.
        torch.cuda.set_stream(current_stream)
        current_stream.wait_stream(warmup_stream)

    def run_graph(inputs: list[Tensor]) -> None:
        torch._foreach_copy_(static_inputs, inputs)
        graph.replay()

    return run_graph
