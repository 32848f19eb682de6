"""Keeps account of each firing from its commit until SQL knows what became of it."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import Connection

from celery_wheel import signals
from celery_wheel.base.instants import SECOND_US, to_datetime
from celery_wheel.base.priority import RANKS
from celery_wheel.base.process.runtime import REAL_RUNTIME, Runtime
from celery_wheel.base.process.service import Service
from celery_wheel.base.process.threads import ThreadPool
from celery_wheel.base.text import clip
from celery_wheel.db.database import Database
from celery_wheel.db.queries import CHUNK
from celery_wheel.node.firing.firing import BuildTime, Firing
from celery_wheel.node.firing.meter import Meter
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sending.recording import record_deferred, record_sent
from celery_wheel.runs.sql.endings import Ended
from celery_wheel.schedules import outcomes
from celery_wheel.schedules import sql as schedules
from celery_wheel.workflows.sql import lifecycle

logger = logging.getLogger(__name__)
beat_logger = logging.getLogger("celery.beat")

# A node commits no more of a rank while this many of that rank and the more urgent ones are unpublished. A large
# run counts as several.
MOST_UNPUBLISHED = 20_000
_BYTES_PER_PLACE = 4096
# Nor does it commit anything while this many are published and not recorded.
_MOST_UNRECORDED = 250_000
# Recording waits for a lull, so that it does not compete with the rest of a burst. It waits longer for a larger
# one, but stays well within the time after which SQL would offer the runs again.
_LEAST_WAIT_US, _WAIT_PER_RUN_US, _MOST_WAIT_US = 150_000, 40, 1_500_000
_LULLS_PER_WAIT = 8


class Missed(NamedTuple):
    """Occurrences of one schedule, or one run, that will not be sent because their time has passed."""

    task: str
    schedule: str
    due_us: int
    number: int

    def announce(self) -> None:
        task, schedule, due_at = self.task, self.schedule, to_datetime(self.due_us)
        logger.warning("%s missed %d of its occurrences, from %s on.", schedule, self.number, due_at)
        signals.run_missed.send(sender=task, schedule=schedule, due_at=due_at, count=self.number)


class _Sent(NamedTuple):
    firings: Sequence[Firing]
    at_us: int


class _Unsent(NamedTuple):
    firing: Firing
    error: str
    is_transient: bool


class _Announcement(NamedTuple):
    task: str
    send: Callable[[], object]


class SendRecorder(Service):
    """Records what was published. While SQL is down it keeps that, so nothing is sent twice for that reason.

    `is_bursting` says whether a burst that is due is still being committed. A gap between its parts is no lull.
    """

    def __init__(
        self, database: Database, meter: Meter, is_bursting: Callable[[], bool] = lambda: False
    ) -> None:
        super().__init__("recording of sent runs")
        self._database, self._meter, self._is_bursting = database, meter, is_bursting
        self._lock = threading.Lock()
        self._open: dict[tuple[str, int], Firing] = {}
        self._places = [0] * len(RANKS)
        self._unrecorded = 0
        self._vouched: tuple[Container[int], int] = (), 0
        self._sent: deque[_Sent] = deque()
        self._unsent: deque[_Unsent] = deque()
        # Receivers are the app's code, and may be slow.
        self._announcer = ThreadPool[_Announcement](
            "sending of signals", lambda one: one.send(), attrgetter("task")
        )

    @property
    def is_empty(self) -> bool:
        return not self._open and self._announcer.is_idle

    def start(self, runtime: Runtime = REAL_RUNTIME) -> None:
        self._announcer.start(runtime)
        super().start(runtime)

    def stop(self, timeout_s: float = 5.0) -> None:
        super().stop(timeout_s)
        self._announcer.stop(timeout_s)

    def ranks_with_room(self, held_up: int = 0) -> int:
        """Return how many ranks may be committed. Firings that are `held_up` by their own code take no room."""
        if self._unrecorded >= _MOST_UNRECORDED:
            return 0
        return sum(places - held_up < MOST_UNPUBLISHED for places in accumulate(self._places))

    def vouch(self, partitions: Container[int], until_us: int) -> None:
        """Note that a fenced commit has shown that no other node is offered the runs of these partitions."""
        self._vouched = partitions, until_us

    def may_send_stale(self, run: RunRecord, now_us: int) -> bool:
        """Whether a stale firing is still ours. Behind a backlog, its turn comes before it is given more time."""
        partitions, until_us = self._vouched
        return now_us <= until_us and run.partition in partitions

    def find(self, run: RunRecord) -> Firing | None:
        return self._open.get((run.id, run.attempt))

    def open(self, firings: Sequence[Firing]) -> None:
        with self._lock:
            self._open.update({(one.run.id, one.run.attempt): one for one in firings})
            self._count_places(firings, 1)

    def close(self, firings: Sequence[Firing]) -> None:
        """Let go of firings that were not published. One that is still in sending is offered by SQL again."""
        with self._lock:
            self._forget(firings)
            self._count_places(firings, -1)

    def sent(self, firings: Sequence[Firing], at_us: int) -> None:
        with self._lock:
            self._count_places(firings, -1)
            self._unrecorded += len(firings)
            self._sent.append(_Sent(firings, at_us))
        if len(self._sent) == 1:
            self.wake()

    def unsent(self, firing: Firing, error: str, is_transient: bool) -> None:
        """Note a failure to build or publish. If it `is_transient` the run is tried again, and otherwise fails."""
        self._unsent.append(_Unsent(firing, clip(error), is_transient))
        self.wake()

    def missed(self, missed: Iterable[Missed]) -> None:
        self._announcer.add([_Announcement(one.task, one.announce) for one in missed])

    def announce(self, task: str, send: Callable[[], object]) -> None:
        """Have `send` called on another thread, to send a signal about a run of this task."""
        self._announcer.add([_Announcement(task, send)])

    def ended(self, ended: Iterable[Ended]) -> None:
        """Have the signals of runs that have ended sent on another thread."""
        self._announcer.add([_Announcement(one.after.task, partial(announce, [one])) for one in ended])

    def step(self) -> float | None:
        now_us = self._database.clock.now_us()
        if self._unsent:
            self._record_unsent([self._unsent[index] for index in range(min(len(self._unsent), 200))], now_us)
        if self._sent:
            most_us = min(_LEAST_WAIT_US + _WAIT_PER_RUN_US * self._unrecorded, _MOST_WAIT_US)
            lull_us = most_us // _LULLS_PER_WAIT
            busy_us = now_us if self._is_bursting() else self._sent[-1].at_us
            wait_us = min(busy_us + lull_us, self._sent[0].at_us + most_us) - now_us
            if 0 < wait_us <= lull_us and not self._unsent:
                return wait_us / SECOND_US
            self._record_sent(now_us)
        return 0 if self._sent or self._unsent else None

    def _count_places(self, firings: Sequence[Firing], sign: int) -> None:
        for firing in firings:
            run = firing.run
            self._places[run.rank] += sign * (1 + len(run.message or run.call or "") // _BYTES_PER_PLACE)

    def _forget(self, firings: Iterable[Firing]) -> None:
        for firing in firings:
            self._open.pop((firing.run.id, firing.run.attempt), None)

    def _record_sent(self, now_us: int) -> None:
        with self._lock:
            sizes = accumulate((len(batch.firings) for batch in self._sent), initial=0)
            batches = [batch for batch, before in zip(self._sent, sizes, strict=False) if before < CHUNK]
        firings = [one for batch in batches for one in batch.firings]
        packed, database = [one.packed for one in firings if one.packed], self._database
        database.call(record_sent, packed, batches[-1].at_us)
        with self._lock:
            for _ in batches:
                self._sent.popleft()
            self._unrecorded -= len(firings)
            self._forget(firings)
        lateness_us = (batch.at_us - one.fire_us for batch in batches for one in batch.firings)
        self._meter.count_sent((one.run.partition for one in firings), lateness_us, now_us)
        if beat_logger.isEnabledFor(logging.INFO):
            # Beat's own `apply_entry` has logged the others.
            for run in (one.run for one in firings if one.run.schedule and one.build_time is BuildTime.ANY):
                beat_logger.info("Scheduler: Sending due task %s (%s)", run.schedule, run.task)

    def _record_unsent(self, some: list[_Unsent], now_us: int) -> None:
        database = self._database

        def write(connection: Connection) -> list[Ended]:
            errors: dict[str, str | None] = {
                one.run.schedule: why for one, why, _ in some if one.run.schedule
            }
            # A user's edit may hold a schedule for any time, so its run is tried again and judged then.
            locked = outcomes.lock_what_is_free(connection, database, errors)
            schedules.flag(
                connection, database, {name: errors[name] for name in errors.keys() - locked}, now_us
            )
            failing = {one.firing.run.id for one in some if not one.is_transient}
            failing -= outcomes.lock_for_ending(connection, database, failing)
            ended = []
            for firing, why, _ in some:
                if firing.run.id not in failing:
                    record_deferred(connection, database, firing.run, why, now_us)
                else:
                    ids = [firing.run.id]
                    ended += lifecycle.end_runs(connection, database, ids, "failed", now_us, why, ["sending"])
            return ended

        self.ended(database.transact(write))
        for firing, why, _ in some:
            self._unsent.popleft()
            logger.error(
                "%s (%s) was not sent: %s", firing.run.schedule or firing.run.id, firing.run.task, why
            )
        self._meter.count(failed=len(some))
        self.close([one.firing for one in some])
