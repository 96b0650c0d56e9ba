"""Size a job's work for its model, device and time budget.

Work is counted in multiply-accumulates (MACs), and not measured with a clock, so that a job is reproducible.
"""

from dataclasses import dataclass

import numpy as np
import torch

from swishpress.graph.model import ModelGraph


@dataclass(frozen=True)
class PlanningConfig:
    # Above this many weights, copies of a model and passes over the dataset have to be limited.
    max_small_weight_count: int = 2**23
    # The assumed throughput of one CPU core.
    macs_per_second: float = 2e10
    # A GPU counts as this many cores.
    cores_per_gpu: int = 100

    # Small students are trained together, up to this many, and this many multiplications per row in total. Beyond
    # that, a step's arithmetic outweighs the overhead of its operators, and nothing is gained.
    cpu_stack_size: int = 8
    cpu_stack_multiplications: int = 2000
    gpu_stack_size: int = 256
    gpu_stack_multiplications: int = 2_000_000

    # One onnxruntime pass over the test rows may take this fraction of the time budget on two cores,
    split_budget_fraction: float = 0.05
    # or this multiple of it on all the cores of a job whose trials are validated on a GPU,
    gpu_split_factor: int = 2
    # or this many MACs, if that is more.
    min_split_macs: float = 2e11
    min_split_row_count: int = 10

    # The rows on which the torch interpreter is compared with onnxruntime.
    parity_row_count: int = 64
    large_model_parity_row_count: int = 2

    # The vectors per layer on which a small model is calibrated.
    calibration_vector_count: int = 4096
    # Fewer vectors than this do not estimate a layer's covariance.
    min_calibration_vector_count: int = 1024
    # The activations that one layer of a large sequence model may hold, plus one for every 32 bytes of weights.
    max_calibration_value_count: int = 2**24
    gpu_max_calibration_value_count: int = 2**27
    # One pruning step costs about this many forward passes over the calibration vectors.
    passes_per_pruning_step: int = 5
    # The fraction of the budget for each pruning step of a large model, and for the only one.
    pruning_budget_fraction: float = 0.05
    single_pruning_budget_fraction: float = 0.2

    # The fraction of the budget for each training run of a large model.
    training_budget_fraction: float = 0.07
    min_step_count: int = 8
    # The fixed cost of an optimizer step.
    step_overhead_macs: int = 10**7
    # Many layers write to a transformer's residual stream at once, so each must change less.
    attention_learning_rate_scale: float = 0.03
    # On a GPU, a step whose dense layers have more inputs and outputs than this recomputes them in the backward pass.
    max_stored_activation_count: int = 2**29


CONFIG = PlanningConfig()
# A checkpoint that stores no `split_core_count` was written with this one.
DEFAULT_SPLIT_CORE_COUNT = 2


@dataclass(frozen=True)
class StudentProfile:
    """How one student is handled. A large MLP that has been pruned far enough gets a small model's profile.

    Attributes:
        is_expensive: Copying or evaluating it takes a noticeable part of the memory or time budget.
        uses_adapters: Its large matrices are trained through LoRA adapters.
    """

    is_expensive: bool = False
    uses_adapters: bool = False
    learning_rate_scale: float = 1.0


@dataclass(frozen=True)
class TrainingMode:
    """How a training step trades precision and arithmetic for time and memory. Parameters are never reduced.

    Attributes:
        uses_tf32: float32 products round their inputs to 11 significant bits.
        uses_bfloat16: The forward pass runs under bfloat16 autocast.
        recomputes_activations: Activation checkpointing.
    """

    uses_tf32: bool = False
    uses_bfloat16: bool = False
    recomputes_activations: bool = False


FULL_PRECISION = TrainingMode()


@dataclass(frozen=True)
class TrainingBudget:
    """Converts between optimizer steps and MACs. `max_macs` is None if the model is too small to need a limit."""

    vectors_per_step: int
    max_macs: float | None = None

    def estimate_macs(self, multiplications: float, step_count: int) -> float:
        """A backward pass costs twice the forward pass."""
        return step_count * (CONFIG.step_overhead_macs + 3 * self.vectors_per_step * multiplications)

    def limit_step_count(self, step_count: int, multiplications: float, budget_fraction: float | None = None) -> int:
        """Return at most `step_count` steps, within `budget_fraction` of the budget."""
        if self.max_macs is None:
            return step_count
        available_macs = (budget_fraction or CONFIG.training_budget_fraction) * self.max_macs
        return min(step_count, max(CONFIG.min_step_count, int(available_macs / self.estimate_macs(multiplications, 1))))


@dataclass(frozen=True)
class ExecutionPlan:
    """Every decision that depends on the model's size or on the device.

    Attributes:
        max_concurrency: The number of trials that may run at once.
        max_macs: What the time budget is assumed to be worth, or None for a small model.
        is_memory_bound: Freed memory is returned to the system between steps, and fewer batches are cached.
        has_few_training_steps: The model is a large transformer, and the budget holds too few steps to recover from
            pruning. Trials then prune the teacher directly, are quantized at once, and ignore per-row labels.
    """

    device: torch.device
    max_concurrency: int = 1
    max_macs: float | None = None
    calibration_vector_count: int = CONFIG.calibration_vector_count
    is_memory_bound: bool = False
    has_few_training_steps: bool = False

    @property
    def max_stack_size(self) -> int:
        return CONFIG.cpu_stack_size if self.device.type == "cpu" else CONFIG.gpu_stack_size

    @property
    def max_stack_multiplications(self) -> int:
        return CONFIG.cpu_stack_multiplications if self.device.type == "cpu" else CONFIG.gpu_stack_multiplications

    def get_student_profile(self, model: ModelGraph) -> StudentProfile:
        is_large = _is_large(model)
        has_attention = bool(model.attention_nodes)
        return StudentProfile(
            is_expensive=is_large or self.has_few_training_steps,
            uses_adapters=is_large or has_attention,
            learning_rate_scale=CONFIG.attention_learning_rate_scale if has_attention else 1.0,
        )

    def get_training_mode(self, model: ModelGraph, vectors_per_step: int) -> TrainingMode:
        """A small student gains nothing from reduced precision, since its step is mostly kernel launches.

        Only a transformer gets bfloat16. An MLP's inputs may be unnormalized, and vary only beyond its 8 bits.
        """
        if self.device.type == "cpu" or not _is_large(model):
            return FULL_PRECISION
        activation_count = vectors_per_step * sum(len(layer.uses) * sum(layer.shape) for layer in model.all_layers)
        return TrainingMode(
            uses_tf32=True,
            uses_bfloat16=bool(model.attention_nodes),
            recomputes_activations=activation_count > CONFIG.max_stored_activation_count,
        )


def plan_execution(
    model: ModelGraph, device: torch.device, time_budget: float, vectors_per_row: int, *, prunes_once: bool = False
) -> ExecutionPlan:
    """`prunes_once` says that the goal needs only one pruning step, which may then take more of the budget."""
    is_on_cpu = device.type == "cpu"
    max_concurrency = torch.get_num_threads() if is_on_cpu else 1
    if not _is_large(model):
        return ExecutionPlan(device, max_concurrency)

    core_count = torch.get_num_threads() if is_on_cpu else CONFIG.cores_per_gpu
    max_macs = time_budget * CONFIG.macs_per_second * core_count
    pruning_fraction = CONFIG.single_pruning_budget_fraction if prunes_once else CONFIG.pruning_budget_fraction
    is_transformer = bool(model.attention_nodes)
    return ExecutionPlan(
        device,
        max_concurrency=1 if is_transformer else max_concurrency,
        max_macs=max_macs,
        calibration_vector_count=_count_calibration_vectors(
            model, device, pruning_fraction * max_macs, vectors_per_row
        ),
        is_memory_bound=True,
        has_few_training_steps=is_transformer,
    )


def count_split_cores(device: torch.device) -> int:
    """Return the number of cores that a new job's split is sized for. On a CPU it is the same on every machine.

    The checkpoint stores it, since a worker that resumes the job on any device must get the same split.
    """
    if device.type == "cpu":
        return DEFAULT_SPLIT_CORE_COUNT
    return CONFIG.gpu_split_factor * torch.get_num_threads()


def count_evaluation_rows(macs_per_row: int, time_budget: float, core_count: int) -> int:
    """Return the largest size of the validation split and of the test split."""
    budget_macs = CONFIG.split_budget_fraction * core_count * CONFIG.macs_per_second * time_budget
    return max(CONFIG.min_split_row_count, int(max(budget_macs, CONFIG.min_split_macs) / macs_per_row))


def count_parity_rows(model: ModelGraph) -> int:
    if _is_large(model):
        return CONFIG.large_model_parity_row_count
    return min(CONFIG.parity_row_count, model.signature.rows_per_call)


def count_weight_bytes(model: ModelGraph) -> int:
    """Return the size of the dense layers' matrices, in proportion to which a job may hold activations."""
    return sum(layer.weight_count * int(layer.stored_dtype.itemsize) for layer in model.all_layers)


def should_validate_on_device(model: ModelGraph, device: torch.device) -> bool:
    """onnxruntime on a CPU runs a small model in less time than a GPU takes to launch its kernels."""
    return device.type != "cpu" and _is_large(model)


def _is_large(model: ModelGraph) -> bool:
    return sum(layer.weight_count for layer in model.all_layers) > CONFIG.max_small_weight_count


def _count_calibration_vectors(
    model: ModelGraph, device: torch.device, available_macs: float, vectors_per_row: int
) -> int:
    max_vector_count = CONFIG.calibration_vector_count
    if vectors_per_row > 1:
        max_width = max(layer.shape[0] for layer in model.layers)
        is_on_cpu = device.type == "cpu"
        max_value_count = CONFIG.max_calibration_value_count if is_on_cpu else CONFIG.gpu_max_calibration_value_count
        max_value_count += count_weight_bytes(model) // 32
        max_vector_count = max(max_vector_count, max_value_count // max_width)
    affordable_count = available_macs / (CONFIG.passes_per_pruning_step * model.multiplications)
    return int(np.clip(affordable_count, CONFIG.min_calibration_vector_count, max_vector_count))
