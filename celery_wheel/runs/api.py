"""`wheel.runs`: what has run, what is running and what is waiting."""

import builtins
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection

from celery_wheel.base.errors import ConflictError, InvalidError, NotFoundError, suggest
from celery_wheel.base.ids import partition_of_run
from celery_wheel.base.instants import optional_us, to_us
from celery_wheel.base.page import Page, check_limit
from celery_wheel.base.text import check_name
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.record import workflow_of
from celery_wheel.runs.rules.states import RUN_STATES, RunState
from celery_wheel.runs.run import Run
from celery_wheel.runs.sql import history, paging
from celery_wheel.runs.sql.paging import Position, Search
from celery_wheel.store.schema import runs

S = TypeVar("S", bound=str)

_REPLAY_PAGE = 2000


class Runs:
    def __init__(self, context: Context) -> None:
        self._context = context

    def get(self, id: str) -> Run:
        """By a run's id or its task's. Raises `NotFoundError`, also for a run that has been pruned."""
        store, rows = self._context.store, []
        if (partition := partition_of_run(check_name(id, "id"))) is not None:
            database = store.of_partition(partition)
            rows = database.execute(lambda connection: history.by_id(connection, database, [id]))
        rows = rows or store.gather(lambda connection, database: history.by_task_id(connection, database, id))
        if not rows:
            raise NotFoundError(f"There is no run with the id or task id {id!r}. It may have been pruned.")
        return Run.from_row(max(rows, key=lambda row: row.due_us))

    def list(
        self,
        *,
        schedule: str | None = None,
        state: RunState | Sequence[RunState] | None = None,
        key: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        oldest_first: bool = False,
        after: str | None = None,
        limit: int = 100,
    ) -> Page[Run]:
        """One page, by due time, the latest first. `since` and `until` are inclusive."""
        given = {"key": key, "schedule": schedule}
        search = Search(
            states_of(state, RUN_STATES),
            {name: check_name(value, name) for name, value in given.items() if value is not None},
            optional_us(since, "since"),
            optional_us(until, "until"),
            position_of(after),
            oldest_first,
        )
        most = check_limit(limit) + 1
        rows = self._context.store.gather(partial(paging.page, table=runs, search=search, limit=most))
        rows.sort(key=lambda row: (row.due_us, row.id), reverse=not oldest_first)
        return Page.of(
            [Run.from_row(row) for row in rows[:most]], limit, lambda run: f"{to_us(run.due_at)}_{run.id}"
        )

    def replay(self, id: str) -> Run:
        """Send a finished run again now, with the arguments and task id that it had."""
        run = self.get(id)
        if not self.replay_many([run.id]):
            why = "was one part of a larger run" if run.is_finished else f"is {run.state}"
            if run.state == "succeeded" and (run.workflow_run or workflow_of(run.task)):
                why = "has succeeded as part of a workflow"
            raise ConflictError(f"Run {run.id} {why}, so it cannot be replayed.")
        return self.get(run.id)

    def replay_many(self, ids: Iterable[str]) -> int:
        """Passes over runs that are unfinished or gone. Returns how many will be sent again."""
        store = self._context.store
        if isinstance(ids, str):
            raise InvalidError("ids must be a list of run ids. For one run, call replay.", "ids")
        shares = store.spread(set(ids), _partition)
        now_us = store.now_us()

        def replay(connection: Connection, database: Database) -> int:
            locked = history.lock_replayable(connection, database, shares[database])
            from celery_wheel.workflows.sql import lifecycle

            return lifecycle.replay(connection, database, locked, now_us, False)

        return sum(store.transact(shares, replay))

    def replay_all(
        self,
        *,
        schedule: str | None = None,
        state: RunState | Sequence[RunState] = ("failed", "lost"),
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> int:
        """Replay each run that `list` would give, oldest first. One that fails again meanwhile is left alone."""
        replayed, after = 0, None
        while True:
            page = self.list(
                schedule=schedule,
                state=state,
                since=since,
                until=until,
                oldest_first=True,
                after=after,
                limit=_REPLAY_PAGE,
            )
            replayed += self.replay_many(run.id for run in page)
            if (after := page.next) is None:
                return replayed


def states_of(given: S | Sequence[S] | None, every: Sequence[S]) -> builtins.list[S]:
    states: Sequence[str] = [given] if isinstance(given, str) else given or every
    for state in states:
        if state not in every:
            known = ", ".join(every)
            raise InvalidError(
                f"state is {state!r}, but must be one of {known}.{suggest(str(state), every)}", "state"
            )
    return [state for state in every if state in states]


def position_of(after: str | None) -> Position | None:
    if after is None:
        return None
    if not (found := re.fullmatch(r"(-?\d{1,18})_([0-9a-f-]{36})", str(after))):
        raise InvalidError(f"after is {after!r}, but must be the `next` of an earlier page.", "after")
    return Position(int(found[1]), found[2])


def _partition(id: str) -> int:
    if (partition := partition_of_run(str(id))) is None:
        raise InvalidError(f"{id!r} is not the id of a run.", "ids")
    return partition
