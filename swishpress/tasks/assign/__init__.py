"""Assign a task to each output column: a supervised one if it has labels, or else matching the baseline's outputs."""

from collections.abc import Sequence

import numpy as np

from swishpress.data.labels import Labels
from swishpress.execution.runner import Outputs
from swishpress.graph.heads import Decision
from swishpress.graph.signature import Array, Inputs
from swishpress.tasks.assign.builder import HeadInfo, TaskSet, TaskSetBuilder
from swishpress.tasks.assign.class_labels import add_classification_tasks
from swishpress.tasks.assign.distribution_label import add_distribution_tasks
from swishpress.tasks.assign.numeric_labels import add_regression_tasks
from swishpress.tasks.assign.token_labels import add_tagging_tasks
from swishpress.tasks.assign.unlabelled import add_agreement_tasks, add_increment_tasks, add_matching_tasks
from swishpress.tasks.classification import Classification
from swishpress.tasks.language import NextToken
from swishpress.tasks.quantiles import QuantileRegression, find_closest_column
from swishpress.tasks.regression import Regression
from swishpress.tasks.task import ColumnSelector, SupervisedTask, build_check_ids

__all__ = ["HeadInfo", "TaskSet", "assign_tasks", "create_supervised_task"]


def assign_tasks(
    heads: Sequence[HeadInfo],
    decisions: Sequence[Decision],
    labels: Labels | None,
    sample: Outputs,
    rows: Array,
    tolerance: float,
    next_token_task: NextToken | None = None,
    inputs: Inputs | None = None,
) -> TaskSet:
    """`labels`, or `next_token_task`, describes the leading columns of `heads`.

    `sample` holds the baseline's outputs on the dataset indices `rows`, and `inputs` its inputs there.
    """
    builder = TaskSetBuilder(heads, decisions, sample, rows, tolerance)
    if next_token_task:
        _add_next_token_task(builder, next_token_task)
    elif labels is not None and labels.token_classes is not None:
        add_tagging_tasks(builder, labels)
    elif labels is not None and labels.classes:
        add_classification_tasks(builder, labels)
    elif labels is not None and labels.width > 1:
        add_distribution_tasks(builder, labels)
    elif labels is not None:
        add_regression_tasks(builder, labels)
    add_increment_tasks(builder, inputs or {})
    add_matching_tasks(builder)
    add_agreement_tasks(builder)
    return builder.tasks


def create_supervised_task(labels: Labels, sample: Outputs, rows: Array, tolerance: float) -> SupervisedTask:
    """Create the task for a model whose every output column is described by `labels`."""
    columns = ColumnSelector(tuple(sample))
    if labels.classes:
        return Classification(columns, labels, sample, rows, tolerance)
    check_ids = build_check_ids("rmse", labels.names, len(labels.names))
    if labels.width > 1:
        index = find_closest_column(columns.to_array(sample), labels.values[rows])
        closest_column = ColumnSelector(columns.heads, np.array([index]))
        return QuantileRegression(closest_column, check_ids, labels.values, sample, rows, tolerance)
    return Regression(columns, check_ids, labels.values, sample, rows, tolerance)


def _add_next_token_task(builder: TaskSetBuilder, task: NextToken) -> None:
    builder.tasks.kind = "next_token"
    builder.tasks.supervised_task = task
    logit_columns = slice(builder.head_widths[0])
    builder.is_covered[logit_columns] = True
    builder.is_log_covered[logit_columns] = True
    builder.add_trainable_task(task)
