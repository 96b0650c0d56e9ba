"""Turn a signal into an exception, so that a running search writes a checkpoint before its process exits."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def exit_on_signal(signal_number: signal.Signals) -> Iterator[None]:
    """Raise `SystemExit` in the main thread, with the status that a shell reports for `signal_number`."""

    def raise_system_exit(_number: int, _frame: FrameType | None) -> None:
        # A repeated signal would interrupt the checkpoint.
        signal.signal(signal_number, signal.SIG_IGN)
        raise SystemExit(128 + signal_number)

    previous_handler = signal.signal(signal_number, raise_system_exit)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)
