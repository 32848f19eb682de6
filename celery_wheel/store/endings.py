"""Ending runs. Whatever follows from an end is done here, in the same transaction."""

from collections.abc import Sequence

from sqlalchemy import Connection, select, update

from celery_wheel.core.runs import RunState, sources_of
from celery_wheel.core.text import clip
from celery_wheel.store.bulk import chunks, using
from celery_wheel.store.database import Database
from celery_wheel.store.schema import runs


def end_runs(
    connection: Connection,
    database: Database,
    ids: Sequence[str],
    state: RunState,
    now_us: int,
    error: str | None = None,
    only_from: Sequence[RunState] | None = None,
) -> None:
    movable = runs.c.state.in_(only_from or sources_of(state))
    statement = using(update(runs), runs).where(database.holds(runs), movable)
    statement = statement.values(
        state=state, look_us=None, pending=None, finished_us=now_us, error=error and clip(error)
    )
    for some in chunks(ids):
        connection.execute(statement.where(runs.c.id.in_(some)))


def withdraw(connection: Connection, database: Database, names: Sequence[str], now_us: int, why: str) -> None:
    """Cancel the runs that schedules have yet to send. One that has begun keeps its retries."""
    unsent = select(runs.c.id).where(database.holds(runs), runs.c.state == "waiting", runs.c.attempt == 0)
    for some in chunks(names):
        waiting = list(connection.scalars(using(unsent, runs, "schedule").where(runs.c.schedule.in_(some))))
        end_runs(connection, database, waiting, "cancelled", now_us, why, only_from=["waiting"])
