"""Build small ONNX models around the nodes that a test is about."""

import numpy as np

from bench.workloads import write_onnx_graph
from tests.helpers.workloads import save_npz


def write_mlp_with_nodes(tmp_path, middle, ending=("y = MatMul(h3, w3)",), output="float[n,4] y", **extra_weights):
    """Write a 5-24-24-24-4 MLP whose two hidden matrices have rank 3, and a dataset for it.

    The nodes `middle` compute `m` from `h2`, and the nodes `ending` compute `output` from `h3`. Return the model's
    path, the dataset's path and the dataset's rows.
    """
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=(24, 3)) @ rng.normal(size=(3, 24)) / 12 for name in ("w1", "w2")}
    weights["w0"] = rng.normal(size=(5, 24))
    weights["w3"] = rng.normal(size=(24, 4))
    initializers = {name: matrix.astype(np.float32) for name, matrix in weights.items()} | extra_weights
    lines = ["z1 = MatMul(x, w0)", "h1 = Tanh(z1)", "z2 = MatMul(h1, w1)", "h2 = Tanh(z2)", *middle]
    lines += ["z3 = MatMul(m, w2)", "h3 = Tanh(z3)", *ending]
    model = write_onnx_graph(tmp_path / "model.onnx", f"(float[n,5] x) => ({output})", lines, initializers)
    x = rng.normal(size=(400, 5)).astype(np.float32)
    return model, save_npz(tmp_path, x=x), x
