"""The result of a trial: a student, its exported file, and its evaluation on the validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from swishpress.api.report import Hyperparameters, Tuning
from swishpress.evaluation.base_evaluator import EvaluationResult
from swishpress.evaluation.results import Evaluation
from swishpress.execution.student import Student
from swishpress.files import ModelFile
from swishpress.graph.layer import DenseLayer
from swishpress.targets.quantization_spec import QuantizationSpec


@dataclass(frozen=True)
class CandidateConfig:
    # The total over all candidates that a policy retains.
    max_retained_weight_count: int = 2**26
    # Eviction treats the most expensive candidate as if the next one cost this many times as much.
    last_cost_gap: float = 4


CONFIG = CandidateConfig()


@dataclass(frozen=True)
class ModelSummary:
    """What a policy knows about a model's size.

    Attributes:
        cost: In the units of the goal's `CostModel`.
        depth: The number of dense layers that may change.
        weight_count: The weights in those layers.
    """

    cost: float
    multiplications: int
    depth: int
    weight_count: int


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model that could be delivered.

    Attributes:
        student: The weights before quantization, from which later trials start.
        file: The export of `student` in its formats.
        quantization: The one of those formats that has the fewest bits.
        int8_layer_keys: The layers that `file` stores as integers.
        bound_ratio: The largest upper bound of a check on the validation rows, divided by that check's limit.
        hyperparameters: Those of the last training run in its lineage, or None if it was never trained.
        is_expensive: See `StudentProfile`.
        supports_second_order: Whether a `refine` trial would train it with Levenberg-Marquardt.
        trial_index: Its position in the log of trials.
    """

    student: Student
    summary: ModelSummary
    file: ModelFile
    quantization: QuantizationSpec
    int8_layer_keys: frozenset[str]
    validation_result: EvaluationResult
    bound_ratio: float
    tuning: Tuning
    hyperparameters: Hyperparameters | None
    is_expensive: bool = False
    supports_second_order: bool = False
    trial_index: int = -1

    @property
    def cost(self) -> float:
        return self.summary.cost

    @property
    def multiplications(self) -> int:
        return self.summary.multiplications

    @property
    def depth(self) -> int:
        return self.summary.depth

    @property
    def validation(self) -> Evaluation:
        return self.validation_result.evaluation

    @property
    def passes(self) -> bool:
        """Whether it is within every limit on the validation rows."""
        return self.bound_ratio <= 1

    @cached_property
    def _layers_by_key(self) -> dict[str, DenseLayer]:
        return {layer.key: layer for layer in self.student.model.layers}

    def find_layer(self, original_layer: DenseLayer) -> DenseLayer | None:
        """Return what `original_layer` has become, or None if it was removed."""
        return original_layer if original_layer.fixed else self._layers_by_key.get(original_layer.key)


def evict_candidates(candidates: Sequence[Candidate], best: Candidate | None) -> list[Candidate]:
    """Drop the candidates whose neighbors are closest in cost, until the rest fit in memory.

    `best` and at least one other are retained, in their original order.
    """
    retained = sorted(candidates, key=lambda candidate: candidate.cost)
    while len(retained) > 2 and _count_weights(retained) > CONFIG.max_retained_weight_count:
        costs = [candidate.cost for candidate in retained]
        padded_costs = [costs[0] ** 2 / costs[1], *costs, CONFIG.last_cost_gap * costs[-1]]
        gaps = {
            candidate: padded_costs[index + 2] / padded_costs[index]
            for index, candidate in enumerate(retained)
            if candidate is not best
        }
        retained.remove(min(gaps, key=gaps.__getitem__))
    return [candidate for candidate in candidates if candidate in retained]


def _count_weights(candidates: Sequence[Candidate]) -> int:
    return sum(candidate.summary.weight_count for candidate in candidates)
