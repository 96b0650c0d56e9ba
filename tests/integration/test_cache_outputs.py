"""A key or value cache is evaluated as an output, unless the model attends to it in the same call."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import swishpress
from bench.workloads import build_swish_mlp
from swishpress.graph.loading import load_model
from swishpress.targets.sessions import open_session

TOKENS = np.random.default_rng(0).normal(size=(400, 3, 4)).astype(np.float32)
EMPTY_CACHE = np.zeros((len(TOKENS), 0, 4), np.float32)


class CachingAttention(nn.Module):
    """`cache_use` is "attended", "written" (extended, and never read), "forwarded" (never extended) or "prefill"."""

    def __init__(self, cache_use):
        super().__init__()
        torch.manual_seed(0)
        self.cache_use = cache_use
        self.keys = build_swish_mlp(4, 32, 32, 4)
        self.head = build_swish_mlp(4, 32, 32, 2)

    def forward(self, x, past=None):
        if self.cache_use == "forwarded":
            present = past.clone()
        else:
            present = self.keys(x) if past is None else torch.cat([past, self.keys(x)], 1)
        memory = present if self.cache_use in ("attended", "forwarded") else x
        return self.head((x @ memory.transpose(1, 2)).softmax(-1) @ memory).mean(1), present


def export_attention(cache_use, directory):
    inputs = {"x": torch.from_numpy(TOKENS[:2])}
    axes = {"x": {0: "batch"}, "y": {0: "batch"}, "present": {0: "batch", 1: "total"}}
    if cache_use != "prefill":
        inputs["past"] = torch.ones(2, 5, 4)
        axes["past"] = {0: "batch", 1: "past"}
    settings = {"input_names": list(inputs), "output_names": ["y", "present"], "dynamic_axes": axes, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(CachingAttention(cache_use), tuple(inputs.values()), directory / "model.onnx", **settings)
    return directory / "model.onnx"


@pytest.mark.parametrize(
    ("cache_use", "evaluated_outputs", "empty_inputs"),
    [("attended", ["y"], ["past"]), ("written", ["y", "present"], ["past"]), ("forwarded", ["y"], [])],
)
def test_analysis_of_cache_depends_on_its_use(tmp_path, cache_use, evaluated_outputs, empty_inputs):
    model = load_model(export_attention(cache_use, tmp_path).read_bytes())
    assert model.head_names == evaluated_outputs
    assert [cache.name for cache in model.signature.caches] == empty_inputs


@pytest.mark.parametrize("cache_use", ["written", "prefill"])
def test_compress_with_unread_cache_preserves_its_values(tmp_path, cache_use):
    path = export_attention(cache_use, tmp_path)
    result = swishpress.compress(path, {"x": TOKENS}, goal="smallest", tolerance=0.1, step_budget=20)
    feed = {"x": TOKENS} if cache_use == "prefill" else {"x": TOKENS, "past": EMPTY_CACHE}
    (expected,) = open_session(path.read_bytes(), 1).run(["present"], feed)
    (actual,) = open_session(result.model, 1).run(["present"], feed)
    assert any("present" in check.metric for check in result.report.checks)
    assert actual.shape == expected.shape
    assert np.sqrt(np.mean((actual - expected) ** 2)) < 0.1 * np.sqrt(expected.var(0).mean())
