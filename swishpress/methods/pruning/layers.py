"""Remove an inner layer of a sequential chain."""

from swishpress.execution.student import Student
from swishpress.execution.weights import DenseWeights
from swishpress.graph.restructuring import StructuralChanges


def bypass_layer(
    student: Student, layer_index: int, successor_index: int
) -> tuple[StructuralChanges, list[DenseWeights]]:
    """Return the arguments of `Student.restructure_graph`. The successor takes over the input, with a zero matrix."""
    weights = list(student.weights)
    successor = weights[successor_index]
    matrix = successor.factors[0].new_zeros(weights[layer_index].shape[0], successor.shape[1])
    weights[successor_index] = DenseWeights((matrix,), successor.bias)
    return StructuralChanges(bypassed_layers={layer_index: successor_index}), weights
