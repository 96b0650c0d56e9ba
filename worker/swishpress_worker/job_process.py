"""The worker's handle to a job's process, which is forked from a server that has imported torch but never run it."""

import contextlib
import logging
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import click

from swishpress.progress import Progress
from swishpress_worker.environment import limit_spawned_environment
from swishpress_worker.messages import MESSAGE_ADAPTER, SUSPEND_SIGNAL, JobRequest, JobResult
from swishpress_worker.sandbox import list_gpu_device_files, probe_sandbox

_CONTEXT = multiprocessing.get_context("forkserver")
_MAX_MESSAGE_BYTES = 2**26
_SUSPEND_TIMEOUT_SECONDS = 60
_SUSPEND_POLL_SECONDS = 0.1
_logger = logging.getLogger("swishpress.worker")


class JobProcessDiedError(Exception):
    pass


class GpuUnavailableError(click.ClickException):
    """Stops the worker before its first heartbeat, so that it is never ready."""


@dataclass(frozen=True)
class GpuInventory:
    """`uuids` is in CUDA's device order. `has_cuda_provider` says that onnxruntime runs on each of them."""

    uuids: list[str]
    has_cuda_provider: bool


def start_forkserver() -> None:
    """Start the forkserver and wait for its imports. Log any missing sandbox mechanism."""
    limit_spawned_environment()
    _CONTEXT.set_forkserver_preload(["swishpress_worker.preload"])
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        for warning in pool.submit(probe_sandbox).result():
            _logger.warning(warning)


def probe_gpus(memory_limit_bytes: int | None) -> GpuInventory:
    """Run kernels on each GPU in a job's sandbox. Raise `GpuUnavailableError` if torch's fail."""
    uuids = _call_gpu_probe("list_gpu_uuids")
    if not uuids and list_gpu_device_files():
        _logger.warning("There are GPU device files, but torch finds no GPU. Check the NVIDIA driver's version.")
    has_cuda_provider = True
    for index in range(len(uuids)):
        try:
            with tempfile.TemporaryDirectory() as directory:
                provider_error = _call_gpu_probe("run_sandboxed_kernels", index, Path(directory), memory_limit_bytes)
        except Exception as error:
            raise GpuUnavailableError(
                f"GPU {index} cannot run a kernel in a job's sandbox: {error}\n"
                "To run this worker without it, leave it out of CUDA_VISIBLE_DEVICES."
            ) from error
        if provider_error:
            _logger.warning("This worker takes no job with serving_device=cuda. %s", provider_error)
            has_cuda_provider = False
    return GpuInventory(uuids, has_cuda_provider)


def _call_gpu_probe(function_name: str, *arguments: object) -> Any:
    """Call a function of `gpu_probe` in a new process, in which CUDA has not been initialized."""
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(_run_gpu_probe, function_name, *arguments).result()


def _run_gpu_probe(function_name: str, *arguments: object) -> Any:
    # Imported here, so that the worker itself never loads torch.
    from swishpress_worker import gpu_probe

    return getattr(gpu_probe, function_name)(*arguments)


def _run_child(request: JobRequest, pipe: Connection) -> None:
    # Imported here, so that the worker itself never loads torch.
    from swishpress_worker.job_runner import handle_request

    handle_request(request, pipe)


class JobProcess:
    """A context manager that kills the process on exit."""

    def __init__(self, request: JobRequest) -> None:
        self._pipe, child_pipe = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_run_child, args=(request, child_pipe), daemon=True)
        self._checkpoint_path = request.checkpoint_path
        self._finish_sent = False
        with child_pipe:
            self._process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self._pipe.close()

    def request_finish(self) -> None:
        """Tell the job to end its search. If the process has died, `receive_message` reports it."""
        if not self._finish_sent:
            self._finish_sent = True
            with contextlib.suppress(OSError):
                self._pipe.send_bytes(b"finish")

    def suspend_search(self) -> None:
        """Tell the job to write a checkpoint, and wait until it has done so or has exited."""
        previous_mtime_ns = self._get_checkpoint_mtime_ns()
        deadline = time.monotonic() + _SUSPEND_TIMEOUT_SECONDS
        if self._process.is_alive() and self._process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, SUSPEND_SIGNAL)
        while time.monotonic() < deadline and self._get_checkpoint_mtime_ns() == previous_mtime_ns:
            self._process.join(_SUSPEND_POLL_SECONDS)
            if not self._process.is_alive():
                return

    def _get_checkpoint_mtime_ns(self) -> int | None:
        try:
            return self._checkpoint_path.stat().st_mtime_ns
        except FileNotFoundError:
            return None

    def receive_message(self, timeout: float) -> Progress | JobResult | None:
        """Return the next message, or None after `timeout` seconds."""
        try:
            if not self._pipe.poll(timeout):
                return None
            return MESSAGE_ADAPTER.validate_json(self._pipe.recv_bytes(_MAX_MESSAGE_BYTES))
        except (EOFError, OSError):
            self._process.join(1)
            raise JobProcessDiedError(f"its process died with status {self._process.exitcode}") from None
