"""Quantize embedding tables. Training does not change them, so they are analyzed once, on the teacher."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from swishpress.execution.quantization import QuantizationGrid, QuantizedMatrix
from swishpress.execution.student import Student
from swishpress.execution.table_uses import TableUse
from swishpress.graph.analysis.embeddings import EmbeddingTable, find_embedding_tables
from swishpress.graph.signature import Inputs
from swishpress.methods.calibration import LossProbe
from swishpress.methods.quantization.gptq import round_by_gptq
from swishpress.methods.quantization.grid import MatrixStatistics, fit_grid, refine_grid
from swishpress.methods.quantization.table_factorization import TableFactorizer
from swishpress.methods.quantization.table_statistics import UseStatistics, compute_table_statistics
from swishpress.targets.quantization_spec import QuantizationSpec, WeightFormat


@dataclass(frozen=True)
class TableConfig:
    # Input scales add an operator to each lookup, so they must reduce the error to under this fraction.
    max_scaled_error_ratio: float = 0.7


CONFIG = TableConfig()


class TableQuantizer:
    """`row_groups` are the calibration rows, in batches. Without any, no table is quantized."""

    def __init__(self, teacher: Student, row_groups: Sequence[Inputs], probe: LossProbe, seed: int) -> None:
        self._teacher = teacher
        self._row_groups = row_groups
        self._probe = probe
        self._seed = seed
        is_enabled = row_groups and not teacher.interpreter.layers_only
        self._tables = find_embedding_tables(teacher.model) if is_enabled else []
        self._lock = threading.RLock()
        self._statistics: dict[TableUse, UseStatistics] = {}
        self._factorizers: dict[EmbeddingTable, TableFactorizer] = {}
        self._grids: dict[tuple[EmbeddingTable, QuantizationSpec], QuantizationGrid] = {}
        self._matrices: dict[EmbeddingTable, QuantizedMatrix] = {}
        self._errors: dict[tuple[EmbeddingTable, QuantizationSpec], float] = {}

    def list_tables(self, student: Student) -> list[EmbeddingTable]:
        """Return the tables of `student` that can be quantized."""
        tables = find_embedding_tables(student.model) if self._tables else []
        return [table for table in tables if table in self._tables]

    def has_gradient(self, table: EmbeddingTable) -> bool:
        """False if the lookups reach the loss only through operators without a gradient, so that no error is known."""
        return bool(self._get_statistics(TableUse(table, is_lookup=True)).id_sensitivities.any())

    def estimate_error(self, table: EmbeddingTable, spec: QuantizationSpec) -> float:
        with self._lock:
            if (table, spec) not in self._errors:
                self._errors[table, spec] = self._estimate_format_error(table, spec)
            return self._errors[table, spec]

    def quantize_table(self, table: EmbeddingTable, spec: QuantizationSpec) -> QuantizedMatrix:
        """A tied table is rounded for its products, which read every id in each call. The last result is cached."""
        with self._lock:
            if table in self._matrices and self._matrices[table].grid.spec == spec:
                return self._matrices[table]
            statistics = self._get_statistics(TableUse(table, is_lookup=not table.products)).matrix_statistics
            if spec.rank:
                statistics, basis = self._get_factorizer(table).project_statistics(statistics, spec.rank)
                grid = fit_grid(statistics.matrix, spec)
            else:
                basis = None
                grid = self._get_grid(table, spec)
            grid = refine_grid(statistics.matrix, grid, statistics.input_energies)
            self._matrices[table] = replace(round_by_gptq(statistics.matrix, grid, statistics.inputs), basis=basis)
            return self._matrices[table]

    def create_placeholder(self, table: EmbeddingTable, spec: QuantizationSpec) -> QuantizedMatrix:
        """Return a matrix with the size of `quantize_table`'s, and arbitrary weights."""
        width, id_count = table.shape
        levels = torch.zeros(spec.rank or width, id_count, dtype=torch.int8)
        if spec.rank is None:
            return QuantizedMatrix(self._get_grid(table, spec), levels)
        grid = QuantizationGrid(spec, torch.ones(1, id_count, dtype=torch.float16))
        return QuantizedMatrix(grid, levels, torch.zeros(spec.rank, width))

    def _estimate_format_error(self, table: EmbeddingTable, spec: QuantizationSpec) -> float:
        if spec.rank is None:
            return self._estimate_grid_error(table, self._get_grid(table, spec))
        lookups = self._get_statistics(TableUse(table, is_lookup=True))
        ids = lookups.id_sensitivities.nonzero()[:, 0]
        factorizer = self._get_factorizer(table)
        observed = MatrixStatistics(lookups.matrix_statistics.matrix[:, ids], lookups.matrix_statistics.inputs)
        coefficients = UseStatistics(
            factorizer.project_statistics(observed, spec.rank)[0], lookups.id_sensitivities[ids]
        )
        grid = fit_grid(coefficients.matrix_statistics.matrix, spec)
        return factorizer.get_truncation_error(spec.rank) + coefficients.estimate_gptq_error(grid)

    def _estimate_grid_error(self, table: EmbeddingTable, grid: QuantizationGrid) -> float:
        lookups = self._get_statistics(TableUse(table, is_lookup=True))
        if not table.products:
            return lookups.estimate_gptq_error(grid)
        # A lookup has no activations to round.
        lookup_grid = replace(grid, spec=replace(grid.spec, weight_format=WeightFormat.WEIGHT_ONLY))
        products = self._get_statistics(TableUse(table, is_lookup=False))
        return lookups.estimate_nearest_error(lookup_grid) + products.estimate_nearest_error(grid)

    def _get_grid(self, table: EmbeddingTable, spec: QuantizationSpec) -> QuantizationGrid:
        """The grid has input scales if some columns of the table, or some inputs of its products, are outliers."""

        def compute_penalized_error(grid: QuantizationGrid) -> float:
            error = self._estimate_grid_error(table, grid)
            return error if grid.input_scales is None else error / CONFIG.max_scaled_error_ratio

        with self._lock:
            if (table, spec) not in self._grids:
                statistics = self._get_statistics(TableUse(table, is_lookup=not table.products)).matrix_statistics
                choices = [None] if spec.has_single_scale else statistics.input_scale_choices
                grids = (fit_grid(statistics.matrix, spec, input_scales) for input_scales in choices)
                self._grids[table, spec] = min(grids, key=compute_penalized_error)
            return self._grids[table, spec]

    def _get_factorizer(self, table: EmbeddingTable) -> TableFactorizer:
        if table not in self._factorizers:
            lookups = self._get_statistics(TableUse(table, is_lookup=True))
            self._factorizers[table] = TableFactorizer(lookups.matrix_statistics, lookups.id_sensitivities)
        return self._factorizers[table]

    def _get_statistics(self, use: TableUse) -> UseStatistics:
        with self._lock:
            self._statistics = self._statistics or compute_table_statistics(
                self._teacher, self._tables, self._row_groups, self._probe, self._seed
            )
            return self._statistics[use]
