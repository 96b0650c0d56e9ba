"""Run ONNX files in onnxruntime, which defines what a model computes."""

import functools
import math
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from swishpress.api.errors import Code, SwishpressError, format_names, is_out_of_memory
from swishpress.execution.decoding import decode_in_steps
from swishpress.files import ModelFile, compute_sha256
from swishpress.graph.dependencies import RANDOM_OPS
from swishpress.graph.passes.make_batch_dynamic import make_batch_dynamic
from swishpress.graph.sequences import SequenceLayout, format_draws_name
from swishpress.graph.serialization import add_graph_outputs
from swishpress.graph.signature import Array, Inputs, Signature, count_rows, select_rows
from swishpress.memory import release_freed_memory
from swishpress.targets.sessions import CPU_PROVIDER, Provider, open_session

# Replaces the infinity with which a model masks a logit. Its square is finite in float32.
MASK_MAGNITUDE = 1e18
# Most random operators take their seed as a float32, which is exact below this.
_SEED_LIMIT = 2**24
# How many characters from the end of onnxruntime's message an error quotes.
_MAX_QUOTED_LENGTH = 240

# One array of shape [rows, width] per value name.
Outputs = dict[str, Array]
# Takes rows, and the baseline's outputs on them unless this is the baseline.
Predictor = Callable[[Inputs, Outputs | None], Outputs]
# The outputs of each large file, by `OnnxRunner.__call__`'s cache key.
_OUTPUT_CACHE = weakref.WeakKeyDictionary[ModelFile, dict[str, Outputs]]()
# For each file. `verify` streams any number of rows, and never runs a batch twice.
_MAX_CACHED_BYTES = 2**26


class RunError(SwishpressError):
    """onnxruntime failed on some rows. Its exception is the `__cause__`."""


class OnnxRunner:
    """Computes the values `names` of a file, including intermediate values, for any number of rows.

    Random operators are seeded from their output names, so two versions of a model draw the same numbers on the same
    rows. With `masks`, infinite outputs are clipped to `MASK_MAGNITUDE`. The outputs of a large file are cached.

    Attributes:
        serving_provider: The provider of the runners that `create_for_file` returns.
    """

    def __init__(
        self,
        file: bytes | ModelFile,
        signature: Signature,
        names: Sequence[str],
        *,
        masks: bool = False,
        provider: Provider = CPU_PROVIDER,
    ) -> None:
        file = ModelFile.from_bytes(file)
        proto = onnx.load_model_from_string(file.skeleton)
        intermediate_names = set(names) - {output.name for output in proto.graph.output}
        proto = add_graph_outputs(proto, intermediate_names)
        random_nodes = list(_iter_random_nodes(proto.graph))
        for node in random_nodes:
            _set_seed(node)
        if signature.relaxed_batch_size:
            make_batch_dynamic(proto.graph, signature.relaxed_batch_size)
        is_changed = intermediate_names or random_nodes or signature.relaxed_batch_size

        self.signature = signature
        self.names = list(names)
        self.is_random = bool(random_nodes)
        self.serving_provider = provider
        self._provider = provider
        self._clips_infinity = masks
        self._file = replace(file, skeleton=proto.SerializeToString()) if is_changed else file
        self._output_cache = _OUTPUT_CACHE.setdefault(file, {}) if file.arrays else None
        self._session: onnxruntime.InferenceSession | None = None

    def create_for_file(self, file: bytes | ModelFile, *, as_served: bool = False) -> "OnnxRunner":
        """Create a runner with the same settings for `file`. `as_served` restores the file's fixed batch size."""
        signature = self.signature.as_served if as_served else self.signature
        return OnnxRunner(file, signature, self.names, masks=self._clips_infinity, provider=self.serving_provider)

    def get_session(self) -> onnxruntime.InferenceSession:
        if self._session is None:
            self._session = self._create_session()
        return self._session

    def close(self) -> None:
        """Free the session's copy of a large file's weights. The next call creates a new session."""
        if self._file.arrays:
            self._session = None
            release_freed_memory()

    def run_feed(self, feed: Inputs) -> list[Array]:
        """Run one call. Random operators draw new numbers each time."""
        return self._run(self.get_session(), self.names, feed)

    def run_first_feed(self, inputs: Inputs) -> list[Array]:
        """Run as many rows as fit in one call, and return the values in their graph shapes."""
        feed = next(self.signature.iter_feeds(inputs, self.signature.rows_per_call))
        return self._run(self._get_reseeded_session(), self.names, feed)

    def __call__(self, inputs: Inputs, baseline_outputs: Outputs | None = None) -> Outputs:
        """Run all rows. A language model is scored on the tokens in `baseline_outputs`, unless it is the baseline."""
        if self._output_cache is None or any(values.dtype == object for values in inputs.values()):
            return self._compute_outputs(inputs, baseline_outputs)
        input_hash = compute_sha256(map(np.ascontiguousarray, inputs.values()))
        key = repr((self.names, self.signature, baseline_outputs is None, input_hash))
        if key in self._output_cache:
            return self._output_cache[key]
        outputs = self._compute_outputs(inputs, baseline_outputs)
        all_outputs = (outputs, *self._output_cache.values())
        if sum(values.nbytes for entry in all_outputs for values in entry.values()) <= _MAX_CACHED_BYTES:
            self._output_cache[key] = outputs
        return outputs

    def _compute_outputs(self, inputs: Inputs, baseline_outputs: Outputs | None) -> Outputs:
        run_model = functools.partial(self._run, self._get_reseeded_session())

        def run_feed(feed: Inputs) -> list[Array]:
            if decoder := self.signature.merged_decoder:
                return decode_in_steps(run_model, self.names, feed, decoder, self.signature.sequences.token_input)
            return run_model(self.names, feed)

        outputs = collect_outputs(run_feed, self.names, self.signature, inputs, baseline_outputs)
        return {name: _clip_infinity(values) for name, values in outputs.items()} if self._clips_infinity else outputs

    def _create_session(self) -> onnxruntime.InferenceSession:
        return open_session(
            self._file, torch.get_num_threads(), self._provider, disable_memory_arena=bool(self._file.arrays)
        )

    def _get_reseeded_session(self) -> onnxruntime.InferenceSession:
        """Return a session whose random operators start from their seeds, which requires a new one."""
        return self._create_session() if self.is_random else self.get_session()

    def _run(self, session: onnxruntime.InferenceSession, names: Sequence[str], feed: Inputs) -> list[Array]:
        try:
            return list(map(_to_array, session.run(names, feed)))
        except Exception as error:
            # onnxruntime's exceptions have no common base class.
            if is_out_of_memory(error):
                raise
            message = " ".join(str(error).split())[-_MAX_QUOTED_LENGTH:]
            raise RunError(
                Code.DATASET_MISMATCH,
                "The model fails on the dataset's rows. Check the inputs' order, shapes and index ranges. "
                f"(onnxruntime error: {message})",
            ) from error


def collect_outputs(
    run_feed: Callable[[Inputs], Sequence[Array | Tensor]],
    names: Sequence[str],
    signature: Signature,
    inputs: Inputs,
    baseline_outputs: Outputs | None,
) -> Outputs:
    """Split `inputs` into feeds, and concatenate the reduced results. `run_feed` computes `names` for one feed.

    A tensor is reduced on its device, so a language model's logits are never copied to the host.
    """
    sequences = signature.sequences
    row_count = count_rows(inputs)
    draws = None
    if baseline_outputs and sequences.logits_output:
        draws = baseline_outputs[format_draws_name(sequences.logits_output)]
    # Batch rows of similar length together, to minimize the padding that is computed.
    order = np.argsort(sequences.compute_row_lengths(inputs), kind="stable") if sequences.trimmed_inputs else None
    batches = []
    for call_indices in signature.iter_call_indices(row_count, signature.rows_per_call):
        indices = call_indices if order is None else order[call_indices]
        rows = select_rows(inputs, indices)
        feed = signature.build_feed(rows)
        values = dict(zip(names, run_feed(feed), strict=True))
        batch_draws = None if draws is None else draws[indices]
        batches.append(_reduce_outputs(values, signature, feed, count_rows(rows), batch_draws))
    outputs = {name: np.concatenate([batch[name] for batch in batches])[:row_count] for name in batches[0]}
    return outputs if order is None else select_rows(outputs, np.argsort(order))


def find_finite_rows(outputs: Outputs) -> Array:
    """Return a mask of the rows in which every floating-point output is finite."""
    is_finite = np.ones(count_rows(outputs), bool)
    for values in outputs.values():
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            is_finite &= np.isfinite(values).all(1)
    return is_finite


def _to_array(value: Array | list[Any]) -> Array:
    """Convert an output that is a map for each row, or a sequence of tensors, to [rows, columns]."""
    if not isinstance(value, list):
        return value
    if isinstance(value[0], dict):
        return np.array([list(row.values()) for row in value], np.float32)
    return np.hstack([tensor.reshape(len(tensor), -1) for tensor in value])


def _reduce_outputs(
    values: dict[str, Array | Tensor], signature: Signature, feed: Inputs, row_count: int, draws: Array | None
) -> Outputs:
    """Convert the `values` of one call from their graph shapes to [rows, width]."""
    sequences = signature.sequences
    outputs = Outputs()
    for name, value in values.items():
        size = math.prod(value.shape)
        if size % row_count or not size:
            raise SwishpressError(
                Code.UNSUPPORTED_MODEL,
                f"The output {format_names([name])} does not have a value for each row. "
                "Export the model without its loss or other reductions over the batch.",
            )
        if name == sequences.logits_output or name in sequences.sampled_token_counts:
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(value)
            outputs |= _reduce_tokens(name, tensor, sequences, feed, draws)
            continue
        array = value.cpu().numpy() if isinstance(value, Tensor) else value
        if signature.is_recurrent_state(array.shape, row_count):
            array = array.swapaxes(0, 1)
        outputs[name] = array.reshape(row_count, -1)
    return outputs


def _reduce_tokens(name: str, value: Tensor, sequences: SequenceLayout, feed: Inputs, draws: Array | None) -> Outputs:
    inputs = {key: torch.tensor(feed[key]).to(value.device) for key in sequences.required_inputs}
    if name == sequences.logits_output:
        tensors = sequences.score_logits(value, inputs, None if draws is None else torch.tensor(draws).to(value.device))
    else:
        tensors = dict(
            zip(sequences.list_reduced_names(name), sequences.reduce_output(name, value, inputs), strict=True)
        )
    return {key: tensor.cpu().numpy() for key, tensor in tensors.items()}


def _iter_random_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        # Dropout's third input is `training_mode`.
        if node.op_type in RANDOM_OPS or (node.op_type == "Dropout" and len(node.input) > 2):
            yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _iter_random_nodes(attribute.g)


def _set_seed(node: onnx.NodeProto) -> None:
    """Replace the seed of `node` with a hash of its output name."""
    seed = zlib.crc32(node.output[0].encode()) % _SEED_LIMIT
    for attribute in [attribute for attribute in node.attribute if attribute.name == "seed"]:
        node.attribute.remove(attribute)
    node.attribute.append(onnx.helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))


def _clip_infinity(values: Array) -> Array:
    if values.dtype.kind != "f" or not np.isinf(values).any():
        return values
    return values.clip(np.float32(-MASK_MAGNITUDE), np.float32(MASK_MAGNITUDE))
