"""Random graphs are analyzed, run in torch and exported, and agree with onnxruntime at each stage."""

import numpy as np
import onnx
import pytest
import torch

from bench.harness import predict_outputs
from swishpress.execution.student import Student
from swishpress.files import File
from swishpress.graph.analysis.size import compute_model_size
from swishpress.graph.loading import analyze_model
from swishpress.importers.model_file import read_model
from swishpress.methods.factorization import Factorizer
from swishpress.methods.reconstruction import LayerTargets, reconstruct_layers
from tests.helpers.assertions import describe_model_interface
from tests.helpers.random_graphs import RandomGraph
from tests.helpers.training import create_calibration, create_objective, serialize_network

ROW_COUNT = 42


@pytest.mark.parametrize("seed", range(60))
def test_interpreter_on_random_graph_matches_onnxruntime_and_round_trips(tmp_path, seed):
    graph = RandomGraph(seed)
    path = graph.save(tmp_path / "model.onnx")
    x = graph.rows(ROW_COUNT)
    expected = predict_outputs(path.read_bytes(), x).reshape(ROW_COUNT, -1)
    tolerance = (3e-2 if graph.type_name == "float16" else 2e-4) * np.abs(expected).max()
    model = analyze_model(read_model(File.from_path(path), None).content)
    assert compute_model_size(model).multiplications == graph.multiplications

    student = Student.from_model(model, torch.device("cpu"))
    assert not student.interpreter.boundary_nodes
    np.testing.assert_allclose(student(student.build_batch({"x": x}))[0], expected, rtol=0, atol=tolerance)

    full_ranks = LayerTargets({layer.key: min(layer.shape) for layer in model.layers})
    factorizer = Factorizer(create_calibration(create_objective(path, x)))
    exported = serialize_network(reconstruct_layers(factorizer, full_ranks))
    onnx.checker.check_model(exported, full_check=True)
    assert describe_model_interface(exported) == describe_model_interface(path.read_bytes())
    # Weights that were stored in float16 are exported in float16, which rounds the new factors.
    if any(layer.stored_dtype != layer.dtype for layer in model.layers):
        tolerance *= 30
    np.testing.assert_allclose(predict_outputs(exported, x).reshape(ROW_COUNT, -1), expected, rtol=0, atol=tolerance)
