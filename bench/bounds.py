"""Measure how often a test sample confirms a model whose mean loss is at its limit, for skewed loss distributions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from swishpress.evaluation.accumulator import ScoreAccumulator
from swishpress.evaluation.bounds import Clusters
from swishpress.evaluation.checks import compute_bounded_checks
from swishpress.graph.signature import Array
from swishpress.reporting.text import format_table
from swishpress.tasks.task import RowScores, to_difference

_LIMIT = 1.0
# The training and validation rows together are this many times the test rows.
_AUXILIARY_ROWS_PER_TEST_ROW = 4


@dataclass(frozen=True)
class LossDistribution:
    """`sample_losses(rng, cluster_count)` returns each cluster's increase in loss. Its expectation is `_LIMIT`."""

    sample_losses: Callable[[np.random.Generator, int], Array]
    rows_per_cluster: int = 1


def _sample_rare_losses(rng: np.random.Generator, count: int) -> Array:
    probability = 0.003
    losses = rng.exponential(size=count) / probability
    return np.where(rng.random(count) < probability, losses, 0.0)


LOSS_DISTRIBUTIONS = {
    "squared normal errors": LossDistribution(lambda rng, count: rng.chisquare(1, count)),
    "lognormal": LossDistribution(lambda rng, count: rng.lognormal(-2, 2, count)),
    "three rows in a thousand": LossDistribution(_sample_rare_losses),
    "flipped predictions": LossDistribution(
        lambda rng, count: rng.choice([100.0, -100.0, 0.0], count, p=[0.02, 0.01, 0.97])
    ),
    "one group in twenty": LossDistribution(
        lambda rng, count: np.where(rng.random(count) < 0.05, 20.0, 0.0), rows_per_cluster=20
    ),
}


def measure_false_confirmation_rates(
    distribution_name: str, test_row_count: int, trial_count: int
) -> tuple[float, float]:
    """Return the fractions of the trials that Swishpress's upper bound confirms, and that a t-interval confirms."""
    distribution = LOSS_DISTRIBUTIONS[distribution_name]
    cluster_size = distribution.rows_per_cluster
    rng = np.random.default_rng(0)

    def sample_scores(row_count: int) -> tuple[RowScores, Clusters]:
        losses = distribution.sample_losses(rng, row_count // cluster_size).repeat(cluster_size)[:, None]
        return RowScores(["loss"], _LIMIT, to_difference, losses), Clusters(np.arange(len(losses)) // cluster_size)

    checks = []
    for _ in range(trial_count):
        test_scores, test_clusters = sample_scores(test_row_count)
        auxiliary_scores, auxiliary_clusters = sample_scores(_AUXILIARY_ROWS_PER_TEST_ROW * test_row_count)
        auxiliary_statistics = ScoreAccumulator.from_scores(auxiliary_scores, auxiliary_clusters, None, 1)
        (check,) = compute_bounded_checks(test_scores, test_clusters, [auxiliary_statistics])
        checks.append(check)
    bound_rate = np.mean([check.upper < _LIMIT for check in checks])
    t_interval_rate = np.mean([check.upper - check.unseen_margin < _LIMIT for check in checks])
    return float(bound_rate), float(t_interval_rate)


def main() -> None:
    table_rows = [
        [name, row_count, *measure_false_confirmation_rates(name, row_count, trial_count=4000)]
        for name in LOSS_DISTRIBUTIONS
        for row_count in (400, 1600, 12_000)
    ]
    print(format_table(["loss distribution", "test rows", "confirmed", "confirmed by a t-interval"], table_rows))


if __name__ == "__main__":
    main()
