"""Models whose dense layers are inside the branches of an If."""

import re

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bench.workloads import write_onnx_graph


def format_branch(activation, layer_input="x", matrix_names="abc"):
    """Return a three-layer MLP in ONNX's textual syntax. All branches use the same value names."""
    first, second, third = matrix_names
    nodes = f"z = MatMul({layer_input}, {first}) h = Tanh(z) v = MatMul(h, {second}) g = {activation}(v)"
    return f"branch () => (float[n,2] result) {{ {nodes} result = MatMul(g, {third}) }}"


def write_branching_mlp(path, then_branch, else_branch, *, opset=17):
    """`then_branch` is taken if the scalar input `mode` is 1. The matrices `a` to `c` and `d` to `f` are two MLPs."""
    rng = np.random.default_rng(0)
    weights = {}
    for names in ("abc", "def"):
        matrices = [rng.normal(size=(6, 32)) / 5, rng.normal(size=(32, 4)) @ rng.normal(size=(4, 32)) / 12]
        matrices.append(rng.normal(size=(32, 2)))
        weights |= {name: matrix.astype(np.float32) for name, matrix in zip(names, matrices, strict=True)}
    nodes = ["is_first = Equal(mode, one)", f"y = If(is_first) <then_branch={then_branch}, else_branch={else_branch}>"]
    constants = {"one": np.int64(1), "two": np.int64(2)}
    text = " ".join(nodes)
    initializers = {name: array for name, array in (weights | constants).items() if re.search(rf"[( ]{name}[,)]", text)}
    return write_onnx_graph(path, "(float[n,width] x, int64 mode) => (float[n,2] y)", nodes, initializers, opset)


def merge_decoder(cached_path, path):
    """Write the cached decoder at `cached_path` in the layout of Optimum's decoder_model_merged.onnx.

    The else-branch starts from empty caches, and does not read the cache inputs.
    """
    model = onnx.load(cached_path)
    graph = model.graph
    caches = {value.name: value for value in graph.input if value.name.startswith("past")}
    then_branch = helper.make_graph(graph.node, "with_past", [], graph.output)

    _, head_count, _, head_size = (axis.dim_value for axis in next(iter(caches.values())).type.tensor_type.shape.dim)
    nodes = [
        helper.make_node("Shape", ["input_ids"], ["row_count"], end=1),
        helper.make_node("Concat", ["row_count", "empty_row_shape"], ["empty_shape"], axis=0),
        helper.make_node("ConstantOfShape", ["empty_shape"], ["empty_cache"]),
    ]
    row_shape = numpy_helper.from_array(np.array([head_count, 0, head_size]), "empty_row_shape")
    else_branch = helper.make_graph([*nodes, *graph.node], "no_past", [], graph.output, [row_shape])
    for node in else_branch.node:
        node.input[:] = ["empty_cache" if name in caches else name for name in node.input]

    output_names = [value.name for value in graph.output]
    graph.ClearField("node")
    graph.node.append(
        helper.make_node("If", ["use_cache_branch"], output_names, then_branch=then_branch, else_branch=else_branch)
    )
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))
    onnx.save(model, path)
    return path
