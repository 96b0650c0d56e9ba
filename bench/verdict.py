"""Measure how often goal=smallest is confirmed, and how often a delivered model exceeds a limit on new rows.

Usage: python -m bench.verdict [SEED_COUNT]. Each job samples its own dataset, and runs for five seconds on one core.
"""

import functools
import multiprocessing
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax

import swishpress
from bench.harness import ReferenceEvaluator, predict_outputs
from bench.scenarios import GROUP_SIZE, SCENARIOS, SEGMENT_COLUMN, sample_grouped_rows, sample_small_segment
from swishpress.reporting.text import format_table

_TIME_BUDGET_SECONDS = 5
# Size of the sample that stands for a scenario's population.
_POPULATION_ROW_COUNT = 400_000
# It differs from every job's seed.
_POPULATION_SEED = 2**33
# Limit on the relative change of the segment's mean predicted probability.
_MAX_SEGMENT_MEAN_CHANGE = 0.25
# The segment's true positives are counted above this probability.
_SEGMENT_THRESHOLD = 0.1
# Minimum ratio of the segment's true positives to the original's.
_MIN_TRUE_POSITIVE_RATIO = 0.85


@dataclass(frozen=True)
class _JobOutcome:
    """`verdict` is the report's, or "failed". `compression_ratio` is the ratio of multiplications."""

    verdict: str
    exceeds_limit: bool = False
    compression_ratio: float = 1


class _PopulationEvaluator:
    """Evaluates delivered models on a large, independent sample of a scenario's rows."""

    def __init__(self, scenario_name: str) -> None:
        scenario = SCENARIOS[scenario_name]
        x, y = scenario.sample_rows(_POPULATION_ROW_COUNT, np.random.default_rng(_POPULATION_SEED))
        self._original = scenario.get_model_path().read_bytes()
        self._evaluator = ReferenceEvaluator(self._original, x, y if scenario.has_labels else None)
        self._segment_rows = None
        if scenario.sample_rows is sample_small_segment:
            segment_mask = x[:, SEGMENT_COLUMN] == 1
            self._segment_rows = (x[segment_mask], y[segment_mask])

    def is_within_limits(self, model: bytes) -> bool:
        return self._is_segment_preserved(model) and self._evaluator.is_within_tolerance(model)

    def _is_segment_preserved(self, model: bytes) -> bool:
        if self._segment_rows is None:
            return True
        x, y = self._segment_rows
        original_probabilities = softmax(predict_outputs(self._original, x), axis=1)[:, 1]
        probabilities = softmax(predict_outputs(model, x), axis=1)[:, 1]
        if abs(probabilities.mean() / original_probabilities.mean() - 1) > _MAX_SEGMENT_MEAN_CHANGE:
            return False
        original_true_positives = np.count_nonzero(original_probabilities[y == 1] > _SEGMENT_THRESHOLD)
        true_positives = np.count_nonzero(probabilities[y == 1] > _SEGMENT_THRESHOLD)
        return bool(true_positives >= _MIN_TRUE_POSITIVE_RATIO * original_true_positives)


_get_population_evaluator = functools.cache(_PopulationEvaluator)


def _run_job(scenario_name: str, seed: int) -> _JobOutcome:
    torch.set_num_threads(1)
    scenario = SCENARIOS[scenario_name]
    has_groups = scenario.sample_rows is sample_grouped_rows
    x, y = scenario.sample_rows(scenario.row_count, np.random.default_rng(seed))
    dataset = {"x": x}
    if scenario.has_labels:
        dataset["y"] = y
    if has_groups:
        dataset["g"] = np.arange(len(x)) // GROUP_SIZE
    try:
        result = swishpress.compress(
            scenario.get_model_path(),
            dataset,
            goal="smallest",
            time_budget=_TIME_BUDGET_SECONDS,
            seed=seed,
            group="g" if has_groups else None,
        )
    except swishpress.SwishpressError:
        return _JobOutcome("failed")
    report = result.report
    return _JobOutcome(
        report.verdict,
        exceeds_limit=not _get_population_evaluator(scenario_name).is_within_limits(result.model),
        compression_ratio=report.multiplication_ratio,
    )


def _summarize_outcomes(outcomes: list[_JobOutcome]) -> dict[str, object]:
    verdict_counts = Counter(outcome.verdict for outcome in outcomes)
    violation_counts = Counter(outcome.verdict for outcome in outcomes if outcome.exceeds_limit)
    return {
        "confirmed": verdict_counts["confirmed"],
        "confirmed, above a limit": violation_counts["confirmed"],
        "inconclusive": verdict_counts["inconclusive"],
        "inconclusive, above a limit": violation_counts["inconclusive"],
        "failed": verdict_counts["failed"],
        "median compression ratio": float(np.median([outcome.compression_ratio for outcome in outcomes])),
    }


def main(seed_count: int) -> None:
    # Train and cache the models first, so that the worker processes do not write them concurrently.
    for scenario in SCENARIOS.values():
        scenario.get_model_path()
    table_rows = []
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for name, scenario in SCENARIOS.items():
            outcomes = pool.starmap(_run_job, [(name, seed) for seed in range(seed_count)], chunksize=1)
            summary = _summarize_outcomes(outcomes)
            table_rows.append([name, scenario.row_count, *summary.values()])
            print(*table_rows[-1], file=sys.stderr, flush=True)
    print(format_table(["workload", "rows", *summary], table_rows))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 24)
