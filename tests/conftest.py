"""Fixtures for all test packages: trained example models, running services and the shared data directory."""

import gc
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.service import run_service
from bench.workloads import TrainedWorkload, build_swish_mlp, sample_friedman_function, train_network, write_mlp_onnx
from tests.helpers.configs import replace_config
from tests.helpers.services import WEBHOOK_SECRET
from tests.helpers.workloads import ExampleWorkload, save_npz


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, which every job runs."""
    gc.freeze()


@pytest.fixture(autouse=True)
def short_latency_measurement(monkeypatch):
    """Shorten the latency benchmark, which would otherwise dominate the run time of each small job."""
    replace_config(monkeypatch, "targets.latency", seconds_per_batch=0.01)


def train_example(directory, x, y, output_size, epochs):
    """Train an MLP on the first half of the rows. The second half serves as both test and validation rows."""
    torch.manual_seed(0)
    network = build_swish_mlp(x.shape[1], 48, 48, 48, output_size)
    half = len(x) // 2
    train_network(network, x[:half], y[:half], epochs, learning_rate=2e-2)
    return ExampleWorkload.from_workload(
        TrainedWorkload(network, x[:half], y[:half], x[half:], y[half:], x[half:], y[half:]), directory
    )


@pytest.fixture(scope="session")
def regressor(tmp_path_factory):
    return train_example(tmp_path_factory.mktemp("regressor"), *sample_friedman_function(6000, noise_std=0.02), 1, 60)


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    x, y = sample_friedman_function(6000, noise_std=0.02)
    return train_example(tmp_path_factory.mktemp("classifier"), x, np.digitize(y, np.quantile(y, [0.3, 0.7])), 3, 40)


@pytest.fixture(scope="session")
def rare_classifier(tmp_path_factory):
    """A binary classifier for which 1% of the rows are positive."""
    x, y = sample_friedman_function(40_000, noise_std=0.01)
    return train_example(tmp_path_factory.mktemp("rare"), x, (y > np.quantile(y, 0.99)).astype(np.int64), 2, 12)


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    base_directory = tmp_path_factory.getbasetemp()
    with (
        (base_directory / "service.log").open("w") as log_file,
        run_service(base_directory / "service", log_file, max_upload_bytes=20_000_000) as running_service,
    ):
        yield running_service


@pytest.fixture(scope="session")
def authenticated_service(tmp_path_factory):
    """A service with API keys, webhooks and low limits. Its default client authenticates as the owner `ada`."""
    settings = {
        "api_keys": "ada:key-of-ada,bob:key-of-bob",
        "webhook_hosts": "127.0.0.1",
        "webhook_secret": WEBHOOK_SECRET,
        "max_queued_jobs": 2,
        "max_time_budget": 300,
        "keep_uploads_seconds": 1,
        "job_memory_bytes": 600_000_000,
        "grace_seconds": 3,
    }
    with run_service(tmp_path_factory.getbasetemp() / "authenticated_service", **settings) as running_service:
        yield running_service


@pytest.fixture(scope="session")
def slow_job_fields(tmp_path_factory):
    """The form fields of a search on an untrained model, which runs until `time_budget` expires."""
    directory = tmp_path_factory.mktemp("slow")
    torch.manual_seed(0)
    model = write_mlp_onnx(build_swish_mlp(64, 256, 256, 256, 64), directory / "model.onnx")
    dataset = save_npz(directory, x=np.random.default_rng(0).normal(0, 9, (4000, 64)).astype(np.float32))
    return {"model": model, "dataset": dataset, "goal": "smallest", "tolerance": 0.3, "time_budget": 60}


@pytest.fixture(scope="session")
def shared_directory():
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("needs the external data sets and model files, in a directory named shared beside the checkout")
    return directory
