"""Reading runs, and sending finished ones again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, and_, func, or_, select, union_all, update

from celery_wheel.core.graphs import WORKFLOW_PREFIX
from celery_wheel.core.runs import RUN_STATES, UNFINISHED, RunState
from celery_wheel.store.bulk import Query, chunks, using
from celery_wheel.store.database import Database
from celery_wheel.store.schema import CAN_BE_SENT, SMALL_RUN_COLUMNS, runs

# What has succeeded of a workflow stands, since later steps may have used its results.
_MAY_REPEAT = and_(
    runs.c.counted.is_distinct_from("succeeded"),
    or_(runs.c.state != "succeeded", ~runs.c.task.startswith(WORKFLOW_PREFIX)),
)


class Position(NamedTuple):
    """A run's place in the order of all runs."""

    due_us: int
    id: str


@dataclass(frozen=True)
class RunFilter:
    states: Sequence[RunState] = RUN_STATES
    schedule: str | None = None
    key: str | None = None
    since_us: int | None = None
    until_us: int | None = None


def by_id(connection: Connection, database: Database, ids: Sequence[str]) -> list[Row[Any]]:
    query = using(select(*SMALL_RUN_COLUMNS), runs).where(database.holds(runs))
    return [row for some in chunks(ids) for row in connection.execute(query.where(runs.c.id.in_(some)))]


def by_task_id(connection: Connection, database: Database, task_id: str) -> list[Row[Any]]:
    """The latest, of runs whose task id is not their own id."""
    query: Query = select(*SMALL_RUN_COLUMNS).where(database.holds(runs), runs.c.task_id == task_id)
    return list(connection.execute(query.order_by(runs.c.due_us.desc()).limit(1)))


def page(
    connection: Connection,
    database: Database,
    where: RunFilter,
    after: Position | None,
    newest_first: bool,
    limit: int,
) -> list[Row[Any]]:
    """At least the first `limit` by due time, in no order."""
    due_us, id = runs.c.due_us, runs.c.id
    query = _matching(select(*SMALL_RUN_COLUMNS), database, where)
    if after is not None and newest_first:
        query = query.where(due_us <= after.due_us, or_(due_us < after.due_us, id < after.id))
    elif after is not None:
        query = query.where(due_us >= after.due_us, or_(due_us > after.due_us, id > after.id))
    query = query.order_by(*((due_us.desc(), id.desc()) if newest_first else (due_us, id))).limit(limit)
    if where.key is not None or where.schedule is not None:
        query = using(query, runs, "schedule" if where.key is None else "key")
        return list(connection.execute(query.where(runs.c.state.in_(where.states))))
    # The index is in order of time only within one state.
    each = (
        using(query, runs, "state").where(runs.c.state == state).subquery().select() for state in where.states
    )
    return list(connection.execute(union_all(*each)))


def count(
    connection: Connection, database: Database, state: RunState, until_us: int | None, limit: int
) -> int:
    """Stops counting at the limit, so that the cost does not follow what is stored."""
    query = _matching(using(select(runs.c.due_us), runs, "state"), database, RunFilter(until_us=until_us))
    some = query.where(runs.c.state == state).limit(limit).subquery()
    return connection.scalars(select(func.count()).select_from(some)).one()


def lock_replayable(connection: Connection, database: Database, ids: Sequence[str]) -> list[str]:
    query = using(select(runs.c.id), runs).where(
        database.holds(runs), runs.c.state.not_in(UNFINISHED), CAN_BE_SENT, _MAY_REPEAT
    )
    query = query.with_for_update()
    return [id for some in chunks(sorted(ids)) for id in connection.scalars(query.where(runs.c.id.in_(some)))]


def replay(connection: Connection, locked: Sequence[str], now_us: int) -> None:
    """As a new attempt, so that no copy of an earlier one can claim it."""
    cleared = dict.fromkeys(("error", "worker", "sent_us", "started_us", "finished_us", "counted"))
    following = runs.c.attempt + 1
    # In this order, since MySQL lets each assignment see those before it.
    changes = {"replayed_attempt": following, "attempt": following, "state": "waiting", "look_us": now_us}
    statement = using(update(runs), runs).ordered_values(*(changes | cleared).items())
    for some in chunks(locked):
        connection.execute(statement.where(runs.c.id.in_(some)))


def _matching(query: Query, database: Database, where: RunFilter) -> Query:
    query = query.where(database.holds(runs))
    if where.schedule is not None:
        query = query.where(runs.c.schedule == where.schedule)
    if where.key is not None:
        query = query.where(runs.c.key == where.key)
    if where.since_us is not None:
        query = query.where(runs.c.due_us >= where.since_us)
    if where.until_us is not None:
        query = query.where(runs.c.due_us <= where.until_us)
    return query
