"""The row pairs on which input effects are measured."""

import numpy as np

from swishpress.data.interventions import Interventions
from swishpress.graph.sequences import SequenceLayout


def create_interventions(x):
    return Interventions({"x": x}, np.arange(len(x)), SequenceLayout(), np.random.default_rng(0))


def test_build_changed_rows_with_unsampled_categories_keeps_rows_one_hot():
    x = np.eye(500, dtype="f")[np.random.default_rng(1).integers(500, size=200)]
    column = x[0].argmax()
    changed = create_interventions(x).build_changed_rows(np.arange(200), np.full(200, column))["x"]
    assert (changed == np.eye(500)[column]).all()


def test_build_changed_rows_with_more_columns_than_rows_moves_only_that_column():
    x = np.random.default_rng(1).normal(size=(400, 600)).astype("f")
    changes = create_interventions(x).build_changed_rows(np.arange(400), np.full(400, 599))["x"] - x
    assert changes[:, -1].std() > 1
    assert not changes[:, :-1].any()
