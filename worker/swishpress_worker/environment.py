"""Keep secrets out of the environment of job processes, while the worker keeps its own.

The worker needs its environment for as long as it runs: libpq reads `PG*`, and OpenSSL reads `SSL_CERT_FILE`, at every
new connection.
"""

import multiprocessing.util
import os
import re
from collections.abc import Sequence
from typing import Any

_ALLOWED_VARIABLE = re.compile(
    r"PATH|HOME|USER|LANG|TZ|TMPDIR|PYTHON\w+|(LC|LD|DYLD|CUDA|OMP|MKL|OPENBLAS|ORT|PYTORCH)_\w+"
    r"|NVIDIA_(VISIBLE_DEVICES|TF32_OVERRIDE)|SWISHPRESS_MAX_FILE_BYTES"
)


def build_job_environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if _ALLOWED_VARIABLE.fullmatch(name)}
    # On CUDA, torch would compile some matrix products with Triton, and the sandbox does not allow a compiler.
    environment["TORCH_DISABLE_NATIVE_JIT"] = "1"
    return environment


def limit_spawned_environment() -> None:
    """Make `multiprocessing` start the forkserver, and so every job, with only `build_job_environment()`.

    `multiprocessing` has no parameter for this, and restarts a dead forkserver at any time. Swapping `os.environ`
    around that call would race with threads that are connecting, so its spawn function is wrapped instead.
    """
    spawn = multiprocessing.util.spawnv_passfds
    assignments = [f"{name}={value}" for name, value in build_job_environment().items()]

    def spawn_restricted(path: bytes, args: Sequence[Any], passfds: Sequence[int]) -> int:
        return spawn(b"/usr/bin/env", ["env", "-i", *assignments, *args], passfds)

    multiprocessing.util.spawnv_passfds = spawn_restricted
