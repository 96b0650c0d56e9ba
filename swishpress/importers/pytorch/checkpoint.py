"""Extract a model's tensors from a state dict, or from a training checkpoint that contains one."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from swishpress.api.errors import format_names
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.importers.pytorch.reparametrization import remove_reparametrizations

# How deep a state dict may be nested in a checkpoint.
_MAX_DEPTH = 4
# How many items of a list or tuple are searched.
_MAX_LIST_ITEMS = 8
# How many skipped tensors a note lists.
_MAX_LISTED_KEYS = 20
# Matched against each component of a key: the losses and metrics that a training loop stores beside the model.
_TRAINING_STATE_PATTERN = re.compile(
    r"(.*_)?(loss|losses|criterion|metrics?|acc|accuracy|auc|auroc|f1|precision|recall|mae|mse|rmse|r2)(_.*)?"
    r"|n_averaged",
    re.IGNORECASE,
)

StateDict = dict[str, Tensor]
KeyPath = tuple[str, ...]


def extract_state_dict(content: object) -> tuple[StateDict, list[str]]:
    """Return the model's tensors, and notes on where they were found and which others were skipped."""
    state_dicts = {path: remove_reparametrizations(state) for path, state in _iter_state_dicts(content, ())}
    models = {path: state for path, state in state_dicts.items() if _find_dense_layer_names(state)}
    if not models:
        raise create_unsupported_model_error("The file has no dense layer: it holds no matrix named like `fc1.weight`.")
    (model_path, state), *other_models = models.items()
    if not all(_has_equal_tensors(state, other_state) for _, other_state in other_models):
        raise create_unsupported_model_error(
            f"The checkpoint holds several models, {format_names('.'.join(path) for path in models)}. "
            "Save the state dict of the one that you deploy."
        )
    # A dense layer is never skipped, even under a name like "loss": it may be part of the model.
    dense_layer_names = _find_dense_layer_names(state)
    skipped_keys = [key for key in state if key.rpartition(".")[0] not in dense_layer_names and _is_training_state(key)]
    notes = []
    unused_keys = list(skipped_keys)
    if model_path:
        notes.append(f"The model's weights were taken from {format_names(['.'.join(model_path)])}.")
        unused_keys += state_dicts.get(model_path[:-1], {})
    if unused_keys:
        notes.append(
            f"These tensors were skipped, as not part of the model: {format_names(unused_keys, _MAX_LISTED_KEYS)}."
        )
    return {key: tensor for key, tensor in state.items() if key not in skipped_keys}, notes


def _find_dense_layer_names(state: StateDict) -> set[str]:
    layer_names = set()
    for key, tensor in state.items():
        layer_name, _, parameter_name = key.rpartition(".")
        if tensor.ndim == 2 and parameter_name.startswith(("weight", "original")):
            layer_names.add(layer_name)
    return layer_names


def _is_training_state(key: str) -> bool:
    return any(map(_TRAINING_STATE_PATTERN.fullmatch, key.split(".")[:-1] or [key]))


def _iter_state_dicts(content: object, path: KeyPath) -> Iterator[tuple[KeyPath, StateDict]]:
    """Yield the tensors that each nested container holds directly. Optimizer state is skipped."""
    if not isinstance(content, dict | list | tuple) or len(path) >= _MAX_DEPTH:
        return
    items = list(content.items() if isinstance(content, dict) else enumerate(content[:_MAX_LIST_ITEMS]))
    if state := {str(key): value for key, value in items if isinstance(value, Tensor)}:
        yield path, state
    for key, value in items:
        if "optim" not in str(key).lower():
            yield from _iter_state_dicts(value, (*path, str(key)))


def _has_equal_tensors(first: StateDict, second: StateDict) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first.values(), second.values()))
