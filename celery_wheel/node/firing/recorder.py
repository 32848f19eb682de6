"""Keeps account of each firing from its commit until SQL knows what became of it."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from sqlalchemy import Connection

from celery_wheel import signals
from celery_wheel.base.instants import SECOND_US, to_datetime
from celery_wheel.base.priority import RANKS
from celery_wheel.base.process.service import Service
from celery_wheel.base.text import LONGEST_NAME, clip
from celery_wheel.db.database import Database
from celery_wheel.node.firing.firing import Firing
from celery_wheel.node.firing.meter import Meter
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.rules.states import Sendable
from celery_wheel.runs.sql import endings, firing
from celery_wheel.schedules import sql as schedules

logger = logging.getLogger(__name__)
beat_logger = logging.getLogger("celery.beat")

# A node commits no more of a rank while it holds this many of that rank and the more urgent ones.
MOST_OPEN = 20_000
_BYTES_PER_PLACE = 4096
# Recording waits for a lull, so that it does not compete with the rest of a burst, but no longer than this.
_LULL_US, _LONGEST_WAIT_US = 20_000, 150_000
# A run that the broker refuses is tried again at growing intervals, up to this, until it is taken or cancelled.
_LONGEST_RETRY_US = 900 * SECOND_US


class Sent(NamedTuple):
    firings: Sequence[Firing]
    at_us: int


class Unsent(NamedTuple):
    firing: Firing
    error: str
    is_transient: bool


class Missed(NamedTuple):
    task: str
    schedule: str
    due_us: int
    number: int


class SendRecorder(Service):
    """While SQL is down it keeps what it could not record, so that nothing is sent twice for that reason."""

    def __init__(self, database: Database, meter: Meter, tracked: bool) -> None:
        super().__init__()
        self._database, self._meter, self._tracked = database, meter, tracked
        self._lock = threading.Lock()
        self._open: dict[tuple[str, int], Firing] = {}
        self._places = [0] * len(RANKS)
        self._vouched: tuple[Container[int], int] = (), 0
        self._sent: deque[Sent] = deque()
        self._unsent: deque[Unsent] = deque()
        self._missed: deque[Missed] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._open

    @property
    def ranks_with_room(self) -> int:
        return sum(places < MOST_OPEN for places in accumulate(self._places))

    def vouch(self, partitions: Container[int], until_us: int) -> None:
        """A fenced commit has just shown that no other node is offered the runs of these partitions."""
        self._vouched = partitions, until_us

    def may_send_stale(self, run: Sendable, now_us: int) -> bool:
        """Behind a long backlog, a firing's turn comes before SQL offers it again to be given more time."""
        partitions, until_us = self._vouched
        return now_us <= until_us and run.partition in partitions

    def find(self, run: Sendable) -> Firing | None:
        return self._open.get((run.id, run.attempt))

    def open(self, firings: Iterable[Firing]) -> None:
        with self._lock:
            for one in firings:
                if self._open.setdefault((one.run.id, one.run.attempt), one) is one:
                    self._places[one.run.rank] += _places_of(one.run)

    def close(self, firings: Iterable[Firing]) -> None:
        """One that was not recorded is still in sending, so SQL will offer it again."""
        with self._lock:
            for one in firings:
                if self._open.pop((one.run.id, one.run.attempt), None):
                    self._places[one.run.rank] -= _places_of(one.run)

    def sent(self, firings: Sequence[Firing], at_us: int) -> None:
        self._sent.append(Sent(firings, at_us))
        if len(self._sent) == 1:
            self.wake()

    def unsent(self, one: Firing, error: str, is_transient: bool) -> None:
        """`is_transient`: the cause lies outside the run, so it is worth trying again."""
        self._unsent.append(Unsent(one, clip(error), is_transient))
        self.wake()

    def missed(self, missed: Iterable[Missed]) -> None:
        self._missed.extend(missed)
        self.wake()

    def step(self) -> float | None:
        while self._missed:
            self._announce(self._missed.popleft())
        now_us = self._database.clock.now_us()
        if unsent := [self._unsent[index] for index in range(min(len(self._unsent), 200))]:
            announce(
                self._database.transact(lambda connection: self._record_unsent(connection, unsent, now_us))
            )
            for _ in unsent:
                self._log_unsent(self._unsent.popleft())
            self.close(one.firing for one in unsent)
        if self._sent:
            wait_us = min(self._sent[-1].at_us + _LULL_US, self._sent[0].at_us + _LONGEST_WAIT_US) - now_us
            if 0 < wait_us <= _LULL_US:
                return wait_us / SECOND_US
            self._record_sent([self._sent[index] for index in range(len(self._sent))], now_us)
        return 0 if self._sent or self._unsent else None

    def _record_sent(self, batches: list[Sent], now_us: int) -> None:
        firings = [one for batch in batches for one in batch.firings]
        self._database.execute(lambda connection: self._write_sent(connection, firings, now_us))
        for _ in batches:
            self._sent.popleft()
        self.close(firings)
        lateness_us = (batch.at_us - one.fire_us for batch in batches for one in batch.firings)
        self._meter.count_sent((one.run.partition for one in firings), lateness_us, now_us)
        if beat_logger.isEnabledFor(logging.INFO):
            for one in firings:
                if one.run.schedule is not None and one.built and not one.built.logged:
                    beat_logger.info("Scheduler: Sending due task %s (%s)", one.run.schedule, one.run.task)

    def _write_sent(self, connection: Connection, firings: list[Firing], now_us: int) -> None:
        alike = defaultdict(list)
        for one in firings:
            run, built = one.run, one.built
            assert built is not None
            # What its column cannot hold would fail the record of the whole batch, for ever.
            queue = built.queue and built.queue[:LONGEST_NAME]
            alike[run.attempt, queue, self._tracked and built.claimable].append(run.id)
            if run.message is None and built.task_id not in (None, run.id):
                firing.record_task_id(connection, run.id, clip(str(built.task_id))[:LONGEST_NAME])
        for (attempt, queue, tracked), ids in alike.items():
            outcome = {"state": "sent"} if tracked else {"state": "untracked", "finished_us": now_us}
            firing.record(connection, sorted(ids), attempt, sent_us=now_us, queue=queue, **outcome)

    def _record_unsent(
        self, connection: Connection, unsent: list[Unsent], now_us: int
    ) -> list[endings.Ended]:
        errors: dict[str, str | None] = {
            one.run.schedule: error for one, error, _ in unsent if one.run.schedule
        }
        schedules.flag(connection, self._database, errors, now_us)
        ended = []
        for one, error, is_transient in unsent:
            run, age_us = one.run, now_us - one.run.due_us
            if is_transient:
                again_us = now_us + min(max(age_us // 2, SECOND_US), _LONGEST_RETRY_US)
                firing.record(
                    connection, [run.id], run.attempt, state="waiting", next_check_us=again_us, error=error
                )
            else:
                ended += endings.end_runs(
                    connection, self._database, [run.id], "failed", now_us, error, ["sending"]
                )
        return ended

    def _log_unsent(self, unsent: Unsent) -> None:
        run = unsent.firing.run
        self._meter.count(failed=1)
        logger.error("%s (%s) was not sent: %s", run.schedule or run.id, run.task, unsent.error)

    def _announce(self, missed: Missed) -> None:
        task, schedule, due_us, count = missed
        logger.warning("%s missed %d of its occurrences, from %s on.", schedule, count, to_datetime(due_us))
        signals.run_missed.send(sender=task, schedule=schedule, due_at=to_datetime(due_us), count=count)


def _places_of(run: Sendable) -> int:
    return 1 + len(run.message or run.call or "") // _BYTES_PER_PLACE
