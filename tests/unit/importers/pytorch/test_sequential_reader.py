"""A pickled nn.Sequential becomes a graph that computes the module's outputs."""

import pytest
from torch import nn
from torch.nn.utils import prune

from swishpress import SwishpressError
from tests.helpers.random_modules import perturb_vectors
from tests.helpers.torch_files import assert_import_matches_module, import_as_onnx, save_module


class Negation(nn.Module):
    def forward(self, x):
        return -x


def build_module_with_every_layer():
    layers = [nn.SiLU(True), nn.GELU(), nn.GELU("tanh"), nn.ELU(0.7), nn.SELU(), nn.LeakyReLU(0.2), nn.PReLU(9)]
    layers += [nn.Mish(), nn.Hardswish(), nn.Softplus(2), nn.Tanh(), nn.ReLU6(), nn.ReLU(), nn.Sigmoid()]
    layers += [nn.BatchNorm1d(9, eps=0.1), nn.LayerNorm(9), nn.Dropout(), nn.Identity(), nn.Hardtanh(-0.2, 0.3)]
    blocks = [nn.Sequential(*layers[index::4], nn.Linear(9, 9, bias=index % 2 == 1)) for index in range(4)]
    for block in blocks:
        nn.init.normal_(block[-1].weight, std=2)
    return perturb_vectors(nn.Sequential(nn.Flatten(), nn.Linear(5, 9), *blocks, nn.LogSoftmax(1)))


def test_read_sequential_pruned_in_legacy_format_gives_evaluation_behaviour(tmp_path, inputs):
    module = build_module_with_every_layer().train()
    prune.l1_unstructured(module[1], "weight", 0.5)
    assert_import_matches_module(save_module("legacy module", module, inputs, tmp_path / "model"), module, inputs)


@pytest.mark.parametrize("file_format", ["module", "legacy module"])
def test_read_sequential_with_custom_class_is_refused_with_export_command(tmp_path, inputs, file_format):
    path = save_module(file_format, nn.Sequential(nn.Linear(5, 2), Negation()), inputs, tmp_path / "model")
    with pytest.raises(SwishpressError, match=r"unsupported_model.*Negation.*torch\.onnx\.export"):
        import_as_onnx(path)
