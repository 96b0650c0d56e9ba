import numpy as np
import torch

from bench.workloads import build_swish_mlp, write_mlp_onnx, write_onnx_graph
from tests.helpers.training import (
    VALIDATION_BATCH_INDEX,
    compute_validation_loss,
    create_objective,
    run_distillation,
    run_levenberg_marquardt,
)


def test_levenberg_marquardt_fits_product_better_than_more_soap_steps(tmp_path):
    weights = {"a": np.float32([[1, 1], [1, -1]]), "b": np.float32([[1], [-1]])}
    lines = ["z = MatMul(x, a)", "h = Mul(z, z)", "y = MatMul(h, b)"]
    teacher_path = write_onnx_graph(tmp_path / "teacher.onnx", "(float[n,2] x) => (float[n,1] y)", lines, weights)
    x = np.random.default_rng(1).uniform(-1, 1, (4000, 2)).astype(np.float32)
    objective = create_objective(teacher_path, x)
    torch.manual_seed(0)
    student_path = write_mlp_onnx(build_swish_mlp(2, 6, 1), tmp_path / "student.onnx")
    student = run_distillation(create_objective(student_path, x).teacher.network, objective, 300)

    soap_loss = compute_validation_loss(run_distillation(student, objective, 1000), objective)
    assert compute_validation_loss(run_levenberg_marquardt(student, objective, 2.4e10), objective) < soap_loss / 4


def test_levenberg_marquardt_removes_cancellation_that_float16_cannot_represent(tmp_path):
    weights = {"a": np.float32([[0.5013, 0.5]]), "b": np.float32([[777], [-777]])}
    lines = ["z = MatMul(x, a)", "h = Tanh(z)", "y = MatMul(h, b)"]
    path = write_onnx_graph(tmp_path / "model.onnx", "(float[n,1] x) => (float[n,1] y)", lines, weights)
    objective = create_objective(path, np.linspace(-1, 1, 4000, dtype=np.float32)[:, None])
    batch = objective.get_batch(VALIDATION_BATCH_INDEX)

    def compute_float16_loss(student):
        outputs = student.run_graph(batch.inputs, lambda index, x: student.weights[index](x.half().float()))
        return objective.loss.compute_loss(batch, outputs, label_weight=0)

    network = objective.teacher.network
    assert compute_float16_loss(run_levenberg_marquardt(network, objective, 3.6e10)) < compute_float16_loss(network) / 2
