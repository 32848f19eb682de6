"""Stores holds, and wakes what they have kept back.

A commit that meets held work moves its next check to the hold's mark, thousands of years ahead. So nothing that
looks for due or overdue work reads it again, and the index of next checks finds it when the hold has ended.

Every commit locks its partitions, and a change of holds locks them all and gives them a new `holds_version`.
So a commit that follows the change knows of it, and needs no statement to learn that there is no hold.
"""

import secrets
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, case, delete, func, select, update

from celery_wheel.base.ids import PARTITIONS
from celery_wheel.base.instants import HELD_US
from celery_wheel.base.priority import RANKS
from celery_wheel.cluster.sql import partitions
from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.database import Database
from celery_wheel.db.due import KEYS
from celery_wheel.db.queries import CHUNK, Query, using
from celery_wheel.holds.rules import RELEASED_US, StoredHold
from celery_wheel.store import schema
from celery_wheel.store.schema import holds, runs


def load(connection: Connection, database: Database) -> list[StoredHold]:
    """Read the holds, oldest first, including those that have ended and still keep something back."""
    query = select(*holds.c[StoredHold._fields]).where(database.rows_of(holds)).order_by(holds.c.id)
    return list(map(StoredHold._make, connection.execute(query)))


def first_end(namespace: Any) -> ColumnElement[int]:
    """Return a column with the earliest end of a hold: `HELD_US` if none has one, and null if there is no hold."""
    query = select(func.min(func.coalesce(holds.c.until_us, HELD_US))).where(holds.c.namespace == namespace)
    return query.scalar_subquery()


def lock(connection: Connection, database: Database) -> list[StoredHold]:
    """Wait for the commits that are under way, keep out all others, and read the holds."""
    partitions.lock(connection, database, range(PARTITIONS))
    return load(connection, database)


def add(connection: Connection, database: Database, hold: StoredHold) -> None:
    """Store a hold. Call `lock` first."""
    insert_rows(connection, holds, [hold], namespace=database.namespace)
    _set_version(connection, database, has_holds=True)


def release(connection: Connection, database: Database, ids: Collection[int]) -> None:
    """End holds, and leave it to a node to wake their work. Call `lock` first."""
    if ids:
        listed = update(holds).where(database.rows_of(holds), holds.c.id.in_(ids))
        connection.execute(listed.values(until_us=RELEASED_US))
        _set_version(connection, database, has_holds=True)


def wake(connection: Connection, database: Database, now_us: int) -> int:
    """Make one batch of what ended holds kept back due, in a transaction. Returns how many rows that was.

    What another hold covers is put back by the next commit. Once nothing is left, the ended holds are deleted.
    """
    if not (ended := [hold for hold in load(connection, database) if not hold.is_in_force(now_us)]):
        return 0
    woken = 0
    for table, key in KEYS.items():
        batch = _marked(database, table, ended).limit(CHUNK).with_for_update(skip_locked=True)
        if keys := list(connection.scalars(batch)):
            # A commit looks ahead, so a run may have been kept back just before its time.
            at_us = case((runs.c.due_us > now_us, runs.c.due_us), else_=now_us) if table is runs else now_us
            listed = using(update(table), table).where(database.rows_of(table), key.in_(keys))
            connection.execute(listed.values(next_check_us=at_us))
            woken += len(keys)
    if not woken:
        _delete_if_unused(connection, database, ended)
    return woken


def count_held(connection: Connection, database: Database, table: Table, most: int) -> int:
    """Count the schedules or the runs that holds keep back, up to `most`."""
    some = _by_next_check(database, table).where(table.c.next_check_us >= HELD_US).limit(most).subquery()
    return connection.scalar(select(func.count()).select_from(some)) or 0


def running_steps(connection: Connection, database: Database) -> set[str]:
    """Return the ids of the workflow steps that workers are running."""
    query = using(select(runs.c.id), runs, "state").where(runs.c.state == "running", database.rows_of(runs))
    return set(connection.scalars(query.where(runs.c.workflow_run.is_not(None))))


def _delete_if_unused(connection: Connection, database: Database, ended: Sequence[StoredHold]) -> None:
    """Delete ended holds, unless a commit is under way. That may have begun before their end, and mark more rows."""
    every = select(schema.partitions.c.partition).where(database.rows_of(schema.partitions))
    locked = connection.scalars(every.with_for_update(skip_locked=True)).all()
    if len(locked) < len(connection.scalars(every).all()):
        return
    if not any(connection.scalar(_marked(database, table, ended).limit(1)) for table in KEYS):
        ids = [hold.id for hold in ended]
        connection.execute(delete(holds).where(database.rows_of(holds), holds.c.id.in_(ids)))
        _set_version(connection, database, has_holds=bool(load(connection, database)))


def _set_version(connection: Connection, database: Database, has_holds: bool) -> None:
    every = update(schema.partitions).where(database.rows_of(schema.partitions))
    connection.execute(every.values(holds_version=secrets.randbits(62) if has_holds else None))


def _marked(database: Database, table: Table, some: Sequence[StoredHold]) -> Query:
    return _by_next_check(database, table).where(table.c.next_check_us.in_([hold.mark_us for hold in some]))


def _by_next_check(database: Database, table: Table) -> Query:
    """Select keys in the order of the index: the most urgent first, and of those the oldest run."""
    query = using(select(KEYS[table]), table, "look").where(table.c.rank.in_(RANKS), database.rows_of(table))
    return query.order_by(table.c.rank, table.c.namespace, table.c.next_check_us, KEYS[table])
