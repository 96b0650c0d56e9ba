"""The overhead of the Python client and the CLI over curl, with datasets of 1 MB and 500 MB."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.default_job import benchmark_runners
from bench.service import Service, run_service
from bench.workloads import build_swish_mlp, write_mlp_onnx
from swishpress import Client
from swishpress.reporting.text import format_table

_COLUMN_COUNT = 256
_ROW_BYTES = 4 * _COLUMN_COUNT
_CLI_COMMAND = (sys.executable, "-m", "swishpress")


def _capture_output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def create_job_runners(service: Service, client: Client, model: Path, dataset: Path) -> dict[str, Callable[[], bytes]]:
    """Return one function per interface. Each runs the same job and returns the compressed model."""
    output_path = model.with_name("out.onnx")

    def run_with_curl() -> bytes:
        request = ("-F", f"model=@{model}", "-F", f"dataset=@{dataset}", "-F", "tolerance=1", "-H", "Prefer: wait=300")
        print_location = ("-o", "/dev/null", "-w", "%header{location}")
        location = _capture_output("curl", "-sf", *request, *print_location, f"{service.url}/compress")
        _capture_output("curl", "-sf", "-o", output_path, f"{service.url}{location}/model")
        return output_path.read_bytes()

    def run_with_client() -> bytes:
        job = client.wait(client.submit(model, dataset, tolerance=1))
        return client.download(job, output_path).read_bytes()

    def run_with_cli() -> bytes:
        flags = ("--dataset", dataset, "--tolerance=1", "-o", output_path, "--url", service.url)
        _capture_output(*_CLI_COMMAND, "compress", model, *flags)
        return output_path.read_bytes()

    return {"curl": run_with_curl, "client": run_with_client, "command": run_with_cli}


def main() -> None:
    rows = []
    with (
        tempfile.TemporaryDirectory() as directory,
        run_service(Path(directory) / "service") as service,
        Client(service.url) as client,
    ):
        model_path = write_mlp_onnx(build_swish_mlp(_COLUMN_COUNT, 96, 96, 1), Path(directory) / "model.onnx")
        dataset_path = Path(directory) / "data.npy"
        runners = create_job_runners(service, client, model_path, dataset_path)
        for megabytes in (1, 500):
            row_count = megabytes * 10**6 // _ROW_BYTES
            np.save(dataset_path, np.random.default_rng(0).random((row_count, _COLUMN_COUNT), np.float32))
            median_seconds, models = benchmark_runners(runners, 3)
            assert len(set(models.values())) == 1
            rows.append([f"{megabytes} MB", *median_seconds.values()])
    help_seconds, _ = benchmark_runners({"help": lambda: subprocess.check_output([*_CLI_COMMAND, "--help"])}, 5)
    print(format_table(["dataset", *(f"{interface} s" for interface in runners)], rows))
    print(f"--help: {help_seconds['help']:.2f} s")


if __name__ == "__main__":
    main()
