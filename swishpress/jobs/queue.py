"""The Celery queues, one per `device`. A message only wakes a worker, so losing or duplicating one is safe."""

import ssl

from celery import Celery

from swishpress.jobs.settings import Settings

TASK_NAME = "swishpress.run_next_job"
_TLS_OPTIONS = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}


def get_queue_name(device: str) -> str:
    return f"swishpress.{device}"


class JobQueue:
    def __init__(self, settings: Settings) -> None:
        self.celery = Celery("swishpress", set_as_current=False)
        self.celery.conf.update(
            # Unlike broker_url, these are not overridden by another project's CELERY_BROKER_URL.
            broker_read_url=settings.broker_url,
            broker_write_url=settings.broker_url,
            # kombu verifies nothing by default. `ssl_*` parameters in the URL replace these options, and redis-py then
            # verifies unless they say otherwise.
            broker_use_ssl=_TLS_OPTIONS if settings.broker_url.lower().startswith("rediss://") else False,
            task_ignore_result=True,
            # A late ack would redeliver a long job while it runs. Lease expiry handles lost workers instead.
            task_acks_late=False,
            # A worker's periodic sweep republishes a message that could not be published.
            task_publish_retry=False,
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            broker_transport_options={"socket_connect_timeout": 2, "socket_timeout": 5, "max_retries": 0},
            worker_prefetch_multiplier=1,
            worker_enable_remote_control=False,
            worker_cancel_long_running_tasks_on_connection_loss=False,
            worker_hijack_root_logger=False,
        )

    def publish_message(self, device: str) -> None:
        self.celery.send_task(TASK_NAME, queue=get_queue_name(device), ignore_result=True)

    def count_messages(self, device: str = "auto") -> int:
        with self.celery.connection_or_acquire() as connection:
            return int(connection.default_channel.client.llen(get_queue_name(device)))
