"""Finds runs by their id or their task's, and those that can be sent again."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection

from celery_wheel.db.database import Database
from celery_wheel.db.queries import using
from celery_wheel.runs.rules.endings import may_be_replayed
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import rows
from celery_wheel.store.schema import CAN_BE_SENT, runs

_REPLAYABLE = using(rows.SELECT_SMALL, runs).where(
    rows.IS_LISTED, runs.c.state.in_(Move.REPLAY.sources), CAN_BE_SENT
)
_LOCK_REPLAYABLE = _REPLAYABLE.order_by(runs.c.id).with_for_update()
_WITH_CALL = using(rows.SELECT_SMALL.add_columns(runs.c.call, runs.c.message), runs).where(rows.IS_LISTED)


def by_id(connection: Connection, database: Database, ids: Sequence[str]) -> list[RunRecord]:
    return list(rows.read(connection, database, ids).values())


def with_call(connection: Connection, database: Database, id: str) -> list[RunRecord]:
    """Find a run, with its call and its message."""
    return rows.by_ids(connection, database, _WITH_CALL, [id])


def by_task_id(connection: Connection, database: Database, task_id: str) -> list[RunRecord]:
    """Find the latest run with this task id, among those whose task id is not their own id."""
    query = rows.SELECT_SMALL.where(database.rows_of(runs), runs.c.task_id == task_id)
    return rows.records(connection.execute(query.order_by(runs.c.due_us.desc()).limit(1)))


def replayable(connection: Connection, database: Database, ids: Collection[str]) -> list[RunRecord]:
    """Return those of these runs that can be sent again."""
    return list(filter(may_be_replayed, rows.by_ids(connection, database, _REPLAYABLE, ids)))


def lock_replayable(connection: Connection, database: Database, ids: Collection[str]) -> list[RunRecord]:
    """Lock and return those of these runs that can be sent again."""
    return list(filter(may_be_replayed, rows.by_ids(connection, database, _LOCK_REPLAYABLE, ids)))
