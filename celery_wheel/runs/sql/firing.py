"""Takes stored runs that have fallen due, inside a node's commit."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select

from celery_wheel.db.database import Database
from celery_wheel.db.queries import using
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import rows
from celery_wheel.runs.sql.moves import MoveStatement
from celery_wheel.store.schema import runs

# What it takes to decide whether a run is sent, and to build its message.
_NEEDED = (
    *("id", "partition", "rank", "attempt", "due_us", "schedule", "shard", "task", "policy", "call"),
    *("needs_code", "state", "next_check_us", "sent_us", "is_part", "workflow_run", "group"),
    *("retry_attempt", "replayed_attempt", "expires_after_us", "trace"),
)
_DUE_RUNS = (
    using(select(*runs.c[_NEEDED], rows.PRESENT_MESSAGE.label("message")), runs)
    .where(rows.IS_LISTED, runs.c.next_check_us <= bindparam("until_us"))
    .with_for_update(skip_locked=True)
)
_FREE_RUNS = (
    using(
        select(*runs.c[_NEEDED], runs.c.held_by, runs.c.worker, rows.PRESENT_MESSAGE.label("message")), runs
    )
    .where(rows.IS_LISTED)
    .with_for_update(skip_locked=True)
)
_COMMIT = MoveStatement(Move.COMMIT, pending=None)
_PUT_OFF = MoveStatement(Move.DEFER)


def lock_due_runs(
    connection: Connection, database: Database, ids: Sequence[str], until_us: int
) -> list[RunRecord]:
    """Lock and read the runs that are due. Passes over those that another transaction is changing."""
    return rows.by_ids(connection, database, _DUE_RUNS, ids, until_us=until_us)


def lock_free_runs(connection: Connection, database: Database, ids: Sequence[str]) -> list[RunRecord]:
    """Like `lock_due_runs`, but whatever their state and time."""
    return rows.by_ids(connection, database, _FREE_RUNS, ids)


def commit(connection: Connection, database: Database, ids: Sequence[str], resend_us: int) -> None:
    """Mark runs as sending. From here on a run cannot be withdrawn, so its key is free for another."""
    _COMMIT.apply(connection, database, ids, next_check_us=resend_us)


def put_off(connection: Connection, database: Database, ids: Sequence[str], until_us: int) -> None:
    """Have waiting runs wait longer."""
    _PUT_OFF.apply(connection, database, ids, next_check_us=until_us)
