"""Takes a message from the broker only when a slot is free, so that the broker's order decides what runs."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from celery import bootsteps
from celery.concurrency import solo
from celery.worker import state
from kombu.common import ignore_errors

from celery_wheel.core.intake import HOLD_S, Pace, lookahead, must_give_back, next_pace, usable_slots, wanted
from celery_wheel.worker.pools.gates import Gate, take_over, wake
from celery_wheel.worker.pools.member import Member, slots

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
        self._arrived = self._adjusting_soon = False
        self._buckets: dict[str, Any] = {}
        self._timer: Any = None

    def include_if(self, consumer: Any) -> bool:
        return hasattr(consumer.controller, "wheel_member")

    def create(self, consumer: Any) -> None:
        self._member: Member = consumer.controller.wheel_member
        consumer.pool.apply_async = partial(self._apply_async, consumer.pool.apply_async)
        consumer.create_task_handler = partial(self._create_task_handler, consumer.create_task_handler)

    def start(self, consumer: Any) -> None:
        self._gate = take_over(consumer)
        self._member.connect(consumer.connection, can_pause=self._gate is not None)
        self._adjusting_soon = False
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
            if self._held or self._free() <= 0:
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
        while held and self._free() > 0:
            self._begin(held.popleft()[1])
        count = slots(self._consumer.controller)
        # A solo pool runs tasks on this thread, and so could give nothing back during a long one.
        pace = Pace() if isinstance(self._consumer.pool, solo.TaskPool) else self._pace
        ahead = lookahead(member.pool, count, member.load, pace, now_s)
        rate_limited = sum(len(bucket.contents) for bucket in self._buckets.values())
        is_throttled = rate_limited >= _RATE_LIMITED_PER_SLOT * count
        self._gate.admit(0 if is_throttled else wanted(self._free(), ahead, len(held)))

    def _free(self) -> int:
        usable = usable_slots(slots(self._consumer.controller), self._member.load)
        return usable - len(state.reserved_requests)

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

    def _apply_async(self, apply_async: Callable[..., Any], *args: Any, **options: Any) -> Any:
        for name in ("callback", "error_callback"):
            if options.get(name):
                options[name] = partial(self._task_ended, options[name])
        return apply_async(*args, **options)

    def _task_ended(self, callback: Callable[..., Any], outcome: Any, **options: Any) -> Any:
        try:
            return callback(outcome, **options)
        finally:
            # The outcome is (failed, value, runtime), or an error from the pool. A failure has no runtime.
            runtime_s = outcome[2] if isinstance(outcome, tuple) and outcome[2] is not None else inf
            self._pace = next_pace(self._pace, runtime_s, time.monotonic())
            self._adjust_soon()
