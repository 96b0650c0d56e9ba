"""A row of totals or of other statistics is rejected by its row number, and samples never are."""

import numpy as np
import pandas as pd
import pytest

from swishpress import SwishpressError
from swishpress.data.summary_rows import require_no_summary_rows
from tests.helpers.tables import make_signature, read_dataset, write_xlsx

INTEGERS = np.random.default_rng(0).integers(100, 1000, (200, 4)).astype(float)
DECIMALS = np.random.default_rng(1).normal(size=(200, 4))
COLUMN_NAMES = ["x0", "x1", "x2", "y"]


def insert_summary(values, kind):
    """Return `values` with summary rows, and the index of the first of them."""
    if kind == "subtotals":
        return np.vstack([np.vstack([group, group.sum(0)]) for group in np.split(values, 4)]), 50
    index, row = {
        "total": (200, values.sum(0)),
        "total first": (0, values.sum(0)),
        "totals and averages": (200, [*values[:, :2].sum(0), *values[:, 2:].mean(0)]),
        "one subtotal": (150, values[50:150].sum(0)),
    }[kind]
    return np.insert(values, index, row, axis=0), index


@pytest.mark.parametrize("values", [INTEGERS, DECIMALS], ids=["integers", "decimals"])
@pytest.mark.parametrize("kind", ["total", "total first", "totals and averages", "one subtotal", "subtotals"])
@pytest.mark.parametrize("file_format", ["csv", "xlsx", "parquet"])
def test_read_dataset_summary_row_without_caption_names_row(tmp_path, values, kind, file_format):
    rows, index = insert_summary(values, kind)
    path = tmp_path / "data"
    row_number = index + 2
    if file_format == "csv":
        pd.DataFrame(rows, columns=COLUMN_NAMES).to_csv(path, index=False, float_format="%.4f")
    elif file_format == "xlsx":
        write_xlsx(path, [COLUMN_NAMES, *rows.tolist()])
    else:
        pd.DataFrame(rows, columns=COLUMN_NAMES).to_parquet(path)
        row_number = index + 1
    # Any of the subtotals may be named.
    row_numbers = range(row_number, len(rows) + 2, 51) if kind == "subtotals" else [row_number]
    with pytest.raises(SwishpressError, match=f"Row ({'|'.join(map(str, row_numbers))}) is a summary row"):
        read_dataset(path)


@pytest.mark.parametrize("index_name", ["item", None])
@pytest.mark.parametrize(
    ("index", "caption"), [(199, "Total"), (199, "GRAND TOTAL:"), (199, "max"), (0, "Summe"), (99, "Subtotal")]
)
def test_read_dataset_caption_with_stale_values_names_row(tmp_path, index_name, index, caption):
    frame = pd.DataFrame(INTEGERS, columns=COLUMN_NAMES).rename(index={index: caption})
    frame.rename_axis(index_name).to_csv(tmp_path / "data")
    with pytest.raises(SwishpressError, match=f"Row {index + 2} is a summary row.*'{caption}'"):
        read_dataset(tmp_path / "data", ignore=[index_name] if index_name else [])


def test_read_dataset_captioned_group_average_names_row(tmp_path):
    rows = np.insert(INTEGERS, 100, INTEGERS[50:100].mean(0), axis=0)
    pd.DataFrame(rows, columns=COLUMN_NAMES).rename(index={100: "Average"}).to_csv(tmp_path / "data")
    with pytest.raises(SwishpressError, match=r"Row 102 \('Average'\) .* of the 50 rows above"):
        read_dataset(tmp_path / "data")


@pytest.mark.parametrize("values", [INTEGERS, DECIMALS], ids=["integers", "decimals"])
def test_read_dataset_last_row_of_means_without_label_is_rejected_only_with_caption(tmp_path, values):
    """Imputation with means gives the same inputs as a row of averages."""
    frame = pd.DataFrame([*values, values.mean(0).round(2)], columns=["x0", "x1", "x2", "x3"])
    frame.to_csv(tmp_path / "data")
    assert len(read_dataset(tmp_path / "data", make_signature(input=(4,)))) == 201
    frame.rename(index={200: "Average"}).to_csv(tmp_path / "data")
    with pytest.raises(SwishpressError, match="Row 202 is a summary row"):
        read_dataset(tmp_path / "data", make_signature(input=(4,)))


def test_read_dataset_last_row_imputed_with_means_is_accepted(tmp_path):
    frame = pd.DataFrame([*DECIMALS, [np.nan, np.nan, np.nan, 0.7]], columns=COLUMN_NAMES)
    frame.fillna(frame.mean()).to_csv(tmp_path / "data")
    assert len(read_dataset(tmp_path / "data")) == 201


@pytest.mark.parametrize("values", [INTEGERS, DECIMALS], ids=["integers", "decimals"])
@pytest.mark.parametrize("decimal_count", [2, 6])
@pytest.mark.parametrize(
    ("functions", "statistic"),
    [(["mean"], "average"), (["min"], "minimum"), (["max"], "maximum"), (["mean", "std", "median"], "average")],
)
def test_read_dataset_footer_without_caption_names_row(tmp_path, values, decimal_count, functions, statistic):
    frame = pd.DataFrame(values, columns=COLUMN_NAMES)
    pd.concat([frame, frame.agg(functions)]).round(decimal_count).to_csv(tmp_path / "data", index=False)
    with pytest.raises(SwishpressError, match=f"Row 202 is a summary row.* {statistic} over the 200 rows above"):
        read_dataset(tmp_path / "data")


def test_read_dataset_footer_of_totals_within_range_names_row(tmp_path):
    values = DECIMALS - DECIMALS.mean(0) + [0.001, 0.002, -0.003, 0.004]
    pd.DataFrame([*values, values.sum(0)], columns=COLUMN_NAMES).to_csv(tmp_path / "data", index=False)
    with pytest.raises(SwishpressError, match=r"Row 202 is a summary row.* total over the 200 rows above"):
        read_dataset(tmp_path / "data")


@pytest.mark.parametrize("level_counts", [(1001, 1001), (101, 101, 101)])
def test_require_no_summary_rows_corner_of_large_grid_is_accepted(level_counts):
    columns = np.indices(level_counts, "f").reshape(len(level_counts), -1)
    require_no_summary_rows(list(columns), np.arange(columns.shape[1]), [], has_numeric_label=True)


def test_read_dataset_personal_name_or_class_named_like_caption_is_accepted(tmp_path):
    frame = pd.DataFrame(INTEGERS, columns=COLUMN_NAMES).assign(y=["item", "subtotal"] * 100)
    frame.rename(index={0: "Max", 199: "Min"}).to_csv(tmp_path / "data")
    assert len(read_dataset(tmp_path / "data")) == 200


def test_read_dataset_category_named_like_caption_is_accepted(tmp_path):
    frame = pd.DataFrame(INTEGERS, columns=COLUMN_NAMES).assign(rating=["good", "average"] * 100)
    frame.to_csv(tmp_path / "data", index=False)
    np.testing.assert_array_equal(read_dataset(tmp_path / "data", ignore=["rating"]).inputs["input"], INTEGERS[:, :3])


def test_require_no_summary_rows_long_table_with_missing_values_names_total():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((9000, 5)) < 0.1, np.nan, rng.random((9000, 5)))
    rows = np.vstack([values, np.nansum(values, 0)]).astype("f")
    with pytest.raises(SwishpressError, match=r"Row 9001 .* of the 9000 rows above"):
        require_no_summary_rows(list(rows.T), np.arange(1, 9002), [])


def generate_grid(rng, shape):
    """Return an ascending or descending sweep, with a label that is the sum of the parameters."""
    level_counts = rng.integers(2, 12, shape[1] - 1)
    levels = np.arange(shape[0])[:, None] // np.cumprod([1, *level_counts[:-1]]) % level_counts
    return np.column_stack([levels, levels.sum(1)])[:: rng.choice([-1, 1])]


def generate_interpolated(rng, shape):
    knots = rng.normal(size=(shape[1], shape[0] // 8))
    positions = np.linspace(0, knots.shape[1] - 1, shape[0])
    return np.column_stack([np.interp(positions, np.arange(len(column)), column) for column in knots])


def generate_rolling_features(rng, shape):
    """Return a series of counts with its moving averages and its cumulative sum."""
    counts = rng.poisson(3, shape[0])
    averages = [np.convolve(counts, np.ones(size) / size, "same") for size in range(1, shape[1])]
    return np.column_stack([*averages, counts.cumsum()])


def generate_bursts(rng, shape):
    """Return counts that share a rate, which is up to 100 times higher in a few rows."""
    rates = np.where(rng.random((shape[0], 1)) < 0.02, rng.integers(3, 100, (shape[0], 1)), 1)
    return rng.poisson(rates * rng.choice([0.5, 5, 50]), shape)


def generate_periodic(rng, shape):
    return np.sin(2 * np.pi * np.arange(shape[0])[:, None] / 24 * np.arange(1, shape[1] + 1))


def generate_center_point(rng, shape):
    half = rng.normal(size=(shape[0] // 2, shape[1]))
    return np.vstack([half, -half, np.zeros(shape[1])]) + rng.random(shape[1])


SAMPLE_GENERATORS = {
    "grid": generate_grid,
    "interpolated": generate_interpolated,
    "rolling features": generate_rolling_features,
    "bursts": generate_bursts,
    "periodic": generate_periodic,
    "center point": generate_center_point,
    "linear": lambda rng, shape: (np.arange(shape[0])[:, None] - rng.integers(5, size=shape[1])) * rng.random(shape[1]),
    "doubling": lambda rng, shape: 2.0 ** (np.arange(shape[0])[:, None] % 30) * rng.normal(1, 1e-5, shape),
    "sawtooth": lambda rng, shape: -np.arange(shape[0])[:, None] % rng.integers(4, 12, shape[1]),
    "slowly varying": lambda rng, shape: (rng.normal(size=shape) * (rng.random(shape) < 0.1)).cumsum(0).round(2),
    "small integers": lambda rng, shape: rng.integers(5, size=shape),
    "one-hot": lambda rng, shape: np.eye(shape[1])[rng.integers(shape[1], size=shape[0])],
    "sparse counts": lambda rng, shape: np.where(rng.random(shape) < 0.03, rng.integers(500, size=shape), 0),
    "heavy tails": lambda rng, shape: np.exp(2 * rng.normal(size=(shape[0], 1)) + rng.normal(0, 0.05, shape)),
    "collinear": lambda rng, shape: rng.random((shape[0], 1)) * rng.random(shape[1]),
    "random walk": lambda rng, shape: rng.normal(size=shape).cumsum(0),
    "converging": lambda rng, shape: 1 + np.exp(-np.arange(shape[0])[:, None] * rng.random(shape[1])),
    "repeated rows": lambda rng, shape: rng.normal(size=shape)[np.arange(shape[0]) // 10],
}


@pytest.mark.parametrize("distribution", SAMPLE_GENERATORS)
@pytest.mark.parametrize("shape", [(40, 3), (1000, 16)])
def test_read_dataset_samples_are_accepted(tmp_path, distribution, shape):
    values = SAMPLE_GENERATORS[distribution](np.random.default_rng(0), shape).astype("f")
    pd.DataFrame(values).add_prefix("x").to_parquet(tmp_path / "data")
    dataset = read_dataset(tmp_path / "data", make_signature(input=shape[1:]))
    np.testing.assert_array_equal(dataset.inputs["input"], values)


def iterate_variants(values):
    """Yield `values` raw, min-max scaled and standardized, each in its own order and sorted by two columns."""
    min_max_scaled = (values - values.min(0)) / np.maximum(np.ptp(values, 0), 1e-9)
    standardized = (values - values.mean(0)) / np.maximum(values.std(0), 1e-9)
    for scaled in (values, min_max_scaled, standardized):
        yield scaled
        for column in (scaled[:, 0], -scaled[:, -1]):
            yield scaled[np.argsort(column, kind="stable")]


@pytest.mark.parametrize("distribution", SAMPLE_GENERATORS)
def test_require_no_summary_rows_scaled_and_sorted_samples_are_accepted(distribution):
    for seed, shape in enumerate([(40, 2), (40, 16), (60, 4), (200, 3), (200, 12)]):
        for values in iterate_variants(SAMPLE_GENERATORS[distribution](np.random.default_rng(seed), shape)):
            require_no_summary_rows(list(values.astype("f").T), np.arange(len(values)), [], has_numeric_label=True)
