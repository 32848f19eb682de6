"""A worker for the timeline. It claims, runs and reports with a real worker's parts, on the calling thread."""

from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import Any

import kombu
from celery.exceptions import NotRegistered

from celery_wheel.base.instants import SECOND_US, read_message_time_us
from celery_wheel.broker.message import Message
from celery_wheel.compat.worker import inline, requests
from celery_wheel.context import Context
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.rules.tickets import Answer, mark_of, ticket_of
from celery_wheel.worker.delivery import Delivery
from celery_wheel.worker.limits.arrivals import Arrivals, adopt
from celery_wheel.worker.limits.writer import REPEAT
from celery_wheel.worker.results import tracer_for
from celery_wheel.worker.tracking.tracker import Tracker

_ASK_AGAIN_US = SECOND_US


class InlineWorker:
    """A worker that has a slot for every task, and takes from every queue."""

    def __init__(self, context: Context, on_requeued: Callable[[Message], object]) -> None:
        # How long each task takes, by its name. Others take no time.
        self.durations_us: dict[str, int] = {}
        self._app, self._clock, self._on_requeued = context.app, context.clock, on_requeued
        self._tracker = Tracker(context, "timeline")
        (self._claims,), (self._endings,) = self._tracker.claim_writers, self._tracker.ending_writers
        # The node sends every next step, since this worker has no broker.
        vars(self._endings.step_publisher)["has_task"] = lambda task: False
        self._arrivals, self._limits = Arrivals(context), self._tracker.limit_writer
        vars(self._endings)["announce"] = announce
        self._planned: list[tuple[int, int, Callable[[], None]]] = []
        self._order = count()

    @property
    def next_us(self) -> int | None:
        """Return when it next has something to do."""
        times_us = (
            self._planned[0][0] if self._planned else None,
            self._limits.next_check_us if self._limits else None,
        )
        return min((at_us for at_us in times_us if at_us is not None), default=None)

    def receive(self, message: Message, is_redelivered: bool = False) -> None:
        self._plan(self._clock.now_us(), partial(self._claim, message, is_redelivered))

    def step(self) -> None:
        """Do the next thing, whose time has come."""
        if self._planned and self._planned[0][0] <= self._clock.now_us():
            heappop(self._planned)[-1]()
        while self._endings.step() is not None:
            pass
        if self._limits:
            self._limits.step()

    def _plan(self, at_us: int, action: Callable[[], None]) -> None:
        heappush(self._planned, (at_us, next(self._order), action))

    def _claim(self, message: Message, is_redelivered: bool) -> None:
        if (task := self._app.tasks.get(message.task_name)) is None:
            raise NotRegistered(message.task_name)
        received = _as_received(message, is_redelivered)
        fields = received.headers if "task" in received.headers else received.payload
        now_us = self._clock.now_us()
        # A stored message has its `expires` only among these.
        expires = fields.get("expires")
        has_expired = bool(expires) and read_message_time_us(expires) < now_us
        delivery = limited = None
        ticket = ticket_of(received.headers, message.task_id, fields.get("retries"))
        if task.name in self._arrivals.by_task:
            limited = self._arrivals.read(received, task.name, has_expired)
            ticket = ticket or adopt(received, fields, limited, None, is_redelivered)
        if ticket:
            mark, report = mark_of(received.headers, is_redelivered), self._tracker.report
            delivery = Delivery(ticket, received, task, str(message.task_id), mark, report, limited=limited)
            requests.attach(received, delivery)
        request = inline.request_of(received, task, partial(self._on_requeued, message))
        if delivery:
            while delivery.verdict is None or delivery.verdict is REPEAT:
                delivery.verdict = None
                self._tracker.ask([delivery])
                ((limited and self._limits) or self._claims).step()
            if delivery.verdict.answer is Answer.ASK_AGAIN:
                self._plan(now_us + _ASK_AGAIN_US, partial(self._claim, message, is_redelivered))
            if delivery.verdict.answer is not Answer.START:
                self._tracker.let_go(delivery)
                return
            if has_expired:
                delivery.end("missed", "Its message expired before it could start.")
            else:
                delivery.prepare_to_start()
                if delivery.fail_if_unfit():
                    return
        if not has_expired:
            self._plan(now_us + self.durations_us.get(task.name, 0), partial(self._run, request))

    def _run(self, request: Any) -> None:
        self._app.set_current()
        inline.execute(request, tracer_for(request.request_dict))


def _as_received(message: Message, is_redelivered: bool) -> Any:
    address = message.address
    return kombu.Message(
        message.body,
        content_type=message.content_type,
        content_encoding=message.content_encoding,
        headers=dict(message.headers),
        properties={**message.properties, "priority": message.priority},
        delivery_info={
            "exchange": address.exchange,
            "routing_key": address.routing_key,
            "redelivered": is_redelivered,
        },
    )
