"""Reports in Chromium: a classifier's candidates and advice, and a transformer with external data behind a proxy."""

import hashlib
import re

import httpx
import numpy as np
import onnxruntime
import pytest
from playwright.sync_api import expect

import swishpress
from bench.service import run_service
from swishpress.reporting.text import compute_upper_bound_ratio
from tests.helpers.browser import (
    API_KEY,
    PHONE_VIEWPORT,
    capture_download,
    get_column_texts,
    open_report,
    submit_api_key,
)
from tests.helpers.jobs import run_search_job
from tests.helpers.screenshot_assertions import assert_visible, find_unreadable_text
from tests.helpers.services import run_local_http_server
from tests.helpers.transformer_models import export_transformer, generate_transformer_rows
from tests.helpers.workloads import save_npz

pytestmark = pytest.mark.slow

PROXY_PREFIX = "/tools/swishpress"


def test_candidate_table_of_classifier_shows_deciding_bound_and_original(new_page, classifier, tmp_path):
    report = run_search_job(classifier.model, classifier.dataset, tolerance=0.03, step_budget=300).report
    open_report(new_page, report, tmp_path)
    table = new_page.get_by_role("table").filter(has_text="accuracy on validation rows")
    rows = table.locator("tbody tr")
    statuses = get_column_texts(new_page, "passes")[:-1]
    assert {status.startswith("yes") for status in statuses} == {True, False}
    for index, status in enumerate(statuses):
        cell = rows.nth(index).locator('[data-column="limit used"]')
        assert ("error" in cell.locator(".ratio").get_attribute("class")) == status.startswith("no")
        expect(cell).to_contain_text("on validation rows" if "validation" in status else "on test rows")

    def assert_row_shows(row, values_by_column):
        row.evaluate("row => row.scrollIntoView({block: 'center'})")
        for column, value in values_by_column.items():
            assert_visible(row.locator(f'[data-column="{column}"]'), value)

    for row, model in ((table.locator(".delivered"), report.compressed), (rows.last, report.original)):
        expected = {
            "multiplications": f"{model.multiplications:,}",
            "accuracy on validation rows": f"{model.steering_quality['accuracy']:.4g}",
            "accuracy on test rows": f"{model.quality['accuracy']:.4g}",
        }
        assert_row_shows(row, expected)
    assert_row_shows(rows.last, {"file": "original"})
    assert_row_shows(table.locator(".delivered"), {"limit used": get_column_texts(new_page, "limit used")[0].strip()})


def test_summary_advises_search_only_if_bound_leaves_tolerance_unused(new_page, classifier, tmp_path):
    """With few rows, the point estimate uses under half of the tolerance in every case."""
    dataset = {"x": classifier.x[:600], "y": classifier.y[:600]}
    options = {"rank_ratio": 0.45, "step_budget": 0}
    report = swishpress.compress(classifier.model, dataset, tolerance=0.2, **options).report
    open_report(new_page, report, tmp_path)
    summary = new_page.locator("header p").first
    assert_visible(summary, "Most of the tolerance is unused")

    _, upper_bound = next(check.interval for check in report.checks if check.metric == "accuracy")
    for bound_ratio in (0.75, 1.11):
        report = swishpress.compress(classifier.model, dataset, tolerance=upper_bound / bound_ratio, **options).report
        assert max(map(compute_upper_bound_ratio, report.checks)) == pytest.approx(bound_ratio, abs=0.1)
        assert report.tolerance_reached < report.tolerance / 2
        open_report(new_page, report, tmp_path)
        assert_visible(summary, "within the tolerance")
        assert "unused" not in summary.inner_text()


@pytest.fixture(scope="module")
def proxied_service(tmp_path_factory):
    """A service that writes external data for any model, and the URL of a proxy that serves it under a prefix."""
    settings = {"api_keys": f"ada:{API_KEY}", "max_file_bytes": 10_000}
    with (
        run_service(tmp_path_factory.mktemp("proxied_service"), **settings) as service,
        httpx.Client(base_url=service.url, trust_env=False, timeout=60) as upstream,
    ):

        def forward_request(handler):
            if not handler.path.startswith(PROXY_PREFIX):
                handler.send_error(404)
                return
            headers = {name: value for name, value in handler.headers.items() if name != "Host"}
            headers |= {"X-Forwarded-Host": handler.headers["Host"], "X-Forwarded-Prefix": PROXY_PREFIX}
            response = upstream.get(handler.path.removeprefix(PROXY_PREFIX), headers=headers)
            handler.send_response_only(response.status_code)
            for name, value in response.headers.items():
                handler.send_header(name, value)
            handler.end_headers()
            handler.wfile.write(response.content)

        with run_local_http_server(forward_request) as proxy_url:
            yield service, proxy_url + PROXY_PREFIX


@pytest.fixture(scope="module")
def transformer_job(proxied_service, tmp_path_factory):
    service, _ = proxied_service
    directory = tmp_path_factory.mktemp("transformer")
    model = export_transformer("gpt2", directory / "gpt2.onnx")
    dataset = save_npz(directory, **generate_transformer_rows("gpt2", 300))
    job = service.run_job(model=model, dataset=dataset, rank_ratio=0.3, tolerance=0.5, step_budget=0)
    assert job["status"] == "succeeded", job["error"]
    return job


@pytest.fixture
def report_page(new_page, proxied_service, transformer_job, tmp_path):
    """The transformer's report, as a pipeline saves it through the proxy."""
    service, public_url = proxied_service
    path = tmp_path / "report.html"
    path.write_bytes(service.http.get(f"{public_url}/jobs/{transformer_job['id']}/report.html").content)
    new_page.goto(path.as_uri())
    return new_page


def test_report_of_transformer_shows_perplexity_and_is_readable(report_page, transformer_job):
    perplexity = transformer_job["report"]["compressed"]["quality"]["perplexity"]
    assert_visible(report_page.locator(".key-metrics div", has_text="perplexity"), f"{perplexity:.4g}")
    assert_visible(report_page.locator(".job-details"), "next token")
    assert any("factorized" in text for text in get_column_texts(report_page, "layer"))
    assert find_unreadable_text(report_page) == []
    report_page.set_viewport_size(PHONE_VIEWPORT)
    assert find_unreadable_text(report_page) == []


def test_candidate_links_behind_proxy_download_model_and_external_data(
    report_page, proxied_service, transformer_job, tmp_path
):
    _, public_url = proxied_service
    (candidate,) = transformer_job["report"]["candidates"]
    links = report_page.get_by_role("link")
    urls = [f"{public_url}/jobs/{transformer_job['id']}/candidates/0/{route}" for route in ("model", "model_data")]
    assert [link.get_attribute("href") for link in links.all()] == urls

    links.first.click()
    assert_visible(report_page.locator("#sign-in"), "API key")
    with report_page.expect_download() as model_download:
        submit_api_key(report_page)
    assert_visible(report_page.locator("#linked-result"), "Downloaded gpt2.candidate-0.onnx.")
    report_page.goto((tmp_path / "report.html").as_uri())
    for download in (model_download.value, capture_download(report_page, links.last)):
        download.save_as(tmp_path / download.suggested_filename)
    model_path = tmp_path / "gpt2.candidate-0.onnx"
    assert hashlib.sha256(model_path.read_bytes()).hexdigest() == candidate["sha256"]
    (logits,) = onnxruntime.InferenceSession(model_path).run(None, generate_transformer_rows("gpt2", 2))
    assert np.isfinite(logits).all()


def test_download_with_external_data_saves_it_under_original_name(new_page, proxied_service, transformer_job):
    _, public_url = proxied_service
    external_data = transformer_job["report"]["candidates"][0]["side_file"]
    new_page.goto(f"{public_url}/")
    submit_api_key(new_page)
    with new_page.expect_download(lambda download: download.suggested_filename == external_data["name"]) as download:
        new_page.get_by_role("button", name="Download").click()
    assert hashlib.sha256(download.value.path().read_bytes()).hexdigest() == external_data["sha256"]


def test_swagger_ui_behind_proxy_keeps_path_prefix(new_page, proxied_service):
    _, public_url = proxied_service
    new_page.goto(f"{public_url}/docs")
    new_page.get_by_text("/healthz", exact=True).click()
    new_page.locator("button.execute").click()
    assert_visible(new_page.locator(".live-responses-table tbody .response-col_status"), "200")


def test_report_behind_tls_proxies_links_to_first_forwarded_origin(proxied_service, transformer_job):
    service, _ = proxied_service
    headers = {"X-Forwarded-Proto": "https, http", "X-Forwarded-Host": "models.example, internal"}
    page = service.http.get(f"/jobs/{transformer_job['id']}/report.html", headers=headers).text
    assert set(re.findall(r'<a href="(.*?)/jobs/', page)) == {"https://models.example"}
