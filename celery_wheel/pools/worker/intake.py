"""Takes a message from the broker only when a slot is free, so that the broker's order decides what runs."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from celery import bootsteps
from celery.concurrency import solo
from celery.utils.quorum_queues import detect_quorum_queues
from celery.worker import state
from kombu.common import ignore_errors

from celery_wheel.compat.slots import on_slot_freed, slots
from celery_wheel.pools.rules.intake import (
    HOLD_S,
    Pace,
    lookahead,
    must_give_back,
    next_pace,
    usable_slots,
    wanted,
)
from celery_wheel.pools.worker.gates import Gate, take_over, wake
from celery_wheel.pools.worker.member import Member, member_of

Handler = Callable[[Any], object]

_GREEN_POLL_S = 0.002
_RATE_LIMITED_PER_SLOT = 4


class Intake(bootsteps.StartStopStep):  # type: ignore[misc]
    """A step of Celery's consumer, started anew for each connection. It decides on the consumer's thread."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        self._consumer = consumer
        self._gate: Gate | None = None
        self._held: deque[tuple[float, Any]] = deque()
        self._pace = Pace()
        self._arrived = self._adjusting_soon = self._adapts = False
        self._buckets: dict[str, Any] = {}
        self._timer: Any = None

    def include_if(self, consumer: Any) -> bool:
        return member_of(consumer.controller) is not None

    def create(self, consumer: Any) -> None:
        self._member: Member = consumer.controller.wheel_member
        on_slot_freed(consumer.pool, self._on_slot_freed)
        consumer.create_task_handler = partial(self._create_task_handler, consumer.create_task_handler)

    def start(self, consumer: Any) -> None:
        self._gate = take_over(consumer)
        self._member.connect(consumer.connection, can_pause=self._gate is not None)
        self._adjusting_soon = False
        # A solo pool runs tasks on this thread, and so could give nothing back during a long one. A quorum queue
        # counts each return as a failed delivery, and drops a message that passes its limit.
        is_quorum, _ = detect_quorum_queues(consumer.app, consumer.connection.transport.driver_type)
        self._adapts = not (is_quorum or isinstance(consumer.pool, solo.TaskPool))
        if self._gate is None:
            return
        if consumer.hub:
            self._timer = consumer.hub.call_repeatedly(HOLD_S, self._adjust_soon)
            consumer.hub.on_tick.add(self._before_poll)
            self._adjust_soon()
        else:
            connection = consumer.connection
            connection.drain_events = partial(self._drain_events, connection.drain_events)

    def stop(self, consumer: Any) -> None:
        if self._timer:
            self._timer.cancel()
            consumer.hub.on_tick.discard(self._before_poll)
        gate, self._gate = self._gate, None
        if gate and self._held and consumer.connection:
            ignore_errors(consumer, self._give_back, gate)
        self._held.clear()

    shutdown = stop

    def _create_task_handler(self, create: Callable[[], Handler]) -> Handler:
        self._handle = create()
        return self._receive

    def _receive(self, message: Any) -> None:
        if self._gate:
            self._arrived = True
            self._adjust_soon()
            if self._held or self._free(slots(self._consumer.controller)) <= 0:
                self._held.append((time.monotonic(), message))
                return
        self._begin(message)

    def _begin(self, message: Any) -> None:
        headers = message.headers or {}
        self._member.note_start(headers)
        if bucket := self._consumer.task_buckets.get(headers.get("task")):
            self._buckets[headers["task"]] = bucket
        self._handle(message)

    def _adjust(self) -> None:
        if self._gate and self._arrived:
            self._gate.admit(0)
        self._arrived = self._adjusting_soon = False
        if self._gate is None:
            return
        member, held, now_s = self._member, self._held, time.monotonic()
        member.watch(now_s)
        if held and must_give_back(member.pool, member.load, self._pace, held[0][0], now_s):
            self._give_back(self._gate)
        count = slots(self._consumer.controller)
        while (free := self._free(count)) > 0 and held:
            self._begin(held.popleft()[1])
        ahead = lookahead(member.pool, count, member.load, self._pace, now_s)
        is_throttled = self._buckets and self._rate_limited() >= _RATE_LIMITED_PER_SLOT * count
        self._gate.admit(0 if is_throttled else wanted(free, ahead, len(held)))

    def _free(self, count: int) -> int:
        return usable_slots(count, self._member.load) - len(state.reserved_requests)

    def _rate_limited(self) -> int:
        return sum(len(bucket.contents) for bucket in self._buckets.values())

    def _give_back(self, gate: Gate) -> None:
        gate.admit(0)
        messages = [message for _, message in self._held]
        self._held.clear()
        gate.give_back(messages)

    def _adjust_soon(self) -> None:
        """Safe on any thread."""
        if not self._adjusting_soon and self._consumer.hub:
            self._adjusting_soon = True
            self._consumer.hub.call_soon(self._adjust)

    def _before_poll(self) -> None:
        if self._adjusting_soon:
            wake(self._consumer.hub)

    def _drain_events(self, drain_events: Callable[..., Any], timeout: float) -> Any:
        """Under gevent and eventlet Celery has no loop to wake, so it must come round by itself."""
        self._adjust()
        busy = self._held or state.reserved_requests
        return drain_events(timeout=_GREEN_POLL_S if busy else HOLD_S)

    def _on_slot_freed(self, outcome: Any) -> None:
        if self._adapts:
            # A failure has no runtime.
            runtime_s = outcome[2] if isinstance(outcome, tuple) and outcome[2] is not None else inf
            self._pace = next_pace(self._pace, runtime_s, time.monotonic())
        self._adjust_soon()
