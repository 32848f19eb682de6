"""Storing delayed runs, and finding them by key. It also works on a caller's own connection."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, select, true, update

from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks, using
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.sql import rows
from celery_wheel.store.schema import SMALL_RUN_COLUMNS, runs

LARGEST_MESSAGE_BYTES = 1_000_000


class NewRun(NamedTuple):
    """It has a finished `message`, or the `call` from which a node builds several."""

    id: str
    partition: int
    rank: int
    due_us: int
    task: str
    task_id: str | None
    queue: str | None
    message: bytes | None
    call: str | None = None
    policy: str = "{}"
    key: str | None = None
    schedule: str | None = None
    attempt: int = 0
    needs_code: bool = False


NEW_COLUMNS = (*NewRun._fields, "namespace", "state", "created_us", "pending", "next_check_us")
_REPLACED = ("rank", "due_us", "task", "queue", "message", "call", "policy")
_HOLDERS = using(select(*SMALL_RUN_COLUMNS), runs, "key").where(
    runs.c.key.in_(bindparam("keys")), runs.c.namespace == bindparam("space"), runs.c.pending == true()
)
_LOCKED_HOLDERS = _HOLDERS.with_for_update()
_MOVE = update(runs).where(runs.c.id == bindparam("moved"))


def put(
    connection: Connection, database: Database, new: Sequence[NewRun], replace: bool = False
) -> dict[str, Row[Any]]:
    """Returns the pending run that holds each key, as it was before any move. `replace` needs a transaction."""
    keyed, found = {one.key: one for one in new if one.key is not None}, dict[str, Row[Any]]()
    insert(connection, database, new)
    while missing := [key for key in keyed if key not in found]:
        found |= holders(connection, database, missing, lock=True)
        if freed := [keyed[key] for key in missing if key not in found]:
            # A node has just taken the holder for sending. That was this very run, or else its key is now free.
            stored = select(*SMALL_RUN_COLUMNS).where(runs.c.id.in_([one.id for one in freed]))
            found |= {row.key: row for row in connection.execute(stored)}
            insert(connection, database, [one for one in freed if one.key not in found])
    if replace and (
        moves := [_move(row.id, keyed[key]) for key, row in found.items() if row.id != keyed[key].id]
    ):
        connection.execute(_MOVE, moves)
    return found


def holders(
    connection: Connection, database: Database, keys: Sequence[str], lock: bool = False
) -> dict[str, Row[Any]]:
    query = _LOCKED_HOLDERS if lock else _HOLDERS
    return {
        row.key: row
        for some in chunks(keys)
        for row in connection.execute(query, {"keys": some, "space": database.namespace})
    }


def last_with_key(connection: Connection, database: Database, key: str) -> list[Row[Any]]:
    query = using(select(*SMALL_RUN_COLUMNS), runs, "key").where(runs.c.key == key, database.holds(runs))
    return list(connection.execute(query.order_by(runs.c.created_us.desc()).limit(1)))


def message_of(connection: Connection, id: str) -> bytes | None:
    message: bytes | None = connection.scalar(select(runs.c.message).where(runs.c.id == id))
    return message


def named(
    connection: Connection, database: Database, ids: Sequence[str], states: Collection[RunState]
) -> list[Row[Any]]:
    """The runs that have one of these as their id or their task's id."""
    query = select(*SMALL_RUN_COLUMNS).where(database.holds(runs), runs.c.state.in_(states))
    found = {
        row.id: row
        for column, index in ((runs.c.id, "PRIMARY"), (runs.c.task_id, "task_id"))
        # MySQL refuses to compare other text with the ASCII of an id.
        for some in chunks([id for id in ids if id.isascii() or column is runs.c.task_id])
        for row in connection.execute(using(query, runs, index).where(column.in_(some)))
    }
    return list(found.values())


def insert(connection: Connection, database: Database, new: Sequence[NewRun]) -> None:
    records = [
        RunRecord(**one._asdict(), pending=one.key is not None or None, next_check_us=one.due_us)
        for one in new
    ]
    rows.insert(connection, database, records, database.clock.now_us())


def _move(id: str, new: NewRun) -> dict[str, object]:
    task_id = new.task_id or (new.id if new.message else None)
    changes = {name: getattr(new, name) for name in _REPLACED}
    return {
        "moved": id,
        "next_check_us": new.due_us,
        "task_id": None if task_id == id else task_id,
        **changes,
    }
