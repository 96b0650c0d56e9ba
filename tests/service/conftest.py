"""Real Redis, PostgreSQL and S3 servers on loopback, and Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from bench.cluster import EXECUTABLES, print_logs, run_cluster
from tests.helpers.browser import CONTEXT_OPTIONS


@pytest.fixture(scope="module")
def shared_cluster():
    """Shared by a module's tests, because SeaweedFS takes 15 seconds to start."""
    if not all(EXECUTABLES.values()):
        pytest.skip("needs redis-server, PostgreSQL, PgBouncer and SeaweedFS's weed")
    with run_cluster() as running_cluster:
        yield running_cluster


@pytest.fixture
def servers(shared_cluster):
    yield shared_cluster
    print_logs(shared_cluster.directory)


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, so the browser must not outlive its module."""
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium_path:
        pytest.skip("requires Chromium on the PATH")
    flags = ["--disable-quic", "--disable-gpu", "--disable-lcd-text"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium_path, args=flags) as chromium,
    ):
        yield chromium


@pytest.fixture
def new_page(browser):
    """A page with its own session storage and clock. A script error fails the test."""
    script_errors = []
    with browser.new_context(**CONTEXT_OPTIONS) as context:
        page = context.new_page()
        page.on("pageerror", script_errors.append)
        yield page
    assert script_errors == []
