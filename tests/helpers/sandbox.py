"""Run Python code in a subprocess under a job's sandbox."""

import subprocess
import sys

import pytest

# `root` is the script's argument, and `root / "job"` is the job's working directory.
_SANDBOX_PRELUDE = """
import os, pathlib, sys
from swishpress import Options
from swishpress_worker.messages import JobRequest
from swishpress_worker.sandbox import apply_sandbox
root = pathlib.Path(sys.argv[1])
resources = {"cpus": list(os.sched_getaffinity(0)), "thread_count": 1, "gpu_index": None, "memory_limit_bytes": None}
apply_sandbox(JobRequest(working_directory=root / "job", uploads=[], options=Options(), **resources))
"""


def skip_without_landlock():
    py_landlock = pytest.importorskip("py_landlock")
    try:
        py_landlock.get_abi_version()
    except py_landlock.LandlockError:
        pytest.skip("this kernel has no Landlock")


def run_sandboxed_script(script, root, *, preloaded_modules=(), environment=None):
    """Run `script`, which can use the variable `root`. `preloaded_modules` are imported before the sandbox applies."""
    skip_without_landlock()
    imports = "".join(f"import {module}\n" for module in preloaded_modules)
    command = [sys.executable, "-c", imports + _SANDBOX_PRELUDE + script, root]
    return subprocess.run(command, env=environment, capture_output=True, text=True)
