"""Models trained on real data, compressed by a running service. Reported figures are recomputed from the files."""

import hashlib
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics

from bench.harness import (
    compute_output_distance,
    compute_rms,
    count_multiplications,
    list_weight_shapes,
    predict_outputs,
)
from bench.workloads import WORKLOADS, export_network, load_trained_workload
from tests.helpers.assertions import decode_test_mask, describe_model_interface
from tests.helpers.workloads import save_npz


def assert_report_matches_model(report, model_bytes):
    model = onnx.load_model_from_string(model_bytes)
    onnx.checker.check_model(model, full_check=True)
    assert report["compressed"]["multiplications"] == count_multiplications(model_bytes)
    assert report["compressed"]["parameters"] == sum(np.prod(tensor.dims) for tensor in model.graph.initializer)
    assert report["compressed"]["bytes"] == len(model_bytes)
    assert sum(layer["multiplications"] for layer in report["layers"]) == count_multiplications(model_bytes)
    assert report["candidates"][0]["sha256"] == hashlib.sha256(model_bytes).hexdigest()


def compute_binary_metrics(logits, y):
    probabilities = softmax(logits.astype(float), axis=1)
    return {
        "accuracy": metrics.accuracy_score(y, logits.argmax(1)),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, logits.argmax(1)),
        "auc": metrics.roc_auc_score(y, probabilities[:, 1]),
        "log_loss": metrics.log_loss(y, probabilities),
    }


def test_job_with_default_torch_export_of_regressor_reports_exact_figures(shared_directory, service, tmp_path):
    bike = load_trained_workload(replace(WORKLOADS["bike-4x256"], epochs=15), shared_directory / "data", tmp_path)
    model_path = export_network(
        bike.network, bike.x[:8], tmp_path / "model.onnx", dynamic_shapes=None, external_data=True
    )
    external_data_path = tmp_path / "model.onnx.data"
    dataset_path = tmp_path / "rides.csv"
    header = ",".join([*"abcdefghijkl", "count"])
    np.savetxt(dataset_path, np.column_stack([bike.x, bike.y]), "%.9g", ",", header=header, comments="")

    job = service.run_job(model=model_path, model_data=external_data_path, dataset=dataset_path, target="Count")

    assert job["status"] == "succeeded", job["error"]
    report = job["report"]
    original = onnx.load(model_path).SerializeToString()
    compressed = service.download_model(job)
    assert list_weight_shapes(compressed) == [(12, 256), *[(256, 85), (85, 256)] * 3, (256, 1)]
    assert [layer["rank"] for layer in report["layers"]] == [None, 85, 85, 85, None]
    assert describe_model_interface(compressed) == describe_model_interface(original)
    assert_report_matches_model(report, compressed)
    assert report["original"]["multiplications"] == count_multiplications(original) == 199_936
    assert report["original"]["parameters"] == sum(parameter.numel() for parameter in bike.network.parameters())
    assert report["original"]["bytes"] == model_path.stat().st_size + external_data_path.stat().st_size
    assert [timing["batch_size"] for timing in report["compressed"]["latency"]] == [8]

    test_mask = decode_test_mask(report["data"]["held_out_mask"], len(bike.x))
    original_outputs = predict_outputs(original, bike.x[test_mask])
    compressed_outputs = predict_outputs(compressed, bike.x[test_mask])
    original_rmse = compute_rms(original_outputs[:, 0] - bike.y[test_mask])
    compressed_rmse = compute_rms(compressed_outputs[:, 0] - bike.y[test_mask])
    assert report["original"]["quality"]["rmse"] == pytest.approx(original_rmse, rel=1e-5)
    assert report["compressed"]["quality"]["rmse"] == pytest.approx(compressed_rmse, rel=1e-5)
    assert report["checks"][0]["change"] == pytest.approx(compressed_rmse / original_rmse - 1, abs=1e-6)
    rms_distance = compute_output_distance(compressed_outputs, original_outputs)
    max_distance = np.abs(compressed_outputs - original_outputs).max() / original_outputs.std()
    assert report["distance"]["rms"] == pytest.approx(rms_distance, rel=1e-2)
    assert report["distance"]["worst_row"] == pytest.approx(max_distance, rel=1e-2)

    # The job never received the workload's own test rows.
    original_unseen_rmse = compute_rms(predict_outputs(original, bike.test_x)[:, 0] - bike.test_y)
    compressed_unseen_rmse = compute_rms(predict_outputs(compressed, bike.test_x)[:, 0] - bike.test_y)
    assert original_unseen_rmse < 0.7 * bike.test_y.std()
    assert compressed_unseen_rmse <= 1.01 * original_unseen_rmse
    assert report["verdict"] == "confirmed"


def test_job_with_state_dict_of_classifier_reports_exact_figures(shared_directory, service, tmp_path):
    rice = load_trained_workload(WORKLOADS["rice-3x48"], shared_directory / "data", tmp_path)
    torch.save(rice.network.state_dict(), tmp_path / "weights.pt")

    job = service.run_job(model=tmp_path / "weights.pt", dataset=save_npz(tmp_path, x=rice.x, y=rice.y))

    assert job["status"] == "succeeded", job["error"]
    report = job["report"]
    compressed = service.download_model(job)
    assert list_weight_shapes(compressed) == [(7, 48), *[(48, 16), (16, 48)] * 2, (48, 2)]
    assert describe_model_interface(compressed)[0] == [
        ("input", "tensor_type", 1, ["batch", 7]),
        ("output", "tensor_type", 1, ["batch", 2]),
    ]
    assert "plain chain with swish, which the labels confirm" in report["assumptions"][0]
    assert_report_matches_model(report, compressed)
    assert [timing["batch_size"] for timing in report["compressed"]["latency"]] == [1, 32, 1024]

    def compute_metrics_by_model(x, y):
        return {
            "original": compute_binary_metrics(rice.network(torch.from_numpy(x)).detach().numpy(), y),
            "compressed": compute_binary_metrics(predict_outputs(compressed, x), y),
        }

    test_mask = decode_test_mask(report["data"]["held_out_mask"], len(rice.x))
    for model_name, expected in compute_metrics_by_model(rice.x[test_mask], rice.y[test_mask]).items():
        reported = {metric: report[model_name]["quality"][metric] for metric in expected}
        assert reported == pytest.approx(expected, abs=1e-4)
    unseen_metrics = compute_metrics_by_model(rice.test_x, rice.test_y)
    assert unseen_metrics["original"]["accuracy"] > 0.9
    assert unseen_metrics["compressed"] == pytest.approx(unseen_metrics["original"], abs=0.01)
