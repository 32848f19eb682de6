"""Keeps a sick database from holding up web requests.

Inside `fail_fast`, a call waits only for `wheel_database_timeout`. When that runs out the database's breaker
opens, and later calls fail at once until a thread of the breaker's own has found the database well again.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from weakref import WeakMethod

from celery_wheel.base.errors import StoreError, WheelError

logger = logging.getLogger(__name__)

_PROBE_EVERY_S = 0.25


@dataclass
class WaitBudget:
    """The terms of one `fail_fast` block, and how long it has waited for databases so far."""

    has_fallback: bool
    waited_s: float = 0.0


current_budget: ContextVar[WaitBudget | None] = ContextVar("celery_wheel_budget", default=None)


@contextmanager
def fail_fast(*, has_fallback: bool = False) -> Iterator[None]:
    """Raise `StoreError` soon if a database is silent, and at once if it was so lately. Also a decorator.

    A statement that the server is working on, or that waits for a lock, is still waited for. A caller that
    `has_fallback` waits for nothing beyond the timeout, which then counts for the whole block.
    """
    token = current_budget.set(current_budget.get() or WaitBudget(has_fallback))
    try:
        yield
    finally:
        current_budget.reset(token)


@contextmanager
def unlimited() -> Iterator[None]:
    """Suspend `fail_fast`, for work that must not be broken off."""
    token = current_budget.set(None)
    try:
        yield
    finally:
        current_budget.reset(token)


class Breaker:
    """Remembers that one database is sick, and probes it in the background until it is well.

    `probe` is a bound method that raises `WheelError` while it is not. Probing ends with that method's object.
    """

    def __init__(self, label: str, timeout_s: float | None, probe: Callable[[], None]) -> None:
        self.timeout_s = timeout_s
        self._label, self._probe = label, WeakMethod(probe)
        self.reset()

    @property
    def budget(self) -> WaitBudget | None:
        """The budget that the calling thread is under, if any."""
        return None if self.timeout_s is None else current_budget.get()

    def reset(self) -> None:
        """Forget any fault and stop probing. A forked process calls this, since it has no probing thread."""
        self._lock = threading.Lock()
        self._prober: threading.Thread | None = None
        self._cause = ""
        self._is_silent = False

    def check(self) -> None:
        """Raise `StoreError` if the breaker is open for this caller.

        A database that is only slow is still tried by callers who have nothing to fall back on.
        """
        if self._prober and (budget := self.budget) and (budget.has_fallback or self._is_silent):
            raise StoreError(f"The database {self._label} failed, and has not yet recovered: {self._cause}")

    def spend(self, waited_s: float) -> bool:
        """Count a wait against a caller that has a fallback. If its time is up, open the breaker and say so."""
        if not ((budget := self.budget) and budget.has_fallback and self.timeout_s):
            return False
        budget.waited_s += waited_s
        if is_up := budget.waited_s > self.timeout_s + waited_s / 2:
            self.trip(f"it took over {self.timeout_s:g} s", is_silent=False)
        return is_up

    def trip(self, cause: str, is_silent: bool) -> None:
        """Open the breaker."""
        with self._lock:
            self._cause, self._is_silent = cause, is_silent or self._is_silent
            if self._prober is None:
                self._prober = threading.Thread(target=self._await_recovery, name="wheel-probe", daemon=True)
                self._prober.start()

    def _await_recovery(self) -> None:
        while self._prober is threading.current_thread() and (probe := self._probe()):
            try:
                probe()
            except WheelError as error:
                logger.debug("Not yet recovered. %s", error)
            except BaseException:
                self._close()
                raise
            else:
                logger.info("The database %s has recovered.", self._label)
                self._close()
                return
            del probe
            time.sleep(_PROBE_EVERY_S)

    def _close(self) -> None:
        with self._lock:
            self._prober, self._is_silent = None, False
