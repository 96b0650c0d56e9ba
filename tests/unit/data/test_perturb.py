import numpy as np
import pytest

from swishpress.data.perturb import SyntheticRowGenerator
from swishpress.graph.sequences import SequenceLayout
from swishpress.graph.signature import select_rows


def generate_synthetic_rows(inputs, rng):
    """Return 500 rows, whose parents are the first 500 of `inputs`."""
    generator = SyntheticRowGenerator(inputs, np.arange(1000), SequenceLayout())
    return generator(select_rows(inputs, slice(500)), select_rows(inputs, slice(500, 1000)), rng)


@pytest.mark.parametrize("seed", range(5))
def test_synthetic_rows_are_new_and_preserve_ranges_categories_and_linear_relations(seed):
    rng = np.random.default_rng(seed)
    independent = rng.normal(size=(3000, 2)) * 10.0 ** rng.integers(-3, 4, 2)
    x = np.column_stack([independent, independent @ [2, -1], rng.choice([3, 7], 3000)]).astype(np.float32)
    synthetic = generate_synthetic_rows({"x": x, "id": rng.choice([1, 5, 9], 3000)}, rng)
    synthetic_x = synthetic["x"]
    assert synthetic_x.dtype == np.float32
    assert set(synthetic["id"]) == {1, 5, 9}
    assert set(synthetic_x[:, 3]) == {3, 7}
    assert np.median(np.abs(synthetic_x - x[:500])[:, :3] / x[:, :3].std(0)) > 0.2
    assert ((x.min(0) <= synthetic_x) & (synthetic_x <= x.max(0))).all()
    assert np.quantile(np.abs(synthetic_x[:, :2] @ [2, -1] - synthetic_x[:, 2]), 0.95) < 1e-4 * x[:, 2].std()


@pytest.mark.parametrize("split_indices", [[], [10], [30, 60]])
def test_synthetic_rows_stay_in_subspace_that_spans_several_inputs(split_indices):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 4)) @ rng.normal(size=(4, 100))
    inputs = dict(zip("abc", np.split(x, split_indices, axis=1), strict=False))
    synthetic_x = np.hstack(list(generate_synthetic_rows(inputs, rng).values()))
    assert np.linalg.matrix_rank(np.vstack([x, synthetic_x])) == 4
