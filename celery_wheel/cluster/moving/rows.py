"""Counts, copies and deletes the rows of some partitions, in any table and a chunk at a time."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import Column, Connection, Row, Table, and_, delete, func, literal, not_, or_, select
from sqlalchemy.sql import ColumnElement

from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, using
from celery_wheel.store import schema
from celery_wheel.store.transactions import transaction

PARTITIONED = [table for table in schema.metadata.sorted_tables if "partition" in table.c]
# Every database has all the rows of these, which count as partition 0 here.
REPLICATED = [schema.workflows, schema.blackouts, schema.holds]
# The rest hold only locks, heartbeats and the place of their database, which are all written afresh.
TABLES = [*REPLICATED, *PARTITIONED]

Chunk = Sequence[Row[Any]]


def counts(database: Database, table: Table) -> dict[int, int]:
    """Count the rows of each partition."""
    query: Query = select(_partition(table), func.count()).where(database.rows_of(table))
    query = query.group_by(table.c.get("partition"))
    return database.execute(lambda connection: dict(connection.execute(query).all()))


def scan(
    database: Database, table: Table, some: Collection[int], chunk_rows: int, keys_only: bool = False
) -> Iterator[Chunk]:
    """Yield the rows of some partitions in the order of their keys, a chunk at a time."""
    key = _key(table)
    query = using(select(*(key if keys_only else table.c)), table).order_by(*key).limit(chunk_rows)
    query = rest = query.where(_within(database, table, some))
    while some:
        with database.connect() as connection:
            rows = connection.execute(rest).all()
        if not rows:
            return
        yield rows
        rest = query.where(_after(key, rows[-1]))


def add(connection: Connection, table: Table, rows: Chunk) -> None:
    """Insert a chunk that `scan` found in another database. Rows that are there already are left alone."""
    insert_rows(connection, table, [dict(zip(table.c.keys(), row, strict=True)) for row in rows])


def remove(
    connection: Connection, database: Database, table: Table, some: Collection[int], rows: Chunk
) -> None:
    """Delete a chunk that `scan` found."""
    key = _key(table)
    span = and_(_after(key, rows[0], or_same=True), not_(_after(key, rows[-1])))
    connection.execute(delete(table).where(_within(database, table, some), span))


def wait_for_writers(connection: Connection, timeout_s: int) -> None:
    """Wait until every transaction that has written to our tables so far has ended."""
    run = connection.exec_driver_sql
    if connection.dialect.name == "sqlite":
        run(f"PRAGMA busy_timeout = {timeout_s * 1000}").close()
        with transaction(connection):
            return
    for table in TABLES:
        if connection.dialect.name == "mysql":
            run(f"SET SESSION lock_wait_timeout = {timeout_s}")
            run(f"LOCK TABLES {table.name} READ")
            run("UNLOCK TABLES")
        else:
            with transaction(connection):
                run(f"SET LOCAL lock_timeout = '{timeout_s}s'; LOCK {table.name} IN SHARE MODE")


def _key(table: Table) -> list[Column[Any]]:
    return [column for column in table.primary_key if column.name != "namespace"]


def _partition(table: Table) -> ColumnElement[int]:
    return table.c.partition if table in PARTITIONED else literal(0)


def _within(database: Database, table: Table, some: Collection[int]) -> ColumnElement[bool]:
    return and_(database.rows_of(table), _partition(table).in_(sorted(some)))


def _after(key: list[Column[Any]], row: Row[Any], or_same: bool = False) -> ColumnElement[bool]:
    # Spelled out, since MySQL scans the whole table to compare tuples.
    first, *rest = key
    value = row._mapping[first]
    if rest:
        return or_(first > value, and_(first == value, _after(rest, row, or_same)))
    later: ColumnElement[bool] = first >= value if or_same else first > value
    return later
