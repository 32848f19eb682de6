"""Storing blackouts, and which schedules use them.

A schedule's stored calendar holds a copy of the periods of its blackouts, so firing reads no other table. Saving a
schedule takes a shared lock on its blackouts, and editing a blackout rewrites its schedules, so no copy is stale.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from celery_wheel.base.ids import partition_of
from celery_wheel.calendars.exclusions.periods import Period, read_periods
from celery_wheel.db.bulk import insert_rows, update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.store.schema import blackout_uses, blackouts


class StoredBlackout(NamedTuple):
    """A row of the blackouts table."""

    name: str
    periods: str
    changed_us: int

    @classmethod
    def of(cls, name: str, periods: Sequence[Period], now_us: int) -> "StoredBlackout":
        return cls(name, json.dumps([period.to_json() for period in periods]), now_us)

    def read_periods(self) -> tuple[Period, ...]:
        return read_periods(json.loads(self.periods))


class _Use(NamedTuple):
    schedule: str
    blackout: str
    partition: int


def load(
    connection: Connection, database: Database, names: Collection[str] | None = None, share: bool = False
) -> list[StoredBlackout]:
    """Read these blackouts, or all. With `share`, nobody can edit them until the transaction ends."""
    query = (
        select(*blackouts.c[StoredBlackout._fields])
        .where(database.rows_of(blackouts))
        .order_by(blackouts.c.name)
    )
    if names is not None:
        query = query.where(blackouts.c.name.in_(names))
    return [
        StoredBlackout(*row)
        for row in connection.execute(query.with_for_update(read=True) if share else query)
    ]


def save(connection: Connection, database: Database, blackout: StoredBlackout) -> None:
    """Create or replace a blackout, which stays locked until the transaction ends."""
    update_rows(connection, blackouts, [blackout], namespace=database.namespace)


def remove(connection: Connection, database: Database, name: str) -> bool:
    """Delete a blackout. Returns whether there was one."""
    statement = delete(blackouts).where(database.rows_of(blackouts), blackouts.c.name == name)
    return connection.execute(statement).rowcount > 0


def users(connection: Connection, database: Database, name: str) -> list[str]:
    """Name the schedules that exclude a blackout."""
    query = select(blackout_uses.c.schedule).where(
        database.rows_of(blackout_uses), blackout_uses.c.blackout == name
    )
    return list(connection.scalars(query.order_by(blackout_uses.c.schedule)))


def add_uses(connection: Connection, database: Database, by_schedule: Mapping[str, Sequence[str]]) -> None:
    uses = [
        _Use(name, blackout, partition_of(name)) for name, used in by_schedule.items() for blackout in used
    ]
    insert_rows(connection, blackout_uses, uses, namespace=database.namespace)


def remove_uses(connection: Connection, database: Database, schedules: Sequence[str]) -> None:
    for some in chunks(schedules):
        statement = delete(blackout_uses).where(
            database.rows_of(blackout_uses), blackout_uses.c.schedule.in_(some)
        )
        connection.execute(statement)
