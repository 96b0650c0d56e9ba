"""Splitting rows into training, validation and test rows."""

import numpy as np
import pytest

from swishpress import SwishpressError
from swishpress.data.dataset import Dataset
from swishpress.data.labels import Labels
from swishpress.data.splits import Split, split_rows


def split_arrays(x, y=None, groups=None, first_eval_index=None, seed=0) -> Split:
    labels = None if y is None else Labels(["y"], y[:, None], ["a", "b"])
    return split_rows(Dataset({"x": x}, None, groups, np.arange(len(x)), None, first_eval_index), labels, seed)


def get_index_sets(split: Split):
    return split.train_indices, split.validation_indices, split.test_indices


@pytest.mark.parametrize("seed", range(25))
def test_split_rows_duplicates_and_groups_are_never_separated(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.integers(200, 900)
    row_ids = rng.integers(row_count * rng.integers(1, 4), size=row_count)
    x = rng.normal(size=(3 * row_count, 4))[row_ids]
    groups = rng.integers(30, size=row_count) if seed % 2 else None
    split = split_arrays(x, rng.integers(3, size=row_count) if seed % 3 else None, groups, seed=seed)
    for keys in (row_ids, row_ids if groups is None else groups):
        train_keys, validation_keys, test_keys = (set(keys[indices]) for indices in get_index_sets(split))
        assert not (train_keys & validation_keys or train_keys & test_keys or validation_keys & test_keys)
    assert len(split.train_indices) > len(split.test_indices) >= 5


def test_split_rows_sorted_by_class_is_stratified_and_not_a_trajectory():
    y = np.repeat([0, 1, 2, 3], [400, 400, 400, 3])
    split = split_arrays(np.random.default_rng(0).normal(size=(len(y), 4)) + 9 * y[:, None], y)
    assert split.cluster_kind == "rows"
    assert [set(y[indices]) for indices in get_index_sets(split)] == [{0, 1, 2, 3}] * 3


def test_split_rows_trajectory_uses_long_blocks():
    split = split_arrays(np.random.default_rng(0).normal(size=(5000, 6)).cumsum(0))
    assert split.cluster_kind == "blocks"
    assert np.isin(split.test_indices + 1, split.test_indices).mean() > 0.98


def test_split_rows_interleaved_trajectories_use_blocks():
    walks = np.random.default_rng(0).normal(size=(500, 16, 6)).cumsum(0)
    assert split_arrays(walks.reshape(-1, 6)).cluster_kind == "blocks"


def test_split_rows_groups_with_equal_first_row_are_split():
    x = np.random.default_rng(0).normal(size=(600, 4))
    x[::20] = 0
    split = split_arrays(x, groups=np.arange(600) // 20)
    assert (len(split.train_indices), len(split.test_indices)) == (360, 6 * 19)


def test_split_rows_eval_dataset_excludes_duplicates_of_training_rows():
    x = np.random.default_rng(0).normal(size=(200, 4))
    split = split_arrays(np.vstack([x[:100], x[50:]]), first_eval_index=100)
    assert sorted(split.train_indices) == list(range(100))
    assert sorted([*split.validation_indices, *split.test_indices]) == list(range(150, 250))
    with pytest.raises(SwishpressError, match="rows that are not in the dataset"):
        split_arrays(np.vstack([x, x]), first_eval_index=200)


def test_split_rows_two_groups_are_rejected():
    with pytest.raises(SwishpressError, match="Send more groups"):
        split_arrays(np.random.default_rng(0).normal(size=(200, 4)), groups=np.arange(200) // 100)
