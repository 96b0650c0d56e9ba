"""Jobs on a model that takes one string per row."""

import numpy as np
import onnx
import onnx.parser

import swishpress

MODEL = """
<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 2]>
model (float[N, 4] x, string[N] category) => (float[N, 1] y) {
    code = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_floats = [0.0, 1.0]>(category)
    axes = Constant<value_ints = [1]>()
    offset = Unsqueeze(code, axes)
    features = Add(x, offset)
    hidden = MatMul(features, first)
    activations = Tanh(hidden)
    y = MatMul(activations, second)
}
"""


def test_compress_with_rank_one_string_input_succeeds(tmp_path):
    rng = np.random.default_rng(0)
    first = rng.normal(0, 0.1, (4, 64)).astype(np.float32)
    second = rng.normal(0, 0.5, (64, 1)).astype(np.float32)
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(first, "first"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(second, "second"))
    onnx.save(model, tmp_path / "model.onnx")
    x = rng.normal(size=(1000, 4)).astype(np.float32)
    category = rng.choice(["a", "b"], len(x))
    y = np.tanh(np.where(category[:, None] == "b", x + 1, x) @ first) @ second + rng.normal(0, 0.3, (len(x), 1))
    np.savez(tmp_path / "data.npz", x=x, category=category, y=y)

    result = swishpress.compress(tmp_path / "model.onnx", tmp_path / "data.npz", goal="smallest", step_budget=200)

    assert result.report.verdict == "confirmed"
    assert {"rmse", "input_effects"} <= {check.metric for check in result.report.checks}
