"""Helpers for the tests that start a service."""

import base64
import contextlib
import http.server
import threading
import time

import psutil

WEBHOOK_SECRET = "whsec_" + base64.b64encode(b"a secret for the tests").decode()


def start_running_job(service, fields):
    """Submit a job with the form `fields`, wait until it is compressing, and return its id."""
    job = service.wait_for_job(service.post_job(**fields).json()["id"], stages=("factorizing", "tuning"))
    assert job["status"] == "running"
    return job["id"]


def wait_for_exit(processes, timeout=5):
    """Wait up to `timeout` seconds for `processes` to exit. Return those that are still running."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            processes = [
                process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            ]
        except psutil.NoSuchProcess:
            continue
        if not processes or time.monotonic() > deadline:
            return processes
        time.sleep(0.02)


def assert_problem_response(response, status, code):
    """Assert that `response` is a problem document with `status` and `code`, and return its `detail`."""
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json"), (
        response.text
    )
    assert (response.json()["status"], response.json()["code"]) == (status, code)
    return response.json()["detail"]


@contextlib.contextmanager
def run_local_http_server(handle_request):
    """Serve GET, HEAD and POST on a free loopback port with `handle_request(handler)`. Yield the base URL."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
            handle_request(self)

        do_POST = do_GET
        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
