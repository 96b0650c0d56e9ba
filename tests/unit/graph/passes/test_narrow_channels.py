"""Channels are pruned through every exported operator pattern that does not mix them."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bench.harness import compute_rms, predict_outputs
from bench.workloads import write_onnx_graph
from swishpress.graph.analysis.channels import find_channels
from swishpress.graph.loading import load_model
from swishpress.methods.method import LayerRank
from tests.helpers.assertions import describe_model_interface
from tests.helpers.training import create_objective, create_pruner, serialize_network

WIDTH = 12


def apply_gate(gate, values):
    return F.silu(gate) * values


def apply_decomposed_layer_norm(hidden):
    centered = hidden - hidden.mean(-1, keepdim=True)
    return F.silu(centered / (centered.pow(2).mean(-1, keepdim=True) + 1).sqrt())


# Each value is the first layer's output size as a multiple of WIDTH, and the function between the two layers.
ACTIVATIONS = {
    "glu": (2, lambda h: F.glu(h, -1)),
    "chunk": (2, lambda h: apply_gate(*h.chunk(2, -1))),
    "split": (2, lambda h: apply_gate(*h.split(WIDTH, -1))),
    "slices": (2, lambda h: apply_gate(h[:, :WIDTH], h[:, WIDTH:])),
    "flatten": (1, lambda h: F.silu(h).flatten(1)),
    "view": (1, lambda h: F.silu(h.view(-1, 1, WIDTH)).view(-1, WIDTH)),
    "view by size": (1, lambda h: F.silu(h).view(h.size(0), WIDTH)),
    "unsqueeze": (1, lambda h: F.silu(h.unsqueeze(1)).squeeze(1)),
    "layer norm": (1, apply_decomposed_layer_norm),
    "transposed": (1, lambda h: F.silu(h.t() * torch.full((WIDTH, 1), 0.7)).t()),
}


class RedundantMlp(nn.Module):
    """Every hidden channel has a duplicate, so half of them can be pruned without error."""

    def __init__(self, repeat_count, activation):
        super().__init__()
        self.first = nn.Linear(4, repeat_count * WIDTH)
        self.last = nn.Linear(WIDTH, 2)
        self.activation = activation
        for parameter in self.first.parameters():
            parameter.data[1::2] = parameter.data[::2]

    def forward(self, x):
        return self.last(self.activation(self.first(x)))


def assert_width_can_be_halved(path, x):
    expected = predict_outputs(path.read_bytes(), x)
    pruner = create_pruner(create_objective(path, x))
    allocation = {
        unit: WIDTH // 2 if unit.producers else unit.width
        for unit in pruner.allocate_sizes(0.9)
        if not isinstance(unit, LayerRank)
    }
    student = pruner.apply_allocation(allocation)
    exported = serialize_network(student)
    onnx.checker.check_model(exported, full_check=True)
    assert describe_model_interface(exported) == describe_model_interface(path.read_bytes())
    assert 2 * load_model(exported).multiplications == load_model(path.read_bytes()).multiplications
    assert [channels.width for channels in find_channels(student.model) if channels.producers] == [WIDTH // 2]
    assert compute_rms(predict_outputs(exported, x) - expected) < 0.01 * expected.std()


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("activation_name", ACTIVATIONS)
def test_narrow_channels_on_torch_export_preserves_outputs(tmp_path, activation_name, opset):
    torch.manual_seed(0)
    x = torch.randn(300, 4)
    path = tmp_path / "model.onnx"
    module = RedundantMlp(*ACTIVATIONS[activation_name])
    settings = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "n"}, "y": {0: "n"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x[:2],), path, opset_version=opset, dynamo=False, **settings)
    assert_width_can_be_halved(path, x.numpy())


def test_narrow_channels_with_weights_on_the_left_preserves_outputs(tmp_path):
    rng = np.random.default_rng(0)
    weights = {
        "first": rng.normal(size=(WIDTH // 2, 4)).repeat(2, 0).astype("f"),
        "bias": rng.normal(size=(WIDTH // 2, 1)).repeat(2, 0).astype("f"),
        "last": rng.normal(size=(2, WIDTH)).astype("f"),
    }
    lines = [
        "t = Transpose(x)",
        "p = MatMul(first, t)",
        "z = Add(p, bias)",
        "h = Tanh(z)",
        "u = MatMul(last, h)",
        "y = Transpose(u)",
    ]
    path = write_onnx_graph(tmp_path / "model.onnx", "(float[n,4] x) => (float[n,2] y)", lines, weights)
    assert_width_can_be_halved(path, rng.normal(size=(300, 4)).astype("f"))
