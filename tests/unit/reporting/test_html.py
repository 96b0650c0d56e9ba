import re

import pytest

from swishpress.api.report import Check
from swishpress.jobs.job import Job
from swishpress.reporting.html.candidates import get_cost_field
from tests.helpers.released_jobs import load_released_job


def load_report(release, status="succeeded", **fields):
    return Job.model_validate(load_released_job(release, status)).report.model_copy(update=fields)


def render_header(report):
    return re.search(r"<header.*</header>", report.html(), re.DOTALL)[0]


@pytest.mark.parametrize(
    ("fields", "expected_title"),
    [
        ({}, "Ship"),
        ({"warnings": ["a"]}, "Ship, but read the warning"),
        ({"warnings": ["a", "b"]}, "Ship, but read the warnings"),
        ({"verdict": "inconclusive"}, "Ship with care: not confirmed"),
        ({"recommended": False}, "Do not ship"),
        ({"goal": "closest", "options": {"max_bytes": 2000}}, "Ship if this loss is acceptable"),
        ({"goal": "closest", "options": {"max_bytes": 2000, "tolerance": 0.1}}, "Ship"),
    ],
)
def test_header_title_follows_report_fields(fields, expected_title):
    report = load_report("958c63e", outputs=[], **{"recommended": True} | fields)
    assert f"<h1>{expected_title} <small>" in render_header(report)


def test_header_of_failed_job_shows_cause_and_remedies_not_advice():
    report = load_report(
        "958c63e", "failed", advice="Unrelated.", failure_cause="A <cause>.", remedies=["raise a", "send b"]
    )
    header = render_header(report)
    assert "Nothing was delivered. A &lt;cause&gt;." in header
    assert "<b>What to change.</b> Raise a, or send b." in header
    assert "Unrelated" not in header


def test_header_of_failed_job_without_remedies_has_no_advice():
    assert "What to change" not in render_header(load_report("958c63e", "failed", remedies=[]))


def test_header_below_quality_floor_advises_larger_model():
    quality_floor = Check(metric="quality_floor", change=0.9, interval=(0.8, 1), limit=0.5, option="quality_floor")
    header = render_header(load_report("958c63e", recommended=False, quality_floor=quality_floor))
    assert "Do not ship" in header
    assert "allow a larger model" in header


def test_page_with_derived_tolerance_presents_only_requested_limits():
    candidates = load_report("6e3eb1a").candidates
    options = {"max_bytes": 2000, "limits": {"mae": 0.05}}
    page = load_report("958c63e", goal="closest", options=options, candidates=candidates, summary="").html()
    assert "<dt>Tolerance</dt><dd>none set</dd>" in page
    limits = re.findall(r'<td data-column="limit"><span class="nowrap">(.*?)<', page)
    assert set(limits) == {"none set", "0.05 output units"}
    assert "limit used" not in page.partition("<h2>Candidates")[2]
    assert not re.search("within the tolerance|passes|does not pass|five times", page)


@pytest.mark.parametrize(
    ("goal", "options", "expected"),
    [
        ("smallest", {"max_bytes": 1}, "multiplications"),
        ("fastest", {}, "median_ms"),
        ("closest", {"max_multiplications": 1}, "multiplications"),
        ("closest", {"max_bytes": 1}, "bytes"),
        ("closest", {"max_bytes": 1, "max_latency_ms": 1}, "median_ms"),
    ],
)
def test_get_cost_field_follows_options_not_summary(goal, options, expected):
    report = load_report("958c63e", goal=goal, options=options, summary="max_latency_ms max_bytes")
    assert get_cost_field(report) == expected


def test_page_with_markup_in_names_escapes_it():
    report = load_report("958c63e", warnings=["<script>"])
    report.inputs[0].name = "<script>.onnx"
    report.layers[0].name = "<script>"
    report.outputs[0].name = "<script>"
    report.checks[0].where = "<script>"
    page = report.html()
    assert "<script>" not in page
    assert "&lt;script&gt;.candidate-0.onnx" in page
