"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each matrix's gradient covariances.

Small networks are ill-conditioned, and SOAP needs several times fewer steps on them than Adam. `Soap.step` is a pure
function of the state, so that it can be compiled to a graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class SoapConfig:
    # The decay of the gradient's moving average: Adam's beta1.
    momentum_decay: float = 0.9
    # The decay of the squared gradient's moving average: Adam's beta2.
    second_moment_decay: float = 0.98
    # The decay of the moving averages of G @ G.T and G.T @ G.
    covariance_decay: float = 0.98
    # Added to the root of the second moment.
    epsilon: float = 1e-12
    # Added to the diagonal of a normalized covariance in orthogonal iteration, so that it has full rank.
    covariance_damping: float = 1e-7
    # The eigenbases are refreshed every `largest basis dimension // dimensions_per_refresh_step` steps.
    dimensions_per_refresh_step: int = 4
    # The lower limit of that interval.
    min_refresh_interval: int = 10
    # The eigenbases change more slowly as training proceeds, so the interval grows after this many refreshes.
    early_refresh_count: int = 10
    # The factor by which it grows.
    late_interval_factor: int = 10


CONFIG = SoapConfig()


class _MatrixState(NamedTuple):
    """One parameter matrix and its optimizer state.

    The moments are in the eigenbasis. A dimension that is not preconditioned has a 1 x 1 basis and covariance.
    All tensors may have a leading axis of independent matrices.
    """

    parameters: Tensor
    momentum: Tensor
    second_moment: Tensor
    left_basis: Tensor
    right_basis: Tensor
    left_covariance: Tensor
    right_covariance: Tensor

    @classmethod
    def from_parameters(cls, parameters: Tensor, max_dimension: int) -> "_MatrixState":
        left_basis, right_basis = (
            torch.eye(size if size <= max_dimension else 1).to(parameters).repeat(*parameters.shape[:-2], 1, 1)
            for size in parameters.shape[-2:]
        )
        return cls(
            parameters=parameters,
            momentum=torch.zeros_like(parameters),
            second_moment=torch.zeros_like(parameters),
            left_basis=left_basis,
            right_basis=right_basis,
            left_covariance=torch.zeros_like(left_basis),
            right_covariance=torch.zeros_like(right_basis),
        )

    def to_eigenbasis(self, matrix: Tensor) -> Tensor:
        if self.left_basis.shape[-1] > 1:
            matrix = self.left_basis.mT @ matrix
        return matrix @ self.right_basis if self.right_basis.shape[-1] > 1 else matrix

    def from_eigenbasis(self, matrix: Tensor) -> Tensor:
        if self.left_basis.shape[-1] > 1:
            matrix = self.left_basis @ matrix
        return matrix @ self.right_basis.mT if self.right_basis.shape[-1] > 1 else matrix

    def apply_gradient(self, gradient: Tensor, learning_rate: Tensor, weight_decay: float) -> "_MatrixState":
        """Return the next state. The update is divided by the square root of the matrix's row count."""
        rotated_gradient = self.to_eigenbasis(gradient)
        momentum = self.momentum.lerp(rotated_gradient, 1 - CONFIG.momentum_decay)
        second_moment = self.second_moment.lerp(rotated_gradient * rotated_gradient, 1 - CONFIG.second_moment_decay)
        direction = self.from_eigenbasis(momentum / (second_moment.sqrt() + CONFIG.epsilon))
        decayed_parameters = self.parameters * (1 - weight_decay * learning_rate)
        return self._replace(
            parameters=decayed_parameters - direction * (learning_rate / gradient.shape[-2] ** 0.5),
            momentum=momentum,
            second_moment=second_moment,
            left_covariance=_update_covariance(self.left_covariance, gradient),
            right_covariance=_update_covariance(self.right_covariance, gradient.mT),
        )

    def refresh_eigenbases(self, *, is_first_step: bool) -> None:
        """Update the bases in place, and rotate the momentum into them.

        The first refresh is an eigendecomposition. Later, one step of orthogonal iteration tracks the eigenvectors.
        """
        momentum = self.from_eigenbasis(self.momentum).clone()
        for basis, covariance in ((self.left_basis, self.left_covariance), (self.right_basis, self.right_covariance)):
            if basis.shape[-1] <= 1:
                continue
            normalized = (covariance / covariance.amax((-2, -1), keepdim=True).clamp(min=1e-30)).nan_to_num(0, 0, 0)
            if is_first_step:
                basis.copy_(torch.linalg.eigh(normalized.double()).eigenvectors.flip(-1))
            else:
                basis.copy_(torch.linalg.qr(normalized @ basis + CONFIG.covariance_damping * basis).Q)
        self.momentum.copy_(self.to_eigenbasis(momentum))
        if is_first_step:
            # Both moments hold a single gradient, so the second moment in the new basis follows from the momentum.
            moment_ratio = (1 - CONFIG.second_moment_decay) / (1 - CONFIG.momentum_decay) ** 2
            self.second_moment.copy_(self.momentum.square() * moment_ratio)


class Soap:
    """The optimizer. A dimension of a matrix is preconditioned if it is at most `max_preconditioned_dimension`.

    Attributes:
        initial_state: The state before the first step. A state is a flat list of tensors, opaque to the caller.
    """

    def __init__(self, matrices: Sequence[Tensor], weight_decay: float, max_preconditioned_dimension: int) -> None:
        matrix_states = [_MatrixState.from_parameters(matrix, max_preconditioned_dimension) for matrix in matrices]
        self.initial_state = [tensor for matrix_state in matrix_states for tensor in matrix_state]
        self._weight_decay = weight_decay
        max_basis_size = max(max(state.left_basis.shape[-1], state.right_basis.shape[-1]) for state in matrix_states)
        self._refresh_interval = max(CONFIG.min_refresh_interval, max_basis_size // CONFIG.dimensions_per_refresh_step)

    def get_parameters(self, state: list[Tensor]) -> list[Tensor]:
        return [matrix_state.parameters for matrix_state in _split_state(state)]

    def step(
        self, state: list[Tensor], compute_loss: Callable[[list[Tensor]], Tensor], learning_rate: Tensor
    ) -> list[Tensor]:
        """Return the state after one step on `compute_loss(parameters)`. `state` is unchanged."""
        parameters = [matrix.detach().requires_grad_() for matrix in self.get_parameters(state)]
        gradients = torch.autograd.grad(compute_loss(parameters), parameters, materialize_grads=True)
        next_state = list[Tensor]()
        for matrix_state, gradient in zip(_split_state(state), gradients, strict=True):
            next_state += matrix_state.apply_gradient(gradient, learning_rate, self._weight_decay)
        return next_state

    def refresh_eigenbases(self, state: list[Tensor], steps_taken: int) -> None:
        """Update the eigenbases in `state` in place, if a refresh is due. Call this after every step."""
        interval = self._refresh_interval
        if steps_taken >= CONFIG.early_refresh_count * interval:
            interval *= CONFIG.late_interval_factor
        if steps_taken % interval == 1:
            for matrix_state in _split_state(state):
                matrix_state.refresh_eigenbases(is_first_step=steps_taken == 1)


def _update_covariance(covariance: Tensor, gradient: Tensor) -> Tensor:
    if covariance.shape[-1] <= 1:
        return covariance
    return covariance.lerp(gradient @ gradient.mT, 1 - CONFIG.covariance_decay)


def _split_state(state: list[Tensor]) -> list[_MatrixState]:
    field_count = len(_MatrixState._fields)
    return [_MatrixState(*state[start : start + field_count]) for start in range(0, len(state), field_count)]
