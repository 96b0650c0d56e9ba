"""Retry a call while a dependency is temporarily unavailable."""

import time
from collections.abc import Callable

import tenacity

_INITIAL_DELAY_SECONDS = 0.1


def call_with_retries[T](
    function: Callable[[], T],
    *,
    is_retryable: Callable[[BaseException], bool],
    timeout: float,
    max_delay: float,
    get_min_delay: Callable[[BaseException], float] = lambda _: 0,
    on_retry: Callable[[BaseException], None] = lambda _: None,
    sleep: Callable[[float], None] = time.sleep,
) -> T:
    """Call `function` until it returns, with exponential backoff up to `max_delay` seconds.

    The last error is raised if `is_retryable` rejects it, or if the next call would start more than `timeout` seconds
    after the first failure. The first call's duration is not counted, because it may be a long transfer.
    `get_min_delay` lets an error require a longer delay, and `on_retry` is called before each delay.
    """
    backoff = tenacity.wait_exponential(multiplier=_INITIAL_DELAY_SECONDS, max=max_delay)
    deadline: float | None = None

    def should_stop(state: tenacity.RetryCallState) -> bool:
        nonlocal deadline
        now = time.monotonic()
        if deadline is None:
            deadline = now + timeout
        return now + state.upcoming_sleep > deadline

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_retryable),
        wait=lambda state: max(backoff(state), get_min_delay(_get_error(state))),
        stop=should_stop,
        before_sleep=lambda state: on_retry(_get_error(state)),
        sleep=sleep,
        reraise=True,
    )
    return retrying(function)


def _get_error(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error
