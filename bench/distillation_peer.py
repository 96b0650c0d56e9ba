"""A plain distillation script, as a peer: a new student of a simple shape, trained on the teacher's outputs with Adam.

It projects wide inputs onto principal components, adds six synthetic rows for each real one, computes the teacher's
outputs once, and fits a classifier's logit scale afterwards. It bisects on the student's width.
"""

import copy
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from bench.workloads import TrainedWorkload, build_swish_mlp, write_mlp_onnx

_MAX_COMPONENT_COUNT = 96
_SYNTHETIC_ROWS_PER_ROW = 6
_SYNTHETIC_STEP = 0.35
_LEARNING_RATE = 0.01
_BATCH_SIZE = 512
_TEMPERATURE = 2
_LOGIT_SCALES = (1, 0.9, 1.15, 0.75, 1.4, 0.6, 1.8, 2.2)
# From this input width on, the first hidden layer is narrower than the others, since it dominates the cost.
_WIDE_INPUT_WIDTH = 64
_MIN_WIDTH = 3
_BISECTION_STEP_COUNT = 5
# Multiples of the bisection's result that are also trained, since a model that barely passes may not be confirmed.
_SAFETY_FACTORS = (1.4, 2.2)


class _DistillationData:
    def __init__(self, workload: TrainedWorkload) -> None:
        x = torch.from_numpy(workload.x)
        parents, partners, others = torch.randint(len(x), (3, _SYNTHETIC_ROWS_PER_ROW * len(x)))
        rows = torch.cat([x, x[parents] + _SYNTHETIC_STEP * (x[partners] - x[others])])
        self.is_classifier = workload.y.dtype.kind != "f"
        self.input_mean = x.mean(0)
        with torch.no_grad():
            first_weights = workload.network.state_dict()["0.weight"].T
            _, singular_values, directions = torch.linalg.svd((x[:8192] - self.input_mean) @ first_weights, False)
            count = min(_MAX_COMPONENT_COUNT, *first_weights.shape)
            # Half whitening: each component is divided by the root of its singular value.
            self.projection = first_weights @ directions[:count].T / singular_values[:count].sqrt()
            self.projection /= ((x[:8192] - self.input_mean) @ self.projection).std()
            self.inputs = (rows - self.input_mean) @ self.projection
            outputs = torch.cat([workload.network(chunk) for chunk in rows.split(8192)])
        self.output_mean = outputs.mean(0)
        self.output_std = outputs.std(0)
        self.targets = outputs if self.is_classifier else (outputs - self.output_mean) / self.output_std

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not self.is_classifier:
            return nn.functional.mse_loss(outputs, targets)
        # The second term keeps each row's mean logit, which the verdict checks.
        mean_error = (outputs.mean(1) - targets.mean(1)) / self.output_std.mean()
        soft_labels = (targets / _TEMPERATURE).softmax(1)
        return nn.functional.cross_entropy(outputs / _TEMPERATURE, soft_labels) + 0.1 * mean_error.square().mean()


def _train_student(data: _DistillationData, width: int, seconds: float) -> nn.Sequential:
    """Return a student that takes the raw inputs and gives the raw outputs."""
    is_wide = len(data.input_mean) >= _WIDE_INPUT_WIDTH
    hidden_widths = (max(2, width // 2), 2 * width, width) if is_wide else (width, width, width)
    student = build_swish_mlp(data.inputs.shape[1], *hidden_widths, data.targets.shape[1])
    optimizer = torch.optim.Adam(student.parameters(), fused=True)
    start_time = time.process_time()
    while (elapsed_fraction := (time.process_time() - start_time) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - elapsed_fraction)
        for row_indices in torch.randint(len(data.inputs), (20, _BATCH_SIZE)):
            optimizer.zero_grad()
            data.compute_loss(student(data.inputs[row_indices]), data.targets[row_indices]).backward()
            optimizer.step()

    weights = student.state_dict()
    weights["0.weight"] = weights["0.weight"] @ data.projection.T
    weights["0.bias"] -= weights["0.weight"] @ data.input_mean
    if not data.is_classifier:
        last = len(student) - 1
        weights[f"{last}.weight"] *= data.output_std[:, None]
        weights[f"{last}.bias"] = weights[f"{last}.bias"] * data.output_std + data.output_mean
    folded = build_swish_mlp(len(data.input_mean), *hidden_widths, data.targets.shape[1])
    folded.load_state_dict(weights)
    return folded


def _export_student(student: nn.Sequential, logit_scale: float) -> bytes:
    """Scale the logits about their row mean, which stays as it is."""
    scaled = copy.deepcopy(student)
    with torch.no_grad(), tempfile.TemporaryDirectory() as directory:
        for parameter in scaled[-1].parameters():
            parameter.add_((logit_scale - 1) * (parameter - parameter.mean(0)))
        return write_mlp_onnx(scaled, Path(directory) / "model.onnx").read_bytes()


def run_distillation(
    workload: TrainedWorkload, time_budget: float, compute_bound_ratio: Callable[[bytes], float]
) -> list[bytes]:
    """Return every student. Training takes `time_budget` CPU seconds; preparation and evaluation are not counted.

    `compute_bound_ratio` is at most 1 for a model that passes on the validation rows.
    """
    torch.manual_seed(0)
    data = _DistillationData(workload)
    seconds = time_budget / (_BISECTION_STEP_COUNT + len(_SAFETY_FACTORS))
    models = []

    def try_width(width: float) -> bool:
        student = _train_student(data, round(width), seconds)
        variants = [_export_student(student, scale) for scale in (_LOGIT_SCALES if data.is_classifier else [1])]
        bound_ratios = {variant: compute_bound_ratio(variant) for variant in variants}
        models.append(min(variants, key=bound_ratios.__getitem__))
        return bound_ratios[models[-1]] <= 1

    lower_width: float = _MIN_WIDTH
    upper_width: float = len(workload.network.state_dict()["0.bias"])
    max_width = upper_width
    for _ in range(_BISECTION_STEP_COUNT):
        width = math.sqrt(lower_width * upper_width)
        if try_width(width):
            upper_width = width
        else:
            lower_width = width
    for factor in _SAFETY_FACTORS:
        if factor * upper_width < max_width:
            try_width(factor * upper_width)
    return models
