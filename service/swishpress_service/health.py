"""Routes for liveness, readiness and metrics. A route's `name` is its OpenAPI operationId."""

import logging
from collections.abc import Callable
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel

from swishpress.api.errors import Code, SwishpressError
from swishpress.jobs.disk import is_disk_full
from swishpress.jobs.job import STORAGE_FULL_FAILURE
from swishpress_service.dependencies import BackendDependency
from swishpress_service.metrics import MetricsCollector
from swishpress_service.problems import describe_errors

router = APIRouter(tags=["health"], responses=describe_errors())
_logger = logging.getLogger("swishpress.api")


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@router.get("/healthz", name="healthz")
async def check_liveness() -> Health:
    return Health()


@router.get("/readyz", name="readyz")
def check_readiness(request: Request, backend: BackendDependency) -> Health:
    """200 if the database and the store are reachable. Under `serve`, the worker must be alive too.

    The broker is not checked, because the API accepts jobs and serves results without it.
    """
    probes: dict[str, Callable[[], object]] = {
        "database": backend.worker_registry.count_live_workers,
        "store": backend.store.check_connection,
    }
    for component, probe in probes.items():
        try:
            probe()
        except Exception as error:
            _logger.warning("The %s is unreachable: %s", component, error)
            raise SwishpressError(Code.UNAVAILABLE, f"The {component} is unreachable.") from error
    if request.app.state.needs_worker and not backend.worker_registry.count_live_workers():
        # A heartbeat is a database write, which fails on a full disk.
        if is_disk_full(backend.settings.data_dir):
            raise SwishpressError(Code.UNAVAILABLE, STORAGE_FULL_FAILURE.detail)
        raise SwishpressError(Code.UNAVAILABLE, "The worker has not started yet.")
    return Health()


@router.get("/metrics", name="metrics", response_class=PlainTextResponse)
def get_metrics(backend: BackendDependency) -> Response:
    """Prometheus metrics. They cover the whole service, so scraping one API process is enough."""
    return Response(generate_latest(MetricsCollector(backend)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
