"""New students, and their training in a stack."""

import numpy as np
import pytest
import torch

from bench.harness import count_multiplications, predict_outputs
from bench.workloads import build_swish_mlp, export_network, write_mlp_onnx
from swishpress.api.report import Hyperparameters
from swishpress.methods.initialization import StudentInitializer
from swishpress.methods.logit_scale import scale_logits
from swishpress.targets.cost_model import CostModel
from swishpress.training import compiled_step
from swishpress.training.trainer import train_students
from tests.helpers.training import VALIDATION_BATCH_INDEX, create_objective, serialize_network

HYPERPARAMETERS = Hyperparameters(rate=0.1, decay=0, jitter=0, trust=0)


def create_initializer(path, input_width):
    x = np.random.default_rng(0).standard_normal((2000, input_width), np.float32)
    objective = create_objective(path, x)
    return x, objective, StudentInitializer(objective.teacher.network, objective.get_batch(0).inputs, CostModel())


def create_mlp_initializer(tmp_path, input_width):
    torch.manual_seed(0)
    path = write_mlp_onnx(build_swish_mlp(input_width, 32, 32, 32, 3), tmp_path / "model.onnx")
    return create_initializer(path, input_width)


def compute_distance(objective, student):
    teacher = objective.teacher
    batch = objective.get_batch(VALIDATION_BATCH_INDEX).inputs
    return float((student(batch)[0] - teacher.network(batch)[0]).std() / teacher.network(batch)[0].std(0).mean())


@pytest.mark.parametrize("input_width", [4, 40])
@pytest.mark.parametrize("depth", [2, 3, 4])
def test_new_student_has_listed_size_and_exports_its_own_function(tmp_path, input_width, depth):
    x, _, initializer = create_mlp_initializer(tmp_path, input_width)
    architecture = initializer.list_architectures(depth)[5]
    ((student,),) = initializer.create_students([architecture], 1, np.random.default_rng(0))
    model = serialize_network(student)
    assert len(student.weights) == architecture.depth == depth
    assert count_multiplications(model) == architecture.multiplications
    np.testing.assert_allclose(predict_outputs(model, x), student(student.build_batch({"x": x}))[0], atol=1e-5)


@pytest.mark.parametrize("input_width", [4, 40])
def test_stack_of_several_widths_trains_each_student_in_one_compiled_step(tmp_path, monkeypatch, input_width):
    _, objective, initializer = create_mlp_initializer(tmp_path, input_width)
    monkeypatch.setattr(compiled_step, "_create_eager_step", lambda *_: pytest.fail)
    architectures = initializer.list_architectures(3)[13:4:-4]
    rng = np.random.default_rng(0)
    students = [student for group in initializer.create_students(architectures, 2, rng) for student in group]
    trained, _ = train_students(students, objective.create_training_set(range(16)), HYPERPARAMETERS, 150, rng)
    for before, after in zip(students, trained, strict=True):
        assert after.layer_configs == before.layer_configs
        assert compute_distance(objective, after) < 0.4 * compute_distance(objective, before)


def test_student_in_stack_learns_the_same_whatever_the_other_students_are(tmp_path):
    _, objective, initializer = create_mlp_initializer(tmp_path, 4)
    architectures = initializer.list_architectures(3)[9:4:-4]
    (first, second), (narrow, _) = initializer.create_students(architectures, 2, np.random.default_rng(0))
    data = objective.create_training_set(range(4))
    results = [
        train_students([widest, narrow], data, HYPERPARAMETERS, 20, np.random.default_rng(0))[0][1]
        for widest in (first, second)
    ]
    assert serialize_network(results[0]) == serialize_network(results[1]) != serialize_network(narrow)


def test_normalized_channels_cannot_be_padded(tmp_path):
    layers = [torch.nn.Linear(4, 16), torch.nn.LayerNorm(16), torch.nn.SiLU(), torch.nn.Linear(16, 1)]
    example = np.zeros((2, 4), np.float32)
    path = export_network(
        torch.nn.Sequential(*layers), example, tmp_path / "model.onnx", input_names=["x"], output_names=["y"]
    )
    assert not create_initializer(path, 4)[2].supports_padding
    assert create_mlp_initializer(tmp_path, 4)[2].supports_padding


def test_scale_logits_keeps_row_means_and_scales_differences(tmp_path):
    x, objective, _ = create_mlp_initializer(tmp_path, 4)
    teacher = objective.teacher.network
    before = predict_outputs(serialize_network(teacher), x)
    after = predict_outputs(serialize_network(scale_logits(teacher, 0.8)), x)
    np.testing.assert_allclose(after.mean(1), before.mean(1), atol=1e-6)
    np.testing.assert_allclose(np.diff(after), 0.8 * np.diff(before), atol=1e-6)
