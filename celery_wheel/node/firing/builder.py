"""Turns firings into parcels, off the thread that sends them."""

import logging
import time
from collections.abc import Callable, Iterable

from celery.beat import SchedulingError
from kombu.exceptions import OperationalError

from celery_wheel.base.errors import WheelError
from celery_wheel.base.process.service import Service
from celery_wheel.base.text import describe_error
from celery_wheel.node.firing.composer import LackingError
from celery_wheel.node.firing.firing import Built, Firing, RankedQueue

logger = logging.getLogger(__name__)

_SLICE_S = 0.005


class Builder(Service):
    """Hands each firing on as soon as it is built, and calls `flush` after each few milliseconds' worth."""

    def __init__(
        self,
        name: str,
        build: Callable[[Firing], Built | None],
        hand_on: Callable[[Firing], object],
        flush: Callable[[], object],
    ) -> None:
        super().__init__(name)
        self._build, self._hand_on, self._flush = build, hand_on, flush
        self._queue = RankedQueue()

    @property
    def has_work(self) -> bool:
        return bool(self._queue) or self.busy_s > 0

    def add(self, firings: Iterable[Firing]) -> None:
        self._queue.extend(firings)
        self.wake()

    def step(self) -> float | None:
        if not self._queue:
            return None
        until_s = time.monotonic() + _SLICE_S
        while time.monotonic() < until_s and (firing := self._queue.pop()):
            self._try(firing)
        self._flush()
        return 0

    def _try(self, firing: Firing) -> None:
        try:
            firing.built = self._build(firing)
        except (Exception, SystemExit) as error:  # An app's `sys.exit()` would end only this thread.
            cause = (error.__context__ or error) if isinstance(error, SchedulingError) else error
            logger.debug("Building %s failed.", firing.run.id, exc_info=True)
            # An override that sends by itself meets the broker's failures here.
            is_transient = isinstance(cause, OperationalError | LackingError)
            firing.ledger.unsent(
                firing, str(cause) if isinstance(cause, WheelError) else describe_error(cause), is_transient
            )
        else:
            self._hand_on(firing)
