"""Train students on their teacher's outputs with SOAP, for a given number of steps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from swishpress.api.report import Hyperparameters
from swishpress.execution.student import Student
from swishpress.planning import FULL_PRECISION, TrainingMode
from swishpress.training.compiled_step import compile_step
from swishpress.training.input_noise import InputNoise
from swishpress.training.loss import TrainingBatch
from swishpress.training.objective import TrainingSet
from swishpress.training.optimizers.preconditioner import Parametrization
from swishpress.training.optimizers.soap import Soap
from swishpress.training.precision import run_forward_pass, use_training_precision
from swishpress.training.student_stack import LayerFunctions, StudentStack


@dataclass(frozen=True)
class ScheduleConfig:
    # The learning rate rises linearly over this many steps,
    warm_up_steps: int = 30
    # or over this fraction of the steps, if that is fewer.
    max_warm_up_fraction: float = 0.25
    # It falls linearly to zero over this last fraction of the steps.
    decay_fraction: float = 0.7


CONFIG = ScheduleConfig()


def train_students(
    students: Sequence[Student],
    data: TrainingSet,
    hyperparameters: Hyperparameters,
    step_count: int,
    rng: np.random.Generator,
    get_elapsed_fraction: Callable[[], float] = lambda: 0,
    *,
    uses_adapters: bool = False,
    mode: TrainingMode = FULL_PRECISION,
    on_snapshot: Callable[[Callable[[], Student]], object] = lambda _: None,
) -> tuple[list[Student], int]:
    """Train `students` together on the same batches. Return them, and the number of steps taken.

    Several students must meet the conditions of `StudentStack`.
    If `get_elapsed_fraction` of the time budget runs ahead of the steps, the schedule is compressed, not truncated.
    With `uses_adapters`, large matrices are trained through LoRA adapters.
    `on_snapshot` is called once, with a function that returns the first student in its current state at any later time.
    """
    if not step_count:
        return list(students), 0
    widest = students[0]

    @functools.lru_cache(len(data.indices) if data.is_cached else 0)
    def get_batch(index: int) -> TrainingBatch:
        with use_training_precision(mode):
            batch = data.get_batch(index)
        return replace(batch, inputs=widest.interpreter.preselect_inputs(batch.inputs))

    first_batch = get_batch(data.indices[0])
    parametrizations = [
        Parametrization(student, first_batch.inputs, has_logits=data.has_logits, uses_adapters=uses_adapters)
        for student in students
    ]
    if not parametrizations[0].layers:
        return list(students), 0
    stack = StudentStack(parametrizations)
    optimizer = Soap(stack.initial_parameters, hyperparameters.decay, data.max_preconditioned_dimension)
    input_noise = InputNoise(widest, first_batch.inputs, hyperparameters.jitter, rng, data.unpaired_fraction)
    learning_rate = optimizer.initial_state[0].new_zeros(())

    def compute_next_state(state: list[Tensor], step_inputs: list[Tensor]) -> list[Tensor]:
        step_learning_rate, noise, *batch_tensors = step_inputs
        batch = first_batch.replace_tensors(batch_tensors)

        def compute_loss(layers: LayerFunctions) -> Tensor:
            outputs = run_forward_pass(
                widest, batch.inputs, lambda index, x: layers[index](input_noise.add_noise(index, x, noise)), mode
            )
            return data.compute_loss(batch, outputs, hyperparameters.trust)

        with use_training_precision(mode):
            return optimizer.step(state, lambda matrices: stack.sum_losses(matrices, compute_loss), step_learning_rate)

    # On a CPU, compiling pays off only where the operators are small. On a GPU, every operator is a kernel launch.
    repeat_count = 0 if uses_adapters and learning_rate.is_cpu else step_count
    example_inputs = [learning_rate, input_noise.sample_noise(), *first_batch.tensors]
    state, run_step = compile_step(compute_next_state, optimizer.initial_state, example_inputs, repeat_count)

    def get_current_students() -> list[Student]:
        all_parameters = stack.split_parameters(optimizer.get_parameters(state))
        return list(map(Parametrization.build_student, parametrizations, all_parameters))

    on_snapshot(lambda: get_current_students()[0])
    warm_up_steps = min(CONFIG.warm_up_steps, step_count * CONFIG.max_warm_up_fraction)
    steps_taken = 0
    while (progress := max(steps_taken / step_count, get_elapsed_fraction())) < 1:
        schedule = min(steps_taken / warm_up_steps, 1, (1 - progress) / CONFIG.decay_fraction)
        learning_rate.fill_(hyperparameters.rate * schedule)
        position = int(rng.random() * len(data.indices)) if data.is_cached else steps_taken
        run_step([learning_rate, input_noise.sample_noise(), *get_batch(data.indices[position]).tensors])
        steps_taken += 1
        optimizer.refresh_eigenbases(state, steps_taken)
    return (get_current_students() if steps_taken else list(students)), steps_taken
