"""A graph network is refused with the reason, in every format."""

import warnings

import onnx
import pandas as pd
import pytest
import torch
from torch import nn
from torch.jit._script import script
from torch.jit._trace import trace

from swishpress.importers.graph_networks import DeclaredInput, require_no_edge_list
from tests.helpers.assertions import assert_compress_raises

NODES = torch.rand(50, 4)
EDGES = torch.randint(50, (2, 120))
ARRAYS = {"x": NODES, "edge_index": EDGES}


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Linear(4, 4)
        self.update = nn.Linear(4, 1)

    def forward(self, x, edge_index):
        return self.update(x.index_add(0, edge_index[1], self.message(x[edge_index[0]])))


@pytest.mark.parametrize("file_format", ["onnx", "pt2", "trace", "script"])
def test_compress_graph_network_file_is_unsupported(tmp_path, file_format):
    path = tmp_path / "model.pt2"
    module = GraphNetwork().eval()
    with warnings.catch_warnings(action="ignore"):
        if file_format == "onnx":
            model = onnx.parser.parse_model(
                '<ir_version: 8, opset_import: ["": 17]> graph (float[nodes, 4] x, int64[2, edges] edge_index) => '
                "(float[2, edges, 4] y) { y = Gather(x, edge_index) }"
            )
            path.write_bytes(model.SerializeToString())
        elif file_format == "pt2":
            torch.export.save(torch.export.export(module, (NODES, EDGES)), path)
        else:
            path.write_bytes(
                (script(module) if file_format == "script" else trace(module, (NODES, EDGES))).save_to_buffer()
            )
    assert "is a graph network" in assert_compress_raises("unsupported_model", path, ARRAYS).detail


@pytest.mark.parametrize(
    ("dataset", "example_input"),
    [(ARRAYS, None), (NODES, (NODES, EDGES)), (pd.DataFrame(NODES.numpy()).add_prefix("x"), None)],
    ids=["arrays", "example_input", "frame"],
)
def test_compress_live_graph_network_is_unsupported(dataset, example_input):
    error = assert_compress_raises("unsupported_model", GraphNetwork(), dataset, example_input=example_input)
    assert "its input 'edge_index' is a list of edges" in error.detail


@pytest.mark.parametrize(
    "shapes",
    [
        {"input_ids": (2, "sequence")},
        {"x": (2, 4), "input_ids": (2, "sequence")},
        {"x": ("batch", 4), "categories": (2, 3)},
        {"edge_index": ("batch", 2)},
        {"x": ("batch", 4), "edge_index": ("batch", 2)},
        {"x": ("batch", 9, 4), "edge_index": ("batch", 2, 20)},
    ],
)
def test_require_no_edge_list_inputs_with_batch_axis_are_accepted(shapes):
    require_no_edge_list([DeclaredInput(name, shape, is_integer=name != "x") for name, shape in shapes.items()])
