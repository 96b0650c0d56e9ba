"""Apply a trial's `Transform` and its quantization, using the compression methods."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from swishpress.execution.student import Student
from swishpress.methods.calibration import Calibration, CalibrationConfig
from swishpress.methods.compressor import BitWidthAllocator, Pruner
from swishpress.methods.factorization import Factorizer
from swishpress.methods.initialization import StudentInitializer
from swishpress.methods.layer_shapes import prune_to_shapes
from swishpress.methods.quantization.bit_widths import BitWidthSelection, FormatResolver
from swishpress.methods.reconstruction import LayerTargets, reconstruct_layers
from swishpress.methods.statistics import LayerStatistics
from swishpress.planning import ExecutionPlan
from swishpress.search.budget_fitting import BudgetFitter
from swishpress.search.formats import FormatPlanner
from swishpress.search.trial import (
    AssignFormats,
    CompressToCost,
    Factorize,
    Initialize,
    PruneByFraction,
    PruneToCost,
    PruneToShapes,
    PruneTowardBudgets,
    QuantizeTowardBudgets,
    Restore,
    TrialSpec,
)
from swishpress.search.validation import ValidationMonitor
from swishpress.targets.quantization_spec import UNQUANTIZED, QuantizationSpec
from swishpress.training.objective import Objective


@dataclass(frozen=True)
class BuilderConfig:
    # Under this tolerance, calibration always uses float64.
    min_float32_tolerance: float = 0.005
    # Otherwise float32 is used from this layer width on. A goal that limits the output distance uses it only for
    # layers that are wide enough to be sketched.
    min_float32_width: int = 128

    # A small layer's latency is mostly fixed, so a saving in cost may remove nearly all of its channels. `PruneToCost`
    # must keep this fraction of the multiplications that its keep ratio suggests,
    min_multiplication_ratio: float = 0.6
    # or else it raises the keep ratio to this power, until the ratio exceeds `max_keep_ratio`.
    retry_exponent: float = 0.6
    max_keep_ratio: float = 0.96


CONFIG = BuilderConfig()


class StudentBuilder:
    """`rank_errors` has, by layer key, the teacher's squared error at each rank, for the report."""

    def __init__(
        self,
        objective: Objective,
        monitor: ValidationMonitor,
        formats: FormatPlanner,
        plan: ExecutionPlan,
    ) -> None:
        self._objective = objective
        self._monitor = monitor
        self.formats = formats
        self._cost_model = formats.cost_model
        self._plan = plan
        self._teacher = objective.teacher.network
        self._calibration_batches = formats.batches
        self.rank_errors: dict[str, Tensor] = {}
        self.initializer = StudentInitializer(self._teacher, objective.get_batch(0).inputs, formats.cost_model)
        # Consecutive `PruneByFraction` trials of one student share its error curves. They never run concurrently.
        self._cached_pruners: dict[Student, Pruner] = {}
        # A large transformer is quantized first and pruned second, from one calibration.
        self._cached_bit_widths: dict[FormatResolver, tuple[Calibration, BitWidthSelection]] = {}
        # A calibration takes more memory than the weights, so it is retained only once the ranks are being relaxed.
        self._retained_factorizer: Factorizer | None = None

    def build_student(
        self, trial: TrialSpec, rng: np.random.Generator, is_expired: Callable[[], bool]
    ) -> Student | None:
        """Return the student that `trial` trains, or None if it cannot be pruned or the time ran out."""
        student = self._apply_transform(trial, rng, is_expired)
        if student is None or student.formats or trial.quantization == UNQUANTIZED:
            return student
        return self.formats.assign_cheapest_formats(student, trial.quantization)

    def _apply_transform(
        self, trial: TrialSpec, rng: np.random.Generator, is_expired: Callable[[], bool]
    ) -> Student | None:
        student = trial.parent.student.load_weights() if trial.parent else self._teacher
        assert not isinstance(trial.transform, Initialize), "`initializer` creates several students"
        match trial.transform:
            case None:
                return student
            case Restore(restored_student):
                return restored_student.load_weights()
            case Factorize(ranks):
                return self._factorize_teacher(ranks)
            case PruneByFraction() as transform:
                return self._prune_by_fraction(student, transform)
            case PruneToCost(cost, depth):
                shallower = self._remove_layers(student, depth, is_expired)
                return self._prune_to_cost(shallower, cost, rng) if shallower else None
            case PruneTowardBudgets(depth, is_randomized):
                shallower = self._remove_layers(student, depth, is_expired)
                if shallower is None:
                    return None
                seed = int(rng.integers(2**32))
                create_pruner = functools.partial(self._create_pruner, shallower, trial.quantization)
                fitter = BudgetFitter(self.formats, shallower, trial.quantization, is_expired)
                return fitter.prune_student(create_pruner, seed if is_randomized else None)
            case PruneToShapes(shapes, width_factor):
                return prune_to_shapes(student, shapes, width_factor, self._create_pruner)
            case CompressToCost(cost):
                return self._compress_to_cost(student, cost, trial.quantization)
            case QuantizeTowardBudgets(counts_bytes):
                fitter = BudgetFitter(self.formats, student, trial.quantization, is_expired)
                return self._quantize_toward_budgets(fitter, counts_bytes=counts_bytes)
            case AssignFormats(formats):
                return student.replace_formats(formats)

    def compute_rank_errors(self, layer_index: int) -> Tensor | None:
        """Return a teacher layer's error at each rank, or None if too few calibration rows reach the layer."""
        self._retained_factorizer = self._retained_factorizer or self._create_factorizer()
        calibration = self._retained_factorizer.calibration
        if layer_index not in calibration.calibrated_indices:
            return None
        return self._retained_factorizer.compute_rank_errors(
            LayerStatistics(calibration, layer_index, use_sketch=False)
        )

    def _calibrate_student(self, student: Student) -> Calibration:
        spec = self._objective.spec
        min_float32_width: float = (
            CalibrationConfig.sketch_width if spec.max_output_distance else CONFIG.min_float32_width
        )
        if spec.tolerance < CONFIG.min_float32_tolerance:
            min_float32_width = math.inf
        return Calibration(
            student,
            self._calibration_batches,
            self._objective.loss.compute_random_projection,
            self._objective.teacher.seed,
            min_float32_width,
            releases_memory=self._plan.get_student_profile(student.model).is_expensive,
        )

    def _create_factorizer(self) -> Factorizer:
        factorizer = Factorizer(self._calibrate_student(self._teacher))
        # The dictionary is shared, and the factorizer fills it as it analyzes layers.
        factorizer.rank_errors = self.rank_errors
        return factorizer

    def _calibrate_bit_widths(
        self, student: Student, resolver: FormatResolver
    ) -> tuple[Calibration, BitWidthSelection]:
        is_cacheable = student is self._teacher and self._plan.has_few_training_steps
        if is_cacheable and resolver in self._cached_bit_widths:
            return self._cached_bit_widths.pop(resolver)
        result = (self._calibrate_student(student), BitWidthSelection(student, resolver))
        self._cached_bit_widths = {resolver: result} if is_cacheable else {}
        return result

    def _create_pruner(self, student: Student, min_spec: QuantizationSpec | None = None) -> Pruner:
        """With `min_spec`, the pruner chooses formats too."""
        self._cached_pruners.clear()
        if min_spec:
            calibration, bit_widths = self._calibrate_bit_widths(student, self.formats.create_resolver(min_spec))
            pruner = Pruner(calibration, bit_widths.resolver.cost_model, bit_widths)
        else:
            pruner = Pruner(self._calibrate_student(student), self._cost_model)
        if student is self._teacher and not self.rank_errors:
            self.rank_errors = pruner.factorizer.rank_errors
        return pruner

    def _factorize_teacher(self, ranks: Mapping[int, int]) -> Student:
        targets = LayerTargets({self._teacher.model.layers[index].key: rank for index, rank in ranks.items()})
        return reconstruct_layers(self._retained_factorizer or self._create_factorizer(), targets)

    def _prune_by_fraction(self, student: Student, transform: PruneByFraction) -> Student | None:
        pruner = self._cached_pruners.get(student) or self._create_pruner(student)
        self._cached_pruners[student] = pruner
        allocation = pruner.allocate_sizes(transform.keep_ratio, transform.error_budget)
        if allocation:
            return pruner.apply_allocation(allocation)
        return pruner.remove_first_layer() if transform.may_remove_layer else None

    def _remove_layers(self, student: Student, depth: int, is_expired: Callable[[], bool]) -> Student | None:
        """Greedily remove the layer whose removal gives the lowest validation error. Return None on expiry."""
        while len(student.weights) > depth:
            pruner = self._create_pruner(student)
            if not pruner.removable_layers:
                break
            alternatives = (pruner.remove_layer(index) for index in pruner.removable_layers if not is_expired())
            best = min(alternatives, key=self._monitor.compute_error, default=None)
            if best is None:
                return None
            student = best
        return student

    def _prune_to_cost(self, student: Student, cost: float, rng: np.random.Generator) -> Student:
        keep_ratio = cost / self._cost_model.estimate_model_cost(student.model.layers)
        if keep_ratio >= 1:
            return student
        pruner = self._create_pruner(student)
        while allocation := pruner.allocate_sizes(keep_ratio, rng=rng):
            pruned = pruner.apply_allocation(allocation)
            min_multiplications = CONFIG.min_multiplication_ratio * keep_ratio * student.model.multiplications
            if keep_ratio > CONFIG.max_keep_ratio or pruned.model.multiplications >= min_multiplications:
                return pruned
            keep_ratio **= CONFIG.retry_exponent
        return student

    def _compress_to_cost(self, student: Student, cost: float, min_spec: QuantizationSpec) -> Student | None:
        pruner = self._cached_pruners.get(student) or self._create_pruner(student, min_spec)
        self._cached_pruners[student] = pruner
        allocation = pruner.allocate_sizes(cost / pruner.initial_cost)
        # A candidate that barely passes has no margin for storage formats that are added afterwards.
        return self.formats.fit_storage_formats(pruner.apply_allocation(allocation), min_spec) if allocation else None

    def _quantize_toward_budgets(self, fitter: BudgetFitter, *, counts_bytes: bool) -> Student:
        student = fitter.student
        resolver = self.formats.create_resolver(fitter.min_spec, counts_bytes=counts_bytes)

        def create_allocator() -> BitWidthAllocator:
            return BitWidthAllocator(*self._calibrate_bit_widths(student, resolver))

        return fitter.quantize_student(resolver, create_allocator)
