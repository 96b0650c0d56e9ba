"""A label, id or date never takes the position of a missing input silently."""

import numpy as np
import pandas as pd
import pytest

from swishpress import SwishpressError
from tests.helpers.tables import make_signature, read_dataset
from tests.helpers.workloads import save_npz

GOALS = [{}, {"goal": "smallest"}, {"goal": "fastest"}, {"goal": "closest", "max_bytes": 1000}]
VALUES = np.random.default_rng(0).normal(size=(100, 4)).astype("f")
SIGNATURE = make_signature(input=(4,))
DISTINCT_INTEGERS = np.random.default_rng(1).permutation(5000)[:100]


def write_columns(directory, names, **replaced_columns):
    pd.DataFrame(VALUES, columns=names).assign(**replaced_columns).to_csv(directory / "data", index=False)
    return directory / "data"


@pytest.mark.parametrize("options", GOALS)
@pytest.mark.parametrize(
    ("names", "suspect"),
    [
        (["x0", "x1", "x3", "price"], "price"),
        (["x0", "x1", "x2", "price"], "price"),
        (["price", "x1", "x2", "x3"], "price"),
        (["x0", "x1", "x2", "y3"], "y3"),
        (["x0", "x1", "x3", "x4"], "x4"),
        (["x0", "x2", "x4", "x6"], "x6"),
        (["age", "area", "rooms", "price"], "price"),
    ],
)
def test_read_dataset_without_label_or_complete_series_is_rejected(tmp_path, options, names, suspect):
    path = write_columns(tmp_path, names)
    with pytest.raises(SwishpressError, match=f"dataset_mismatch: .* so '{suspect}' would be fed") as caught:
        read_dataset(path, SIGNATURE, **options)
    assert ", ".join(map(repr, names)) in caught.value.detail
    for confirmation in ({"features": names}, {"task": "imitation"}):
        np.testing.assert_array_equal(read_dataset(path, SIGNATURE, **options, **confirmation).inputs["input"], VALUES)


@pytest.mark.parametrize("options", GOALS)
@pytest.mark.parametrize(
    "names",
    [
        ["x0", "x1", "x2", "x3"],
        ["Feature 1", "Feature 2", "Feature 3", "Feature 4"],
        ["f_08", "f_09", "f_10", "f_11"],
        ["v[0]", "v[1]", "v[2]", "v[3]"],
        ["0", "1", "2", "3"],
    ],
)
def test_read_dataset_complete_series_needs_no_option(tmp_path, options, names):
    dataset = read_dataset(write_columns(tmp_path, names), SIGNATURE, **options)
    np.testing.assert_array_equal(dataset.inputs["input"], VALUES)


@pytest.mark.parametrize(
    ("row_shapes", "arrays"),
    [
        ({"age": (), "area": ()}, {"age": VALUES[:, 0], "price": VALUES[:, 1]}),
        ({"a": (3,), "b": (1,)}, {"state": VALUES[:, :3], "price": VALUES[:, 3]}),
        ({"input": (4,)}, {"price": VALUES[:, 3:], "state": VALUES[:, :3]}),
    ],
)
def test_read_dataset_label_array_as_input_is_rejected(tmp_path, row_shapes, arrays):
    with pytest.raises(SwishpressError, match="so 'price' would be fed"):
        read_dataset(save_npz(tmp_path, **arrays), make_signature(**row_shapes))


def test_read_dataset_labelled_series_with_replaced_member_is_rejected(tmp_path):
    with pytest.raises(SwishpressError, match=r"gap, so 'cost' would be fed .* 'x0', 'x1', 'x3', 'cost'"):
        read_dataset(write_columns(tmp_path, ["x0", "x1", "x3", "cost"], y=0.5), SIGNATURE)
    dataset = read_dataset(write_columns(tmp_path, ["x0", "x1", "x2", "cost"], y=0.5), SIGNATURE)
    np.testing.assert_array_equal(dataset.inputs["input"], VALUES)


def test_read_dataset_unordered_series_needs_features(tmp_path):
    path = write_columns(tmp_path, ["x1", "x10", "x11", "x2"], y=0.5)
    with pytest.raises(SwishpressError, match="not in the order of their numbers"):
        read_dataset(path, SIGNATURE)
    dataset = read_dataset(path, SIGNATURE, features=["x1", "x2", "x10", "x11"])
    np.testing.assert_array_equal(dataset.inputs["input"], VALUES[:, [0, 3, 1, 2]])


@pytest.mark.parametrize("options", [{}, {"task": "imitation"}])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("id", DISTINCT_INTEGERS),
        ("ID", np.arange(100) // 5),
        ("instant", np.arange(1, 101)),
        ("sample", np.random.default_rng(2).permutation(100)),
        ("order_id", DISTINCT_INTEGERS),
        ("CustomerID", 10**9 + DISTINCT_INTEGERS),
        ("date", 20260101 + np.arange(100) // 10),
        ("created_time", 1_800_000_000 + 60 * np.arange(100)),
    ],
)
def test_read_dataset_identifier_as_input_is_rejected(tmp_path, options, name, values):
    names = [name, "age", "area", "rooms"]
    path = write_columns(tmp_path, names, **{name: values}, y=0.5)
    with pytest.raises(SwishpressError, match=f"'{name}' looks like a row id .* '{name}', 'age', 'area', 'rooms'"):
        read_dataset(path, SIGNATURE, **options)
    assert read_dataset(path, SIGNATURE, features=names).roles.features == names


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("index", VALUES[:, 0]),
        ("store_id", np.arange(100) % 7),
        ("income", DISTINCT_INTEGERS),
        ("year", np.arange(1920, 2020)),
        ("Age (years)", np.arange(100)),
        ("t", np.arange(100)),
        ("time", 10 * np.arange(100)),
        ("timeStep", np.arange(1, 101)),
        ("time_idx", np.arange(100)),
        ("wavelength", np.arange(400, 500)),
        ("reaction_time", DISTINCT_INTEGERS),
        ("reynolds_number", DISTINCT_INTEGERS),
    ],
)
def test_read_dataset_feature_that_resembles_identifier_is_accepted(tmp_path, name, values):
    path = write_columns(tmp_path, [name, "age", "area", "rooms"], **{name: values}, y=0.5)
    np.testing.assert_array_equal(read_dataset(path, SIGNATURE).inputs["input"][:, 0], values)


def test_read_dataset_identifier_for_integer_input_is_accepted(tmp_path):
    path = write_columns(tmp_path, ["user_id", "age", "area", "rooms"], user_id=np.arange(100), y=0.5)
    dataset = read_dataset(path, make_signature(hour=(), features=(3,)))
    np.testing.assert_array_equal(dataset.inputs["hour"], np.arange(100))


@pytest.mark.parametrize(
    "names", [["lag_4", "lag_3", "lag_2", "lag_1"], ["lag_1", "lag_2", "lag_3", "lag_7", "price", "rain", "wind"]]
)
def test_read_dataset_labelled_lags_are_accepted(tmp_path, names):
    pd.DataFrame(np.resize(VALUES, (100, len(names))), columns=names).assign(y=0.5).to_csv(tmp_path / "data")
    assert read_dataset(tmp_path / "data", make_signature(input=(len(names),))).roles.features == names


@pytest.mark.parametrize("text", ["A-17", "2026-01-31"])
def test_read_dataset_text_identifier_as_input_lists_columns(tmp_path, text):
    path = write_columns(tmp_path, ["code", "age", "area", "rooms"], code=text, y=0.5)
    with pytest.raises(SwishpressError, match=f"column 'code' holds '{text}'.* 'code', 'age', 'area', 'rooms'"):
        read_dataset(path, SIGNATURE)
