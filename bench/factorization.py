"""Compare truncated SVD with data-aware factorization, by output error at a third of the hidden width, untrained.

Usage: python -m bench.factorization DATA
"""

import sys
import tempfile
from pathlib import Path

import torch

import swishpress
from bench.harness import compute_geometric_mean, compute_output_distance, predict_outputs
from bench.plain_script import factorize_with_svd
from bench.workloads import FACTORIZATION_WORKLOADS, WORKLOADS, TrainedWorkload, load_trained_workload
from swishpress.reporting.text import format_table


def measure_factorization_errors(workload: TrainedWorkload, directory: Path) -> tuple[float, float]:
    """Return the output distances from the original on the test rows: truncated SVD's, then Swishpress's."""
    model_path, dataset_path = workload.save_files(directory)
    # With this `time_budget`, the job delivers the factorization without fine-tuning.
    result = swishpress.compress(model_path, dataset_path, rank_ratio=1 / 3, tolerance=10, time_budget=1e-9)
    assert result.report.candidates[0].tuning.steps == 0
    original_outputs = predict_outputs(model_path.read_bytes(), workload.test_x)
    with torch.no_grad():
        svd_outputs = factorize_with_svd(workload.network.state_dict())(torch.from_numpy(workload.test_x)).numpy()
    svd_error = compute_output_distance(svd_outputs, original_outputs)
    data_aware_error = compute_output_distance(predict_outputs(result.model, workload.test_x), original_outputs)
    return svd_error, data_aware_error


def main(data_directory: Path) -> None:
    table_rows: list[list[object]] = []
    ratios = []
    with tempfile.TemporaryDirectory() as temporary_path:
        for name in FACTORIZATION_WORKLOADS:
            workload = load_trained_workload(WORKLOADS[name], data_directory)
            svd_error, data_aware_error = measure_factorization_errors(workload, Path(temporary_path))
            ratios.append(svd_error / data_aware_error)
            table_rows.append([name, svd_error, data_aware_error, ratios[-1]])
    table_rows.append(["geometric mean", "", "", compute_geometric_mean(ratios)])
    print(format_table(["model", "truncated SVD", "data-aware", "ratio"], table_rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
