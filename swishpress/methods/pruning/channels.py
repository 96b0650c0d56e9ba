"""Channel pruning: remove neurons, attention heads, or inputs of a first layer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from swishpress.api.errors import SwishpressError
from swishpress.execution.parity import check_parity
from swishpress.execution.student import Student
from swishpress.execution.weights import DenseWeights
from swishpress.graph.analysis.blocks import infer_block_channels
from swishpress.graph.analysis.channels import ChannelGroup
from swishpress.graph.analysis.query_heads import find_query_heads
from swishpress.graph.passes.narrow_channels import expand_channel_indices
from swishpress.graph.restructuring import StructuralChanges
from swishpress.methods.calibration import Calibration
from swishpress.methods.method import Allocation, CompressionMethod, CompressionPlan, ErrorCurve, ErrorCurves
from swishpress.methods.pruning.obs import rank_channels_by_obs
from swishpress.methods.statistics import LayerStatistics
from swishpress.targets.cost_model import CostModel

_ALL = slice(None)


class ChannelPruning(CompressionMethod):
    """Each unit is a set of coupled `ChannelGroup`, which are ranked by `rank_channels_by_obs`."""

    def __init__(self, calibration: Calibration, cost_model: CostModel) -> None:
        self._calibration = calibration
        self._student = calibration.student
        self._cost_model = cost_model
        self._rankings: dict[ChannelGroup, Tensor] = {}
        # The statistics of channels whose consumers have not all been visited yet.
        self._covariances: dict[ChannelGroup, Tensor] = {}
        self._sensitivities = defaultdict[ChannelGroup, list[Tensor]](list)

    @cached_property
    def prunable_channels(self) -> list[ChannelGroup]:
        interpreter = self._student.interpreter
        proven = [] if interpreter.layers_only else interpreter.channels
        calibrated = set(self._calibration.calibrated_indices)
        max_input_width = self._calibration.config.max_width // 2
        return [
            channels
            for channels in (*proven, *self._iterate_block_channels(proven))
            if channels.consumers <= calibrated and (channels.producers or channels.width <= max_input_width)
        ]

    @cached_property
    def _channels_by_consumer(self) -> dict[int, list[ChannelGroup]]:
        by_consumer = defaultdict[int, list[ChannelGroup]](list)
        for channels in self.prunable_channels:
            for layer_index in channels.consumers:
                by_consumer[layer_index].append(channels)
        return by_consumer

    def compute_error_curves(self, statistics: LayerStatistics) -> ErrorCurves:
        curves: ErrorCurves = {}
        for channels in self._channels_by_consumer.get(statistics.layer_index, ()):
            sensitivity, scale = statistics.scaled_sensitivity
            self._sensitivities[channels].append(sensitivity.double() * scale)
            covariance = statistics.input_covariance / len(channels.consumers)
            self._covariances[channels] = covariance + self._covariances.get(channels, 0)
            del covariance
            if len(self._sensitivities[channels]) == len(channels.consumers):
                curves[channels] = self._rank_channels(channels)
        return curves

    def apply_allocation(self, allocation: Allocation, plan: CompressionPlan) -> CompressionPlan:
        kept_channels = {
            channels: self._rankings[channels][: allocation[channels]].sort().values
            for channels in self.prunable_channels
            if allocation.get(channels, channels.width) < channels.width
        }
        return replace(plan, structure=replace(plan.structure, kept_channels=kept_channels))

    def _rank_channels(self, channels: ChannelGroup) -> ErrorCurve:
        sensitivity = torch.cat(self._sensitivities.pop(channels), 1)
        self._rankings[channels], errors = rank_channels_by_obs(
            self._covariances.pop(channels), sensitivity, channels.group_size, channels.partition_count
        )
        is_attention = channels.group_size > 1
        head_counts = np.arange(channels.partition_count, channels.width + 1, channels.partition_count)
        sizes = head_counts if is_attention else self._cost_model.list_sizes(channels.width)
        return ErrorCurve(sizes, errors[sizes])

    def _iterate_block_channels(self, proven: list[ChannelGroup]) -> Iterator[ChannelGroup]:
        """Yield the query heads, and the channels that are inferred for blocks, if they pass `_can_narrow`."""
        covered_layers = {index for channels in proven if channels.producers for index in channels.consumers}
        query_heads = [] if self._student.interpreter.layers_only else find_query_heads(self._student.model)
        if query_heads and self._can_narrow(query_heads):
            yield from query_heads
        covered_layers.update(index for heads in query_heads for index in heads.consumers)
        blocks = [block for block in self._student.interpreter.blocks if block.last_layer not in covered_layers]
        for kind in ("attention", "feed_forward"):
            inferred = (infer_block_channels(self._student.model, block) for block in blocks if block.kind == kind)
            candidates = [channels for channels in inferred if channels and channels.width > 1]
            if candidates and self._can_narrow(candidates):
                yield from candidates

    def _can_narrow(self, candidates: list[ChannelGroup]) -> bool:
        """Return whether removing the first channel of each partition gives the same outputs as zeroing it."""
        student = self._student
        batch = self._calibration.batches[0]
        kept_channels = {
            channels: torch.arange(channels.width, device=student.device)
            .view(channels.partition_count, -1)[:, 1:]
            .flatten()
            for channels in candidates
        }
        input_indices, output_indices = map_kept_indices(student, kept_channels)

        def apply_masked_layer(layer_index: int, inputs: Tensor) -> Tensor:
            mask = inputs.new_zeros(inputs.shape[-1])
            mask[input_indices.get(student.model.layers[layer_index].key, _ALL)] = 1
            return student.apply_layer(layer_index, inputs * mask)

        weights = select_kept_weights(student, input_indices, output_indices)
        try:
            narrowed = student.restructure_graph(StructuralChanges(kept_channels), weights)
        except SwishpressError:
            return False
        return check_parity(narrowed, batch, student.run_graph(batch, apply_masked_layer))


def map_kept_indices(
    student: Student, kept_channels: Mapping[ChannelGroup, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the remaining input indices, and the remaining output indices, of each narrowed layer by its key."""
    layers = student.model.layers
    input_indices = {}
    output_indices = {}
    for channels, indices in kept_channels.items():
        for layer_index in channels.consumers:
            input_indices[layers[layer_index].key] = expand_channel_indices(indices, channels)
        for layer_index, repeat_count in channels.producers.items():
            layer = layers[layer_index]
            channel_size = channels.width * channels.group_size * repeat_count
            further_indices = torch.arange(channel_size, layer.shape[1], device=indices.device)
            output_indices[layer.key] = torch.cat(
                [expand_channel_indices(indices, channels, repeat_count), further_indices]
            )
    return input_indices, output_indices


def select_kept_weights(
    student: Student, input_indices: Mapping[str, Tensor], output_indices: Mapping[str, Tensor]
) -> list[DenseWeights]:
    """Slice the student's weights by the result of `map_kept_indices`."""
    return [
        weights.select_channels(input_indices.get(layer.key, _ALL), output_indices.get(layer.key, _ALL))
        for layer, weights in zip(student.model.layers, student.weights, strict=True)
    ]
