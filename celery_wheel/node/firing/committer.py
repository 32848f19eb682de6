"""Finds what is about to fall due in this node's partitions, and commits it just far enough ahead."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import NamedTuple

from sqlalchemy import Connection, Table

from celery_wheel.base.ids import PARTITIONS
from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.cluster.sql import partitions
from celery_wheel.db import due
from celery_wheel.db.database import Database
from celery_wheel.db.due import Scope
from celery_wheel.db.queries import CHUNK
from celery_wheel.holds.checking import HoldReader
from celery_wheel.holds.sql import wake
from celery_wheel.node.firing.bursts.preparer import BurstPreparer
from celery_wheel.node.firing.commit import Commit
from celery_wheel.node.firing.dispatcher import Dispatcher
from celery_wheel.node.firing.meter import Meter
from celery_wheel.node.firing.planning import BATCH_US, LEAST_LEAD_US, MOST_LEAD_US, CommitContext
from celery_wheel.node.firing.probe import MOST_COUNTED, probe
from celery_wheel.node.membership.ownership import Ownership
from celery_wheel.store.schema import schedules

PROBE_EVERY_US = 220_000
_LEAD_PER_ROW_US = 250
_ROUND_TRIPS = 15
_MOST_ROWS, _MOST_BYTES = 2 * CHUNK, 16_000_000
_SHARES = 4

# The key and partition of each.
Candidates = list[tuple[str, int]]


class _Page(NamedTuple):
    """Where the next transaction on a table starts among the candidates, and how many it takes."""

    passed_over: int = 0
    limit: int = CHUNK // 4


class Committer(Service):
    """Probes one database, runs the commits, and hands what they win to the dispatcher."""

    def __init__(
        self,
        context: Callable[[], CommitContext],
        ownership: Ownership,
        dispatcher: Dispatcher,
        meter: Meter,
        bursts: BurstPreparer,
        holds: HoldReader,
    ) -> None:
        super().__init__()
        self._context, self._ownership, self._dispatcher = context, ownership, dispatcher
        self._bursts, self._meter, self._holds = bursts, meter, holds
        self._pages = dict.fromkeys(due.KEYS, _Page())
        self._round_trip_us = 0

    def step(self) -> float | None:
        held = self._ownership.held
        # While the broker is down nothing more is committed, so a long outage ends with the `missed` policy.
        if not held.epochs or not self._dispatcher.reaches_broker:
            return (BATCH_US if held.epochs else PROBE_EVERY_US) / SECOND_US
        context = self._context()
        if not (ranks := context.recorder.ranks_with_room(sum(self._dispatcher.held_up().values()))):
            return 0.01
        database, clock, scope = context.database, context.database.clock, Scope(held.only, ranks)

        began_us = clock.local_us()
        until_us = clock.now_us() + SECOND_US + PROBE_EVERY_US
        reserved = self._bursts.reserved(until_us)
        outlooks, is_overdue, holds_end_us = database.call(probe, scope, until_us, reserved)
        self._round_trip_us = max(clock.local_us() - began_us, self._round_trip_us * 3 // 4)
        self._ownership.note_probe(is_overdue)
        self._holds.has_holds = holds_end_us is not None

        # A burst slows the server for other commits too.
        rows = sum(outlook.rows for outlook in outlooks.values()) + (reserved.size if reserved else 0)
        lead_us = min(
            LEAST_LEAD_US + _ROUND_TRIPS * self._round_trip_us + _LEAD_PER_ROW_US * rows, MOST_LEAD_US
        )
        is_keeping_up = ranks == Scope().ranks
        wait_us = PROBE_EVERY_US if is_keeping_up else BATCH_US
        for table, (counted, first_us) in outlooks.items():
            if first_us is None:
                continue
            # Where the probe stopped counting, an earlier row may lie beyond.
            early_us = first_us - lead_us - clock.now_us()
            if early_us > 0 and counted < MOST_COUNTED:
                wait_us = min(wait_us, early_us + clock.local_us() - began_us)
            else:
                has_more = self._commit(context, table, scope, held.epochs, lead_us + BATCH_US)
                is_keeping_up &= not has_more
                wait_us = min(wait_us, 0 if has_more else BATCH_US)
        # Released work is woken a batch at a time, and only when all else is committed, so that it delays none.
        if holds_end_us is not None and holds_end_us <= clock.now_us() and is_keeping_up:
            woken = database.transact(lambda connection: wake(connection, database, clock.now_us()))
            wait_us = 0 if woken else wait_us
        return max(wait_us - (clock.local_us() - began_us), 0) / SECOND_US

    def _commit(
        self, context: CommitContext, table: Table, scope: Scope, epochs: Mapping[int, int], ahead_us: int
    ) -> bool:
        """Commit one page of what is due in a table. Returns whether more is due."""
        database, (passed_over, limit) = context.database, self._pages[table]
        horizon_us = database.clock.now_us() + ahead_us
        rows = range(passed_over, passed_over + limit)
        found = self._candidates(database, table, scope, horizon_us, rows)
        if not found:
            self._pages[table] = _Page(0, limit)
            return False
        transact = partial(self._transact, context, table, epochs, horizon_us)
        shares = _shares(found, database)
        commits = [transact(found)] if len(shares) == 1 else self._side_by_side(transact, shares)
        self._hand_on(commits)
        firings = [firing for commit in commits for firing in commit.firings]
        has_more = len(found) >= limit or len(firings) >= CHUNK
        size = sum(len(one.run.message or one.run.call or "") for one in firings)
        limit = max(min(_MOST_BYTES * len(found) // (size + 1), _MOST_ROWS), 1)
        # Rows that are locked by an edit, or held back by a policy, must not hide those behind them.
        passed_over += len(found) - sum(commit.settled for commit in commits)
        goes_on = has_more and self._ownership.held.epochs is epochs
        self._pages[table] = _Page(passed_over if goes_on else 0, limit)
        return has_more

    def _candidates(
        self, database: Database, table: Table, scope: Scope, horizon_us: int, rows: range
    ) -> Candidates:
        """Search around what a burst has reserved. As one condition, that would be tested on each of its rows."""
        searches = [(scope, horizon_us)]
        if table is schedules and (reserved := self._bursts.reserved(horizon_us)):
            searches = [(scope, reserved.from_us - 1)]
            if reserved.rank:
                searches.insert(0, (scope._replace(ranks=min(scope.ranks, reserved.rank)), horizon_us))

        def search(connection: Connection) -> Candidates:
            pages = (due.candidates(connection, database, table, *each, rows) for each in searches)
            return list(dict.fromkeys(chain.from_iterable(pages)))

        return database.execute(search)

    def _transact(
        self,
        context: CommitContext,
        table: Table,
        epochs: Mapping[int, int],
        horizon_us: int,
        found: Candidates,
    ) -> Commit:
        database, held_up = context.database, self._dispatcher.held_up()
        needed = {partition: epochs[partition] for _, partition in found if partition in epochs}

        def fenced(connection: Connection) -> tuple[Commit, set[int]]:
            lost, holds_version = partitions.fence(connection, database, needed)
            holds = self._holds.at_version(connection, holds_version)
            commit = Commit(connection, context, database.clock.now_us(), horizon_us, held_up, holds)
            take = commit.take_schedules if table is schedules else commit.take_runs
            take([key for key, partition in found if partition not in lost])
            return commit, lost

        commit, lost = database.transact(fenced)
        if lost:
            self._ownership.lose({partition: needed[partition] for partition in lost})
        return commit

    def _side_by_side(
        self, transact: Callable[[Candidates], Commit], shares: list[Candidates]
    ) -> list[Commit]:
        """Run the transactions two at a time. While the server works on one, this process works on another."""
        with ThreadPoolExecutor(2, "wheel-commit") as pool:
            futures = [pool.submit(transact, share) for share in shares]
        if any(future.exception() for future in futures):
            self._hand_on([future.result() for future in futures if not future.exception()])
        return [future.result() for future in futures]

    def _hand_on(self, commits: list[Commit]) -> None:
        for commit in commits:
            recorder = commit.context.recorder
            # However slow the transaction was, there must be time left to send what it won.
            stale_us = max(commit.stale_us, commit.context.database.clock.now_us() + SECOND_US)
            for firing in (*commit.firings, *commit.extended):
                firing.stale_us = stale_us
            recorder.vouch(self._ownership.held.epochs, stale_us)
            recorder.open(commit.firings)
            if commit.ended:
                recorder.ended(commit.ended)
            if commit.missed or commit.skipped:
                self._meter.count(missed=sum(one.number for one in commit.missed), skipped=commit.skipped)
                recorder.missed(commit.missed)
        won = (firing for commit in commits for firing in commit.firings)
        self._dispatcher.add(sorted(won, key=lambda firing: (firing.run.rank, firing.fire_us)))


def _shares(found: Candidates, database: Database) -> list[Candidates]:
    """Split by partition, so that the transactions lock nothing in common. SQLite has one writer at a time."""
    if len(found) < CHUNK // 2 or database.url.get_backend_name() == "sqlite":
        return [found]
    shares: list[Candidates] = [[] for _ in range(_SHARES)]
    for candidate in found:
        shares[candidate[1] * _SHARES // PARTITIONS % _SHARES].append(candidate)
    return [share for share in shares if share]
