import numpy as np
import onnx
import onnx_ir as ir
import pytest

from bench.workloads import write_onnx_graph
from swishpress.graph.analysis.size import compute_model_size
from swishpress.graph.loading import load_model
from swishpress.graph.serialization import serialize_model
from swishpress.targets.sessions import open_session


@pytest.mark.parametrize("dtype", [ir.DataType.INT4, ir.DataType.INT8])
def test_sink_branches_with_blockwise_weights_stores_them_once_and_loads(tmp_path, dtype):
    rng = np.random.default_rng(0)
    levels = rng.integers(-7, 8, (64, 32))
    weights = {"levels": levels.astype(dtype.numpy()), "scales": np.full((2, 32), 0.01, np.float32)}
    branch = "branch () => (float[n,32] result) {{ product = MatMul(x, matrix) result = {}(product) }}"
    nodes = [
        "matrix = DequantizeLinear<axis=0, block_size=32>(levels, scales)",
        f"y = If(flag) <then_branch={branch.format('Tanh')}, else_branch={branch.format('Sin')}>",
    ]
    signature = "(float[n,64] x, bool flag) => (float[n,32] y)"
    path = write_onnx_graph(tmp_path / "model.onnx", signature, nodes, weights, opset=21, ir_version=10)
    exported = bytes(serialize_model(load_model(path.read_bytes()).onnx))

    graph = onnx.load_from_string(exported).graph
    assert [node.op_type for node in graph.node] == ["If"]
    assert {tensor.name for tensor in graph.initializer} == {"levels", "scales"}
    assert compute_model_size(load_model(exported)).multiplications == levels.size
    x = rng.normal(size=(3, 64)).astype(np.float32)
    for flag, activation in ((True, np.tanh), (False, np.sin)):
        (actual,) = open_session(exported, 1).run(None, {"x": x, "flag": np.array(flag)})
        np.testing.assert_allclose(actual, activation(x @ levels / 100), atol=0.02)
