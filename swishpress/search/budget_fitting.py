"""Find the most accurate student within the budgets, by bisecting on the fraction of the cost that it keeps."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from swishpress.execution.student import Student
from swishpress.methods.compressor import BitWidthAllocator, Pruner
from swishpress.methods.quantization.bit_widths import FormatResolver
from swishpress.search.formats import FormatPlanner
from swishpress.targets.quantization_spec import QuantizationSpec


@dataclass(frozen=True)
class BudgetFittingConfig:
    # The bisection ends when the ends of its interval are within this ratio.
    interval_ratio: float = 1.022
    # An expensive model is pruned only once, so it gets more steps. They skip the reconstruction of its weights.
    expensive_interval_ratio: float = 1.005


CONFIG = BudgetFittingConfig()


@dataclass(frozen=True)
class BudgetFitter:
    """No matrix of a result has fewer bits than `min_spec`."""

    formats: FormatPlanner
    student: Student
    min_spec: QuantizationSpec
    is_expired: Callable[[], bool]

    def quantize_student(self, resolver: FormatResolver, create_allocator: Callable[[], BitWidthAllocator]) -> Student:
        """Return the cheapest formats if none meet the budgets. Matrices with an integer kernel keep theirs."""
        fixed_formats = {key: spec for key, spec in self.student.formats.items() if spec.quantizes_activations}

        def complete_formats(student: Student) -> Student:
            student = student.replace_formats({**student.formats, **fixed_formats})
            return self.formats.assign_storage_formats(student, self.min_spec)

        widest = complete_formats(resolver.assign_uniform_formats(self.student, resolver.max_bits))
        if self.formats.is_within_budgets(widest):
            return widest
        cheapest = complete_formats(resolver.assign_uniform_formats(self.student))
        if not self.formats.is_within_budgets(cheapest):
            factorized = complete_formats(resolver.assign_lowest_ranks(self.student))
            if factorized.formats == cheapest.formats or not self.formats.is_within_budgets(factorized):
                return cheapest
            cheapest = factorized
        allocator = create_allocator()

        def allocate_formats(keep_ratio: float) -> Student | None:
            allocation = allocator.allocate_sizes(keep_ratio)
            return complete_formats(allocator.apply_allocation(allocation)) if allocation else None

        min_ratio = resolver.estimate_cost(cheapest) / allocator.initial_cost
        return self._bisect_keep_ratio(allocate_formats, min_ratio, cheapest)[1]

    def prune_student(self, create_pruner: Callable[[], Pruner], seed: int | None) -> Student | None:
        """Halve the cost that the cheapest formats give, or remove less if that already meets the budgets.

        `seed` randomizes the allocation, in the same way at every keep ratio.
        """
        formats = self.formats
        resolver = formats.create_resolver(self.min_spec)
        widest = resolver.assign_uniform_formats(self.student, resolver.max_bits)
        widest = formats.assign_storage_formats(widest, self.min_spec)
        if formats.is_within_budgets(widest):
            return widest
        pruner = create_pruner()

        def apply_keep_ratio(keep_ratio: float, *, reconstruct: bool = not self._is_expensive) -> Student | None:
            allocation = pruner.allocate_sizes(keep_ratio, rng=None if seed is None else np.random.default_rng(seed))
            if not allocation:
                return None
            pruned = pruner.apply_allocation(allocation, reconstruct=reconstruct)
            return formats.assign_storage_formats(pruned, self.min_spec)

        # A table's rank is part of its format, and an earlier step may have lowered it.
        table_formats = {matrix_id: spec for matrix_id, spec in self.student.formats.items() if spec.rank}
        cheapest = resolver.assign_uniform_formats(self.student)
        cost = resolver.estimate_cost(cheapest.replace_formats({**cheapest.formats, **table_formats}))
        keep_ratio = cost / pruner.initial_cost / 2
        pruned = apply_keep_ratio(keep_ratio)
        if pruned and formats.is_within_budgets(pruned):
            keep_ratio, pruned = self._bisect_keep_ratio(apply_keep_ratio, keep_ratio, pruned)
        elif pruned is None or (pruned.weights is self.student.weights and resolver.estimate_cost(pruned) >= cost):
            return pruner.remove_first_layer() or pruned or widest
        return apply_keep_ratio(keep_ratio, reconstruct=True) if self._is_expensive else pruned

    @property
    def _is_expensive(self) -> bool:
        return self.formats.plan.get_student_profile(self.student.model).is_expensive

    def _bisect_keep_ratio(
        self, create_student: Callable[[float], Student | None], lower_ratio: float, student: Student
    ) -> tuple[float, Student]:
        """Return the largest keep ratio whose student is within the budgets, as `student` is at `lower_ratio`."""
        interval_ratio = CONFIG.expensive_interval_ratio if self._is_expensive else CONFIG.interval_ratio
        upper_ratio = 1.0
        while upper_ratio > interval_ratio * lower_ratio and (self._is_expensive or not self.is_expired()):
            middle_ratio = math.sqrt(lower_ratio * upper_ratio)
            larger = create_student(middle_ratio)
            if larger and self.formats.is_within_budgets(larger):
                student = larger
                lower_ratio = middle_ratio
            else:
                upper_ratio = middle_ratio
        return lower_ratio, student
