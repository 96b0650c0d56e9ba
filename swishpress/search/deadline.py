"""A search's time budget."""

import threading
import time


class Deadline:
    """The time budget, which starts at construction. Setting `finish_event` ends it early."""

    def __init__(self, budget_seconds: float, finish_event: threading.Event | None = None) -> None:
        self.budget_seconds = budget_seconds
        self._finish_event = finish_event or threading.Event()
        self._start_time = time.monotonic()

    @property
    def is_finish_requested(self) -> bool:
        return self._finish_event.is_set()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def elapsed_fraction(self) -> float:
        fraction = self.elapsed_seconds / self.budget_seconds
        return max(fraction, 1.0) if self.is_finish_requested else fraction

    def add_elapsed_seconds(self, seconds: float) -> None:
        self._start_time -= seconds
