"""The randomized and blocked linear algebra for layers that are wider than `sketch_width`."""

import math

import numpy as np
import torch

from bench.workloads import build_swish_mlp, write_mlp_onnx
from swishpress.methods.factorization import Factorizer
from swishpress.methods.reconstruction import LayerTargets, reconstruct_layers
from tests.helpers.configs import replace_config
from tests.helpers.training import compute_validation_loss, create_calibration, create_objective, create_pruner


def create_mlp_objective(directory, sizes, x):
    torch.manual_seed(0)
    return create_objective(write_mlp_onnx(build_swish_mlp(*sizes), directory / "model.onnx"), x)


def factorize_hidden_layers(objective, rank, float32_min_width=math.inf):
    targets = LayerTargets({layer.key: rank for layer in objective.teacher.network.model.layers[1:-1]})
    return reconstruct_layers(Factorizer(create_calibration(objective, float32_min_width=float32_min_width)), targets)


def test_float32_sketch_is_accurate_on_low_rank_activations(tmp_path, monkeypatch):
    replace_config(monkeypatch, "methods.calibration", sketch_width=64)
    x = np.random.default_rng(0).random((2000, 2), np.float32) / 10
    objective = create_mlp_objective(tmp_path, (2, 256, 256, 1), x)
    assert compute_validation_loss(factorize_hidden_layers(objective, 85, float32_min_width=64), objective) < 1e-3


def test_sketched_factorization_and_blocked_pruning_are_close_to_exact(tmp_path, monkeypatch):
    x = 3 * np.random.default_rng(0).normal(size=(2000, 12))
    objective = create_mlp_objective(tmp_path, (12, 96, 96, 96, 12), x.astype(np.float32))

    def compute_losses():
        pruner = create_pruner(objective)
        students = [factorize_hidden_layers(objective, 32), pruner.apply_allocation(pruner.allocate_sizes(0.5))]
        return np.array([compute_validation_loss(student, objective) for student in students])

    exact_losses = compute_losses()
    replace_config(monkeypatch, "methods.calibration", sketch_width=64)
    sketched_losses = compute_losses()
    assert (sketched_losses != exact_losses).all()
    assert (sketched_losses < 2.5 * exact_losses).all()
