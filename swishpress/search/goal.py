"""What each value of the `goal` option optimizes, and the policies that it uses."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from swishpress.api.errors import Code, SwishpressError
from swishpress.api.report import Report
from swishpress.evaluation.selection import find_pareto_front
from swishpress.files import ModelFile
from swishpress.graph.analysis.embeddings import find_embedding_tables
from swishpress.graph.model import ModelGraph
from swishpress.methods.ranks import RankPlan
from swishpress.search.candidate import Candidate
from swishpress.search.constraints import ConstraintSet
from swishpress.search.executor import TrialExecutor
from swishpress.search.policies.base import SearchContext, SearchPolicy
from swishpress.search.policies.bisection import Bisection
from swishpress.search.policies.budget_constrained import BudgetConstrainedSearch, compute_quality_loss, list_min_specs
from swishpress.search.policies.fixed_rank import FixedRank, RankProblem, get_max_output_distance
from swishpress.search.policies.iterative_pruning import IterativePruning
from swishpress.search.policies.quantization import QuantizeForLatency, QuantizeForSize, QuantizeOriginal
from swishpress.targets.cost_model import CostModel
from swishpress.targets.latency import LATENCY_NOISE_RATIO
from swishpress.targets.quantization_spec import INT4_BLOCKWISE, UNQUANTIZED, QuantizationSpec
from swishpress.targets.target import ServingTarget


@dataclass(frozen=True)
class GoalConfig:
    # The fraction of the time budget that a search leaves for quantizing its candidates afterwards.
    quantization_budget_fraction: float = 0.04


CONFIG = GoalConfig()


@dataclass(frozen=True)
class Goal(ABC):
    """By default, a goal minimizes a cost among the models that are within the tolerance.

    Attributes:
        model: The original.
        original_file: The original as it was sent, against which latency is measured.
        quantizations: The formats that the target supports and the caller allows.
        vectors_per_row: Those of a served call.
        quantizes_tables: Whether embedding tables may have integer formats.
    """

    model: ModelGraph
    original_file: ModelFile
    constraints: ConstraintSet
    quantizations: Sequence[QuantizationSpec]
    vectors_per_row: int
    quantizes_tables: bool = field(default=True, kw_only=True)

    # If false, the budgets are the constraint, and the loss of quality is minimized.
    requires_tolerance: ClassVar[bool] = True
    # Whether one pruning or factorization step may be all that a large model needs.
    prunes_once: ClassVar[bool] = False

    @property
    def max_output_distance(self) -> float | None:
        """Set by a goal that only fine-tunes: a limit on the distance from the teacher, whatever the labels say."""
        return None

    @abstractmethod
    def create_cost_model(self) -> CostModel: ...

    def create_storage_cost_model(self) -> CostModel:
        """Model the file's size, with the formats that shrink it if it is limited."""
        specs = self.quantizations if "max_bytes" in self.constraints.budgets else []
        return self._target.create_byte_cost_model(self.model.multiplications, specs)

    def estimate_blockwise_gain(self) -> float:
        """Return the factor by which blockwise weights would lower the cost, or the limited size."""
        extended = replace(self, quantizations=[*self.quantizations, INT4_BLOCKWISE])
        tables = find_embedding_tables(self.model)

        def estimate_cost(cost_model: CostModel) -> float:
            table_cost = sum(cost_model.estimate_table_cost(table, 0) for table in tables)
            return float(cost_model.estimate_model_cost(self.model.layers) + table_cost)

        return max(
            estimate_cost(self.create_cost_model()) / estimate_cost(extended.create_cost_model()),
            estimate_cost(self.create_storage_cost_model()) / estimate_cost(extended.create_storage_cost_model()),
        )

    @abstractmethod
    def iter_policies(self, context: SearchContext, executor: TrialExecutor) -> Iterator[SearchPolicy]:
        """Yield the policies to run in turn. The last one's candidates are the search's result."""

    def compute_objectives(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        """Return the value to minimize, for each candidate that may be delivered."""
        return {candidate: candidate.cost for candidate in candidates}

    def list_alternatives(self, candidates: Sequence[Candidate], objectives: dict[Candidate, float]) -> list[Candidate]:
        """Return the candidates to offer in the report, from the largest down."""
        front = find_pareto_front(objectives, objectives.__getitem__, lambda candidate: candidate.bound_ratio)
        return list(front)[::-1]

    def require_gain(self, report: Report) -> None:
        """Raise `SwishpressError` if the result is no better than the original."""
        if report.multiplication_ratio <= 1:
            raise SwishpressError(Code.NO_GAIN, "No model with fewer multiplications was found. Keep the original.")

    @property
    def _target(self) -> ServingTarget:
        return self.constraints.workload.target

    def _create_latency_cost_model(self) -> CostModel:
        vector_count = self.constraints.workload.batch_size * self.vectors_per_row
        return self._target.create_latency_cost_model(vector_count, self.quantizations)

    def _create_pruning_policy(self, context: SearchContext, executor: TrialExecutor) -> SearchPolicy:
        quantizes_afterwards = executor.cost_model.has_formats or "max_bytes" in self.constraints.budgets
        deadline_fraction = 1 - CONFIG.quantization_budget_fraction if quantizes_afterwards else 1
        if not executor.plan.has_few_training_steps:
            return IterativePruning(context, deadline_fraction)
        formats = executor.builder.formats
        teacher = formats.create_resolver(UNQUANTIZED).assign_uniform_formats(executor.objective.teacher.network)
        return Bisection(context, deadline_fraction, executor.cost_model.specs, formats.estimate_cost(teacher))

    def _iter_size_policies(self, previous: SearchPolicy) -> Iterator[SearchPolicy]:
        if max_bytes := self.constraints.budgets.get("max_bytes"):
            yield QuantizeForSize(previous.candidates, self.create_storage_cost_model().specs[0], max_bytes)


@dataclass(frozen=True)
class RankGoal(Goal):
    """`rank`: factorize the hidden layers at `planned_ranks`."""

    planned_ranks: RankPlan
    tolerance: float
    may_raise_ranks: bool

    prunes_once = True

    @property
    def max_output_distance(self) -> float:
        return get_max_output_distance(self.tolerance)

    def create_cost_model(self) -> CostModel:
        return CostModel()

    def iter_policies(self, context: SearchContext, executor: TrialExecutor) -> Iterator[SearchPolicy]:
        problem = RankProblem(
            layers=self.model.layers,
            planned_ranks={index: rank for index, rank in enumerate(self.planned_ranks) if rank},
            tolerance=self.tolerance,
            may_raise_ranks=self.may_raise_ranks,
            can_confirm=executor.evaluator.can_confirm,
            compute_rank_errors=executor.builder.compute_rank_errors,
        )
        policy = FixedRank(context, problem)
        yield policy
        yield from self._iter_size_policies(policy)

    def compute_objectives(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        close = [candidate for candidate in candidates if candidate.validation.distance <= self.max_output_distance]
        return super().compute_objectives(close or candidates)

    def list_alternatives(self, candidates: Sequence[Candidate], objectives: dict[Candidate, float]) -> list[Candidate]:
        return list(candidates)


class SmallestGoal(Goal):
    """`smallest`: the fewest multiplications."""

    def create_cost_model(self) -> CostModel:
        return self._target.create_multiplication_cost_model(self.model.multiplications)

    def iter_policies(self, context: SearchContext, executor: TrialExecutor) -> Iterator[SearchPolicy]:
        policy = self._create_pruning_policy(context, executor)
        yield policy
        yield from self._iter_size_policies(policy)


class FastestGoal(Goal):
    """`fastest`: the lowest latency. A cost model guides the search, and measurements rank its candidates."""

    def create_cost_model(self) -> CostModel:
        return self._create_latency_cost_model()

    def iter_policies(self, context: SearchContext, executor: TrialExecutor) -> Iterator[SearchPolicy]:
        policy = self._create_pruning_policy(context, executor)
        specs = executor.cost_model.specs
        formats = executor.builder.formats
        # A bisection quantizes every trial itself.
        if isinstance(policy, Bisection) or not formats.list_faster_formats(executor.objective.teacher.network):
            yield policy
        else:
            # A checkpoint holds only the running policy's candidates, so a resumed search restores them first.
            if context.restored_trials:
                yield policy
            quantized_originals = QuantizeOriginal(policy.candidates, specs)
            yield quantized_originals
            if not context.restored_trials:
                yield policy
            policy = QuantizeForLatency(
                list(dict.fromkeys([*policy.candidates, *quantized_originals.candidates])),
                lambda candidate: formats.list_faster_formats(candidate.student),
                self.constraints.workload.measure_seconds,
            )
            yield policy
        yield from self._iter_size_policies(policy)

    def compute_objectives(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        files = [self.original_file, *(candidate.file for candidate in candidates)]
        original_seconds, *candidate_seconds = self.constraints.workload.measure_seconds(files)
        objectives = {
            candidate: seconds
            for candidate, seconds in zip(candidates, candidate_seconds, strict=True)
            if seconds * LATENCY_NOISE_RATIO < original_seconds
        }
        if not objectives:
            raise self._create_no_gain_error()
        return objectives

    def require_gain(self, report: Report) -> None:
        for latency in report.compressed.latency:
            if latency.batch_size == self.constraints.workload.batch_size and latency.verdict != "faster":
                raise self._create_no_gain_error()

    def _create_no_gain_error(self) -> SwishpressError:
        return SwishpressError(
            Code.NO_GAIN,
            "No model that was found is measurably faster than the original at batch "
            f"{self.constraints.workload.batch_size}. Keep the original.",
        )


class ClosestGoal(Goal):
    """`closest`: the least loss of quality within the budgets."""

    requires_tolerance = False
    prunes_once = True

    def create_cost_model(self) -> CostModel:
        """Model the budget that the original exceeds by the largest factor."""
        multiplications = self.model.multiplications
        ratios = self.constraints.compute_budget_ratios(self.original_file, multiplications)
        cost_models = {
            "max_latency_ms": self._create_latency_cost_model(),
            "max_bytes": self.create_storage_cost_model(),
            "max_multiplications": self._target.create_multiplication_cost_model(multiplications),
        }
        return cost_models[max(ratios, key=ratios.__getitem__)]

    def iter_policies(self, context: SearchContext, executor: TrialExecutor) -> Iterator[SearchPolicy]:
        formats = executor.builder.formats
        teacher = executor.objective.teacher.network
        min_specs = list_min_specs(formats.cost_model, formats.storage_cost_model)
        quantizes_first = False
        if formats.is_within_budgets(teacher):
            min_specs = [UNQUANTIZED, *min_specs]
        elif formats.cost_model.has_formats:
            quantizes_first = formats.is_within_budgets(formats.assign_cheapest_formats(teacher, min_specs[0]))
        # A file that is timed during another trial's training would seem slower than it is.
        if self.constraints.limits_latency:
            context = replace(context, max_concurrency=1)
        yield BudgetConstrainedSearch(context, self.constraints, min_specs, quantizes_first=quantizes_first)

    def compute_objectives(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        return {candidate: compute_quality_loss(candidate, self.constraints) for candidate in candidates}

    def list_alternatives(self, candidates: Sequence[Candidate], objectives: dict[Candidate, float]) -> list[Candidate]:
        feasible = [
            candidate
            for candidate in candidates
            if self.constraints.is_within_budgets(candidate.file, candidate.multiplications)
        ]
        return list(find_pareto_front(feasible, lambda candidate: candidate.cost, objectives.__getitem__))[::-1]

    def require_gain(self, report: Report) -> None:
        """An original that is within the budgets is a valid result."""
