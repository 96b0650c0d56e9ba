"""The measurements of `bench.gpu`. Each runs in a process of its own, on random or generated models."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import swishpress
from bench.workloads import build_swish_mlp, sample_friedman_function, train_network, write_mlp_onnx
from swishpress.api.report import Hyperparameters
from swishpress.graph.signature import Inputs
from swishpress.importers.live_module import export_module
from swishpress.job_setup import prepare_search
from swishpress.problem import load_problem
from swishpress.search.driver import CONFIG as DRIVER_CONFIG
from swishpress.staging import stage_input_files
from swishpress.training.objective import Objective, ObjectiveSpec
from swishpress.training.trainer import train_students

_LLAMA_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
# The first two are the shapes of SmolLM2-135M and Llama 3.2 1B.
_LLAMA_SHAPES = {
    "135M": (49_152, 576, 1536, 30, 9, 3),
    "1B": (128_256, 2048, 8192, 16, 32, 8),
    "tiny": (96, 64, 128, 1, 4, 2),
}
_HYPERPARAMETERS = Hyperparameters(rate=0.003, decay=0.01, jitter=0, trust=0)
# 4 bits and a float16 scale for every 32 weights are 0.14 of float32. The rest is for norms and input scales.
_FOUR_BIT_SIZE_RATIO = 0.15


@dataclass(frozen=True)
class Setup:
    """With `is_tiny`, every size is reduced until the run only shows that the code works."""

    device: str
    directory: Path
    is_tiny: bool

    def select_size(self, full_size: int, tiny_size: int) -> int:
        return tiny_size if self.is_tiny else full_size

    def get_llama_path(self, name: str) -> Path:
        return self.directory / name / "model.onnx"


def measure_student_steps(setup: Setup) -> tuple[float, float]:
    """Return the student steps a second of one stack, with its setup, and of an eager Adam loop on one student."""
    step_count = setup.select_size(2000, 3)
    student_count = setup.select_size(256, 2)
    x, _ = sample_friedman_function(setup.select_size(50_000, 2000))
    module = build_swish_mlp(8, 24, 24, 24, 1)
    objective, _ = _create_objective(setup, write_mlp_onnx(module, setup.directory / "student.onnx"), x)
    data = objective.create_training_set(range(32))
    students = [objective.teacher.network] * student_count
    inputs = torch.from_numpy(x).to(setup.device)
    targets = module.to(setup.device)(inputs).detach()
    optimizer = torch.optim.Adam(module.parameters())

    def train_stack(step_count: int) -> None:
        train_students(students, data, _HYPERPARAMETERS, step_count, np.random.default_rng(0))

    def train_eagerly(step_count: int) -> None:
        for row_indices in torch.randint(len(x), (step_count, objective.vectors_per_batch), device=setup.device):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(module(inputs[row_indices]), targets[row_indices]).backward()
            optimizer.step()

    stack_rate = student_count * _measure_step_rate(setup, train_stack, step_count)
    return stack_rate, _measure_step_rate(setup, train_eagerly, step_count)


def measure_smallest_size(setup: Setup, device: str, time_budget: float) -> int:
    """Return the multiplications of `goal=smallest`'s result. A CPU gets two threads."""
    if device == "cpu":
        torch.set_num_threads(2)
    torch.manual_seed(0)
    x, y = sample_friedman_function(setup.select_size(50_000, 3000), noise_std=0.05)
    module = build_swish_mlp(8, *[setup.select_size(128, 16)] * 3, 1)
    train_network(module, x[: len(x) // 2], y[: len(x) // 2], epochs=10)
    path = write_mlp_onnx(module, setup.directory / f"teacher-{time_budget}.onnx")
    options: dict[str, Any] = {"tolerance": 0.5, "step_budget": 0} if setup.is_tiny else {}
    result = swishpress.compress(path, (x, y), goal="smallest", device=device, time_budget=time_budget, **options)
    return result.report.compressed.multiplications or 0


def export_llama(setup: Setup, name: str) -> None:
    path = setup.get_llama_path(name)
    path.parent.mkdir()
    export_module(_create_llama(name), {"input_ids": _generate_tokens(setup)["input_ids"][:2]}, path)


def measure_distillation(setup: Setup, name: str) -> tuple[float, float]:
    """Return the tokens a second of the trainer, with its setup, and of an eager bfloat16 AdamW loop.

    Both train a student of the teacher's shape, on batches of the same size. The eager loop trains every weight.
    """
    step_count = setup.select_size(100, 2)
    rows = _generate_tokens(setup)
    objective, options = _create_objective(setup, setup.get_llama_path(name), rows)
    batch_shape = (objective.vectors_per_batch // objective.teacher.vectors_per_row, rows["input_ids"].shape[1])

    def train_adapters(step_count: int) -> None:
        data = objective.create_training_set(range(step_count))
        students = [objective.teacher.network]
        train_students(students, data, _HYPERPARAMETERS, step_count, np.random.default_rng(0), **options)

    trainer_rate = _measure_step_rate(setup, train_adapters, step_count)
    with torch.device(setup.device):
        student = _create_llama(name)
    teacher = copy.deepcopy(student).to(torch.bfloat16).eval()
    optimizer = torch.optim.AdamW(student.parameters(), 1e-5, fused=True)

    def train_eagerly(step_count: int) -> None:
        for tokens in torch.randint(student.config.vocab_size, (step_count, *batch_shape), device=setup.device):
            with torch.autocast(setup.device, torch.bfloat16):
                with torch.no_grad():
                    probabilities = teacher(tokens, use_cache=False).logits.softmax(2)
                logits = student(tokens, use_cache=False).logits
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), probabilities.flatten(0, 1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    eager_rate = _measure_step_rate(setup, train_eagerly, step_count)
    return trainer_rate * objective.vectors_per_batch, eager_rate * objective.vectors_per_batch


def measure_job(setup: Setup, name: str, is_four_bit: bool) -> tuple[float, str]:
    """Return a job's seconds and its verdict or error code. Random weights are not expected to pass."""
    path = setup.get_llama_path(name)
    options: dict[str, Any] = {"step_budget": 0} if setup.is_tiny else {}
    if is_four_bit:
        byte_count = sum(file.stat().st_size for file in path.parent.iterdir())
        options |= {"goal": "closest", "max_bytes": int(_FOUR_BIT_SIZE_RATIO * byte_count), "max_opset": 21}
    start_time = time.perf_counter()
    try:
        outcome = str(swishpress.compress(path, _generate_tokens(setup), device=setup.device, **options).report.verdict)
    except swishpress.SwishpressError as error:
        if error.result is None:
            raise
        outcome = str(error.code)
    return time.perf_counter() - start_time, outcome


def _create_llama(name: str) -> Any:
    torch.manual_seed(0)
    fields = dict(zip(_LLAMA_FIELDS, _LLAMA_SHAPES[name], strict=True))
    return transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(fields | {"tie_word_embeddings": True}))


def _generate_tokens(setup: Setup) -> Inputs:
    shape = (setup.select_size(2000, 100), setup.select_size(64, 8))
    return {"input_ids": np.random.default_rng(0).integers(setup.select_size(49_152, 96), size=shape)}


def _create_objective(setup: Setup, path: Path, rows: Any) -> tuple[Objective, dict[str, Any]]:
    """Return a search's objective, and the keyword arguments with which it would call `train_students`."""
    options = swishpress.Options(time_budget=10)
    with stage_input_files(path, rows, None, None, None, options) as files:
        search = prepare_search(load_problem(files, options), options, torch.device(setup.device), accept=None)
    spec = ObjectiveSpec(search.tolerance, DRIVER_CONFIG.search_batch_size, uses_labels=False)
    objective = Objective(search.teacher, spec, search.plan)
    model = search.teacher.network.model
    mode = search.plan.get_training_mode(model, objective.vectors_per_batch)
    return objective, {"uses_adapters": search.plan.get_student_profile(model).uses_adapters, "mode": mode}


def _measure_step_rate(setup: Setup, run_steps: Callable[[int], None], step_count: int) -> float:
    """Two steps run first, to load the kernels."""

    def get_synchronized_time() -> float:
        # Reading a value waits for all queued kernels.
        torch.zeros((), device=setup.device).item()
        return time.perf_counter()

    run_steps(2)
    start_time = get_synchronized_time()
    run_steps(step_count)
    return step_count / (get_synchronized_time() - start_time)
