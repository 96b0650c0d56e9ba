import numpy as np
import pytest

from bench.workloads import write_onnx_graph
from swishpress.graph.analysis.channels import find_channels
from swishpress.graph.loading import load_model


@pytest.mark.parametrize(
    "hidden_lines",
    [
        ["h = Softmax(z)"],
        ["r = Reshape(z, heads)", "t = Transpose<perm=[0,2,1]>(r)", "h = Flatten(t)"],
        ["a, b = Split<axis=1>(z, uneven)", "h = Concat<axis=1>(b, a)"],
        ["s = Shape<start=1>(z)", "f = Cast<to=1>(s)", "h = Div(z, f)"],
    ],
)
def test_find_channels_with_operator_that_mixes_or_counts_channels_finds_no_hidden_group(tmp_path, hidden_lines):
    weights = {"w": np.ones((4, 12), "f"), "v": np.ones((12, 2), "f"), "heads": [-1, 3, 4], "uneven": [5, 7]}
    lines = ["z = MatMul(x, w)", *hidden_lines, "y = MatMul(h, v)"]
    path = write_onnx_graph(tmp_path / "model.onnx", "(float[n,4] x) => (float[n,2] y)", lines, weights)
    assert not any(channels.producers for channels in find_channels(load_model(path.read_bytes())))
