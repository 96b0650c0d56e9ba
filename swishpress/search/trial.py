"""A trial as data: the model to start from, how to change its structure, and how to train and quantize it."""

from collections.abc import Mapping
from dataclasses import dataclass

from swishpress.api.report import Action, Hyperparameters
from swishpress.execution.quantization import Formats
from swishpress.execution.student import Student
from swishpress.methods.initialization import Architecture
from swishpress.methods.layer_shapes import LayerShapes
from swishpress.search.candidate import Candidate
from swishpress.search.checkpoint import CandidateCheckpoint
from swishpress.targets.quantization_spec import UNQUANTIZED, QuantizationSpec


@dataclass(frozen=True)
class Factorize:
    """Factorize layers of the teacher. `ranks` is by layer index."""

    ranks: Mapping[int, int]


@dataclass(frozen=True)
class PruneByFraction:
    """Keep `keep_ratio` of the cost, or less while the estimated error is under `error_budget` times the tolerance.

    With `may_remove_layer`, a whole layer is removed if no layer can be made smaller.
    """

    keep_ratio: float
    error_budget: float = 0
    may_remove_layer: bool = False


@dataclass(frozen=True)
class PruneToCost:
    """Remove layers down to `depth`, then prune to `cost` with a randomized allocation."""

    cost: float
    depth: int


@dataclass(frozen=True)
class PruneTowardBudgets:
    """Remove layers down to `depth`, then halve the cost, or prune less if that already meets the budgets."""

    depth: int
    is_randomized: bool


@dataclass(frozen=True)
class PruneToShapes:
    """Prune to `shapes`, with `width_factor` times their hidden widths and ranks."""

    shapes: LayerShapes
    width_factor: float


@dataclass(frozen=True)
class Initialize:
    """Start `replica_count` new students of each of `architectures`, widest first, and train them together.

    The best of each architecture becomes a candidate. They share the trial's `step_count` equally.
    """

    architectures: tuple[Architecture, ...]
    replica_count: int = 1


@dataclass(frozen=True)
class CompressToCost:
    """Reach `cost` by pruning and by quantization, whichever is estimated to lose less in each layer."""

    cost: float


@dataclass(frozen=True)
class QuantizeTowardBudgets:
    """Choose the most accurate formats that meet the budgets, or else the cheapest. Nothing is pruned.

    With `counts_bytes`, bytes are saved whatever the goal's cost model counts, and quantized matrices stay as they are.
    """

    counts_bytes: bool = False


@dataclass(frozen=True)
class AssignFormats:
    formats: Formats


@dataclass(frozen=True)
class Restore:
    """Validate a student from a checkpoint again."""

    student: Student
    checkpoint: CandidateCheckpoint


QuantizationTransform = CompressToCost | QuantizeTowardBudgets | AssignFormats
Transform = (
    Factorize
    | PruneByFraction
    | PruneToCost
    | PruneTowardBudgets
    | PruneToShapes
    | Initialize
    | Restore
    | QuantizationTransform
)


@dataclass(frozen=True, eq=False)
class TrialSpec:
    """Apply `transform` to `parent`, train for `step_count` steps, quantize, export, and validate.

    Attributes:
        action: The trial's name in the report. `refine` also selects Levenberg-Marquardt, where it is supported.
        parent: None stands for the teacher.
        transform: None keeps the parent's structure.
        multiplications: The expected size of the student, by which the scheduler estimates the trial's duration.
        quantization: The format with the fewest bits that a matrix may get. Unless `transform` chooses the formats,
            or keeps the parent's, each matrix gets its cheapest.
        ignores_budget: Whether to run it even when no time is left, because the job would have no result otherwise.
        is_draft: Whether to round the weights on only a few calibration rows, so that the candidate exists early.
    """

    action: Action
    parent: Candidate | None
    transform: Transform | None = None
    multiplications: float = 0
    hyperparameters: Hyperparameters | None = None
    step_count: int = 0
    quantization: QuantizationSpec = UNQUANTIZED
    ignores_budget: bool = False
    is_draft: bool = False

    @classmethod
    def from_parent(
        cls, parent: Candidate, action: Action, hyperparameters: Hyperparameters | None = None, step_count: int = 0
    ) -> "TrialSpec":
        """Return a trial that keeps the structure and the format of `parent`."""
        return cls(action, parent, None, parent.multiplications, hyperparameters, step_count, parent.quantization)
