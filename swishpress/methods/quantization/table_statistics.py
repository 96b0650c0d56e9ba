"""Measure how the loss depends on the vectors of embedding tables.

A table is a matrix [width, ids]. An error e in a looked-up vector changes the loss by (g·e)², where g is the probe's
gradient by that vector. The gradients therefore take the role that a dense layer's inputs have in GPTQ. Their second
moment is that of all ids together, so an id that the calibration rows lack is rounded as well as any other is.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from swishpress.execution.quantization import QuantizationGrid
from swishpress.execution.student import Student
from swishpress.execution.table_uses import TableUse, create_table_interpreter, list_table_uses
from swishpress.graph.analysis.embeddings import EmbeddingTable
from swishpress.graph.half_precision import cast_half_to_float
from swishpress.graph.signature import Inputs
from swishpress.methods.calibration import LossProbe
from swishpress.methods.linear_algebra import EPSILON, replace_non_finite
from swishpress.methods.quantization.gptq import estimate_gptq_error_ratio
from swishpress.methods.quantization.grid import MatrixStatistics, estimate_grid_error


@dataclass(frozen=True)
class UseStatistics:
    """The arguments of `estimate_grid_error`. `id_sensitivities` has one element for each id."""

    matrix_statistics: MatrixStatistics
    id_sensitivities: Tensor

    def estimate_nearest_error(self, grid: QuantizationGrid) -> float:
        return estimate_grid_error(self.matrix_statistics, grid, self.id_sensitivities)

    def estimate_gptq_error(self, grid: QuantizationGrid) -> float:
        """For lookups, whose gradients are so correlated that GPTQ often removes nine tenths of the error."""
        return self.estimate_nearest_error(grid) * estimate_gptq_error_ratio(grid, self.matrix_statistics.inputs)


def compute_table_statistics(
    teacher: Student, tables: Sequence[EmbeddingTable], row_groups: Sequence[Inputs], probe: LossProbe, seed: int
) -> dict[TableUse, UseStatistics]:
    """`row_groups` are the calibration rows, in batches."""
    uses = list_table_uses(tables)
    load_tensor = teacher.interpreter.device_constants.load_tensor
    rows_by_table = {table: cast_half_to_float(load_tensor(teacher.model.constants[table.value])) for table in tables}
    interpreter = create_table_interpreter(teacher, uses)
    output_indices = [interpreter.outputs.index(value) for value in teacher.interpreter.outputs]
    calls = list[tuple[TableUse, Tensor, Tensor]]()

    def apply_layer(layer_index: int, inputs: Tensor) -> Tensor:
        if layer_index < len(teacher.weights):
            return teacher.apply_layer(layer_index, inputs)
        use = uses[layer_index - len(teacher.weights)]
        rows = rows_by_table[use.table]
        outputs = (rows[inputs.long()] if use.is_lookup else inputs @ rows.T).requires_grad_()
        calls.append((use, inputs.detach(), outputs))
        return outputs

    vectors = {use: [rows_by_table[use.table][:0].float()] for use in uses}
    sums = defaultdict[TableUse, Tensor](lambda: torch.zeros((), dtype=torch.float64, device=teacher.device))
    generator = torch.Generator(teacher.device).manual_seed(seed)
    row_count = 0
    for group in row_groups:
        calls.clear()
        batch = interpreter.batch_builder.build_batch(group)
        row_count += batch.padded_row_count
        results = interpreter.run_graph(batch, apply_layer)
        outputs = teacher.interpreter.flatten_outputs(batch, [results[index] for index in output_indices])
        sources = [source for *_, source in calls]
        # The zero term keeps the sum differentiable if the probe depends on no table.
        projection = probe(outputs, generator) + sum(0 * source.sum() for source in sources)
        gradients = torch.autograd.grad(projection, sources) if sources else ()
        for (use, inputs, _), gradient in zip(calls, gradients, strict=True):
            gradient_vectors = replace_non_finite(gradient).reshape(-1, gradient.shape[-1]).float()
            if use.is_lookup:
                id_count = use.table.shape[1]
                energies = gradient_vectors.double().square().sum(1)
                ids = inputs.flatten().long() % id_count
                sums[use] = sums[use] + energies.new_zeros(id_count).index_add_(0, ids, energies)
                vectors[use].append(gradient_vectors)
            else:
                sums[use] = sums[use] + gradient_vectors.square().sum(0)
                vectors[use].append(interpreter.flatten_vectors(batch, inputs).float())

    statistics = {}
    for use in uses:
        matrix_statistics = MatrixStatistics(rows_by_table[use.table].T.float(), torch.cat(vectors[use]))
        # A lookup's sums already include the energy of its vectors.
        divisor = row_count * (matrix_statistics.input_energies.sum() + EPSILON if use.is_lookup else 1)
        statistics[use] = UseStatistics(matrix_statistics, sums[use] / divisor)
    return statistics
