"""The runs that one worker has claimed, or is about to."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from celery_wheel.base.instants import SECOND_US
from celery_wheel.compat.worker import requests
from celery_wheel.compat.worker.requests import End
from celery_wheel.context import Context
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.rules.tickets import OTHER_STORE, Answer, Ticket, Verdict
from celery_wheel.worker.delivery import Delivery
from celery_wheel.worker.limits.arrivals import adopt_anew
from celery_wheel.worker.limits.writer import REPEAT, LimitWriter
from celery_wheel.worker.tracking.claim_writer import ClaimWriter
from celery_wheel.worker.tracking.ending_writer import EndingWriter
from celery_wheel.worker.tracking.returner import MessageReturner

_LAST_WRITES_S = 10.0
_RELEASE_WAIT_S = 2.0
_ASK_AGAIN = Verdict(Answer.ASK_AGAIN)

AttemptKey = tuple[str, int]


class Tracker:
    """Keeps this worker's claims in step with the store. It outlasts each connection to the broker."""

    def __init__(self, context: Context, hostname: str) -> None:
        self.id = f"{hostname[:200]}:{os.urandom(4).hex()}"
        self.context = context
        # The ids of runs whose messages wait here, and how many messages of any kind each queue has delivered.
        self.received: set[str] = set()
        self.delivered: Counter[str] = Counter()
        # Whether the broker has a connection under this id.
        self.is_present = False
        # When a claim last got no clear answer, on the monotonic clock.
        self.unanswered_s = -inf
        # Called on any thread when there are new verdicts, or messages have gone back.
        self.on_answers: Callable[[], object] = lambda: None

        self._lock = threading.RLock()
        # From the moment of asking until the end. A second copy that arrives meanwhile is not among these.
        self._held: dict[AttemptKey, Delivery] = {}
        # Those that have ended or been released, until SQL knows.
        self._unrecorded: set[AttemptKey] = set()
        databases = context.store.databases
        self.claim_writers = [ClaimWriter(one, context, self.id, self._on_verdicts) for one in databases]
        self.ending_writers = [EndingWriter(one, context, self._on_recorded) for one in databases]
        send = self._send if context.has_broker else None
        self.limit_writer = (
            LimitWriter(context, self.id, self._on_verdicts, send) if context.settings.limits else None
        )
        self.returner = MessageReturner(context.app, lambda: self.on_answers())

    def count_message(self, routing_key: str | None) -> None:
        """Count a message under its queue, or under "" if its routing key does not tell which that is."""
        key = routing_key or ""
        self.delivered[key if key in self.delivered or key in self.context.app.amqp.queues else ""] += 1

    def is_stalled(self, delivery: Delivery) -> bool:
        """Whether claims cannot be made for now in this run's database."""
        return self._claim_writer_of(delivery).is_stalled

    @property
    def is_any_stalled(self) -> bool:
        return any(writer and writer.is_stalled for writer in (*self.claim_writers, self.limit_writer))

    def ask(self, deliveries: Sequence[Delivery]) -> None:
        """Claim these runs, unless that is under way. Each delivery gets a verdict, at once or from a thread."""
        asked = set()
        with self._lock:
            for delivery in deliveries:
                delivery.is_wanted = True
                if delivery.is_asking or delivery.verdict or self.is_stalled(delivery):
                    continue
                if self._must_wait(delivery):
                    delivery.verdict = _ASK_AGAIN
                    self.ending_writers[self._position(delivery.ticket)].wake()
                    continue
                delivery.is_copy = self._held.setdefault(delivery.attempt, delivery) is not delivery
                delivery.is_asking = True
                writer = self._claim_writer_of(delivery)
                writer.waiting.append(delivery)
                asked.add(writer)
        for writer in asked:
            writer.wake()

    def release(self, delivery: Delivery) -> None:
        """Undo the claim of a task that has not begun, or the asking for it. It may ask again later."""
        with self._lock:
            delivery.is_wanted, delivery.verdict = False, None
            if not delivery.is_asking and self._held.get(delivery.attempt) is delivery:
                self._record(delivery, "returned", None)

    def release_unstarted(self, won_before_s: float = inf) -> bool:
        """Release every claim that the pool has not been given, or only the old ones. Returns whether any was."""
        with self._lock:
            found = [
                one
                for one in self._held.values()
                if not one.is_handed_on
                and (one.answered_s < won_before_s if one.verdict else won_before_s == inf)
            ]
            for delivery in found:
                self.release(delivery)
        return bool(found)

    def release_unknown(self, claimed: Sequence[Ticket]) -> None:
        """Release those of the store's claims for this worker that it neither holds nor has yet to report on."""
        now_us = self.context.clock.now_us()
        with self._lock:
            for ticket in claimed:
                if (
                    attempt := (ticket.id, ticket.attempt)
                ) not in self._held and attempt not in self._unrecorded:
                    self._unrecorded.add(attempt)
                    ending = Ending(
                        ticket.id, "returned", now_us, None, ticket.attempt, self.id, ("running",)
                    )
                    self.ending_writers[self._position(ticket)].add(ending)

    def let_go(self, delivery: Delivery) -> None:
        """Forget a message that leaves this worker without having run."""
        self.release(delivery)
        self.received.discard(delivery.ticket.id)
        requests.detach(delivery.message)
        if delivery.request is not None:
            requests.detach(delivery.request)

    def let_go_to_others(self, deliveries: Sequence[Delivery]) -> None:
        """Let go of messages that are about to go back to the broker, and wait until the store knows.

        A worker of the first release drops a message whose run still seems to be running.
        """
        for delivery in deliveries:
            self.let_go(delivery)
        asked = [one for one in deliveries if one.is_asking or one.answered_s]
        until_s = time.monotonic() + _RELEASE_WAIT_S
        while (asked := list(filter(self._may_be_claimed, asked))) and time.monotonic() < until_s:
            for writer in self.ending_writers:
                if not writer.failure:
                    writer.wake()
            time.sleep(0.002)

    def report(self, delivery: Delivery, outcome: End, error: str | None) -> None:
        """Record how a task ended. Celery may end one that has no claim, as when it cannot read its message."""
        self.received.discard(delivery.ticket.id)
        with self._lock:
            if delivery.verdict and self._held.get(delivery.attempt) is delivery:
                self._record(delivery, outcome, error)
            elif not delivery.withdrawal:
                self.release(delivery)
                if outcome == "failed" or outcome == "missed" or outcome == "cancelled":
                    self.report_unclaimed(delivery.ticket, outcome, error)

    def report_unclaimed(self, ticket: Ticket, state: RunState, error: str | None) -> None:
        now_us = self.context.clock.now_us()
        ending = Ending(ticket.id, state, now_us, error, ticket.attempt, only_from=("sending", "sent"))
        self.ending_writers[self._position(ticket)].add(ending)

    def handed_on(self) -> list[Delivery]:
        """Return the deliveries that the pool, or a task's own strategy, has been given and has not ended."""
        with self._lock:
            return [one for one in self._held.values() if one.is_handed_on]

    def request_named(self, task_id: str) -> Any:
        """Return the request of the claimed task that has this id, or None."""
        with self._lock:
            return next((one.request for one in self._held.values() if one.task_id == task_id), None)

    def finish(self) -> bool:
        """Write what is left, once the pool has stopped. Returns whether SQL then knows the end of every run."""
        self.release_unstarted()
        for delivery in self.handed_on():
            if delivery.handle or not requests.has_begun(delivery.request):
                delivery.end("returned")
        until_s = time.monotonic() + _LAST_WRITES_S
        while time.monotonic() < until_s and not self._is_written():
            time.sleep(0.01)
        return not self._held and not self._unrecorded

    def _is_written(self) -> bool:
        with self._lock:
            is_asking = any(one.is_asking for one in self._held.values())
            writers = (self.limit_writer, *self.ending_writers)
            return not is_asking and all(writer is None or writer.is_done for writer in writers)

    def _may_be_claimed(self, delivery: Delivery) -> bool:
        with self._lock:
            return delivery.is_asking or delivery.attempt in self._unrecorded

    def _must_wait(self, delivery: Delivery) -> bool:
        """Whether the store cannot answer yet, because it has not heard all that this worker knows of the run."""
        attempt, ticket = delivery.attempt, delivery.ticket
        if attempt in self._unrecorded or ((first := self._held.get(attempt)) and first.is_asking):
            return True
        # A node sent the run again while this worker was silent, and the earlier attempt may yet succeed.
        earlier = ticket.id, ticket.attempt - 1
        return ticket.kind == "run" and (earlier in self._held or earlier in self._unrecorded)

    def _record(self, delivery: Delivery, outcome: End, error: str | None) -> None:
        ticket, now_us = delivery.ticket, self.context.clock.now_us()
        del self._held[delivery.attempt]
        self._unrecorded.add(delivery.attempt)
        if delivery.limited and self.limit_writer:
            self.limit_writer.report(delivery, is_returned=outcome == "returned")
        retry_us = now_us + round(delivery.retry_in_s * SECOND_US)
        self.ending_writers[self._position(ticket)].add(
            Ending(
                ticket.id,
                outcome,
                now_us,
                error,
                ticket.attempt,
                self.id,
                None,
                delivery.result,
                retry_us,
                traceback=delivery.traceback,
            )
        )

    def _on_verdicts(self, deliveries: Sequence[Delivery], verdicts: Sequence[Verdict | None]) -> None:
        """Take the store's answers. One is None if the write failed, and its claim may or may not be committed."""
        now_s = time.monotonic()
        with self._lock:
            for delivery, verdict in zip(deliveries, verdicts, strict=True):
                delivery.is_asking, delivery.answered_s = False, now_s
                if verdict is None or verdict.answer is Answer.ASK_AGAIN:
                    self.unanswered_s = now_s
                if not delivery.is_copy:
                    if verdict and verdict.answer is not Answer.START:
                        del self._held[delivery.attempt]
                    elif verdict is None or not delivery.is_wanted:
                        self._record(delivery, "returned", None)
                if verdict is REPEAT and delivery.limited:
                    self.received.discard(delivery.ticket.id)
                    delivery.ticket = adopt_anew(delivery.message, delivery.ticket, delivery.limited)
                elif verdict is OTHER_STORE:
                    self.received.discard(delivery.ticket.id)
                    delivery.ticket = delivery.ticket.in_another_store()
                if delivery.is_wanted:
                    delivery.verdict = verdict or _ASK_AGAIN
        self.on_answers()

    def _on_recorded(self, endings: Sequence[Ending]) -> None:
        with self._lock:
            self._unrecorded.difference_update((one.id, one.attempt) for one in endings if one.worker)

    def _send(self, runs: Sequence[RunRecord]) -> None:
        for database, some in self.context.store.spread(runs, lambda run: run.partition).items():
            self.ending_writers[database.position].step_publisher.send(some)

    def _claim_writer_of(self, delivery: Delivery) -> ClaimWriter:
        return (delivery.limited and self.limit_writer) or self.claim_writers[self._position(delivery.ticket)]

    def _position(self, ticket: Ticket) -> int:
        return (
            self.context.store.of_partition(ticket.partition).position if len(self.claim_writers) > 1 else 0
        )
