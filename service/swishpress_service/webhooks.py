"""Send a signed event when a job ends, as Standard Webhooks specifies. The job table holds the retry schedule."""

import json
import logging
import threading
from datetime import UTC, datetime

import httpx
import sqlalchemy as sa
from standardwebhooks import Webhook

from swishpress.api.errors import Code, SwishpressError
from swishpress.jobs.backend import Backend
from swishpress.jobs.database import Now, Row
from swishpress.jobs.schema import jobs
from swishpress.jobs.settings import Settings
from swishpress_service.serialization import serialize_job_summary

# The delay before each retry. They add up to about a day.
_RETRY_DELAYS_SECONDS = (1, 2, 5, 15, 60, 300, 1800, 7200, 18_000, 36_000, 36_000)
_REQUEST_TIMEOUT_SECONDS = 10
# How long a process has exclusive use of a webhook that it has claimed.
_CLAIM_SECONDS = 3 * _REQUEST_TIMEOUT_SECONDS
_MAX_CONCURRENT_REQUESTS = 16
_BATCH_SIZE = 100
_DEFAULT_PORTS = {"http": 80, "https": 443}
_logger = logging.getLogger("swishpress.webhooks")


def require_listed_host(url: str, settings: Settings) -> httpx.URL:
    """Parse `url`, and raise unless `settings.webhook_hosts` lists it. A host without a port allows every port."""
    allowed_hosts = {host.lower() for host in settings.webhook_hosts}
    try:
        parsed_url = httpx.URL(url)
        default_port = _DEFAULT_PORTS[parsed_url.scheme]
        if allowed_hosts & {parsed_url.host, f"{parsed_url.host}:{parsed_url.port or default_port}"}:
            return parsed_url
    except (httpx.InvalidURL, KeyError, ValueError):
        pass
    raise SwishpressError(
        Code.INVALID_REQUEST,
        "webhook_url: must be an http or https URL whose host the operator has listed in SWISHPRESS_WEBHOOK_HOSTS",
    )


def create_signer(owner: str, settings: Settings) -> Webhook:
    secret = settings.get_webhook_secret(owner)
    if secret is None:
        raise SwishpressError(
            Code.INVALID_REQUEST,
            f"webhook_url: owner {owner!r} has no webhook secret. With several owners, the operator must give each its "
            "own, as SWISHPRESS_WEBHOOK_SECRET=owner:secret,owner:secret",
        )
    return Webhook(secret)


class WebhookSender:
    def __init__(self, backend: Backend) -> None:
        self._database = backend.database
        self._settings = backend.settings
        self._http = httpx.Client(timeout=_REQUEST_TIMEOUT_SECONDS, follow_redirects=False)
        self._semaphore = threading.Semaphore(_MAX_CONCURRENT_REQUESTS)
        for owner in sorted(self._settings.owners):
            if self._settings.get_webhook_secret(owner) is None:
                _logger.warning("Owner %r cannot use webhooks: it has no entry in SWISHPRESS_WEBHOOK_SECRET.", owner)

    def send_due_webhooks(self) -> None:
        is_due = jobs.c.webhook_due <= Now()
        query = sa.select(jobs.c.id).where(is_due).order_by(jobs.c.webhook_due).limit(_BATCH_SIZE)
        for due_job in self._database.execute_statement(query):
            # Postponing it stops other processes from sending it, and schedules a retry if this process is killed.
            claim = jobs.update().where(jobs.c.id == due_job["id"], is_due).values(webhook_due=Now() + _CLAIM_SECONDS)
            for row in self._database.execute_statement(claim.returning(jobs)):
                self._semaphore.acquire()
                threading.Thread(target=self._send_and_reschedule, args=(row,), daemon=True).start()

    def _send_and_reschedule(self, row: Row) -> None:
        try:
            try_count = row["webhook_tries"]
            next_due = None
            if not self._post_event(row) and try_count < len(_RETRY_DELAYS_SECONDS):
                next_due = Now() + _RETRY_DELAYS_SECONDS[try_count]
            self._database.execute_statement(
                jobs.update().where(jobs.c.id == row["id"]).values(webhook_due=next_due, webhook_tries=try_count + 1)
            )
        except sa.exc.DBAPIError as error:
            _logger.warning("Could not record the delivery, so it will repeat: %s", error, extra={"job_id": row["id"]})
        finally:
            self._semaphore.release()

    def _post_event(self, row: Row) -> bool:
        """Return whether no retry is needed: the receiver responded with 2xx, or with 410 to decline retries."""
        job = serialize_job_summary(row)
        timestamp = datetime.now(UTC)
        message_id = f"msg_{row['id']}"
        body = json.dumps({"type": f"job.{job['status']}", "timestamp": job["finished_at"], "data": job})
        try:
            # The settings may have changed since the job was accepted.
            url = require_listed_host(row["webhook_url"], self._settings)
            headers = {
                "content-type": "application/json",
                "webhook-id": message_id,
                "webhook-timestamp": str(int(timestamp.timestamp())),
                "webhook-signature": create_signer(row["owner"], self._settings).sign(message_id, timestamp, body),
            }
            # Streamed, so that the response body is never read.
            with self._http.stream("POST", url, content=body, headers=headers) as response:
                _logger.info("sent: %s", response.status_code, extra={"job_id": row["id"]})
                return response.is_success or response.status_code == 410
        except (httpx.HTTPError, SwishpressError) as error:
            # An httpx message may contain the URL, which may contain a token.
            reason = error.detail if isinstance(error, SwishpressError) else type(error).__name__
            _logger.info("not sent: %s", reason, extra={"job_id": row["id"]})
            return False
