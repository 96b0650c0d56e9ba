"""Run a task periodically in a background thread."""

import logging
import threading
from collections.abc import Callable

_logger = logging.getLogger("swishpress")


def start_periodic_task(
    task: Callable[[], object], interval_seconds: float, stop_event: threading.Event, *, delay_first_run: bool = False
) -> None:
    """Call `task` until `stop_event` is set.

    Errors are logged and do not end the loop, since the database, store or broker may be restarting.
    """

    def run_loop() -> None:
        delay = interval_seconds if delay_first_run else 0
        while not stop_event.wait(delay):
            try:
                task()
            except Exception as error:
                _logger.warning("%s failed and will be retried: %s", task.__name__, error)
            delay = interval_seconds

    threading.Thread(target=run_loop, daemon=True).start()
