"""Repeat the bounded checks within each user-defined segment, as if its rows were the whole split.

If a segment has too few rows to confirm a check, that check fails only on significant degradation, and the segment
is reported as unconfirmed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from swishpress.api.check_id import CheckId
from swishpress.data.segments import Segmentation
from swishpress.evaluation.accumulator import AccumulatorLookup
from swishpress.evaluation.bounds import MIN_CLUSTER_COUNT
from swishpress.evaluation.results import CheckResult
from swishpress.evaluation.samples import SplitSample, SplitScores
from swishpress.execution.runner import Outputs
from swishpress.graph.signature import Array, select_rows
from swishpress.tasks.task import UNSEEN_ERROR_PSEUDOCOUNT


@dataclass(frozen=True)
class SegmentConfig:
    # A segment with fewer rows in a split cannot be confirmed.
    min_row_count: int = 50
    # Degradation is significant beyond this multiple of the one-sided 95% half-width, which sampling error exceeds in
    # about 1 of 2,000 checks.
    half_width_factor: float = 2


CONFIG = SegmentConfig()

# A check's option and id.
CheckKey = tuple[str, CheckId]
# A segment with fewer rows has no estimate of a variance, and is not scored.
MIN_SCORED_ROW_COUNT = MIN_CLUSTER_COUNT


@dataclass(frozen=True)
class SegmentResult:
    """A candidate's result on one segment.

    Attributes:
        checks: The worst bounded check of each metric.
        enforced_checks: What the segment adds to the candidate's checks.
    """

    column: str
    value: str
    row_count: int
    verdict: Literal["confirmed", "unconfirmed", "missed"]
    checks: list[CheckResult]
    enforced_checks: list[CheckResult]


@dataclass(frozen=True)
class Segment:
    """The rows where `column` equals `value`. Every split has enough of them to confirm the `required_checks`."""

    column: str
    value: str
    required_checks: set[CheckKey]

    def evaluate_scores(
        self, row_count: int, scores: SplitScores | None, get_accumulators: AccumulatorLookup, significance: float
    ) -> SegmentResult:
        """`scores` is None if `row_count` is under `MIN_SCORED_ROW_COUNT`."""
        check_groups = list(scores.compute_checks(get_accumulators, significance)) if scores else []
        checks = sorted((check for group in check_groups for check in group), key=_get_upper_bound_ratio)
        worst_by_metric = {(check.option, check.id.metric): check for check in checks}
        location = f"{self.column} = {self.value[:80]!r}"
        enforced_checks = []
        for group in check_groups:
            worst = max(map(self._to_enforced_check, group), key=_get_upper_bound_ratio)
            enforced_checks.append(replace(worst, id=replace(worst.id, scope="segments"), location=location))
        verdict = self._get_verdict(checks)
        return SegmentResult(
            self.column, self.value, row_count, verdict, list(worst_by_metric.values()), enforced_checks
        )

    def _to_enforced_check(self, check: CheckResult) -> CheckResult:
        """Reduce a check that this segment cannot confirm to its significant degradation."""
        if (check.option, check.id) in self.required_checks:
            return check
        lower_bound = max(0, check.value - CONFIG.half_width_factor * (check.value - check.lower))
        return replace(CheckResult.from_exact_value(check.id, lower_bound, check.limit), option=check.option)

    def _get_verdict(self, checks: Sequence[CheckResult]) -> Literal["confirmed", "unconfirmed", "missed"]:
        """`checks` holds all of this segment's bounded checks."""
        if self.required_checks and all(check.upper <= check.limit for check in checks):
            return "confirmed"
        return "missed" if any(self._to_enforced_check(check).value_ratio > 1 for check in checks) else "unconfirmed"


@dataclass(frozen=True)
class SegmentSample:
    """A segment's rows in one split that is held in memory. `sample` is None if they are too few to score."""

    row_mask: Array
    sample: SplitSample | None

    @classmethod
    def from_mask(cls, split: SplitSample, row_mask: Array) -> "SegmentSample":
        return cls(row_mask, split.select_rows(row_mask) if row_mask.sum() >= MIN_SCORED_ROW_COUNT else None)

    @property
    def row_count(self) -> int:
        return int(self.row_mask.sum())

    def score_outputs(self, outputs: Outputs) -> SplitScores | None:
        """`outputs` covers the whole split."""
        return self.sample.score_outputs(select_rows(outputs, self.row_mask)) if self.sample else None


def _get_upper_bound_ratio(check: CheckResult) -> float:
    return check.upper_bound_ratio


def find_confirmable_checks(baseline_scores: SplitScores | None) -> set[CheckKey]:
    """Return the checks that the baseline would pass if an unseen row counted as a whole misclassification."""
    if baseline_scores is None:
        return set()
    clusters = baseline_scores.clusters
    if clusters.sizes.sum() < CONFIG.min_row_count or len(clusters) * baseline_scores.merge_factor < MIN_CLUSTER_COUNT:
        return set()
    checks = (check for group in baseline_scores.compute_checks(lambda _: []) for check in group)
    return {(check.option, check.id) for check in checks if check.upper / UNSEEN_ERROR_PSEUDOCOUNT <= check.limit}


def build_segments(
    segmentations: Sequence[Segmentation], *splits: SplitSample
) -> Iterator[tuple[Segment, dict[SplitSample, SegmentSample]]]:
    """Yield each segment, with its rows in each of `splits`."""
    for segmentation in segmentations:
        for code, value in enumerate(segmentation.values):
            samples = {
                split: SegmentSample.from_mask(split, segmentation.codes[split.rows] == code) for split in splits
            }
            baseline_scores = (sample.score_outputs(split.baseline_outputs) for split, sample in samples.items())
            required_checks = set.intersection(*map(find_confirmable_checks, baseline_scores))
            yield Segment(segmentation.column, value, required_checks), samples
