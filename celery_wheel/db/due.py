"""Finds what is due. Schedules and runs have the same index for it, so the same queries serve both."""

from collections.abc import Collection
from functools import cache, lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, bindparam, literal_column, select

from celery_wheel.base.instants import HELD_US
from celery_wheel.base.priority import RANKS
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, together, using
from celery_wheel.store.schema import runs, schedules

KEYS = {schedules: schedules.c.name, runs: runs.c.id}
_UNTIL: Any = bindparam("until_us")


class Scope(NamedTuple):
    """The partitions to search, or None for all, and how many ranks, from the most urgent down."""

    partitions: frozenset[int] | None = None
    ranks: int = len(RANKS)

    def narrow(self, query: Query, table: Table) -> Query:
        """Limit a query to these partitions."""
        if self.partitions is None:
            return query
        return query.where(table.c.partition.bool_op("IN")(as_literals(self.partitions)))


def candidates(
    connection: Connection, database: Database, table: Table, scope: Scope, until_us: int, rows: range
) -> list[tuple[str, int]]:
    """Return the keys and partitions of some due rows, the most urgent first. Nothing is locked."""
    query = _candidates(table, scope)
    values = {"namespace": database.namespace, "until_us": until_us, "offset": rows.start, "limit": len(rows)}
    return [(row[0], row[1]) for row in connection.execute(query, values).all()]


def soonest(connection: Connection, database: Database, table: Table, limit: int) -> list[tuple[int, str]]:
    """Return the instants and keys of the next rows to fall due. Held ones are not among them."""
    rows = connection.execute(_soonest(table), {"namespace": database.namespace, "limit": limit})
    return sorted((at_us, key) for at_us, key in rows)[:limit]


def due_in(table: Table, scope: Scope, *columns: Any, until: Any = _UNTIL) -> Query:
    """Select from the rows that are due by `until_us`. That and `namespace` are parameters."""
    query = using(select(*columns, *range_stop(table)), table, "look").where(
        table.c.rank.bool_op("IN")(as_literals(range(scope.ranks))),
        table.c.namespace == bindparam("namespace"),
        table.c.next_check_us <= until,
    )
    return scope.narrow(query, table)


def range_stop(table: Table) -> list[Any]:
    """Return the columns to add to a search of an index, so that InnoDB stops at the end of its range.

    When the index alone can answer, MariaDB looks for the range's end only among the rows that it may see. It would
    then read through all the runs that a burst has inserted and not committed. Any column outside the index cures it.
    """
    return [runs.c.attempt] if table is runs else []


@cache
def _soonest(table: Table) -> Query:
    next_check_us = table.c.next_check_us
    query = select(next_check_us, KEYS[table]).where(
        table.c.namespace == bindparam("namespace"), next_check_us.between(0, HELD_US - 1)
    )
    query = using(query, table, "look").order_by(next_check_us).limit(bindparam("limit"))
    return together(query.where(table.c.rank == rank) for rank in RANKS)


@lru_cache(maxsize=64)
def _candidates(table: Table, scope: Scope) -> Query:
    query = due_in(table, scope, KEYS[table], table.c.partition)
    query = query.order_by(table.c.rank, table.c.namespace, table.c.next_check_us, KEYS[table])
    return query.limit(bindparam("limit")).offset(bindparam("offset"))


def as_literals(numbers: Collection[int]) -> Any:
    """Write numbers into the statement, so that it is compiled once and not at each probe."""
    return literal_column(f"({','.join(f'{number:d}' for number in sorted(numbers))})")
