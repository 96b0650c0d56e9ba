"""Turn per-row scores and their accumulators into check results."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from swishpress.api.check_id import CheckId
from swishpress.evaluation.accumulator import ScoreAccumulator
from swishpress.evaluation.bounds import (
    MIN_CLUSTER_COUNT,
    SIGNIFICANCE,
    Clusters,
    ConfidenceBounds,
    compute_ratio_bounds,
)
from swishpress.evaluation.results import QUALITY_FLOOR, CheckResult
from swishpress.evaluation.slices import SliceDegradation
from swishpress.evaluation.thresholds import check_thresholds
from swishpress.graph.signature import Array
from swishpress.tasks.task import FIDELITY, RowScores, to_difference

# A metric with more columns than this is reported as a single check.
_MAX_CHECK_COUNT = 256


def compute_bounded_checks(
    scores: RowScores,
    clusters: Clusters,
    auxiliary_statistics: Iterable[ScoreAccumulator],
    significance: float = SIGNIFICANCE,
) -> list[CheckResult]:
    """Compute confidence bounds on one sample.

    An unseen cluster is assumed to have the largest loss of any cluster in the sample, or of any row or cluster in
    `auxiliary_statistics`.
    """
    if len(clusters) < MIN_CLUSTER_COUNT:
        # So few clusters confirm nothing, and may show no variance at all. Rows give a more informative interval.
        clusters = Clusters(np.arange(len(scores.baseline_deviation)))
    cluster_losses = clusters.sum_rows(scores.effective_loss_delta)
    unseen_loss = np.maximum(cluster_losses.max(0), scores.min_unseen_loss)
    for accumulator in auxiliary_statistics:
        max_cluster_loss = accumulator.max_cluster_loss * clusters.sizes.mean()
        unseen_loss = np.max([unseen_loss, accumulator.max_row_loss, max_cluster_loss], 0)
    denominator = clusters.sizes if scores.denominator is None else clusters.sum_rows(scores.denominator)
    bounds = compute_ratio_bounds(cluster_losses, denominator, unseen_loss, scores.transform, significance)
    bounds = replace(
        bounds, upper=bounds.upper + scores.extra_margin, unadjusted_upper=bounds.unadjusted_upper + scores.extra_margin
    )
    checks = build_check_results(bounds, scores.check_ids, scores.limits, scores.option)
    return [replace(check, limit_exponent=scores.limit_exponent) for check in checks]


def check_quality_floor(
    all_scores: Iterable[RowScores], clusters: Clusters, significance: float = SIGNIFICANCE
) -> CheckResult | None:
    """Bound the fraction of the baseline's advantage over a constant prediction that is lost, on the worst output."""
    checks = []
    for scores in all_scores:
        if scores.constant_loss is None:
            continue
        lost_fractions = scores.baseline_deviation / scores.constant_loss
        floor_scores = RowScores(
            scores.check_ids, FIDELITY.max_advantage_loss, to_difference, lost_fractions, option=QUALITY_FLOOR
        )
        checks += compute_bounded_checks(floor_scores, clusters, [], significance)
    if not checks:
        return None
    worst = max(checks, key=lambda check: check.upper)
    return replace(worst, id=CheckId(QUALITY_FLOOR), location=worst.location or worst.id.subject or None)


def build_check_results(
    bounds: ConfidenceBounds, check_ids: list[CheckId], limits: Array | float, option: str
) -> list[CheckResult]:
    """Return a result for each of `check_ids`. Over `_MAX_CHECK_COUNT`, return a single, equally strict result."""
    column_limits = np.broadcast_to(limits, len(check_ids))

    def build_result(index: int) -> CheckResult:
        return CheckResult(
            check_ids[index],
            value=float(bounds.value[index]),
            lower=float(bounds.lower[index]),
            upper=float(bounds.upper[index]),
            limit=float(column_limits[index]),
            unseen_margin=float(bounds.upper[index] - bounds.unadjusted_upper[index]),
            option=option,
        )

    if len(check_ids) <= _MAX_CHECK_COUNT:
        return [build_result(index) for index in range(len(check_ids))]
    worst_value = build_result(int(np.argmax(bounds.value / column_limits)))
    worst_bound = build_result(int(np.argmax(bounds.upper / column_limits)))
    return [_merge_worst_results(worst_value, worst_bound)]


def _merge_worst_results(worst_value: CheckResult, worst_bound: CheckResult) -> CheckResult:
    """Combine the point estimate of one column with the upper bound of another, under the name of their output."""
    column_name = worst_bound.id.subject or ""
    output_name = column_name.rpartition("[")[0] or "all"
    scale = worst_bound.limit / worst_value.limit
    return replace(
        worst_bound,
        id=replace(worst_bound.id, subject=output_name),
        value=scale * worst_value.value,
        lower=scale * worst_value.lower,
        location=column_name,
    )


def compute_behavior_checks(
    scores: RowScores, real_statistics: ScoreAccumulator, tolerance: float, describe_slice: Callable[[int], str]
) -> Iterator[CheckResult]:
    """Yield the threshold check and the slice check, where they apply. Both use all real rows."""
    if isinstance(real_statistics.threshold_counts, np.ndarray):
        yield check_thresholds(real_statistics.threshold_counts, real_statistics.row_count, tolerance)
    if isinstance(real_statistics.slice_sums, np.ndarray):
        check, slice_index = SliceDegradation(real_statistics.slice_sums, scores).build_check()
        yield replace(check, location=describe_slice(slice_index) if check.value else None)
