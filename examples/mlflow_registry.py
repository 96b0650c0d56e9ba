"""Compress a model from MLflow's registry, and register the result with its metrics and report.

    python -m examples.mlflow_registry models:/churn/3 rows.csv churn-small '{"goal": "smallest"}'

The optional last argument is a JSON object of Swishpress options. MLFLOW_TRACKING_URI selects the tracking server. The
model must have MLflow's ONNX flavor. A failed job raises, so nothing is registered and the script exits with an error.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import mlflow
import onnx

import swishpress


def sanitize_metric_name(name: str) -> str:
    """Replace the characters that MLflow rejects in a metric name, such as the @ in recall@0.5."""
    return re.sub(r"[^\w. -]", "_", name)


def compress_registered_model(source_uri: str, dataset_path: str, result_name: str, **options: Any) -> str:
    """Compress the model at `source_uri`, register the result as `result_name`, and return its version number."""
    model_directory = Path(mlflow.artifacts.download_artifacts(source_uri))
    original = mlflow.models.Model.load(model_directory)
    with mlflow.start_run(run_name=f"compress {source_uri}"):
        mlflow.log_params({"source": source_uri, **options})
        result = swishpress.compress(model_directory / original.flavors["onnx"]["data"], dataset_path, **options)
        report = result.report
        mlflow.log_dict(report.model_dump(mode="json"), "report.json")
        mlflow.log_text(report.html(), "report.html")
        model_info = mlflow.onnx.log_model(
            onnx.load_model_from_string(result.model),
            name="model",
            signature=original.signature,
            pip_requirements=["onnxruntime"],
            save_as_external_data=False,
        )
        for prefix, summary in (("original", report.original), ("compressed", report.compressed)):
            metrics = {"multiplications": summary.multiplications, "bytes": summary.bytes, **summary.quality}
            prefixed_metrics = {f"{prefix}/{sanitize_metric_name(name)}": value for name, value in metrics.items()}
            mlflow.log_metrics(prefixed_metrics, model_id=model_info.model_id)
        tags = {"verdict": report.verdict, "source": source_uri}
        return str(mlflow.register_model(model_info.model_uri, result_name, tags=tags).version)


def main(source_uri: str, dataset_path: str, result_name: str, options_json: str = "{}") -> None:
    version = compress_registered_model(source_uri, dataset_path, result_name, **json.loads(options_json))
    print(f"models:/{result_name}/{version}")


if __name__ == "__main__":
    main(*sys.argv[1:])
