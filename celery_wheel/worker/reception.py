"""Picks out the messages that belong to runs, as they arrive."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from celery import bootsteps
from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_wheel.broker.delivery import reaches_many
from celery_wheel.compat.worker import consumer as seams
from celery_wheel.compat.worker import requests
from celery_wheel.compat.worker.consumer import Handler
from celery_wheel.compat.worker.pool import choose_tracer, is_solo
from celery_wheel.runs.rules.tickets import TICKET_HEADERS, Ticket, mark_of, ticket_of
from celery_wheel.worker.admission import Admission
from celery_wheel.worker.countdowns import CountdownDiverter, id_if_stored
from celery_wheel.worker.delivery import Delivery
from celery_wheel.worker.limits.arrivals import Arrivals, adopt
from celery_wheel.worker.results import tracer_for
from celery_wheel.worker.tracking.tracker import Tracker


class Reception(bootsteps.StartStopStep):  # type: ignore[misc]
    """The step of Celery's consumer through which every task message passes. Ordinary ones are only counted."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        # Before any step's `create`, so that a pool's task is first passed on to its own queue.
        seams.intercept_messages(consumer, self._receive)

    def create(self, consumer: Any) -> None:
        worker, self._consumer, self._tasks = consumer.controller, consumer, consumer.app.tasks
        self._tracker: Tracker = worker.wheel_tracker
        self._diverter: CountdownDiverter = worker.wheel_diverter
        self._arrivals: Arrivals = worker.wheel_arrivals
        self._limited = self._arrivals.by_task
        self._admission = Admission(consumer, self._tracker)
        self._arriving: Delivery | None = None
        self._reaches_many = lru_cache(maxsize=256)(partial(reaches_many, queues=consumer.app.amqp.queues))
        self._has_own_strategy = lru_cache(maxsize=None)(requests.has_own_strategy)
        self._driver = consumer.conninfo.transport.driver_type
        self._marks_redeliveries = self._driver in ("amqp", "redis")
        choose_tracer(consumer.pool, tracer_for)
        seams.before_strategies(consumer, self._prepare_strategies)
        if not is_solo(consumer.pool):
            worker.wheel_intake.on_held = self._claim_ahead
            worker.wheel_intake.on_giving_back = self._let_go

    def start(self, consumer: Any) -> None:
        self._admission.open()

    def register_with_event_loop(self, consumer: Any, hub: Any) -> None:
        self._admission.register_with_event_loop()

    def stop(self, consumer: Any) -> None:
        self._admission.release_what_was_dropped()

    def _prepare_strategies(self) -> None:
        requests.observe_requests(self._consumer.app, self._diverter.revoke)
        seams.intercept_received_events(self._consumer, self._withhold)

    def _receive(self, handle: Handler, message: Any) -> None:
        self._tracker.count_message((message.delivery_info or {}).get("routing_key"))
        headers = message.headers or {}
        if not headers.get("eta") and self._needs_no_claim(message):
            handle(message)
        elif not self._diverter.divert(self._consumer, message, partial(self._track, handle)):
            self._track(handle, message)

    def _needs_no_claim(self, message: Any) -> bool:
        if not TICKET_HEADERS.isdisjoint(message.headers or ()):
            return False
        return not self._limited or str(_task_fields(message).get("task")) not in self._limited

    def _track(self, handle: Handler, message: Any) -> None:
        delivery: Delivery | None = requests.observer_of(message) or self._delivery_of(message)
        if delivery is None:
            handle(message)
        elif self._is_settled_on_arrival(delivery):
            delivery.handle = handle
            self._admission.claim_at_once(delivery)
        else:
            self._arriving = delivery
            try:
                handle(message)
            finally:
                self._arriving = None
            if delivery.request is None:
                delivery.end("failed", "Celery could not read its message.")

    def _is_settled_on_arrival(self, delivery: Delivery) -> bool:
        """Whether Celery's handler may do more than queue the task, which a refused copy must not bring about.

        It stores a result for a task that is unknown, revoked or expired, and a task's own strategy may do anything.
        """
        return (
            delivery.task is None
            or self._has_own_strategy(delivery.task)
            or requests.is_revoked(delivery.task_id)
            or _has_expired(delivery.message.headers.get("expires"))
        )

    def _delivery_of(self, message: Any) -> Delivery | None:
        headers, source, fields = message.headers, message.delivery_info or {}, _task_fields(message)
        task_id, mark = str(fields.get("id")), mark_of(headers, bool(source.get("redelivered")))
        ticket = ticket_of(headers, task_id, fields.get("retries"), self._tracker.context.origin)
        is_limited, limited = str(fields.get("task")) in self._limited, None
        if ticket is None and (mark == "redelivered" or is_limited) and (id := id_if_stored(message)):
            # A worker may have stored this countdown, and died before it could acknowledge.
            ticket = Ticket(id, 0, "part")
        if ticket is None and not is_limited:
            return None
        if self._reaches_many(source.get("exchange"), source.get("routing_key")):
            if ticket:
                self._tracker.report_unclaimed(ticket, "untracked", None)
            return None
        if mark is None and not self._marks_redeliveries:
            mark = "redelivered"
        if is_limited:
            has_expired = _has_expired(fields.get("expires"))
            if ticket is None and (has_expired or requests.is_revoked(task_id)):
                return None
            limited = self._arrivals.read(message, fields["task"], has_expired)
            # The producer's tag, since a worker that fetches in batches gives each delivery a new one.
            tag = message.properties.get("delivery_tag") if self._driver == "redis" else None
            ticket = ticket or adopt(message, fields, limited, tag, mark is not None)
        assert ticket is not None
        task = self._tasks.get(fields.get("task"))
        delivery = Delivery(ticket, message, task, task_id, mark, self._tracker.report, limited=limited)
        requests.attach(message, delivery)
        self._tracker.received.add(ticket.id)
        return delivery

    def _claim_ahead(self, messages: Sequence[Any]) -> None:
        """Claim the runs of messages that were fetched because they will begin in a moment."""
        buckets, deliveries = self._consumer.task_buckets, []
        for message in messages:
            headers = message.headers or {}
            if self._needs_no_claim(message) or buckets.get(headers.get("task")):
                continue
            if not _is_ahead(headers.get("eta")) and (delivery := self._delivery_of(message)):
                deliveries.append(delivery)
        self._admission.claim_ahead(deliveries)

    def _let_go(self, messages: Sequence[Any]) -> None:
        self._tracker.let_go_to_others(list(filter(None, map(requests.observer_of, messages))))

    def _withhold(self, fields: dict[str, Any]) -> bool:
        delivery = self._arriving
        if delivery is None or delivery.is_handed_on or delivery.task_id != fields["uuid"]:
            return False
        delivery.received_event = fields
        return True


def _task_fields(message: Any) -> Mapping[str, Any]:
    """Return the task's name, id and retries, which protocol 1 keeps in the body."""
    fields = message.headers or {}
    if "task" not in fields:
        with suppress(Exception):  # Celery says what is wrong with it.
            fields = dict(message.payload)
    return fields


def _seconds_until(instant: Any) -> float:
    with suppress(TypeError, ValueError, AttributeError, OverflowError):
        return float(maybe_make_aware(maybe_iso8601(instant)).timestamp() - time.time())
    return 0.0


def _has_expired(expires: Any) -> bool:
    return bool(expires) and _seconds_until(expires) < 0


def _is_ahead(eta: Any) -> bool:
    return bool(eta) and _seconds_until(eta) > 0
