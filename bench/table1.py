"""Reproduce the paper's Table 1, with a third column for the classical network after a default Swishpress job.

Usage: python -m bench.table1 DATA [--search NAME,NAME,...]. --search runs the paper's grid search on those data sets.
"""

import argparse
import itertools
import math
import multiprocessing
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

import swishpress
from bench.harness import compute_rms, predict_outputs
from bench.workloads import read_table
from swishpress.api.report import Hyperparameters
from swishpress.execution.student import Student
from swishpress.export.writer import export_student
from swishpress.graph.loading import analyze_model
from swishpress.graph.signature import Array
from swishpress.importers.pytorch.graph_builder import GraphBuilder
from swishpress.importers.pytorch.operations import add_operation
from swishpress.reporting.text import format_table
from swishpress.training.loss import TrainingBatch
from swishpress.training.objective import TrainingSet
from swishpress.training.trainer import train_students


class PaperSetup(NamedTuple):
    is_classification: bool
    depth: int
    width: int | None


class CompressionOutcome(NamedTuple):
    model: bytes
    # The reduction factor in multiplications, then the speedups at batch sizes 1 and 1024.
    gains: list[float]
    error_code: str | None = None


DATASETS = {
    "iris": PaperSetup(True, 4, 20),
    # The width is illegible in the paper, so it always comes from the grid search.
    "rice": PaperSetup(True, 2, None),
    "bank_marketing": PaperSetup(True, 2, 188),
    "adult": PaperSetup(True, 2, 540),
    "real_estate": PaperSetup(False, 4, 30),
    "abalone": PaperSetup(False, 3, 50),
    "wine_quality": PaperSetup(False, 4, 78),
    "bike_sharing": PaperSetup(False, 4, 60),
}
_FOLD_COUNT = 10
_BATCH_SIZE = 256
_STEP_COUNTS = (60, 180, 540, 1620)
_HYPERPARAMETERS = Hyperparameters(rate=0.1, decay=0.01, jitter=0, trust=1)


def _compute_loss(batch: TrainingBatch, outputs: list[Tensor], _label_weight: float = 1) -> Tensor:
    """Return the cross-entropy for one-hot targets, or the mean squared error for a single target column."""
    ((targets,),) = batch.targets
    if targets.shape[1] > 1:
        return -(outputs[0].log_softmax(1) * targets).sum(1).mean()
    return (outputs[0] - targets).square().mean()


def initialize_network(widths: list[int], rank: int | None) -> Student:
    """Create a random Swish MLP. If `rank` is set, each hidden-to-hidden layer is factorized at that rank."""
    generator = torch.Generator().manual_seed(0)
    tracer = GraphBuilder([])
    x = tracer.get_input()
    for layer_index, (input_size, output_size) in enumerate(itertools.pairwise(widths)):
        if layer_index > 0:
            x = add_operation(tracer, "silu", x)
        if rank and 0 < layer_index < len(widths) - 2:
            x = add_operation(tracer, "linear", x, torch.randn(rank, input_size, generator=generator) / input_size**0.5)
            input_size = rank
        weight = torch.randn(output_size, input_size, generator=generator) / input_size**0.5
        x = add_operation(tracer, "linear", x, weight, torch.zeros(output_size))
    return Student.from_model(analyze_model(tracer.build_model(x)), torch.device("cpu"))


def train_from_scratch(x: Array, y: Array, widths: list[int], rank: int | None) -> bytes:
    """Train with each of `_STEP_COUNTS` until the validation loss improves by less than 1%, and return the best model.

    The validation rows are the first tenth of `x`.
    """
    initial_network = initialize_network(widths, rank)
    validation_count = len(x) // 10
    is_classification = y.dtype.kind != "f"
    rng = np.random.default_rng(0)

    def create_batch(row_indices: Array) -> TrainingBatch:
        labels = torch.from_numpy(y[row_indices])
        targets = torch.eye(widths[-1])[labels] if is_classification else labels[:, None]
        return TrainingBatch(initial_network.build_batch({"input": x[row_indices]}), [[targets]])

    def sample_batch(_seed: int) -> TrainingBatch:
        return create_batch(rng.integers(validation_count, len(x), _BATCH_SIZE))

    training_set = TrainingSet(sample_batch, range(2**20), _compute_loss, is_classification, _BATCH_SIZE // 4)
    validation_batch = create_batch(np.arange(validation_count))
    best_network = initial_network
    best_loss = math.inf
    for step_count in _STEP_COUNTS:
        (network,), _ = train_students(
            [initial_network], training_set, _HYPERPARAMETERS, step_count, np.random.default_rng(0)
        )
        loss = _compute_loss(validation_batch, network(validation_batch.inputs)).item()
        has_improved = loss < 0.99 * best_loss
        if loss < best_loss:
            best_network = network
            best_loss = loss
        if not has_improved:
            break
    return bytes(export_student(best_network))


def _load_dataset(name: str, data_directory: Path) -> tuple[Array, Array]:
    path = data_directory / f"uci/{name}.csv.gz"
    return read_table(path, is_classification=DATASETS[name].is_classification, missing_marker="unknown")


def _configure_torch() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


def _split_folds(row_count: int, *, shuffle: bool = True) -> list[tuple[Array, Array]]:
    """Return each fold's training and test indices. The training indices are shuffled regardless of `shuffle`."""
    permutation = np.random.default_rng(0).permutation(row_count)
    test_folds = np.array_split(permutation if shuffle else np.arange(row_count), _FOLD_COUNT)
    return [(permutation[~np.isin(permutation, test_indices)], test_indices) for test_indices in test_folds]


def _score_model(model: bytes, x: Array, y: Array) -> float:
    """Return the RMSE for regression, or the accuracy in percent for classification."""
    outputs = predict_outputs(model, x)
    return compute_rms(outputs[:, 0] - y) if y.dtype.kind == "f" else 100 * float((outputs.argmax(1) == y).mean())


def _get_layer_widths(x: Array, y: Array, depth: int, width: int) -> list[int]:
    output_size = 1 if y.dtype.kind == "f" else int(y.max()) + 1
    return [x.shape[1], *[width] * depth, output_size]


def score_classical_network(
    name: str, data_directory: Path, depth: int, width: int, shuffle: bool = True
) -> list[float]:
    """Return the classical network's score on each fold."""
    x, y = _load_dataset(name, data_directory)
    widths = _get_layer_widths(x, y, depth, width)
    scores = []
    for train_indices, test_indices in _split_folds(len(x), shuffle=shuffle):
        model = train_from_scratch(x[train_indices], y[train_indices], widths, None)
        scores.append(_score_model(model, x[test_indices], y[test_indices]))
    return scores


def _run_default_job(model: bytes, x: Array, y: Array) -> CompressionOutcome:
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory) / "model.onnx"
        model_path.write_bytes(model)
        try:
            result = swishpress.compress(model_path, (x, y))
        except swishpress.SwishpressError as error:
            # After a failed job, a pipeline would keep the classical network, so the fold scores that network.
            return CompressionOutcome(model, [1, 1, 1], error.code.value)
    report = result.report
    speedups = [latency.speedup or 1 for latency in report.compressed.latency[::2]]
    reduction = report.multiplication_ratio
    return CompressionOutcome(result.model, [reduction, *speedups])


def _compute_paired_t(classical_scores: Array, other_scores: Array) -> float:
    if (other_scores == classical_scores).all():
        return 0.0
    return float(stats.ttest_rel(classical_scores, other_scores).statistic)


def compare_networks(name: str, data_directory: Path, depth: int, width: int) -> list[object]:
    """Cross-validate the classical, low-rank and compressed networks, and return the data set's table row."""
    x, y = _load_dataset(name, data_directory)
    widths = _get_layer_widths(x, y, depth, width)
    fold_scores = []
    outcomes = []
    for train_indices, test_indices in _split_folds(len(x)):
        classical_model = train_from_scratch(x[train_indices], y[train_indices], widths, None)
        low_rank_model = train_from_scratch(x[train_indices], y[train_indices], widths, width // 3)
        outcome = _run_default_job(classical_model, x[train_indices], y[train_indices])
        outcomes.append(outcome)
        models = (classical_model, low_rank_model, outcome.model)
        fold_scores.append([_score_model(model, x[test_indices], y[test_indices]) for model in models])
    classical_scores, low_rank_scores, compressed_scores = np.array(fold_scores).T
    decimals = 1 if DATASETS[name].is_classification else 4

    def format_scores(scores: Array) -> str:
        return f"{scores.mean():.{decimals}f} ± {scores.std():.{decimals}f}"

    return [
        name,
        f"{depth} x {width}",
        format_scores(classical_scores),
        format_scores(low_rank_scores),
        _compute_paired_t(classical_scores, low_rank_scores),
        format_scores(compressed_scores),
        _compute_paired_t(classical_scores, compressed_scores),
        *np.median([outcome.gains for outcome in outcomes], 0).tolist(),
        " ".join(outcome.error_code for outcome in outcomes if outcome.error_code) or "none",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--search", default="iris,rice,real_estate,abalone")
    arguments = parser.parse_args()
    data_directory = arguments.data
    searched_names = {*filter(None, arguments.search.split(",")), "rice"}
    shapes = {name: (setup.depth, setup.width) for name, setup in DATASETS.items()}
    with multiprocessing.get_context("spawn").Pool(2, _configure_torch) as pool:
        for name in sorted(searched_names):
            feature_count = _load_dataset(name, data_directory)[0].shape[1]
            grid = [(depth, factor * feature_count) for depth in (2, 3, 4) for factor in (4, 5, 6)]
            grid_scores = pool.starmap(score_classical_network, [(name, data_directory, *shape) for shape in grid], 1)
            mean_scores = np.mean(grid_scores, axis=1)
            shapes[name] = grid[int(mean_scores.argmax() if DATASETS[name].is_classification else mean_scores.argmin())]
        unshuffled_result = pool.apply_async(
            score_classical_network, ("bank_marketing", data_directory, *shapes["bank_marketing"], False)
        )
        # Schedule the widest networks first, so that the two processes finish at about the same time.
        names = sorted(DATASETS, key=lambda name: -(shapes[name][1] or 0))
        rows = pool.starmap(compare_networks, [(name, data_directory, *shapes[name]) for name in names], 1)
        unshuffled_scores = unshuffled_result.get()
    row_by_name = dict(zip(names, rows, strict=True))
    header = ["set", "shape", "classical", "low-rank", "t", "Swishpress", "t"]
    header += ["x fewer", "x faster at 1", "at 1024", "failed folds"]
    print(format_table(header, [row_by_name[name] for name in DATASETS]))
    print(
        "bank_marketing, classical, folds in file order: "
        f"{np.mean(unshuffled_scores):.1f} ± {np.std(unshuffled_scores):.1f}"
    )


if __name__ == "__main__":
    main()
