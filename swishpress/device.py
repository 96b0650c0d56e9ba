"""Select a job's torch device, and override the caller's torch settings for the duration of the job."""

import contextlib
import logging
import re
from collections.abc import Iterator

import torch

from swishpress.api.errors import Code, SwishpressError
from swishpress.api.options import Options

_logger = logging.getLogger("swishpress")


def select_device(options: Options) -> torch.device:
    if options.device != "cpu" and torch.cuda.is_available() and _has_kernels_for_gpu():
        return torch.device("cuda", torch.cuda.current_device())
    if options.device == "cuda":
        raise SwishpressError(
            Code.DEVICE_UNAVAILABLE, "device=cuda was requested, but no GPU is available. Use device=auto."
        )
    return torch.device("cpu")


def _has_kernels_for_gpu() -> bool:
    """`torch.cuda.is_available` is also true for a GPU that is older than every architecture in torch's build."""
    major, minor = torch.cuda.get_device_capability()
    min_architecture = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    if 10 * major + minor < min_architecture:
        _logger.warning("The GPU is not used: it is sm_%d%d, and torch needs sm_%d.", major, minor, min_architecture)
        return False
    return True


@contextlib.contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Enable gradients, and disable autocast and TF32, under which torch's outputs would differ from onnxruntime's."""
    matmul_backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous_precisions = [backend.fp32_precision for backend in matmul_backends]
    try:
        for backend in matmul_backends:
            backend.fp32_precision = "ieee"
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, precision in zip(matmul_backends, previous_precisions, strict=True):
            backend.fp32_precision = precision
