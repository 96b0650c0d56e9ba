"""Build untrained students of simple shapes from the teacher's graph.

Pruning reaches a small model through many large ones, which are slow to train and inherit what the teacher has
memorized. A new student starts small.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from swishpress.execution.activations import collect_activations, count_layer_vectors
from swishpress.execution.batches import Batch
from swishpress.execution.student import Student
from swishpress.execution.weights import DenseWeights
from swishpress.graph.analysis.channels import ChannelGroup, find_removable_layers
from swishpress.graph.layer import DenseLayer
from swishpress.graph.restructuring import StructuralChanges
from swishpress.methods.pruning.channels import map_kept_indices, select_kept_weights
from swishpress.methods.pruning.layers import bypass_layer
from swishpress.targets.cost_model import CostModel

_MIN_STD = 1e-12


@dataclass(frozen=True)
class InitializationConfig:
    # A first layer has this fraction of its width as its rank, if that is cheaper than a dense matrix.
    input_rank_fraction: float = 0.5
    hidden_bias_std: float = 0.3
    min_width: int = 3


CONFIG = InitializationConfig()


@dataclass(frozen=True)
class Architecture:
    """`depth` dense layers with at most `width` channels between them."""

    depth: int
    width: int
    cost: float
    multiplications: int


class StudentInitializer:
    """The statistics that scale the random weights are estimated on `batch`."""

    def __init__(self, teacher: Student, batch: Batch, cost_model: CostModel) -> None:
        self._teacher = teacher
        self._batch = batch
        self._cost_model = cost_model
        self._get_shallow_student = functools.cache(self._remove_layers)
        self._get_narrow_student = functools.cache(self._narrow_student)
        self.list_architectures = functools.cache(self._list_architectures)

    @functools.cached_property
    def supports_padding(self) -> bool:
        """Whether a channel with zero weights has no effect, so that students of several widths can share a graph."""
        return not any(group.constants or group.has_normalization for group in _list_hidden_channels(self._teacher))

    def _list_architectures(self, depth: int) -> list[Architecture]:
        """Return them in order of width. Attention, a router or an unsupported operator leaves none."""
        teacher = self._teacher
        if teacher.model.attention_nodes or teacher.interpreter.boundary_nodes or not self._has_static_shapes:
            return []
        student = self._get_shallow_student(depth)
        max_width = max((group.width for group in _list_hidden_channels(student)), default=0)
        widths = self._cost_model.list_sizes(max_width).tolist()
        return [self._describe_architecture(student, width) for width in widths if width >= CONFIG.min_width]

    def create_students(
        self, architectures: Sequence[Architecture], replica_count: int, rng: np.random.Generator
    ) -> list[list[Student]]:
        """Return a list for each of `architectures`. The first is the widest, and decides what is factorized."""
        students = [self._get_narrow_student(entry.depth, entry.width) for entry in architectures]
        factorized = {
            index
            for index in students[0].interpreter.first_layers
            if self._choose_rank(students[0].model.layers[index])
        }
        return [
            [self._randomize_weights(student, factorized, rng) for _ in range(replica_count)] for student in students
        ]

    @functools.cached_property
    def _has_static_shapes(self) -> bool:
        vector_counts = count_layer_vectors(self._teacher, self._batch)
        is_complete = len(vector_counts) == len(self._teacher.weights)
        return is_complete and len({count for counts in vector_counts.values() for count in counts}) == 1

    def _remove_layers(self, depth: int) -> Student:
        """Return the teacher's graph with as few layers as possible down to `depth`. Its weights are meaningless."""
        if depth >= len(self._teacher.weights):
            return self._teacher
        student = self._get_shallow_student(depth + 1)
        removable_layers = find_removable_layers(student.model, student.interpreter.channels)
        if not removable_layers:
            return student
        return student.restructure_graph(*bypass_layer(student, *min(removable_layers.items())))

    def _narrow_student(self, depth: int, width: int) -> Student:
        student = self._get_shallow_student(depth)
        kept_channels = _keep_first_channels(student, width)
        weights = select_kept_weights(student, *map_kept_indices(student, kept_channels))
        return student.restructure_graph(StructuralChanges(kept_channels), weights)

    def _describe_architecture(self, student: Student, width: int) -> Architecture:
        input_indices, output_indices = map_kept_indices(student, _keep_first_channels(student, width))
        first_layers = student.interpreter.first_layers
        layers = []
        for index, layer in enumerate(student.model.layers):
            input_size = len(input_indices.get(layer.key, range(layer.shape[0])))
            output_size = len(output_indices.get(layer.key, range(layer.shape[1])))
            narrowed = replace(layer, shape=(input_size, output_size), rank=None)
            layers.append(replace(narrowed, rank=self._choose_rank(narrowed)) if index in first_layers else narrowed)
        multiplications = round(CostModel().estimate_model_cost(layers))
        return Architecture(len(layers), width, self._cost_model.estimate_model_cost(layers), multiplications)

    def _choose_rank(self, first_layer: DenseLayer) -> int | None:
        rank = _compute_input_rank(*first_layer.shape)
        return rank if self._cost_model.is_factorization_cheaper(*first_layer.shape, rank) else None

    @functools.cached_property
    def _teacher_outputs(self) -> dict[str, Tensor]:
        """Each layer's output vectors, by layer key."""
        outputs: dict[str, Tensor] = {}

        def record_outputs(layer_index: int, _inputs: Tensor, values: Tensor) -> None:
            outputs[self._teacher.model.layers[layer_index].key] = values.flatten(0, -2)

        collect_activations(self._teacher, self._batch, record_outputs)
        return outputs

    @functools.cached_property
    def _input_projections(self) -> dict[str, Tensor]:
        """For each first layer, the map from its inputs to the principal components of its outputs, half whitened."""
        projections = {}
        for index in self._teacher.interpreter.first_layers:
            key = self._teacher.model.layers[index].key
            outputs = self._teacher_outputs[key]
            _, singular_values, directions = torch.linalg.svd(outputs - outputs.mean(0), full_matrices=False)
            singular_values = singular_values.clamp(min=singular_values[0] * 1e-4 + _MIN_STD)
            matrix = self._teacher.weights[index].to_matrix(outputs.dtype)
            projections[key] = matrix @ directions.T / singular_values.sqrt()
        return projections

    def _randomize_weights(self, student: Student, factorized: set[int], rng: np.random.Generator) -> Student:
        """Scale each layer in turn: hidden channels to unit variance, and other outputs like the teacher's."""
        hidden_layers = {index for group in _list_hidden_channels(student) for index in group.producers}
        weights = list(student.weights)
        initialized: set[int] = set()

        def initialize_layer(layer_index: int, inputs: Tensor) -> DenseWeights:
            def sample_normal(*shape: int) -> Tensor:
                return torch.from_numpy(rng.standard_normal(shape, np.float32)).to(inputs)

            key = student.model.layers[layer_index].key
            input_size, output_size = weights[layer_index].shape
            if key in self._input_projections:
                rank = _compute_input_rank(input_size, output_size) if layer_index in factorized else output_size
                projection = self._input_projections[key][:, : min(rank, input_size)]
                linear = DenseWeights((projection, sample_normal(projection.shape[1], output_size)), None)
                linear = linear if layer_index in factorized else linear.merge_factors()
            else:
                linear = DenseWeights((sample_normal(input_size, output_size),), None)

            outputs = linear(inputs)
            scales = 1 / outputs.std(0).clamp(min=_MIN_STD)
            if layer_index in hidden_layers:
                means = CONFIG.hidden_bias_std * sample_normal(output_size)
            else:
                scales *= self._teacher_outputs[key].std(0)
                means = self._teacher_outputs[key].mean(0)
            bias = None if weights[layer_index].bias is None else means - outputs.mean(0) * scales
            return DenseWeights((*linear.factors[:-1], linear.factors[-1] * scales), bias)

        def apply_layer(layer_index: int, inputs: Tensor) -> Tensor:
            if layer_index not in initialized:
                initialized.add(layer_index)
                weights[layer_index] = initialize_layer(layer_index, inputs.flatten(0, -2))
            return weights[layer_index](inputs)

        student.run_graph(self._batch, apply_layer)
        return student.replace_weights(weights)


def _compute_input_rank(input_size: int, output_size: int) -> int:
    return min(input_size, math.ceil(CONFIG.input_rank_fraction * output_size))


def _list_hidden_channels(student: Student) -> list[ChannelGroup]:
    interpreter = student.interpreter
    return [] if interpreter.layers_only else [group for group in interpreter.channels if group.producers]


def _keep_first_channels(student: Student, width: int) -> dict[ChannelGroup, Tensor]:
    indices = torch.arange(width, device=student.device)
    return {group: indices for group in _list_hidden_channels(student) if group.width > width}
