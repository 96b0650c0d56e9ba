"""Quantization as a method whose units are the bit widths of the layers, and the formats of the embedding tables."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from swishpress.evaluation.selection import find_pareto_front
from swishpress.execution.quantization import OTHER_MATRICES, Formats, MatrixId, list_matrix_shapes
from swishpress.execution.student import Student
from swishpress.graph.analysis.embeddings import EmbeddingTable
from swishpress.graph.layer import DenseLayer
from swishpress.methods.method import (
    Allocation,
    CompressionMethod,
    CompressionPlan,
    ErrorCurve,
    ErrorCurves,
    LayerBitWidth,
)
from swishpress.methods.quantization.grid import MatrixStatistics, estimate_grid_error, select_grid
from swishpress.methods.quantization.table_factorization import list_table_ranks
from swishpress.methods.quantization.tables import TableQuantizer
from swishpress.methods.statistics import LayerStatistics
from swishpress.targets.cost_model import CostModel
from swishpress.targets.quantization_spec import FLOAT16, FLOAT16_PRODUCT, UNQUANTIZED, QuantizationSpec


@dataclass(frozen=True)
class FormatResolver:
    """Maps bit widths to the formats that `cost_model` finds cheapest, among those that each matrix supports."""

    cost_model: CostModel
    tables: TableQuantizer

    @property
    def max_bits(self) -> int:
        """Where bytes count, every matrix is at least converted to float16, whose error is negligible."""
        return FLOAT16.weight_bits if FLOAT16 in self.cost_model.specs else UNQUANTIZED.weight_bits

    @property
    def bit_widths(self) -> list[int]:
        """In ascending order."""
        return sorted({min(spec.weight_bits, self.max_bits) for spec in self.cost_model.specs})

    def assign_uniform_formats(self, student: Student, weight_bits: int = 0) -> Student:
        """By default, each matrix gets its cheapest format. Tables keep their full rank."""
        return self.assign_formats(student, CompressionPlan(), weight_bits)

    def assign_lowest_ranks(self, student: Student) -> Student:
        """Give each matrix its cheapest format, and each table the lowest rank too."""
        tables = self.tables.list_tables(student)
        table_specs = {table.name: self.list_table_specs(student, table)[0] for table in tables}
        return self.assign_formats(student, CompressionPlan(table_specs=table_specs), 0)

    def assign_formats(self, student: Student, plan: CompressionPlan, default_bits: int) -> Student:
        """Give every matrix of `student` a format. One that `plan` lacks gets `default_bits`."""
        formats = {OTHER_MATRICES: FLOAT16 if FLOAT16 in self.cost_model.specs else UNQUANTIZED}
        for layer in student.model.layers:
            formats |= self.resolve_layer(layer, plan.bit_widths.get(layer.key, default_bits))
        for table in self.tables.list_tables(student):
            spec = plan.table_specs.get(table.name) or self.resolve_table(student, table, default_bits)
            formats[MatrixId(table.name)] = spec
        return student.replace_formats(formats)

    def resolve_layer(self, layer: DenseLayer, weight_bits: int) -> Formats:
        has_integer_product = layer.dtype == ir.DataType.FLOAT and not any(use.transposed for use in layer.uses)
        cost_model = _restrict_formats(self.cost_model, has_integer_product=has_integer_product)
        shapes = list_matrix_shapes(layer)
        return {matrix_id: cost_model.select_spec(*shape, weight_bits) for matrix_id, shape in shapes.items()}

    def resolve_table(self, student: Student, table: EmbeddingTable, weight_bits: int) -> QuantizationSpec:
        has_integer_product = student.model.types.get_dtype(table.value) == ir.DataType.FLOAT
        cost_model = _restrict_formats(self.cost_model, has_integer_product=has_integer_product)
        cost_model = cost_model.get_table_cost_model(table)
        spec = cost_model.select_spec(*table.shape, weight_bits)
        if spec.is_integer and not self.tables.has_gradient(table):
            return cost_model.select_spec(*table.shape, self.max_bits)
        # The writer has this format only for dense layers.
        return UNQUANTIZED if spec == FLOAT16_PRODUCT else spec

    def list_table_specs(self, student: Student, table: EmbeddingTable) -> list[QuantizationSpec]:
        """Return the formats of `table` by ascending cost, up to the one that it takes at `max_bits`.

        A lower rank needs a scale for each id, and is not for a tied table, whose products need the whole vectors.
        """
        specs = list(dict.fromkeys(self.resolve_table(student, table, bits) for bits in self.bit_widths))
        widest = specs[-1]
        if not table.products:
            scaled_specs = [spec for spec in specs if spec.is_integer and not spec.has_single_scale]
            specs += [replace(spec, rank=rank) for spec in scaled_specs for rank in list_table_ranks(min(table.shape))]
        costs = {spec: self.estimate_table_cost(table, spec) for spec in specs}
        return [*sorted((spec for spec in specs if costs[spec] < costs[widest]), key=costs.__getitem__), widest]

    def estimate_table_cost(self, table: EmbeddingTable, spec: QuantizationSpec) -> int:
        return round(self.cost_model.estimate_table_cost(table, spec.weight_bits, spec.rank))

    def estimate_cost(self, student: Student) -> float:
        """Return the cost of the layers and tables of `student` in its formats."""
        formats = student.formats
        cost_model = self.cost_model
        cost = 0.0
        for layer in student.model.layers:
            weight_bits = min(
                formats.get(matrix_id, UNQUANTIZED).weight_bits for matrix_id in list_matrix_shapes(layer)
            )
            layer_cost = cost_model.estimate_layer_cost(*layer.shape, layer.rank, weight_bits)
            cost += cost_model.count_uses(layer) * float(layer_cost)
        for table in self.tables.list_tables(student):
            cost += self.estimate_table_cost(table, formats.get(MatrixId(table.name), UNQUANTIZED))
        return cost


class BitWidthSelection(CompressionMethod):
    """The plan holds only the formats. `quantizer.quantize_student` rounds the weights, after any training."""

    def __init__(self, student: Student, resolver: FormatResolver) -> None:
        self._student = student
        self.resolver = resolver
        self._layer_curves: dict[int, ErrorCurve] = {}
        self._table_specs_by_cost: dict[EmbeddingTable, dict[int, QuantizationSpec]] = {}

    def compute_error_curves(self, statistics: LayerStatistics) -> ErrorCurves:
        """The curves are cached, so that an allocation with pruning can follow one without."""
        if statistics.layer_index not in self._layer_curves:
            self._layer_curves[statistics.layer_index] = self._compute_layer_curve(statistics)
        return {LayerBitWidth(statistics.layer_index): self._layer_curves[statistics.layer_index]}

    def _compute_layer_curve(self, statistics: LayerStatistics) -> ErrorCurve:
        choices = {bits: self.resolver.resolve_layer(statistics.layer, bits) for bits in self.resolver.bit_widths}
        errors = dict.fromkeys(choices, 0.0)
        factors = statistics.weights.factors
        for matrix_id in list_matrix_shapes(statistics.layer):
            specs = {formats[matrix_id] for formats in choices.values() if formats[matrix_id].is_integer}
            if not specs:
                continue
            vectors = statistics.inputs.vectors
            inputs = vectors @ factors[0] if matrix_id.factor_index else vectors
            product = MatrixStatistics(factors[matrix_id.factor_index].float(), inputs.float())
            sensitivities = statistics.compute_factor_gradients(matrix_id.factor_index).square().mean(0).double()
            spec_errors = {
                spec: estimate_grid_error(product, select_grid(product, spec), sensitivities) for spec in specs
            }
            for bits, formats in choices.items():
                errors[bits] += spec_errors.get(formats[matrix_id], 0)
        used_bits = {spec.weight_bits for formats in choices.values() for spec in formats.values()}
        return self._build_curve(errors, used_bits)

    def filter_error_curves(self, curves: ErrorCurves) -> ErrorCurves:
        """Add the tables, and hold the layers that were not calibrated at the widest format."""
        student = self._student
        curves = dict(curves)
        for layer_index in range(len(student.model.layers)):
            curves.setdefault(LayerBitWidth(layer_index), self._build_curve({}, set()))
        for table in self.resolver.tables.list_tables(student):
            curves[table] = self._compute_table_curve(table)
        return curves

    def _compute_table_curve(self, table: EmbeddingTable) -> ErrorCurve:
        resolver = self.resolver
        specs = resolver.list_table_specs(self._student, table)
        errors = {spec: resolver.tables.estimate_error(table, spec) if spec.is_integer else 0 for spec in specs}
        front = find_pareto_front(specs, functools.partial(resolver.estimate_table_cost, table), errors.__getitem__)
        specs_by_cost = {resolver.estimate_table_cost(table, spec): spec for spec in (*front, specs[-1])}
        self._table_specs_by_cost[table] = specs_by_cost
        return ErrorCurve(np.array(list(specs_by_cost)), np.array([errors[spec] for spec in specs_by_cost.values()]))

    def apply_allocation(self, allocation: Allocation, plan: CompressionPlan) -> CompressionPlan:
        layers = self._student.model.layers
        bit_widths = {}
        table_specs = {}
        for unit, size in allocation.items():
            if isinstance(unit, LayerBitWidth):
                bit_widths[layers[unit.layer_index].key] = size
            elif isinstance(unit, EmbeddingTable):
                table_specs[unit.name] = self._table_specs_by_cost[unit][size]
        return replace(plan, bit_widths=bit_widths, table_specs=table_specs)

    def assign_formats(self, student: Student, plan: CompressionPlan) -> Student:
        """`student` has the structure of `plan`."""
        return self.resolver.assign_formats(student, plan, self.resolver.max_bits)

    def _build_curve(self, errors: Mapping[int, float], used_bits: set[int]) -> ErrorCurve:
        """Only the bit widths of formats that the unit takes are sizes, so that none is chosen in vain."""
        max_bits = self.resolver.max_bits
        sizes = [*sorted(bits for bits in used_bits if bits < max_bits), max_bits]
        return ErrorCurve(np.array(sizes), np.array([errors.get(bits, 0.0) for bits in sizes]))


def _restrict_formats(cost_model: CostModel, *, has_integer_product: bool) -> CostModel:
    """Integer kernels take only float32 inputs, and only the matrix that is stored, not its transpose."""
    if has_integer_product:
        return cost_model
    return cost_model.select_formats([spec for spec in cost_model.specs if not spec.quantizes_activations])
