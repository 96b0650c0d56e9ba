"""Detect how a model treats token sequences by running it on a few rows, rather than from input and output names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from swishpress.data.roles import make_mismatch_error
from swishpress.execution.runner import OnnxRunner, RunError
from swishpress.graph.dependencies import get_operator_name
from swishpress.graph.model import ModelGraph
from swishpress.graph.sequences import SequenceLayout, merge_attention_heads
from swishpress.graph.signature import OPTIONAL_INPUT_NAMES, Array, Inputs, select_rows

_ATTENTION_MASK = OPTIONAL_INPUT_NAMES[0]
# A decoder's inputs with this prefix describe the encoder's sequence, even if it has the same length as its own.
_ENCODER_PREFIX = "encoder_"
# The number of values per row that are retained from a per-token output.
_RETAINED_VALUE_COUNT = 4096
# The minimum number of positions that are retained from a per-token output.
_MIN_RETAINED_POSITIONS = 3
# The number of positions that are retained from next-token logits.
_RETAINED_LOGIT_POSITIONS = 16
# Outputs are equal if they differ by at most this fraction of their largest magnitude.
_RELATIVE_TOLERANCE = 1e-3
# The same, for the outputs before a changed token in a causal model.
_CAUSAL_TOLERANCE = 1e-6
# Maps an operator and the index of its input of ids to the index of its embedding table.
_TABLE_INPUT_INDICES = {("Gather", 1): 0, ("com.microsoft.EmbedLayerNormalization", 0): 2}
# Operators that preserve token ids on their way to an embedding table.
_VALUE_PRESERVING_OPS = ("Reshape", "Cast", "Identity", "Flatten")


def detect_sequences(model: ModelGraph, runner: OnnxRunner, inputs: Inputs) -> SequenceLayout:
    """Return an empty `SequenceLayout` unless the model has attention or predicts its own next tokens."""
    vocabulary_sizes = {value.name: _get_vocabulary_size(model, value) for value in model.onnx.graph.inputs}
    index_inputs = [
        name
        for name, values in inputs.items()
        if values.ndim == 2 and values.dtype.kind in "iu" and vocabulary_sizes[name]
    ]
    vector_inputs = [name for name, values in inputs.items() if values.ndim == 3 and model.attention_nodes]
    vector_inputs.sort(key=lambda name: name.startswith(_ENCODER_PREFIX))
    token_input = max(
        (name for name in index_inputs if name not in OPTIONAL_INPUT_NAMES),
        key=vocabulary_sizes.__getitem__,
        default=next(iter(vector_inputs), None),
    )
    has_vocabulary = token_input is not None and vocabulary_sizes[token_input] > 1
    if not model.signature.has_batch_axis or not (model.attention_nodes or has_vocabulary):
        return SequenceLayout()
    has_token_ids = token_input in index_inputs
    probe = _SequenceProbe(runner, inputs, token_input)

    logits = None
    if has_token_ids:
        logits = probe.find_next_token_logits(model.head_names, vocabulary_sizes[token_input])
    if not (model.attention_nodes or logits):
        return SequenceLayout()
    mask, padding = probe.find_mask()
    if has_token_ids and any(model_input.name == _ATTENTION_MASK for model_input in model.signature.generated_inputs):
        _require_no_padding(inputs[str(token_input)])

    retained_positions = {}
    pooled_outputs = []
    for name, output in probe.outputs.items():
        is_large = output.ndim == 3 and output[0].size > _RETAINED_VALUE_COUNT
        if name == logits:
            retained_positions[name] = min(_RETAINED_LOGIT_POSITIONS, probe.length - 1)
        elif is_large or (name in probe.per_token_outputs and (mask or has_token_ids)):
            token_size = output[0, 0].size
            position_count = max(_MIN_RETAINED_POSITIONS, _RETAINED_VALUE_COUNT // token_size)
            retained_positions[name] = min(output.shape[1], position_count)
            if name in model.head_names and token_size > 1:
                pooled_outputs.append(name)
    sequences = SequenceLayout(
        token_input=token_input,
        mask_input=mask,
        padding_value=padding,
        length=probe.length,
        structure_inputs=tuple(
            name
            for name, values in inputs.items()
            if name in (mask, _ENCODER_PREFIX + _ATTENTION_MASK)
            or (name in probe.aligned_inputs and values.dtype.kind != "f")
        ),
        sampled_token_counts=retained_positions,
        pooled_outputs=tuple(pooled_outputs),
        logits_output=logits,
    )
    if mask and token_input and not model.signature.as_served.fixed_batch_size and probe.can_trim_padding(sequences):
        return replace(sequences, trimmed_inputs=(token_input, *probe.aligned_inputs))
    return sequences


def _get_vocabulary_size(model: ModelGraph, value: ir.Value) -> int:
    """Return the row count of the largest constant embedding table that `value` indexes, or 0."""
    size = 0
    for node, input_index in value.uses():
        table_index = _TABLE_INPUT_INDICES.get((get_operator_name(node), input_index))
        if table_index is not None:
            table = node.inputs[table_index]
            if table is not None and table in model.constants and model.constants[table].ndim == 2:
                size = max(size, len(model.constants[table]))
        elif node.op_type in _VALUE_PRESERVING_OPS and input_index == 0:
            size = max(size, _get_vocabulary_size(model, node.outputs[0]))
    return size


def _require_no_padding(token_ids: Array) -> None:
    """Reject `token_ids` if more than a tenth of the rows start or end with two copies of the same token."""
    for edge in (token_ids[:, -2:], token_ids[:, :2]):
        _, counts = np.unique(edge[edge[:, 0] == edge[:, -1], 0], return_counts=True)
        if counts.max(initial=0) > len(token_ids) / 10 and token_ids.shape[1] > 2:
            raise make_mismatch_error(
                f"The rows seem to be padded, and the dataset has no {_ATTENTION_MASK}. Save the tokenizer's "
                f"{_ATTENTION_MASK} with the token ids."
            )


class _SequenceProbe:
    """Runs the model on two rows at a time.

    `aligned_inputs` are the other inputs that have one value per token, and `per_token_outputs` the outputs that have
    a sequence axis.
    """

    def __init__(self, runner: OnnxRunner, inputs: Inputs, token_input: str | None) -> None:
        self._runner = runner
        self._inputs = inputs
        self._token_input = str(token_input)
        self._rows = select_rows(inputs, slice(2))
        self.length = inputs[token_input].shape[1] if token_input else 0
        self.aligned_inputs = [
            name
            for name, values in inputs.items()
            if token_input
            and name != token_input
            and values.shape[1:] == (self.length,)
            and name.startswith(_ENCODER_PREFIX) == token_input.startswith(_ENCODER_PREFIX)
        ]
        self.outputs = self._run_model(self._rows)
        self._truncated_outputs = self._run_truncated(self._rows, self.length - 1) if self.length > 2 else None
        self.per_token_outputs = {name for name in self.outputs if self._has_sequence_axis(name)}

    def find_next_token_logits(self, output_names: Sequence[str], vocabulary_size: int) -> str | None:
        """Return the first causal output that has one value per position and vocabulary entry."""
        for name in output_names:
            is_per_token = name in self.per_token_outputs
            if is_per_token and self.outputs[name].shape[2:] == (vocabulary_size,) and self._is_causal(name):
                return name
        return None

    def find_mask(self) -> tuple[str | None, int]:
        """Return the input that marks padding, if any, and its value at the padded positions."""
        for name in self.aligned_inputs:
            for padding in (0, 1):
                if self._is_mask(name, padding):
                    return name, padding
        return None, 0

    def can_trim_padding(self, sequences: SequenceLayout) -> bool:
        """Return whether the outputs are unchanged when trailing padding is removed."""
        rows, is_token = self._select_shortest_rows(str(sequences.mask_input), sequences.padding_value)
        length = max(2, sequences.compute_row_lengths(rows).max())
        actual = self._run_truncated(rows, length) if length < self.length else None
        if actual is None:
            return False
        expected = self._run_model(rows)
        expected |= {name: expected[name][:, :length] for name in self.per_token_outputs}
        return self._matches_outputs(expected, actual, is_token[:, :length])

    def _run_model(self, rows: Inputs) -> dict[str, Array]:
        """Return the outputs by name, with a key or value cache reshaped to [rows, positions, width]."""
        outputs = dict(zip(self._runner.names, self._runner.run_first_feed(rows), strict=True))
        token_count = rows[self._token_input].shape[1] if self._token_input in rows else None
        for name, output in outputs.items():
            if output.ndim == 4 and output.shape[2] == token_count:
                outputs[name] = merge_attention_heads(output)
        return outputs

    def _run_truncated(self, rows: Inputs, length: int) -> dict[str, Array] | None:
        """Return the outputs for the first `length` positions, or None if the model's sequence length is fixed."""
        names = (self._token_input, *self.aligned_inputs)
        try:
            return self._run_model(rows | {name: np.ascontiguousarray(rows[name][:, :length]) for name in names})
        except RunError:
            return None

    def _has_sequence_axis(self, name: str) -> bool:
        output = self.outputs[name]
        if output.ndim not in (2, 3) or output.shape[1] != self.length:
            return False
        if self._truncated_outputs is None:
            return output.ndim == 3
        return bool(self._truncated_outputs[name].shape[1] == self.length - 1)

    def _replace_tokens(self, rows: Inputs, positions: Array) -> Inputs:
        """Return `rows` with different tokens where the boolean array `positions` is true."""
        tokens = rows[self._token_input].copy()
        valid_tokens = self._inputs[self._token_input][:64]
        highest = valid_tokens.max()
        tokens[positions] = np.where(tokens[positions] == highest, valid_tokens.min(), highest)
        return rows | {self._token_input: tokens}

    def _is_causal(self, name: str) -> bool:
        """Return whether the output `name` is independent of later tokens."""
        midpoint = self.length // 2
        is_later = np.broadcast_to(np.arange(self.length) >= midpoint, (2, self.length))
        rows = dict(self._rows)
        if _ATTENTION_MASK in self.aligned_inputs:
            rows[_ATTENTION_MASK] = np.ones_like(rows[_ATTENTION_MASK])
        expected = self._run_model(rows)[name][:, :midpoint]
        actual = self._run_model(self._replace_tokens(rows, is_later))[name][:, :midpoint]
        return midpoint > 0 and bool(np.abs(expected - actual).max() <= _CAUSAL_TOLERANCE * np.abs(expected).max())

    def _select_shortest_rows(self, mask: str, padding: int) -> tuple[Inputs, Array]:
        """Return the two rows with the most padding, and which of their positions are not padding."""
        token_counts = (self._inputs[mask] != padding).sum(1)
        rows = select_rows(self._inputs, np.argsort(token_counts, kind="stable")[:2])
        return rows, rows[mask] != padding

    def _is_mask(self, name: str, padding: int) -> bool:
        """Return whether the tokens at which the input `name` equals `padding` have no effect on the others."""
        values = self._inputs[name]
        is_padding = values == padding
        if not np.isin(values, (0, 1)).all() or not is_padding.any() or is_padding.all():
            return False
        # A decoder's last tokens have no effect either, so also require a single pad token or a mask's name.
        padded_tokens = self._inputs[self._token_input][is_padding]
        has_mask_name = padding == 0 if name == _ATTENTION_MASK else "mask" in name.lower()
        if not has_mask_name and not (padded_tokens == padded_tokens[0]).all():
            return False
        rows, is_token = self._select_shortest_rows(name, padding)
        expected = self._run_model(rows)
        actual = self._run_model(self._replace_tokens(rows, ~is_token))
        return self._matches_outputs(expected, actual, is_token)

    def _matches_outputs(self, expected: dict[str, Array], actual: dict[str, Array], is_token: Array) -> bool:
        """Compare all outputs, and per-token outputs only where `is_token` is true."""
        for name, expected_values in expected.items():
            actual_values = actual[name]
            if expected_values.shape != actual_values.shape:
                return False
            if name in self.per_token_outputs:
                # With a fixed batch size, the outputs may have more or fewer rows than `is_token`.
                row_count = min(len(is_token), len(expected_values))
                expected_values = expected_values[:row_count][is_token[:row_count]]
                actual_values = actual_values[:row_count][is_token[:row_count]]
            tolerance = _RELATIVE_TOLERANCE * np.abs(expected_values.astype(float)).max(initial=0)
            if not np.allclose(expected_values, actual_values, rtol=0, atol=tolerance):
                return False
        return True
