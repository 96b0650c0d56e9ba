"""Simulated data distributions that make a wrong verdict likely, each with a trained model and unlimited test rows."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit

from bench.workloads import CACHE_DIRECTORY, build_swish_mlp, sample_friedman_function, train_network, write_mlp_onnx
from swishpress.graph.signature import Array

# Takes a row count and a generator, and returns inputs and labels.
RowSampler = Callable[[int, np.random.Generator], tuple[Array, Array]]
# The number of consecutive rows in each group of the grouped scenario.
GROUP_SIZE = 40
# The index of the 0/1 input column that marks the small segment.
SEGMENT_COLUMN = 9


def sample_smooth_regression(row_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    return sample_friedman_function(row_count, int(rng.integers(2**32)), noise_std=0.02)


def sample_three_classes(row_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    x, y = sample_smooth_regression(row_count, rng)
    return x, np.digitize(y, [0.4, 0.55])


def _compute_noiseless_target(x: Array) -> Array:
    return np.asarray(np.tanh(x[:, 0] * x[:, 1]) + np.log1p(np.square(x[:, 2])) / 2 + x[:, 3] / 3)


def sample_heavy_tails(row_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The inputs and the label noise follow Student's t, with 4 and 5 degrees of freedom."""
    x = rng.standard_t(4, (row_count, 6)).astype(np.float32)
    return x, (_compute_noiseless_target(x) + 0.2 * rng.standard_t(5, row_count)).astype(np.float32)


def sample_grouped_rows(row_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Three columns are constant within each group. In 1 group of 30, the first is shifted by 4 standard deviations."""
    group_features = rng.normal(size=(row_count // GROUP_SIZE, 3))
    is_outlier_group = rng.random(len(group_features)) < 1 / 30
    group_features[is_outlier_group, 0] += 4
    row_features = rng.normal(size=(row_count, 3))
    x = np.hstack([group_features.repeat(GROUP_SIZE, 0), row_features])[:, [0, 3, 1, 4, 2, 5]].astype(np.float32)
    return x, (_compute_noiseless_target(x) + 0.2 * rng.normal(size=row_count)).astype(np.float32)


def _sample_logistic_rows(
    row_count: int, rng: np.random.Generator, intercept: float, segment_effect: float
) -> tuple[Array, Array]:
    x = rng.normal(size=(row_count, 10)).astype(np.float32)
    x[:, SEGMENT_COLUMN] = rng.random(row_count) < 0.01
    logits = intercept + 1.3 * x[:, 0] - x[:, 1] + 0.6 * x[:, 2] * x[:, 3]
    logits += segment_effect * x[:, SEGMENT_COLUMN] * (1 + 2 * x[:, 5] - 1.3 * x[:, 0])
    return x, (rng.random(row_count) < expit(logits)).astype(np.int64)


def sample_rare_class(row_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """About 1% of the rows are positive."""
    return _sample_logistic_rows(row_count, rng, intercept=-6, segment_effect=0)


def sample_small_segment(row_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """In a segment of 1% of the rows, the label depends on different features."""
    return _sample_logistic_rows(row_count, rng, intercept=-4, segment_effect=1)


def sample_log_rate(row_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The label is the logarithm of a rate that spans five orders of magnitude."""
    x, y = sample_friedman_function(row_count, int(rng.integers(2**32)))
    return x, 14 * (y - 0.5)


@dataclass(frozen=True)
class Scenario:
    """A distribution, and the number of rows that each job receives.

    `output_operator` is an ONNX operator that is applied to the model's last layer, or "" for none.
    """

    sample_rows: RowSampler
    row_count: int
    has_labels: bool = True
    output_operator: str = ""

    def get_model_path(self) -> Path:
        """Return the path of a cached MLP with three hidden layers of 96 units, trained on 200,000 separate rows."""
        path = CACHE_DIRECTORY / f"{self.sample_rows.__name__}.onnx"
        if not path.exists():
            x, y = self.sample_rows(200_000, np.random.default_rng(2**32))
            torch.manual_seed(0)
            output_size = 1 if y.dtype.kind == "f" else int(y.max()) + 1
            network = build_swish_mlp(x.shape[1], 96, 96, 96, output_size)
            train_network(network, x, y, epochs=8, learning_rate=1e-2)
            CACHE_DIRECTORY.mkdir(exist_ok=True)
            write_mlp_onnx(network, path, self.output_operator)
        return path


SCENARIOS = {
    "three classes": Scenario(sample_three_classes, 8000),
    "heavy tails": Scenario(sample_heavy_tails, 8000),
    "heavy tails, no labels": Scenario(sample_heavy_tails, 8000, has_labels=False),
    "groups": Scenario(sample_grouped_rows, 8000),
    "five decades, no labels": Scenario(sample_log_rate, 8000, has_labels=False, output_operator="Exp"),
    "a 1% segment": Scenario(sample_small_segment, 60_000),
    "1% positives": Scenario(sample_rare_class, 60_000),
    "1% positives, few": Scenario(sample_rare_class, 8000),
    "smooth, few rows": Scenario(sample_smooth_regression, 300),
    "three classes, few rows": Scenario(sample_three_classes, 300),
}
