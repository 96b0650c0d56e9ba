"""Levenberg-Marquardt: converge a small regressor to the minimum that stochastic training has approached.

Such a student needs large weights that nearly cancel. They lie at the end of a long, curved valley of the loss, where
minibatch steps make no progress. With J the Jacobian of the rows, a step p solves (2 J'J / N + damping) p = -gradient.
It is then corrected for the valley's curvature, as in geodesic acceleration.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from swishpress.execution.activations import collect_activations, count_layer_vectors
from swishpress.execution.batches import Batch
from swishpress.execution.student import Student
from swishpress.training.loss import TrainingBatch, sample_rademacher
from swishpress.training.objective import Objective
from swishpress.training.optimizers.preconditioner import Parametrization, Preconditioner


@dataclass(frozen=True)
class LevenbergMarquardtConfig:
    # A step costs the cube of the parameter count. Above this count, SOAP gets further in the same time.
    max_parameters: int = 400
    # The rows of the Jacobian, for each parameter.
    rows_per_parameter: int = 4
    # The multiplications of one step, besides its linear solve.
    multiplications_per_step: float = 5e8
    # The loss is computed on all training rows, or on this many chunks, which a small student cannot memorize.
    max_chunk_count: int = 4
    batches_per_chunk: int = 8
    # The prior variance of a preconditioned weight. Without a prior, a few outlying rows cause huge weights.
    prior_variance: float = 2.0
    # The relative noise on each layer's inputs: the largest rounding error of float16, or of a GPU's TF32.
    # Without it, the weights cancel so finely that the model is correct only in float32.
    activation_noise_std: float = 5e-4
    # As a fraction of the mean curvature.
    initial_damping: float = 1e-3
    # The search ends if no damping below this gives a lower loss.
    max_damping: float = 1e3
    # The damping is divided by this after an accepted step, until a step is first rejected.
    initial_damping_decrease: float = 5
    # The divisor from then on.
    damping_decrease: float = 2
    # The damping is multiplied by this after a rejected step.
    damping_increase: float = 3
    # Damping pulls the step towards this fraction of the previous step, instead of towards zero.
    momentum: float = 0.8
    # The number of curvature corrections in each step.
    correction_count: int = 2
    # It has converged when this many steps together reduce the loss by less than `min_improvement`.
    convergence_window: int = 8
    # A loss of 1 is about the tolerance.
    min_improvement: float = 0.02


CONFIG = LevenbergMarquardtConfig()


def is_small_regressor(student: Student, objective: Objective) -> bool:
    """Each layer must see each row once, which excludes shared layers, sequences and routers."""
    parameter_count = sum(tensor.numel() for weights in student.weights for tensor in weights.tensors)
    if not objective.is_least_squares or parameter_count > CONFIG.max_parameters:
        return False
    batch = objective.get_batch(0).inputs
    return {sum(counts) for counts in count_layer_vectors(student, batch).values()} == {batch.padded_row_count}


def train_by_levenberg_marquardt(
    student: Student,
    objective: Objective,
    label_weight: float,
    multiplication_budget: float,
    rng: np.random.Generator,
    get_elapsed_fraction: Callable[[], float] = lambda: 0,
) -> tuple[Student, int]:
    """Train a student for which `is_small_regressor` holds. Return it with the number of steps taken."""
    problem = _LeastSquaresProblem(student, objective, label_weight, rng)
    point = problem.initial_point
    step = torch.zeros_like(point)
    loss = problem.compute_loss(point)
    recent_losses = deque([math.inf], CONFIG.convergence_window)
    damping = CONFIG.initial_damping
    damping_decrease = CONFIG.initial_damping_decrease
    max_steps = multiplication_budget / (CONFIG.multiplications_per_step + 4 * len(point) ** 3)
    steps_taken = 0
    while steps_taken < max_steps and get_elapsed_fraction() < 1:
        if not recent_losses[0] - loss.item() >= CONFIG.min_improvement:
            break
        steps_taken += 1
        recent_losses.append(loss.item())
        (gradient,) = torch.autograd.grad(loss, point, materialize_grads=True)
        point = point.detach()
        local_model = problem.build_gauss_newton_model(point, recent_losses[-1])
        while damping < CONFIG.max_damping:
            trial_point = point + local_model.solve_step(gradient, damping, step)
            trial_loss = problem.compute_loss(trial_point)
            if trial_loss < loss:
                step = trial_point.detach() - point
                point = trial_point
                loss = trial_loss
                damping /= damping_decrease
                break
            step = step / 2
            damping *= CONFIG.damping_increase
            damping_decrease = CONFIG.damping_decrease
        else:
            break
    return problem.build_student(point.detach()), steps_taken


class _GaussNewtonModel:
    """`measure_change` returns a step's actual effect on the rows, which `jacobian` [rows, parameters] predicts."""

    def __init__(
        self, jacobian: Tensor, measure_change: Callable[[Tensor], Tensor], prior_factor: float, ridge: float
    ) -> None:
        self._jacobian = jacobian
        self._measure_change = measure_change
        self._scale = 2 * prior_factor / len(jacobian)
        self._curvature = (jacobian.T @ jacobian).double() * self._scale
        self._curvature.diagonal().add_(2 * ridge)

    def solve_step(self, gradient: Tensor, damping: float, previous_step: Tensor) -> Tensor:
        """Return zero if `damping` is too small to make the rounded curvature positive definite."""
        jacobian = self._jacobian
        absolute_damping = damping * self._curvature.diagonal().mean()
        root, error_code = torch.linalg.cholesky_ex(self._curvature + absolute_damping.expand(len(gradient)).diag())
        if error_code:
            return torch.zeros_like(previous_step)

        def solve_system(right_side: Tensor) -> Tensor:
            return torch.cholesky_solve(right_side.double()[:, None], root)[:, 0]

        step = solve_system(CONFIG.momentum * absolute_damping * previous_step - gradient)
        predicted_change = jacobian @ step.to(jacobian)
        for _ in range(CONFIG.correction_count):
            residual = (self._measure_change(step) - predicted_change).to(jacobian)
            step = step - solve_system(residual @ jacobian * self._scale)
        return step


class _LeastSquaresProblem:
    """The loss as a function of a point: the preconditioned parameters, flattened into one float64 vector."""

    def __init__(self, student: Student, objective: Objective, label_weight: float, rng: np.random.Generator) -> None:
        self._interpreter = student.interpreter
        self._objective = objective
        self._label_weight = label_weight
        self._rng = rng
        self._parametrization = Parametrization(student, objective.get_batch(0).inputs, has_logits=objective.has_logits)
        chunk_count = min(
            math.ceil(objective.sampler.batches_per_epoch / CONFIG.batches_per_chunk), CONFIG.max_chunk_count
        )
        chunks = (objective.get_batch(index, CONFIG.batches_per_chunk) for index in range(chunk_count))
        self._chunks = [replace(chunk, inputs=self._interpreter.preselect_inputs(chunk.inputs)) for chunk in chunks]
        self._noise_factors: dict[tuple[int, torch.Size], Tensor] = {}
        self._ridge = 1 / (CONFIG.prior_variance * sum(chunk.inputs.row_count for chunk in self._chunks))
        parameters = self._parametrization.initial_parameters
        self.initial_point = torch.cat([matrix.reshape(-1) for matrix in parameters]).double()

    def build_student(self, point: Tensor) -> Student:
        shapes = [matrix.shape for matrix in self._parametrization.initial_parameters]
        parts = point.split([shape.numel() for shape in shapes])
        return self._parametrization.build_student(
            [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        )

    def compute_loss(self, point: Tensor) -> Tensor:
        student = self.build_student(point.requires_grad_())

        def compute_chunk_loss(chunk: TrainingBatch) -> Tensor:
            outputs = student(chunk.inputs, lambda index, x: student.apply_layer(index, self._add_noise(index, x)))
            return self._objective.loss.compute_loss(chunk, outputs, self._label_weight)

        return torch.stack(list(map(compute_chunk_loss, self._chunks))).mean() * self._compute_prior_factor(point)

    def build_gauss_newton_model(self, point: Tensor, loss: float) -> _GaussNewtonModel:
        """Linearize the student at `point`, on newly sampled rows."""
        seed = int(self._rng.integers(2**32))
        batches = self._sample_batches(CONFIG.rows_per_parameter * len(point))
        student = self.build_student(point)
        inputs_by_layer = defaultdict[int, list[Tensor]](list)
        outputs_by_layer = defaultdict[int, list[Tensor]](list)

        def project_outputs(batch_outputs: list[list[Tensor]]) -> Tensor:
            """With random signs, one sum for each row gives J'J for all outputs at once, in expectation."""
            values = torch.cat([torch.cat(self._objective.loss.scale_outputs(outputs), 1) for outputs in batch_outputs])
            return (values * sample_rademacher(values, torch.Generator().manual_seed(seed))).sum(1)

        def record_layer(layer_index: int, inputs: Tensor, outputs: Tensor) -> None:
            inputs_by_layer[layer_index].append(inputs.detach())
            outputs_by_layer[layer_index].append(outputs)

        def record_batch(batch: Batch) -> list[Tensor]:
            outputs = collect_activations(student, batch, record_layer, requires_grad=True)
            return self._interpreter.flatten_outputs(batch, outputs)

        projections = project_outputs(list(map(record_batch, batches)))

        def measure_change(step: Tensor) -> Tensor:
            moved_student = self.build_student(point + step)
            return project_outputs(list(map(moved_student, batches))) - projections.detach()

        layers = self._parametrization.layers
        layer_outputs = [outputs for layer_index in layers for outputs in outputs_by_layer[layer_index]]
        gradients = iter(torch.autograd.grad(projections.sum(), layer_outputs, materialize_grads=True))
        jacobians = []
        for layer_index, preconditioner in layers.items():
            assert isinstance(preconditioner, Preconditioner), "a small student has no adapters"
            inputs = _concatenate_rows(inputs_by_layer[layer_index], batches[0].row_count)
            layer_gradients = _concatenate_rows([next(gradients) for _ in batches], batches[0].row_count)
            jacobians.append(preconditioner.compute_jacobian(student.weights[layer_index], inputs, layer_gradients))
        prior_factor = self._compute_prior_factor(point).item()
        return _GaussNewtonModel(
            torch.cat(jacobians, 1), measure_change, prior_factor, self._ridge * loss / prior_factor
        )

    def _sample_batches(self, min_row_count: int) -> list[Batch]:
        batches = list[Batch]()
        while sum(batch.row_count for batch in batches) < min_row_count:
            index = int(self._rng.integers(CONFIG.batches_per_chunk * CONFIG.max_chunk_count))
            batches.append(self._interpreter.preselect_inputs(self._objective.get_batch(index).inputs))
        return batches

    def _add_noise(self, layer_index: int, inputs: Tensor) -> Tensor:
        """The noise is the same in every call, so that losses are comparable."""
        key = (layer_index, inputs.shape)
        if key not in self._noise_factors:
            noise = torch.from_numpy(self._rng.standard_normal(inputs.shape, np.float32)).to(inputs)
            self._noise_factors[key] = 1 + CONFIG.activation_noise_std * noise
        return inputs * self._noise_factors[key]

    def _compute_prior_factor(self, point: Tensor) -> Tensor:
        """A Gaussian prior on the weights, with the remaining loss as the noise variance."""
        return 1 + self._ridge * point.square().sum()


def _concatenate_rows(tensors: list[Tensor], row_count: int) -> Tensor:
    """Pad or truncate each tensor to `row_count` vectors first.

    A fixed batch size adds rows, and a router may drop one. That makes one step inaccurate, which is then rejected.
    """
    matrices = [tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors]
    return torch.cat([torch.nn.functional.pad(matrix, (0, 0, 0, row_count - len(matrix))) for matrix in matrices])
