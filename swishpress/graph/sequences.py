"""Token sequences: their padding, and the reduction of outputs that have a vector per token.

Such an output can be far larger than the model, so it is reduced after each call. Hidden states are reduced to evenly
spaced tokens, including the first and the last, and to the mean over all tokens. A language model's logits are reduced
to sums of log-probabilities. Class scores that have a label for each token are kept whole.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# Irrational steps of a low-discrepancy sequence: the reciprocals of the golden ratio and of the plastic number.
_TOKEN_OFFSET_STEP = 0.6180339887
_POSITION_OFFSET_STEP = 0.7548776662


@dataclass(frozen=True)
class SequenceConfig:
    # Tokens sampled from the baseline's distribution at each position, to estimate the KL divergence from it.
    draws_per_position: int = 32
    # Log-probabilities are clamped to this, so that a masked logit does not make a sum infinite.
    min_log_probability: float = -1e4


CONFIG = SequenceConfig()


def format_mean_name(name: str) -> str:
    """Name the mean of the output `name` over each row's tokens."""
    return f"{name} (mean)"


def format_totals_name(name: str) -> str:
    """Name three sums per row: the negative log-likelihoods of the next and of the sampled tokens, and their count."""
    return f"{name} (totals)"


def format_draws_name(name: str) -> str:
    """Name the tokens that were sampled from the baseline's distributions."""
    return f"{name} (draws)"


def format_distributions_name(name: str) -> str:
    """Name the log-probabilities that only training uses: [rows, positions, vocabulary], with zeros at the padding."""
    return f"{name} (distributions)"


def format_tokens_name(name: str) -> str:
    """Name the output `name` at every position: [rows, positions * width], with zeros at the padding."""
    return f"{name} (tokens)"


def merge_attention_heads(cache: Any) -> Any:
    """Convert an array or tensor from [rows, heads, tokens, width] to [rows, tokens, heads * width]."""
    return cache.swapaxes(1, 2).reshape(cache.shape[0], cache.shape[2], -1)


@dataclass(frozen=True)
class SequenceLayout:
    """Which inputs and outputs of a model have a token axis.

    Attributes:
        token_input: The input that holds the token ids.
        mask_input: The input that equals `padding_value` at the positions without a token.
        length: The number of positions in a row, including padding.
        structure_inputs: The inputs that describe the positions: the mask, position ids and token types.
        trimmed_inputs: The inputs that are truncated to the longest row of each call.
        sampled_token_counts: For each output with a vector per token, the number of tokens to keep.
        pooled_outputs: Those of them whose mean over the tokens is also kept.
        logits_output: The next-token logits of a language model.
        tagged_output: The class scores that the dataset has a label for at each token.
    """

    token_input: str | None = None
    mask_input: str | None = None
    padding_value: int = 0
    length: int = 0
    structure_inputs: tuple[str, ...] = ()
    trimmed_inputs: tuple[str, ...] = ()
    sampled_token_counts: Mapping[str, int] = field(default_factory=dict)
    pooled_outputs: tuple[str, ...] = ()
    logits_output: str | None = None
    tagged_output: str | None = None

    @property
    def required_inputs(self) -> list[str]:
        """The inputs that `reduce_output` and `score_logits` read."""
        names = [self.mask_input, self.token_input] if self.logits_output else [self.mask_input]
        return [name for name in names if name]

    @property
    def auxiliary_names(self) -> tuple[str, ...]:
        """The reduced outputs that only their own task reads."""
        if self.tagged_output:
            return (format_tokens_name(self.tagged_output),)
        if not self.logits_output:
            return ()
        return format_totals_name(self.logits_output), format_draws_name(self.logits_output)

    def list_reduced_names(self, name: str) -> list[str]:
        """Return the names of the tensors that `reduce_output` returns for the output `name`."""
        names = [name]
        if name in self.pooled_outputs:
            names.append(format_mean_name(name))
        if name == self.logits_output:
            names.append(format_distributions_name(name))
        if name == self.tagged_output:
            names.append(format_tokens_name(name))
        return names

    def compute_row_lengths(self, inputs: Mapping[str, Any]) -> Any:
        """Return the length of each row without its trailing padding."""
        is_token = inputs[str(self.mask_input)] != self.padding_value
        return self.length - is_token[:, ::-1].argmax(1)

    def get_token_mask(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        """Return a [rows, positions] mask that is false at the padding, or None if there is no `mask_input`."""
        if self.mask_input is None:
            return None
        return (inputs[self.mask_input] != self.padding_value).flatten(0, -2)

    def reduce_output(self, name: str, value: Tensor, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Reduce `value`, which has its rows on axis 0, to the tensors that `list_reduced_names` names.

        Each has the shape [rows, width], except for a language model's distributions.
        """
        if name not in self.sampled_token_counts:
            return [value.reshape(len(value), -1)]
        sample_count = self.sampled_token_counts[name]
        value = merge_attention_heads(value) if value.ndim == 4 else value.reshape(*value.shape[:2], -1)
        if name == self.logits_output:
            log_probabilities, next_tokens, mask = self._compute_predictions(value, inputs)
            return [_sample_tokens(log_probabilities.gather(2, next_tokens), mask, sample_count), log_probabilities]
        mask = self._get_output_mask(value, inputs)
        if name == self.tagged_output:
            tokens = torch.nn.functional.pad(value.where(mask[..., None], 0), (0, 0, 0, self.length - value.shape[1]))
            return [_sample_tokens(value, mask, sample_count), tokens.flatten(1)]
        if name not in self.pooled_outputs:
            return [_sample_tokens(value, mask, sample_count)]
        mean = value.where(mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        return [_sample_tokens(value, mask, sample_count), mean]

    def score_logits(self, logits: Tensor, inputs: Mapping[str, Tensor], draws: Tensor | None) -> dict[str, Tensor]:
        """Reduce `logits` for evaluation. `draws` are the baseline's tokens, or None if `logits` are the baseline's."""
        name = str(self.logits_output)
        log_probabilities, next_tokens, mask = self._compute_predictions(logits, inputs)
        row_count, position_count, _ = log_probabilities.shape
        if draws is None:
            draws = self._draw_tokens(log_probabilities, next_tokens)
        drawn_tokens = draws.view(row_count, -1, CONFIG.draws_per_position)[:, :position_count].long()
        next_scores = log_probabilities.gather(2, next_tokens)
        drawn_scores = log_probabilities.gather(2, drawn_tokens)
        totals = [-next_scores.double().sum((1, 2)), -drawn_scores.double().mean(2).sum(1), mask.sum(1)]
        return {
            name: _sample_tokens(next_scores, mask, self.sampled_token_counts[name]),
            format_totals_name(name): torch.stack(totals, 1),
            format_draws_name(name): draws,
        }

    def _draw_tokens(self, log_probabilities: Tensor, next_tokens: Tensor) -> Tensor:
        """Draw tokens at each position by systematic sampling, and return them as [rows, length * draws]."""
        _, position_count, vocabulary_size = log_probabilities.shape
        draw_count = CONFIG.draws_per_position
        # An offset depends only on the token and its position, so a row gets the same draws in any batch.
        positions = torch.arange(position_count, device=next_tokens.device)[:, None]
        offsets = (next_tokens * _TOKEN_OFFSET_STEP + positions * _POSITION_OFFSET_STEP) % 1
        cumulative = log_probabilities.exp().cumsum_(2)
        quantiles = (torch.arange(draw_count, device=offsets.device) + offsets) / draw_count * cumulative[..., -1:]
        tokens = torch.searchsorted(cumulative, quantiles.to(cumulative), right=True).clamp(max=vocabulary_size - 1)
        return torch.nn.functional.pad(tokens, (0, 0, 0, self.length - position_count)).flatten(1).int()

    def _get_output_mask(self, value: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the token mask if it matches the first two axes of `value`, and otherwise a mask that is all true."""
        mask = self.get_token_mask(inputs)
        if mask is not None and mask.shape == value.shape[:2]:
            return mask
        return value.new_ones(value.shape[:2], dtype=torch.bool)

    def _compute_predictions(self, logits: Tensor, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log-probabilities, the next tokens and a mask, for every position but the last.

        The mask is true where neither the position nor its successor is padding.
        """
        token_mask = self._get_output_mask(logits, inputs)
        mask = token_mask[:, :-1] & token_mask[:, 1:]
        log_probabilities = logits[:, :-1].float().log_softmax(2).clamp(min=CONFIG.min_log_probability)
        tokens = inputs[str(self.token_input)].flatten(0, -2)
        next_tokens = tokens[:, 1:, None].long().clamp(0, logits.shape[2] - 1)
        return log_probabilities.where(mask[..., None], 0), next_tokens, mask


def _sample_tokens(values: Tensor, mask: Tensor, count: int) -> Tensor:
    """Select `count` evenly spaced unmasked tokens, as [rows, count * width]. A shorter row repeats some."""
    last_ranks = (mask.sum(1, keepdim=True) - 1).clamp(min=0)
    ranks = (torch.linspace(0, 1, count, device=mask.device) * last_ranks).round()
    positions = (~mask).int().argsort(dim=1, stable=True).gather(1, ranks.long())
    return values.gather(1, positions[..., None].expand(-1, -1, values.shape[2])).flatten(1)
