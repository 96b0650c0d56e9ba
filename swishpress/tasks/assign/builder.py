"""The set of a job's tasks, and the state that is shared while they are assigned."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from swishpress.data.labels import Labels
from swishpress.execution.runner import Outputs
from swishpress.graph.heads import Decision
from swishpress.graph.signature import Array
from swishpress.tasks.output_matching import OutputMatching
from swishpress.tasks.task import SupervisedTask, Task, TrainableTask


@dataclass(frozen=True)
class HeadInfo:
    """The properties of a head that the graph determines.

    Attributes:
        is_output: False for an inner value, such as the scores from which a discrete output is computed.
        follows_sigmoid_or_softmax: True also if other operators follow the sigmoid or softmax.
        is_per_token: The head concatenates the outputs of several tokens, so it is not an embedding.
    """

    name: str
    is_probability: bool = False
    is_output: bool = True
    follows_sigmoid_or_softmax: bool = False
    is_per_token: bool = False


@dataclass
class TaskSet:
    """The tasks of one job at one tolerance.

    Attributes:
        evaluation_tasks: Define the checks.
        training_tasks: Define the loss.
        supervised_task: The primary task that uses the labels.
        distance_tasks: Cover every head, as if there were no labels.
        rescaled_distance_tasks: Cover the columns that have a second unit: a logarithm, or the increment over an input.
        notes: Assumptions to show in the report.
    """

    tolerance: float
    kind: Literal["classification", "regression", "imitation", "next_token"] = "imitation"
    evaluation_tasks: list[Task] = field(default_factory=list)
    training_tasks: list[TrainableTask] = field(default_factory=list)
    supervised_task: SupervisedTask | None = None
    distance_tasks: list[OutputMatching] = field(default_factory=list)
    rescaled_distance_tasks: list[OutputMatching] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class TaskSetBuilder:
    """Collects `tasks`, and tracks what they cover. Columns are numbered across all `heads`, concatenated.

    Attributes:
        sample: The baseline's outputs on the dataset indices `rows`.
        unassigned_decisions: The discrete outputs that no task checks yet.
        is_covered: For each column, whether a supervised task replaces the check on its linear distance.
        is_log_covered: Likewise for the distance on a log scale.
    """

    def __init__(
        self, heads: Sequence[HeadInfo], decisions: Sequence[Decision], sample: Outputs, rows: Array, tolerance: float
    ) -> None:
        self.heads = heads
        self.sample = sample
        self.rows = rows
        self.tolerance = tolerance
        self.tasks = TaskSet(tolerance)
        self.unassigned_decisions = list(decisions)
        self.head_widths = [sample[head.name].shape[1] for head in heads]
        self.head_offsets = list(itertools.accumulate(self.head_widths, initial=0))[:-1]
        self.column_count = sum(self.head_widths)
        self.is_covered = np.zeros(self.column_count, bool)
        self.is_log_covered = np.zeros(self.column_count, bool)

    def add_trainable_task(self, task: TrainableTask) -> None:
        self.tasks.evaluation_tasks.append(task)
        self.tasks.training_tasks.append(task)

    def get_labelled_heads(self, labels: Labels) -> tuple[str, ...]:
        labelled_count = len(labels.names) * labels.width
        pairs = zip(self.heads, self.head_offsets, strict=True)
        return tuple(head.name for head, offset in pairs if offset < labelled_count)

    def find_derived_decisions(self, head_names: tuple[str, ...]) -> list[Decision]:
        """Return the unassigned discrete outputs that are computed from any of `head_names`."""
        return [decision for decision in self.unassigned_decisions if set(decision.score_names) & set(head_names)]

    def get_column_names(self, output_name: str) -> list[str]:
        width = self.sample[output_name].shape[1]
        return [output_name] if width == 1 else [f"{output_name}[{index}]" for index in range(width)]
