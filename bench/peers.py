"""Alternative compression tools for comparison. Each runner sweeps its tool's settings and returns every model."""

import copy
import itertools
import logging
import math
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

from bench.harness import ReferenceEvaluator
from bench.plain_script import factorize_with_svd
from bench.workloads import TrainedWorkload, train_network
from swishpress.graph.signature import Array

# NNCF sends usage data over the network unless this is set.
os.environ["NNCF_CI"] = "1"
# Each fine-tuning run gets this fraction of a sweep's time budget.
_TRIAL_TIME_FRACTION = 1 / 8
_BISECTION_STEP_COUNT = 6
# Multiples of the bisection's result that are also fine-tuned.
_SAFETY_FACTORS = (1.15, 1.4, 1.8, 2.5, 4)

# Takes a workload and a time budget in CPU seconds, and returns ONNX models.
PeerRunner = Callable[[TrainedWorkload, float], list[bytes]]


def export_to_onnx(network: nn.Module, workload: TrainedWorkload) -> bytes:
    """Export with the TorchScript exporter, which takes under a second and so leaves the time budget for training."""
    example_inputs = (torch.from_numpy(workload.x[:2]),)
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        path = Path(directory) / "model.onnx"
        torch.onnx.export(
            network.eval(),
            example_inputs,
            path,
            input_names=["x"],
            output_names=["y"],
            dynamic_axes={"x": {0: "n"}, "y": {0: "n"}},
            dynamo=False,
        )
        return path.read_bytes()


def train_with_distillation(network: nn.Module, workload: TrainedWorkload, time_budget: float) -> bytes:
    """Fine-tune with Adam on the labels and the teacher's outputs, and return the best snapshot on the validation rows.

    A classifier is distilled as in Hinton et al. (2015), at temperature 2, with Gaussian noise on its inputs.
    """
    x = torch.from_numpy(workload.x)
    y = torch.from_numpy(workload.y)
    validation_x = torch.from_numpy(workload.validation_x)
    validation_y = torch.from_numpy(workload.validation_y)
    with torch.no_grad():
        teacher_outputs = workload.network(x)
    is_regression = y.is_floating_point()
    output_std = teacher_outputs.std(0)
    noise_std = 0.15 * x.std(0)
    targets = (teacher_outputs + y.view_as(teacher_outputs)) / 2 if is_regression else (teacher_outputs / 2).softmax(1)

    def compute_loss(row_indices: torch.Tensor) -> torch.Tensor:
        if is_regression:
            return nn.functional.mse_loss(network(x[row_indices]) / output_std, targets[row_indices] / output_std)
        outputs = network(x[row_indices] + noise_std * torch.randn(len(row_indices), len(noise_std)))
        label_loss = nn.functional.cross_entropy(outputs, y[row_indices])
        distillation_loss = nn.functional.cross_entropy(outputs / 2, targets[row_indices])
        return label_loss + distillation_loss

    @torch.no_grad()
    def compute_validation_error() -> float:
        outputs = network(validation_x)
        if is_regression:
            return float(((outputs - validation_y.view_as(outputs)) / output_std).square().mean())
        return float((outputs.argmax(1) != validation_y).float().mean())

    width = max(min(layer.weight.shape) for layer in network.modules() if isinstance(layer, nn.Linear))
    peak_learning_rate = min(0.02, 0.5 / width)
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    best_network = copy.deepcopy(network)
    best_error = compute_validation_error()
    start_time = time.process_time()
    while (elapsed_fraction := (time.process_time() - start_time) / time_budget) < 1:
        optimizer.param_groups[0]["lr"] = peak_learning_rate * min(0.02 + 10 * elapsed_fraction, 1 - elapsed_fraction)
        for row_indices in torch.randint(len(x), (50, 256)):
            optimizer.zero_grad()
            compute_loss(row_indices).backward()
            optimizer.step()
        error = compute_validation_error()
        if error < best_error:
            best_network = copy.deepcopy(network)
            best_error = error
    return export_to_onnx(best_network, workload)


def _create_validation_evaluator(original: bytes, workload: TrainedWorkload) -> ReferenceEvaluator:
    return ReferenceEvaluator(original, workload.validation_x, workload.get_labels(workload.validation_y))


def _bisect_setting(
    create_network: Callable[[float], nn.Module],
    min_setting: float,
    max_setting: float,
    workload: TrainedWorkload,
    time_budget: float,
) -> list[bytes]:
    """Bisect on a log scale for the smallest setting whose fine-tuned model passes on the validation rows."""
    evaluator = _create_validation_evaluator(export_to_onnx(workload.network, workload), workload)
    trial_seconds = time_budget * _TRIAL_TIME_FRACTION
    models = []
    lower_bound = min_setting
    upper_bound = max_setting
    for _ in range(_BISECTION_STEP_COUNT):
        setting = math.sqrt(lower_bound * upper_bound)
        models.append(train_with_distillation(create_network(setting), workload, trial_seconds))
        if evaluator.is_within_tolerance(models[-1]):
            upper_bound = setting
        else:
            lower_bound = setting
    # A model that barely passes is not confirmed on the test rows, so also fine-tune settings with a safety margin.
    safer_settings = [factor * upper_bound for factor in _SAFETY_FACTORS if factor * upper_bound < max_setting]
    return models + [
        train_with_distillation(create_network(setting), workload, trial_seconds) for setting in safer_settings
    ]


def _get_first_layer_width(network: nn.Module) -> int:
    return len(network.state_dict()["0.bias"])


def prune_to_width(workload: TrainedWorkload, width: float) -> nn.Module:
    """Prune with Torch-Pruning until the first layer has `width` units. Other hidden layers keep the same fraction."""
    import torch_pruning

    network = copy.deepcopy(workload.network)
    torch_pruning.pruner.BasePruner(
        network,
        torch.from_numpy(workload.x[:2]),
        importance=torch_pruning.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=1 - (round(width) + 0.5) / _get_first_layer_width(network),
        ignored_layers=[layer for layer in network if isinstance(layer, nn.Linear)][-1:],
    ).step()
    return network


def run_torch_pruning(workload: TrainedWorkload, time_budget: float) -> list[bytes]:
    original_width = _get_first_layer_width(workload.network)
    return _bisect_setting(lambda width: prune_to_width(workload, width), 3, original_width, workload, time_budget)


def run_ptdeco(workload: TrainedWorkload, time_budget: float) -> list[bytes]:
    import ptdeco.falor

    def factorize_network(strictness: float) -> nn.Module:
        network = copy.deepcopy(workload.network)
        # Divide the logits by 20. On large logits, ptdeco's KL divergence is NaN, and it factorizes no layer.
        temperature_hook = network.register_forward_hook(lambda _module, _inputs, outputs: outputs / 20)
        ptdeco.falor.decompose_in_place(
            module=network,
            device=torch.device("cpu"),
            data_iterator=itertools.cycle(torch.from_numpy(workload.x).split(256)),
            proportion_threshold=1.0,
            nsr_final_threshold=1 / strictness,
            kl_final_threshold=10 / strictness,
            num_data_steps=8,
            num_metric_steps=2,
            use_float64=True,
            use_mean=False,
            use_damping=True,
        )
        temperature_hook.remove()
        return network

    return _bisect_setting(factorize_network, 0.5, 1e4, workload, time_budget)


def run_plain_script(workload: TrainedWorkload, _time_budget: float) -> list[bytes]:
    """Train for ten epochs at each of three ranks, regardless of the time budget."""
    activation = workload.network[1]
    has_output_activation = len(workload.network) % 2 == 0
    models = []
    for rank_divisor in (3, 12, 32):
        # The script assumes Swish between layers and no output activation, so restore the workload's activations.
        swish_network = factorize_with_svd(workload.network.state_dict(), rank_divisor)
        network = nn.Sequential(*(activation if isinstance(module, nn.SiLU) else module for module in swish_network))
        if has_output_activation:
            network.append(workload.network[-1])
        train_network(network, workload.x, workload.y, 10, learning_rate=1e-3)
        models.append(export_to_onnx(network, workload))
    return models


def run_nncf(workload: TrainedWorkload, _time_budget: float) -> list[bytes]:
    import nncf

    nncf.set_log_level(logging.ERROR)
    original = export_to_onnx(workload.network, workload)
    evaluator = _create_validation_evaluator(original, workload)

    def create_dataset(x: Array) -> nncf.Dataset:
        return nncf.Dataset([{"x": batch.numpy()} for batch in torch.as_tensor(x).split(256)[:8]])

    def score_model(model: onnx.ModelProto, _batches: object) -> float:
        return 1 - evaluator.compute_quality_loss(model.SerializeToString())

    calibration_dataset = create_dataset(workload.x)
    validation_dataset = create_dataset(workload.validation_x)
    return [
        nncf.quantize_with_accuracy_control(
            onnx.load_model_from_string(original), calibration_dataset, validation_dataset, score_model, max_drop=drop
        ).SerializeToString()
        for drop in (0.01, 0.005)
    ]


def quantize_to_int8(model: bytes) -> list[bytes]:
    """Apply onnxruntime's dynamic INT8 quantization twice: with per-tensor scales, and with per-channel scales."""
    models = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "int8.onnx"
        for per_channel in (False, True):
            quantize_dynamic(
                onnx.load_model_from_string(model), path, weight_type=QuantType.QInt8, per_channel=per_channel
            )
            models.append(path.read_bytes())
    return models


PEER_RUNNERS: dict[str, PeerRunner] = {
    "Torch-Pruning": run_torch_pruning,
    "ptdeco": run_ptdeco,
    "plain script": run_plain_script,
    "NNCF": run_nncf,
}
