"""Names and values that callers and stored data depend on. A later version may add to them, and never change them.

The reference is the OpenAPI document of release 958c63e, which has every route, option and report field.
"""

import json
from pathlib import Path

import pytest
from fastapi import UploadFile

from swishpress import Options, Report
from swishpress.jobs import schema
from swishpress.jobs.backend import Backend
from swishpress.jobs.settings import Settings
from swishpress.search.checkpoint import SearchState
from swishpress_service.app import create_app
from swishpress_service.form import CompressForm
from swishpress_service.submit import submit_job

RELEASED_SPEC = json.loads((Path(__file__).parents[1] / "released/958c63e/openapi.json").read_text())
# Schema keywords that hold prose, which may be reworded.
DOCUMENTATION_KEYWORDS = {"description", "summary", "title", "example", "examples"}
# Lists in which order means nothing.
SET_KEYWORDS = {"enum", "required", "tags"}


def find_missing(actual, expected, path):
    """Yield the path of each value in the `expected` JSON that `actual` lacks or has changed."""
    keyword = path.rpartition("/")[2]
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in DOCUMENTATION_KEYWORDS and keyword != "properties":
                continue
            if key in actual:
                yield from find_missing(actual[key], value, f"{path}/{key}")
            else:
                yield f"{path}/{key}"
    elif keyword in SET_KEYWORDS and isinstance(expected, list):
        yield from (f"{path}/{value}" for value in expected if value not in actual)
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) >= len(expected):
        for index, value in enumerate(expected):
            yield from find_missing(actual[index], value, f"{path}/{index}")
    elif actual != expected:
        yield path


@pytest.fixture(scope="module")
def spec():
    return create_app(Settings()).openapi()


def test_find_missing_with_renamed_field_and_changed_default_reports_both():
    expected = {"properties": {"summary": {"title": "a"}, "seed": {"default": 0, "description": "a"}}}
    actual = {"properties": {"synopsis": {"title": "a"}, "seed": {"default": 1, "description": "b"}}}
    assert list(find_missing(actual, expected, "")) == ["/properties/summary", "/properties/seed/default"]


@pytest.mark.parametrize("section", ["paths", "components"])
def test_openapi_against_release_keeps_operation_ids_components_fields_and_defaults(spec, section):
    # Only the report of a verify job omits this field, and the release had no such job.
    expected_changes = {"components": ["components/schemas/ModelFigures/required/multiplications"], "paths": []}
    assert list(find_missing(spec[section], RELEASED_SPEC[section], section)) == expected_changes[section]


def test_report_against_release_requires_no_new_field(spec):
    """A stored report lacks every field that was added after it was written."""
    for name in Report.model_json_schema()["$defs"].keys() | {"Report"}:
        if name in RELEASED_SPEC["components"]["schemas"]:
            released_fields = RELEASED_SPEC["components"]["schemas"][name].get("required", [])
            assert set(spec["components"]["schemas"][name].get("required", [])) <= set(released_fields), name


def test_options_with_defaults_serialize_as_released():
    """The dump is stored with each job and hashed into its fingerprint, so new options must be omitted when unset."""
    assert Options().model_dump() == {
        "target": [],
        "ignore": [],
        "features": [],
        "group": None,
        "task": None,
        "classes": [],
        "activation": None,
        "goal": "rank",
        "rank_ratio": None,
        "tolerance": 0.01,
        "derivative_tolerance": None,
        "time_budget": 300,
        "batch_size": 1,
        "threads": 1,
        "seed": 0,
        "device": "auto",
    }


@pytest.mark.parametrize(
    ("fields", "expected_fingerprint"),
    [
        ({}, "fc05e7b185e55d7e97a687ad767576d2458a20ce166de1164147af737ba88eab"),
        (
            {
                "goal": "closest",
                "max_bytes": 1000,
                "limits": '{"Recall@0.1": 0.02}',
                "features": ["a", "é"],
                "segment": ["region"],
                "int8": False,
                "metadata": '{"run": "7"}',
            },
            "b608fa9ffbf8df78bf3444edd27637d5ef8c8ae52d1211c9aa20f4d3f03ec68f",
        ),
    ],
)
def test_submit_with_idempotency_key_stores_released_fingerprint(tmp_path, fields, expected_fingerprint):
    backend = Backend(Settings(data_dir=tmp_path, broker_url=f"redis+socket://{tmp_path}/no-broker"))
    (tmp_path / "upload").write_bytes(b"content")
    with (tmp_path / "upload").open("rb") as model, (tmp_path / "upload").open("rb") as dataset:
        form = CompressForm(model=UploadFile(model, size=7), dataset=UploadFile(dataset, size=7), **fields)
        row = submit_job(backend, form, "", "key")
    backend.database.engine.dispose()
    assert row["fingerprint"] == expected_fingerprint


def test_checkpoint_state_round_trip_keeps_every_released_key():
    """The parser ignores unknown keys, so a renamed field would be dropped silently on resume."""
    hyperparameters = {"rate": 0.1, "decay": 0.01, "jitter": 0.2, "trust": 0.75}
    trial = {
        "parent": 0,
        "action": "prune",
        "hyperparameters": hyperparameters,
        "steps": 300,
        "layers": 3,
        "multiplications": 42,
        "distance": 0.05,
        "risk": 0.6,
    }
    tuning = {
        "steps": 300,
        "kept_step": 200,
        "signal": "outputs",
        "distance_before": 0.1,
        "distance_after": 0.05,
        "curve": [[0, 0.1]],
    }
    state = {
        "job": "digest",
        "seconds": 6.5,
        "steps": 300,
        "work": 1e9,
        "doubt": {"strictness": 2.0, "suggests_mismatch": True},
        "trials": [trial],
        "saved": [{"trial": 1, "precision": "int8", "tuning": tuning, "hyperparameters": hyperparameters}],
    }
    written_state = json.loads(SearchState.model_validate_json(json.dumps(state)).model_dump_json())
    assert list(find_missing(written_state, state, "state")) == []


def test_database_schema_keeps_released_tables_and_columns():
    released_columns = {
        "jobs": "number id owner status stage fraction best_multiplications device options uploads metadata error "
        "report idempotency_key fingerprint webhook_url webhook_tries attempt losses finish_requested lease_until "
        "webhook_due uploads_idle_since created_at started_at finished_at",
        "owners": "name last_turn",
        "litter": "job_id due",
        "workers": "id device host alive_until",
        "totals": "name value",
    }
    for table, columns in released_columns.items():
        assert set(columns.split()) <= {column.name for column in schema.metadata.tables[table].columns}


def test_settings_keep_released_names():
    released_names = (
        "data_dir database_url store_url broker_url api_keys max_upload_bytes stall_seconds max_queued_jobs "
        "max_time_budget source_prefixes webhook_hosts webhook_secret keep_uploads_seconds keep_results_seconds "
        "concurrency job_memory_bytes lease_seconds max_attempts grace_seconds"
    )
    assert set(released_names.split()) <= set(Settings.model_fields)
