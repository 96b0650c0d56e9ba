"""Split rows into training, validation and test rows.

Dependent rows form a cluster and stay in one split: duplicates, a named group, or a block of a trajectory. The split
is stratified by class, so that the test rows include rare classes.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from swishpress.data.chunks import count_values, create_permutation, create_range, map_chunks
from swishpress.data.clusters import encode_values, estimate_block_length, hash_rows
from swishpress.data.dataset import Dataset
from swishpress.data.labels import Labels
from swishpress.graph.signature import Array, count_rows, select_rows
from swishpress.importers.tables.table import make_dataset_error


@dataclass(frozen=True)
class SplitConfig:
    # The minimum number of distinct rows in a dataset.
    min_distinct_rows: int = 30
    # The minimum number of rows in each split.
    min_split_size: int = 5
    # The largest target for the number of test rows. More would barely narrow the confidence intervals.
    max_target_test_size: int = 50_000
    # For a wide output, the target is lowered so that the test rows have this many output values.
    target_test_value_count: int = 5_000_000
    # The smallest target for the number of test rows, however wide the output is.
    min_target_test_size: int = 2000
    # One cluster in this many is a test cluster, and one a validation cluster, unless the dataset is large.
    default_period: int = 5
    # A large dataset's test fraction is lowered only while this many test clusters remain.
    min_test_cluster_count: int = 20


_CONFIG = SplitConfig()
_TRAIN = 0
_TEST = 1
_VALIDATION = 2
_UNUSED = -1

ClusterKind = Literal["rows", "groups", "blocks"]


@dataclass(frozen=True)
class Split:
    """The indices of the training, validation and test rows. The first two are shuffled.

    `cluster_ids` gives each row's cluster id, and `cluster_kind` says whether clusters are duplicate rows, groups or
    blocks. If every row is a test row, the ids of duplicate rows are hashes. All other ids are consecutive from 0.
    """

    train_indices: Array
    validation_indices: Array
    test_indices: Array
    cluster_ids: Array
    cluster_kind: ClusterKind


def split_rows(
    dataset: Dataset,
    labels: Labels | None,
    seed: int,
    output_width: int = 1,
    max_test_size: int = 4 * _CONFIG.max_target_test_size,
) -> Split:
    """Return at most `max_test_size` test rows, and at most half as many validation rows."""
    rng = np.random.default_rng(seed)
    target_test_size = max(_CONFIG.min_target_test_size, _CONFIG.target_test_value_count // output_width)
    target_test_size = min(target_test_size, _CONFIG.max_target_test_size, max_test_size)
    duplicate_ids = hash_rows(dataset.inputs)
    _require_enough_distinct_rows(duplicate_ids, "training, validation and test need")

    # With an eval_dataset, only its rows are divided, and all rows of the dataset are training rows.
    has_eval_dataset = bool(dataset.first_eval_index)
    divided_rows = slice(dataset.first_eval_index, None)
    strata = (labels.strata if labels else np.zeros(len(dataset), int))[divided_rows]
    divided_cluster_ids, kind = _assign_cluster_ids(dataset, divided_rows, duplicate_ids[divided_rows], strata)
    divided_cluster_ids = np.unique(divided_cluster_ids, return_inverse=True)[1]
    cycle = _build_assignment_cycle(divided_cluster_ids, target_test_size, has_eval_dataset=has_eval_dataset)
    assignments = np.full(len(dataset), _TRAIN)
    assignments[divided_rows] = _assign_clusters(divided_cluster_ids, strata, cycle, rng, shuffle=kind != "blocks")
    cluster_ids = np.zeros(len(dataset), int)
    cluster_ids[divided_rows] = divided_cluster_ids

    # A duplicate of a row in an earlier split would leak, so it is dropped.
    is_train = assignments == _TRAIN
    is_validation = (assignments == _VALIDATION) & ~np.isin(duplicate_ids, duplicate_ids[is_train])
    is_test = (assignments == _TEST) & ~np.isin(duplicate_ids, duplicate_ids[is_train | is_validation])
    if min(is_train.sum(), is_validation.sum(), is_test.sum()) < _CONFIG.min_split_size:
        remedy = "eval_dataset rows that are not in the dataset" if has_eval_dataset else "groups or distinct rows"
        raise make_dataset_error(
            f"The dataset has too few rows to split: {is_train.sum()} training, {is_validation.sum()} validation and "
            f"{is_test.sum()} test rows remain after removing duplicates across splits, and each split needs "
            f"{_CONFIG.min_split_size}. Send more {remedy}."
        )
    train_indices = rng.permutation(np.flatnonzero(is_train))
    validation_indices = rng.permutation(np.flatnonzero(is_validation))
    test_indices = rng.permutation(np.flatnonzero(is_test))
    validation_size = min(2 * target_test_size, max(max_test_size // 2, _CONFIG.min_split_size))
    test_size = min(2 * target_test_size, max_test_size)
    return Split(
        train_indices, validation_indices[:validation_size], np.sort(test_indices[:test_size]), cluster_ids, kind
    )


def use_all_rows_for_test(dataset: Dataset, labels: Labels | None, seed: int) -> Split:
    """Return a split with every row as a test row, in random order."""
    duplicate_ids = hash_rows(dataset.inputs)
    _require_enough_distinct_rows(duplicate_ids, "a verdict needs")
    strata = labels.strata if labels else np.broadcast_to(0, len(dataset))
    cluster_ids, kind = _assign_cluster_ids(dataset, slice(None), duplicate_ids, strata)
    no_rows = np.zeros(0, int)
    return Split(no_rows, no_rows, create_permutation(len(dataset), np.random.default_rng(seed)), cluster_ids, kind)


def _require_enough_distinct_rows(duplicate_ids: Array, requirement: str) -> None:
    distinct_count = len(count_values(duplicate_ids, _CONFIG.min_distinct_rows)[0])
    if distinct_count < _CONFIG.min_distinct_rows:
        raise make_dataset_error(
            f"The dataset has too few rows: {distinct_count} distinct, and {requirement} at "
            f"least {_CONFIG.min_distinct_rows}. Send more; a thousand or more give a reliable verdict."
        )


def _assign_cluster_ids(
    dataset: Dataset, rows: slice, duplicate_ids: Array, strata: Array
) -> tuple[Array, ClusterKind]:
    """`duplicate_ids` and `strata` are those of `rows`."""
    if dataset.groups is not None:
        return encode_values(dataset.groups[rows]), "groups"
    inputs = select_rows(dataset.inputs, rows)
    block_length = estimate_block_length(inputs, strata, duplicate_ids)
    if block_length:
        return map_chunks(lambda indices: indices // block_length, create_range(count_rows(inputs))), "blocks"
    return duplicate_ids, "rows"


def _build_assignment_cycle(cluster_ids: Array, target_test_size: int, *, has_eval_dataset: bool) -> Array:
    """Return the repeating sequence of splits for consecutive clusters. It has one test and one validation entry."""
    if has_eval_dataset:
        prefix = [_TEST, _VALIDATION]
        default_period = len(prefix)
        remainder = _UNUSED
    else:
        prefix = [_TRAIN, _TEST, _VALIDATION]
        default_period = _CONFIG.default_period
        remainder = _TRAIN
    cluster_count = int(cluster_ids.max()) + 1
    period = min(round(len(cluster_ids) / target_test_size), cluster_count // _CONFIG.min_test_cluster_count)
    period = min(max(default_period, period), max(len(prefix), cluster_count))
    cycle = np.full(period, remainder)
    cycle[: len(prefix)] = prefix
    return cycle


def _assign_clusters(
    cluster_ids: Array, strata: Array, cycle: Array, rng: np.random.Generator, *, shuffle: bool
) -> Array:
    """Return each row's split. Clusters are stratified by their rarest class, and follow `cycle` in each stratum."""
    cluster_count = int(cluster_ids.max()) + 1
    frequency_ranks = np.argsort(np.argsort(np.bincount(strata), kind="stable"))
    cluster_strata = np.full(cluster_count, len(frequency_ranks))
    np.minimum.at(cluster_strata, cluster_ids, frequency_ranks[strata])
    order = rng.permutation(cluster_count) if shuffle else np.arange(cluster_count)
    order = order[np.argsort(cluster_strata[order], kind="stable")]
    sorted_strata = cluster_strata[order]
    indices_in_stratum = np.arange(cluster_count) - np.searchsorted(sorted_strata, sorted_strata)
    if indices_in_stratum.max() < min(len(cycle), 3) - 1:
        # No stratum has enough clusters to reach every split, so the cycle continues across strata.
        indices_in_stratum = np.arange(cluster_count)
    cluster_splits = np.empty(cluster_count, int)
    cluster_splits[order] = cycle[indices_in_stratum % len(cycle)]
    return cluster_splits[cluster_ids]
