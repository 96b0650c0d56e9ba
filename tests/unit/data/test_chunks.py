import numpy as np
import pytest
from scipy import stats

from swishpress.data import chunks
from swishpress.data.storage import spill_large_arrays
from tests.helpers.configs import use_small_storage

KEYS = np.random.default_rng(0).integers(300, size=5000)


@pytest.fixture(autouse=True)
def spill_small_arrays(monkeypatch):
    use_small_storage(monkeypatch, 2048)
    with spill_large_arrays():
        yield


@pytest.mark.parametrize("values", [KEYS, np.sort(KEYS), np.where(KEYS, KEYS, np.nan), KEYS.astype(str).reshape(-1, 2)])
def test_count_values_across_chunks_equals_numpy(values):
    distinct, counts = chunks.count_values(values)
    expected_distinct, expected_indices, expected_counts = np.unique(values, return_inverse=True, return_counts=True)
    np.testing.assert_array_equal(distinct, expected_distinct)
    np.testing.assert_array_equal(counts, expected_counts)
    np.testing.assert_array_equal(chunks.replace_values(values, distinct, np.arange(len(distinct))), expected_indices)


def test_has_more_values_with_extra_value_in_last_row_is_true():
    values = np.append(KEYS % 3, 7)
    assert [chunks.has_more_values(values, count) for count in (3, 4)] == [True, False]


def test_iterate_groups_with_absent_key_keeps_row_order():
    groups = chunks.iterate_groups(np.arange(len(KEYS)), KEYS, 301)
    assert [group.tolist() for group in groups] == [np.flatnonzero(key == KEYS).tolist() for key in range(301)]


def test_create_permutation_across_partitions_is_uniform():
    permutation = chunks.create_permutation(5000, np.random.default_rng(0))
    assert sorted(permutation.tolist()) == list(range(5000))
    assert stats.kstest(permutation[:200], stats.uniform(0, 5000).cdf).pvalue > 0.01
    assert abs(np.corrcoef(permutation[1:], permutation[:-1])[0, 1]) < 0.05


@pytest.mark.parametrize("ids", [KEYS, KEYS << 40, np.arange(5000) % 4000, np.zeros(5000, "f")])
def test_count_distinct_ids_across_partitions_equals_numpy(ids):
    assert chunks.count_distinct_ids(ids) == len(np.unique(ids))


def test_reduce_ids_with_equal_low_bits_fills_every_bucket():
    assert set(chunks.reduce_ids(np.arange(1000) * 0x9E3779B1 << 20, 16).tolist()) == set(range(16))


def test_find_first_row_in_later_chunk_returns_its_index():
    assert [chunks.find_first_row(np.isnan, np.append(KEYS, value)) for value in (np.nan, 0)] == [5000, None]
