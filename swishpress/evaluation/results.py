"""The result of evaluating one candidate on one split."""

import math
from dataclasses import dataclass, field

from swishpress.api.check_id import CheckId
from swishpress.api.report import compute_limit_ratio

# Replaces infinity, which JSON cannot represent.
JSON_INFINITY = 1e30
# The metric and the `option` of each check whose limit no option sets.
QUALITY_FLOOR = "quality_floor"
INTERFACE = "interface"


@dataclass(frozen=True)
class MarginConfig:
    # The relative variation between samples that is assumed for a check with a narrow interval, or none.
    min_relative_noise: float = 0.15


CONFIG = MarginConfig()


@dataclass(frozen=True)
class CheckResult:
    """A measured loss of quality, its one-sided confidence bounds, and its limit.

    Attributes:
        unseen_margin: The part of `upper` that allows for clusters outside the sample.
        option: The name of the option that sets `limit`.
        location: Describes the rows or the column where `value` was measured.
        limit_factor: The factor by which a slice's `limit` was raised to follow the degradation on all rows.
        limit_exponent: `limit` is proportional to the option's value to this power.
    """

    id: CheckId
    value: float
    lower: float
    upper: float
    limit: float
    unseen_margin: float = 0.0
    option: str = "tolerance"
    location: str | None = None
    limit_factor: float = 1.0
    limit_exponent: float = 1.0

    @classmethod
    def from_exact_value(
        cls, check_id: CheckId, value: float, limit: float, location: str | None = None, limit_exponent: float = 1.0
    ) -> "CheckResult":
        """Create a check without a confidence interval."""
        value = min(float(value), JSON_INFINITY)
        return cls(check_id, value, value, value, float(limit), location=location, limit_exponent=limit_exponent)

    @property
    def metric(self) -> str:
        """The formatted `id`, as it appears in the report."""
        return str(self.id)

    @property
    def value_ratio(self) -> float:
        # Rounded, so that one row in a hundred is exactly at a limit of 0.01.
        return round(compute_limit_ratio(self.value, self.limit), 10)

    @property
    def upper_bound_ratio(self) -> float:
        """At most 1 if the upper bound is within the limit."""
        return compute_limit_ratio(self.upper, self.limit)

    @property
    def required_limit_factor(self) -> float:
        """The smallest factor on the option's value at which this check passes."""
        if self.upper <= self.limit and self.limit_factor != 1:
            return 0
        return self.to_option_factor(self.upper_bound_ratio * self.limit_factor)

    def to_option_factor(self, limit_factor: float) -> float:
        """Return the factor on `option` that multiplies `limit` by `limit_factor`."""
        return min(math.pow(max(limit_factor, 0), 1 / self.limit_exponent), JSON_INFINITY)

    @property
    def margin(self) -> float:
        """The distance from the upper bound to the limit, in units of the interval's upper half-width."""
        half_width = max(self.upper - self.value, CONFIG.min_relative_noise * self.upper, 1e-6 * self.limit)
        return (self.limit - self.upper) / half_width

    @property
    def required_sample_size_factor(self) -> float:
        """The factor n on the row count at which `value + sampling_error / sqrt(n) + unseen_margin / n` is `limit`."""
        slack = self.limit - self.value
        if slack <= 0:
            return JSON_INFINITY
        sampling_error = self.upper - self.value - self.unseen_margin
        discriminant = sampling_error**2 + 4 * slack * self.unseen_margin
        return float(((sampling_error + discriminant**0.5) / (2 * slack)) ** 2)


@dataclass(frozen=True)
class Evaluation:
    """All checks of one candidate.

    Attributes:
        baseline_deviation: The largest ratio of a check's value to its limit, with the baseline's outputs as the
            targets, on all evaluated rows.
        distance: The RMS distance from the baseline's outputs on the worst column, in standard deviations.
        quality: Metric values by formatted check id.
        coverage_gaps: The reasons why the rows cannot confirm a candidate, however narrow the intervals are.
        quality_floor: Also included in `checks` if it fails and the caller did not set `tolerance`.
        baseline_quality: The baseline's values of the metrics in `quality` that use labels.
        max_error: The largest distance from the baseline's outputs of any row and column, in standard deviations.
    """

    checks: list[CheckResult]
    baseline_deviation: float
    distance: float
    quality: dict[str, float]
    coverage_gaps: list[str]
    tolerance: float
    quality_floor: CheckResult | None = None
    baseline_quality: dict[str, float] = field(default_factory=dict)
    max_error: float = 0.0

    @property
    def worst_check(self) -> CheckResult:
        return max(self.checks, key=lambda check: check.upper_bound_ratio)

    @property
    def upper_bound_ratio(self) -> float:
        """At most 1 if every upper bound is within its limit."""
        return self.worst_check.upper_bound_ratio

    @property
    def point_estimate_ratio(self) -> float:
        """At most 1 if the point estimates are within the limits, against both the baseline and the labels."""
        return max(self.baseline_deviation, *(check.value_ratio for check in self.checks))

    @property
    def margin(self) -> float:
        return min(check.margin for check in self.checks)

    @property
    def is_confirmed(self) -> bool:
        return self.upper_bound_ratio <= 1 and not self.coverage_gaps

    @property
    def tolerance_reached(self) -> float:
        """The smallest tolerance that all point estimates meet."""
        factors = (check.to_option_factor(check.value_ratio) for check in self.checks if check.option == "tolerance")
        return round(self.tolerance * max([0.0, *factors]), 12)

    @property
    def required_limit_factors(self) -> dict[str, float]:
        """Maps each option's name to the factor on its value at which the candidate would succeed."""
        factors = {"tolerance": self.baseline_deviation if self.coverage_gaps else 0.0}
        for check in self.checks:
            factors[check.option] = max(factors.get(check.option, 0), check.required_limit_factor)
        return factors
