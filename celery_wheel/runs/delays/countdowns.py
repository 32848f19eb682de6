"""Keeps a long countdown in the store, where Celery would keep it in a worker's memory."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection

from celery_wheel.base.errors import ConfigError, InvalidError, StoreError
from celery_wheel.base.ids import PARTITIONS, partition_in, partition_of, run_id
from celery_wheel.base.instants import SECOND_US, read_message_time_us
from celery_wheel.broker.connections import is_same_broker
from celery_wheel.broker.delivery import reaches_many
from celery_wheel.broker.recorder import is_recording
from celery_wheel.cluster.sql import nodes
from celery_wheel.context import Context
from celery_wheel.db.breaker import fail_fast
from celery_wheel.db.database import Database
from celery_wheel.runs.building import MessageCapturer, run_of
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import PART_HEADER
from celery_wheel.runs.rules.tickets import Ticket, ticket_of
from celery_wheel.runs.sql import claims, rows

logger = logging.getLogger(__name__)

_ASK_AGAIN_US = 2 * SECOND_US
_ONE_MORE_TRY = {"max_retries": 1, "interval_start": 0, "interval_step": 0}

# A row, and the ticket of the message if that already has a run.
Diverted = tuple[RunRecord, Ticket | None]


class UnsureError(StoreError):
    """The database failed in the middle of a write."""


class _HeldEvent:
    """Takes the `task-sent` event from Celery, which must not go out before the task is stored."""

    fields: dict[str, Any] | None = None

    def publish(self, type: str, fields: dict[str, Any], *_: object, **__: object) -> None:
        self.fields = fields

    def release(self, app: Any, options: Mapping[str, Any]) -> None:
        if self.fields is None:
            return
        try:
            dispatcher = options.get("event_dispatcher") or app.events.Dispatcher(
                enabled=False, buffer_while_offline=False
            )
            with app.producer_or_acquire(options.get("producer")) as producer:
                dispatcher.publish("task-sent", self.fields, producer, retry=True, retry_policy=_ONE_MORE_TRY)
        except Exception as error:  # A caller who saw an error would send the task again.
            logger.warning(
                "Task %s is stored, but its task-sent event was lost: %r", self.fields["uuid"], error
            )


class Diversion:
    """Stores the tasks that are sent with a long `countdown` or `eta`, or lets them take Celery's own way."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._builder = MessageCapturer(context.app, follow_results=True)
        # For each database: what stands in the way, and until when that answer holds.
        self._obstacles: dict[Database, tuple[str | None, int]] = {}

    def is_long(self, countdown: Any = None, eta: Any = None) -> bool:
        """Whether a wait reaches `wheel_delay_threshold`."""
        threshold_s = self._context.settings.delay_threshold
        # Celery has its own words for a time that it cannot read.
        with suppress(TypeError, ValueError, AttributeError, OverflowError):
            if threshold_s is not None and countdown:
                return bool(countdown >= threshold_s)
            if threshold_s is not None and eta:
                wait_us = read_message_time_us(eta) - self._context.clock.now_us()
                return wait_us >= threshold_s * SECOND_US
        return False

    def send_task(self, send: Callable[..., Any], options: dict[str, Any]) -> Any:
        """Store a task if it should wait in the store, and otherwise pass it to `send`, the app's `send_task`."""
        name, producer = options.pop("name"), options.get("producer") or options.get("publisher")
        if (
            not self.is_long(options.get("countdown"), options.get("eta"))
            or is_recording(producer)
            or self._is_another_broker(options.get("connection") or getattr(producer, "connection", None))
        ):
            return send(name, **options)
        context, task_id, headers = self._context, options.get("task_id"), options.get("headers") or {}
        # A new task that was handed another's headers does not share its run.
        ticket = ticket_of(headers, task_id, options.get("retries"))
        ticket = ticket if ticket and ticket.kind == "retry" else None
        partition = partition_of(str(task_id)) if task_id else time.monotonic_ns() // 1000 % PARTITIONS
        id = ticket.id if ticket else run_id(context.clock.now_us(), partition)
        database = context.store.of_partition(partition_in(id))
        # `self.retry` and `self.replace` raise once they have sent, which would roll back what they stored.
        may_be_undone = database.joins_caller and context.app.current_worker_task is not None
        try:
            with fail_fast(has_fallback=True):
                if not may_be_undone and self.is_open(database):
                    return self._store(send, name, options | {"task_id": task_id or id}, database, id, ticket)
        except UnsureError:
            # If it was stored after all, whichever copy comes first claims the run.
            options["task_id"] = task_id or id
            options["headers"] = headers if ticket else {**headers, PART_HEADER: id}
        except (StoreError, InvalidError) as error:
            logger.debug("%s takes Celery's own way: %s", name, error)
        return send(name, **options)

    def is_open(self, database: Database) -> bool:
        """Whether the database answers, and a scheduler has been alive lately to send what it holds."""
        obstacle, until_us = self._obstacles.get(database, (None, 0))
        if self._context.clock.local_us() < until_us:
            return obstacle is None
        try:
            is_alive = database.call(nodes.any_alive_lately)
        except (StoreError, ConfigError) as error:
            return self._note(database, str(error))
        return self._note(database, None if is_alive else "No scheduler has been alive in the last minute.")

    def keep(self, database: Database, diverted: Sequence[Diverted]) -> None:
        """Store tasks. Raises `StoreError` if nothing was stored, and `UnsureError` if that cannot be told."""
        has_begun = False

        def write(connection: Connection) -> None:
            nonlocal has_begun
            has_begun = True
            plain = [row for row, ticket in diverted if ticket is None]
            rows.insert(connection, database, plain, database.clock.now_us())
            for row, ticket in diverted:
                if ticket and ticket.kind == "part":
                    claims.add_parts(connection, database, [row], row.due_us)
                elif ticket:
                    claims.hold_retry(connection, database, ticket, row)

        try:
            (database.transact if any(ticket for _, ticket in diverted) else database.execute)(write)
        except StoreError as error:
            self._note(database, str(error))
            raise (UnsureError if has_begun else StoreError)(str(error)) from None

    def _store(
        self,
        send: Callable[..., Any],
        name: str,
        options: Mapping[str, Any],
        database: Database,
        id: str,
        ticket: Ticket | None,
    ) -> Any:
        event = _HeldEvent()
        message, result = self._builder.build(
            send, name, **{**options, "connection": None, "event_dispatcher": event}
        )
        address = message.address
        if reaches_many(address.exchange, address.routing_key, self._context.app.amqp.queues):
            raise InvalidError("It is meant for several queues or workers, and a run starts only once.")
        self.keep(database, [(run_of(self._context, message, id, message.eta_us or 0), ticket)])
        event.release(self._context.app, options)
        return result

    def _is_another_broker(self, connection: Any) -> bool:
        own = self._context.app.producer_pool.connections.connection
        return connection is not None and not is_same_broker(connection, own)

    def _note(self, database: Database, obstacle: str | None) -> bool:
        before, _ = self._obstacles.get(database, (None, 0))
        self._obstacles[database] = obstacle, self._context.clock.local_us() + _ASK_AGAIN_US
        if obstacle and not before:
            logger.warning("%s For now, countdowns wait in workers as in plain Celery.", obstacle)
        return obstacle is None
