"""Swishpress compresses a trained MLP or transformer to a smaller ONNX model, and reports on its quality."""

import os
from typing import TYPE_CHECKING

from swishpress.api.errors import Code, SwishpressError
from swishpress.api.options import Options
from swishpress.api.report import Report, Result
from swishpress.version import __version__

if TYPE_CHECKING:
    from swishpress.client import Client
    from swishpress.pipeline import compress
    from swishpress.verification import verify

__all__ = ["Client", "Code", "Options", "Report", "Result", "SwishpressError", "__version__", "compress", "verify"]

# onnxruntime reads this once, when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def _render_html(report: Report, job_url: str) -> str:
    # Imported on first use, because matplotlib is slow to load.
    from swishpress.reporting.html import render_report

    return render_report(report, job_url)


Report.html_renderer = _render_html


def __getattr__(name: str) -> object:
    # Imported on first use, so that the API and the client never load torch, and `--help` stays fast.
    if name == "compress":
        from swishpress.pipeline import compress

        return compress
    if name == "verify":
        from swishpress.verification import verify

        return verify
    if name == "Client":
        from swishpress.client import Client

        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
