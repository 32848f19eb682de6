"""Finding what is due. Schedules and runs have the same index for it, so the same queries serve both."""

from collections.abc import Collection
from functools import cache, lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, Dialect, Table, bindparam, func, literal_column, select, true

from celery_wheel.base.priority import RANKS
from celery_wheel.db.database import Database
from celery_wheel.db.engine import DatabaseNow
from celery_wheel.db.statements.bulk import Query, together, using
from celery_wheel.store.schema import runs, schedules

# The probe counts no further, so that a backlog does not slow it.
MOST_COUNTED = 4000
KEYS = {schedules: schedules.c.name, runs: runs.c.id}
_UNTIL: Any = bindparam("until_us")


class Outlook(NamedTuple):
    rows: int
    first_us: int | None


class Scope(NamedTuple):
    """The partitions to search, or None for all, and how many ranks, from the most urgent down."""

    partitions: frozenset[int] | None = None
    ranks: int = len(RANKS)


def probe(connection: Connection, database: Database, scope: Scope, until_us: int) -> dict[Table, Outlook]:
    """The one statement that an idle node repeats. It also keeps the node's clock true."""
    asked_us = database.clock.local_us()
    statement = _probe(connection.dialect, database.namespace, scope).format(until_us=until_us)
    now_us, *found = connection.exec_driver_sql(statement).one()
    database.observe_clock(now_us, asked_us)
    return {schedules: Outlook(*found[:2]), runs: Outlook(*found[2:])}


def candidates(
    connection: Connection, database: Database, table: Table, scope: Scope, until_us: int, rows: range
) -> list[tuple[str, int]]:
    """Keys and partitions, most urgent first. Nothing is locked."""
    values = _values(database, until_us) | {"offset": rows.start, "limit": len(rows)}
    return [(key, partition) for key, partition in connection.execute(_candidates(table, scope), values)]


def crowds(
    connection: Connection, database: Database, scope: Scope, from_us: int, until_us: int, at_least: int
) -> dict[int, int]:
    """The instants at which many schedules are due, and how many."""
    values = _values(database, until_us) | {"from_us": from_us}
    return dict(connection.execute(_crowds(scope, at_least), values).all())


def names_at(connection: Connection, database: Database, scope: Scope, at_us: int) -> list[str]:
    query = _within(schedules, scope, schedules.c.name).where(schedules.c.next_check_us >= at_us)
    return list(connection.scalars(query, _values(database, at_us)))


def soonest(connection: Connection, database: Database, table: Table, limit: int) -> list[tuple[int, str]]:
    """The instants and keys of the next rows to fall due."""
    rows = connection.execute(_soonest(table), {"namespace": database.namespace, "limit": limit})
    return sorted((at_us, key) for at_us, key in rows)[:limit]


@cache
def _soonest(table: Table) -> Query:
    next_check_us = table.c.next_check_us
    query = select(next_check_us, KEYS[table]).where(
        table.c.namespace == bindparam("namespace"), next_check_us >= 0
    )
    query = using(query, table, "look").order_by(next_check_us).limit(bindparam("limit"))
    return together(query.where(table.c.rank == rank) for rank in RANKS)


@lru_cache(maxsize=64)
def _probe(dialect: Dialect, namespace: str, scope: Scope) -> str:
    """As text, since binding values at each call would be a fifth of its cost."""
    summaries = []
    for table in KEYS:
        some = (
            _within(table, scope, table.c.next_check_us, until=literal_column("{until_us:d}"))
            .limit(MOST_COUNTED)
            .subquery()
        )
        summaries.append(select(func.count(), func.min(some.c.next_check_us)).subquery())
    first, second = summaries
    query = select(DatabaseNow(), first, second).select_from(first.join(second, true()))
    return str(
        query.params(namespace=namespace).compile(dialect=dialect, compile_kwargs={"literal_binds": True})
    )


@lru_cache(maxsize=64)
def _candidates(table: Table, scope: Scope) -> Query:
    query = _within(table, scope, KEYS[table], table.c.partition)
    query = query.order_by(table.c.rank, table.c.namespace, table.c.next_check_us, KEYS[table])
    return query.limit(bindparam("limit")).offset(bindparam("offset"))


@lru_cache(maxsize=64)
def _crowds(scope: Scope, at_least: int) -> Query:
    next_check_us = schedules.c.next_check_us
    query = _within(schedules, scope, next_check_us, func.count()).where(next_check_us > bindparam("from_us"))
    return query.group_by(next_check_us).having(func.count() >= at_least)


def _within(table: Table, scope: Scope, *columns: Any, until: Any = _UNTIL) -> Query:
    query = using(select(*columns), table, "look").where(
        table.c.rank.bool_op("IN")(_listed(range(scope.ranks))),
        table.c.namespace == bindparam("namespace"),
        table.c.next_check_us <= until,
    )
    if scope.partitions is None:
        return query
    return query.where(table.c.partition.bool_op("IN")(_listed(scope.partitions)))


def _listed(numbers: Collection[int]) -> Any:
    """Written into the statement, so that it is compiled once and not at each probe."""
    return literal_column(f"({','.join(f'{number:d}' for number in sorted(numbers))})")


def _values(database: Database, until_us: int) -> dict[str, object]:
    return {"namespace": database.namespace, "until_us": until_us}
