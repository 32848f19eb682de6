"""Stores the long countdowns, and the revocations, of producers that have no `Wheel(app)`."""

import logging
from collections import deque
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NamedTuple

from celery import bootsteps
from celery.worker import state
from celery.worker.control import Panel

from celery_wheel.base.errors import InvalidError, StoreError
from celery_wheel.base.process.service import Service
from celery_wheel.broker.delivery import reaches_many
from celery_wheel.broker.message import Message
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.pools.worker.intake import Handler
from celery_wheel.runs.building import run_of
from celery_wheel.runs.cancelling import revoke
from celery_wheel.runs.delays.countdowns import Diverted, UnsureError
from celery_wheel.runs.rules.states import PART_HEADER
from celery_wheel.runs.rules.tickets import diverted_id, ticket_of

logger = logging.getLogger(__name__)

_MOST_AT_ONCE = 500


class Errand(NamedTuple):
    diverted: Diverted
    # Called with whether it was stored, or None if that cannot be told.
    done: Callable[[bool | None], object]


class Keeper(Service):
    """Does the writing, off the thread that consumes."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self.errands: deque[Errand] = deque()
        self.revoked: deque[object] = deque()

    def revoke(self, task_ids: object) -> None:
        self.revoked.append(task_ids)
        self.wake()

    def step(self) -> float | None:
        errands = [self.errands.popleft() for _ in range(min(len(self.errands), _MOST_AT_ONCE))]
        for database, some in self.context.store.spread(
            errands, lambda one: one.diverted[0].partition
        ).items():
            is_stored = self._keep(database, some)
            for errand in some:
                errand.done(is_stored)
        # A revocation comes after the message that it names.
        if self.revoked and not self.errands:
            revoke(self.context, self.revoked[0])
            self.revoked.popleft()
        return 0 if self.errands or self.revoked else None

    def _keep(self, database: Database, errands: list[Errand]) -> bool | None:
        diversion = self.context.diversion
        try:
            if is_open := diversion.is_open(database):
                diversion.keep(database, [errand.diverted for errand in errands])
        except StoreError as error:
            return None if isinstance(error, UnsureError) else False
        return is_open


class Detour(bootsteps.Step):  # type: ignore[misc]
    """A step of Celery's consumer. A message is acknowledged only once it is stored."""

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        self._consumer = consumer
        self._keeper: Keeper = consumer.controller.wheel_keeper
        self._context = self._keeper.context
        # Before any step's `create`, so that a pool's task is first passed on to its own queue.
        create = consumer.create_task_handler
        consumer.create_task_handler = lambda: partial(self._receive, create())
        _hear_revocations()

    def _receive(self, handle: Handler, delivery: Any) -> None:
        eta = delivery.headers.get("eta") if delivery.headers else None
        if eta and self._context.diversion.is_long(eta=eta) and (diverted := self._row_of(delivery)):
            # As for any task with an ETA, so that a slow database holds up no other task.
            qos = self._consumer.qos
            qos.increment_eventually()
            self._keeper.errands.append(
                Errand(diverted, partial(self._done, handle, delivery, qos, diverted))
            )
            self._keeper.wake()
        else:
            handle(delivery)

    def _row_of(self, delivery: Any) -> Diverted | None:
        app, headers, source = self._context.app, delivery.headers, delivery.delivery_info or {}
        task_id, retries = str(headers.get("id")), headers.get("retries")
        ticket = ticket_of(headers, task_id, retries)
        if (
            (ticket and ticket.kind == "run")
            or task_id in state.revoked
            or headers.get("task") not in self._consumer.strategies
            or reaches_many(source.get("exchange"), source.get("routing_key"), app.amqp.queues)
        ):
            return None
        try:
            message = Message.from_delivery(delivery, app)
            id = ticket.id if ticket else diverted_id(task_id, retries, message.eta_us or 0)
            return run_of(self._context, message, id, message.eta_us or 0), ticket
        except InvalidError as error:
            logger.debug("%s waits in this worker: %s", task_id, error)
            return None

    def _done(
        self, handle: Handler, delivery: Any, qos: Any, diverted: Diverted, is_stored: bool | None
    ) -> None:
        consumer, (row, ticket) = self._consumer, diverted
        qos.decrement_eventually()
        if is_stored is None and ticket is None:
            # If it was stored after all, whichever copy comes first claims the run.
            delivery.headers[PART_HEADER] = row.id

        def unless_reconnected(action: Callable[..., object], *args: object) -> None:
            if consumer.qos is qos:
                action(*args)

        if is_stored:
            consumer.call_soon_ack(
                unless_reconnected, delivery.ack_log_error, logger, consumer.connection_errors
            )
        else:
            consumer.call_soon(unless_reconnected, handle, delivery)


@cache
def _hear_revocations() -> None:
    def hearing(command: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(command)
        def hear(panel: Any, **arguments: Any) -> Any:
            if keeper := getattr(panel.consumer.controller, "wheel_keeper", None):
                keeper.revoke(arguments.get("task_id"))
            return command(panel, **arguments)

        return hear

    for name in ("revoke", "terminate"):
        Panel.data[name] = hearing(Panel.data[name])
