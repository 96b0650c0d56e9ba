"""Run a merged decoder as text generation does, so that both of its branches contribute to its outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from swishpress.api.errors import Code, SwishpressError, format_names
from swishpress.graph.branches import MergedDecoder
from swishpress.graph.signature import Array, Inputs

# The inputs that cover the cached tokens as well as the new ones, and those that cover only the new tokens.
_MASK_INPUTS = ("attention_mask", "decoder_attention_mask")
_NEW_TOKEN_INPUTS = ("position_ids", "token_type_ids")


@dataclass(frozen=True)
class DecodingConfig:
    # The last half of the positions is decoded one token at a time, up to this many, since each takes a call.
    max_step_count: int = 32


CONFIG = DecodingConfig()


def decode_in_steps(
    run_model: Callable[[Sequence[str], Inputs], list[Array]],
    names: Sequence[str],
    feed: Inputs,
    decoder: MergedDecoder,
    token_input: str | None,
) -> list[Array]:
    """Return the values `names` at all positions of `feed`, which has empty caches.

    The first positions come from one call without a cache, and each later position from a call with the cache.
    """
    if token_input is None or feed[token_input].shape[1] < 2:
        raise SwishpressError(
            Code.DATASET_MISMATCH,
            f"The branch that {format_names([decoder.switch_input])} selects can be evaluated only on rows of two or "
            "more tokens. Send longer rows.",
        )
    length = feed[token_input].shape[1]
    prompt_length = length - min(length // 2, CONFIG.max_step_count)
    state: Inputs = {}
    results = []
    start = 0
    for stop in range(prompt_length, length + 1):
        tokens = {name: feed[name][:, start:stop] for name in (token_input, *_NEW_TOKEN_INPUTS) if name in feed}
        masks = {name: feed[name][:, :stop] for name in _MASK_INPUTS if name in feed}
        window = {name: np.ascontiguousarray(values) for name, values in (tokens | masks).items()}
        outputs = run_model([*names, *decoder.cache_outputs.values()], feed | window | state)
        results.append(outputs[: len(names)])
        _require_token_axis(names, results[-1], stop - start)
        # The cached branch returns an empty tensor for a cache that never changes, such as the encoder's.
        caches = zip(decoder.cache_outputs, outputs[len(names) :], strict=True)
        state |= {name: cache for name, cache in caches if cache.size}
        state[decoder.switch_input] = np.ones_like(feed[decoder.switch_input])
        start = stop
    return [np.concatenate(parts, 1) for parts in zip(*results, strict=True)]


def _require_token_axis(names: Sequence[str], values: Sequence[Array], token_count: int) -> None:
    for name, value in zip(names, values, strict=True):
        if value.shape[1:2] != (token_count,):
            raise SwishpressError(
                Code.UNSUPPORTED_MODEL,
                f"The output {format_names([name])} of this merged decoder does not have its tokens on axis 1. "
                "Export the decoder with only its logits and its caches as outputs.",
            )
