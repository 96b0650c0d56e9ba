"""What a job's process can access, and what happens when it exceeds its memory or time."""

import os
import sys

import numpy as np
import pytest

from tests.helpers.files import write_text_files
from tests.helpers.sandbox import run_sandboxed_script
from tests.helpers.services import start_running_job

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

# Prints the name of each operation that is permitted.
ACCESS_SCRIPT = """
for name, operation in {
    "working_directory": lambda: (root / "job/file").write_text(""),
    "read": lambda: (root / "secret").read_text(),
    "write": lambda: (root / "new").write_text(""),
    "link": lambda: (root / "job/link").symlink_to(root / "secret"),
    "parent_environment": lambda: pathlib.Path(f"/proc/{os.getppid()}/environ").read_bytes(),
    "tcp": lambda: socket.socket(),
    "udp": lambda: socket.socket(type=socket.SOCK_DGRAM),
    "unix": lambda: socket.socket(socket.AF_UNIX),
}.items():
    try:
        operation()
        print(name)
    except PermissionError:
        pass
"""


@linux_only
def test_sandboxed_process_can_access_only_its_working_directory(tmp_path):
    write_text_files(tmp_path, {"job/upload": "", "secret": "secret"})
    completed = run_sandboxed_script(ACCESS_SCRIPT, tmp_path, preloaded_modules=["socket", "swishpress_worker.preload"])
    assert completed.returncode == 0, completed.stderr
    assert completed.stdout.split() == ["working_directory"]


@linux_only
def test_sandboxed_process_with_pythonpath_imports_modules_but_cannot_read_data(tmp_path):
    paths = [
        "target/namespace/module.py",
        "target/namespace-1.dist-info/RECORD",
        "checkout/package/__init__.py",
        "checkout/single.py",
        "checkout/data/jobs.db",
        "job/upload",
    ]
    write_text_files(tmp_path, dict.fromkeys(paths, ""))
    script = 'import package, single, namespace.module\n(root / "checkout/data/jobs.db").read_text()'
    entries = [str(tmp_path / "target"), str(tmp_path / "checkout"), os.environ.get("PYTHONPATH", "")]
    completed = run_sandboxed_script(
        script, tmp_path, environment=os.environ | {"PYTHONPATH": os.pathsep.join(entries)}
    )
    assert completed.stderr.endswith(f"Permission denied: '{tmp_path}/checkout/data/jobs.db'\n")


@linux_only
def test_job_environment_disables_torch_native_jit(service, slow_job_fields):
    job_id = start_running_job(service, slow_job_fields)
    environment = service.list_job_processes()[0].environ()
    service.http.delete(f"/jobs/{job_id}")
    assert environment["TORCH_DISABLE_NATIVE_JIT"] == "1"


@linux_only
def test_job_over_memory_limit_fails_without_affecting_next_job(authenticated_service, regressor, tmp_path):
    np.savez_compressed(tmp_path / "large.npz", x=np.zeros((25_000_000, 8), np.uint8))
    error = authenticated_service.run_job(model=regressor.model, dataset=tmp_path / "large.npz")["error"]
    assert error["code"] == "limit_exceeded"
    assert "ran out of memory" in error["detail"]
    assert authenticated_service.run_job(model=regressor.model, dataset=regressor.dataset)["status"] == "succeeded"


def test_job_that_hangs_has_no_secret_and_is_stopped(authenticated_service, slow_job_fields):
    job_id = start_running_job(authenticated_service, slow_job_fields | {"time_budget": 1})
    process = authenticated_service.list_job_processes()[0]
    process.suspend()
    assert not [name for name, value in process.environ().items() if "SWISHPRESS" in name or "key-of" in value]
    assert "The job was stopped after 4 s" in authenticated_service.wait_for_job(job_id)["error"]["detail"]
