"""Create onnxruntime sessions."""

import functools
from typing import Any

import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernelError

from swishpress.api.errors import Code, SwishpressError, translate_errors
from swishpress.files import ModelFile
from swishpress.memory import release_freed_memory

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"

# An execution provider's name, optionally with its options.
Provider = str | tuple[str, dict[str, Any]]


def open_session(
    file: bytes | ModelFile, threads: int, provider: Provider = CPU_PROVIDER, *, disable_memory_arena: bool = False
) -> onnxruntime.InferenceSession:
    """With `disable_memory_arena`, the session keeps no memory between calls, and is not suitable for timing."""
    file = ModelFile.from_bytes(file)
    provider_name = provider if isinstance(provider, str) else provider[0]
    _require_provider(provider_name, onnxruntime.get_available_providers())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = not disable_memory_arena
    options.enable_mem_pattern = not disable_memory_arena
    # Otherwise the threads of an idle session spin, and compete with other sessions and with torch.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Passed as raw bits, since onnxruntime does not know NumPy's bfloat16. The session copies them.
    initializers = [
        onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
            array.view(f"u{array.itemsize}"), onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        )
        for array in file.arrays.values()
    ]
    if initializers:
        options.add_external_initializers(list(file.arrays), initializers)
    create = functools.partial(onnxruntime.InferenceSession, file.skeleton, options, [provider], enable_fallback=0)
    with translate_errors(
        Code.UNSUPPORTED_MODEL, "onnxruntime cannot load the model. Export it again, at opset 17 to 23."
    ):
        try:
            session = create()
        except NoKernelError:
            # onnxruntime 1.30 fuses a float64 Swish into an operator that it implements only for float32.
            session = create(disabled_optimizers=["QuickGeluFusion"])
        finally:
            if initializers:
                release_freed_memory(collect_garbage=False)
    # Without its CUDA libraries, onnxruntime-gpu lists the provider, and silently runs on the CPU.
    _require_provider(provider_name, session.get_providers())
    return session


def _require_provider(name: str, provider_names: list[str]) -> None:
    if name not in provider_names:
        raise SwishpressError(Code.DEVICE_UNAVAILABLE, f"onnxruntime has not loaded {name}.")
