"""Tells a node or a worker which of the work that it is about to commit is held."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from sqlalchemy import Connection

from celery_wheel.db.database import Database
from celery_wheel.holds import sql
from celery_wheel.holds.rules import HoldIndex, StoredHold
from celery_wheel.holds.targets import targets_of
from celery_wheel.runs.rules.call import Call
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.schedules.rules.stored import StoredSchedule
from celery_wheel.workflows.rules.calls import SIGNAL_PREFIX, WAIT_PREFIX

# Gives the call of a schedule whose arguments only the app's code has, by the schedule's name.
CallInCode = Callable[[str], Call | None]


class HoldCheck:
    """Checks work against the holds as they stood at one moment. It is false if there were none."""

    def __init__(
        self, holds: Iterable[StoredHold] = (), app: Any = None, in_code: CallInCode | None = None
    ) -> None:
        self.holds = frozenset(holds)
        self._index, self._app, self._in_code = HoldIndex(self.holds), app, in_code

    def __bool__(self) -> bool:
        return bool(self.holds)

    def without(self, others: frozenset[StoredHold]) -> "HoldCheck":
        """Return a check against only the holds that are not among these."""
        return HoldCheck(self.holds - others, self._app, self._in_code)

    def on_run(self, run: RunRecord, at_us: int) -> StoredHold | None:
        """Return a hold that covers a run at that time, if one does."""
        # A step that waits for a signal sends nothing, and its next check is its time limit.
        if not self.holds or run.task.startswith((WAIT_PREFIX, SIGNAL_PREFIX)):
            return None
        call = self._in_code(run.schedule) if self._in_code and run.needs_code and run.schedule else None
        more = partial(targets_of, self._app, run, "queue" in self._index.kinds, call)
        return self._index.covering(run.group, more, at_us)

    def on_schedule(self, stored: StoredSchedule, at_us: int) -> StoredHold | None:
        """Return a hold that covers the runs which a schedule would make at that time, if one does."""
        if not self.holds:
            return None
        one = stored.definition
        run = RunRecord(
            *("", 0, one.rank, 0, at_us),
            schedule=one.name,
            task=one.task,
            call=one.call,
            needs_code=one.needs_code,
            group=stored.group,
        )
        return self.on_run(run, at_us)


NO_HOLDS = HoldCheck()


class HoldReader:
    """Reads one database's holds, and with no hold makes no statement. It is safe between threads."""

    def __init__(self, app: Any, database: Database, in_code: CallInCode | None = None) -> None:
        # Whether the node's last probe saw any hold.
        self.has_holds = False
        self._app, self._database, self._in_code = app, database, in_code
        self._last: tuple[int | None, HoldCheck] = None, NO_HOLDS

    def at_version(self, connection: Connection, version: int | None) -> HoldCheck:
        """Return the holds, given the `holds_version` that this transaction has read."""
        if version is None:
            return NO_HOLDS
        if (last := self._last)[0] != version:
            last = self._last = version, self.read(connection)
        return last[1]

    def lately(self, connection: Connection) -> HoldCheck:
        """Return the holds, bar one that was placed since the last probe. That is enough to plan with."""
        return self.read(connection) if self.has_holds else NO_HOLDS

    def read(self, connection: Connection) -> HoldCheck:
        return HoldCheck(sql.load(connection, self._database), self._app, self._in_code)

    def is_held(self, connection: Connection, version: int, run: RunRecord) -> bool:
        """Whether a run is held now. This is the form that a worker's `Outbox` takes."""
        return self.at_version(connection, version).on_run(run, self._database.clock.now_us()) is not None
