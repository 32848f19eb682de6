"""Writes a worker's claims and endings to one database, in batches and off the thread that consumes.

While SQL is down each keeps what it has to write, so every write must be one that can be repeated.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from sqlalchemy import Connection

from celery_wheel.base.process.service import Service
from celery_wheel.db.database import Database
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.tickets import Ticket
from celery_wheel.runs.sql import claims, endings
from celery_wheel.runs.sql.claims import Claim
from celery_wheel.worker.courier import Courier
from celery_wheel.workflows.sql.advancing import Outbox

T = TypeVar("T")
OnVerdicts = Callable[[Database, Sequence[Claim], dict[Ticket, str]], object]

# An ending is written at once, unless others were written this recently.
_BATCH_S = 0.01
# Tasks this short end sooner than a claim is written, so their slots wait for each other and share one.
_INSTANT_S = 0.001
_GATHER_S = 0.004
_STALLED_AFTER_S = 1.0
_MOST_AT_ONCE = 500


class Claimer(Service):
    """Claims have a thread of their own, since a slot stands empty while one is written."""

    def __init__(self, database: Database, worker_id: str, on_verdicts: OnVerdicts) -> None:
        super().__init__("claiming of runs")
        # Call `submit` after adding the last of a batch.
        self.waiting: deque[Claim] = deque()
        self.last_runtime_s = _GATHER_S
        self._database, self._worker_id, self._on_verdicts = database, worker_id, on_verdicts
        self._awaited, self._until_s = 0, 0.0

    @property
    def is_stalled(self) -> bool:
        return self.failure is not None or self.busy_s > _STALLED_AFTER_S

    def submit(self) -> None:
        if len(self.waiting) >= self._awaited:
            self.wake()

    def step(self) -> float | None:
        if len(self.waiting) < self._awaited and (wait_s := self._until_s - time.monotonic()) > 0:
            return wait_s
        self._awaited = 0
        if not (batch := _first(self.waiting)):
            return None
        refusals = self._write(batch)
        slots = len(self.waiting)
        self._on_verdicts(self._database, batch, refusals)
        _drop(self.waiting, len(batch))
        if self.last_runtime_s < _INSTANT_S:
            self._awaited, self._until_s = min(slots, _MOST_AT_ONCE), time.monotonic() + _GATHER_S
        return 0 if len(self.waiting) >= self._awaited else _GATHER_S

    def _write(self, asked: list[Claim]) -> dict[Ticket, str]:
        database, worker_id = self._database, self._worker_id
        if rest := database.execute(lambda c: claims.take_free(c, database, asked, worker_id)):
            return database.transact(lambda c: claims.settle(c, database, rest, worker_id))
        return {}


class Reporter(Service):
    def __init__(
        self, database: Database, courier: Courier, on_recorded: Callable[[Sequence[Ending]], object]
    ) -> None:
        super().__init__("reporting of runs")
        self.waiting: deque[Ending] = deque()
        self._database, self._courier, self._on_recorded = database, courier, on_recorded
        # It will come round by itself, and takes what has gathered by then.
        self._is_resting = False

    def report(self, ending: Ending) -> None:
        self.waiting.append(ending)
        if not self._is_resting:
            self.wake()

    def step(self) -> float | None:
        self._is_resting = False
        if not (batch := _first(self.waiting)):
            return None
        self._is_resting = True
        self._write(batch)
        _drop(self.waiting, len(batch))
        # A crowd of endings means a backlog, where fewer transactions matter more than prompt ones.
        return _BATCH_S * min(max(len(batch) / 3, 1), 5)

    def _write(self, reported: list[Ending]) -> None:
        database, ended, outbox = self._database, [], Outbox(self._courier.has_task)

        def end_the_rest(connection: Connection) -> list[endings.Ended]:
            outbox.runs.clear()
            return endings.end(connection, database, rest, database.clock.now_us(), outbox)

        if rest := database.execute(lambda c: endings.end_plain_successes(c, database, reported)):
            ended = database.transact(end_the_rest)
        self._courier.send(outbox.runs)
        self._on_recorded(reported)
        announce(ended)


class Clerk(NamedTuple):
    claimer: Claimer
    reporter: Reporter
    courier: Courier

    @property
    def is_done(self) -> bool:
        return not self.claimer.waiting and not self.reporter.waiting and self.courier.is_done


def _first(waiting: deque[T]) -> list[T]:
    """By index, since another thread may append meanwhile."""
    return [waiting[index] for index in range(min(len(waiting), _MOST_AT_ONCE))]


def _drop(waiting: deque[T], count: int) -> None:
    for _ in range(count):
        waiting.popleft()
