"""A worker that should have a GPU, and cannot use one, exits before it is ready."""

import os
import subprocess
import sys

import pytest
import torch

from swishpress.jobs.backend import Backend
from swishpress.jobs.settings import Settings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="needs Linux, and no GPU"),
]

# Imported at start by every process of the worker: torch lists a GPU, on which no kernel runs.
BROKEN_GPU_MODULE = """
import sys, types
if "forkserver" in " ".join(sys.orig_argv):
    import torch
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid="broken")
"""


@pytest.mark.parametrize(
    ("site_module", "requires_gpu", "expected_message"),
    [
        ("", "1", "SWISHPRESS_REQUIRE_GPU is set, but torch finds no GPU"),
        (BROKEN_GPU_MODULE, "0", "GPU 0 cannot run a kernel in a job's sandbox"),
    ],
    ids=["missing", "broken"],
)
def test_worker_without_usable_gpu_exits_unregistered(tmp_path, site_module, requires_gpu, expected_message):
    (tmp_path / "sitecustomize.py").write_text(site_module)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])),
        "SWISHPRESS_DATA_DIR": str(tmp_path / "data"),
        "SWISHPRESS_BROKER_URL": f"redis+socket://{tmp_path}/unused.sock",
        "SWISHPRESS_REQUIRE_GPU": requires_gpu,
    }
    command = [sys.executable, "-m", "swishpress_worker"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    assert expected_message in result.stderr
    backend = Backend(Settings(data_dir=tmp_path / "data"))
    worker_devices = backend.worker_registry.list_recent_devices()
    backend.database.engine.dispose()
    assert not worker_devices
