"""Present several students to the optimizer as one list of parameter matrices.

A small student's step is mostly the overhead of its operators. A stack runs each operator once for all its students.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from swishpress.training.optimizers.preconditioner import Parametrization, Preconditioner

LayerFunctions = Sequence[Callable[[Tensor], Tensor]]


class StudentStack:
    """Stacks parameters on a new first axis, unless there is only one student.

    The students have the same layers, and the first is the widest in every dimension. The others are padded with
    zero gains, so the padding has no effect on the outputs, whatever the optimizer writes to it.
    """

    def __init__(self, parametrizations: Sequence[Parametrization]) -> None:
        self._parametrizations = parametrizations
        self._widest = parametrizations[0]
        self.initial_parameters = self._widest.initial_parameters
        if len(parametrizations) == 1:
            return
        self._preconditioners = {
            index: transform
            for index, transform in self._widest.layers.items()
            if isinstance(transform, Preconditioner)
        }
        self._stacked_fields = {index: self._stack_fields(index) for index in self._preconditioners}
        # The bias is the last row of a layer's last matrix, and has to stay last.
        self._has_bias_row = [
            transform.input_center is not None and gain is transform.gains[-1]
            for transform in self._preconditioners.values()
            for gain in transform.gains
        ]
        all_parameters = zip(*(entry.initial_parameters for entry in parametrizations), strict=True)
        self.initial_parameters = [
            _stack_parameters(matrices, has_bias_row=has_bias_row)
            for matrices, has_bias_row in zip(all_parameters, self._has_bias_row, strict=True)
        ]

    def sum_losses(self, parameters: list[Tensor], compute_loss: Callable[[LayerFunctions], Tensor]) -> Tensor:
        """`compute_loss` runs the first student's graph with the given layers. It is called once."""
        if len(self._parametrizations) == 1:
            return compute_loss(self._widest.build_layer_functions(parameters))

        def compute_student_loss(student_parameters: list[Tensor], fields: dict[int, dict[str, Any]]) -> Tensor:
            transforms = {index: replace(entry, **fields[index]) for index, entry in self._preconditioners.items()}
            return compute_loss(self._widest.build_layer_functions(student_parameters, transforms))

        losses: Tensor = torch.vmap(compute_student_loss)(parameters, self._stacked_fields)
        return losses.sum()

    def split_parameters(self, parameters: list[Tensor]) -> list[list[Tensor]]:
        """Return each student's parameters, without padding."""
        if len(self._parametrizations) == 1:
            return [parameters]
        return [
            [
                stacked[student_index][_list_row_indices(len(own), stacked.shape[1], has_bias_row), : own.shape[1]]
                for stacked, own, has_bias_row in zip(
                    parameters, parametrization.initial_parameters, self._has_bias_row, strict=True
                )
            ]
            for student_index, parametrization in enumerate(self._parametrizations)
        ]

    def _stack_fields(self, layer_index: int) -> dict[str, Any]:
        all_fields = [vars(parametrization.layers[layer_index]) for parametrization in self._parametrizations]
        gains = zip(*(fields["gains"] for fields in all_fields), strict=True)
        stacked: dict[str, Any] = {"gains": [_stack_padded(tensors) for tensors in gains]}
        for name, value in all_fields[0].items():
            if isinstance(value, Tensor):
                stacked[name] = _stack_padded([fields[name] for fields in all_fields])
        return stacked


def _stack_padded(tensors: Sequence[Tensor]) -> Tensor:
    stacked = tensors[0].new_zeros(len(tensors), *tensors[0].shape)
    for padded, tensor in zip(stacked, tensors, strict=True):
        padded[tuple(slice(size) for size in tensor.shape)] = tensor
    return stacked


def _stack_parameters(matrices: Sequence[Tensor], *, has_bias_row: bool) -> Tensor:
    stacked = matrices[0].new_zeros(len(matrices), *matrices[0].shape)
    for padded, matrix in zip(stacked, matrices, strict=True):
        padded[_list_row_indices(len(matrix), len(padded), has_bias_row), : matrix.shape[1]] = matrix
    return stacked


def _list_row_indices(row_count: int, padded_row_count: int, has_bias_row: bool) -> list[int]:
    return [*range(row_count - 1), padded_row_count - 1 if has_bias_row else row_count - 1]
