"""Assign the tasks that compare a candidate's outputs with the baseline's, without labels."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from swishpress.execution.runner import MASK_MAGNITUDE, Outputs
from swishpress.graph.signature import Array, Inputs
from swishpress.tasks.assign.builder import HeadInfo, TaskSetBuilder
from swishpress.tasks.classification import is_distribution
from swishpress.tasks.decisions import Agreement
from swishpress.tasks.increments import find_increments
from swishpress.tasks.output_matching import OutputMatching, UnlabelledHeadMetrics
from swishpress.tasks.scales import Transform, compute_robust_std, create_clamp, find_log_scale_columns, find_mask_bound
from swishpress.tasks.task import ColumnSelector, build_check_ids


@dataclass(frozen=True)
class _Scale:
    """A scale on which the columns `indices` of a head are compared. `metric` names its checks."""

    metric: str
    indices: Array
    transform: Transform | None
    mask_bound: float | None = None


def add_increment_tasks(builder: TaskSetBuilder, inputs: Inputs) -> None:
    """Add a task for each head's columns that nearly equal an input, whether or not they have labels."""
    for head in builder.heads:
        indices, relative_sizes = find_increments(inputs, builder.sample[head.name])
        if not len(indices):
            continue
        columns = ColumnSelector((head.name,), indices)
        all_column_names = builder.get_column_names(head.name)
        column_names = [all_column_names[index] for index in indices]
        check_ids = build_check_ids("increment_distance", column_names, builder.column_count)
        compute_units = functools.partial(_compute_increment_units, columns, relative_sizes)
        task = OutputMatching(columns, column_names, check_ids, compute_units, builder.sample, builder.tolerance)
        builder.tasks.rescaled_distance_tasks.append(task)
        builder.add_trainable_task(task)


def _compute_increment_units(columns: ColumnSelector, relative_sizes: Array, outputs: Outputs) -> Array:
    return np.asarray(compute_robust_std(columns.to_array(outputs)) * relative_sizes)


def add_matching_tasks(builder: TaskSetBuilder) -> None:
    """Add distance tasks for all columns. Train and check those that no supervised task covers."""
    for head, offset in zip(builder.heads, builder.head_offsets, strict=True):
        is_probability = head.is_probability or is_distribution(builder.sample[head.name])
        for scale in _find_scales(builder, head, is_probability=is_probability):
            create_task = functools.partial(_create_matching_task, builder, head, scale, is_probability=is_probability)
            if scale.metric == "log_distance":
                builder.tasks.rescaled_distance_tasks.append(create_task(scale.indices))
                is_covered = builder.is_log_covered
            else:
                builder.tasks.distance_tasks.append(create_task(scale.indices))
                is_covered = builder.is_covered
            uncovered_indices = scale.indices[~is_covered[offset + scale.indices]]
            if not len(uncovered_indices):
                continue
            task = create_task(uncovered_indices)
            builder.add_trainable_task(task)
            if scale.metric == "distance":
                builder.tasks.evaluation_tasks.append(_create_head_metrics(builder, head, task))


def add_agreement_tasks(builder: TaskSetBuilder) -> None:
    """Check each discrete output that no supervised task covers."""
    for decision in builder.unassigned_decisions:
        column_names = builder.get_column_names(decision.name)
        task = Agreement(decision.name, column_names, builder.sample, builder.tolerance, is_rounded=decision.is_rounded)
        builder.tasks.evaluation_tasks.append(task)


def _find_scales(builder: TaskSetBuilder, head: HeadInfo, *, is_probability: bool) -> Iterator[_Scale]:
    values = builder.sample[head.name]
    has_infinite_masks = float(np.abs(values).max()) >= MASK_MAGNITUDE / 2
    yield _Scale("distance", np.arange(values.shape[1]), create_clamp(MASK_MAGNITUDE) if has_infinite_masks else None)
    if head.is_per_token and builder.tasks.kind == "next_token" and head is builder.heads[0]:
        return
    masked_indices, mask_bound = find_mask_bound(values)
    if len(masked_indices):
        yield _Scale("unmasked_distance", masked_indices, create_clamp(mask_bound), mask_bound)
    if not is_probability:
        for indices, to_log in find_log_scale_columns(values):
            yield _Scale("log_distance", indices, to_log)


def _create_matching_task(
    builder: TaskSetBuilder, head: HeadInfo, scale: _Scale, indices: Array, *, is_probability: bool
) -> OutputMatching:
    """`indices` is a subset of `scale.indices`."""
    all_columns = ColumnSelector((head.name,), None, scale.transform)
    all_column_names = builder.get_column_names(head.name)

    def compute_std(outputs: Outputs) -> Array:
        # All columns are needed, because a constant column gets the head's pooled standard deviation.
        values = all_columns.to_array(outputs)
        return compute_robust_std(values, is_probability=is_probability, mask_bound=scale.mask_bound)[indices]

    columns = ColumnSelector((head.name,), None if len(indices) == len(all_column_names) else indices, scale.transform)
    column_names = [all_column_names[index] for index in indices]
    check_ids = build_check_ids(scale.metric, column_names, builder.column_count)
    return OutputMatching(columns, column_names, check_ids, compute_std, builder.sample, builder.tolerance)


def _create_head_metrics(builder: TaskSetBuilder, head: HeadInfo, task: OutputMatching) -> UnlabelledHeadMetrics:
    sums_to_unity = is_distribution(builder.sample[head.name])
    vector_heads = [other for other in builder.heads if not other.is_per_token]
    (head_check_id,) = build_check_ids("distance", [head.name], len(vector_heads))
    return UnlabelledHeadMetrics(
        task.columns,
        task.check_ids,
        head_check_id,
        is_probability=head.is_probability or sums_to_unity,
        is_multilabel=head.is_probability and not sums_to_unity,
        is_vector=len(task.check_ids) > 1 and not head.is_per_token,
    )
