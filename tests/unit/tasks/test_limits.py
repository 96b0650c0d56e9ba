"""Each metric that `limits` accepts, compared with a reference implementation, and the bounds on its change."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from numpy.random import default_rng
from pydantic import ValidationError
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.neighbors import NearestNeighbors

from swishpress.api.options import METRICS, Options
from swishpress.data.labels import Labels
from swishpress.evaluation.bounds import Clusters
from swishpress.evaluation.checks import compute_bounded_checks
from swishpress.tasks.assign import HeadInfo, assign_tasks
from swishpress.tasks.limits import create_limit_tasks, list_reported_metrics

LIMIT = 0.123
HIGHER_IS_BETTER = -1
LOWER_IS_BETTER = 1


class Sample(NamedTuple):
    """The library receives `labels` and the outputs. A reference metric receives `targets` and the predictions."""

    labels: Labels | None
    original_outputs: np.ndarray
    candidate_outputs: np.ndarray
    targets: np.ndarray
    original_predictions: np.ndarray
    candidate_predictions: np.ndarray


def compute_calibration_error(y, probabilities):
    if probabilities.shape[1] == 2:
        confidences = probabilities[:, 1]
        outcomes = y == 1
    else:
        confidences = probabilities.max(1)
        outcomes = probabilities.argmax(1) == y
    bin_indices = np.minimum(confidences * 10, 9).astype(int)
    residuals = outcomes - confidences
    return sum(abs(residuals[bin_indices == index].sum()) for index in range(10)) / len(y)


def make_macro_average(binary_metric):
    """Average `binary_metric` over the classes, one versus rest. With two classes, score only the positive class."""

    def compute_average(y, probabilities):
        class_count = probabilities.shape[1]
        class_indices = [1] if class_count == 2 else range(class_count)
        return np.mean([binary_metric(y == index, probabilities[:, index]) for index in class_indices])

    return compute_average


def find_neighbors(vectors):
    return NearestNeighbors(n_neighbors=5, metric="cosine").fit(vectors).kneighbors(return_distance=False)


def compute_neighbor_recall(targets, vectors):
    neighbor_pairs = zip(find_neighbors(targets), find_neighbors(vectors), strict=True)
    return np.mean([len(set(expected) & set(actual)) / 5 for expected, actual in neighbor_pairs])


def compute_cosine_similarity(targets, vectors):
    return 1 - metrics.pairwise.paired_cosine_distances(targets, vectors).mean()


# Each name maps to a reference metric, and to the sign that turns an increase of the metric into a degradation.
CLASSIFICATION_METRICS = {
    "accuracy": (lambda y, probabilities: metrics.accuracy_score(y, probabilities.argmax(1)), HIGHER_IS_BETTER),
    "auc": (make_macro_average(metrics.roc_auc_score), HIGHER_IS_BETTER),
    "average_precision": (make_macro_average(metrics.average_precision_score), HIGHER_IS_BETTER),
    "log_loss": (metrics.log_loss, LOWER_IS_BETTER),
    "calibration": (compute_calibration_error, LOWER_IS_BETTER),
    "precision@0.3": (make_macro_average(lambda y, p: metrics.precision_score(y, p >= 0.3)), HIGHER_IS_BETTER),
    "recall@0.1": (make_macro_average(lambda y, p: metrics.recall_score(y, p >= 0.1)), HIGHER_IS_BETTER),
}
REGRESSION_METRICS = {
    "rmse": (metrics.root_mean_squared_error, LOWER_IS_BETTER),
    "mae": (metrics.mean_absolute_error, LOWER_IS_BETTER),
    "relative_error": (metrics.mean_absolute_percentage_error, LOWER_IS_BETTER),
    "p99_error": (lambda y, predictions: np.quantile(np.abs(predictions - y), 0.99), LOWER_IS_BETTER),
}
VECTOR_METRICS = {
    "agreement": (lambda targets, vectors: np.mean(targets.argmax(1) == vectors.argmax(1)), HIGHER_IS_BETTER),
    "cosine": (compute_cosine_similarity, HIGHER_IS_BETTER),
    "neighbours@5": (compute_neighbor_recall, HIGHER_IS_BETTER),
}
REFERENCE_METRICS = CLASSIFICATION_METRICS | REGRESSION_METRICS | VECTOR_METRICS


def to_probabilities(logits):
    if logits.shape[1] > 1:
        return softmax(logits, 1)
    return np.hstack([1 - expit(logits), expit(logits)])


def sample_classification(rng, row_count, logit_count=1):
    original = rng.normal(-0.5, 1.5, (row_count, logit_count))
    y = (to_probabilities(original).cumsum(1) < rng.random((row_count, 1))).sum(1)
    candidate = 0.9 * original + rng.normal(-0.1, 0.3, original.shape)
    labels = Labels(["y"], y[:, None], list("abc")[: max(2, logit_count)], logit_count)
    return Sample(labels, original, candidate, y, to_probabilities(original), to_probabilities(candidate))


def sample_regression(rng, row_count, has_labels=True):
    original = 5 + rng.random((row_count, 1)) * 10
    y = original + rng.normal(0, 0.5, original.shape) if has_labels else original
    candidate = original + rng.normal(0, 0.2, original.shape)
    labels = Labels(["y"], y) if has_labels else None
    return Sample(labels, original, candidate, y, original, candidate)


def sample_vectors(rng, row_count):
    original = rng.normal(size=(row_count, 6))
    candidate = original + rng.normal(0, 0.2, original.shape)
    return Sample(None, original, candidate, original, original, candidate)


SAMPLERS = {
    "binary": (sample_classification, CLASSIFICATION_METRICS),
    "multiclass": (partial(sample_classification, logit_count=3), CLASSIFICATION_METRICS),
    "regression": (sample_regression, REGRESSION_METRICS),
    "unlabeled": (partial(sample_regression, has_labels=False), REGRESSION_METRICS),
    "vectors": (sample_vectors, VECTOR_METRICS),
}
parametrize_metrics = pytest.mark.parametrize(
    ("metric_name", "draw_sample"),
    [
        pytest.param(metric_name, draw_sample, id=f"{metric_name}-{sampler_name}")
        for sampler_name, (draw_sample, metric_names) in SAMPLERS.items()
        for metric_name in metric_names
    ],
)


def compute_reference_change(metric_name, sample):
    compute_metric, sign = REFERENCE_METRICS[metric_name]
    original_value = compute_metric(sample.targets, sample.original_predictions)
    candidate_value = compute_metric(sample.targets, sample.candidate_predictions)
    return sign * (candidate_value - original_value)


def create_tasks(sample):
    row_indices = np.arange(len(sample.targets))
    return assign_tasks([HeadInfo("y")], [], sample.labels, {"y": sample.original_outputs}, row_indices, 0.01)


def run_limit_check(metric_name, sample):
    row_indices = np.arange(len(sample.targets))
    (limit_task,) = create_limit_tasks(create_tasks(sample), {metric_name: LIMIT})
    compute_scores = limit_task.create_scorer({"y": sample.original_outputs}, row_indices, is_full_split=True)
    (scores,) = compute_scores({"y": sample.candidate_outputs})
    (check,) = compute_bounded_checks(scores, Clusters(row_indices), [])
    return check


def test_reference_metrics_cover_every_supported_metric():
    assert {name.partition("@")[0] for name in REFERENCE_METRICS} == {name.partition("@")[0] for name in METRICS}


@parametrize_metrics
def test_limit_check_change_matches_reference(metric_name, draw_sample):
    sample = draw_sample(default_rng(0), 700)
    check = run_limit_check(metric_name, sample)
    assert (check.metric, check.limit, check.option) == (metric_name, LIMIT, f"limits.{metric_name}")
    assert check.value == pytest.approx(compute_reference_change(metric_name, sample))
    assert check.lower < check.value < check.upper


@parametrize_metrics
def test_reported_metric_value_matches_reference(metric_name, draw_sample):
    sample = draw_sample(default_rng(0), 700)
    tasks = create_tasks(sample)
    row_indices = np.arange(700)
    outputs = {"y": sample.candidate_outputs}
    reported_values = {}
    for task in tasks.evaluation_tasks:
        reported_values |= task.compute_quality(outputs, row_indices)
    for metric in list_reported_metrics(tasks, [metric_name]):
        reported_values |= metric.compute_values(outputs, {"y": sample.original_outputs}, row_indices)
    compute_metric, _ = REFERENCE_METRICS[metric_name]
    assert reported_values[metric_name] == pytest.approx(compute_metric(sample.targets, sample.candidate_predictions))


@parametrize_metrics
def test_limit_check_upper_bound_covers_population_change(metric_name, draw_sample):
    rng = default_rng(1)
    row_count = 400
    if metric_name.startswith("neighbours"):
        # Neighbor recall depends on the row count, so average over samples of the same size.
        population_samples = [draw_sample(rng, row_count) for _ in range(40)]
    else:
        population_samples = [draw_sample(rng, 60_000)]
    population_change = np.mean([compute_reference_change(metric_name, sample) for sample in population_samples])
    upper_bounds = np.array([run_limit_check(metric_name, draw_sample(rng, row_count)).upper for _ in range(40)])
    assert np.count_nonzero(upper_bounds < population_change) <= 4


def test_average_precision_with_tied_scores_matches_reference():
    sample = sample_classification(default_rng(2), 300)
    sample = sample._replace(
        original_outputs=sample.original_outputs.round(), candidate_outputs=sample.candidate_outputs.round()
    )
    original_value = metrics.average_precision_score(sample.targets, sample.original_outputs)
    candidate_value = metrics.average_precision_score(sample.targets, sample.candidate_outputs)
    assert run_limit_check("average_precision", sample).value == pytest.approx(original_value - candidate_value)


def test_relative_error_with_zero_labels_skips_those_rows():
    sample = sample_regression(default_rng(2), 300)
    # `sample.labels` holds the same array.
    sample.targets[:30] = 0
    original_value = metrics.mean_absolute_percentage_error(sample.targets[30:], sample.original_outputs[30:])
    candidate_value = metrics.mean_absolute_percentage_error(sample.targets[30:], sample.candidate_outputs[30:])
    assert run_limit_check("relative_error", sample).value == pytest.approx(candidate_value - original_value)


@pytest.mark.parametrize(
    "limits", [{"f1": 1}, {"recall": 1}, {"recall@1.5": 1}, {"recall@0.0": 1}, {"neighbours@0": 1}, {"mae": 0}]
)
def test_options_with_malformed_limit_raise(limits):
    with pytest.raises(ValidationError, match="limits"):
        Options(limits=limits)
