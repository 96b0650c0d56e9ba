"""Seeded random workloads, so that the search can be measured on problems that it was not tuned on.

A suite has 24 workloads: six tasks, each with four kinds of teacher. The seed draws everything else: the input width,
the row count, the label noise, the teacher's size and the function itself. Develop on `DEVELOPMENT_SEED`, and report
on a seed that has not been used before.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from torch import nn

from bench.workloads import CACHE_DIRECTORY, TrainedWorkload, build_swish_mlp, split_indices, train_network
from swishpress.graph.signature import Array

DEVELOPMENT_SEED = 0

Task = Literal["regression", "multi-output", "binary", "imbalanced", "multiclass", "skewed-classes"]
# A regressor cannot be overconfident, so that teacher is converged, and its workload has no labels.
Training = Literal["undertrained", "converged", "memorized", "overconfident"]

_CLASS_FRACTIONS: dict[Task, tuple[float, ...]] = {
    "binary": (0.5, 0.5),
    "imbalanced": (0.9, 0.1),
    "multiclass": (0.1,) * 10,
    "skewed-classes": (0.55, 0.25, 0.12, 0.08),
}
_INPUT_WIDTHS = (6, 12, 24, 48, 128, 400)
_ROW_COUNTS = (20_000, 35_000, 60_000)
_STEP_COUNTS: dict[Training, int] = {"undertrained": 200, "converged": 1500, "memorized": 5000, "overconfident": 1500}
# A teacher that memorizes is trained on at most this many rows.
_MEMORIZED_ROW_COUNT = 6000
_OVERCONFIDENCE = 3
_ROWS_PER_STEP = 256
_RETRAINING_SEED_OFFSET = 1000


@dataclass(frozen=True)
class GeneratedSpec:
    """`noise_std` is relative to the standard deviation of the noiseless targets or logits."""

    suite_seed: int
    index: int
    task: Task
    training: Training
    input_width: int
    latent_width: int
    row_count: int
    noise_std: float
    teacher_widths: tuple[int, ...]

    @property
    def name(self) -> str:
        has_labels = self.task in _CLASS_FRACTIONS or self.training != "overconfident"
        return f"{self.task}-{self.training if has_labels else 'unlabelled'}-{self.input_width}"


def list_generated_specs(suite_seed: int) -> list[GeneratedSpec]:
    rng = np.random.default_rng(suite_seed)
    combinations = list(itertools.product(get_args(Task), get_args(Training)))
    input_widths = rng.permutation(np.resize(_INPUT_WIDTHS, len(combinations))).tolist()
    return [
        GeneratedSpec(
            suite_seed,
            index,
            task,
            training,
            input_width,
            latent_width=min(input_width, int(rng.integers(5, 13))),
            row_count=int(rng.choice(_ROW_COUNTS)),
            noise_std=float(np.exp(rng.uniform(np.log(0.05), np.log(0.6)))),
            teacher_widths=(int(rng.choice([128, 192, 256])),) * int(rng.integers(2, 5)),
        )
        for index, ((task, training), input_width) in enumerate(zip(combinations, input_widths, strict=True))
    ]


def load_generated_workload(spec: GeneratedSpec, *, is_retrained: bool = False) -> TrainedWorkload:
    """The teacher's weights are cached on disk. A retrained teacher has another initialization."""
    rng = np.random.default_rng([spec.suite_seed, spec.index])
    latent = rng.standard_normal((spec.row_count, spec.latent_width))
    x = _observe_inputs(latent, spec.input_width, rng)
    y = _sample_labels(latent, spec, rng)
    splits = split_indices(np.arange(spec.row_count))
    if spec.training == "memorized":
        splits = splits._replace(train=splits.train[:_MEMORIZED_ROW_COUNT])

    is_classifier = spec.task in _CLASS_FRACTIONS
    training_seed = spec.index + (_RETRAINING_SEED_OFFSET if is_retrained else 0)
    torch.manual_seed(training_seed)
    output_width = len(_CLASS_FRACTIONS[spec.task]) if is_classifier else y.shape[1]
    network = build_swish_mlp(spec.input_width, *spec.teacher_widths, output_width)
    cache_path = CACHE_DIRECTORY / "generated" / f"{spec.suite_seed}-{training_seed}.pt"
    if cache_path.exists():
        network.load_state_dict(torch.load(cache_path))
    else:
        epoch_count = math.ceil(_STEP_COUNTS[spec.training] * _ROWS_PER_STEP / len(splits.train))
        train_network(network, x[splits.train], y[splits.train], epoch_count, 1 / spec.teacher_widths[0])
        if is_classifier and spec.training == "overconfident":
            _scale_outputs(network, _OVERCONFIDENCE)
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(network.state_dict(), cache_path)

    has_labels = is_classifier or spec.training != "overconfident"
    if not has_labels:
        y = network(torch.from_numpy(x)).detach().numpy()
    return TrainedWorkload.from_splits(network.eval(), x, y, splits, has_labels=has_labels)


def _observe_inputs(latent: Array, input_width: int, rng: np.random.Generator) -> Array:
    """Return noisy, mildly nonlinear mixtures of the latent factors."""
    mixing = rng.standard_normal((latent.shape[1], input_width)) / math.sqrt(latent.shape[1])
    mixing += np.eye(*mixing.shape)
    inputs = np.tanh(latent @ mixing / 2) + 0.03 * rng.standard_normal((len(latent), input_width))
    return np.asarray((inputs - inputs.mean(0)) / inputs.std(0), np.float32)


def _sample_labels(latent: Array, spec: GeneratedSpec, rng: np.random.Generator) -> Array:
    """Return a random two-layer network's outputs plus noise, or the classes that they score highest."""
    class_fractions = _CLASS_FRACTIONS.get(spec.task)
    output_width = len(class_fractions) if class_fractions else {"regression": 1, "multi-output": 3}[spec.task]
    hidden_width = int(rng.integers(8, 25))
    hidden = np.tanh(1.3 * latent @ rng.standard_normal((latent.shape[1], hidden_width)) / math.sqrt(latent.shape[1]))
    hidden = np.sin(1.3 * hidden @ rng.standard_normal((hidden_width, hidden_width)) / math.sqrt(hidden_width))
    scores = hidden @ rng.standard_normal((hidden_width, output_width))
    scores = (scores - scores.mean(0)) / scores.std(0) + spec.noise_std * rng.standard_normal(scores.shape)
    if class_fractions is None:
        return np.asarray(scores, np.float32)
    # Shift each class's score until the class has its intended fraction of the rows.
    for _ in range(30):
        fractions = np.bincount(scores.argmax(1), minlength=output_width) / len(scores)
        scores += 0.3 * np.log(np.array(class_fractions) / fractions.clip(1e-3))
    return np.asarray(scores.argmax(1), np.int64)


def _scale_outputs(network: nn.Sequential, factor: float) -> None:
    with torch.no_grad():
        for parameter in network[-1].parameters():
            parameter.mul_(factor)
