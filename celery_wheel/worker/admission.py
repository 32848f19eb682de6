"""Lets a tracked task into the pool once its run is claimed and a slot is free.

Runs are claimed for the free slots and for as many tasks as will begin in the next few tens of milliseconds, so
that no slot waits for SQL. If a long task gets in the way those claims are released, and the messages wait as
Celery's prefetch always does.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

from celery_wheel.base.process.service import Service
from celery_wheel.compat.slots import on_slot_freed, slots
from celery_wheel.compat.worker import consumer as seams
from celery_wheel.compat.worker import requests
from celery_wheel.compat.worker.loop import Waker, settle_soon
from celery_wheel.compat.worker.pool import is_solo, keep_written_jobs
from celery_wheel.runs.rules.tickets import Answer
from celery_wheel.worker.delivery import Delivery
from celery_wheel.worker.prefetch import PrefetchWidener
from celery_wheel.worker.tracking.tracker import Tracker

logger = logging.getLogger(__name__)

_TICK_S = 0.05
# A claim is released if its task has not begun this long after it was won.
_LONGEST_AHEAD_S = 0.25
# A delivery that was told to ask again waits half as long as it has been put off, up to this.
_LONGEST_PAUSE_S = 1.0
_SOLO_WAIT_S = 1.0


class _Ticker(Service):
    """Calls a function whenever it is woken, and again at every tick for as long as there is work."""

    def __init__(self, tick: Callable[[], object], has_work: Callable[[], bool]) -> None:
        super().__init__("admission of tasks")
        self._tick, self._has_work = tick, has_work
        self.is_ticking = False

    def step(self) -> float | None:
        self.is_ticking = True
        self._tick()
        # In this order, so that work which arrives meanwhile is either seen here or wakes the thread.
        self.is_ticking = False
        self.is_ticking = self._has_work()
        return _TICK_S if self.is_ticking else None


class Admission:
    """Keeps requests in their order. An ordinary task passes straight through, unless tracked ones came first."""

    def __init__(self, consumer: Any, tracker: Tracker) -> None:
        self._consumer, self._worker, self._tracker = consumer, consumer.controller, tracker
        self._lock = threading.RLock()
        # The line of requests, in two parts: those that will begin in a moment, and the rest.
        self._next: deque[Any] = deque()
        self._later: deque[Any] = deque()
        # Deliveries that are being claimed before Celery's handler sees them.
        self._at_once: deque[Delivery] = deque()
        # Deliveries that have left the line, each with the time to look at it again, and their requests.
        self._aside: dict[Delivery, float] = {}
        self._requests_aside: set[Any] = set()
        self._is_open = self._is_starting = self._is_called = False
        self._next_tidying_s = 0.0
        self._tracked_starts = 0

        self._is_solo = is_solo(consumer.pool)
        self._waker = Waker(consumer.hub, self._advance) if consumer.hub else None
        self._answered = threading.Event()
        self._ticker = _Ticker(self._tick, self._has_work)
        self._worker.wheel_services.append(self._ticker)
        self._hand_to_pool = seams.intercept_requests(consumer, self._admit)
        seams.before_closing(consumer, self._close)
        on_slot_freed(consumer.pool, self._on_slot_freed)
        tracker.on_answers = self._advance_soon

    def open(self) -> None:
        """Begin, on a new connection to the broker."""
        keep_written_jobs(self._consumer.pool)
        self._prefetch = PrefetchWidener(self._consumer)
        self._is_open = True

    def register_with_event_loop(self) -> None:
        if self._waker:
            self._waker.register()

    def claim_ahead(self, deliveries: Sequence[Delivery]) -> None:
        """Claim the runs of messages that have yet to reach Celery's handler."""
        self._ask(deliveries)

    def claim_at_once(self, delivery: Delivery) -> None:
        """Claim a run whether or not a slot is free, and then pass its message to Celery's handler."""
        with self._lock:
            self._at_once.append(delivery)
            self._ask([delivery])
            self._advance()
        self._wait_for_answers()

    def release_what_was_dropped(self) -> None:
        """Release the claims of tasks that Celery took from the pool's queue as it closed."""
        for delivery in self._tracker.handed_on():
            if delivery.handle:
                # At a shutdown, a task's own strategy may still be running it.
                is_dropped = not seams.is_shutting_down()
            else:
                request, pool = delivery.request, self._consumer.pool
                is_dropped = not requests.has_begun(request) and requests.is_forgotten(request, pool)
            if is_dropped:
                delivery.end("returned")

    def _close(self) -> None:
        """Forget what has not begun. It is unacknowledged, so the broker takes it back."""
        with self._lock:
            self._is_open = False
            for waiting in (self._next, self._later, self._at_once, self._aside, self._requests_aside):
                waiting.clear()
            self._tracker.release_unstarted()
            # At a shutdown they stay here until the last task has ended.
            if not seams.is_shutting_down():
                self._tracker.received.clear()

    def _admit(self, request: Any) -> None:
        delivery = requests.observer_of(request)
        if delivery is None and not (self._next or self._later or self._prefetch.is_wide(time.monotonic())):
            self._hand_to_pool(request)
            return
        if delivery and delivery.handle:
            # The task's own strategy has passed it on as Celery's does, so that its end can be seen after all.
            delivery.handle, delivery.is_handed_on = None, False
            requests.detach(delivery.message)
        with self._lock:
            self._later.append(request)
            self._start_what_is_ready()
        self._wait_for_answers()

    def _start_what_is_ready(self) -> None:
        # A solo pool runs the task inside this call, and then tells of a free slot.
        if self._is_starting:
            return
        self._is_starting = True
        try:
            while self._is_open and (self._next or self._later) and not seams.is_shutting_down():
                waiting = len(self._next) + len(self._later) + len(self._requests_aside)
                free = max(slots(self._worker) - seams.busy_slots(waiting), 0)
                if self._later:
                    self._move_up(free)
                if not self._next or not self._settle_first(free):
                    return
        finally:
            self._is_starting = False

    def _move_up(self, free: int) -> None:
        """Claim for the requests that will begin in a moment. A batch waits until half of the last is used."""
        ahead = 0 if self._is_solo else self._worker.wheel_intake.expected_starts()
        soon, later = self._next, self._later
        if len(soon) < free or len(soon) <= min(free + ahead // 2, len(later)):
            moved = [later.popleft() for _ in range(min(free + ahead - len(soon), len(later)))]
            soon += moved
            self._ask([one for one in map(requests.observer_of, moved) if one and not one.verdict])

    def _settle_first(self, free: int) -> bool:
        """Start or refuse the request at the head of the line. Returns False if it must wait."""
        delivery: Delivery | None = requests.observer_of(self._next[0])
        if delivery and not delivery.verdict:
            if self._tracker.is_stalled(delivery):
                self._next.popleft()
                self._set_aside(delivery, self._tracker.returner.time_to_return_s(delivery))
                return True
            self._ask([delivery])
            return delivery.verdict is not None
        if delivery and delivery.verdict and delivery.verdict.answer is not Answer.START:
            self._next.popleft()
            self._refuse(delivery)
            return True
        if free:
            if delivery:
                self._tracker.received.discard(delivery.ticket.id)
                self._tracked_starts += 1
                delivery.prepare_to_start()
            request = self._next.popleft()
            if not (delivery and delivery.fail_if_unfit()):
                self._hand_to_pool(request)
        return bool(free)

    def _ask(self, deliveries: Sequence[Delivery]) -> None:
        if deliveries:
            self._tracker.ask(deliveries)
            self._keep_ticking()

    def _pass_to_handler(self, delivery: Delivery) -> None:
        handle, task = delivery.handle, delivery.task
        assert handle is not None
        if task is not None and requests.has_own_strategy(task):
            delivery.is_handed_on = True
            requests.observe_settling(delivery.message, delivery.end)
        else:
            delivery.handle = None
        handle(delivery.message)
        if task is None:
            name = delivery.message.headers.get("task")
            delivery.end("failed", f"The worker {self._consumer.hostname} has no task {name!r}.")
        elif delivery.request is None and not delivery.is_handed_on:
            delivery.end("failed", "Celery could not read its message.")

    def _refuse(self, delivery: Delivery) -> None:
        verdict, now_s = delivery.verdict, time.monotonic()
        assert verdict is not None
        if verdict.answer is Answer.ASK_AGAIN:
            delivery.put_off_s = delivery.put_off_s or now_s
            self._set_aside(delivery, now_s + min((now_s - delivery.put_off_s) / 2, _LONGEST_PAUSE_S))
            return
        self._tracker.received.discard(delivery.ticket.id)
        if verdict.answer in (Answer.REVOKE, Answer.EXPIRE):
            delivery.withdrawal = "revoked" if verdict.answer is Answer.REVOKE else "expired"
            if delivery.request is not None:
                delivery.send_received_event()
                delivery.request.revoked()
                return
            if delivery.task is not None and not requests.has_own_strategy(delivery.task):
                self._pass_to_handler(delivery)
                return
        if verdict.answer is Answer.WAIT_IN_STORE:
            # It has made room as a short task does, so a backlog moves to the store in batches.
            self._worker.wheel_intake.count_end()
            self._tracked_starts += 1
        level = logging.INFO if verdict.answer is Answer.WAIT_IN_STORE else logging.WARNING
        logger.log(level, "%s is not run, because its run %s.", delivery, verdict.reason)
        self._drop(delivery, requeue=False)

    def _drop(self, delivery: Delivery, requeue: bool) -> None:
        """Let go of a message with no event and no result."""
        consumer, message = self._consumer, delivery.message
        if delivery.request is not None:
            requests.forget(delivery.request, self._tracker.request_named(delivery.task_id))
        self._tracker.let_go(delivery)
        settle = partial(message.reject_log_error, requeue=True) if requeue else message.ack_log_error
        settle_soon(consumer, partial(settle, logger, consumer.connection_errors))

    def _set_aside(self, delivery: Delivery, until_s: float) -> None:
        self._tracker.release(delivery)
        self._aside[delivery] = until_s
        if delivery.request is not None:
            self._requests_aside.add(delivery.request)
        if self._tracker.is_stalled(delivery) and until_s <= time.monotonic():
            self._return(delivery)
        self._keep_ticking()

    def _return(self, delivery: Delivery) -> None:
        self._aside[delivery] = inf
        self._tracker.returner.add(delivery)

    def _take_from_aside(self, delivery: Delivery) -> bool:
        self._requests_aside.discard(delivery.request)
        return self._aside.pop(delivery, None) is not None

    def _advance(self) -> None:
        """Act on what other threads have found out."""
        with self._lock:
            self._is_called = False
            if not self._is_open:
                return
            for delivery, is_copied in self._tracker.returner.take_done():
                if self._take_from_aside(delivery):
                    self._drop(delivery, requeue=not is_copied)
            if (now_s := time.monotonic()) >= self._next_tidying_s:
                self._next_tidying_s = now_s + _TICK_S / 2
                self._tidy(now_s)
            for _ in range(len(self._at_once)):
                self._settle_at_once(self._at_once.popleft())
            self._start_what_is_ready()

    def _settle_at_once(self, delivery: Delivery) -> None:
        is_claimed = delivery.verdict and delivery.verdict.answer is Answer.START
        if is_claimed and (error := delivery.limited and delivery.limited.error):
            logger.error("%s has failed. %s", delivery, error)
            delivery.end("failed", str(error))
            self._drop(delivery, requeue=False)
        elif is_claimed:
            self._pass_to_handler(delivery)
        elif delivery.verdict:
            self._refuse(delivery)
        elif self._tracker.is_stalled(delivery):
            self._set_aside(delivery, self._tracker.returner.time_to_return_s(delivery))
        else:
            self._at_once.append(delivery)
            self._ask([delivery])

    def _tidy(self, now_s: float) -> None:
        """Release claims that have waited too long, and look again at what was set aside."""
        tracker = self._tracker
        if tracker.release_unstarted(won_before_s=now_s - _LONGEST_AHEAD_S):
            self._later.extendleft(reversed(self._next))
            self._next.clear()
        self._adjust_prefetch(now_s)
        if tracker.is_any_stalled:
            for request in list(self._later):
                if (one := requests.observer_of(request)) and not one.verdict and tracker.is_stalled(one):
                    self._later.remove(request)
                    self._set_aside(one, tracker.returner.time_to_return_s(one))
        for delivery in reversed([one for one, until_s in self._aside.items() if until_s <= now_s]):
            if tracker.is_stalled(delivery):
                self._return(delivery)
                continue
            self._take_from_aside(delivery)
            if delivery.request is None:
                self._at_once.append(delivery)
            else:
                self._later.appendleft(delivery.request)

    def _adjust_prefetch(self, now_s: float) -> None:
        started, self._tracked_starts = self._tracked_starts, 0
        expected = 0 if self._is_solo else min(self._worker.wheel_intake.expected_starts(), started)
        self._prefetch.adjust(expected, now_s)
        excess = self._prefetch.excess(len(self._next) + len(self._later), now_s)
        leaving = [self._later.pop() for _ in range(min(excess, len(self._later)))]
        self._tracker.let_go_to_others(list(filter(None, map(requests.observer_of, leaving))))
        for request in leaving:
            requests.forget(request, None)
            request.message.requeue()

    def _on_slot_freed(self, outcome: object) -> None:
        if not (self._next or self._later):
            for writer in self._tracker.ending_writers:
                writer.hurry_if_idle()
            return
        # A green pool would wait here for the very slot that is calling.
        if self._waker and self._lock.acquire(blocking=False):
            try:
                self._start_what_is_ready()
            finally:
                self._lock.release()
        else:
            self._advance_soon()

    def _advance_soon(self) -> None:
        """Have `_advance` called on the right thread. Any thread may call this."""
        self._answered.set()
        if self._waker:
            self._waker.wake()
        elif not self._is_solo:
            self._ticker.wake()
        elif not self._is_called:
            self._is_called = True
            self._consumer.call_soon(self._advance)

    def _keep_ticking(self) -> None:
        if not self._ticker.is_ticking:
            self._ticker.wake()

    def _tick(self) -> None:
        """Advance from the ticker. Under gevent, or on a broker that Celery polls, there is no event loop to do it."""
        if self._waker or self._is_solo:
            self._advance_soon()
        else:
            self._advance()

    def _has_work(self) -> bool:
        is_waiting = self._tracker.received or self._next or self._later or self._aside
        return self._is_open and (bool(is_waiting) or self._prefetch.is_wide(time.monotonic()))

    def _wait_for_answers(self) -> None:
        """Wait for claims in a solo pool with no event loop, where an answer would lie unread for seconds."""
        if self._is_solo and not self._waker and not self._is_starting:
            until_s = time.monotonic() + _SOLO_WAIT_S
            while self._is_open and (self._next or self._at_once) and time.monotonic() < until_s:
                self._answered.wait(_TICK_S)
                self._answered.clear()
                self._advance()
