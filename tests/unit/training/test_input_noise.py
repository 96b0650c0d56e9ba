import numpy as np
import pytest
import torch

from bench.workloads import build_swish_mlp, train_network, write_mlp_onnx
from swishpress.data.labels import Labels
from swishpress.training.input_noise import InputNoise, calibrate_input_noise
from tests.helpers.training import create_objective


def test_calibrated_noise_level_grows_with_class_separation(tmp_path):
    def calibrate_noise(separation):
        rng = np.random.default_rng(0)
        y = rng.integers(2, size=2000)
        x = (rng.normal(size=(2000, 8)) + separation * (y[:, None] - 0.5)).astype(np.float32)
        torch.manual_seed(0)
        network = build_swish_mlp(8, 16, 2)
        train_network(network, x, y, 10, learning_rate=0.02)
        labels = Labels(["y"], y[:, None], ["0", "1"], 2)
        objective = create_objective(write_mlp_onnx(network, tmp_path / "model.onnx"), x, labels)
        teacher = objective.teacher
        real_rows = teacher.compute_outputs(teacher.train_indices[:1024]).batch
        return calibrate_input_noise(teacher.network, real_rows, teacher.supervised_task, seed=0)

    assert calibrate_noise(0.7) < 0.1
    assert calibrate_noise(4) > 0.4


def test_add_noise_leaves_paired_rows_unchanged(tmp_path):
    x = np.random.default_rng(0).normal(size=(2000, 8)).astype(np.float32)
    objective = create_objective(write_mlp_onnx(build_swish_mlp(8, 16, 2), tmp_path / "model.onnx"), x)
    batch = objective.get_batch(0).inputs
    (inputs,) = batch.values.values()
    input_noise = InputNoise(objective.teacher.network, batch, 0.5, np.random.default_rng(0), row_fraction=0.75)
    noise = input_noise.add_noise(0, inputs, input_noise.sample_noise()) - inputs
    noisy_row_count = len(inputs) * 3 // 4
    assert noise[:noisy_row_count].std().item() == pytest.approx(0.5, rel=0.2)
    assert not noise[noisy_row_count:].any()
