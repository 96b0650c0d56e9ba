"""Check a worker's GPUs when it starts. These functions run in child processes, since the worker never loads torch."""

import os
from pathlib import Path

import torch

from swishpress.api.errors import SwishpressError
from swishpress.api.options import Options
from swishpress.targets.cuda import CudaTarget
from swishpress_worker.messages import JobRequest
from swishpress_worker.sandbox import apply_sandbox


def list_gpu_uuids() -> list[str]:
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(gpu_count)]


def run_sandboxed_kernels(gpu_index: int, working_directory: Path, memory_limit_bytes: int | None) -> str | None:
    """Raise if a job could not train on the GPU. Return why onnxruntime cannot use it, or None if it can."""
    request = JobRequest(
        working_directory=working_directory,
        uploads=[],
        options=Options(),
        cpus=sorted(os.sched_getaffinity(0)),
        thread_count=1,
        gpu_index=gpu_index,
        memory_limit_bytes=memory_limit_bytes,
    )
    apply_sandbox(request)
    # One kernel each of torch, cuBLAS and cuSOLVER, whose libraries are loaded separately.
    identity = torch.eye(8, device=torch.device("cuda", gpu_index))
    torch.linalg.eigvalsh(identity @ identity).cpu()
    try:
        CudaTarget(device_index=gpu_index).require_provider()
    except SwishpressError as error:
        return error.detail
    return None
