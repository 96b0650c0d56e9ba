"""Render a report as one self-contained HTML page. The page reads the report's fields, and never parses its text."""

import jinja2

from swishpress.api.report import Report
from swishpress.reporting import text
from swishpress.reporting.html import candidates, charts, header, tables

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("swishpress.reporting.html", "."), autoescape=True, undefined=jinja2.StrictUndefined
)
_ENVIRONMENT.filters |= {"format_cell": text.format_cell, "format_with_unit": text.format_with_unit}


def render_report(report: Report, job_url: str = "") -> str:
    """`job_url`, which ends in a slash, makes the links to the candidates absolute, so they work in a saved copy."""
    template = _ENVIRONMENT.get_template("report.html")
    return template.render(
        report=report, job_url=job_url, header=header, tables=tables, candidates=candidates, charts=charts
    )
