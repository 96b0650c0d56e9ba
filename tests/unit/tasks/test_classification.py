"""Classification checks on arrays of outputs, including degradation that accuracy alone does not detect."""

import numpy as np
import pytest
from numpy.random import default_rng
from scipy.special import softmax
from sklearn import metrics

from swishpress.data.labels import Labels
from swishpress.tasks.assign import HeadInfo, assign_tasks
from tests.helpers.evaluation import create_binary_labels, get_check_values, run_checks_on_arrays


def compute_reference_metrics(y, logits):
    probabilities = softmax(logits, axis=1)
    is_binary = logits.shape[1] == 2
    return {
        "accuracy": metrics.accuracy_score(y, logits.argmax(1)),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, logits.argmax(1)),
        "auc": metrics.roc_auc_score(y, logits[:, 1] if is_binary else probabilities, multi_class="ovr"),
        "log_loss": metrics.log_loss(y, probabilities),
    }


def create_rare_positives(positive_count):
    return (np.arange(5000) < positive_count).astype(int)


@pytest.mark.parametrize("seed", range(10))
def test_metrics_and_their_changes_match_scikit_learn(seed):
    rng = default_rng(seed)
    class_count = rng.integers(2, 6)
    class_priors = rng.dirichlet(np.ones(class_count))
    y = rng.permutation(np.r_[np.arange(class_count), rng.choice(class_count, 200, p=class_priors)])
    labels = Labels(["y"], y[:, None], list("abcde"[:class_count]), class_count)
    row_indices = np.arange(len(y))
    logits = rng.normal(size=(2, len(y), class_count)) + np.eye(class_count)[y]
    if class_count == 2:
        # Integer logit differences produce exactly tied scores.
        differences = (logits[..., 1] - logits[..., 0]).round()
        logits = np.stack([np.zeros_like(differences), differences], 2)
    original, candidate = logits
    original_metrics = compute_reference_metrics(y, original)
    candidate_metrics = compute_reference_metrics(y, candidate)

    quality = {}
    for task in assign_tasks([HeadInfo("y")], [], labels, {"y": original}, row_indices, 0.01).evaluation_tasks:
        quality |= task.compute_quality({"y": original}, row_indices)
    assert {name: quality[name] for name in original_metrics} == pytest.approx(original_metrics)

    checks = run_checks_on_arrays([original], labels, [candidate])
    for name in original_metrics:
        increase = candidate_metrics[name] - original_metrics[name]
        assert checks[name].value == pytest.approx(increase if name == "log_loss" else -increase)
    class_frequencies = np.bincount(y) / len(y)
    assert checks["log_loss"].limit == pytest.approx(-0.02 * class_frequencies @ np.log(class_frequencies))


def test_constant_candidate_with_rare_positives_loses_balanced_accuracy_and_auc():
    y = create_rare_positives(50)
    checks = run_checks_on_arrays([8.0 * y[:, None] - 4], create_binary_labels(y), [np.full((5000, 1), -4.0)])
    assert get_check_values(checks, "accuracy", "balanced_accuracy", "auc") == pytest.approx((0.01, 0.5, 0.5))


def test_shifted_logits_keep_accuracy_and_auc_but_lose_balanced_accuracy():
    y = create_rare_positives(40)
    logits = 8.0 * y[:, None] - 4
    checks = run_checks_on_arrays([logits], create_binary_labels(y), [logits - 5])
    assert get_check_values(checks, "accuracy", "auc", "balanced_accuracy") == pytest.approx((0.008, 0, 0.5))


def test_lost_ranking_keeps_both_accuracies_but_loses_auc():
    y = create_rare_positives(50)
    checks = run_checks_on_arrays([y[:, None] - 5.0], create_binary_labels(y), [np.full((5000, 1), -5.0)])
    assert get_check_values(checks, "accuracy", "balanced_accuracy", "auc") == pytest.approx((0, 0, 0.5))


def test_halved_logits_keep_accuracy_and_auc_but_fail_log_loss():
    logits = default_rng(0).normal(0, 3, (5000, 1))
    y = (default_rng(1).logistic(size=5000) < logits[:, 0]).astype(int)
    checks = run_checks_on_arrays([logits], create_binary_labels(y), [logits / 2])
    assert get_check_values(checks, "accuracy", "auc") == pytest.approx((0, 0))
    assert checks["log_loss"].value_ratio > 3


def test_output_without_labels_is_evaluated_by_distance():
    y = default_rng(0).integers(2, size=2000)
    logits = 8.0 * y[:, None] - 4
    unlabeled_output = default_rng(1).normal(size=(2000, 1))
    checks = run_checks_on_arrays([logits, unlabeled_output], create_binary_labels(y), [logits, 0 * unlabeled_output])
    assert get_check_values(checks, "accuracy", "distance:head1") == pytest.approx((0, 1), abs=0.01)


def test_single_output_regressed_on_binary_labels_is_thresholded_at_half():
    y = np.arange(1000) % 2
    original = (y + default_rng(0).normal(0, 0.1, 1000))[:, None]
    checks = run_checks_on_arrays([original], create_binary_labels(y), [original - 0.5])
    assert checks["accuracy"].value == pytest.approx(0.25, abs=0.05)


def test_unnormalized_probabilities_scaled_together_fail_distance():
    probabilities = default_rng(0).random((2000, 3))
    labels = Labels(["y"], probabilities.argmax(1)[:, None], list("abc"), 3)
    checks = run_checks_on_arrays([probabilities], labels, [0.8 * probabilities])
    assert checks["log_loss"].value == pytest.approx(0)
    assert checks["distance:head0[0]"].value_ratio > 10
