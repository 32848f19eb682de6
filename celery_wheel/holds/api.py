"""`wheel.hold`, `wheel.release` and `wheel.holds`."""

import builtins
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection

from celery_wheel.base.durations import Duration
from celery_wheel.base.errors import ConflictError
from celery_wheel.base.instants import optional_datetime, to_datetime
from celery_wheel.base.records import json_fields
from celery_wheel.base.text import check_note
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.holds import sql
from celery_wheel.holds.rules import MOST_HOLDS, HoldKind, StoredHold, Target, end_us_of
from celery_wheel.runs.sql import claims
from celery_wheel.runs.sql.transactions import refuse_in_open_transaction
from celery_wheel.store.schema import runs, schedules

# How long a new hold waits for a worker that is in the middle of committing a workflow's next steps.
_WORKER_PATIENCE_S, _WORKER_RECHECK_S = 5.0, 0.01


@dataclass(frozen=True)
class Hold:
    """A hold on a group, a task, a queue or everything."""

    id: str
    kind: HoldKind
    name: str | None
    """The group, task or queue. None for a hold on everything."""
    note: str
    created_at: datetime
    until: datetime | None
    """When it ends by itself. None if it lasts until it is released."""

    @classmethod
    def from_row(cls, row: StoredHold) -> "Hold":
        times = to_datetime(row.id), optional_datetime(row.until_us)
        return cls(str(row.id), row.kind, row.name, row.note, *times)

    def __str__(self) -> str:
        return str(Target(self.kind, self.name))

    def to_json(self) -> dict[str, Any]:
        return json_fields(self)


class Holds:
    """Places, lists and releases holds. Every database has a copy of each."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def place(self, target: Target, until: datetime | Duration | None, note: str) -> Hold:
        """Add a hold, or return the one that is just like it."""
        note = check_note(note)
        store, now_us = self._context.store, self._context.store.now_us()
        new = StoredHold(now_us, *target, note, end_us_of(until, now_us))

        def add(connection: Connection, database: Database) -> None:
            nonlocal new
            stored = sql.lock(connection, database)
            # The first database decides, and the others follow.
            if database is store.databases[0]:
                new = _among(stored, new, now_us)
            if new not in stored:
                sql.add(connection, database, new)

        self._change(add)
        for database in store.databases:
            _wait_for_workers(database)
        return Hold.from_row(new)

    def release(self, which: Target | str) -> builtins.list[Hold]:
        """End every hold on a target, or the one with this id. Returns those that were in force."""
        now_us, released = self._context.store.now_us(), set[StoredHold]()

        def end(connection: Connection, database: Database) -> None:
            stored = (hold for hold in sql.lock(connection, database) if hold.is_in_force(now_us))
            named = [hold for hold in stored if which in (hold.target, str(hold.id))]
            sql.release(connection, database, [hold.id for hold in named])
            released.update(named)

        self._change(end)
        return [Hold.from_row(hold) for hold in sorted(released, key=lambda hold: hold.id)]

    def list(self) -> builtins.list[Hold]:
        """Return the holds that are in force, oldest first."""
        now_us = self._context.store.now_us()
        found = {hold.id: hold for hold in self._context.store.gather(sql.load) if hold.is_in_force(now_us)}
        return [Hold.from_row(found[id]) for id in sorted(found)]

    def count_held(self, most: int) -> dict[str, int]:
        """Count the "schedules" and the "runs" whose time has come and which are kept back, up to `most` of each."""
        databases = self._context.store.databases
        return {
            name: min(sum(database.call(sql.count_held, table, most) for database in databases), most)
            for name, table in (("schedules", schedules), ("runs", runs))
        }

    def _change(self, work: Callable[[Connection, Database], None]) -> None:
        # Every node would wait for the caller to commit.
        refuse_in_open_transaction(self._context.store, "A hold or a release")
        self._context.store.transact(self._context.store.databases, work)


def _among(stored: list[StoredHold], new: StoredHold, now_us: int) -> StoredHold:
    """Return the stored hold that is just like a new one, or else the new one with an id of its own."""
    in_force = [hold for hold in stored if hold.is_in_force(now_us)]
    for hold in in_force:
        if hold._replace(id=new.id) == new:
            return hold
    if len(in_force) >= MOST_HOLDS:
        raise ConflictError(f"There are {MOST_HOLDS:,} holds already, which is the limit. Release some.")
    return new._replace(id=max([now_us, *(hold.id + 1 for hold in stored)]))


def _wait_for_workers(database: Database) -> None:
    """Wait out the workers' transactions that may have looked for holds just before there was this one.

    A worker locks no partition. But it has locked the step that has ended by the time that it looks.
    """
    ids = database.call(sql.running_steps)
    given_up_s = time.monotonic() + _WORKER_PATIENCE_S
    while ids and time.monotonic() < given_up_s:
        if ids := database.call(claims.lock_what_is_free, ids=ids):
            time.sleep(_WORKER_RECHECK_S)
