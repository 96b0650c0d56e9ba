"""Policies that add quantized copies of the original before a search, and of its candidates afterwards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from swishpress.execution.quantization import MatrixId
from swishpress.files import ModelFile
from swishpress.search.candidate import Candidate
from swishpress.search.policies.base import SearchPolicy, TrialGenerator
from swishpress.search.trial import AssignFormats, QuantizeTowardBudgets, TrialSpec
from swishpress.targets.quantization_spec import UNQUANTIZED, QuantizationSpec


@dataclass(frozen=True)
class QuantizationPolicyConfig:
    # Quantization gains at most these factors, so a candidate that is further from its target is skipped.
    max_speedup: float = 3
    max_size_reduction: float = 8
    # A matrix stays quantized only if that multiplies the latency by less than this.
    max_latency_ratio: float = 0.98


CONFIG = QuantizationPolicyConfig()


class QuantizeOriginal(SearchPolicy):
    """Add the unpruned model to `candidates`, in the first of `specs` that passes."""

    def __init__(self, candidates: Sequence[Candidate], specs: Sequence[QuantizationSpec]) -> None:
        super().__init__()
        self.candidates = list(candidates)
        self._specs = specs

    def _iter_stages(self) -> Iterator[list[TrialGenerator]]:
        yield [self._quantize_original()]

    def _quantize_original(self) -> TrialGenerator:
        for trial in list_uniform_trials(self._specs):
            candidate = yield trial
            if candidate:
                self.candidates.append(candidate)
                if candidate.passes:
                    return


def list_uniform_trials(specs: Sequence[QuantizationSpec]) -> list[TrialSpec]:
    """Return a trial for each format that quantizes the whole teacher, as a one-call quantizer does."""
    quantized_specs = [spec for spec in specs if spec != UNQUANTIZED]
    return [
        TrialSpec("quantize", None, quantization=spec, ignores_budget=spec == quantized_specs[0])
        for spec in quantized_specs
    ]


class QuantizeForLatency(SearchPolicy):
    """Greedily quantize one matrix at a time, keeping each change that passes and is faster.

    Args:
        list_formats: Returns the formats that may make each of a candidate's matrices faster, from the cheapest.
        measure_seconds: Returns the latency of each file, timed together.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        list_formats: Callable[[Candidate], Mapping[MatrixId, Sequence[QuantizationSpec]]],
        measure_seconds: Callable[[Sequence[ModelFile]], list[float]],
    ) -> None:
        super().__init__()
        self.candidates = list(candidates)
        self._list_formats = list_formats
        self._measure_seconds = measure_seconds

    def _iter_stages(self) -> Iterator[list[TrialGenerator]]:
        yield [self._quantize_candidates()]

    def _quantize_candidates(self) -> TrialGenerator:
        passing = [
            candidate for candidate in self.candidates if candidate.passes and candidate.quantization == UNQUANTIZED
        ]
        passing.sort(key=lambda candidate: candidate.cost)
        for candidate in passing:
            if candidate.cost <= CONFIG.max_speedup * passing[0].cost:
                yield from self._quantize_matrices(candidate, ignores_budget=candidate is passing[0])

    def _quantize_matrices(self, candidate: Candidate, *, ignores_budget: bool) -> TrialGenerator:
        fastest = candidate
        for matrix_id, specs in self._list_formats(candidate).items():
            for spec in specs:
                transform = AssignFormats({**fastest.student.formats, matrix_id: spec})
                trial = TrialSpec.from_parent(fastest, "quantize")
                child = yield replace(trial, transform=transform, ignores_budget=ignores_budget)
                if child and child.passes and self._is_faster(child, fastest):
                    self.candidates.append(child)
                    fastest = child
                    break

    def _is_faster(self, candidate: Candidate, reference: Candidate) -> bool:
        reference_seconds, seconds = self._measure_seconds([reference.file, candidate.file])
        return seconds < CONFIG.max_latency_ratio * reference_seconds


class QuantizeForSize(SearchPolicy):
    """Store each passing candidate that exceeds `max_bytes` in the most accurate formats that are small enough.

    If none passes, the one that came nearest is used. No format has fewer bits than `min_spec`.
    """

    def __init__(self, candidates: Sequence[Candidate], min_spec: QuantizationSpec, max_bytes: float) -> None:
        super().__init__()
        self.candidates = list(candidates)
        self._min_spec = min_spec
        self._max_bytes = max_bytes

    def _iter_stages(self) -> Iterator[list[TrialGenerator]]:
        yield [self._quantize_candidates()]

    def _quantize_candidates(self) -> TrialGenerator:
        parents = [candidate for candidate in self.candidates if candidate.passes]
        parents = parents or [min(self.candidates, key=lambda candidate: candidate.bound_ratio)]
        parents.sort(key=lambda candidate: len(candidate.file))
        for parent in parents:
            is_smallest = parent is parents[0]
            could_fit = len(parent.file) < CONFIG.max_size_reduction * self._max_bytes
            if len(parent.file) > self._max_bytes and (is_smallest or could_fit):
                yield from self._quantize_weights(parent, ignores_budget=is_smallest)

    def _quantize_weights(self, parent: Candidate, *, ignores_budget: bool) -> TrialGenerator:
        trial = replace(TrialSpec.from_parent(parent, "quantize"), transform=QuantizeTowardBudgets(counts_bytes=True))
        child = yield replace(trial, quantization=self._min_spec, ignores_budget=ignores_budget)
        if child:
            self.candidates.append(child)
