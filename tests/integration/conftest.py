"""Fixtures for the tests of transformers and of large models."""

import pytest

from tests.helpers.configs import replace_config
from tests.helpers.transformer_models import export_transformer


@pytest.fixture(scope="session")
def transformer_paths(tmp_path_factory):
    """The path of an ONNX export for each family. Only `llama` has a key-value cache."""
    directory = tmp_path_factory.mktemp("transformers")
    return {
        family: export_transformer(family, directory / f"{family}.onnx", use_cache=family == "llama")
        for family in ("gpt2", "bert", "vit", "llama")
    }


@pytest.fixture
def as_if_large(monkeypatch):
    """Lower the size thresholds, so that a tiny model takes the code paths for millions of weights."""
    monkeypatch.setattr("swishpress.graph.serialization._MAX_PROTOBUF_WEIGHT_BYTES", 0)
    replace_config(monkeypatch, "planning", max_small_weight_count=0)
    replace_config(monkeypatch, "training.teacher", max_batch_value_count=10**6)
    replace_config(monkeypatch, "training.optimizers.preconditioner", min_adapter_weights=512)
    replace_config(monkeypatch, "methods.calibration", max_gradient_values=0)
