"""The one transaction in which limits change: tasks ask to start, others end, and the next in line are called.

The tables of limits are in the first database, and a run may be in another. That one commits first. Should the
first then fail, the run's message is still unacknowledged or is sent anyway, and so it asks again.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from sqlalchemy import Connection

from celery_wheel.base.ids import partition_in
from celery_wheel.db.database import Database
from celery_wheel.db.store import Store
from celery_wheel.limits.rules.ledger import KeyName, Ledger, Place, Usage, next_check_us
from celery_wheel.limits.rules.needs import Need
from celery_wheel.limits.rules.standing import is_abandoned, waits_for_limit
from celery_wheel.limits.sql import tables
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import GRACE_US
from celery_wheel.runs.sql import firing, rows
from celery_wheel.settings.limits import Limit
from celery_wheel.store.transactions import transaction

T = TypeVar("T")

# How often one transaction goes back to the lines, as tasks move on to their next limit or turn out to be gone.
_MOST_PASSES = 6
_MOST_READ_AHEAD = 100


class Participant(NamedTuple):
    """What a process brings to the transaction."""

    store: Store
    limits: Mapping[str, Limit]
    # Whether it publishes the tasks whose turn has come. Otherwise a node does.
    can_send: bool = False
    # Whether a hold covers a run, given the `holds_version` of its database.
    is_held: Callable[[Connection, int, RunRecord], bool] | None = None


class Report(NamedTuple):
    """A worker's word that a task needs its shares no longer."""

    ticket: str
    worker: str
    # All that it needs, if it was given back before it had run and so keeps its place in line.
    needs_again: tuple[Need, ...] = ()


@dataclass
class Outcome:
    """What is left to do once the transaction has committed."""

    # Runs that are now in sending, with their messages, for the caller to publish.
    to_send: list[RunRecord] = field(default_factory=list)
    # For each key that has changed, when to pass it to `Limiter.check`, or None for not at all.
    checks_us: dict[KeyName, int | None] = field(default_factory=dict)


def transact(participant: Participant, work: "Callable[[Limiter], T]") -> tuple[T, Outcome]:
    """Call `work` under the lock on limits, and then let through every task whose turn has come."""

    def locked(connection: Connection) -> tuple[T, Outcome]:
        with ExitStack() as others:
            limiter = Limiter(participant, connection, others)
            return work(limiter), limiter.finish()

    return participant.store.of_partition(0).transact(locked)


class Limiter:
    """Puts a `Ledger` between the tables and the caller of `transact`."""

    def __init__(self, participant: Participant, connection: Connection, others: ExitStack) -> None:
        self._participant, self._store, self._others = participant, participant.store, others
        self._home, self._connection = self._store.of_partition(0), connection
        self._connections = {self._home: connection}
        self._holds_versions = {self._home: tables.lock(connection, self._home)}
        # Only now, since the lock may have taken a while.
        self.now_us = self._store.clock.now_us()
        self.ledger = Ledger(participant.limits, self.now_us)
        self._stored_usages: dict[KeyName, tuple[object, ...]] = {}
        self._stored_places: set[str] = set()
        self._outcome = Outcome()

    def connection_to(self, database: Database) -> Connection:
        """Return a connection to any of the store's databases, in a transaction that ends with this one."""
        if database not in self._connections:
            connection = self._connections[database] = self._others.enter_context(database.connect())
            self._others.enter_context(transaction(connection))
        return self._connections[database]

    def read(self, tickets: Collection[str], needs: Iterable[Need] = ()) -> list[Place]:
        """Read into the ledger the places that have these tickets, all that they need, and some further keys."""
        unread = [one for one in tickets if one not in self.ledger.places and one not in self.ledger.changed]
        self._note(tables.read_places(self._connection, unread), {(need.limit, need.key) for need in needs})
        return [self.ledger.places[one] for one in tickets if one in self.ledger.places]

    def take_report(self, report: Report) -> None:
        """Free the shares of a task that has ended. Its place and `needs_again` must have been read."""
        place = self.ledger.places.get(report.ticket)
        if place is None or place.worker != report.worker:
            return
        if report.needs_again:
            self.ledger.enter_again(place, report.needs_again)
        else:
            self.ledger.leave(place)

    def check(self, keys: Iterable[KeyName]) -> None:
        """Have these keys call their next tasks if they have room, and be forgotten if they are unused."""
        self._note([], set(keys))

    def runs_of(self, places: Iterable[Place]) -> tuple[dict[str, RunRecord], set[str]]:
        """Lock and read the places' runs. Also returns the ids of those that are read only, as others lock them."""
        found, busy = dict[str, RunRecord](), set[str]()
        for database, ids in self._store.spread({place.run for place in places}, partition_in).items():
            connection = self.connection_to(database)
            found |= {run.id: run for run in firing.lock_free_runs(connection, database, ids)}
            locked = rows.read(connection, database, [id for id in ids if id not in found])
            found |= locked
            busy |= locked.keys()
        return found, busy

    def send(self, runs: Iterable[RunRecord], by_node: bool = False) -> None:
        """Have those of some locked runs sent that are waiting for their limits."""
        waiting = filter(waits_for_limit, runs)
        for database, some in self._store.spread(waiting, lambda run: run.partition).items():
            connection = self.connection_to(database)
            can_send = self._participant.can_send and not by_node
            ours = [run for run in some if can_send and run.message is not None]
            ids = {run.id for run in ours}
            firing.commit(connection, database, list(ids), self.now_us + GRACE_US)
            firing.put_off(connection, database, [run.id for run in some if run.id not in ids], self.now_us)
            self._outcome.to_send += ours

    def finish(self) -> Outcome:
        """Call the next in each line that has room, and write all changes."""
        read_ahead = 0
        for _ in range(_MOST_PASSES):
            if not (rooms := self.ledger.rooms()):
                break
            if self._serve({key: free + read_ahead // len(rooms) for key, free in rooms.items()}):
                read_ahead = _MOST_READ_AHEAD
        self._write_places()
        self._write_usages()
        return self._outcome

    def _serve(self, counts: Mapping[KeyName, int]) -> bool:
        """Serve the first so many in each line. Returns whether any was abandoned or held, as more may then be."""
        ledger = self.ledger
        if ledger.have_lines_changed:
            self._write_places()
        first = self._note(tables.first_in_lines(self._connection, self._home, counts), set())
        runs, busy = self.runs_of(first)
        gone = [place for place in first if is_abandoned(place, runs.get(place.run), (), self.now_us)]
        # A node puts these aside, and sends them to ask anew once the hold is lifted.
        held = [
            one for one in first if one not in gone and one.run not in busy and self._is_held(runs[one.run])
        ]
        self.send((runs[place.run] for place in held), by_node=True)
        for place in (*gone, *held):
            ledger.leave(place)
        ready = [place for place in first if place.ticket in ledger.places and ledger.serve(place)]
        # The sweep comes back to one that is busy.
        self.send(runs[place.run] for place in ready if place.run not in busy)
        return bool(gone or held)

    def _is_held(self, run: RunRecord) -> bool:
        if not (is_held := self._participant.is_held) or not waits_for_limit(run):
            return False
        database = self._store.of_partition(run.partition)
        connection = self.connection_to(database)
        if database not in self._holds_versions:
            values = {"space": database.namespace, "of_partition": run.partition}
            self._holds_versions[database] = connection.scalar(tables.HOLDS_VERSION, values)
        version = self._holds_versions[database]
        return version is not None and is_held(connection, version, run)

    def _note(self, places: Sequence[Place], keys: set[KeyName]) -> list[Place]:
        """Put stored places in the ledger, with the usage of their keys and of some more."""
        ledger = self.ledger
        self._stored_places.update(place.ticket for place in places)
        unread = ledger.unread_keys(places) | (keys - ledger.usages.keys())
        ledger.usages |= {key: Usage(*key) for key in unread}
        for usage, check_us in tables.read_usages(self._connection, self._home, unread):
            ledger.usages[usage.limit, usage.key] = usage
            self._stored_usages[usage.limit, usage.key] = _state_of(usage, check_us)
        return [ledger.places.setdefault(place.ticket, place) for place in places]

    def _write_places(self) -> None:
        ledger = self.ledger
        kept = [ledger.places[ticket] for ticket in ledger.changed if ticket in ledger.places]
        gone = (ledger.changed.keys() - ledger.places.keys()) & self._stored_places
        tables.write_places(self._connection, self._home, kept, gone)
        self._stored_places = (self._stored_places - gone) | {place.ticket for place in kept}
        ledger.changed.clear()
        ledger.have_lines_changed = False

    def _write_usages(self) -> None:
        kept, gone = [], []
        for key, usage in self.ledger.usages.items():
            limit = self.ledger.limits.get(usage.limit)
            check_us, stored = next_check_us(limit, usage), self._stored_usages.get(key)
            is_due = check_us is not None and check_us <= self.now_us
            if is_due and not usage.waiting:
                gone += [key] if stored else []
            elif is_due or _state_of(usage, check_us) != stored:
                kept.append((usage, check_us))
                self._outcome.checks_us[key] = check_us if limit and usage.waiting else None
        tables.write_usages(self._connection, self._home, kept, gone)


def _state_of(usage: Usage, check_us: int | None) -> tuple[object, ...]:
    return usage.running, usage.reserved, usage.waiting, usage.next_start_us, check_us
