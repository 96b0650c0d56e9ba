"""Assign tasks to an output of several columns that has one numeric label."""

import numpy as np

from swishpress.api.check_id import CheckId
from swishpress.api.errors import format_names
from swishpress.data.chunks import map_chunks
from swishpress.data.labels import Labels
from swishpress.tasks.assign.builder import TaskSetBuilder
from swishpress.tasks.assign.numeric_labels import find_noisy_labels
from swishpress.tasks.quantiles import LabelCoverage, QuantileRegression, find_closest_column, is_quantile_output
from swishpress.tasks.task import ColumnSelector


def add_distribution_tasks(builder: TaskSetBuilder, labels: Labels) -> None:
    """Score every quantile against the label. Of any other output, score only the column that is closest to it."""
    tasks = builder.tasks
    head_names = builder.get_labelled_heads(labels)
    column_names = builder.get_column_names(head_names[0])
    predictions = builder.sample[head_names[0]]
    sample_labels = labels.values[builder.rows]
    closest_index = find_closest_column(predictions, sample_labels)
    label_name = format_names(labels.names)

    if not len(find_noisy_labels(predictions[:, [closest_index]], sample_labels)):
        tasks.notes.append(
            f"The label {label_name} was not used, since the original reproduces it up to rounding error."
        )
        return
    if is_quantile_output(predictions, sample_labels):
        indices = np.arange(labels.width)
        tasks.notes.append(f"The columns {format_names(column_names)} were taken to be quantiles of {label_name}.")
    else:
        indices = np.array([closest_index])
        tasks.notes.append(
            f"The label {label_name} was compared with {format_names([column_names[closest_index]])}, the closest "
            "column. The other columns, such as a variance, were evaluated by their distance from the original's."
        )
    task = QuantileRegression(
        ColumnSelector(head_names, indices),
        [CheckId("rmse", column_names[index]) for index in indices],
        map_chunks(lambda chunk: chunk.repeat(len(indices), 1), labels.values),
        builder.sample,
        builder.rows,
        builder.tolerance,
    )
    tasks.kind = "regression"
    tasks.supervised_task = task
    builder.is_covered[indices] = True
    builder.add_trainable_task(task)
    coverage_ids = [CheckId("coverage", name) for name in column_names]
    tasks.evaluation_tasks.append(LabelCoverage(ColumnSelector(head_names), coverage_ids, labels.values))
