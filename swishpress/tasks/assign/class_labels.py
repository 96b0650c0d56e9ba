"""Assign tasks to the outputs that class labels describe."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from swishpress.api.check_id import CheckId
from swishpress.api.errors import format_names
from swishpress.data.chunks import map_chunks
from swishpress.data.labels import Labels
from swishpress.execution.runner import Outputs
from swishpress.graph.signature import Array
from swishpress.tasks.assign.builder import TaskSetBuilder
from swishpress.tasks.classification import Classification, is_distribution, is_in_unit_interval
from swishpress.tasks.decisions import Accuracy, compute_class_weights, infer_class_mapping
from swishpress.tasks.logits import (
    compute_row_means,
    find_labelled_logit,
    find_unconstrained_logit,
    is_one_versus_rest,
    remove_masks,
)
from swishpress.tasks.output_matching import LogitMatching
from swishpress.tasks.scales import compute_robust_std
from swishpress.tasks.task import ColumnSelector, build_check_ids


def add_classification_tasks(builder: TaskSetBuilder, labels: Labels) -> None:
    head = builder.heads[0]
    columns = ColumnSelector(builder.get_labelled_heads(labels))
    class_scores = columns.to_array(builder.sample).reshape(-1, labels.width)
    is_probability = is_in_unit_interval(class_scores)
    is_log_probability = is_distribution(np.exp(class_scores.clip(max=1)))
    is_unnormalized = not (is_probability or is_log_probability)
    if is_unnormalized and head.follows_sigmoid_or_softmax:
        builder.tasks.notes.append(
            f"The output {format_names(columns.heads)} is neither a logit nor a probability, so it was evaluated by "
            "its distance from the original's, and not against the labels."
        )
        return

    if is_unnormalized and labels.width > 1 and head.is_output:
        task = _assign_raw_logits(builder, columns, labels)
    else:
        task = _create_classification(builder, columns, labels)
    builder.tasks.kind = "classification"
    builder.tasks.supervised_task = task

    labelled_columns = slice(len(labels.names) * labels.width)
    # The labels constrain one-versus-rest probabilities only relative to each other, so their distance is checked too.
    has_independent_probabilities = is_probability and labels.width > 1 and not is_distribution(class_scores)
    builder.is_covered[labelled_columns] = not has_independent_probabilities
    builder.is_log_covered[labelled_columns] = True
    _add_accuracy_tasks(builder, task, labels)
    builder.add_trainable_task(task)


def _create_classification(builder: TaskSetBuilder, columns: ColumnSelector, labels: Labels) -> Classification:
    return Classification(columns, labels, builder.sample, builder.rows, builder.tolerance)


def _add_accuracy_tasks(builder: TaskSetBuilder, task: Classification, labels: Labels) -> None:
    """Check the accuracy of each discrete output that encodes the class, and of the scores if they are an output."""
    assert labels.classes is not None
    predictors: list[tuple[str | None, Callable[[Outputs], Array]]] = []
    for decision in builder.find_derived_decisions(task.columns.heads):
        mapping = infer_class_mapping(builder.sample[decision.name], task.compute_probabilities(builder.sample))
        if mapping:
            predictors.append((decision.name, functools.partial(_map_output_to_classes, mapping, decision.name)))
            builder.unassigned_decisions.remove(decision)
    if builder.heads[0].is_output or not predictors:
        predictors.insert(0, (None, task.predict_classes))

    class_weights = compute_class_weights(labels.values, len(labels.classes))
    for index, (output_name, predict_classes) in enumerate(predictors):
        check_ids = build_check_ids("accuracy", labels.names, len(labels.names), output_name if index > 0 else None)
        accuracy = Accuracy(predict_classes, check_ids, labels.values, class_weights, builder.tolerance)
        builder.tasks.evaluation_tasks.append(accuracy)


def _map_output_to_classes(mapping: Callable[[Array], Array], output_name: str, outputs: Outputs) -> Array:
    return mapping(outputs[output_name])


def _add_logit_column_task(builder: TaskSetBuilder, columns: ColumnSelector, index: int, std: float) -> None:
    column = replace(columns, indices=np.array([index]))
    builder.add_trainable_task(
        LogitMatching(column, [CheckId("logit_distance")], std, builder.sample, builder.tolerance)
    )


def _assign_raw_logits(builder: TaskSetBuilder, columns: ColumnSelector, labels: Labels) -> Classification:
    """Return the task that `labels` describes, and add tasks for the remaining components of the raw logits.

    A caller may not apply a softmax, so every direction of the output is constrained.
    """
    assert labels.classes is not None
    logits = columns.to_array(builder.sample)
    stds = compute_robust_std(remove_masks(torch.from_numpy(logits)).numpy())
    classes = labels.values[builder.rows, 0]

    labelled_index = find_labelled_logit(logits, classes) if logits.shape[1] == 2 else None
    if labelled_index is not None:
        other_index = 1 - labelled_index
        column_names = builder.get_column_names(columns.heads[0])
        builder.tasks.notes.append(
            f"{format_names([column_names[labelled_index]])} alone predicts the labels better than a softmax of both "
            f"columns, so the columns were read as separate logits. {format_names([column_names[other_index]])} was "
            "compared with the original's."
        )
        _add_logit_column_task(builder, columns, other_index, stds[other_index])
        labelled_column = replace(columns, indices=np.array([labelled_index]))
        return _create_classification(builder, labelled_column, replace(labels, width=1))

    unconstrained_index = find_unconstrained_logit(logits) if logits.shape[1] == 2 else None
    if unconstrained_index is not None:
        _add_logit_column_task(builder, columns, unconstrained_index, stds[unconstrained_index])
        return _create_classification(builder, columns, labels)

    row_means = replace(columns, transform=functools.partial(compute_row_means, labels.width))
    check_ids = build_check_ids("logit_distance", labels.names, len(labels.names))
    pooled_std = np.sqrt(np.square(stds).mean())
    builder.add_trainable_task(LogitMatching(row_means, check_ids, pooled_std, builder.sample, builder.tolerance))
    if logits.shape[1] == labels.width > 2 and is_one_versus_rest(logits, classes):
        memberships = map_chunks(lambda chunk: (chunk == np.arange(labels.width)).astype(np.int8), labels.values)
        binary_labels = Labels(labels.classes, memberships, ["0", "1"])
        builder.add_trainable_task(_create_classification(builder, columns, binary_labels))
    return _create_classification(builder, columns, labels)
