"""The `swishpress` command against a running service."""

import json
import os
import pty
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.helpers.cli import run_cli, run_compress
from tests.helpers.workloads import save_npz


def get_latest_job_options(service):
    return service.http.get("/jobs").json()["items"][0]["options"]


@pytest.mark.parametrize(("flags", "expected"), [([], None), (["--trust-labels"], True)])
def test_compress_boolean_flag_is_in_job_options_only_when_set(service, regressor, tmp_path, flags, expected):
    assert run_compress(regressor, tmp_path / "out.onnx", "--url", service.url, *flags).exit_code == 0
    assert get_latest_job_options(service).get("trust_labels") == expected


@pytest.mark.parametrize("is_remote", [False, True])
def test_compress_exit_code_identifies_each_outcome(regressor, classifier, service, tmp_path, is_remote):
    output_path = tmp_path / "out.onnx"
    small_dataset = save_npz(tmp_path, x=classifier.x[:100], y=classifier.y[:100])
    url_flags = ["--url", service.url] if is_remote else []

    def run_job(model, dataset, *flags):
        """Return the exit code, the error code, and whether a model was written."""
        result = run_cli("compress", model, "--dataset", dataset, "-o", output_path, "--json", *url_flags, *flags)
        error = json.loads(result.stdout)["error"]
        return result.exit_code, error["code"] if error else None, output_path.exists()

    infeasible_flags = ["--rank-ratio", 0.03, "--time-budget", 0.2]
    assert run_job(regressor.dataset, regressor.dataset) == (3, "invalid_model", False)
    assert run_job(regressor.model, tmp_path / "absent") == (3, "invalid_dataset", False)
    assert run_job(regressor.model, regressor.dataset, *infeasible_flags) == (4, "tolerance_not_met", False)
    assert run_job(classifier.model, small_dataset, "--strict") == (5, None, False)
    assert run_job(classifier.model, small_dataset) == (0, None, True)


def test_jobs_list_with_unreachable_service_exits_with_6():
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}"
        assert run_cli("jobs", "list", "--url", url).exit_code == 6


def test_jobs_subcommands_list_show_download_and_cancel(service, regressor, slow_job_fields, tmp_path, monkeypatch):
    monkeypatch.setenv("SWISHPRESS_URL", service.url)
    job = service.run_job(model=regressor.model, dataset=regressor.dataset, metadata='{"from": "cli"}')
    matching_jobs = json.loads(run_cli("jobs", "list", "--metadata", "from=cli", "--json").stdout)
    assert [match["id"] for match in matching_jobs] == [job["id"]]
    assert job["id"] in run_cli("jobs", "list").output
    assert job["report"]["summary"] in run_cli("jobs", "show", job["id"]).output
    assert run_cli("jobs", "download", job["id"], "-o", tmp_path / "out.onnx").exit_code == 0
    assert (tmp_path / "out.onnx").read_bytes() == service.download_model(job)
    assert "cancelled" in run_cli("jobs", "cancel", service.post_job(**slow_job_fields).json()["id"]).output


def test_compress_on_terminal_draws_progress_bar(service, regressor, tmp_path):
    controller_fd, terminal_fd = pty.openpty()
    command = [sys.executable, "-m", "swishpress", "compress", regressor.model, "--dataset", regressor.dataset]
    command += ["-o", tmp_path / "out.onnx", "--url", service.url]
    subprocess.run(command, stderr=terminal_fd, stdout=subprocess.DEVNULL, check=True)
    assert b"100%  done" in os.read(controller_fd, 2**16)
    os.close(terminal_fd)
    os.close(controller_fd)


def test_worker_check_succeeds_only_with_live_worker(service, tmp_path_factory, tmp_path):
    def run_health_check(data_directory):
        command = [sys.executable, "-m", "swishpress", "worker", "--check"]
        environment = os.environ | {"SWISHPRESS_DATA_DIR": str(data_directory)}
        return subprocess.run(command, env=environment, capture_output=True).returncode

    assert run_health_check(tmp_path_factory.getbasetemp() / "service") == 0
    assert run_health_check(tmp_path) == 1


def test_compress_with_list_and_limit_flags_sends_them_unchanged(service, regressor, tmp_path):
    features = ["a, b", '["c"]', "[kg]", *"defgh"]
    dataset_path = tmp_path / "rows.csv"
    output_path = tmp_path / "out.onnx"
    frame = pd.DataFrame(regressor.x, columns=features).assign(tier=np.arange(3000) % 2, y=regressor.y)
    frame.iloc[:, ::-1].to_csv(dataset_path, index=False)
    flags = ["--features", json.dumps(features[:2]), "--features", "[kg]", "--features", json.dumps(features[3:])]
    flags += ["--goal", "closest", "--max-bytes", 9000, "--int8", "false", "--step-budget", 0, "--segment", "tier"]
    flags += ["--limit", "mae=0.01", "--limit", "p99_error=0.1", "--url", service.url]

    result = run_cli("compress", regressor.model, "--dataset", dataset_path, "-o", output_path, *flags)

    assert result.exit_code == 0, result.output
    assert "tier = 1" in result.output
    assert output_path.stat().st_size <= 9000
    expected = {
        "features": features,
        "limits": {"mae": 0.01, "p99_error": 0.1},
        "segment": ["tier"],
        "tolerance": None,
        "int8": False,
        "step_budget": 0,
        "max_bytes": 9000,
    }
    assert expected.items() <= get_latest_job_options(service).items()


def test_post_with_cli_limit_syntax_asks_for_json(service, regressor):
    response = service.post_job(model=regressor.model, dataset=regressor.dataset, limits="mae=1")
    assert "limits: send a JSON object" in response.text
