"""Build the objects of a search from an ONNX file and an array, without running a job."""

import math

import numpy as np
import torch

from bench.harness import predict_outputs
from swishpress.api.report import Hyperparameters
from swishpress.execution.student import Student
from swishpress.export.writer import export_student
from swishpress.files import File
from swishpress.graph.loading import analyze_model
from swishpress.importers.model_file import read_model
from swishpress.methods.calibration import Calibration
from swishpress.methods.compressor import Pruner
from swishpress.planning import ExecutionPlan
from swishpress.targets.cost_model import CostModel
from swishpress.tasks.assign import HeadInfo, assign_tasks
from swishpress.training.objective import Objective, ObjectiveSpec
from swishpress.training.optimizers.levenberg_marquardt import train_by_levenberg_marquardt
from swishpress.training.teacher import Teacher
from swishpress.training.trainer import train_students

_TOLERANCE = 0.01
_TRAINING_BATCH_INDICES = range(16)
VALIDATION_BATCH_INDEX = 100


def serialize_network(student):
    return bytes(export_student(student))


def create_objective(path, x, labels=None, device="cpu"):
    """Return the objective for the model at `path`, whose only input is `x` and whose only output is `y`."""
    row_indices = np.arange(len(x))
    outputs = {"y": predict_outputs(path.read_bytes(), x).reshape(len(x), -1)}
    tasks = assign_tasks([HeadInfo("y")], [], labels, outputs, row_indices, _TOLERANCE)
    network = Student.from_model(analyze_model(read_model(File.from_path(path)).content), torch.device(device))
    teacher = Teacher(network, tasks, {"x": x}, row_indices, seed=0)
    spec = ObjectiveSpec(_TOLERANCE, vectors_per_batch=512, uses_labels=labels is not None)
    return Objective(teacher, spec, ExecutionPlan(network.device))


def create_calibration(objective, student=None, float32_min_width=math.inf, vector_count=4096):
    """Calibrate `student`, which is the teacher by default."""
    teacher = objective.teacher
    batches = teacher.build_calibration_batches(vector_count)
    probe = objective.loss.compute_random_projection
    return Calibration(student or teacher.network, batches, probe, seed=0, float32_min_width=float32_min_width)


def create_pruner(objective, student=None):
    return Pruner(create_calibration(objective, student), CostModel())


def map_weights(student, function):
    """Return `student` with `function` applied to each weight matrix and bias."""
    return student.replace_weights(
        [weights.replace_tensors([function(tensor) for tensor in weights.tensors]) for weights in student.weights]
    )


def add_weight_noise(student, noise_std):
    generator = torch.Generator().manual_seed(0)
    return map_weights(
        student, lambda tensor: tensor + noise_std * torch.randn(tensor.shape, generator=generator).to(tensor)
    )


def run_distillation(student, objective, step_count, learning_rate=0.1, *, uses_adapters=False):
    data = objective.create_training_set(_TRAINING_BATCH_INDICES)
    hyperparameters = Hyperparameters(rate=learning_rate, decay=learning_rate / 10, jitter=0, trust=0)
    rng = np.random.default_rng(0)
    (trained,), steps_taken = train_students(
        [student], data, hyperparameters, step_count, rng, uses_adapters=uses_adapters
    )
    assert steps_taken == step_count
    return trained


def run_levenberg_marquardt(student, objective, mac_budget):
    trained, _ = train_by_levenberg_marquardt(student, objective, 0, mac_budget, np.random.default_rng(0))
    return trained


def compute_validation_loss(student, objective):
    """Return the loss on a batch that `run_distillation` does not train on."""
    batch = objective.get_batch(VALIDATION_BATCH_INDEX)
    return objective.loss.compute_loss(batch, student(batch.inputs), label_weight=0).item()
