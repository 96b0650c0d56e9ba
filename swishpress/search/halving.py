"""Successive halving (Jamieson and Talwalkar, 2016): train many initializations briefly, and the best ones longer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from swishpress.execution.student import Student


@dataclass(frozen=True)
class HalvingConfig:
    # After each round, one in this many students of a group remains.
    reduction_factor: int = 4
    # Each round has this many times the steps of the one before.
    step_growth: float = 2


CONFIG = HalvingConfig()


def run_successive_halving(
    groups: Sequence[Sequence[Student]],
    step_count: int,
    train_students: Callable[[list[Student], int], tuple[list[Student], int]],
    compute_error: Callable[[Student], float],
) -> tuple[list[Student], int]:
    """Return the best student of each of `groups`, which have equal sizes, and the number of steps taken.

    `train_students` is called once in each round, with the remaining students of all groups in order.
    """
    group_sizes = [len(groups[0])]
    while group_sizes[-1] > 1:
        group_sizes.append(math.ceil(group_sizes[-1] / CONFIG.reduction_factor))
    weights = [CONFIG.step_growth**round_index for round_index in range(len(group_sizes))]

    students: list[Student] = []
    total_step_count = 0
    for group_size, weight in zip(group_sizes, weights, strict=True):
        if len(groups[0]) > group_size:
            groups = [sorted(group, key=compute_error)[:group_size] for group in groups]
        students = [student for group in groups for student in group]
        students, steps_taken = train_students(students, int(step_count * weight / sum(weights)))
        total_step_count += steps_taken
        groups = [students[start : start + group_size] for start in range(0, len(students), group_size)]
    return students, total_step_count
