"""Lets a tracked task into the pool once a slot is free for it and its run is claimed.

A claim waits for a free slot, so a run that was only prefetched is never counted as started.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from celery import bootsteps
from celery.concurrency import solo
from celery.worker import state

from celery_wheel.base.process.service import Service
from celery_wheel.compat.slots import on_slot_freed, slots
from celery_wheel.runs.sql.claims import CANCELLED
from celery_wheel.worker import requests
from celery_wheel.worker.requests import Tracked
from celery_wheel.worker.tracker import Tracker

logger = logging.getLogger(__name__)

_TICK_S = 0.25
_SOLO_WAIT_S = 1.0


class _Usher(Service):
    """Stands in for the event loop that Celery lacks under gevent, and on brokers that it polls."""

    def __init__(self, advance: Callable[[], None]) -> None:
        super().__init__("usher")
        self._advance = advance

    def step(self) -> None:
        self._advance()


class Admission(bootsteps.StartStopStep):  # type: ignore[misc]
    """A step of Celery's consumer. Ordinary tasks pass straight through, unless tracked ones came first."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def create(self, consumer: Any) -> None:
        self._consumer = consumer
        self._tracker: Tracker = consumer.controller.wheel_tracker
        self._lock = threading.RLock()
        self._line: deque[Any] = deque()
        self._asking: set[Tracked] = set()
        # While SQL is down they wait here, outside the slots and the prefetch count, like tasks with an ETA.
        self._parked: dict[Tracked, None] = {}
        self._timer: Any = None
        self._answered = threading.Event()
        self._is_solo = isinstance(consumer.pool, solo.TaskPool)
        self._usher = None if consumer.hub or self._is_solo else _Usher(self._advance)
        self._tracker.on_verdicts = self._on_verdicts
        self._process, consumer.on_task_request = consumer.on_task_request, self._admit
        on_slot_freed(consumer.pool, self._on_slot_freed)

    def start(self, consumer: Any) -> None:
        if self._usher and self._timer is None:
            self._usher.start()
        self._timer = consumer.timer.call_repeatedly(_TICK_S, self._advance_soon)

    def stop(self, consumer: Any) -> None:
        """The broker takes back the messages that have not been acknowledged."""
        if self._timer:
            self._timer.cancel()
        with self._lock:
            for waiting in (self._line, self._asking, self._parked, self._tracker.received):
                waiting.clear()

    shutdown = stop

    def _admit(self, request: Any) -> None:
        if not self._line and getattr(request, "wheel", None) is None:
            self._process(request)
            return
        with self._lock:
            self._line.append(request)
            self._advance()

    def _advance(self) -> None:
        with self._lock:
            while True:
                self._answered.clear()
                self._act_on_verdicts()
                self._park_or_resume()
                asked = self._fill_slots()
                # A solo pool could begin a long task on this very thread between the claim and the start.
                if not (asked and self._is_solo and self._answered.wait(_SOLO_WAIT_S)):
                    return

    def _fill_slots(self) -> bool:
        line, claimers, limit = self._line, set(), slots(self._consumer.controller)
        while line and len(state.reserved_requests) - len(line) < limit:
            request = line.popleft()
            if (tracked := getattr(request, "wheel", None)) is None:
                self._process(request)
            else:
                self._asking.add(tracked)
                self._tracker.ask(tracked)
                claimers.add(self._tracker.clerk_of(tracked.ticket).claimer)
        for claimer in claimers:
            claimer.submit()
        return bool(claimers)

    def _act_on_verdicts(self) -> None:
        tracker = self._tracker
        while tracker.verdicts:
            tracked, refusal = tracker.verdicts.popleft()
            request = tracked.request
            if tracked not in self._asking:
                if not refusal:
                    tracker.report(tracked, "returned", "Its worker lost the broker before it began.")
                continue
            self._asking.remove(tracked)
            tracker.received.discard(tracked.ticket.id)
            if tracked in self._parked:
                self._unpark(tracked)
            if refusal == CANCELLED and (request.id in state.revoked or request.chord):
                requests.announce_revoked(request)
            elif refusal:
                logger.warning("%s is not run, because its run %s.", request.humaninfo(), refusal)
                held = tracker.claimed.copy().values()
                requests.discard(request, next((t.request for t in held if t.request.id == request.id), None))
            else:
                tracked.begin(tracker.report)
                self._process(request)

    def _park_or_resume(self) -> None:
        clerk_of = self._tracker.clerk_of
        stalled = [clerk for clerk in self._tracker.clerks if clerk.claimer.is_stalled]
        if self._parked and len(stalled) < len(self._tracker.clerks):
            for tracked in [one for one in self._parked if one not in self._asking]:
                if clerk_of(tracked.ticket) not in stalled:
                    self._unpark(tracked)
                    self._line.append(tracked.request)
        if not stalled:
            return
        in_line = [request.wheel for request in self._line if getattr(request, "wheel", None)]
        for tracked in (*self._asking, *in_line):
            if tracked not in self._parked and clerk_of(tracked.ticket) in stalled:
                self._parked[tracked] = None
                state.reserved_requests.discard(tracked.request)
                self._consumer.qos.increment_eventually()
                if tracked not in self._asking:
                    self._line.remove(tracked.request)

    def _unpark(self, tracked: Tracked) -> None:
        del self._parked[tracked]
        state.task_reserved(tracked.request)
        self._consumer.qos.decrement_eventually()

    def _on_verdicts(self) -> None:
        self._answered.set()
        self._advance_soon()

    def _advance_soon(self) -> None:
        """Safe on any thread."""
        if not (self._line or self._asking or self._parked or self._tracker.verdicts):
            return
        if self._usher:
            self._usher.wake()
        else:
            self._consumer.call_soon(self._advance)

    def _on_slot_freed(self, outcome: object) -> None:
        if self._line:
            self._advance_soon()
