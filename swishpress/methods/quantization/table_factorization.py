"""Factorize an embedding table into a few coefficients for each id, and a basis that maps them to its vector.

Let E [width, ids] be the table, R R' the second moment of the gradients by a looked-up vector, and w the ids' weights.
The loss is |R' (E - E^) diag(w)^½|², so the best coefficients are the leading principal components of R' E.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from swishpress.methods.linear_algebra import EPSILON, compute_damped_cholesky
from swishpress.methods.quantization.gptq import compute_damping
from swishpress.methods.quantization.grid import MatrixStatistics


@dataclass(frozen=True)
class TableFactorizationConfig:
    # The fraction of the weight that is divided equally among all ids, including those that the calibration rows lack.
    uniform_weight_fraction: float = 0.5
    # The ratio of consecutive ranks. Each is rounded to an even number, since a byte holds two 4-bit coefficients.
    rank_ratio: float = 1.1
    # Each component is divided by its variance to this power. At 0.5, all have the same range. Somewhat less leaves the
    # minor ones room for the errors that GPTQ moves into them.
    whitening_exponent: float = 0.4
    # A component counts as having at least this fraction of the first one's variance.
    min_relative_variance: float = 1e-6
    # The ids whose outer products are summed at once.
    chunk_size: int = 4096


CONFIG = TableFactorizationConfig()


def list_table_ranks(max_rank: int) -> list[int]:
    """Return the ranks to consider, in ascending order and below `max_rank`."""
    step_count = int(np.log(max_rank) / np.log(CONFIG.rank_ratio))
    ranks = 2 * np.round(max_rank / CONFIG.rank_ratio ** np.arange(step_count) / 2).astype(int)
    return [int(rank) for rank in np.unique(ranks) if 0 < rank < max_rank]


class TableFactorizer:
    """`statistics` has E and the gradients. `id_sensitivities` is as for `estimate_grid_error`."""

    def __init__(self, statistics: MatrixStatistics, id_sensitivities: Tensor) -> None:
        matrix = statistics.matrix
        total_sensitivity = id_sensitivities.sum()
        weights = torch.lerp(
            id_sensitivities / total_sensitivity,
            id_sensitivities.new_tensor(1 / len(id_sensitivities)),
            CONFIG.uniform_weight_fraction,
        )
        chunks = zip(matrix.split(CONFIG.chunk_size, 1), weights.split(CONFIG.chunk_size), strict=True)
        moment = weights.new_zeros(len(matrix), len(matrix))
        for columns, column_weights in chunks:
            moment.addmm_(columns * column_weights, columns.double().T)
        gradients = statistics.inputs.double()
        root = compute_damped_cholesky(gradients.T @ gradients / len(gradients), compute_damping(gradients))
        variances, directions = torch.linalg.eigh(root.T @ moment @ root)
        variances = variances.flip(0).clamp(min=0)
        self._component_errors = variances * total_sensitivity
        variances = variances.clamp(min=CONFIG.min_relative_variance * variances[0] + EPSILON)
        components = root @ directions.flip(1)
        scales = (variances / variances[0]) ** CONFIG.whitening_exponent * variances[0].sqrt()
        self._projection = (components / scales).T
        # The regression of the vectors on the coefficients, which needs no inverse of R.
        self._basis = (moment @ components * (scales / variances)).T

    def get_truncation_error(self, rank: int) -> float:
        return float(self._component_errors[rank:].sum())

    def project_statistics(self, statistics: MatrixStatistics, rank: int) -> tuple[MatrixStatistics, Tensor]:
        """Return the coefficients of any columns of E with their gradients, and the basis [rank, width].

        The components are mixed by a rotation, so that GPTQ can move each coefficient's error into the minor ones.
        """
        draws = torch.randn(rank, rank, dtype=torch.float64, generator=torch.Generator().manual_seed(rank))
        rotation = torch.linalg.qr(draws).Q.to(self._basis)
        projection = (rotation @ self._projection[:rank]).float()
        basis = (rotation @ self._basis[:rank]).float()
        return MatrixStatistics(projection @ statistics.matrix, statistics.inputs @ basis.T), basis
