"""Next-token prediction: a language model's logits are scored on the input rows' own tokens."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from swishpress.api.check_id import CheckId
from swishpress.execution.runner import Outputs
from swishpress.graph.sequences import SequenceLayout, format_distributions_name, format_totals_name
from swishpress.graph.signature import Array
from swishpress.tasks.metric import Metric, MetricFormula
from swishpress.tasks.task import (
    ColumnSelector,
    HeadTensors,
    LabelMismatch,
    RowScores,
    Scorer,
    SupervisedTask,
    to_difference,
)


@dataclass(frozen=True)
class NextTokenConfig:
    # A student can lower its perplexity by adapting to the dataset's style, which hides its distance from the
    # baseline. So the KL divergence is limited too, to this multiple of the allowed increase in log-perplexity.
    divergence_factor: float = 2
    # Scales `label_weight`, because a single token is a noisier label than a class.
    label_weight_factor: float = 0.15
    # The smallest advantage over a unigram model that the quality floor assumes, in nats per token. The baseline may
    # have none on this dataset.
    min_advantage: float = 1.0


CONFIG = NextTokenConfig()

# Prevents overflow in exp().
_MAX_LOG_PERPLEXITY = 60


def _to_relative_perplexity_change(log_loss_change: Array) -> Array:
    return np.asarray(np.expm1(np.minimum(log_loss_change, _MAX_LOG_PERPLEXITY)))


class NextToken(SupervisedTask):
    """`tokens` covers every dataset row. `sample` holds the baseline's outputs on some of them.

    The runner reduces the logits to two heads: log-probabilities as [rows, positions, vocabulary] for training, and
    totals as [rows, 3] for evaluation: the log loss, the divergence from the baseline, and the token count.
    """

    is_least_squares = False

    def __init__(self, sequences: SequenceLayout, tokens: Array, sample: Outputs, tolerance: float) -> None:
        logits_name = str(sequences.logits_output)
        self.columns = ColumnSelector((format_distributions_name(logits_name),))
        self._totals_name = format_totals_name(logits_name)
        self._tokens = tokens
        self._tolerance = tolerance
        self._allowed_log_loss_change = math.log1p(tolerance)
        self._mean_token_count = max(1.0, float(sample[self._totals_name][:, 2].mean()))
        token_counts = np.unique(tokens, return_counts=True)[1]
        self._unigram_entropy = float(special.entr(token_counts / tokens.size).sum())

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        baseline_totals = baseline_outputs[self._totals_name] / self._mean_token_count
        relative_lengths = baseline_totals[:, 2:].clip(1e-9)
        unigram_loss = self._unigram_entropy * relative_lengths.mean(0)
        advantage = (unigram_loss - baseline_totals[:, 0].mean()).clip(CONFIG.min_advantage)

        def score_outputs(outputs: Outputs) -> list[RowScores]:
            totals = outputs[self._totals_name] / self._mean_token_count
            log_loss_delta, divergence, _ = np.hsplit(totals - baseline_totals, 3)
            perplexity_scores = RowScores(
                [CheckId("perplexity")],
                self._tolerance,
                _to_relative_perplexity_change,
                divergence,
                loss_delta=None if rows is None else log_loss_delta,
                denominator=relative_lengths,
                is_sliced=True,
                baseline_loss=relative_lengths,
            )
            divergence_scores = RowScores(
                [CheckId("divergence")],
                CONFIG.divergence_factor * self._allowed_log_loss_change,
                to_difference,
                divergence,
                denominator=relative_lengths,
                constant_loss=advantage,
            )
            return [perplexity_scores, divergence_scores]

        return score_outputs

    def _compute_row_log_losses(self, outputs: Outputs) -> Array:
        """Return [rows, 1], scaled so that the mean over rows is the log loss per token."""
        totals = outputs[self._totals_name]
        return np.asarray(totals[:, :1] / max(totals[:, 2].mean(), 1e-9))

    def compute_quality(self, outputs: Outputs, rows: Array) -> dict[str, float]:
        log_loss = self.compute_row_errors(outputs, rows).mean(keepdims=True)
        return {"perplexity": 1 + _to_relative_perplexity_change(log_loss).item(), "log_loss": log_loss.item()}

    def find_metric(self, metric_id: CheckId) -> Metric | None:
        if metric_id.metric != "log_loss":
            return None
        return Metric(metric_id, [metric_id], MetricFormula(lambda losses, _: losses), self._compute_row_log_losses)

    def build_targets(self, teacher_heads: HeadTensors, rows: Array, label_fraction: float) -> list[Tensor]:
        log_probabilities = teacher_heads[self.columns.heads[0]]
        _, position_count, vocabulary_size = log_probabilities.shape
        # At a padding position, all log-probabilities are 0.
        token_mask = (log_probabilities.detach().amin(2, keepdim=True) < 0).to(log_probabilities)
        labels = torch.from_numpy(self._tokens[rows, 1 : position_count + 1, None].astype(np.int64))
        # The synthetic rows come last, and have no labels.
        next_tokens = log_probabilities.new_zeros(token_mask.shape, dtype=torch.int64)
        next_tokens[: len(rows)] = labels.clamp(0, vocabulary_size - 1)
        label_mask = torch.zeros_like(token_mask)
        label_mask[: len(rows)] = token_mask[: len(rows)]
        return [log_probabilities.exp().mul_(token_mask), next_tokens, label_mask]

    def compute_loss(
        self, heads: HeadTensors, targets: list[Tensor], label_fraction: float, label_weight: float
    ) -> Tensor:
        log_probabilities = heads[self.columns.heads[0]]
        teacher_probabilities, next_tokens, label_mask = targets
        teacher_term = torch.linalg.vecdot(log_probabilities, teacher_probabilities)[..., None]
        label_weights = CONFIG.label_weight_factor * label_weight * label_fraction * label_mask
        log_likelihood = torch.lerp(teacher_term, log_probabilities.gather(2, next_tokens), label_weights).sum()
        return log_likelihood / (-len(log_probabilities) * self._mean_token_count * self._allowed_log_loss_change)

    def scale_outputs(self, heads: HeadTensors, label_fraction: float) -> Tensor:
        log_probabilities = heads[self.columns.heads[0]]
        unit = math.sqrt(2 * self._allowed_log_loss_change * self._mean_token_count)
        return (log_probabilities * (log_probabilities.detach() / 2).exp_().div_(unit)).flatten(1)

    def check_chance_level(self, outputs: Outputs, rows: Array) -> str | None:
        """Never fails: the divergence check applies however poorly the baseline predicts these rows."""
        return None

    def compute_row_errors(self, outputs: Outputs, rows: Array) -> Array:
        return self._compute_row_log_losses(outputs)[:, 0]

    def detect_label_mismatch(self, baseline_outputs: Outputs, outputs: Outputs, rows: Array) -> LabelMismatch | None:
        """The labels are the input tokens, so they cannot belong to another model."""
        return None
