"""The interfaces that a task provides to evaluation and to training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swishpress.api.check_id import CheckId
from swishpress.execution.runner import Outputs
from swishpress.graph.signature import Array
from swishpress.tasks.metric import Metric

# Agreement on a few rows confirms nothing, so a row outside the sample counts as at least half a misclassification.
UNSEEN_ERROR_PSEUDOCOUNT = 0.5


@dataclass(frozen=True)
class FidelityConfig:
    """Limits of the checks that compare a candidate with the baseline, regardless of its score against the labels."""

    # An input's effect may change by this times sqrt(tolerance), relative to its size.
    effect_factor: float = 2.0
    # The mean output may move by this times sqrt(tolerance), in standard deviations of the baseline's residuals.
    bias_factor: float = 0.25
    # The fraction of labels below a biased output may change by this times the tolerance.
    coverage_factor: float = 1.5
    # At a coverage of q, that limit is multiplied by min(1, this * sqrt(q (1 - q))), for an extreme quantile.
    coverage_tail_factor: float = 3
    # A tail counts as at least this many rows, since a smaller one cannot be measured.
    min_tail_row_count: int = 40
    # A baseline is biased if its mean residual exceeds this many standard deviations of the residuals.
    min_label_bias: float = 0.1
    # The quality floor: the fraction of the baseline's advantage over a constant prediction that may be lost.
    max_advantage_loss: float = 0.5


FIDELITY = FidelityConfig()

# Maps sum(loss_delta) / sum(denominator) to the change in a metric's own units.
MetricTransform = Callable[[Array], Array]
# Maps each head's name to its values, as [rows, width].
HeadTensors = Mapping[str, Tensor]
# The option that sets the limits of a `RowScores`, and the id of its first check.
ScoresKey = tuple[str, CheckId]


def to_difference(ratio: Array) -> Array:
    """The identity transform, for a metric that is a mean over rows."""
    return ratio


def to_rms(ratio: Array) -> Array:
    """Convert a mean square to an RMS."""
    return np.asarray(np.sqrt(np.maximum(ratio, 0)))


def to_relative_rmse_change(ratio: Array) -> Array:
    """Convert the relative increase of a mean square to that of its square root."""
    return to_rms(1 + ratio) - 1


@dataclass(frozen=True)
class RowScores:
    """Each row's contribution to several checks of one metric. Per-row arrays are [rows, checks].

    A check's value is `transform(sum(loss_delta) / sum(denominator))`.

    Attributes:
        baseline_deviation: The increase in loss with the baseline's outputs as the targets. It needs no labels, and
            gives no credit for fitting them.
        loss_delta: The increase in loss against the labels. If None, `baseline_deviation` is used.
        denominator: About 1 on average. If None, exactly 1.
        min_unseen_loss: The smallest `loss_delta` to assume for a row outside the sample.
        is_sliced: Whether the checks are repeated on each automatic slice.
        baseline_loss: The baseline's relative loss. A slice where it is above average has a higher limit.
        probabilities: The baseline's and the candidate's, as [rows, classes], for the threshold check.
        extra_margin: Added to the upper bound, for uncertainty that the variance between rows does not show.
        option: The name of the option that sets `limits`.
        limit_exponent: `limits` is proportional to the option's value to this power.
        constant_loss: The mean `baseline_deviation` of the best constant prediction, for the quality floor. It is
            infinite for an output that has no advantage to lose.
    """

    check_ids: list[Any]  # CheckId; bench/bounds.py passes a string.
    limits: Array | float
    transform: MetricTransform
    baseline_deviation: Array
    loss_delta: Array | None = None
    denominator: Array | None = None
    min_unseen_loss: Array | float = 0.0
    is_sliced: bool = False
    baseline_loss: Array | None = None
    probabilities: tuple[Array, Array] | None = None
    extra_margin: Array | float = 0.0
    option: str = "tolerance"
    limit_exponent: float = 1.0
    constant_loss: Array | None = None

    @property
    def key(self) -> ScoresKey:
        return self.option, self.check_ids[0]

    @property
    def effective_loss_delta(self) -> Array:
        return self.baseline_deviation if self.loss_delta is None else self.loss_delta


# Scores a candidate's outputs against the baseline's, on the same rows.
Scorer = Callable[[Outputs], list[RowScores]]


@dataclass(frozen=True)
class LabelMismatch:
    """Records that a candidate's error on the labels was over 10% lower than the baseline's.

    Attributes:
        strictness: The factor by which the baseline's error, and so every limit, may be inflated.
        suggests_mismatch: False if the baseline fits the labels well nonetheless, or its bias explains the difference.
        is_biased: The baseline does not aim at the labels' mean, as with class weights or a quantile loss.
        evidence: A sentence on what points to a mismatch.
    """

    strictness: float
    suggests_mismatch: bool
    is_biased: bool = False
    evidence: str | None = None


class Task(ABC):
    """A source of checks and metrics. In every method, `rows` are dataset indices, or None for synthetic rows.

    Attributes:
        bounded_metrics: The metrics that the scorer always checks. A user may limit these, and any that `find_metric`
            returns.
        default_metrics: The metrics that a report always shows.
    """

    bounded_metrics: tuple[CheckId, ...] = ()
    default_metrics: tuple[CheckId, ...] = ()

    @abstractmethod
    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        """`is_full_split` is true for a whole sample on which bounds are computed, and false for a batch of rows."""

    def compute_quality(self, outputs: Outputs, rows: Array) -> dict[str, float]:
        """Return the values of the bounded metrics against the labels, by formatted check id."""
        return {}

    def find_metric(self, metric_id: CheckId) -> Metric | None:
        return None

    def find_coverage_gaps(self, rows: Array) -> list[str]:
        """Return the reasons why `rows` cannot confirm a candidate, however narrow its confidence intervals are."""
        return []


@dataclass(frozen=True)
class ColumnSelector:
    """Concatenates `heads`, selects the columns `indices` (all, if None), and applies `transform`."""

    heads: tuple[str, ...]
    indices: Array | None = None
    transform: Callable[[Tensor], Tensor] | None = None

    def select_from(self, heads: HeadTensors) -> Tensor:
        tensors = [heads[name] for name in self.heads]
        values = torch.cat(tensors, 1) if len(tensors) > 1 else tensors[0]
        if self.indices is not None:
            values = values[:, self.indices]
        return self.transform(values) if self.transform else values

    def to_tensor(self, outputs: Outputs) -> Tensor:
        return self.select_from({name: torch.tensor(outputs[name], dtype=torch.float64) for name in self.heads})

    def to_array(self, outputs: Outputs) -> Array:
        return self.to_tensor(outputs).numpy()


class TrainableTask(Task):
    """A task with a training loss, scaled to be about 1 for a student that is at the tolerance.

    `label_fraction`, from 0 to 1, is the extent to which labels are used. The targets move from the teacher's outputs
    toward the labels by `label_weight * label_fraction`.
    """

    columns: ColumnSelector
    is_least_squares: bool

    @abstractmethod
    def build_targets(self, teacher_heads: HeadTensors, rows: Array, label_fraction: float) -> list[Tensor]:
        """Return the `targets` of `compute_loss`. `teacher_heads` holds the dataset's `rows`, then synthetic rows."""

    @abstractmethod
    def compute_loss(
        self, heads: HeadTensors, targets: list[Tensor], label_fraction: float, label_weight: float
    ) -> Tensor: ...

    @abstractmethod
    def scale_outputs(self, heads: HeadTensors, label_fraction: float) -> Tensor:
        """Scale the outputs so that the sum of a row's squared changes is its loss, to second order."""


class SupervisedTask(TrainableTask):
    """A task with labels. `is_biased` is true if the baseline's mean differs from theirs, as for a quantile model."""

    is_biased = False

    @abstractmethod
    def check_chance_level(self, outputs: Outputs, rows: Array) -> str | None:
        """Return a description of the evidence if `outputs` predict the labels no better than chance."""

    @abstractmethod
    def compute_row_errors(self, outputs: Outputs, rows: Array) -> Array:
        """Return each row's error, for comparing candidate architectures of a weights-only file."""

    @abstractmethod
    def detect_label_mismatch(
        self, baseline_outputs: Outputs, outputs: Outputs, rows: Array
    ) -> LabelMismatch | None: ...


class RowPrediction(SupervisedTask):
    """A task with labels for each row, as opposed to each token. The attributes have an entry for each prediction.

    Attributes:
        is_informative: Whether the baseline has an advantage over a constant.
        detectable_effects: The smallest mean effect of an input that stands out from the noise in numeric labels. For
            classes, infinity.
    """

    is_informative: Array
    detectable_effects: Array

    @abstractmethod
    def compute_predictions(self, heads: HeadTensors) -> Tensor:
        """Return [rows, predictions]: the numbers or probabilities that the labels are compared with."""

    @abstractmethod
    def standardize_predictions(self, outputs: Outputs) -> Array:
        """Return the predictions, in units in which their squared errors may be summed."""

    @abstractmethod
    def standardize_labels(self, rows: Array) -> Array:
        """Return the labels in the shape and the units of `standardize_predictions`."""


def build_check_ids(metric: str, subjects: Sequence[str], total_count: int, head: str | None = None) -> list[CheckId]:
    """Return a check id for each of `subjects`, which are among `total_count` columns.

    The subject is omitted if `total_count` is 1. `head` is prepended to it, to distinguish the checks of two outputs
    that predict the same labels.
    """
    if total_count == 1:
        return [CheckId(metric, head) for _ in subjects]
    return [CheckId(metric, subject if head is None else f"{head}:{subject}") for subject in subjects]
