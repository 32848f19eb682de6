"""The writes of a node: committing what is due, and recording that it was sent."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, case, select, update

from celery_wheel.db.bulk import update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import using
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.sql import rows
from celery_wheel.runs.sql.moves import MoveStatement
from celery_wheel.schedules.rules.stored import ScheduleState
from celery_wheel.schedules.rules.timetable import Progress
from celery_wheel.store.schema import runs, schedules

_MESSAGE = case((runs.c.retry_attempt == runs.c.attempt, runs.c.retry_message), else_=runs.c.message)
# What it takes to decide whether a run is sent, and to build its message.
_NEEDED = (
    *("id", "partition", "rank", "attempt", "due_us", "schedule", "shard", "task", "policy", "call"),
    *("needs_code", "state", "next_check_us", "sent_us", "is_part", "workflow_run"),
    *("retry_attempt", "replayed_attempt", "expires_after_us"),
)
_DUE_RUNS = (
    using(select(*runs.c[_NEEDED], _MESSAGE.label("message")), runs)
    .where(rows.IS_LISTED, runs.c.next_check_us <= bindparam("until_us"))
    .with_for_update(skip_locked=True)
)
_COMMIT = MoveStatement(Move.COMMIT, pending=None)
_PUT_OFF = MoveStatement(Move.DEFER)
_RECORD = {
    move.target: MoveStatement(move, runs.c.state == "sending", runs.c.attempt == bindparam("of_attempt"))
    for move in (Move.SEND, Move.SEND_UNTRACKED, Move.DEFER)
}
_ADVANCED = (*Progress._fields, "state", "next_check_us", "error")
_FEWEST_ALIKE = 100
_STEP = (
    using(update(schedules), schedules)
    .where(schedules.c.namespace == bindparam("space"), schedules.c.name.in_(bindparam("names")))
    .values({name: bindparam(f"new_{name}") for name in _ADVANCED})
    .values({name: schedules.c[name] + bindparam(f"new_{name}") for name in ("fired", "missed", "skipped")})
)


class Advance(NamedTuple):
    name: str
    before: Progress
    after: Progress
    state: ScheduleState
    next_check_us: int | None
    error: str | None = None


def advance(connection: Connection, database: Database, advances: Sequence[Advance]) -> None:
    """Most of a burst's schedules make the very same step, which the server takes faster if it is said once."""
    alike = defaultdict(list)
    for one in advances:
        (_, _, fired, missed, skipped), after = one.before, one.after
        counts = (after.fired - fired, after.missed - missed, after.skipped - skipped)
        alike[after[:2] + counts + one[3:]].append(one)
    changed = []
    for step, some in alike.items():
        if len(some) < _FEWEST_ALIKE:
            changed += [
                {"name": one.name, **dict(zip(_ADVANCED, (*one.after, *one[3:]), strict=True))}
                for one in some
            ]
        else:
            values = {f"new_{name}": value for name, value in zip(_ADVANCED, step, strict=True)}
            connection.execute(
                _STEP, {"space": database.namespace, "names": [one.name for one in some], **values}
            )
    update_rows(connection, schedules, changed, namespace=database.namespace)


def lock_due_runs(
    connection: Connection, database: Database, ids: Sequence[str], until_us: int
) -> list[RunRecord]:
    """Lock and read the runs that are due. Passes over those that another transaction is changing."""
    return rows.by_ids(connection, database, _DUE_RUNS, ids, until_us=until_us)


def commit(connection: Connection, database: Database, ids: Sequence[str], resend_us: int) -> None:
    """From here on a run cannot be withdrawn, so its key is free for another."""
    _COMMIT.apply(connection, database, ids, next_check_us=resend_us)


def put_off(connection: Connection, database: Database, ids: Sequence[str], until_us: int) -> None:
    """Have waiting runs wait longer."""
    _PUT_OFF.apply(connection, database, ids, next_check_us=until_us)


def mark_sending(connection: Connection, ids: Sequence[str], resend_us: int) -> None:
    """Replaced by `commit`."""
    for database in _databases(connection, ids):
        commit(connection, database, ids, resend_us)


def record(
    connection: Connection, ids: Sequence[str], attempt: int, state: RunState, **values: object
) -> None:
    """Change runs that are still in sending. One that a worker has claimed meanwhile is left alone."""
    for database in _databases(connection, ids):
        _RECORD[state].apply(
            connection, database, ids, of_attempt=attempt, **{"next_check_us": None, **values}
        )


def _databases(connection: Connection, ids: Sequence[str]) -> list[Any]:
    """Until the callers pass their database."""
    query = select(runs.c.namespace).where(runs.c.id.in_(ids[:1]))
    return list(connection.execute(query))
