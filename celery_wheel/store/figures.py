"""Counts and sums for dashboards and metrics. Each reads a bounded stretch of one index."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Table, bindparam, func, select

from celery_wheel.core.priority import RANKS
from celery_wheel.core.runs import RunState
from celery_wheel.store.bulk import Query, using
from celery_wheel.store.database import Database
from celery_wheel.store.schema import runs, samples

_LATEST: Query = (
    using(select(runs.c.id, runs.c.state, runs.c.due_us), runs, "schedule")
    .where(runs.c.schedule == bindparam("name"), runs.c.namespace == bindparam("namespace"))
    .order_by(runs.c.due_us.desc())
    .limit(bindparam("most"))
)


def count_due(connection: Connection, database: Database, table: Table, until_us: int, limit: int) -> int:
    """Schedules or runs that their owner must look at by then."""
    due = select(table.c.look_us).where(
        table.c.rank.in_(RANKS), database.holds(table), table.c.look_us.between(0, until_us)
    )
    return _count(connection, using(due, table, "look"), limit)


def count_since(
    connection: Connection, database: Database, state: RunState, since_us: int, limit: int
) -> int:
    found = select(runs.c.due_us).where(
        runs.c.state == state, database.holds(runs), runs.c.due_us >= since_us
    )
    return _count(connection, using(found, runs, "state"), limit)


def latest_runs(connection: Connection, database: Database, name: str, most: int) -> Sequence[Any]:
    return connection.execute(_LATEST, {"name": name, "namespace": database.namespace, "most": most}).all()


def sum_samples(connection: Connection, database: Database, since_us: int, step_us: int) -> Sequence[Any]:
    """One row for each step in which any node sent or missed something."""
    column = samples.c
    query = select(
        (column.at_us - column.at_us % step_us).label("start_us"),
        func.sum(column.sent).label("sent"),
        func.sum(column.missed).label("missed"),
        func.sum(column.median_lateness_us / 1e6 * column.sent).label("weighted_median_s"),
        func.max(column.p99_lateness_us).label("p99_us"),
    ).where(database.holds(samples), column.at_us >= since_us)
    return connection.execute(query.group_by("start_us")).all()


def _count(connection: Connection, query: Query, limit: int) -> int:
    return connection.scalars(select(func.count()).select_from(query.limit(limit).subquery())).one()
