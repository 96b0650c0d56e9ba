"""Casting and reshaping columns to the inputs of a model."""

import numpy as np
import pytest

from swishpress import SwishpressError
from tests.helpers.tables import X, make_signature, read_dataset
from tests.helpers.workloads import save_npz


def test_convert_feed_reshapes_only_if_unambiguous(tmp_path):
    images = np.arange(40 * 12).reshape(40, 3, 4)
    path = save_npz(tmp_path, x=images)
    for row_shape in [(12,), (1, 3, 4), (None, 4)]:
        actual = read_dataset(path, make_signature(image=row_shape)).inputs["image"]
        np.testing.assert_array_equal(actual, images.reshape(40, *(length or -1 for length in row_shape)))
    with pytest.raises(SwishpressError, match="Transpose or reshape"):
        read_dataset(path, make_signature(image=(4, 3)))


def test_convert_feed_fraction_for_integer_input_is_rejected(tmp_path):
    with pytest.raises(SwishpressError, match="needs a whole number"):
        read_dataset(save_npz(tmp_path, x=X), make_signature(hour=(), sizes=(2,)))
