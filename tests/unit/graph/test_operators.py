"""Each torch function computes what onnxruntime does."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from swishpress.graph.operators import bind_operator
from swishpress.targets.sessions import open_session

_RNG = np.random.default_rng(0)
_SHAPES = {
    **dict.fromkeys(["x", "y", "z"], (2, 5, 32)),
    **dict.fromkeys(["key", "value"], (2, 5, 16)),
    **dict.fromkeys(["gain", "shift"], (32,)),
    **dict.fromkeys(["cos", "sin"], (9, 8)),
    "packed": (2, 5, 64),
    "packed_bias": (96,),
    "cache": (2, 1, 0, 16),
    "scores": (2, 1, 5, 5),
    "half_cos": (9, 4),
}
ARRAYS = {name: _RNG.normal(size=shape).astype(np.float32) for name, shape in _SHAPES.items()} | {
    "last": np.int32([4, 4]),
    "total": np.array(5, np.int32),
    "lengths": np.int32([5, 3]),
    "flags": np.int32([[1, 1, 1, 1, 1], [0, 1, 1, 1, 0]]),
    "positions": _RNG.integers(9, size=(2, 5)),
    "pairs": _RNG.integers(-2, 2, size=(2, 3, 2)),
    "offset": np.int64([2]),
}
_GQA = "com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1"


@pytest.mark.parametrize(
    "node_text",
    [
        "out = SimplifiedLayerNormalization<epsilon=0.1>(x, gain)",
        "out = com.microsoft.SkipLayerNormalization(x, y, gain)",
        'out, "", "", sum = com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, y, gain, shift, gain)',
        'out, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization(x, y, gain, shift)',
        f"out, k, v = {_GQA}>(x, key, value, cache, cache, last, total)",
        f"out, k, v = {_GQA}, local_window_size=2, scale=0.1>(x, key, value, cache, cache, last, total)",
        f'out, k, v = {_GQA}, do_rotary=1>(packed, "", "", cache, cache, last, total, cos, sin)',
        f"out, k, v = {_GQA}, do_rotary=1, rotary_interleaved=1>(packed, , , cache, cache, last, total, cos, sin)",
        "out = com.microsoft.MultiHeadAttention<num_heads=2>(x, y, z, packed_bias, lengths)",
        'out = com.microsoft.MultiHeadAttention<num_heads=2>(x, y, z, "", flags, scores)',
        "out, k, v = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, y, z)",
        "out = Attention<q_num_heads=2, kv_num_heads=1, is_causal=1>(x, key, value, scores)",
        'out, k, v = Attention<q_num_heads=2, kv_num_heads=1, is_causal=1>(x, key, value, "", cache, cache)',
        "out = com.microsoft.RotaryEmbedding(x, positions, cos, sin)",
        "out = com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=8>(x, offset, half_cos, half_cos)",
        "out = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(x, y)",
        "out = GatherND(x, pairs)",
        "out = GatherND<batch_dims=1>(x, pairs)",
        'out = Einsum<equation="bik,bjk->bij">(x, y)',
    ],
)
def test_bind_operator_matches_onnxruntime(node_text):
    node = onnx.parser.parse_node(node_text)
    feed = {name: ARRAYS[name] for name in node.input if name}
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    opsets = [onnx.helper.make_opsetid("", 23), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph([node], "graph", inputs, outputs)
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    expected = open_session(model.SerializeToString(), 1).run(None, feed)

    operator = bind_operator(ir.from_proto(model).graph[0], 23)
    results = operator(*(torch.from_numpy(ARRAYS[name]) if name else None for name in node.input))
    results = dict(zip(node.output, results if isinstance(results, tuple) else [results], strict=False))
    for output, expected_values in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(results[output.name], expected_values, atol=2e-5)
