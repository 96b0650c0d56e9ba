"""Matching columns to inputs and labels."""

import numpy as np
import pytest

from swishpress import SwishpressError
from tests.helpers.tables import (
    BODY,
    HEADER,
    X,
    assert_sample_table,
    format_csv,
    make_signature,
    read_dataset,
    write_file,
)
from tests.helpers.workloads import save_npz


def test_assign_roles_several_inputs_match_by_name_then_position(tmp_path):
    csv_path = write_file(tmp_path, format_csv([["a", "b", "Hour", "y"], *BODY]))
    for path in (csv_path, save_npz(tmp_path, x=X[:, [2, 0, 1]])):
        inputs = read_dataset(path, make_signature(hour=(), sizes=(2,))).inputs
        np.testing.assert_array_equal(inputs["hour"], X[:, 2].astype(np.int64), strict=True)
        np.testing.assert_array_equal(inputs["sizes"], X[:, :2].astype(np.float32), strict=True)


def test_assign_roles_features_set_order(tmp_path):
    path = write_file(tmp_path, format_csv([row[::-1] for row in [HEADER, *BODY]]))
    assert_sample_table(read_dataset(path, features=["Length", "width ", "flag"]))


def test_assign_roles_reordered_eval_dataset_follows_dataset(tmp_path):
    path = write_file(tmp_path, format_csv([HEADER, *BODY]))
    eval_path = write_file(tmp_path, format_csv([row[::-1] for row in [HEADER, *BODY]]), "eval")
    inputs = read_dataset(path, eval_path=eval_path).inputs["input"]
    np.testing.assert_array_equal(inputs[:40], inputs[40:])


def test_assign_roles_y_with_x_and_label_is_coordinate(tmp_path):
    assert_sample_table(read_dataset(write_file(tmp_path, format_csv([["x", "y", "z", "target"], *BODY]))))


def test_assign_roles_y_between_x_and_spare_column_is_ambiguous(tmp_path):
    with pytest.raises(SwishpressError, match="coordinate or the label"):
        read_dataset(write_file(tmp_path, format_csv([["x", "y", "z", "heat"], *BODY])))


def test_assign_roles_array_never_spans_two_inputs(tmp_path):
    path = save_npz(tmp_path, state=X[:, :2], goal=X[:, 2:])
    inputs = read_dataset(path, make_signature(a=(1,), b=(2,))).inputs
    np.testing.assert_array_equal(inputs["b"], X[:, :2].astype(np.float32))
    with pytest.raises(SwishpressError, match="do not match the inputs"):
        read_dataset(save_npz(tmp_path, p=X, q=X), make_signature(a=(2,), b=(4,)))
