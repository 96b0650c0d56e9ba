"""Compressed models in MLflow's model registry and in OpenVINO."""

import onnx
import pytest

import swishpress
from bench.harness import compute_output_distance, count_multiplications, predict_outputs
from swishpress.targets.quantization_spec import INT8_DYNAMIC
from tests.helpers.students import quantize_uniformly
from tests.helpers.training import create_objective, serialize_network

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def disable_telemetry(monkeypatch):
    """MLflow and OpenVINO send usage data at import time unless these variables are set."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("CI", "true")


@pytest.mark.filterwarnings("ignore:::mlflow", "ignore:::sqlalchemy")
def test_mlflow_example_registers_only_successful_result(classifier, tmp_path, monkeypatch):
    import mlflow

    from examples.mlflow_registry import compress_registered_model

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    with mlflow.start_run():
        model = onnx.load(classifier.model)
        mlflow.onnx.log_model(model, name="model", registered_model_name="churn", pip_requirements=["onnxruntime"])
    arguments = ("models:/churn/1", str(classifier.dataset), "churn-small")
    assert compress_registered_model(*arguments, limits={"log_loss": 0.01}) == "1"
    with pytest.raises(swishpress.SwishpressError):
        compress_registered_model(*arguments, max_multiplications=10)

    client = mlflow.MlflowClient()
    (version,) = client.search_model_versions("name = 'churn-small'")
    assert client.get_model_version("churn-small", "1").tags["verdict"] == "confirmed"
    report = swishpress.Report(**mlflow.artifacts.load_dict(f"runs:/{version.run_id}/report.json"))
    registered_model = mlflow.onnx.load_model("models:/churn-small/1").SerializeToString()
    metrics = client.get_run(version.run_id).data.metrics
    assert metrics["compressed/multiplications"] == report.compressed.multiplications == 3600
    assert count_multiplications(registered_model) == 3600
    assert metrics["compressed/recall_0.5"] == report.compressed.quality["recall@0.5"]
    served_outputs = mlflow.pyfunc.load_model("models:/churn-small/1").predict({"x": classifier.test_x})["y"]
    assert (
        compute_output_distance(served_outputs, predict_outputs(classifier.model.read_bytes(), classifier.test_x))
        < 0.05
    )


def test_openvino_outputs_match_onnxruntime_for_each_precision(regressor):
    import openvino

    def run_job(**options):
        return swishpress.compress(regressor.model, regressor.dataset, step_budget=0, tolerance=0.2, **options)

    def measure_runtime_difference(model):
        compiled_model = core.compile_model(core.read_model(model), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return compute_output_distance(compiled_model(regressor.test_x)[0], predict_outputs(model, regressor.test_x))

    core = openvino.Core()
    storage_results = [run_job(max_bytes=10_000), run_job(max_bytes=7000)]
    assert [result.report.delivered.precision for result in storage_results] == ["float16_storage", "int8_storage"]
    for result in (run_job(), run_job(goal="smallest"), *storage_results):
        assert measure_runtime_difference(result.model) < 1e-4

    student = create_objective(regressor.model, regressor.x).teacher.network
    quantized = quantize_uniformly(student, {"x": regressor.x}, INT8_DYNAMIC, layer_indices=[1, 2])
    # The two runtimes may round an activation on a quantization boundary in opposite directions.
    assert measure_runtime_difference(serialize_network(quantized)) < 0.005
