"""Prometheus metrics, read from the database and the broker at each scrape."""

import logging
from collections.abc import Iterator

import sqlalchemy as sa
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily

from swishpress.jobs.backend import Backend
from swishpress.jobs.database import Now
from swishpress.jobs.job import Status
from swishpress.jobs.routing import GPU_DEVICES, JOB_DEVICES
from swishpress.jobs.schema import jobs, totals

_logger = logging.getLogger("swishpress.api")


class MetricsCollector:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_queue_gauges()
        yield self._collect_worker_gauge()
        yield self._collect_broker_gauge()
        yield from self._collect_totals()

    def _collect_queue_gauges(self) -> Iterator[Metric]:
        query = sa.select(sa.func.count().label("count"), (Now() - sa.func.min(jobs.c.created_at)).label("age"))
        (queued,) = self._backend.database.execute_statement(query.where(jobs.c.status == Status.QUEUED))
        (running,) = self._backend.database.execute_statement(query.where(jobs.c.status == Status.RUNNING))
        yield self._collect_queue_depth()
        yield GaugeMetricFamily("swishpress_queue_age_seconds", "The age of the oldest queued job.", queued["age"] or 0)
        yield GaugeMetricFamily("swishpress_jobs_running", "Jobs that are running.", running["count"])

    def _collect_queue_depth(self) -> Metric:
        query = sa.select(jobs.c.device, sa.func.count().label("count")).where(jobs.c.status == Status.QUEUED)
        rows = self._backend.database.execute_statement(query.group_by(jobs.c.device))
        job_counts = {row["device"]: row["count"] for row in rows}
        gauge = GaugeMetricFamily("swishpress_queue_depth", "Jobs that are queued.", labels=["device"])
        for device in JOB_DEVICES:
            gauge.add_metric([device], job_counts.get(device, 0))
        return gauge

    def _collect_worker_gauge(self) -> Metric:
        worker_counts = self._backend.worker_registry.count_live_workers()
        gauge = GaugeMetricFamily("swishpress_workers", "Live workers.", labels=["device"])
        gauge.add_metric(["cpu"], worker_counts["cpu"])
        gauge.add_metric(["cuda"], sum(worker_counts[device] for device in GPU_DEVICES))
        return gauge

    def _collect_broker_gauge(self) -> Metric:
        gauge = GaugeMetricFamily("swishpress_broker_up", "1 if this API reaches the broker. No job starts without it.")
        try:
            self._backend.queue.count_messages()
        except Exception as error:
            _logger.warning("The broker is unreachable: %s", error)
            gauge.add_metric([], 0)
        else:
            gauge.add_metric([], 1)
        return gauge

    def _collect_totals(self) -> Iterator[Metric]:
        rows = self._backend.database.execute_statement(totals.select().order_by(totals.c.name))
        values = {row["name"]: row["value"] for row in rows}
        ended_jobs = CounterMetricFamily("swishpress_jobs_ended", "Jobs that ended.", labels=["status", "code"])
        stage_seconds = SummaryMetricFamily(
            "swishpress_stage_seconds", "Time in each stage of jobs with a report.", labels=["stage"]
        )
        for name, value in values.items():
            metric, *labels = name.split(" ")
            if metric == "ended":
                ended_jobs.add_metric(labels, value)
            elif metric == "seconds":
                stage_seconds.add_metric(labels, values[f"runs {labels[0]}"], value)
        yield ended_jobs
        yield stage_seconds
