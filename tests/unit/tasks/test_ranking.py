import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from swishpress.tasks.ranking import ClassRanking, compute_auc


def compare_pairs(scores):
    """Return [rows, rows]: 1 where the first row outranks the second, and 0.5 for a tie."""
    return (np.sign(scores[:, None] - scores) + 1) / 2


@pytest.mark.parametrize("class_count", [3, 40])
def test_row_auc_with_ties_and_absent_classes_equals_pairwise_influences(class_count):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(60, class_count)).round(1)
    classes = rng.integers(class_count, size=60)
    expected = []
    for class_index in np.unique(classes):
        is_positive = classes == class_index
        wins = compare_pairs(scores[:, class_index])
        auc = roc_auc_score(is_positive, scores[:, class_index])
        positive_influences = (wins[:, ~is_positive].mean(1) - auc) / is_positive.mean()
        negative_influences = (wins[is_positive].mean(0) - auc) / (1 - is_positive.mean())
        expected.append(auc + np.where(is_positive, positive_influences, negative_influences))
    assert ClassRanking(scores).compute_row_auc(classes) == pytest.approx(np.mean(expected, 0))
    assert compute_auc(scores, classes) == pytest.approx(np.mean(expected))


def test_row_auc_of_single_class_is_half():
    assert ClassRanking(np.eye(3)).compute_row_auc(np.zeros(3, int)).tolist() == [0.5] * 3
    assert compute_auc(np.eye(3), np.zeros(3, int)) == 0.5


def test_soft_auc_equals_auc_of_weighted_rows():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(60, 2)).round(1)
    memberships = rng.dirichlet([1, 1], 60)
    margins = np.tile(scores[:, 1] - scores[:, 0], 2)
    expected = roc_auc_score(np.repeat([0, 1], 60), margins, sample_weight=memberships.T.ravel())
    assert ClassRanking(scores).compute_soft_auc(memberships) == pytest.approx(expected)
