"""The page at `/`, and the interactive API docs. Neither loads external resources."""

from pathlib import Path
from typing import Any

import jinja2
from fastapi import FastAPI, Response
from fastapi.responses import FileResponse, HTMLResponse
from starlette.staticfiles import StaticFiles

from swishpress.api.options import DEFAULT_TOLERANCE
from swishpress_service.form import CompressForm, VerifyForm, build_field_schemas

_STATIC_DIRECTORY = Path(__file__).parent / "static"
# Browsers must revalidate cached files, or they would run old scripts on a new page after an upgrade.
_REVALIDATION_HEADERS = {"Cache-Control": "no-cache"}
# The report is shown in a frame, which inherits this policy and has inline styles.
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"
)
_PAGE_HEADERS = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY, **_REVALIDATION_HEADERS}


class _RevalidatedStaticFiles(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(_REVALIDATION_HEADERS)
        return response


def _render_home_page() -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("swishpress_service"), autoescape=True)
    candidate_fields = {name: schema for name, schema in build_field_schemas(VerifyForm).items() if "candidate" in name}
    fields = build_field_schemas(CompressForm) | candidate_fields
    # The kind of job for each field that only one kind takes. The page's `model` fields also serve as `original`.
    field_kinds = dict.fromkeys([*VerifyForm.rejected_fields, "eval_dataset_uri", "start_from"], "compress")
    field_kinds |= dict.fromkeys(candidate_fields, "verify")
    return templates.get_template("index.html").render(
        fields=fields, field_kinds=field_kinds, default_tolerance=DEFAULT_TOLERANCE
    )


def install_pages(app: FastAPI) -> None:
    home_page = _render_home_page()
    app.add_api_route("/", lambda: HTMLResponse(home_page, headers=_PAGE_HEADERS), name="home", include_in_schema=False)
    app.add_api_route(
        "/docs",
        lambda: FileResponse(_STATIC_DIRECTORY / "docs.html", headers=_PAGE_HEADERS),
        name="docs",
        include_in_schema=False,
    )
    app.mount("/static", _RevalidatedStaticFiles(directory=_STATIC_DIRECTORY))
    app.mount("/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))
