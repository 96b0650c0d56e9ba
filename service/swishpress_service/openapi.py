"""Post-process the OpenAPI document."""

from typing import Any

from swishpress.api.errors import Code
from swishpress.api.options import Options
from swishpress.jobs.job import Failure, Job, Status, Upload
from swishpress.progress import Progress
from swishpress_service.dependencies import EXAMPLE_JOB_ID
from swishpress_service.form import CompressForm, VerifyForm, build_field_schemas
from swishpress_service.problems import Problem

_QUEUED_EXAMPLE = Job(
    id=EXAMPLE_JOB_ID,
    status=Status.QUEUED,
    progress=Progress(stage="queued", fraction=0),
    options=Options(target=["count"]),
    uploads=[
        Upload(field="model", name="model.onnx", bytes=812_345),
        Upload(field="dataset", name="rides.csv", bytes=1_156_736),
    ],
    metadata={"run": "42"},
    error=None,
    attempt=0,
    created_at="2027-01-02T09:30:00Z",
    started_at=None,
    finished_at=None,
    report=None,
)
_RUNNING_EXAMPLE = _QUEUED_EXAMPLE.model_copy(
    update={
        "status": Status.RUNNING,
        "progress": Progress(stage="tuning", fraction=0.4),
        "attempt": 1,
        "started_at": _QUEUED_EXAMPLE.created_at,
    }
)
_FAILED_EXAMPLE = _RUNNING_EXAMPLE.model_copy(
    update={
        "status": Status.FAILED,
        "progress": Progress(stage="done", fraction=1),
        "error": Failure(
            code=Code.INVALID_DATASET, detail="Row 7, column 'hour' is empty. Fill it in or remove the row."
        ),
        "finished_at": _QUEUED_EXAMPLE.created_at,
    }
)


def finalize_spec(spec: dict[str, Any]) -> dict[str, Any]:
    schemas = spec["components"]["schemas"]
    schemas["Problem"] = Problem.model_json_schema(ref_template="#/components/schemas/{model}", mode="serialization")
    del schemas["Problem"]["$defs"]
    schemas["Job"]["examples"] = [
        job.model_dump(mode="json") for job in (_QUEUED_EXAMPLE, _RUNNING_EXAMPLE, _FAILED_EXAMPLE)
    ]
    schemas["JobPage"]["examples"] = [
        {"items": [_RUNNING_EXAMPLE.model_dump(mode="json", exclude={"report"})], "next": None}
    ]
    schemas["CompressForm"]["properties"] = build_field_schemas(CompressForm)
    schemas["VerifyForm"]["properties"] = build_field_schemas(VerifyForm)
    # List the routes that start a job first.
    spec["paths"] = {path: spec["paths"][path] for path in ("/compress", "/verify", *spec["paths"])}
    schemas["VerifyForm"]["examples"] = [
        {"original": "@model.onnx", "candidate": "@int8.onnx", "dataset": "@rides.csv"}
    ]
    schemas["CompressForm"]["examples"] = [{"model": "@model.onnx", "dataset": "@rides.csv", "target": ["count"]}]
    # FastAPI adds its own 422 schema to every route with a parameter, but the service sends only `Problem`.
    for operation in (operation for path in spec["paths"].values() for operation in path.values()):
        if "application/json" in operation["responses"].get("422", {}).get("content", ()):
            del operation["responses"]["422"]
    spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    # A key is required only if the operator has configured keys.
    spec["security"] = [{"key": []}, {}]
    for unused_name in ("HTTPValidationError", "ValidationError"):
        del schemas[unused_name]
    return spec
