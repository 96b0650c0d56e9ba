"""The original as a teacher: its outputs on real and synthetic rows, and a student's distance from them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from swishpress.api.errors import Code, SwishpressError
from swishpress.data.perturb import SyntheticRowGenerator
from swishpress.execution.activations import count_vectors_per_row
from swishpress.execution.batches import Batch
from swishpress.execution.student import Student
from swishpress.graph.signature import Array, Inputs, concatenate_rows, count_rows, select_rows
from swishpress.planning import count_weight_bytes
from swishpress.tasks.assign import TaskSet
from swishpress.tasks.task import TrainableTask


@dataclass(frozen=True)
class TeacherConfig:
    # The dense-layer activations that a batch may have, plus one for every 8 bytes of weights. It is halved for a model
    # with attention, whose backward pass holds twice as much.
    max_batch_value_count: int = 5 * 10**7
    # The vectors on which the standard deviation of each boundary tensor is estimated.
    boundary_sample_size: int = 256
    min_calibration_row_count: int = 16
    # A small dataset is extended for calibration by up to this many synthetic rows per real row.
    max_synthetic_rows_per_row: int = 4


CONFIG = TeacherConfig()
_MIN_STD = 1e-12
# Stands in for the distance of a student whose outputs are not finite.
_MAX_DISTANCE = 1e15


@dataclass(frozen=True)
class TeacherOutputs:
    """The teacher's `outputs` on `batch`, which starts with the dataset's `row_indices`. Other rows are synthetic."""

    batch: Batch
    outputs: list[Tensor]
    row_indices: Array


class Teacher:
    """The original model with its training rows.

    Attributes:
        network: The original, in the torch interpreter.
        vectors_per_row: How many vectors one row sends through a layer. It exceeds 1 for a sequence.
        tasks: The training tasks whose outputs the interpreter computes.
        boundary_stds: The standard deviation of each tensor that feeds an operator that the interpreter lacks.
    """

    def __init__(
        self,
        network: Student,
        tasks: TaskSet,
        inputs: Inputs,
        train_indices: Array,
        seed: int,
        vectors_per_row: int | None = None,
    ) -> None:
        self.network = network
        self.inputs = inputs
        self.train_indices = train_indices
        self.seed = seed
        self.sequences = network.model.signature.sequences
        self.vectors_per_row = vectors_per_row or count_vectors_per_row(network, self._build_batch(train_indices[:2]))
        self.max_rows_per_batch = self._count_max_rows_per_batch()
        self._generate_rows = SyntheticRowGenerator(inputs, train_indices, self.sequences)
        self._row_lengths = self.sequences.compute_row_lengths(inputs) if self.sequences.trimmed_inputs else None
        self._train_indices_by_length = self.sort_by_length(train_indices, len(train_indices))

        sample_size = max(2, min(CONFIG.boundary_sample_size // self.vectors_per_row, self.max_rows_per_batch))
        outputs = network(self._build_batch(train_indices[:sample_size]))
        self.boundary_stds = [_compute_boundary_std(tensor) for tensor in self.get_boundary_tensors(outputs)]
        head_names = network.map_head_names(outputs).keys()

        def is_computed(task: TrainableTask) -> bool:
            return set(task.columns.heads) <= head_names

        self.tasks = [task for task in tasks.training_tasks if is_computed(task)]
        self.supervised_task = tasks.supervised_task if tasks.supervised_task in self.tasks else None
        self._column_stds = [
            (task.columns, torch.from_numpy(task.std).to(outputs[0]))
            for task in (*tasks.distance_tasks, *tasks.rescaled_distance_tasks)
            if is_computed(task)
        ]
        # A head whose labels also cover a head that the interpreter lacks is trained to match the teacher.
        trained_heads = {self.sequences.logits_output, *(head for task in self.tasks for head in task.columns.heads)}
        self.tasks += [
            task for task in tasks.distance_tasks if is_computed(task) and trained_heads.isdisjoint(task.columns.heads)
        ]

    def _build_batch(self, row_indices: Array) -> Batch:
        return self.network.build_batch(select_rows(self.inputs, row_indices))

    def _count_max_rows_per_batch(self) -> int:
        model = self.network.model
        values_per_vector = sum(len(layer.uses) * sum(layer.shape) for layer in model.all_layers)
        max_value_count = CONFIG.max_batch_value_count // (2 if model.attention_nodes else 1)
        return max(1, (max_value_count + count_weight_bytes(model) // 8) // (values_per_vector * self.vectors_per_row))

    def get_boundary_tensors(self, outputs: list[Tensor]) -> list[Tensor]:
        return outputs[len(self.network.head_names) :]

    def sort_by_length(self, row_indices: Array, group_size: int) -> Array:
        """Sort each `group_size` consecutive rows by their token count, so that a batch has little padding."""
        if self._row_lengths is None:
            return row_indices
        return row_indices[np.lexsort([self._row_lengths[row_indices], np.arange(len(row_indices)) // group_size])]

    def generate_synthetic_rows(self, row_count: int, rng: np.random.Generator, real_indices: Array) -> Inputs:
        """Return rows to add to a batch of `real_indices`. They have no more tokens than its longest row."""
        parents, partners = rng.choice(self.train_indices, (2, row_count))
        if self._row_lengths is not None:
            sorted_lengths = self._row_lengths[self._train_indices_by_length]
            end = np.searchsorted(sorted_lengths, self._row_lengths[real_indices].max(), "right")
            start = max(0, end - len(self.train_indices) // 4)
            parents = rng.choice(self._train_indices_by_length[start:end], row_count)
        return self._generate_rows(select_rows(self.inputs, parents), select_rows(self.inputs, partners), rng)

    def compute_outputs(self, row_indices: Array, synthetic_inputs: Inputs | None = None) -> TeacherOutputs:
        """If the teacher gives NaN on any of the `synthetic_inputs`, real rows replace them all."""
        inputs = concatenate_rows(select_rows(self.inputs, row_indices), synthetic_inputs)
        real_inputs = select_rows(self.inputs, np.resize(row_indices, count_rows(inputs)))
        for attempt in (inputs, real_inputs):
            batch = self.network.build_batch(attempt)
            outputs = self.network(batch)
            if not any(output.isnan().any() for output in outputs):
                return TeacherOutputs(batch, outputs, row_indices)
        raise SwishpressError(
            Code.DATASET_MISMATCH, "The original gives NaN on some rows. Look for placeholders such as -999."
        )

    def build_calibration_batches(self, vector_count: int) -> list[Batch]:
        """Return batches that send about `vector_count` vectors through each layer."""
        rng = np.random.default_rng(self.seed)
        min_row_count = min(CONFIG.min_calibration_row_count, 4 * self.max_rows_per_batch)
        row_count = max(min_row_count, vector_count // self.vectors_per_row)
        row_indices = self.train_indices[:row_count]
        synthetic_count = min(row_count - len(row_indices), CONFIG.max_synthetic_rows_per_row * len(row_indices))
        batch_count = min(len(row_indices), math.ceil((len(row_indices) + synthetic_count) / self.max_rows_per_batch))
        groups = [row_indices]
        if batch_count > 1:
            groups = np.array_split(self.sort_by_length(row_indices, row_count), batch_count)
            # Gradients are taken on the first batches only, which must not all be short.
            groups = [groups[index] for index in rng.permutation(batch_count)]
        if synthetic_count < batch_count:
            return [self._build_batch(group) for group in groups]
        return [
            self.compute_outputs(group, self.generate_synthetic_rows(synthetic_count // batch_count, rng, group)).batch
            for group in groups
        ]

    def standardize_heads(self, outputs: list[Tensor]) -> list[Tensor]:
        heads = self.network.map_head_names(outputs)
        return [columns.select_from(heads) / std for columns, std in self._column_stds]

    def standardize_outputs(self, outputs: list[Tensor]) -> list[Tensor]:
        """Scale `outputs` so that a row's squared errors sum to their mean, in units of the teacher's variances."""
        boundaries = zip(self.get_boundary_tensors(outputs), self.boundary_stds, strict=True)
        tensors = self.standardize_heads(outputs) + [tensor / std for tensor, std in boundaries]
        column_count = sum(tensor.shape[1] for tensor in tensors)
        return [tensor / column_count**0.5 for tensor in tensors]

    def compute_distance(self, teacher_outputs: TeacherOutputs, student_outputs: list[Tensor]) -> float:
        """Return the RMS difference between the two, in the teacher's standard deviations."""
        pairs = zip(
            self.standardize_outputs(student_outputs), self.standardize_outputs(teacher_outputs.outputs), strict=True
        )
        squared_errors = torch.stack([(actual - expected).square().mean(0).sum() for actual, expected in pairs])
        return squared_errors.sum().sqrt().nan_to_num(_MAX_DISTANCE, _MAX_DISTANCE).item()


def _compute_boundary_std(tensor: Tensor) -> Tensor:
    return tensor.std().nan_to_num().clamp(min=_MIN_STD).reshape(1) if len(tensor) > 1 else tensor.new_ones(1)
