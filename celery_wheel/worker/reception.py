"""Picks out the messages that belong to runs, as they arrive."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from celery import bootsteps, signals

from celery_wheel.base.instants import to_us
from celery_wheel.broker.delivery import reaches_many
from celery_wheel.runs.rules.tickets import Ticket, diverted_id, ticket_of
from celery_wheel.worker.requests import Tracked, report_requests
from celery_wheel.worker.returns import trace_step, use_of_result
from celery_wheel.worker.tracker import Tracker


class Reception(bootsteps.Step):  # type: ignore[misc]
    """A step of Celery's consumer. It sets `wheel` on each request that `Admission` must hold back."""

    def create(self, consumer: Any) -> None:
        self._consumer = consumer
        self._tracker: Tracker = consumer.controller.wheel_tracker
        self._latest: Tracked | None = None
        self._reaches_many = lru_cache(maxsize=256)(partial(reaches_many, queues=consumer.app.amqp.queues))
        consumer.pool.apply_async = partial(_apply_async, consumer.pool.apply_async)
        consumer.update_strategies = partial(self._update_strategies, consumer.update_strategies)
        signals.task_unknown.connect(self._on_unknown_task, sender=consumer, weak=False)

    def _update_strategies(self, update: Callable[[], None]) -> None:
        report_requests(self._consumer.app, self._on_arrival, self._consumer.controller.wheel_keeper.revoke)
        events = self._consumer.event_dispatcher
        if events and "send" not in vars(events):
            events.send = partial(self._send_event, events.send)
        update()

    def _on_arrival(self, request: Any) -> None:
        self._latest = None
        if ticket := _ticket_of(request):
            source = request.delivery_info
            if self._reaches_many(source["exchange"], source["routing_key"]):
                self._tracker.report_unclaimed(ticket, "untracked", None)
            else:
                request.wheel = self._latest = Tracked(request, ticket)
                self._tracker.received.add(ticket.id)

    def _on_unknown_task(self, message: Any, name: str, id: str, **_: object) -> None:
        headers = message.headers or {}
        if ticket := ticket_of(headers, id, headers.get("retries")):
            error = f"The worker {self._consumer.hostname} has no task {name!r}."
            self._tracker.report_unclaimed(ticket, "failed", error)

    def _send_event(self, send: Callable[..., Any], type: str, *args: Any, **fields: Any) -> Any:
        latest = self._latest
        if type == "task-received" and latest and not latest.withheld and latest.request.id == fields["uuid"]:
            latest.withheld = fields
            return None
        return send(type, *args, **fields)


def _apply_async(apply_async: Callable[..., Any], target: Any, args: Any = (), **options: Any) -> Any:
    is_step = len(args) > 2 and isinstance(args[2], dict) and use_of_result(args[2])
    return apply_async(trace_step if is_step else target, args=args, **options)


def _ticket_of(request: Any) -> Ticket | None:
    headers, retries = request.message.headers or {}, request.request_dict.get("retries")
    ticket = ticket_of(headers, request.id, retries)
    if ticket is None and request.eta and request.delivery_info["redelivered"] and "eta" in headers:
        # A worker may have stored it, and died before it could acknowledge.
        return Ticket(diverted_id(str(request.id), retries, to_us(request.eta)), 0, "part")
    return ticket
