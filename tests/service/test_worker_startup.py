"""What a worker logs when it starts, and the environment that it gives to jobs."""

import os
import sys

import pytest

from bench.service import run_service
from tests.helpers.sandbox import skip_without_landlock
from tests.helpers.services import start_running_job, wait_for_exit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

# Imported at start by every process of the service: an architecture with no seccomp filter, and no Landlock.
UNSUPPORTED_KERNEL_MODULE = """
import platform, py_landlock
def raise_error(self):
    raise py_landlock.LandlockError("disabled by the test")
py_landlock.Landlock.apply = raise_error
platform.machine = lambda: "riscv64"
"""
SECRET_VARIABLES = {"PGPASSWORD": "secret", "AWS_SECRET_ACCESS_KEY": "secret", "NVIDIA_API_KEY": "secret"}


@pytest.fixture(scope="module")
def unsandboxed_service(tmp_path_factory):
    """The service and the path of its log."""
    directory = tmp_path_factory.mktemp("unsandboxed")
    (directory / "sitecustomize.py").write_text(UNSUPPORTED_KERNEL_MODULE)
    python_path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    with (
        (directory / "log").open("w") as log,
        run_service(directory / "data", log, PYTHONPATH=python_path, **SECRET_VARIABLES) as service,
    ):
        yield service, directory / "log"


def test_worker_without_landlock_or_seccomp_logs_both(unsandboxed_service):
    _, log_path = unsandboxed_service
    assert "Jobs run without Landlock" in log_path.read_text()
    assert "Jobs run without seccomp" in log_path.read_text()


def test_worker_with_sandbox_logs_no_warning(service, tmp_path_factory):
    skip_without_landlock()
    assert "Jobs run without" not in (tmp_path_factory.getbasetemp() / "service.log").read_text()


def test_job_environment_before_and_after_forkserver_restart_has_no_secret(unsandboxed_service, slow_job_fields):
    service, _ = unsandboxed_service
    for _ in range(2):
        job_id = start_running_job(service, slow_job_fields)
        (job_process,) = service.list_job_processes()
        forkserver = job_process.parent()
        assert SECRET_VARIABLES.keys() <= forkserver.parent().environ().keys()
        assert not SECRET_VARIABLES.keys() & job_process.environ().keys()
        service.http.delete(f"/jobs/{job_id}")
        assert not wait_for_exit([job_process], 30)
        forkserver.kill()
        assert not wait_for_exit([forkserver], 30)
