"""Factorize one layer at a given rank, minimizing the loss on the calibration rows.

With Y and R as in `calibration`, the loss at rank r is smallest for Y^ = Y R U U' R^-1, where U holds the top r
eigenvectors of R' cov(Y) R. The sum of the other eigenvalues is the error.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from swishpress.memory import release_freed_memory
from swishpress.methods.calibration import Calibration
from swishpress.methods.linear_algebra import EPSILON, compute_damped_cholesky
from swishpress.methods.statistics import LayerStatistics


@dataclass(frozen=True)
class FactorizationConfig:
    # Added to the inputs' covariance, as a fraction of their mean variance. Any rank that the rows do not need then
    # goes to the largest weights.
    weight_prior: float = 1e-8
    # A sketch has this fraction more columns than the rank.
    sketch_oversampling: float = 1 / 8
    # Whitening a direction under this fraction of the largest eigenvalue would only amplify rounding errors.
    min_relative_eigenvalue: float = 1e-10
    # The damping of the regression on the whitened directions.
    whitened_damping: float = 1e-6
    # The rows that are converted to float64 at once.
    float64_chunk_rows: int = 512


CONFIG = FactorizationConfig()


class Factorizer:
    """`rank_errors` has, by layer key, the error at each rank from 0 up, for each layer that has been analyzed."""

    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self.rank_errors: dict[str, Tensor] = {}

    def compute_rank_errors(self, statistics: LayerStatistics) -> Tensor:
        sensitivity, scale = statistics.scaled_sensitivity
        eigenvalues = torch.linalg.eigvalsh(_compute_output_covariance(statistics.input_covariance, sensitivity))
        self.rank_errors[statistics.layer.key] = _sum_discarded_eigenvalues(eigenvalues, scale)
        return self.rank_errors[statistics.layer.key]

    def factorize_exactly(
        self, key: str, matrix: Tensor, input_covariance: Tensor, output_indices: Tensor | slice, rank: int
    ) -> list[Tensor]:
        """Return two factors for `matrix`, whose columns are the `output_indices` of the calibrated layer."""
        root, scale = self.calibration.compute_sensitivity_root(key, output_indices)
        sensitivity = matrix.to(root) @ root
        eigenvalues, eigenvectors = torch.linalg.eigh(_compute_output_covariance(input_covariance, sensitivity))
        self.rank_errors.setdefault(key, _sum_discarded_eigenvalues(eigenvalues, scale))
        basis = eigenvectors.flip(1)[:, :rank]
        return _balance_factors(sensitivity @ basis, torch.linalg.solve_triangular(root.T, basis, upper=True).T)

    def factorize_by_sketch(
        self, key: str, matrix: Tensor, inputs: Tensor, output_indices: Tensor | slice, rank: int
    ) -> list[Tensor]:
        """As `factorize_exactly`, from the centered `inputs` X, with a random R that is little wider than `rank`.

        That R has no inverse, so the second factor is the regression of Y on X V, where V is the first factor.
        """
        inputs = inputs.to(matrix)
        prior = CONFIG.weight_prior * inputs.var().item() + EPSILON

        def compute_covariance(projection: Tensor, projected_inputs: Tensor) -> Tensor:
            covariance = (projection.T @ projection).double().mul_(prior)
            for rows in map(Tensor.double, projected_inputs.split(CONFIG.float64_chunk_rows)):
                covariance.addmm_(rows.T, rows, alpha=1 / len(inputs))
            return covariance

        def compute_whitened_factor() -> Tensor:
            width = max(self.calibration.config.sketch_width, rank + int(rank * CONFIG.sketch_oversampling))
            sensitivity, scale = self.calibration.compute_sensitivity_root(key, output_indices, sketch_width=width)
            sensitivity = matrix @ sensitivity.to(matrix)
            eigenvalues, eigenvectors = torch.linalg.eigh(compute_covariance(sensitivity, inputs @ sensitivity))
            self.rank_errors.setdefault(key, _sum_discarded_eigenvalues(eigenvalues, scale))
            stds = eigenvalues.clamp(min=CONFIG.min_relative_eigenvalue * eigenvalues[-1].item() + EPSILON).sqrt()
            return torch.mm(sensitivity, eigenvectors.div_(stds).to(matrix).flip(1)[:, :rank])

        first = compute_whitened_factor()
        release_freed_memory(collect_garbage=False)
        hidden = inputs @ first
        root = compute_damped_cholesky(compute_covariance(first, hidden), CONFIG.whitened_damping).to(matrix)
        cross_covariance = torch.addmm(first.T, hidden.T, inputs, beta=prior, alpha=1 / len(inputs))
        del hidden
        return _balance_factors(first, torch.cholesky_solve(cross_covariance @ matrix, root))


def _balance_factors(first: Tensor, second: Tensor) -> list[Tensor]:
    """Rescale in place to equal norms, which suits the optimizer and the narrow range of float16."""
    scales = (second.norm(dim=1) / first.norm(dim=0).clamp(min=EPSILON)).sqrt().clamp(1e-12, 1e12)
    return [first.mul_(scales), second.div_(scales[:, None])]


def _compute_output_covariance(input_covariance: Tensor, sensitivity: Tensor) -> Tensor:
    """Return R' cov(Y) R, where `sensitivity` is W R."""
    prior = CONFIG.weight_prior * input_covariance.diagonal().mean().item() + EPSILON
    return sensitivity.T @ sensitivity.addmm(input_covariance.to(sensitivity), sensitivity, beta=prior)


def _sum_discarded_eigenvalues(eigenvalues: Tensor, scale: float) -> Tensor:
    """Return the error at each rank from 0 up. `eigenvalues` are ascending."""
    return torch.nn.functional.pad(eigenvalues.cpu().double(), (1, 0)).clamp(min=0).cumsum(0).flip(0) * scale**2
