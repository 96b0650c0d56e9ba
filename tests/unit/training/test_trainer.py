import numpy as np
import torch

from bench.workloads import build_swish_mlp, write_mlp_onnx, write_onnx_graph
from tests.helpers.training import (
    VALIDATION_BATCH_INDEX,
    add_weight_noise,
    compute_validation_loss,
    create_objective,
    create_pruner,
    run_distillation,
)


def test_training_with_mixed_precisions_keeps_each_dtype(tmp_path):
    rng = np.random.default_rng(0)
    weights = {"a": rng.normal(size=(4, 32)).astype(np.float32), "b": rng.normal(size=(32, 1)), "c": np.ones(1)}
    lines = ["z = MatMul(x, a)", "h = Tanh(z)", "d = Cast<to=11>(h)", "y = Gemm(d, b, c)"]
    path = write_onnx_graph(tmp_path / "model.onnx", "(float[n,4] x) => (double[n,1] y)", lines, weights)
    objective = create_objective(path, rng.random((500, 4), np.float32))
    trained = run_distillation(add_weight_noise(objective.teacher.network, 0.5), objective, 200)

    assert [layer.factors[0].dtype for layer in trained.weights] == [torch.float32, torch.float64]
    batch = objective.get_batch(VALIDATION_BATCH_INDEX)
    expected = batch.targets[0][0]
    assert (trained(batch.inputs)[0] - expected).std() < 0.2 * expected.std()


def test_training_keeps_weights_small_for_column_that_varies_only_by_rounding(tmp_path):
    torch.manual_seed(0)
    x = np.random.default_rng(0).random((500, 4), np.float32)
    x[:, 3] = (x[:, :3] / x[:, :3].sum(1, keepdims=True)).sum(1)
    assert np.ptp(x[:, 3]) > 0
    objective = create_objective(write_mlp_onnx(build_swish_mlp(4, 8, 1), tmp_path / "model.onnx"), x)
    trained = run_distillation(objective.teacher.network, objective, 100)
    assert trained.weights[0].factors[0].abs().max() < 30


def test_training_on_collinear_columns_lowers_loss(tmp_path):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    x = (3 * rng.normal(size=(1000, 3)) @ rng.normal(size=(3, 24))).astype(np.float32)
    objective = create_objective(write_mlp_onnx(build_swish_mlp(24, 32, 32, 3), tmp_path / "model.onnx"), x)
    pruner = create_pruner(objective)
    pruned = pruner.apply_allocation(pruner.allocate_sizes(0.3))
    trained = run_distillation(pruned, objective, 400, learning_rate=0.02)
    assert compute_validation_loss(trained, objective) < compute_validation_loss(pruned, objective) / 4
