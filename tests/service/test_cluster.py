"""Real Redis, PostgreSQL and S3 servers on loopback."""

import contextlib
import io
import os
import signal
import time

import numpy as np
import obstore
import onnx
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa

from bench import chaos
from bench.cluster import read_metric
from bench.harness import compute_output_distance, predict_outputs
from bench.service import wait_until
from swishpress import Client
from swishpress.jobs.database import Database
from swishpress.jobs.settings import Settings
from tests.helpers.services import assert_problem_response, start_running_job

pytestmark = pytest.mark.slow


def test_cluster_of_two_apis_and_a_worker_serves_jobs_through_outages(servers, regressor, slow_job_fields, tmp_path):
    settings = {"source_prefixes": "s3://shared/team,s3://shared/swishpress", "max_attempts": 1}
    # Three processes start on an empty database, which crashes while they wait for the migration lock.
    with contextlib.closing(psycopg.connect(servers.settings["database_url"], autocommit=True)) as lock_connection:
        lock_connection.execute("SELECT pg_advisory_lock(hashtext('swishpress'))")
        first_process, first_api = servers.start_api("first", **settings)
        second_process, second_api = servers.start_api("second", **settings)
        worker = servers.start_worker(max_file_bytes=1000, **settings)
        wait_until(lambda: lock_connection.execute("SELECT count(*) = 3 FROM pg_locks WHERE NOT granted").fetchone()[0])
        servers.database.stop_process(signal.SIGQUIT)
    servers.database.start_process()
    wait_until(lambda: all(api.http.get("/readyz").is_success for api in (first_api, second_api)))
    bucket = servers.open_bucket()
    for key in ("team/changed.npz", "team-two/data.npz"):
        obstore.put(bucket, key, regressor.dataset)
    with np.load(regressor.dataset) as arrays:
        rows = pa.table({"x": arrays["x"].tolist(), "y": arrays["y"].ravel()})
    for index, part in enumerate([rows[:1000], rows[1000:]]):
        content = io.BytesIO()
        pq.write_table(part, content)
        obstore.put(bucket, f"team/rows.parquet/part-{index}.parquet", content.getvalue())

    blocking_job_id = start_running_job(first_api, slow_job_fields)
    changed_source_id = first_api.post_job(model=regressor.model, dataset_uri="s3://shared/team/changed.npz").json()[
        "id"
    ]
    obstore.put(bucket, "team/changed.npz", b"other rows")
    with Client(first_api.url) as client:
        job = client.submit(regressor.model, "s3://shared/team/rows.parquet", rank_ratio=0.48, metadata={"a.b": "c"})
        assert job.position == 2
        client.cancel(blocking_job_id)
    assert "changed or removed" in second_api.wait_for_job(changed_source_id)["error"]["detail"]

    # The worker's `max_file_bytes` gives even this small model an external data file.
    with Client(second_api.url) as client:
        job = client.wait(job)
        path = client.download(job, tmp_path / "out.onnx")
        assert [summary.id for summary in client.list(metadata={"a.b": "c"})] == [job.id]
    external_data_path = path.with_name(job.report.delivered.side_file.name)
    assert sorted(tmp_path.iterdir()) == sorted([path, external_data_path])
    expected = predict_outputs(regressor.model.read_bytes(), regressor.test_x)
    assert (
        compute_output_distance(predict_outputs(onnx.load(path).SerializeToString(), regressor.test_x), expected) < 0.05
    )
    for route, file in {
        "model": path,
        f"candidates/{job.report.delivered.index}/model_data": external_data_path,
    }.items():
        response = first_api.http.get(f"/jobs/{job.id}/{route}", headers={"Range": "bytes=-5"})
        assert response.content == file.read_bytes()[-5:]

    own_store_uri = f"shared/swishpress/jobs/{job.id}/uploads/0"
    for uri in ("shared/team-two/data.npz", "shared/team/../team-two/data.npz", "shared/team/absent", own_store_uri):
        assert_problem_response(
            first_api.post_job(model=regressor.model, dataset_uri=f"s3://{uri}"), 422, "invalid_request"
        )

    running_id = start_running_job(first_api, slow_job_fields)
    # Signal the whole process group, as systemd does.
    os.killpg(worker.process.pid, signal.SIGTERM)
    assert worker.process.wait(20) == 0
    assert second_api.http.get(f"/jobs/{running_id}").json()["status"] == "queued"
    assert read_metric(first_api, "swishpress_workers") == 0

    assert read_metric(first_api, "swishpress_broker_up") == 1
    servers.redis.stop_process()
    assert "swishpress_broker_up 0.0" in first_api.http.get("/metrics").text
    assert first_api.http.get("/readyz").status_code == 200
    assert first_api.http.get(f"/jobs/{job.id}").json()["status"] == "succeeded"
    assert first_api.http.get(f"/jobs/{job.id}/model").content == path.read_bytes()
    assert first_api.post_job(model=regressor.model, dataset=regressor.dataset).status_code == 202
    first_api.http.delete(f"/jobs/{job.id}")
    assert obstore.list(bucket, f"swishpress/jobs/{job.id}").collect() == []
    servers.database.stop_process(signal.SIGQUIT)
    assert "database" in assert_problem_response(first_api.http.get("/readyz"), 503, "unavailable")
    assert_problem_response(first_api.http.get(f"/jobs/{running_id}"), 503, "unavailable")
    first_process.stop_process()
    second_process.stop_process()
    servers.redis.start_process()
    servers.database.start_process()
    wait_until(servers.is_database_reachable)


def test_transaction_left_idle_is_terminated(servers):
    database = Database(Settings(database_url=f"{servers.settings['database_url']}?options=-clock_timeout%3D7s"))
    # The API maps OperationalError to a 503.
    with pytest.raises(sa.exc.OperationalError, match="idle"), database.open_transaction() as connection:
        assert connection.exec_driver_sql("SHOW idle_in_transaction_session_timeout").scalar() == "5s"
        assert connection.exec_driver_sql("SHOW lock_timeout").scalar() == "7s"
        connection.exec_driver_sql("SET idle_in_transaction_session_timeout = 1")
        time.sleep(0.1)
    database.engine.dispose()


def test_worker_after_reconnecting_keeps_pg_variables(servers):
    worker = servers.start_worker("reconnecting", PGAPPNAME="set-by-environment")
    with psycopg.connect(servers.settings["database_url"], autocommit=True) as connection:

        def list_backend_pids():
            query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'set-by-environment'"
            return {pid for (pid,) in connection.execute(query)}

        wait_until(lambda: "ready" in worker.log_path.read_text())
        old_pids = wait_until(list_backend_pids)
        for pid in old_pids:
            connection.execute("SELECT pg_terminate_backend(%s)", [pid])
        assert wait_until(lambda: list_backend_pids() - old_pids)
    worker.stop_process(signal.SIGTERM)


def test_short_chaos_run_behind_pgbouncer_completes_retried_jobs(servers):
    counts = chaos.run_chaos_test(servers, min_job_count=1, seed=0, quick=True)
    assert counts["jobs"] > counts["jobs tried again"] > 0
