"""Change a classifier's confidence without changing the order of its classes."""

from torch import Tensor

from swishpress.execution.student import Student
from swishpress.execution.weights import DenseWeights


def scale_logits(student: Student, factor: float) -> Student:
    """Scale the last layer's outputs about each row's mean, or about zero if there is only one."""

    def scale_columns(values: Tensor) -> Tensor:
        center = values.mean(-1, keepdim=True) if values.shape[-1] > 1 else 0
        return center + factor * (values - center)

    index = student.interpreter.layer_order[-1]
    weights = list(student.weights)
    *leading_factors, last_factor = weights[index].factors
    bias = weights[index].bias
    weights[index] = DenseWeights(
        (*leading_factors, scale_columns(last_factor)), None if bias is None else scale_columns(bias)
    )
    return student.replace_weights(weights)
