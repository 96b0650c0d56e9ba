"""Give a search's students their formats, round them, and measure them against the budgets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from swishpress.execution.batches import Batch
from swishpress.execution.quantization import Formats, MatrixId, list_matrix_shapes
from swishpress.execution.student import Student
from swishpress.export.writer import export_student
from swishpress.graph.signature import select_rows
from swishpress.methods.quantization.bit_widths import FormatResolver
from swishpress.methods.quantization.quantizer import quantize_student, simulate_formats
from swishpress.methods.quantization.tables import TableQuantizer
from swishpress.planning import ExecutionPlan
from swishpress.search.constraints import ConstraintSet
from swishpress.targets.cost_model import CostModel
from swishpress.targets.quantization_spec import INT8_WEIGHT_ONLY, UNQUANTIZED, QuantizationSpec
from swishpress.training.objective import Objective


@dataclass(frozen=True)
class FormatConfig:
    # The vectors on which the embedding tables are analyzed.
    table_vector_count: int = 1024
    # The calibration vectors on which a draft is rounded.
    draft_vector_count: int = 1024


CONFIG = FormatConfig()


def create_table_quantizer(objective: Objective, *, is_enabled: bool) -> TableQuantizer:
    teacher = objective.teacher
    row_count = max(1, CONFIG.table_vector_count // teacher.vectors_per_row) if is_enabled else 0
    indices = teacher.train_indices[:row_count]
    starts = range(0, len(indices), teacher.max_rows_per_batch)
    groups = [select_rows(teacher.inputs, indices[start : start + teacher.max_rows_per_batch]) for start in starts]
    return TableQuantizer(teacher.network, groups, objective.loss.compute_random_projection, teacher.seed)


@dataclass(frozen=True)
class FormatPlanner:
    """A trial's `quantization` is the format with the fewest bits that these methods may choose, `min_spec`.

    Attributes:
        cost_model: The goal's.
        storage_cost_model: Counts bytes. It has no formats unless the file's size is limited.
        batches: The calibration rows.
    """

    cost_model: CostModel
    storage_cost_model: CostModel
    constraints: ConstraintSet
    plan: ExecutionPlan
    batches: Sequence[Batch]
    tables: TableQuantizer

    def create_resolver(self, min_spec: QuantizationSpec, *, counts_bytes: bool = False) -> FormatResolver:
        cost_model = self.storage_cost_model if counts_bytes else self.cost_model
        return FormatResolver(cost_model.select_formats(cost_model.specs, min_spec.weight_bits), self.tables)

    def assign_cheapest_formats(self, student: Student, min_spec: QuantizationSpec) -> Student:
        return self.assign_storage_formats(self.create_resolver(min_spec).assign_uniform_formats(student), min_spec)

    def assign_storage_formats(self, student: Student, min_spec: QuantizationSpec) -> Student:
        """Shrink the matrices that are still unquantized. No error is estimated, so they get at least 8 bits."""
        resolver = self.create_resolver(min_spec, counts_bytes=True)
        formats = resolver.assign_uniform_formats(student, INT8_WEIGHT_ONLY.weight_bits).formats
        return student.replace_formats({**formats, **_select_quantized_formats(student.formats)})

    def fit_storage_formats(self, student: Student, min_spec: QuantizationSpec) -> Student:
        """As `assign_storage_formats`, with the fewest bits for the untied tables if the file is still too large."""
        student = self.assign_storage_formats(student, min_spec)
        tables = [table for table in self.tables.list_tables(student) if not table.products]
        if not (tables and self.storage_cost_model.has_formats) or self.is_within_budgets(student):
            return student
        resolver = FormatResolver(self.storage_cost_model, self.tables)
        table_formats = {MatrixId(table.name): resolver.resolve_table(student, table, 0) for table in tables}
        return student.replace_formats({**student.formats, **table_formats})

    def list_faster_formats(self, student: Student) -> dict[MatrixId, list[QuantizationSpec]]:
        """Return the formats that `cost_model` prefers to `UNQUANTIZED` for each matrix, from the cheapest up.

        The largest matrix is first.
        """
        choices: dict[MatrixId, list[QuantizationSpec]] = {}
        for min_spec in self.cost_model.specs:
            formats = self.create_resolver(min_spec).assign_uniform_formats(student).formats
            for matrix_id, spec in _select_quantized_formats(formats).items():
                choices[matrix_id] = list(dict.fromkeys([*choices.get(matrix_id, []), spec]))
        sizes = {
            matrix_id: math.prod(shape)
            for layer in student.model.layers
            for matrix_id, shape in list_matrix_shapes(layer).items()
        }
        # A tied table, which has no entry in `sizes`, is usually the largest.
        return dict(sorted(choices.items(), key=lambda item: -sizes.get(item[0], math.inf)))

    def estimate_cost(self, student: Student) -> float:
        """A student without formats is assumed to get the cheapest, and its tables are not counted."""
        if student.formats and self.cost_model.has_formats:
            return FormatResolver(self.cost_model, self.tables).estimate_cost(student)
        return self.cost_model.estimate_model_cost(student.model.layers)

    def count_multiplications(self, student: Student) -> int:
        """Include the products that widen the lookups of a table with a lower rank."""
        ranks = {matrix_id.key: spec.rank for matrix_id, spec in student.formats.items() if spec.rank}
        tables = self.tables.list_tables(student) if ranks else []
        table_count = sum(ranks.get(table.name, 0) * table.shape[0] * len(table.lookups) for table in tables)
        return student.model.multiplications + table_count

    def quantize_student(self, student: Student, *, is_draft: bool = False) -> Student:
        fraction = CONFIG.draft_vector_count / self.plan.calibration_vector_count if is_draft else 1
        return quantize_student(student, self.batches[: math.ceil(fraction * len(self.batches))], self.tables)

    def is_within_budgets(self, student: Student) -> bool:
        """Bytes and latency have no exact formula, so they are measured on an export."""
        multiplications = self.count_multiplications(student)
        budgets = self.constraints.budgets
        if budgets.keys() == {"max_multiplications"}:
            return multiplications <= budgets["max_multiplications"]
        is_expensive = self.plan.get_student_profile(student.model).is_expensive
        file = export_student(simulate_formats(student, None if is_expensive else self.batches, self.tables))
        return self.constraints.is_within_budgets(file, multiplications)


def _select_quantized_formats(formats: Formats) -> Formats:
    return {matrix_id: spec for matrix_id, spec in formats.items() if spec != UNQUANTIZED}
