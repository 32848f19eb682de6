"""`wheel.runs`: what has run, what is running and what is waiting."""

import builtins
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Protocol

from celery.backends.base import DisabledBackend
from sqlalchemy import Connection

from celery_wheel.base.errors import ConflictError, InvalidError, NotFoundError
from celery_wheel.base.ids import partition_of_run
from celery_wheel.base.page import Page, check_limit
from celery_wheel.base.text import check_name
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.runs.cancelling import Canceller, states_to_cancel
from celery_wheel.runs.details import read_attempts
from celery_wheel.runs.rules.endings import may_be_replayed
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.search import Position, position_of, search_of
from celery_wheel.runs.rules.states import FINISHED, RUN_STATES, RunState
from celery_wheel.runs.run import Attempt, Run
from celery_wheel.runs.sql import history, paging
from celery_wheel.store.schema import runs

logger = logging.getLogger(__name__)

# How many runs one transaction replays or cancels.
_AT_ONCE = 2000

# Replays locked runs and does what follows from that, as `lifecycle.replay` does.
Replay = Callable[[Connection, Database, Sequence[RunRecord], int, bool], int]


class SeenRun(Protocol):
    """A run as someone saw it, such as a `Run`."""

    @property
    def id(self) -> str: ...
    @property
    def attempt(self) -> int: ...
    @property
    def state(self) -> str: ...


class Runs:
    """Reads, cancels and replays the runs of schedules, delays and workflow steps."""

    def __init__(self, context: Context, replay: Replay, canceller: Canceller) -> None:
        self._context, self._replay_locked, self._canceller = context, replay, canceller

    def get(self, id: str) -> Run:
        """Return a run by its id or its task's. Raises `NotFoundError`, also for one that has been pruned."""
        return Run.from_row(find_run(self._context, id), self._context)

    def attempts(self, id: str) -> builtins.list[Attempt]:
        """Return the attempts of a run that have begun or ended, oldest first.

        Of very many, the first and the latest are kept. Raises `NotFoundError` as `get` does.
        """
        return read_attempts(self._context, find_run(self._context, id).id)

    def list(
        self,
        *,
        schedule: str | None = None,
        group: str | None = None,
        task: str | None = None,
        state: RunState | Sequence[RunState] | None = None,
        key: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        oldest_first: bool = False,
        after: str | None = None,
        limit: int = 100,
    ) -> Page[Run]:
        """Return one page of runs by due time, the latest first. `since` and `until` are inclusive."""
        search = search_of(
            state, RUN_STATES, since, until, key=key, schedule=schedule, group=group, task=task
        )
        search = search._replace(after=position_of(after), oldest_first=oldest_first)
        most = check_limit(limit) + 1
        found = self._context.store.gather(paging.page, table=runs, search=search, limit=most)
        found.sort(key=lambda row: (row.due_us, row.id), reverse=not oldest_first)
        shown = [Run.from_row(row, self._context) for row in found[:most]]
        return Page.of(shown, limit, lambda run: Position.text_of(run.due_at, run.id))

    def count(
        self,
        *,
        schedule: str | None = None,
        group: str | None = None,
        task: str | None = None,
        state: RunState | Sequence[RunState] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> dict[RunState, int]:
        """Count the runs that `list` would give, by state. A state that has none is left out."""
        search = search_of(state, RUN_STATES, since, until, schedule=schedule, group=group, task=task)
        counts = paging.count(self._context.store, runs, search)
        return {one: counts[one] for one in RUN_STATES if counts[one]}

    def cancel_all(
        self,
        *,
        schedule: str | None = None,
        group: str | None = None,
        task: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        force: bool = False,
    ) -> int:
        """Cancel the waiting runs of a schedule, a group or a task, and return how many.

        `force` is as in `wheel.cancel`. Schedules go on making new runs.
        """
        if schedule is None and group is None and task is None:
            raise InvalidError("Name the schedule, group or task whose runs are to be cancelled.", "group")
        state = states_to_cancel(force)
        pages = self._pages(schedule=schedule, group=group, task=task, state=state, since=since, until=until)
        return sum(self._canceller.cancel_many(page, force) for page in pages)

    def replay(self, id: str) -> Run:
        """Send a finished run again now, with the arguments and task id that it had."""
        run = find_run(self._context, id)
        if not self._replay([run.id], in_bulk=False):
            why = "was one part of a larger run" if run.state in FINISHED else f"is {run.state}"
            if not may_be_replayed(run):
                why = "has succeeded as part of a workflow"
            raise ConflictError(f"Run {run.id} {why}, so it cannot be replayed.")
        return self.get(run.id)

    def replay_many(self, ids: Iterable[str | SeenRun]) -> int:
        """Send finished runs again, and return how many. Give their ids, or the runs as they were read.

        It passes over a run that is unfinished or gone, one that has changed since it was read, and the steps of
        a cancelled workflow run.
        """
        if isinstance(ids, str):
            raise InvalidError("ids must be a list of run ids. For one run, call replay.", "ids")
        return self._replay(ids, in_bulk=True)

    def replay_all(
        self,
        *,
        schedule: str | None = None,
        group: str | None = None,
        task: str | None = None,
        state: RunState | Sequence[RunState] = ("failed", "lost"),
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> int:
        """Call `replay_many` for all that `list` would give, oldest first. Each is replayed at most once."""
        pages = self._pages(schedule=schedule, group=group, task=task, state=state, since=since, until=until)
        return sum(map(self.replay_many, pages))

    def _pages(self, **filters: Any) -> Iterator[Page[Run]]:
        read = partial(self.list, oldest_first=True, limit=_AT_ONCE, **filters)
        yield (page := read())
        while page.next is not None:
            yield (page := read(after=page.next))

    def _replay(self, given: Iterable[str | SeenRun], in_bulk: bool) -> int:
        seen = {getattr(one, "id", str(one)): one for one in given}
        store = self._context.store
        shares, now_us = store.spread(seen, _partition), store.now_us()

        def is_as_seen(run: RunRecord) -> bool:
            one = seen[run.id]
            return isinstance(one, str) or (one.attempt, one.state) == (run.attempt, run.state)

        def replay(connection: Connection, database: Database) -> int:
            locked = history.lock_replayable(connection, database, shares[database])
            return self._replay_locked(connection, database, [*filter(is_as_seen, locked)], now_us, in_bulk)

        # Beforehand, since afterwards it could be the new result that is forgotten.
        if not isinstance(self._context.app.backend, DisabledBackend):
            for database, ids in shares.items():
                found = database.call(history.replayable, ids=ids)
                self._forget_results([*filter(is_as_seen, found)])
        return sum(store.transact(shares, replay))

    def _forget_results(self, again: builtins.list[RunRecord]) -> None:
        """Have the result backend forget these runs' last results, so that `get()` waits for the next."""
        app = self._context.app
        try:
            for run in again:
                if (backend := app.tasks.get(run.task, app).backend).persistent:
                    backend.forget(run.task_id or run.id)
        except Exception as error:
            logger.warning("Until it starts, a replayed run may show its old result: %r", error)


def find_run(context: Context, id: str) -> RunRecord:
    """Find a run by its id, or the latest with this task id. Raises `NotFoundError` if there is none."""
    store, found = context.store, []
    if (partition := partition_of_run(check_name(id, "id"))) is not None:
        database = store.of_partition(partition)
        found = database.call(history.by_id, [id])
    if not (found := found or store.gather(history.by_task_id, task_id=id)):
        raise NotFoundError(f"There is no run with the id or task id {id!r}. It may have been pruned.")
    return max(found, key=lambda run: run.due_us)


def _partition(id: str) -> int:
    if (partition := partition_of_run(id)) is None:
        raise InvalidError(f"{id!r} is not the id of a run.", "ids")
    return partition
