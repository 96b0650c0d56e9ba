"""Reading labels as classes or regression targets."""

import numpy as np
import pytest

from swishpress import Options, SwishpressError
from swishpress.data.labels import read_labels
from tests.helpers.tables import BODY, HEADER, X, Y, format_csv, read_dataset, write_file
from tests.helpers.workloads import save_npz


def read_array_labels(directory, y, head_widths, **options):
    dataset = read_dataset(save_npz(directory, x=X[: len(y)], y=np.array(y)), **options)
    return read_labels(dataset, head_widths, Options(**options))


@pytest.mark.parametrize(
    ("y", "width", "options", "expected"),
    [
        ([2, 0, 1], 3, {}, [2, 0, 1]),
        ([3.0, 1.0, 2.0], 3, {}, [2, 0, 1]),
        ([4, 2, 2], 4, {}, [3, 1, 1]),
        ([0, 2, 2], 4, {}, [0, 2, 2]),
        ([10, 30, 5], 3, {}, [1, 2, 0]),
        (["pear", "apple", " Pear", "pear"], 2, {}, [1, 0, 1, 1]),
        (["caf\u00e9", "cafe\u0301", "bar"], 2, {}, [1, 1, 0]),
        ([b"b", b"a"], 2, {}, [1, 0]),
        ([True, False], 1, {}, [1, 0]),
        ([1, -1], 1, {}, [1, 0]),
        ([[0, 0, 1], [1, 0, 0]], 3, {}, [2, 0]),
        (["low", "high"], 3, {"classes": ["Low", "mid", "high"]}, [0, 2]),
        ([1, 2], 3, {"classes": ["2", "1", "0"]}, [1, 0]),
    ],
)
def test_read_labels_classes_give_expected_indices(tmp_path, y, width, options, expected):
    assert read_array_labels(tmp_path, y, [width], **options).values[:, 0].tolist() == expected


def test_read_labels_integers_that_match_no_classes_are_regression_targets(tmp_path):
    assert read_array_labels(tmp_path, [3, 7, 9], [1]).classes is None
    assert read_array_labels(tmp_path, [0, 1], [1], task="regression").classes is None
    targets = [[3, 7], [9, 1], [4, 2]]
    assert read_array_labels(tmp_path, targets, [1, 1, 5]).values.tolist() == targets


@pytest.mark.parametrize(("y", "options"), [([0.5, 0.1], {}), (range(10), {}), ([0, 1, 2], {"task": "regression"})])
def test_read_labels_single_quantity_applies_to_every_output_column(tmp_path, y, options):
    labels = read_array_labels(tmp_path, list(y), [3], **options)
    assert (labels.values[:, 0].tolist(), labels.classes, labels.width) == (list(y), None, 3)


@pytest.mark.parametrize(
    ("y", "width", "expected_message"),
    [
        ([1, 2, 2], 3, "list every class in the model's order"),
        (["a", "b", "c"], 2, "has 3 different values"),
        (["a", "", "b"], 2, "Row 2, column 'y' is empty"),
        ([*map(str, range(20)), "many"], 1, "Row 21, column 'y' holds 'many'"),
        ([[0.5, 0.1], [0.2, 0.3]], 3, "first output has 3 values"),
    ],
)
def test_read_labels_mismatch_names_cause(tmp_path, y, width, expected_message):
    with pytest.raises(SwishpressError, match=expected_message):
        read_array_labels(tmp_path, y, [width])


@pytest.mark.parametrize(
    ("valid_labels", "faulty_labels", "options", "expected_message"),
    [
        (Y, ["a", "b"] * 20, {}, "are text"),
        (Y, [*Y[:39], "high"], {}, "Row 41, column 'faulty' holds 'high'"),
        ([0, 1] * 20, Y, {"task": "classification"}, "are not classes"),
        ([0, 1] * 20, [0, 1, 2, 0] * 10, {"task": "classification"}, "has 3 different values"),
        (["no", "yes"] * 20, ["no", "yes", "maybe", "no"] * 10, {}, "has 3 different values"),
        (["no", "yes"] * 20, ["no", "si"] * 20, {"classes": ["no", "yes"]}, "'si' in 'faulty' are not among"),
    ],
)
def test_read_labels_several_targets_names_only_faulty_column(
    tmp_path, valid_labels, faulty_labels, options, expected_message
):
    target_names = ["correct", "faulty", "also correct"]
    rows = [
        [*row[:3], str(valid), str(faulty), str(valid)]
        for row, valid, faulty in zip(BODY, valid_labels, faulty_labels, strict=True)
    ]
    path = write_file(tmp_path, format_csv([[*HEADER[:3], *target_names], *rows]))
    with pytest.raises(SwishpressError, match=expected_message) as caught:
        read_labels(read_dataset(path, target=target_names), [3], Options(**options))
    assert "'faulty'" in caught.value.detail
    assert "correct" not in caught.value.detail


def test_read_labels_boolean_one_hot_columns_are_classes(tmp_path):
    rows = [[*row[:3], str(index % 2 == 0), str(index % 2 == 1)] for index, row in enumerate(BODY)]
    path = write_file(tmp_path, format_csv([[*HEADER[:3], "cat", "dog"], *rows]))
    labels = read_labels(read_dataset(path, target=["cat", "dog"]), [2], Options())
    assert labels.values[:3].tolist() == [[0], [1], [0]]
    assert labels.classes == ["cat", "dog"]
