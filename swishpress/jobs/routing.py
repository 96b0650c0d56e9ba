"""Route each job to the workers that have its device.

A job's device names its queue. A worker's device is `cpu`, `cuda` or `CUDA_SERVING`.
"""

from collections.abc import Iterable

from swishpress.api.errors import Code
from swishpress.api.options import Options
from swishpress.jobs.job import Failure

# A GPU together with onnxruntime's CUDA provider. The `device` columns hold 8 characters.
CUDA_SERVING = "cuda-ort"
GPU_DEVICES = ("cuda", CUDA_SERVING)
JOB_DEVICES = ("auto", "cpu", *GPU_DEVICES)
# The job devices that each worker device serves.
SERVED_DEVICES = {
    "cpu": ["cpu", "auto"],
    "cuda": ["cuda", "auto", "cpu"],
    CUDA_SERVING: [CUDA_SERVING, "cuda", "auto", "cpu"],
}
_FAILURE_DETAILS = {
    "cuda": "device=cuda was requested, but no worker has a GPU. Use device=auto.",
    CUDA_SERVING: "serving_device=cuda was requested, but no worker has a GPU and onnxruntime's CUDA provider. "
    "Start one from the worker-gpu image, or use serving_device=cpu.",
}


def get_job_device(options: Options) -> str:
    return CUDA_SERVING if options.serving_device == "cuda" else options.device


def find_unserved_devices(worker_devices: Iterable[str]) -> dict[str, Failure]:
    """Return each job device that needs a GPU and that none of `worker_devices` serves, with its jobs' failure."""
    served_devices = {device for worker_device in worker_devices for device in SERVED_DEVICES[worker_device]}
    return {
        device: Failure(code=Code.DEVICE_UNAVAILABLE, detail=detail)
        for device, detail in _FAILURE_DETAILS.items()
        if device not in served_devices
    }
