"""Build the Dockerfile's targets, and run a job on the `api` and `worker` images with real Redis, PostgreSQL and S3.

Usage: python -m bench.images docker|buildah BASE_IMAGE. The containers use the host's network, which requires Linux.
"""

import contextlib
import json
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.cluster import Cluster, find_free_ports, run_cluster
from bench.harness import compute_output_distance, predict_outputs
from bench.service import create_http_client, to_environment_variables, wait_until
from bench.workloads import build_swish_mlp, sample_friedman_function, write_mlp_onnx
from swishpress import Client

TARGETS = ("api", "worker", "worker-gpu")


def _capture_output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def build_image(engine: str, base_image: str, target: str) -> None:
    command = [engine, "build", f"--build-arg=BASE={base_image}", f"--target={target}", f"--tag=swishpress-{target}"]
    if engine == "buildah":
        # buildah's default format, OCI, does not support HEALTHCHECK.
        command.append("--format=docker")
    subprocess.run([*command, str(Path(__file__).parents[1])], check=True)


@contextlib.contextmanager
def run_container(engine: str, cluster: Cluster, target: str, *extra_arguments: str) -> Iterator[None]:
    """Run the image's default command with `extra_arguments`, as the image's default user."""
    image = f"swishpress-{target}"
    flags = [f"--env={name}={value}" for name, value in to_environment_variables(cluster.settings).items()]
    with contextlib.ExitStack() as stack:
        if engine == "docker":
            config = json.loads(_capture_output("docker", "image", "inspect", image))[0]["Config"]
            command = ["docker", "run", "--rm", "--init", "--network=host", *flags, image]
        else:
            config = json.loads(_capture_output("buildah", "inspect", "--type=image", image))["Docker"]["config"]
            container = _capture_output("buildah", "from", "--pull-never", image)
            stack.callback(_capture_output, "buildah", "rm", container)
            command = ["buildah", "run", "--network=host", *flags, container, "--"]
        process = cluster.spawn_process(target, [*command, *config["Cmd"], *extra_arguments])
        stack.callback(process.stop_process, signal.SIGTERM)
        yield


def run_smoke_test(engine: str) -> str:
    """Run one job on the built images, and return its report's summary."""
    (port,) = find_free_ports(1)
    url = f"http://127.0.0.1:{port}"
    x, _ = sample_friedman_function(2000)
    with (
        run_cluster() as running_cluster,
        run_container(engine, running_cluster, "api", "--host=127.0.0.1", f"--port={port}"),
        run_container(engine, running_cluster, "worker"),
        create_http_client(url) as http,
        Client(url) as client,
    ):
        wait_until(lambda: http.get("/readyz").is_success)
        model_path = write_mlp_onnx(build_swish_mlp(8, 48, 48, 48, 1), running_cluster.directory / "model.onnx")
        job = client.wait(client.submit(model_path, x, tolerance=0.05), timeout=300)
        result_path = client.download(job, running_cluster.directory / "result.onnx")
        assert (
            compute_output_distance(
                predict_outputs(result_path.read_bytes(), x), predict_outputs(model_path.read_bytes(), x)
            )
            < 0.1
        )
        # The api image installs only some dependencies, so check that every HTML page still renders.
        for path in ("/", "/docs", f"/jobs/{job.id}/report.html"):
            http.get(path).raise_for_status()
    assert job.report is not None
    return job.report.summary


def main(engine: str, base_image: str) -> None:
    for target in TARGETS:
        build_image(engine, base_image, target)
    print(run_smoke_test(engine))


if __name__ == "__main__":
    main(*sys.argv[1:])
