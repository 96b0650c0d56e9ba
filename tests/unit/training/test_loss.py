import numpy as np
import pytest
from scipy import special

from bench.workloads import write_onnx_graph
from swishpress.data.labels import Labels
from tests.helpers.training import create_objective


@pytest.mark.parametrize("logit_scale", [1, 3])
def test_loss_with_overconfident_teacher_softens_targets_and_preserves_logit_scale(tmp_path, logit_scale):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 1)).astype(np.float32)
    probabilities = special.expit(2 * x[:, 0] - 4)
    weights = {"w": logit_scale * np.float32([[0, 2]]), "b": logit_scale * np.float32([0, -4])}
    path = write_onnx_graph(tmp_path / "model.onnx", "(float[n,1] x) => (float[n,2] y)", ["y = Gemm(x, w, b)"], weights)
    labels = Labels(["y"], (rng.random(5000) < probabilities).astype(np.int64)[:, None], ["no", "yes"], 2)
    objective = create_objective(path, x, labels)
    teacher = objective.teacher
    batch = objective.loss.build_batch(teacher.compute_outputs(np.arange(5000)))
    task_index = teacher.tasks.index(teacher.supervised_task)
    temperature = teacher.supervised_task._get_temperature(label_fraction=1)
    soft_targets = (batch.targets[task_index][0] / temperature).softmax(1)
    np.testing.assert_allclose(soft_targets[:, 1], probabilities, atol=1e-4)

    # The student gets the same temperature, so the loss is lowest at the teacher's logits, not at calibrated ones.
    logits = teacher.network(batch.inputs)[0]
    losses = {factor: objective.loss.compute_loss(batch, [factor * logits], 0) for factor in (0.8, 1, 1.25)}
    assert min(losses, key=losses.get) == 1
