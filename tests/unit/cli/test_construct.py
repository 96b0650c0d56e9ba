import json

import numpy as np
import pytest

from bench.harness import predict_outputs
from tests.helpers.cli import run_cli


def test_construct_with_formula_writes_model_and_prints_bounds(tmp_path):
    output_path = tmp_path / "net.onnx"
    arguments = ("construct", "x1*x2", "--beta", 3, "--grid", 2, "-o", output_path)
    assert "estimated" in run_cli(*arguments).output
    bounds = json.loads(run_cli(*arguments, "--radius", 1, "--json").stdout)["bound"]
    assert bounds["nonlinear_width"] == 6 + 8 + 12 + 6 * 9
    assert predict_outputs(output_path.read_bytes(), np.array([[0.3, 0.7]]))[0, 0] == pytest.approx(0.21, abs=1e-8)
