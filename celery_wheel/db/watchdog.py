"""Decides how long to wait for a server that says nothing.

A long statement and a frozen server look alike from one connection, so the server is asked over a second one
whether it is still working. Time is counted in ticks of waiting, so a process that was itself stalled does not
blame the database.
"""

from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from itertools import count
from typing import TypeVar

from celery_wheel.base.process.runtime import REAL_RUNTIME
from celery_wheel.db.breaker import Breaker

T = TypeVar("T")

TICK_S = 0.1
# The server is asked after this share of the time allowed, which leaves it the rest to answer in.
_ASK_AFTER = 0.25


def in_background(call: Callable[[], T]) -> Future[T]:
    """Start `call` on a thread that does not keep the process from exiting."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    REAL_RUNTIME.start_thread(run, "database")
    return future


class Watchdog:
    """Watches the waits of one connection. `is_working` asks the server whether its statement is running."""

    def __init__(
        self, breaker: Breaker | None, timeout_s: float, is_working: Callable[[], bool] | None = None
    ) -> None:
        self._breaker, self._timeout_s, self._is_working = breaker, timeout_s, is_working
        self._allowed_s = timeout_s
        self._last_sign_tick = 0
        self._answer: Future[bool] | None = None

    def on_silence(self, ticks: int) -> None:
        """Raise `TimeoutError` if the wait is to be given up. `ticks` counts from 1 in each wait."""
        breaker = self._breaker
        budget = breaker and breaker.budget
        budget_s = breaker.timeout_s if breaker and budget else None
        if ticks == 1:
            self._allowed_s = min(self._timeout_s, budget_s or self._timeout_s)
            self._last_sign_tick, self._answer = 0, None
        answer = self._answer
        if answer and answer.done() and not answer.exception() and answer.result():
            # Each question costs a connection, so a long statement is asked about ever more seldom.
            self._allowed_s = min(2 * self._allowed_s, self._timeout_s)
            self._last_sign_tick, self._answer = ticks, None
        silent_s = (ticks - self._last_sign_tick) * TICK_S
        if silent_s >= self._allowed_s:
            cause = f"no answer for {self._allowed_s:g} s"
            if breaker and budget:
                breaker.trip(cause, is_silent=True)
            raise TimeoutError(cause)
        if breaker and breaker.spend(TICK_S):
            raise TimeoutError(f"it took over {budget_s:g} s")
        if self._is_working and not self._answer and silent_s >= self._allowed_s * _ASK_AFTER:
            self._answer = in_background(self._is_working)

    def wait_for(self, future: Future[T]) -> T:
        """Wait for work on another thread as for a statement. It goes on if the wait is given up."""
        for ticks in count(1):
            if futures.wait([future], TICK_S).done:
                break
            self.on_silence(ticks)
        return future.result()
