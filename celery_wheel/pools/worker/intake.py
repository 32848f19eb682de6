"""Takes messages from the broker as the worker has room for them, and in batches while tasks are short."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from celery import bootsteps
from celery.concurrency import solo
from celery.worker import state
from kombu.common import ignore_errors

from celery_wheel.compat.intake.consumer import before_each_poll, take_shortcuts
from celery_wheel.compat.intake.gate import Gate
from celery_wheel.compat.slots import on_slot_freed
from celery_wheel.compat.worker.consumer import Handler, is_shutting_down
from celery_wheel.compat.worker.loop import Waker
from celery_wheel.pools.rules.intake import HOLD_S, MOST_AHEAD, expected_starts, wanted
from celery_wheel.pools.worker.capacity import Capacity

# Under gevent and eventlet nothing can wake the consumer when a task ends, so it has to look.
_BUSY_POLL_S = 0.002
_QUIET_POLL_S = 0.02


class _Held(NamedTuple):
    message: Any
    since_s: float


class Intake:
    """Holds messages before Celery's handler, so that one that goes back has left no signal or event behind.

    `on_held` is told of messages that were fetched ahead, and `on_giving_back` before such messages go back. Both
    are called on the consumer's thread, where everything here happens unless it says otherwise.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.on_held: Callable[[list[Any]], object] = lambda messages: None
        self.on_giving_back: Callable[[list[Any]], object] = lambda messages: None
        self.may_be_forwarded: Callable[[Any], bool] = lambda message: False
        self._capacity = capacity
        self._gate: Gate | None = None
        self._held: deque[_Held] = deque()
        self._arrivals = 0
        self._ends_s: deque[float] = deque(maxlen=MOST_AHEAD)
        self._waker: Waker | None = None
        self._thread = 0
        self._is_wrapped = False
        self._on_disconnect = ExitStack()

    def expected_starts(self) -> int:
        """How many tasks the worker will soon begin as its running ones end. Safe on any thread."""
        return expected_starts(self._ends_s, time.monotonic())

    def count_end(self) -> None:
        """Note that a message has made room for the next."""
        self._ends_s.append(time.monotonic())

    def wake(self) -> None:
        """Have the consumer's loop come round. Safe on any thread."""
        if self._waker:
            self._waker.wake()

    def give_back(self, messages: Sequence[Any]) -> None:
        """Return unacknowledged messages to the broker: to the head of their queues, where it allows that."""
        gate, gated = self._gate, []
        for message in messages:
            if gate and gate.queue_of(message):
                gated.append(message)
            else:
                message.requeue()
        if gate and gated:
            gate.give_back(gated)

    def attach(self, consumer: Any) -> None:
        """Begin to watch the pool. Celery's strategies keep the `apply_async` that they find when they are made."""
        self._consumer = consumer
        self._is_solo = isinstance(consumer.pool, solo.TaskPool)
        self._waker = consumer.hub and Waker(consumer.hub, lambda: None)
        on_slot_freed(consumer.pool, self._on_slot_freed)

    def connect(self) -> None:
        """Take over a new connection, if its broker has a gate."""
        consumer = self._consumer
        self._thread = threading.get_ident()
        if self._waker:
            self._waker.register()
        self._gate = self._capacity.open_gate(consumer)
        if self._gate is None:
            self._on_disconnect.callback(take_shortcuts(consumer))
            return
        if not self._is_wrapped:
            # By now every other step has wrapped the handler, so none sees a message that goes back.
            consumer.create_task_handler = partial(self._create_task_handler, consumer.create_task_handler)
            self._is_wrapped = True
        self._on_disconnect.callback(before_each_poll(consumer, partial(self._before_poll, self._gate)))

    def disconnect(self) -> None:
        """Give back what is held. If the connection is gone, the broker or the next connection does that."""
        self._on_disconnect.close()
        gate, self._gate = self._gate, None
        if gate:
            ignore_errors(self._consumer, self._give_back_held, gate)
            ignore_errors(self._consumer, gate.close)

    def _create_task_handler(self, create: Callable[[], Handler]) -> Handler:
        self._handle = create()
        return self._receive

    def _receive(self, message: Any) -> None:
        if self._gate and self._gate.queue_of(message):
            self._held.append(_Held(message, time.monotonic()))
            self._arrivals += 1
        else:
            self._handle(message)

    def _before_poll(self, gate: Gate) -> float | None:
        gate.flush()
        if self._gate is not gate or is_shutting_down():
            return 0
        capacity, held, now_s = self._capacity, self._held, time.monotonic()
        room = capacity.room(len(held))
        count = wanted(room, capacity.lookahead(expected_starts(self._ends_s, now_s)), len(held))
        gate.admit(capacity.asks(count, room - len(held), (each.message for each in held)) if count else ())
        arrivals, self._arrivals = self._arrivals, 0
        if has_begun := bool(held) and room > 0:
            self._begin_held(gate, room)
        if held and capacity.must_give_back(waited_s=now_s - held[0].since_s):
            self._give_back_held(gate)
            return 0
        if arrivals and (ahead := [each.message for each in held][-arrivals:]):
            self.on_held([message for message in ahead if not self.may_be_forwarded(message)])

        if (arrivals or has_begun) and capacity.room(len(held)) > 0:
            return 0
        if self._waker:
            return HOLD_S / 2 if held else None
        if has_begun or (self._ends_s and now_s - self._ends_s[-1] < HOLD_S):
            return _BUSY_POLL_S
        return None if count and not state.reserved_requests else _QUIET_POLL_S

    def _begin_held(self, gate: Gate, room: int) -> None:
        # A solo pool runs the task on this thread, and its acknowledgement must not wait for the next to end.
        for number in range(1 if self._is_solo else min(room, len(self._held))):
            if not self._capacity.accept(self._held[0].message, room - number):
                self._give_back_held(gate)
                return
            self._handle(self._held.popleft().message)

    def _give_back_held(self, gate: Gate) -> None:
        try:
            gate.admit(())
        finally:
            messages = [each.message for each in self._held]
            self._held.clear()
            self._arrivals = 0
            if messages:
                self.on_giving_back(messages)
        if messages:
            gate.give_back(messages)

    def _on_slot_freed(self, outcome: object) -> None:
        self.count_end()
        # The pool reports a lost or timed-out task from a timer, after which the loop would wait.
        if self._gate and (threading.get_ident() != self._thread or not isinstance(outcome, tuple)):
            self.wake()


class IntakeStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """The step of Celery's consumer that starts and stops the worker's `Intake` with each connection."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def create(self, consumer: Any) -> None:
        consumer.controller.wheel_intake.attach(consumer)

    def start(self, consumer: Any) -> None:
        consumer.controller.wheel_intake.connect()

    def stop(self, consumer: Any) -> None:
        consumer.controller.wheel_intake.disconnect()

    shutdown = stop
