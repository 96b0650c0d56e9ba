"""Helpers for the tests that drive Chromium."""

from swishpress.reporting.html import render_report

API_KEY = "key-of-ada"
PHONE_VIEWPORT = {"width": 390, "height": 780}
DESKTOP_VIEWPORT = {"width": 1100, "height": 800}
# At a scale factor of 1, antialiasing keeps thin glyphs from reaching their full color.
CONTEXT_OPTIONS = {"device_scale_factor": 1.5, "viewport": DESKTOP_VIEWPORT}


def submit_api_key(page, api_key=API_KEY):
    page.get_by_label("API key").fill(api_key)
    page.keyboard.press("Enter")


def send_button_click(container, name):
    container.get_by_role("button", name=name, exact=True).click()


def capture_download(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value


def open_report(page, report, directory, job_url=""):
    path = directory / "report.html"
    path.write_text(render_report(report, job_url), encoding="utf-8")
    page.goto(path.as_uri())


def get_column_texts(page, column_name):
    return page.locator(f'td[data-column="{column_name}"]').all_inner_texts()
