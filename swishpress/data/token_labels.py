"""Read labels that give a class for each token, as an entity tagger's do."""

from dataclasses import dataclass, replace

import numpy as np

from swishpress.api.options import Options
from swishpress.data.dataset import Dataset
from swishpress.data.labels import Labels, encode_classes
from swishpress.execution.runner import OnnxRunner
from swishpress.graph.model import ModelGraph
from swishpress.graph.sequences import SequenceLayout
from swishpress.graph.signature import Array, select_rows


@dataclass(frozen=True)
class TokenLabelConfig:
    # Without the `classes` option, the labels must include this fraction of an output's columns. An output with far
    # more columns than there are labels holds hidden states.
    min_class_fraction: float = 0.25
    # The output is evaluated at every position, so a row of it may have this many values.
    max_row_size: int = 2**16


CONFIG = TokenLabelConfig()


def read_token_labels(
    model: ModelGraph, runner: OnnxRunner, dataset: Dataset, options: Options
) -> tuple[Labels | None, SequenceLayout]:
    """Return the labels, or None if they describe no output, and the layout that retains all tokens of that output.

    Padding has no label, and neither has a token with a negative or an empty one. Hugging Face uses -100.
    """
    sequences = model.signature.sequences
    targets = dataset.targets
    if targets is None or targets.shape[1] != sequences.length or options.task == "regression":
        return None, sequences
    if sequences.logits_output or not sequences.pooled_outputs:
        return None, sequences
    is_labelled = _find_labelled_tokens(targets, sequences, dataset)
    cells = targets[is_labelled, None]
    if cells.dtype.kind in "biuf":
        cells = cells.astype(np.float64)
        if not np.array_equal(cells, cells.round()):
            return None, sequences
    class_count = len(options.classes) or len(np.unique(cells.astype(str) if cells.dtype == object else cells))

    outputs = dict(zip(runner.names, runner.run_first_feed(select_rows(dataset.inputs, slice(1))), strict=True))
    for name in sequences.pooled_outputs:
        width = outputs[name].shape[-1]
        has_classes = outputs[name].ndim == 3 and CONFIG.min_class_fraction * width <= class_count <= width
        if has_classes and width * sequences.length <= CONFIG.max_row_size:
            labels = encode_classes(cells, dataset.roles.targets[:1], width, options.classes, is_required=True)
            assert labels is not None
            token_classes = np.full(targets.shape, -1)
            token_classes[is_labelled] = labels.values[:, 0]
            pooled_outputs = tuple(other for other in sequences.pooled_outputs if other != name)
            return (
                replace(labels, values=_find_rarest_classes(token_classes), token_classes=token_classes),
                replace(sequences, tagged_output=name, pooled_outputs=pooled_outputs),
            )
    return None, sequences


def _find_labelled_tokens(targets: Array, sequences: SequenceLayout, dataset: Dataset) -> Array:
    if targets.dtype.kind in "biuf":
        is_labelled = targets >= 0
    else:
        is_labelled = ~np.isin(np.strings.strip(targets.astype(str)), ("", "-100"))
    if sequences.mask_input:
        is_labelled &= dataset.inputs[sequences.mask_input] != sequences.padding_value
    return np.asarray(is_labelled)


def _find_rarest_classes(token_classes: Array) -> Array:
    """Return [rows, 1]: the class of each row that is rarest in the dataset, or 0 for a row without labels."""
    counts = np.bincount(token_classes[token_classes >= 0])
    token_counts = np.where(token_classes >= 0, counts[token_classes], np.inf)
    return np.take_along_axis(token_classes, token_counts.argmin(1, keepdims=True), 1).clip(0)
