"""One numeric label, for an output of quantiles or of a mean and a variance."""

import numpy as np
import pytest

from swishpress.data.labels import Labels
from swishpress.tasks.assign import HeadInfo, assign_tasks
from tests.helpers.evaluation import run_checks_on_arrays

GENERATOR = np.random.default_rng(0)
ROWS = np.arange(4000)
MEANS = GENERATOR.normal(size=(len(ROWS), 1))
STDS = GENERATOR.uniform(0.5, 1.5, MEANS.shape)
Y = MEANS + STDS * GENERATOR.normal(size=MEANS.shape)
QUANTILES = MEANS + STDS * [-1.645, 0, 1.645]


def create_tasks(outputs, y=Y):
    labels = Labels(["y"], y, width=outputs.shape[1])
    return assign_tasks([HeadInfo("head0")], [], labels, {"head0": outputs}, ROWS, 0.01)


def list_failed_checks(outputs, candidate_outputs):
    checks = run_checks_on_arrays([outputs], Labels(["y"], Y, width=outputs.shape[1]), [candidate_outputs])
    return {metric for metric, check in checks.items() if check.upper > check.limit}


def test_assign_tasks_quantiles_report_each_coverage():
    quality = {}
    for task in create_tasks(QUANTILES).evaluation_tasks:
        quality |= task.compute_quality({"head0": QUANTILES}, ROWS)
    assert [quality[f"coverage:head0[{index}]"] for index in range(3)] == pytest.approx([0.05, 0.5, 0.95], abs=0.02)


def test_checks_narrower_quantiles_fail_on_coverage():
    assert list_failed_checks(QUANTILES, QUANTILES + 0.001) == set()
    failed_checks = list_failed_checks(QUANTILES, MEANS + 0.8 * (QUANTILES - MEANS))
    assert {"coverage:head0[0]", "coverage:head0[2]"} <= failed_checks


@pytest.mark.parametrize(
    "other_columns",
    [STDS**2, 2 * np.log(STDS) - 2, MEANS + STDS, np.hstack([MEANS + GENERATOR.normal(size=MEANS.shape), STDS])],
    ids=["variance", "log variance", "one quantile", "other targets"],
)
def test_checks_columns_that_are_not_quantiles_are_bounded_by_distance(other_columns):
    outputs = np.hstack([other_columns, MEANS])
    candidate_outputs = outputs.copy()
    candidate_outputs[:, 0] += 0.02 * outputs[:, 0].std()
    assert list_failed_checks(outputs, candidate_outputs) == {"distance:head0[0]"}


@pytest.mark.parametrize("y", [Y[::-1], Y + 100], ids=["shuffled", "shifted"])
def test_check_chance_level_unrelated_label_gives_evidence(y):
    assert create_tasks(QUANTILES).supervised_task.check_chance_level({"head0": QUANTILES}, ROWS) is None
    assert "no column" in create_tasks(QUANTILES, y).supervised_task.check_chance_level({"head0": QUANTILES}, ROWS)


def test_assign_tasks_label_that_equals_a_column_is_not_used():
    assert create_tasks(QUANTILES, MEANS).kind == "imitation"
