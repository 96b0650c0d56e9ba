"""Webhook delivery and signatures, against receivers on loopback."""

import base64
import contextlib
import queue
import sqlite3

import psutil
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from bench.service import Service, create_http_client, run_service, wait_until
from tests.helpers.services import assert_problem_response, run_local_http_server

SECRETS = {owner: "whsec_" + base64.b64encode(owner.encode() * 8).decode() for owner in ("ada", "bob")}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("webhooks")


@pytest.fixture(scope="module")
def webhook_service(data_directory):
    """Its own client is authenticated as ada."""
    with run_service(
        data_directory,
        api_keys="ada:key-of-ada,bob:key-of-bob",
        webhook_hosts="127.0.0.1",
        webhook_secret=",".join(f"{owner}:{secret}" for owner, secret in SECRETS.items()),
    ) as service:
        yield service


@contextlib.contextmanager
def run_receiver(*statuses):
    """Yield a URL that responds with `statuses` in order, and a queue of its (path, headers, body) requests."""
    requests = queue.Queue()
    remaining_statuses = iter(statuses)

    def handle_request(request):
        requests.put((request.path, dict(request.headers), request.body))
        request.send_response(next(remaining_statuses))
        request.send_header("Location", "/elsewhere")
        request.end_headers()

    with run_local_http_server(handle_request) as url:
        yield f"{url}/hook", requests


def test_webhook_from_another_owner_fails_verification(webhook_service, regressor):
    with run_receiver(204) as (url, requests), create_http_client(webhook_service.url, "key-of-bob") as http:
        job = Service(webhook_service.process, http).run_job(
            model=regressor.dataset, dataset=regressor.dataset, webhook_url=url
        )
        _, headers, body = requests.get(timeout=60)
    assert Webhook(SECRETS["bob"]).verify(body, headers)["data"]["id"] == job["id"]
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRETS["ada"]).verify(body, headers)


def test_submit_with_one_secret_for_several_owners_is_rejected(authenticated_service, regressor):
    with run_receiver() as (url, _):
        response = authenticated_service.post_job(model=regressor.model, dataset=regressor.dataset, webhook_url=url)
    assert "owner 'ada' has no webhook secret" in assert_problem_response(response, 422, "invalid_request")


def test_webhook_after_redirect_and_api_restart_is_retried_at_same_url(webhook_service, data_directory, regressor):
    with run_receiver(307, 204) as (url, requests):
        job = webhook_service.run_job(
            model=regressor.model, dataset=regressor.dataset, webhook_url=url, metadata='{"run": "7"}'
        )
        first_path, first_headers, _ = requests.get(timeout=60)
        with contextlib.closing(sqlite3.connect(data_directory / "jobs.db")) as database:
            wait_until(
                lambda: database.execute("SELECT webhook_tries FROM jobs WHERE id = ?", [job["id"]]).fetchone()[0]
            )
        children = psutil.Process(webhook_service.process.pid).children()
        next(child for child in children if "swishpress_service" in child.cmdline()).kill()
        second_path, second_headers, body = requests.get(timeout=60)
    assert first_path == second_path == "/hook"
    assert first_headers["webhook-id"] == second_headers["webhook-id"]
    event = Webhook(SECRETS["ada"]).verify(body, second_headers)
    assert (event["type"], event["data"]["id"], event["data"]["metadata"]) == ("job.succeeded", job["id"], {"run": "7"})


def test_webhook_for_verify_job_has_its_kind(webhook_service, regressor):
    fields = {"original": regressor.model, "candidate": regressor.model, "dataset": regressor.dataset}
    with run_receiver(200) as (url, requests):
        job = webhook_service.run_job(**fields, webhook_url=url)
        _, headers, body = requests.get(timeout=60)
    event = Webhook(SECRETS["ada"]).verify(body, headers)
    assert (event["type"], event["data"]["id"], event["data"]["kind"]) == ("job.succeeded", job["id"], "verify")
