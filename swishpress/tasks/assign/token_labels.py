"""Assign tasks to an output that has a class label for each token."""

import functools

import numpy as np

from swishpress.api.check_id import CheckId
from swishpress.data.labels import Labels
from swishpress.tasks.assign.builder import TaskSetBuilder
from swishpress.tasks.classification import is_distribution, is_in_unit_interval
from swishpress.tasks.logits import compute_row_means
from swishpress.tasks.scales import compute_robust_std
from swishpress.tasks.tagging import TokenClassification, TokenLogitMatching
from swishpress.tasks.task import ColumnSelector


def add_tagging_tasks(builder: TaskSetBuilder, labels: Labels) -> None:
    """The first head is the tagged output at its sampled tokens."""
    head = builder.heads[0]
    task = TokenClassification(head.name, labels, builder.sample, builder.rows, builder.tolerance)
    builder.tasks.kind = "classification"
    builder.tasks.supervised_task = task
    builder.add_trainable_task(task)

    class_scores = builder.sample[head.name].reshape(-1, labels.width)
    is_probability = is_in_unit_interval(class_scores)
    head_columns = slice(builder.head_widths[0])
    # The labels constrain independent probabilities only relative to each other, so their distance is checked too.
    builder.is_covered[head_columns] = not is_probability or is_distribution(class_scores)
    builder.is_log_covered[head_columns] = True
    if not is_probability:
        # A caller may not apply a softmax, so the mean of each token's logits is constrained too.
        token_means = ColumnSelector((head.name,), transform=functools.partial(compute_row_means, labels.width))
        check_ids = [CheckId("logit_distance")] * (builder.head_widths[0] // labels.width)
        pooled_std = np.sqrt(np.square(compute_robust_std(class_scores)).mean())
        builder.add_trainable_task(
            TokenLogitMatching(token_means, check_ids, pooled_std, builder.sample, builder.tolerance)
        )
