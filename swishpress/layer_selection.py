"""Apply a job's options to a model: which layers may change, and which ranks are planned for them."""

import fnmatch

from swishpress.api.errors import Code, SwishpressError, format_names
from swishpress.api.options import Options
from swishpress.graph.analysis.blocks import find_blocks
from swishpress.graph.layer import DenseLayer
from swishpress.graph.model import ModelGraph
from swishpress.methods.ranks import DEFAULT_RANK_RATIO, RankPlan, compute_rank


def select_layers(model: ModelGraph, options: Options) -> ModelGraph:
    """Freeze the layers that `options.layers` does not match.

    Without patterns, a goal that plans ranks changes only a transformer's feed-forward blocks.
    """
    keys_by_pattern = {
        pattern: {layer.key for layer in model.all_layers if _matches_pattern(layer, pattern)}
        for pattern in options.layers
    }
    if unmatched := [pattern for pattern, keys in keys_by_pattern.items() if not keys]:
        layer_names = format_names((layer.name for layer in model.all_layers), 12)
        raise SwishpressError(
            Code.INVALID_REQUEST,
            f"layers={format_names(unmatched)} matches no dense layer. Use * for any text. The model's layers are "
            f"{layer_names}; `swishpress inspect` lists them all.",
        )
    if keys_by_pattern:
        return model.freeze_layers_except(set().union(*keys_by_pattern.values()))
    blocks = find_blocks(model) if model.attention_nodes and _uses_planned_ranks(options) else []
    keys = {model.layers[index].key for block in blocks if block.kind == "feed_forward" for index in block.layers}
    return model.freeze_layers_except(keys) if keys else model


def plan_ranks(model: ModelGraph, options: Options) -> RankPlan:
    """Return a rank for each hidden layer. In a transformer, a layer that is named or in a block counts as hidden."""
    hidden_indices = {index for index, layer in enumerate(model.layers) if layer.hidden}
    if model.attention_nodes and options.layers:
        hidden_indices.update(range(len(model.layers)))
    elif model.attention_nodes:
        hidden_indices.update(index for block in find_blocks(model) for index in block.layers)
    return tuple(
        compute_rank(layer, options.rank_ratio) if index in hidden_indices else None
        for index, layer in enumerate(model.layers)
    )


def create_rank_plan(model: ModelGraph, options: Options) -> RankPlan:
    """Raise `SwishpressError` if the goal can do nothing for `model`. A goal that searches plans no ranks."""
    if options.layers and not model.layers:
        raise SwishpressError(Code.NO_GAIN, "layers names only matrices that an embedding shares. Name others.")
    if not model.layers:
        raise SwishpressError(
            Code.UNSUPPORTED_MODEL,
            "The model has no dense layer (Gemm or MatMul with stored float weights), so there is nothing to "
            "factorize. Send an MLP, from before any quantization.",
        )
    if not _uses_planned_ranks(options):
        return (None,) * len(model.layers)
    ranks = plan_ranks(model, options)
    if any(ranks):
        return ranks
    if not any(layer.hidden for layer in model.layers):
        raise SwishpressError(
            Code.UNSUPPORTED_MODEL,
            "The model has no hidden-to-hidden matrix, so there is nothing to factorize: that takes a dense layer "
            "with another before and after it. goal=smallest can still make it narrower, as can fastest and closest.",
        )
    raise SwishpressError(
        Code.NO_GAIN,
        f"At rank_ratio={options.rank_ratio or DEFAULT_RANK_RATIO:.3g}, no layer would have fewer multiplications than "
        "it has. Set a lower rank_ratio: under 0.5, and under that of any layer that is already factorized.",
    )


def _uses_planned_ranks(options: Options) -> bool:
    return options.goal == "rank"


def _matches_pattern(layer: DenseLayer, pattern: str) -> bool:
    names = (layer.name, layer.name.removesuffix(".weight"))
    return pattern in names or any(fnmatch.fnmatchcase(name, pattern) for name in names)
