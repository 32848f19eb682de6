"""Inserts runs, and reads them as records."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, Result, bindparam, case, select

from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, chunks, using
from celery_wheel.runs.incidents import expectations
from celery_wheel.runs.rules.moves import FIRST_STATES
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.store.schema import SMALL_RUN_COLUMNS, runs

# Every column of a record but the call, the messages and the result.
SELECT_SMALL: Query = select(*(column for column in SMALL_RUN_COLUMNS if column.key in RunRecord._fields))
IS_LISTED = runs.c.id.in_(bindparam("ids")) & (runs.c.namespace == bindparam("space"))

# The stored message of a run's present attempt.
PRESENT_MESSAGE = case((runs.c.retry_attempt == runs.c.attempt, runs.c.retry_message), else_=runs.c.message)
_READ = using(SELECT_SMALL, runs).where(IS_LISTED)
_LOCK = _READ.order_by(runs.c.id).with_for_update()
LOCK_IF_FREE = _READ.with_for_update(skip_locked=True)
_FIELDS = {column.name: column.key for column in runs.c}
_BLANK = RunRecord("", 0, 0, 0, 0)


def insert(
    connection: Connection,
    database: Database,
    new: Sequence[RunRecord],
    now_us: int,
    *,
    strict: bool = False,
    **shared: Any,
) -> None:
    """Insert runs. Each keyword gives a column the same value in all of them, whatever the records say.

    A run whose id or key is taken is passed over, or with `strict` raises `IntegrityError`.
    """
    states = {shared["state"]} if "state" in shared else {run.state for run in new}
    if wrong := states.difference(FIRST_STATES):
        raise ValueError(f"A run cannot begin as {min(wrong)}.")
    # First, so that outside a transaction no run is stored without them.
    expectations.add(connection, database, new, now_us)
    insert_rows(
        connection, runs, new, strict=strict, namespace=database.namespace, created_us=now_us, **shared
    )


def read(
    connection: Connection, database: Database, ids: Collection[str], lock: bool = False
) -> dict[str, RunRecord]:
    """Read runs by id, without their large columns. Those that do not exist are left out."""
    return {run.id: run for run in by_ids(connection, database, _LOCK if lock else _READ, ids)}


def by_ids(
    connection: Connection, database: Database, query: Query, ids: Collection[str], **values: object
) -> list[RunRecord]:
    """Run a query that has the condition `IS_LISTED`. The ids are taken in order, so that locks are too."""
    return [
        run
        for some in chunks(sorted(ids))
        for run in records(connection.execute(query, {"ids": some, "space": database.namespace, **values}))
    ]


def records(result: Result[Any]) -> list[RunRecord]:
    """Make a record of each row. Fields that the query lacks get their defaults, and other columns are ignored."""
    names, rows = [_FIELDS.get(name, name) for name in result.keys()], result.all()  # noqa: SIM118
    if not rows:
        return []
    # A column at a time, since naming each field of each row would take several times as long.
    found = dict(zip(names, zip(*rows, strict=True), strict=True))
    columns = (found.get(name) or (default,) * len(rows) for name, default in _BLANK._asdict().items())
    return list(map(RunRecord._make, zip(*columns, strict=True)))
