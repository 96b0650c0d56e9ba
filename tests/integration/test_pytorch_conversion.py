"""A file that holds a model's code becomes a graph that computes the model's outputs, or is refused."""

import pytest
import torch
from torch import nn

from bench.workloads import build_swish_mlp
from swishpress import SwishpressError
from swishpress.importers.pytorch import convert
from swishpress.importers.pytorch.chain import find_chains
from tests.helpers.random_modules import build_random_module
from tests.helpers.torch_files import assert_import_matches_module, import_as_onnx, save_module


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Linear(9, 2)


class BranchingPolicy(Policy):
    def forward(self, x):
        return self.actor(x if bool(x.sum() > 0) else -x)


class BatchCenteringPolicy(Policy):
    def forward(self, x):
        return self.actor(x[:, :9] - x[:, :9].mean(0))


class CountingPolicy(Policy):
    def __init__(self):
        super().__init__()
        self.step_count = 0

    def forward(self, x):
        self.step_count += 1
        return self.actor(x) * min(self.step_count, 1000)


class SamplingPolicy(Policy):
    def forward(self, x):
        return torch.bernoulli(self.actor(x).sigmoid())


@pytest.mark.parametrize(("seed", "file_format"), list(enumerate(["script", "trace", "pt2", "decomposed"])))
def test_import_of_random_module_gives_evaluation_behaviour(tmp_path, seed, file_format):
    # Only a scripted module keeps its evaluation branches when it is saved in training mode.
    module = build_random_module(seed).train(file_format == "script")
    inputs = torch.randn(9, 5)
    assert_import_matches_module(save_module(file_format, module, inputs, tmp_path / "model"), module, inputs)


@pytest.mark.parametrize(
    ("module_class", "expected_message"),
    [
        (BranchingPolicy, "path that depends on its input"),
        (BatchCenteringPolicy, "depends on the other rows"),
        (CountingPolicy, "from one call to the next"),
        (SamplingPolicy, "random numbers with 'bernoulli'"),
    ],
)
def test_import_of_unverifiable_code_is_refused(tmp_path, module_class, expected_message):
    with pytest.raises(SwishpressError, match=rf"unsupported_model.*{expected_message}.*torch\.onnx\.export"):
        import_as_onnx(save_module("script", module_class(), None, tmp_path / "model"))


def test_import_with_wrong_exported_graph_is_refused(tmp_path, monkeypatch):
    module = build_swish_mlp(5, 9, 9, 2)
    monkeypatch.setattr(convert, "export_function", lambda *_: find_chains(module.state_dict())[0].build_graph("gelu"))
    with pytest.raises(SwishpressError, match="does not compute what the model does"):
        import_as_onnx(save_module("script", module, None, tmp_path / "model"))
