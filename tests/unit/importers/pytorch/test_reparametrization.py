"""Weights that a state dict stores as several tensors are reconstructed."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from bench.workloads import build_swish_mlp
from tests.helpers.torch_files import assert_import_matches_module, save_module


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.spectral_norm,
        *(functools.partial(nn.utils.parametrizations.weight_norm, dim=dim) for dim in (0, 1, None)),
        lambda layer: prune.random_unstructured(prune.l1_unstructured(layer, "weight", 0.5), "bias", 0.5),
    ],
)
def test_import_with_reparametrized_weights_matches_module(tmp_path, inputs, reparametrize):
    module = build_swish_mlp(5, 9, 9, 2)
    for layer in module[::2]:
        reparametrize(layer)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(1 + torch.rand_like(parameter))
    assert_import_matches_module(save_module("state", module, inputs, tmp_path / "model"), module, inputs)
