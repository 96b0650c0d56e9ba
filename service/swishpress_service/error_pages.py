"""Show an error as a page if a person opened the URL of a report or a model in a browser."""

import re

import jinja2
from fastapi.responses import HTMLResponse, JSONResponse, Response
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.types import Scope

_RESULT_PATH = re.compile(r"/jobs/\w+/(report\.html|(candidates/\d+/)?model(_data)?)", re.ASCII)
# Browsers accept this type when they navigate. `text/html` would not do, since Java's HTTP client sends it by default.
_NAVIGATION_MEDIA_TYPE = "application/xhtml+xml"
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("swishpress_service"), autoescape=True)


def render_error_response(scope: Scope, response: JSONResponse) -> Response:
    """Return the problem document `response`, or for a browser's navigation a page with the same status and headers.

    The page for 401 forwards to the home page, which asks for the key and then opens the path in its URL fragment.
    """
    path = scope["path"]
    if not _RESULT_PATH.fullmatch(path) or _NAVIGATION_MEDIA_TYPE not in Headers(scope=scope).get("accept", ""):
        return response
    # A relative URL also works behind a proxy that adds a path prefix.
    home_url = "../" * (path.count("/") - 1)
    page = _TEMPLATES.get_template("error.html").render(
        problem=from_json(bytes(response.body)), home_url=home_url, sign_in_url=f"{home_url}#{path.removeprefix('/')}"
    )
    headers = {
        name: value for name, value in response.headers.items() if name not in ("content-type", "content-length")
    }
    return HTMLResponse(page, response.status_code, headers | {"Vary": "Accept"})
