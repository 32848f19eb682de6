"""Counts and sums for dashboards and metrics. Each reads a bounded stretch of one index."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from sqlalchemy import Connection, Table, bindparam, func, select

from celery_wheel.base.priority import RANKS
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, chunks, together, using
from celery_wheel.store.schema import runs, samples, schedules

_NAMES_AT_ONCE = 50


def count_due(connection: Connection, database: Database, until_us: int, limit: int) -> Sequence[int]:
    """Count the schedules, and the runs, that their owner must look at by `until_us`."""
    values = {"namespace": database.namespace, "until_us": until_us, "limit": limit}
    return connection.execute(_due(), values).one()


def count_states(
    connection: Connection,
    database: Database,
    table: Table,
    states: tuple[str, ...],
    limit: int,
    since_us: int | None = None,
) -> Sequence[int]:
    """Count the schedules or runs in each state. `since_us` leaves out the runs that were due before it."""
    values = {"namespace": database.namespace, "since_us": since_us, "limit": limit}
    return connection.execute(_in_states(table, states, since_us is not None), values).one()


def latest_runs(connection: Connection, database: Database, names: Sequence[str], most: int) -> list[Any]:
    """Return up to `most` of the latest runs of each of these schedules, in no order."""
    found: list[Any] = []
    for some in chunks(names, _NAMES_AT_ONCE):
        values = {f"name_{number}": name for number, name in enumerate(some)}
        found += connection.execute(
            _latest(len(some)), {**values, "namespace": database.namespace, "most": most}
        )
    return found


def sum_samples(connection: Connection, database: Database, since_us: int, step_us: int) -> Sequence[Any]:
    """Sum the nodes' samples, with one row for each step in which any node sent or missed something."""
    column = samples.c
    query = select(
        (column.at_us - column.at_us % step_us).label("start_us"),
        func.sum(column.sent).label("sent"),
        func.sum(column.missed).label("missed"),
        func.sum(column.median_lateness_us / 1e6 * column.sent).label("weighted_median_s"),
        func.max(column.p99_lateness_us).label("p99_us"),
    ).where(database.rows_of(samples), column.at_us >= since_us)
    return connection.execute(query.group_by("start_us")).all()


@cache
def _due() -> Query:
    def count(table: Table) -> Query:
        is_due = table.c.next_check_us.between(0, bindparam("until_us"))
        return _count(table, "look", table.c.rank.in_(RANKS), is_due)

    return select(count(schedules), count(runs))


@cache
def _in_states(table: Table, states: tuple[str, ...], only_recent: bool) -> Query:
    recent = [table.c.due_us >= bindparam("since_us")] if only_recent else []
    return select(*(_count(table, "state", table.c.state == state, *recent) for state in states))


def _count(table: Table, index: str, *conditions: Any) -> Query:
    """Build a count that stops at the limit, so that its cost does not follow what is stored."""
    some = select(table.c.namespace).where(table.c.namespace == bindparam("namespace"), *conditions)
    some = using(some, table, index).limit(bindparam("limit"))
    return select(func.count()).select_from(some.subquery()).scalar_subquery()


@cache
def _latest(names: int) -> Query:
    query = using(select(*runs.c["schedule", "id", "state", "due_us"]), runs, "schedule")
    query = query.where(runs.c.namespace == bindparam("namespace"))
    query = query.order_by(runs.c.due_us.desc()).limit(bindparam("most"))
    return together(query.where(runs.c.schedule == bindparam(f"name_{number}")) for number in range(names))
