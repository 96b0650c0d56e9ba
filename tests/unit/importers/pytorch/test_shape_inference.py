"""The input shapes of a scripted model are inferred from the shapes that it runs on."""

import zipfile

import pytest
import torch
from torch import nn

from swishpress import SwishpressError
from swishpress.importers.pytorch.shape_inference import infer_input_specs
from swishpress.importers.pytorch.torchscript_reader import read_torchscript
from tests.helpers.torch_files import import_as_onnx, save_module


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(15, 4)
        self.actor = nn.Linear(9, 2)
        self.register_buffer("scale", torch.ones(3))


class HistoryPolicy(Policy):
    def forward(self, x):
        return self.actor(torch.cat([x[:, :5], self.encoder(x[:, 5:])], 1))


class BroadcastingPolicy(Policy):
    def forward(self, x):
        return self.actor(x[:, :9]) + (x[:, 9:] * self.scale).sum(1, keepdim=True)


class LastColumnsPolicy(Policy):
    def forward(self, x):
        return self.actor(x[:, -9:])


class UnbatchedPolicy(Policy):
    def forward(self, x):
        x[3:6] *= 0.25
        return self.actor(x)


class TwoInputPolicy(Policy):
    def forward(self, x, history):
        return self.actor(torch.cat([x, self.encoder(history)], 1))


class ConcatenatingPolicy(Policy):
    def forward(self, x, goal):
        return self.actor(torch.cat([x, goal], 1))


@pytest.mark.parametrize(
    ("module_class", "expected_shapes", "expects_any_width"),
    [
        (HistoryPolicy, [(7, 20)], False),
        (BroadcastingPolicy, [(7, 12)], False),
        (LastColumnsPolicy, [(7, 15)], True),
        (UnbatchedPolicy, [(9,)], False),
        (TwoInputPolicy, [(7, 5), (7, 15)], False),
    ],
)
def test_infer_input_specs_of_scripted_model_finds_shapes(tmp_path, module_class, expected_shapes, expects_any_width):
    with zipfile.ZipFile(save_module("script", module_class(), None, tmp_path / "model")) as archive:
        specs, accepts_any_width = infer_input_specs(read_torchscript(archive))
    assert [spec.shape for spec in specs] == expected_shapes
    assert accepts_any_width == expects_any_width


def test_import_with_ambiguous_shapes_is_refused(tmp_path):
    with pytest.raises(SwishpressError, match=r"unsupported_model.*several fit.*torch\.onnx\.export"):
        import_as_onnx(save_module("script", ConcatenatingPolicy(), None, tmp_path / "model"))
