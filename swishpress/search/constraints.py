"""What a result must satisfy besides its checks: the budgets of bytes, multiplications and latency, and `accept`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from swishpress.api.errors import Code, SwishpressError
from swishpress.api.report import Latency
from swishpress.files import ModelFile
from swishpress.graph.signature import Inputs, Signature
from swishpress.search.candidate import Candidate
from swishpress.targets.latency import LATENCY_NOISE_RATIO
from swishpress.targets.target import ServingTarget

AcceptCallback = Callable[[bytes], object]
# The original's latency and a candidate's, measured together.
LatencyPair = tuple[Latency, Latency]
# A candidate with a lower `Evaluation.margin` misses a limit by more than the half-width of its confidence interval,
# and will not pass on the test rows.
_MIN_MARGIN = -1


@dataclass(frozen=True)
class ServingWorkload:
    """The call that is timed: `batch_size` of the `rows`, on `target`."""

    target: ServingTarget
    signature: Signature
    rows: Inputs
    batch_size: int

    def measure_seconds(self, files: Sequence[ModelFile]) -> list[float]:
        return self.target.measure_latency(files, self.signature, self.rows, self.batch_size)

    def compare_latency(self, original: ModelFile, file: ModelFile) -> LatencyPair:
        before, after = self.target.compare_latency(original, file, self.signature, self.rows, [self.batch_size])
        return before[0], after[0]


class ConstraintSet:
    """`budgets` maps `max_bytes`, `max_multiplications` and `max_latency_ms` to their values, where they are set.

    Timings and the results of `accept` are cached by the file's hash, so that no file is kept alive.
    """

    def __init__(self, budgets: Mapping[str, float], workload: ServingWorkload, accept: AcceptCallback | None) -> None:
        self.budgets = budgets
        self.workload = workload
        self._accept = accept
        self._acceptance: dict[str, bool] = {}
        self._latencies_ms: dict[str, float] = {}

    @property
    def limits_latency(self) -> bool:
        return "max_latency_ms" in self.budgets

    def is_accepted(self, file: ModelFile) -> bool:
        """Call this only on the job's own thread, since the caller's function may not be thread-safe."""
        if self._accept is None:
            return True
        if file.sha256 not in self._acceptance:
            self._acceptance[file.sha256] = bool(self._accept(bytes(file)))
        return self._acceptance[file.sha256]

    def compute_budget_ratios(self, file: ModelFile, multiplications: int) -> dict[str, float]:
        """Return the fraction of each budget that the model uses."""
        usage = self._measure_usage(file, multiplications)
        return {name: usage[name] / budget for name, budget in self.budgets.items()}

    def is_within_budgets(self, file: ModelFile, multiplications: int) -> bool:
        return all(ratio <= 1 for ratio in self.compute_budget_ratios(file, multiplications).values())

    def filter_candidates(
        self, candidates: Collection[Candidate], original: ModelFile, *, requires_tolerance: bool
    ) -> tuple[list[Candidate], dict[Candidate, LatencyPair]]:
        """Return the candidates that satisfy every constraint, and the latencies that decided it, for the report.

        Raises `SwishpressError` if none is left, or with `requires_tolerance` only ones that are far from passing.
        """
        self._measure_latencies([candidate.file for candidate in candidates])
        feasible = [
            candidate for candidate in candidates if self.is_within_budgets(candidate.file, candidate.multiplications)
        ]
        latencies: dict[Candidate, LatencyPair] = {}
        if self.limits_latency:
            for candidate in feasible:
                latencies[candidate] = self.workload.compare_latency(original, candidate.file)
                self._latencies_ms[candidate.file.sha256] = latencies[candidate][1].median_ms
            max_latency_ms = self.budgets["max_latency_ms"]
            feasible = [candidate for candidate in feasible if latencies[candidate][1].median_ms <= max_latency_ms]

        passing = [candidate for candidate in candidates if requires_tolerance and candidate.passes]
        may_pass = any(candidate.passes or candidate.validation.margin > _MIN_MARGIN for candidate in feasible)
        if not feasible or (passing and not may_pass):
            subject = "No model that is good enough" if passing else "No model"
            remedy = ", or set goal=closest for the best model within it" if requires_tolerance else ""
            excess = self._describe_excess(passing or candidates)
            raise SwishpressError(Code.NO_GAIN, f"{subject} {excess} Raise the budget{remedy}.")

        accepted = [candidate for candidate in feasible if self.is_accepted(candidate.file)]
        if not accepted:
            raise SwishpressError(
                Code.TOLERANCE_NOT_MET,
                f"accept did not return true for any of the best {len(feasible)} candidate(s). Check that it accepts "
                "the original, and send rows that cover the inputs of its test, disturbances included.",
            )
        return accepted, latencies

    def _measure_latencies(self, files: Sequence[ModelFile]) -> None:
        if not self.limits_latency:
            return
        new_files = [file for file in files if file.sha256 not in self._latencies_ms]
        if new_files:
            for file, seconds in zip(new_files, self.workload.measure_seconds(new_files), strict=True):
                self._latencies_ms[file.sha256] = 1000 * seconds

    def _measure_usage(self, file: ModelFile, multiplications: int) -> dict[str, float]:
        usage: dict[str, float] = {"max_bytes": len(file), "max_multiplications": multiplications}
        if self.limits_latency:
            self._measure_latencies([file])
            # The margin allows for noise in the final measurement.
            usage["max_latency_ms"] = LATENCY_NOISE_RATIO * self._latencies_ms[file.sha256]
        return usage

    def _describe_excess(self, candidates: Collection[Candidate]) -> str:
        def compute_max_ratio(candidate: Candidate) -> float:
            return max(self.compute_budget_ratios(candidate.file, candidate.multiplications).values())

        nearest = min(candidates, key=compute_max_ratio)
        usage = self._measure_usage(nearest.file, nearest.multiplications)
        exceeded = [name for name, budget in self.budgets.items() if usage[name] > budget]
        budgets = " and ".join(f"{name}={self.budgets[name]:.15g}" for name in exceeded)
        reached = " and ".join(
            f"{usage[name]:.3g} ms" if name == "max_latency_ms" else f"{usage[name]} {name.removeprefix('max_')}"
            for name in exceeded
        )
        return f"meets {budgets}. The least that was reached is {reached}."
