"""Gives messages back while this worker cannot claim their runs, so that other workers can."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from celery_wheel.base.errors import BrokerError, InvalidError
from celery_wheel.base.process.service import Service
from celery_wheel.broker.message import Message
from celery_wheel.broker.publisher import Publisher
from celery_wheel.runs.rules.tickets import RETURNED_HEADER
from celery_wheel.worker.delivery import Delivery

logger = logging.getLogger(__name__)

# A message that comes back sooner has been round the whole queue, so no worker can claim it, and it waits here.
_ROUND_S = 1.0


class MessageReturner(Service):
    """Publishes a copy of each message at the end of its queue, after which the original can be acknowledged.

    A requeue would put it at the head on RabbitMQ, where it keeps ordinary tasks out of the worker's prefetch,
    and a quorum queue drops a message that has been requeued twenty times.
    """

    def __init__(self, app: Any, on_done: Callable[[], object]) -> None:
        super().__init__("returning of messages")
        self._app, self._on_done = app, on_done
        self._publisher: Publisher | None = None
        self._waiting: deque[Delivery] = deque()
        self._done: deque[tuple[Delivery, bool]] = deque()
        # When each run's message was last given back, oldest first.
        self._returned_s: dict[str, float] = {}

    def time_to_return_s(self, delivery: Delivery) -> float:
        """Return the earliest moment, on the monotonic clock, at which to give this message back."""
        return self._returned_s.get(delivery.ticket.id, -_ROUND_S) + _ROUND_S

    def add(self, delivery: Delivery) -> None:
        self._waiting.append(delivery)
        self.wake()

    def take_done(self) -> Iterator[tuple[Delivery, bool]]:
        """Yield each delivery that is through, and whether the broker has its copy. If not, requeue it."""
        while self._done:
            yield self._done.popleft()

    def step(self) -> None:
        if not (batch := [self._waiting.popleft() for _ in range(len(self._waiting))]):
            return
        now_s = time.monotonic()
        if not self._returned_s:
            logger.warning("This worker cannot claim runs for now, and leaves their messages to others.")
        recent = {id: at_s for id, at_s in self._returned_s.items() if at_s > now_s - _ROUND_S}
        self._returned_s = recent | {one.ticket.id: now_s for one in batch}
        copied: set[Delivery] = set()
        try:
            copied = self._publish(batch)
        finally:
            self._done += ((one, one in copied) for one in batch)
            self._on_done()

    def _publish(self, batch: list[Delivery]) -> set[Delivery]:
        publisher = self._publisher = self._publisher or Publisher(self._app)
        encoded_runs = {}
        for delivery in batch:
            # A claim whose answer never came may have been committed, and the next worker must know that.
            mark = delivery.mark or ("redelivered" if delivery.is_asking or delivery.answered_s else None)
            with suppress(InvalidError):
                copy = Message.from_delivery(delivery.message, self._app)
                encoded_runs[delivery] = publisher.prepare(
                    [copy.with_headers(**{RETURNED_HEADER: mark or ""})]
                )
        try:
            refusals = publisher.send(list(encoded_runs.values()))
        except BrokerError:
            return set()
        return {delivery for index, delivery in enumerate(encoded_runs) if index not in refusals}
