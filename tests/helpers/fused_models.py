"""Tiny transformers with the operators of onnxruntime's optimizer and of onnxruntime-genai, in their layouts."""

import numpy as np

from bench.workloads import write_onnx_graph
from tests.helpers.transformer_models import CACHE_NAMES, HIDDEN_SIZE, VOCABULARY_SIZE

_TOKEN_INPUTS = "int64[batch,tokens] input_ids, int64[batch,total] attention_mask"
_FEED_FORWARD_SIZE = 96
_MAX_POSITION_COUNT = 32
KEY_VALUE_HEAD_COUNT = 2
QUERY_HEAD_COUNT = 6
# With rotary embeddings, GroupQueryAttention requires a multiple of 16.
HEAD_SIZE = 16


def _sample_weights(shapes):
    """Two thirds of the rows of each matrix `down*` are small, so that the model is compressible."""
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=shape).astype(np.float32) / shape[0] ** 0.5 for name, shape in shapes.items()}
    for name, matrix in weights.items():
        if name.startswith("down"):
            matrix[len(matrix) // 3 :] *= 0.01
    return weights | {"gain": rng.uniform(0.5, 1.5, HIDDEN_SIZE).astype(np.float32)}


def write_fused_encoder(path, *, mask="lengths", attributes=""):
    """`mask` is the mask input of each Attention node: `lengths`, `flags`, or empty."""
    shapes = {
        "words": (VOCABULARY_SIZE, HIDDEN_SIZE),
        "positions": (_MAX_POSITION_COUNT, HIDDEN_SIZE),
        "shift": (HIDDEN_SIZE,),
    }
    nodes = [
        "ids = Cast<to=6>(input_ids)",
        "flags = Cast<to=6>(attention_mask)",
        'h0, lengths = com.microsoft.EmbedLayerNormalization(ids, "", words, positions, "", gain, shift, flags)',
    ]
    for i, output in enumerate(["h1", "output"]):
        shapes |= {
            f"qkv{i}": (HIDDEN_SIZE, 3 * HIDDEN_SIZE),
            f"qkv_bias{i}": (3 * HIDDEN_SIZE,),
            f"out{i}": (HIDDEN_SIZE, HIDDEN_SIZE),
            f"up{i}": (HIDDEN_SIZE, _FEED_FORWARD_SIZE),
            f"up_bias{i}": (_FEED_FORWARD_SIZE,),
            f"down{i}": (_FEED_FORWARD_SIZE, HIDDEN_SIZE),
        }
        nodes += [
            f'a{i} = com.microsoft.Attention<num_heads=4 {attributes}>(h{i}, qkv{i}, qkv_bias{i}, "{mask}")',
            f"b{i} = MatMul(a{i}, out{i})",
            f"c{i} = com.microsoft.SkipLayerNormalization(b{i}, h{i}, gain, shift, shift)",
            f"d{i} = MatMul(c{i}, up{i})",
            f"e{i} = com.microsoft.BiasGelu(d{i}, up_bias{i})",
            f"f{i} = MatMul(e{i}, down{i})",
            f"{output} = com.microsoft.SkipLayerNormalization(f{i}, c{i}, gain, shift, shift)",
        ]
    signature = f"({_TOKEN_INPUTS}) => (float[batch,tokens,{HIDDEN_SIZE}] output)"
    return write_onnx_graph(path, signature, nodes, _sample_weights(shapes), opset=14)


def write_fused_decoder(path, *, is_packed=True):
    """With `is_packed`, one layer computes the query, the key and the value."""
    query_size = QUERY_HEAD_COUNT * HEAD_SIZE
    key_size = KEY_VALUE_HEAD_COUNT * HEAD_SIZE
    projection_sizes = (
        {"qkv": query_size + 2 * key_size} if is_packed else {"q": query_size, "k": key_size, "v": key_size}
    )
    shapes = {"words": (VOCABULARY_SIZE, HIDDEN_SIZE), "vocabulary": (HIDDEN_SIZE, VOCABULARY_SIZE)}
    nodes = [
        "counts = ReduceSum<keepdims=0>(attention_mask, axes)",
        "last_indices = Sub(counts, one)",
        "last_positions = Cast<to=6>(last_indices)",
        "mask_shape = Shape(attention_mask)",
        "mask_length = Gather(mask_shape, one)",
        "total_length = Cast<to=6>(mask_length)",
        "r0 = Gather(words, input_ids)",
        "h0 = SimplifiedLayerNormalization<axis=-1, epsilon=0.00001>(r0, gain)",
    ]
    norm = "com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.00001>"
    attributes = f"num_heads={QUERY_HEAD_COUNT}, kv_num_heads={KEY_VALUE_HEAD_COUNT}, do_rotary=1"
    for i in range(2):
        shapes |= {f"{name}_weight{i}": (HIDDEN_SIZE, size) for name, size in projection_sizes.items()}
        shapes[f"out{i}"] = (query_size, HIDDEN_SIZE)
        shapes[f"up{i}"] = (HIDDEN_SIZE, _FEED_FORWARD_SIZE)
        shapes[f"down{i}"] = (_FEED_FORWARD_SIZE, HIDDEN_SIZE)
        projections = f'qkv{i}, "", ""' if is_packed else f"q{i}, k{i}, v{i}"
        nodes += [f"{name}{i} = MatMul(h{i}, {name}_weight{i})" for name in projection_sizes]
        nodes += [
            f'a{i}, "present.{i}.key", "present.{i}.value" = com.microsoft.GroupQueryAttention<{attributes}>',
            f'({projections}, "past.{i}.key", "past.{i}.value", last_positions, total_length, cos, sin)',
            f"b{i} = MatMul(a{i}, out{i})",
            f'c{i}, "", "", s{i} = {norm}(r{i}, b{i}, gain)',
            f"d{i} = MatMul(c{i}, up{i})",
            f"e{i} = Relu(d{i})",
            f"f{i} = MatMul(e{i}, down{i})",
            f'h{i + 1}, "", "", r{i + 1} = {norm}(s{i}, f{i}, gain)',
        ]
    nodes.append("output = MatMul(h2, vocabulary)")
    past, present = (
        ", ".join(f'float[batch,{KEY_VALUE_HEAD_COUNT},{prefix},head_size] "{prefix}.{name}"' for name in CACHE_NAMES)
        for prefix in ("past", "present")
    )
    signature = f"({_TOKEN_INPUTS}, {past}) => (float[batch,tokens,{VOCABULARY_SIZE}] output, {present})"
    angles = np.outer(np.arange(_MAX_POSITION_COUNT), 0.5 ** np.arange(HEAD_SIZE // 2)).astype(np.float32)
    constants = {"cos": np.cos(angles), "sin": np.sin(angles), "one": 1, "axes": [1]}
    return write_onnx_graph(path, signature, nodes, _sample_weights(shapes) | constants, opset=14)


def add_empty_caches(rows):
    """Return `rows` with the other inputs of the model that `write_fused_decoder` writes."""
    cache = np.zeros((len(rows["input_ids"]), KEY_VALUE_HEAD_COUNT, 0, HEAD_SIZE), np.float32)
    return rows | {f"past.{name}": cache for name in CACHE_NAMES}
