"""Assign tasks to the outputs that numeric labels describe."""

import numpy as np
import torch

from swishpress.data.chunks import map_chunks
from swishpress.data.labels import Labels
from swishpress.data.storage import iterate_chunks
from swishpress.graph.signature import Array
from swishpress.tasks.assign.builder import TaskSetBuilder
from swishpress.tasks.regression import Regression, detect_clipping_bounds
from swishpress.tasks.scales import find_log_scale_columns
from swishpress.tasks.task import ColumnSelector, build_check_ids


def add_regression_tasks(builder: TaskSetBuilder, labels: Labels) -> None:
    tasks = builder.tasks
    head_names = builder.get_labelled_heads(labels)
    predictions = np.hstack([builder.sample[name] for name in head_names])
    sample_labels = labels.values[builder.rows]
    indices = find_noisy_labels(predictions, sample_labels)
    if len(indices) < len(labels.names):
        tasks.notes.append(
            "Labels that the original reproduces up to rounding error were not used. Those outputs were evaluated by "
            "their distance from the original's."
        )
    if not len(indices):
        return
    tasks.kind = "regression"
    builder.is_covered[indices] = True
    selected_indices = None if len(indices) == len(labels.names) else indices

    # The checks of one graph output are named `rmse`. Those of the other outputs include the output's name.
    are_scores_output = builder.heads[0].is_output
    for decision in builder.find_derived_decisions(head_names):
        if not decision.is_rounded or builder.sample[decision.name].shape != sample_labels.shape:
            continue
        head = decision.name if are_scores_output or tasks.evaluation_tasks else None
        task = _create_regression(builder, labels, "rmse", ColumnSelector((decision.name,), selected_indices), head)
        if not task.check_chance_level(builder.sample, builder.rows):
            tasks.evaluation_tasks.append(task)
            builder.unassigned_decisions.remove(decision)

    head = head_names[0] if tasks.evaluation_tasks and not are_scores_output else None
    task = _create_regression(builder, labels, "rmse", ColumnSelector(head_names, selected_indices), head)
    tasks.supervised_task = task
    builder.add_trainable_task(task)
    if task.is_biased:
        tasks.notes.append(
            "The original's mean output differs from the labels' mean, as a quantile forecast's does. The result "
            "keeps that offset, and gets no credit for fitting the labels better."
        )
    _add_log_scale_tasks(builder, labels, predictions, indices)


def _add_log_scale_tasks(builder: TaskSetBuilder, labels: Labels, predictions: Array, label_indices: Array) -> None:
    is_probability = np.repeat([head.is_probability for head in builder.heads], builder.head_widths)
    for log_indices, to_log in find_log_scale_columns(predictions):
        # A label that is zero, or has the opposite sign, has no logarithm.
        signs = np.sign(predictions[:, log_indices].sum(0))
        chunks = (chunk[:, log_indices] for (chunk,) in iterate_chunks(labels.values))
        has_logarithm = np.all([(chunk * signs > 0).all(0) for chunk in chunks], 0)
        indices = np.intersect1d(log_indices[has_logarithm & ~is_probability[log_indices]], label_indices)
        if len(indices):
            builder.is_log_covered[indices] = True
            columns = ColumnSelector(builder.get_labelled_heads(labels), indices, to_log)
            builder.add_trainable_task(_create_regression(builder, labels, "log_rmse", columns))


def _create_regression(
    builder: TaskSetBuilder, labels: Labels, metric: str, columns: ColumnSelector, head: str | None = None
) -> Regression:
    """The indices and the transform of `columns` are applied to `labels` too."""
    indices = np.arange(len(labels.names)) if columns.indices is None else columns.indices
    check_ids = build_check_ids(metric, [labels.names[index] for index in indices], len(labels.names), head)

    def select_labels(chunk: Array) -> Array:
        values = chunk[:, indices]
        return columns.transform(torch.from_numpy(values)).numpy() if columns.transform else values

    values = map_chunks(select_labels, labels.values)
    return Regression(columns, check_ids, values, builder.sample, builder.rows, builder.tolerance)


def find_noisy_labels(predictions: Array, labels: Array) -> Array:
    """Return the indices of the label columns that `predictions` does not reproduce up to rounding error."""
    clipped = predictions.clip(*detect_clipping_bounds(labels))
    pairs = zip(clipped.T, labels.T, strict=True)
    return np.flatnonzero([not _is_within_rounding_error(*pair, predictions.dtype) for pair in pairs])


def _is_within_rounding_error(predictions: Array, labels: Array, dtype: np.dtype) -> bool:
    """Allow for the model's arithmetic in `dtype`, and for labels that were saved with 2 to 6 decimals."""
    max_error = np.abs(predictions - labels).max()
    arithmetic_error = max(1e-5, 4 * np.finfo(dtype).eps) * np.abs(labels).max()
    for decimals in range(2, 7):
        if np.allclose(labels, labels.round(decimals), rtol=1e-7, atol=0):
            return bool(max_error <= arithmetic_error + 0.5 * 10.0**-decimals)
    return bool(max_error <= arithmetic_error)
