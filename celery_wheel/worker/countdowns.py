"""Stores the long countdowns, and the revocations, of producers that have no `Wheel(app)`."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from kombu.utils.encoding import ensure_bytes

from celery_wheel.base.errors import InvalidError, StoreError
from celery_wheel.base.instants import read_message_time_us
from celery_wheel.base.process.service import Service
from celery_wheel.broker.delivery import reaches_many
from celery_wheel.broker.message import Message
from celery_wheel.compat.worker.consumer import Handler
from celery_wheel.compat.worker.loop import settle_soon
from celery_wheel.compat.worker.requests import is_revoked
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.interception import revoke
from celery_wheel.runs.building import run_of
from celery_wheel.runs.delays.countdowns import Diversion, Diverted, UnsureError
from celery_wheel.runs.rules.states import PART_HEADER
from celery_wheel.runs.rules.tickets import diverted_id, ticket_of

logger = logging.getLogger(__name__)

_MOST_AT_ONCE = 500


class _Countdown(NamedTuple):
    diverted: Diverted
    # Called with whether it was stored, or None if that cannot be told.
    on_done: Callable[[bool | None], object]


class CountdownDiverter(Service):
    """Stores countdowns, off the thread that consumes. A message is acknowledged only once it is stored."""

    def __init__(self, context: Context) -> None:
        super().__init__("storing of countdowns")
        self._context, self._diversion = context, context.shared(Diversion)
        self._countdowns: deque[_Countdown] = deque()
        self._revoked: deque[object] = deque()

    def divert(self, consumer: Any, message: Any, handle: Handler) -> bool:
        """Take a message if its ETA is far off. If it cannot be stored after all, it goes to `handle`."""
        eta = message.headers.get("eta")
        if not (eta and self._diversion.is_long(eta=eta) and (row := self._row_of(consumer, message))):
            return False
        # As for any task with an ETA, so that a slow database holds up no other task.
        consumer.qos.increment_eventually()
        self._countdowns.append(
            _Countdown(row, partial(_finish, consumer, consumer.qos, message, row, handle))
        )
        self.wake()
        return True

    def revoke(self, task_ids: object) -> None:
        self._revoked.append(task_ids)
        self.wake()

    def step(self) -> float | None:
        batch = [self._countdowns.popleft() for _ in range(min(len(self._countdowns), _MOST_AT_ONCE))]
        for database, some in self._context.store.spread(
            batch, lambda one: one.diverted[0].partition
        ).items():
            is_stored = self._keep(database, some)
            for countdown in some:
                countdown.on_done(is_stored)
        # A revocation comes after the message that it names.
        if self._revoked and not self._countdowns:
            revoke(self._context, self._revoked[0])
            self._revoked.popleft()
        return 0 if self._countdowns or self._revoked else None

    def _keep(self, database: Database, countdowns: list[_Countdown]) -> bool | None:
        diversion = self._diversion
        try:
            if is_open := diversion.is_open(database):
                diversion.keep(database, [one.diverted for one in countdowns])
        except StoreError as error:
            return None if isinstance(error, UnsureError) else False
        return is_open

    def _row_of(self, consumer: Any, delivery: Any) -> Diverted | None:
        app, headers, source = self._context.app, delivery.headers, delivery.delivery_info or {}
        task_id = str(headers.get("id"))
        ticket = ticket_of(headers, task_id, headers.get("retries"), origin := self._context.origin)
        if (
            (ticket and ticket.kind == "run")
            # It may be another store's retry, which has no run here to hold it.
            or (ticket and ticket.kind == "retry" and origin is None)
            or is_revoked(task_id)
            or headers.get("task") not in consumer.strategies
            or reaches_many(source.get("exchange"), source.get("routing_key"), app.amqp.queues)
            or (id := ticket.id if ticket else id_if_stored(delivery)) is None
        ):
            return None
        try:
            message = Message.from_delivery(delivery, app)
            return run_of(self._context, message, id, message.eta_us or 0), ticket
        except InvalidError as error:
            logger.debug("%s waits in this worker: %s", task_id, error)
            return None


def id_if_stored(message: Any) -> str | None:
    """Return the id of the run that a worker would make of this message, or None if it has no valid ETA."""
    headers = message.headers
    with suppress(TypeError, ValueError, AttributeError, OverflowError):
        eta_us, body = read_message_time_us(headers.get("eta")), ensure_bytes(message.body)
        return diverted_id(
            str(headers.get("task")), str(headers.get("id")), headers.get("retries"), eta_us, body
        )
    return None


def _finish(
    consumer: Any, qos: Any, message: Any, diverted: Diverted, handle: Handler, is_stored: bool | None
) -> None:
    row, ticket = diverted
    qos.decrement_eventually()
    if is_stored is None and ticket is None:
        # If it was stored after all, whichever copy comes first claims the run.
        message.headers[PART_HEADER] = row.id

    def unless_reconnected(action: Callable[..., object], *args: object) -> None:
        if consumer.qos is qos:
            action(*args)

    if is_stored:
        settle_soon(
            consumer, partial(unless_reconnected, message.ack_log_error, logger, consumer.connection_errors)
        )
    else:
        consumer.call_soon(unless_reconnected, handle, message)
    consumer.controller.wheel_intake.wake()
