"""Works a real node's parts by hand, going straight from one due time to the next."""

from collections.abc import Callable, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import count

from sqlalchemy import Connection, Table

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.broker.links.link import EncodedMessages
from celery_wheel.broker.message import Message
from celery_wheel.calendars import Custom
from celery_wheel.cluster.sql.nodes import LATELY_US
from celery_wheel.db import due
from celery_wheel.db.queries import CHUNK
from celery_wheel.holds.checking import NO_HOLDS
from celery_wheel.holds.sql import wake
from celery_wheel.node.firing.commit import Commit
from celery_wheel.node.firing.firing import Firing
from celery_wheel.node.firing.planning import CommitContext
from celery_wheel.node.firing.recorder import SendRecorder
from celery_wheel.node.node import Node
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.sending.publishing import publish
from celery_wheel.runs.sending.recording import record_sent
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.rules.definition import read_calendar
from celery_wheel.schedules.rules.stored import StoredSchedule
from celery_wheel.store import schema
from celery_wheel.testing.sandbox import StoppedClock

_COMMITTED_AHEAD = 400
_SOONEST_US = 10_000


class Driver:
    """Commits, builds, publishes and records on the calling thread. Errors that a node would log are raised."""

    def __init__(self, node: Node, clock: StoppedClock, published: Callable[[Message], object]) -> None:
        self._node, self._clock, self._published = node, clock, published
        self._services = node.per_database[0]
        self._database = self._services.database
        recorder = SendRecorder(self._database, node.meter)
        deadline_s = node.scheduler.app.conf.beat_cron_starting_deadline
        self._context = CommitContext(self._database, recorder, node.entries, node.store.id, deadline_s)
        self._committed: list[tuple[int, int, int, Firing]] = []
        self._order = count()
        self._holds = NO_HOLDS
        self._announced_us = 0
        # How many times it has sent something.
        self.sendings = 0
        self._ask_at_us: dict[str, int] = {}

    def announce(self) -> None:
        """Show producers a live scheduler, and store its entries from code."""
        self._announced_us = self._clock.at_us
        self._node.notice_entries()
        self._services.heartbeat.able = True
        for service in (self._services.heartbeat, self._services.ownership, self._services.entry_sync):
            service.step()
        definitions = (local.draft.definition for local in self._node.entries.locals())
        custom = [one.name for one in definitions if isinstance(read_calendar(one.calendar), Custom)]
        self._ask_at_us = {name: self._ask_at_us.get(name, 0) for name in custom}

    def announce_now_and_then(self) -> None:
        """Announce if the last time is so long ago that a task's countdown might no longer be stored."""
        if self._clock.at_us - self._announced_us > LATELY_US // 2:
            self.announce()

    def run_until(self, until_us: int, has_worker: bool = False) -> None:
        """Send all that is due up to a time. With a worker, stop after the first sending, so that it can act."""
        while True:
            next_check_us = min(self._database.execute(self._next_checks_us), default=until_us + 1)
            if self._committed and self._committed[0][0] < next_check_us:
                self._send_before(next_check_us, has_worker)
                if has_worker:
                    return
            elif next_check_us <= until_us:
                self._clock.at_us = max(self._clock.at_us, next_check_us)
                self._ask_custom_schedules()
                # A task may edit a schedule, so nothing is committed ahead of a worker.
                self._commit(self._clock.at_us if has_worker else until_us)
            else:
                self._clock.at_us = until_us
                return

    def send(self, encoded_runs: Sequence[EncodedMessages]) -> dict[int, str]:
        """Stand in for the broker, which here refuses nothing."""
        for encoded in encoded_runs:
            if encoded.fault:
                raise InvalidError(encoded.fault)
            for message in encoded.messages:
                self._published(message)
        return {}

    def _next_checks_us(self, connection: Connection) -> list[int]:
        stored = (due.soonest(connection, self._database, table, 1) for table in due.KEYS)
        self._holds = self._services.holds.read(connection)
        ends_us = [hold.until_us for hold in self._holds.holds if hold.until_us is not None]
        return [at_us for first in stored for at_us, _ in first] + ends_us + list(self._ask_at_us.values())

    def _ask_custom_schedules(self) -> None:
        now_us = self._clock.at_us
        if names := [name for name, at_us in self._ask_at_us.items() if at_us <= now_us]:
            for stored in self._database.call(schedules.load, names):
                wait_us = round(self._services.custom_schedules.ask(stored) * SECOND_US)
                self._ask_at_us[stored.name] = now_us + max(wait_us, _SOONEST_US)

    def _commit(self, until_us: int) -> None:
        database, now_us = self._database, self._clock.at_us

        def due_keys(connection: Connection, table: Table) -> list[str]:
            found = due.candidates(connection, database, table, due.Scope(), now_us, range(CHUNK))
            return [key for key, _ in found]

        def commit(connection: Connection) -> list[Commit]:
            if self._holds:
                wake(connection, database, now_us)
            new_commit = partial(Commit, connection, self._context, now_us, holds=self._holds)
            names, ids = due_keys(connection, schema.schedules), due_keys(connection, schema.runs)
            commits = []
            for stored in schedules.load(connection, database, names):
                commits.append(new_commit(_horizon_us(stored, now_us, until_us)))
                commits[-1].take_schedules([stored.name])
            if ids:
                commits.append(new_commit(now_us))
                commits[-1].take_runs(ids)
            return commits

        for done in database.transact(commit):
            announce(done.ended)
            for missed in done.missed:
                missed.announce()
            for firing in done.firings:
                heappush(self._committed, (firing.fire_us, firing.run.rank, next(self._order), firing))

    def _send_before(self, before_us: int, has_worker: bool) -> None:
        sent, self.sendings = [], self.sendings + 1
        while self._committed and self._committed[0][0] < before_us:
            firing = heappop(self._committed)[-1]
            self._clock.at_us = max(self._clock.at_us, firing.fire_us)
            self._node.dispatcher.builder.build(firing)
            assert firing.packed is not None
            # Where no worker will report, a run is over as soon as it is sent.
            sent += publish(
                self, [firing.packed if has_worker else firing.packed._replace(is_claimable=False)]
            ).sent
            if firing.schedule is None or firing.schedule.timetable.watches_previous:
                break
        self._database.call(record_sent, sent, self._clock.at_us)


def _horizon_us(stored: StoredSchedule, now_us: int, until_us: int) -> int:
    """Return how far one transaction may reach. Nothing edits a schedule while the clock moves."""
    name, timetable = stored.name, stored.timetable
    if timetable.watches_previous or (timetable.next_check_us(name, stored.progress) or 0) < now_us:
        return now_us
    many = max(_COMMITTED_AHEAD // (timetable.policy.shards or 1), 1)
    coming = timetable.upcoming(name, stored.progress, now_us, many)
    return max((at_us for at_us in coming if at_us <= until_us), default=now_us)
