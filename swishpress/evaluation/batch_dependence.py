"""Measure how much a row's output depends on the other rows of its batch, as it does under dynamic quantization.

The checks run a candidate on large batches, and a caller may run it on any. So the difference between its outputs on
single rows and on a batch is scored as a loss of quality, and added to the loss that the checks measured.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from swishpress.evaluation.results import CheckResult
from swishpress.evaluation.samples import SplitSample
from swishpress.execution.runner import Outputs, Predictor
from swishpress.graph.signature import select_rows
from swishpress.tasks.task import to_rms


@dataclass(frozen=True)
class BatchDependenceConfig:
    # A difference is rounding error if it is under this many standard deviations,
    max_rounding_distance: float = 1e-4
    # and under this fraction of every limit.
    max_rounding_limit_fraction: float = 0.01


CONFIG = BatchDependenceConfig()

# A check's option, metric and argument.
_MetricKey = tuple[str, str, str | None]


@dataclass(frozen=True)
class BatchDependence:
    """The difference between a model's outputs on single rows and on a batch.

    Attributes:
        distance: Its RMS on the worst output, in standard deviations.
        limit_fractions: The fraction of each metric's limit that it uses, on the worst output.
    """

    distance: float
    limit_fractions: dict[_MetricKey, float]

    @property
    def max_limit_fraction(self) -> float:
        return max(self.limit_fractions.values())

    @property
    def exceeds_rounding_error(self) -> bool:
        return (
            self.distance > CONFIG.max_rounding_distance or self.max_limit_fraction > CONFIG.max_rounding_limit_fraction
        )

    def build_checks(self, checks: Iterable[CheckResult]) -> list[CheckResult]:
        """Add the difference to each of `checks` that covers all rows. Return the worst result for each option."""
        results = []
        for check in checks:
            fraction = self.limit_fractions.get((check.option, check.id.metric, check.id.argument))
            if fraction and check.id.scope is None:
                loss = fraction * check.limit
                check_id = replace(check.id, scope="batches")
                bounds = {name: getattr(check, name) + loss for name in ("value", "lower", "upper")}
                results.append(replace(check, id=check_id, **bounds))
        results.sort(key=lambda check: check.upper_bound_ratio)
        return list({check.option: check for check in results}.values())


def run_single_rows(runner: Predictor, sample: SplitSample, copy_count: int) -> Outputs:
    """Run each row in its own call, repeated `copy_count` times, or as often as a fixed batch size requires."""
    outputs = [
        runner(select_rows(sample.inputs, copies), select_rows(sample.baseline_outputs, copies))
        for copies in np.arange(len(sample.rows))[:, None].repeat(copy_count, 1)
    ]
    return {name: np.stack([row_outputs[name][0] for row_outputs in outputs]) for name in outputs[0]}


def measure_batch_dependence(batched: SplitSample, single_row_outputs: Outputs) -> BatchDependence:
    """`batched` has the candidate's outputs on a batch as its baseline."""
    limit_fractions: dict[_MetricKey, float] = {}
    for scores in batched.compute_scores(single_row_outputs):
        denominator = 1 if scores.denominator is None else scores.denominator.mean(0)
        fraction = float(np.max(scores.transform(scores.baseline_deviation.mean(0) / denominator) / scores.limits))
        key = (scores.option, scores.check_ids[0].metric, scores.check_ids[0].argument)
        limit_fractions[key] = max(fraction, limit_fractions.get(key, 0))
    distance = to_rms(np.square(batched.compute_errors(single_row_outputs)).mean(0)).max(initial=0)
    return BatchDependence(float(distance), limit_fractions)
