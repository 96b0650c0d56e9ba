"""Originals that training on the labels can beat, and faults that make data mismatch them."""

import functools

import numpy as np
import torch
from scipy import special

from bench.workloads import build_swish_mlp

COLUMN_COUNT = 12
NOISE_STD = 0.3


def compute_signal(x):
    return np.sin(1.5 * x[:, 0]) + x[:, 1] * x[:, 2] + np.tanh(x[:, 3] * x[:, 4]) + 0.7 * x[:, 11]


def sample_rows(seed, row_count):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((row_count, COLUMN_COUNT), np.float32)
    return x, compute_signal(x) + NOISE_STD * rng.standard_normal(row_count, np.float32)


def compute_positive_probabilities(x):
    return special.ndtr(compute_signal(x) / NOISE_STD)


def train_original(x, y, step_count, compute_loss=torch.nn.functional.mse_loss, seed=0):
    torch.manual_seed(seed)
    network = build_swish_mlp(x.shape[1], 48, 48, 1)
    inputs = torch.from_numpy(x)
    labels = torch.tensor(y, dtype=torch.float32)[:, None]
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=step_count)
    for indices in torch.randint(len(x), (step_count, 256)):
        optimizer.zero_grad()
        compute_loss(network(inputs[indices]), labels[indices]).backward()
        optimizer.step()
        schedule.step()
    return network.eval()


@functools.cache
def train_regressor(seed, step_count):
    return train_original(*sample_rows(seed, 20_000), step_count, seed=seed)


@functools.cache
def train_classifier(seed, step_count):
    x, y = sample_rows(seed, 20_000)
    return train_original(x, y > 0, step_count, torch.nn.functional.binary_cross_entropy_with_logits, seed)


def transform_column(x, index, scale=1.0, shift=0.0):
    changed = x.copy()
    changed[:, index] = scale * x[:, index] + shift
    return changed


def move_columns(x, source_indices, target_indices):
    changed = x.copy()
    changed[:, target_indices] = x[:, source_indices]
    return changed
