"""The runs that one worker has claimed, or is about to."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from celery.worker import state as worker_state

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.ids import due_of_run
from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.text import fit_name
from celery_wheel.broker.message import Message
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.runs.building import run_of
from celery_wheel.runs.rules.endings import Ending, Outcome
from celery_wheel.runs.rules.states import SCHEDULE_HEADER, RunState
from celery_wheel.runs.rules.tickets import Ticket
from celery_wheel.runs.sql import claims
from celery_wheel.runs.sql.claims import Claim
from celery_wheel.runs.sql.delays import NewRun
from celery_wheel.worker.clerk import Claimer, Clerk, Reporter
from celery_wheel.worker.courier import Courier
from celery_wheel.worker.requests import Tracked

_LAST_WRITES_S = 10.0

Attempt = tuple[str | None, int | None]


class Tracker:
    """It lasts as long as the process, through each new connection to the broker."""

    def __init__(self, context: Context, hostname: str) -> None:
        self.id = f"{hostname[:200]}:{os.urandom(4).hex()}"
        self.context = context
        # The ids of runs whose messages wait here, unclaimed.
        self.received: set[str] = set()
        # From the moment of asking until SQL knows the end, so that a second copy here never asks.
        self.claimed: dict[Attempt, Tracked] = {}
        # Each with the reason why it was refused, or None.
        self.verdicts: deque[tuple[Tracked, str | None]] = deque()
        self.on_verdicts: Callable[[], object] = lambda: None
        self.clerks = [self._clerk(database) for database in context.store.databases]

    def clerk_of(self, ticket: Ticket) -> Clerk:
        return self.clerks[self.context.store.of_partition(ticket.partition).position]

    def ask(self, tracked: Tracked) -> None:
        request, ticket = tracked.request, tracked.ticket
        if self.claimed.setdefault(ticket[:2], tracked) is not tracked:
            self.verdicts.append((tracked, "is here already"))
            self.on_verdicts()
            return
        queue = fit_name(request.delivery_info["routing_key"])
        part = self._row_of(tracked) if ticket.kind == "part" else None
        self.clerk_of(ticket).claimer.waiting.append(Claim(ticket, bool(request.task.acks_late), queue, part))

    def report(self, tracked: Tracked, outcome: Outcome, error: str | None) -> None:
        ticket, now_us = tracked.ticket, self.context.clock.now_us()
        retry_us = now_us + round(tracked.retry_in_s * SECOND_US)
        clerk = self.clerk_of(ticket)
        clerk.claimer.last_runtime_s = tracked.runtime_s
        clerk.reporter.report(
            Ending(ticket.id, outcome, now_us, error, ticket.attempt, self.id, None, tracked.result, retry_us)
        )

    def report_unclaimed(self, ticket: Ticket, state: RunState, error: str | None) -> None:
        now_us = self.context.clock.now_us()
        ending = Ending(ticket.id, state, now_us, error, ticket.attempt, only_from=("sending", "sent"))
        self.clerk_of(ticket).reporter.report(ending)

    def finish(self) -> bool:
        """Write what is left. Returns whether SQL then knows the end of every run."""
        until_s = time.monotonic() + _LAST_WRITES_S
        while time.monotonic() < until_s:
            is_done = all(clerk.is_done for clerk in self.clerks)
            unstarted = [tracked for tracked in self.claimed.copy().values() if self._is_unstarted(tracked)]
            if is_done and not unstarted:
                break
            for tracked in unstarted if is_done else ():
                self.report(tracked, "returned", "Its worker shut down before it began.")
            time.sleep(0.01)
        return not self.claimed

    def _clerk(self, database: Database) -> Clerk:
        courier = Courier(self.context, database)
        claimer = Claimer(database, self.id, self._on_verdicts)
        return Clerk(claimer, Reporter(database, courier, self._on_recorded), courier)

    def _is_unstarted(self, tracked: Tracked) -> bool:
        return not tracked.has_ended and not tracked.reached_pool

    def _on_verdicts(self, database: Database, asked: Sequence[Claim], refusals: dict[Ticket, str]) -> None:
        self._pardon_replays(database, [claim.ticket for claim in asked if claim.ticket not in refusals])
        for claim in asked:
            refusal, attempt = refusals.get(claim.ticket), claim.ticket[:2]
            self.verdicts.append((self.claimed.pop(attempt) if refusal else self.claimed[attempt], refusal))
        self.on_verdicts()

    def _pardon_replays(self, database: Database, won: Sequence[Ticket]) -> None:
        """Celery refuses a revoked id for hours. Had the replay itself been revoked, its claim would have failed."""
        for ticket in won:
            if ticket.attempt and (task_id := self.claimed[ticket[:2]].request.id) in worker_state.revoked:
                found = database.execute(partial(claims.holders, database=database, ids=[ticket.id]))
                if any(holder.replayed_attempt for holder in found.values()):
                    worker_state.revoked.discard(task_id)

    def _on_recorded(self, endings: Sequence[Ending]) -> None:
        for ending in endings:
            if ending.worker:
                self.claimed.pop((ending.id, ending.attempt), None)

    def _row_of(self, tracked: Tracked) -> NewRun:
        """With its message if that can be kept, so that it can run again."""
        request, (id, *_) = tracked.request, tracked.ticket
        task, task_id = fit_name(request.type) or "", fit_name(request.id)
        row = NewRun(id, tracked.ticket.partition, 2, due_of_run(id), task, task_id, None, None)
        with suppress(InvalidError):
            message = Message.from_delivery(request.message, self.context.app)
            row = run_of(self.context, message, id, row.due_us)
        return row._replace(schedule=fit_name(request.message.headers.get(SCHEDULE_HEADER)))
