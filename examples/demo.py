"""`make demo`: train a small Swish MLP, compress it on a local service, and print the report."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from bench.service import run_service
from bench.workloads import build_swish_mlp, export_network, sample_friedman_function, train_network
from swishpress import Report
from swishpress.reporting.text import format_comparison

OUTPUT_DIRECTORY = Path("demo-output")


def create_example_files(directory: Path) -> tuple[Path, Path]:
    """Train a model, write it and its dataset to `directory`, and return the paths of model.onnx and data.csv."""
    x, y = sample_friedman_function(8000, noise_std=0.02)
    torch.manual_seed(0)
    network = build_swish_mlp(8, 256, 256, 256, 256, 1)
    train_network(network, x, y, epochs=20)
    # The exporter's optimizer can change a model's outputs: it drops small constants such as `+ 1e-9`.
    model_path = export_network(network, x[:2], directory / "model.onnx", optimize=False)
    dataset_path = directory / "data.csv"
    header = ",".join([*(f"x{number}" for number in range(1, 9)), "y"])
    np.savetxt(dataset_path, np.column_stack([x, y]), "%.6f", ",", header=header, comments="")
    return model_path, dataset_path


def main() -> None:
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    result_path = OUTPUT_DIRECTORY / "compressed.onnx"
    print("Training a 4 x 256 Swish MLP on a smooth function ...")
    model_path, dataset_path = create_example_files(OUTPUT_DIRECTORY)
    print("Starting the service, and submitting the model and its dataset ...")
    with tempfile.TemporaryDirectory() as data_dir, run_service(Path(data_dir)) as service:
        job = service.run_job(model=model_path, dataset=dataset_path)
        if job["error"]:
            raise SystemExit(job["error"]["detail"])
        result_path.write_bytes(service.download_model(job))
    (OUTPUT_DIRECTORY / "report.json").write_text(json.dumps(job["report"], indent=1))
    print(f"\n{format_comparison(Report(**job['report']))}\n\nThe compressed model is {result_path}")


if __name__ == "__main__":
    main()
