import numpy as np
import pytest

from swishpress.graph.loading import load_model
from swishpress.graph.serialization import serialize_model
from tests.helpers.fused_models import write_fused_encoder
from tests.helpers.transformer_models import generate_transformer_rows, run_transformer


@pytest.mark.parametrize(
    ("mask", "attributes", "layer_count"),
    [
        ("lengths", "", 12),
        ("flags", ", scale=0.7, mask_filter_value=-2.0", 12),
        ("", ", unidirectional=0", 12),
        ("lengths", ", unidirectional=1", 6),
    ],
)
def test_expand_fused_attention_preserves_outputs(tmp_path, mask, attributes, layer_count):
    original = write_fused_encoder(tmp_path / "model.onnx", mask=mask, attributes=attributes).read_bytes()
    model = load_model(original)
    assert len(model.layers) == layer_count
    rows = generate_transformer_rows("bert", 8, pad_left=mask == "flags")
    actual = run_transformer(serialize_model(model.onnx), rows)[0]
    np.testing.assert_allclose(actual, run_transformer(original, rows)[0], atol=2e-5)
