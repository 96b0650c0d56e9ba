import pytest

from swishpress.jobs import retry


class FakeClock:
    def __init__(self):
        self.now = 0
        self.delays = []

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.delays.append(seconds)
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(retry, "time", clock)
    return clock


def call_failing_function(clock, errors, *, first_call_seconds=0, **settings):
    """Retry a function that raises each of `errors` in order, and then returns "result"."""
    remaining_errors = list(errors)

    def raise_next_error():
        if not clock.delays:
            clock.now += first_call_seconds
        if remaining_errors:
            raise remaining_errors.pop(0)
        return "result"

    return retry.call_with_retries(
        raise_next_error, is_retryable=lambda error: isinstance(error, OSError), sleep=clock.sleep, **settings
    )


def test_call_with_retries_after_transient_errors_backs_off_to_max_delay(clock):
    errors = [OSError(index) for index in range(4)]
    reported_errors = []
    assert call_failing_function(clock, errors, timeout=60, max_delay=0.5, on_retry=reported_errors.append) == "result"
    assert clock.delays == [0.1, 0.2, 0.4, 0.5]
    assert reported_errors == errors


def test_call_with_retries_with_other_error_raises_immediately(clock):
    with pytest.raises(ValueError, match="bug"):
        call_failing_function(clock, [ValueError("bug")], timeout=60, max_delay=1)
    assert clock.delays == []


def test_call_with_retries_past_timeout_raises_last_error(clock):
    errors = [OSError("first"), OSError("second"), OSError("third")]
    with pytest.raises(OSError, match="third"):
        call_failing_function(clock, errors, timeout=25, max_delay=1, get_min_delay=lambda _: 10)
    assert clock.delays == [10, 10]


def test_call_with_retries_after_first_call_longer_than_timeout_still_retries(clock):
    assert call_failing_function(clock, [OSError()], first_call_seconds=300, timeout=60, max_delay=1) == "result"
