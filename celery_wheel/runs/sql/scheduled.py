"""Reads stored countdowns for `celery inspect`, which would otherwise find them in a worker's memory."""

from collections.abc import Sequence

from sqlalchemy import Connection, case, func, select

from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks, using
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import rows
from celery_wheel.store.schema import runs

MOST_LISTED = 1000
# A longer message is not read, so its task is listed without arguments.
_LONGEST_READ_BYTES = 16_000

_WAITING = select(
    *runs.c["id", "task", "task_id", "queue", "due_us", "next_check_us"],
    case((func.length(rows.PRESENT_MESSAGE) <= _LONGEST_READ_BYTES, rows.PRESENT_MESSAGE)).label("message"),
).where(runs.c.state == "waiting", rows.PRESENT_MESSAGE.is_not(None), runs.c.next_check_us.is_not(None))


def soonest(connection: Connection, database: Database) -> list[RunRecord]:
    """Return the countdowns that are due first."""
    query = using(_WAITING, runs, "state").where(database.rows_of(runs)).order_by(runs.c.due_us)
    return rows.records(connection.execute(query.limit(MOST_LISTED)))


def by_task_ids(connection: Connection, database: Database, ids: Sequence[str]) -> list[RunRecord]:
    """Return the countdowns of these tasks."""
    query = _WAITING.where(database.rows_of(runs))
    return [
        run
        for column, index in ((runs.c.id, "PRIMARY"), (runs.c.task_id, "task_id"))
        # MySQL refuses to compare other text with the ASCII of an id.
        for some in chunks([id for id in ids if id.isascii() or column is runs.c.task_id])
        for run in rows.records(connection.execute(using(query, runs, index).where(column.in_(some))))
    ]
