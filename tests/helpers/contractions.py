"""Build graphs of Einsum and Conv nodes, and list the dense layers that are found in them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bench.harness import predict_outputs
from swishpress.graph.loading import load_model
from swishpress.graph.protos import serialize_to_bytes


def build_model_bytes(nodes, input_shape, output_rank, **weights):
    """Serialize a float32 model in which `nodes` compute `y` from `x`."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * output_rank)
    initializers = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "main", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def list_verified_layers(model_bytes, x):
    """Assert that canonicalization preserves the outputs on `x`. Return the name and shape of each dense layer."""
    model = load_model(model_bytes)
    canonical_bytes = serialize_to_bytes(model.onnx)
    onnx.checker.check_model(canonical_bytes, full_check=True)
    expected = predict_outputs(model_bytes, x)
    np.testing.assert_allclose(predict_outputs(canonical_bytes, x), expected, atol=1e-5, strict=True)
    return [(layer.name, layer.shape) for layer in model.layers]


def sample_normal(*shape):
    """Return standard normal values, seeded by `shape`."""
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)
