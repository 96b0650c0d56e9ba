"""A file that was recorded in training mode is refused, unless its evaluation behaviour can be recovered."""

import warnings

import pytest
import torch
from torch import nn
from torch.jit._trace import trace
from torch.nn import functional as F

from swishpress import SwishpressError
from swishpress.files import File
from swishpress.importers.model_file import read_model
from tests.helpers.torch_files import assert_import_matches_module, save_module

INPUTS = torch.randn(7, 5, generator=torch.Generator().manual_seed(0))


class Classifier(nn.Module):
    """Gives logits in training mode, and probabilities in evaluation mode."""

    def __init__(self, *layers):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(5, 8), *layers, nn.Linear(8, 3))

    def forward(self, x):
        return self.network(x) if self.training else self.network(x).softmax(-1)


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return 2 * self.model(x)


class MonteCarloDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5)


class SelfAttention(nn.Module):
    def forward(self, x):
        tokens = x.reshape(-1, 1, 2, 4)
        probability = 0.5 if self.training else 0.0
        return F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=probability).flatten(1)


def trace_quietly(module):
    with warnings.catch_warnings(action="ignore"):
        return trace(module, INPUTS)


def assert_refused(path):
    with pytest.raises(SwishpressError, match=r"unsupported_model.*training mode.*\.eval\(\) before tracing"):
        read_model(File.from_path(path))


@pytest.mark.parametrize(
    ("file_format", "build_module"),
    [
        ("trace", Classifier),
        ("trace", lambda: nn.Sequential(Classifier())),
        ("trace", lambda: nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8))),
        ("script", lambda: Wrapper(trace_quietly(Classifier()))),
        ("script", lambda: trace_quietly(Classifier(nn.Dropout())).eval()),
        ("script", lambda: Classifier(MonteCarloDropout()).eval()),
        ("pt2", lambda: Classifier(nn.Dropout())),
        ("pt2", lambda: Classifier(nn.BatchNorm1d(8))),
        ("pt2", lambda: Classifier(SelfAttention())),
        ("decomposed", lambda: nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8))),
    ],
)
def test_read_model_with_recorded_training_behaviour_is_refused(tmp_path, file_format, build_module):
    assert_refused(save_module(file_format, build_module(), INPUTS, tmp_path / "model"))


def test_read_model_with_onnx_batch_statistics_is_refused(tmp_path):
    module = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8))
    settings = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (INPUTS,), tmp_path / "model.onnx", **settings)
    assert_refused(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("file_format", "build_module"),
    [
        ("script", lambda: Wrapper(Classifier(nn.Dropout(), nn.BatchNorm1d(8)))),
        ("trace", lambda: nn.Sequential(nn.Linear(5, 8), nn.Dropout(), nn.Linear(8, 3))),
        ("pt2", lambda: nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))),
    ],
)
def test_read_model_with_recoverable_mode_gives_evaluation_behaviour(tmp_path, file_format, build_module):
    module = build_module()
    path = save_module(file_format, module, INPUTS, tmp_path / "model")
    assert_import_matches_module(path, module, INPUTS)
    assert "in evaluation mode" in read_model(File.from_path(path)).notes[0]


@pytest.mark.parametrize(
    ("file_format", "build_module"), [("pt2", Classifier), ("script", lambda: trace_quietly(Classifier()).eval())]
)
def test_read_model_with_unknown_mode_does_not_claim_evaluation_mode(tmp_path, file_format, build_module):
    (note,) = read_model(File.from_path(save_module(file_format, build_module(), INPUTS, tmp_path / "model"))).notes
    assert "evaluation mode" not in note
    assert ".eval() must have been called before" in note
