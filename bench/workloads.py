"""Swish MLPs trained on public data sets, for the benchmarks and the end-to-end tests."""

import csv
import gzip
import itertools
import logging
import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.parser
import torch
from torch import nn

from swishpress.graph.signature import Array

CACHE_DIRECTORY = Path(__file__).parent / ".models"
_BATCH_SIZE = 256


@dataclass(frozen=True)
class Workload:
    """A data set and an MLP shape.

    `dataset_path` is relative to the data directory, and a table's last column is the label. None selects Friedman's
    test function.
    """

    name: str
    dataset_path: str | None
    depth: int
    width: int
    is_classification: bool
    epochs: int = 60


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("adult-2x540", "uci/adult.csv.gz", 2, 540, is_classification=True, epochs=8),
        Workload("bike-4x60", "uci/bike_sharing.csv.gz", 4, 60, is_classification=False),
        Workload("bike-4x256", "uci/bike_sharing.csv.gz", 4, 256, is_classification=False),
        Workload("letter-3x384", "bench/letter.csv.gz", 3, 384, is_classification=True),
        Workload("california-4x256", "bench/california_housing.csv.gz", 4, 256, is_classification=False),
        Workload("rice-3x48", "uci/rice.csv.gz", 3, 48, is_classification=True),
        Workload("mnist-3x512", "bench/mnist.npz", 3, 512, is_classification=True, epochs=15),
        Workload("smooth-4x128", None, 4, 128, is_classification=False),
        Workload("letter-4x1024", "bench/letter.csv.gz", 4, 1024, is_classification=True, epochs=50),
    )
}
# The workloads on which data-aware factorization is compared with truncated SVD.
FACTORIZATION_WORKLOADS = ("adult-2x540", "bike-4x60", "bike-4x256", "letter-3x384", "california-4x256")


class SplitIndices(NamedTuple):
    train: Array
    validation: Array
    test: Array


def split_indices(row_indices: Array) -> SplitIndices:
    """Use the first fifth of `row_indices` for testing, the second for validation, and the rest for training."""
    row_count = len(row_indices)
    test_indices, validation_indices, train_indices = np.split(row_indices, [row_count // 5, 2 * row_count // 5])
    return SplitIndices(train_indices, validation_indices, test_indices)


@dataclass(frozen=True)
class TrainedWorkload:
    """A network with its training rows (`x`, `y`), test rows and validation rows.

    A tool may use the validation rows to select a model. No tool receives the test rows. If the workload has no
    labels, each label array contains the network's own outputs.
    """

    network: nn.Sequential
    x: Array
    y: Array
    test_x: Array
    test_y: Array
    validation_x: Array
    validation_y: Array
    has_labels: bool = True

    @staticmethod
    def from_splits(
        network: nn.Sequential, x: Array, y: Array, splits: SplitIndices, *, has_labels: bool = True
    ) -> "TrainedWorkload":
        return TrainedWorkload(
            network,
            x=x[splits.train],
            y=y[splits.train],
            test_x=x[splits.test],
            test_y=y[splits.test],
            validation_x=x[splits.validation],
            validation_y=y[splits.validation],
            has_labels=has_labels,
        )

    def get_labels(self, y: Array) -> Array | None:
        return y if self.has_labels else None

    def save_files(self, directory: Path) -> tuple[Path, Path]:
        """Write model.onnx and the training rows, and return their paths. Also write the validation rows."""
        for file_name, x, y in (("data.npz", self.x, self.y), ("spare.npz", self.validation_x, self.validation_y)):
            arrays = {"x": x, "y": y} if self.has_labels else {"x": x}
            np.savez(directory / file_name, allow_pickle=False, **arrays)
        model_path = export_network(
            self.network, self.x[:2], directory / "model.onnx", input_names=["x"], output_names=["y"]
        )
        return model_path, directory / "data.npz"


def read_table(path: Path, *, is_classification: bool, missing_marker: str = "") -> tuple[Array, Array]:
    """Read a gzipped CSV file as features and labels. Features and regression labels are scaled to [0, 1].

    Text columns are one-hot encoded, with no column for `missing_marker`.
    """
    with gzip.open(path, "rt") as stream:
        *feature_columns, label_column = (np.array(column[1:]) for column in zip(*csv.reader(stream), strict=True))

    def encode_column(column: Array) -> Array:
        try:
            values = column.astype(float)[:, None]
        except ValueError:
            values = (column[:, None] == np.setdiff1d(column, [missing_marker])).astype(float)
        scaled_values: Array = (values - values.min(0)) / np.ptp(values, axis=0)
        return scaled_values.astype(np.float32)

    y = np.unique(label_column, return_inverse=True)[1] if is_classification else encode_column(label_column)[:, 0]
    return np.hstack([encode_column(column) for column in feature_columns]), y


def sample_friedman_function(row_count: int, seed: int = 0, noise_std: float = 0.0) -> tuple[Array, Array]:
    """Sample Friedman's first test function (1991), scaled to about [0, 1]. It uses five of the eight inputs."""
    rng = np.random.default_rng(seed)
    x = rng.random((row_count, 8), np.float32)
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    return x, (y / 30 + rng.normal(0, noise_std, row_count)).astype(np.float32)


def build_swish_mlp(*widths: int) -> nn.Sequential:
    modules: list[nn.Module] = []
    for input_size, output_size in itertools.pairwise(widths):
        modules += [nn.Linear(input_size, output_size), nn.SiLU()]
    return nn.Sequential(*modules[:-1])


def train_network(network: nn.Module, x: Array, y: Array, epochs: int, learning_rate: float = 3e-3) -> None:
    """Train `network` in place, with Adam and a one-cycle learning rate schedule."""
    inputs = torch.from_numpy(x)
    labels = torch.from_numpy(y)
    is_regression = labels.is_floating_point()
    max_gradient_norm = 0.1 if is_regression else 1
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    step_count = epochs * math.ceil(len(x) / _BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, total_steps=step_count, cycle_momentum=False
    )
    for _ in range(epochs):
        for row_indices in torch.randperm(len(x)).split(_BATCH_SIZE):
            outputs = network(inputs[row_indices])
            if is_regression:
                loss = nn.functional.mse_loss(outputs, labels[row_indices].reshape(outputs.shape))
            else:
                loss = nn.functional.cross_entropy(outputs, labels[row_indices])
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), max_gradient_norm)
            optimizer.step()
            scheduler.step()
    network.eval()


def _load_dataset(workload: Workload, data_directory: Path) -> tuple[Array, Array]:
    if workload.dataset_path is None:
        return sample_friedman_function(30_000, noise_std=0.005)
    path = data_directory / workload.dataset_path
    if path.suffix == ".npz":
        with np.load(path) as images:
            return images["X"].astype(np.float32) / 255, images["y"].astype(np.int64)
    return read_table(path, is_classification=workload.is_classification)


def load_trained_workload(
    workload: Workload, data_directory: Path, cache_directory: Path = CACHE_DIRECTORY
) -> TrainedWorkload:
    """Load the workload's rows and its network. The network is trained on first use, then cached."""
    x, y = _load_dataset(workload, data_directory)
    splits = split_indices(np.random.default_rng(0).permutation(len(x)))
    torch.manual_seed(0)
    output_size = int(y.max()) + 1 if workload.is_classification else 1
    network = build_swish_mlp(x.shape[1], *[workload.width] * workload.depth, output_size)
    weights_path = cache_directory / f"{workload.name}.pt"
    if weights_path.exists():
        network.load_state_dict(torch.load(weights_path))
    else:
        train_network(
            network, x[splits.train], y[splits.train], workload.epochs, learning_rate=min(0.02, 1 / workload.width)
        )
        cache_directory.mkdir(exist_ok=True)
        torch.save(network.state_dict(), weights_path)
    return TrainedWorkload.from_splits(network.eval(), x, y, splits)


def export_network(network: nn.Module, example_input: Array, path: Path, **export_options: Any) -> Path:
    """Call `torch.onnx.export`. Unless `export_options` override it, the batch is dynamic and weights are inline."""
    export_options = {"dynamic_shapes": ({0: "batch"},), "external_data": False, **export_options}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network.eval(), (torch.from_numpy(example_input),), path, verbose=False, **export_options)
    return path


def write_mlp_onnx(network: nn.Sequential, path: Path, output_operator: str = "") -> Path:
    """Write a Swish MLP as Gemm, Sigmoid and Mul nodes, optionally followed by one unary ONNX operator.

    This is much faster than `torch.onnx.export`.
    """
    layers = [layer for layer in network if isinstance(layer, nn.Linear)]
    nodes = []
    initializers = {}
    input_name = "x"
    for index, layer in enumerate(layers):
        initializers[f"w{index}"] = layer.weight.detach().numpy()
        initializers[f"b{index}"] = layer.bias.detach().numpy()
        gemm = f"Gemm<transB=1>({input_name}, w{index}, b{index})"
        if layer is not layers[-1]:
            nodes += [f"z{index} = {gemm}", f"s{index} = Sigmoid(z{index})", f"h{index} = Mul(z{index}, s{index})"]
        elif output_operator:
            nodes += [f"z{index} = {gemm}", f"y = {output_operator}(z{index})"]
        else:
            nodes.append(f"y = {gemm}")
        input_name = f"h{index}"
    signature = f"(float[batch,{layers[0].in_features}] x) => (float[batch,{layers[-1].out_features}] y)"
    return write_onnx_graph(path, signature, nodes, initializers)


def write_onnx_graph(
    path: Path, signature: str, nodes: list[str], initializers: dict[str, Any], opset: int = 17, ir_version: int = 8
) -> Path:
    """Write an ONNX model whose `signature` and `nodes` are in ONNX's textual syntax."""
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "com.microsoft": 1]>'
    body = "\n".join(nodes)
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")
    for name, values in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    onnx.save(model, path)
    return path
