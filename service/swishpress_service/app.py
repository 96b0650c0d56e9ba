"""Assemble the FastAPI application."""

from fastapi import FastAPI
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from swishpress.jobs.settings import Settings
from swishpress.version import __version__
from swishpress_service import downloads, health, jobs, pages, problems, submit
from swishpress_service.admission import AdmissionMiddleware
from swishpress_service.openapi import finalize_spec


def create_app(settings: Settings, *, needs_worker: bool = False) -> FastAPI:
    """The caller sets `app.state.backend` and `app.state.job_reader` before serving."""
    app = FastAPI(
        title="Swishpress",
        version=__version__,
        summary="Post a trained MLP and its data, poll the job, and download a smaller ONNX model with a report.",
        # FastAPI's default documentation pages load their scripts from the internet.
        docs=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.needs_worker = needs_worker
    for module in (jobs, submit, downloads, health):
        app.include_router(module.router)
    pages.install_pages(app)
    problems.install_error_handlers(app)
    # FastAPI's own max_body_size would run before AdmissionMiddleware, and respond in plain text.
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=settings.max_upload_bytes)
    app.add_middleware(AdmissionMiddleware, settings=settings)
    app.openapi_schema = finalize_spec(app.openapi())
    return app
