"""Stores delayed runs, finds them by key or task id, and withdraws them. It works in a caller's transaction too."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, bindparam, case, func, select, update
from sqlalchemy.exc import IntegrityError

from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, chunks, together, using
from celery_wheel.runs.incidents import expectations
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import keys, rows
from celery_wheel.runs.sql.moves import MoveStatement
from celery_wheel.runs.sql.transactions import Transaction
from celery_wheel.store.schema import runs

# A run with the message of its present attempt, unless that has left the store.
_UNSENT_MESSAGE = case((runs.c.sent_us.is_not(None), None), else_=rows.PRESENT_MESSAGE)
WITH_MESSAGE: Query = rows.SELECT_SMALL.add_columns(_UNSENT_MESSAGE.label("message"))

_IN_NAMESPACE = runs.c.namespace == bindparam("space")
_NAMED = together(
    [
        using(WITH_MESSAGE, runs).where(rows.IS_LISTED),
        using(WITH_MESSAGE, runs, "task_id").where(runs.c.task_id.in_(bindparam("task_ids")), _IN_NAMESPACE),
    ]
)
_LAST_WITH_KEY = (
    using(WITH_MESSAGE, runs, "key")
    .where(runs.c.key == bindparam("key"), _IN_NAMESPACE)
    .order_by(runs.c.created_us.desc())
    .limit(1)
)
_REPLACED = (
    "rank",
    "due_us",
    "next_check_us",
    "task",
    "queue",
    "message",
    "call",
    "policy",
    "expires_after_us",
    "trace",
    "group",
)
_REPLACE = update(runs).where(runs.c.id == bindparam("replaced"))
_WITHDRAW = MoveStatement(
    Move.CANCEL,
    runs.c.state == "waiting",
    runs.c.attempt == bindparam("of_attempt"),
    next_check_us=None,
    pending=None,
    retried=0,
)
_PARK = using(update(runs), runs).where(rows.IS_LISTED).values(next_check_us=None)


def needs_transaction(database: Database, new: RunRecord, replace: bool) -> bool:
    """Whether `put` takes locks for this run. If not, its one write can commit by itself."""
    return new.key is not None and (replace or database.url.get_backend_name() == "mysql")


def put(tx: Transaction, new: Sequence[RunRecord], replace: bool = False) -> dict[str, RunRecord]:
    """Store delays. Returns the run that holds each of their keys, as it was before any replacement.

    Of several with one key the first is stored, or with `replace` the last.
    """
    rows.insert(
        tx.connection, tx.database, [run for run in new if run.key is None], tx.database.clock.now_us()
    )
    firsts = {run.key: run for run in reversed(new) if run.key is not None}
    keys.lock(tx, firsts)
    found: dict[str, RunRecord] = {}
    while missing := {key: run for key, run in firsts.items() if key not in found}:
        taken = _take_locked_keys(tx, missing) if tx.locks_gaps else _take_keys(tx, missing)
        others = [run for key, run in taken.items() if run.id != missing[key].id] if replace else []
        # A node may have taken a holder for sending meanwhile, and its key is then free again.
        freed = {run.id for run in others} - {run.id for run in tx.lock_waiting(others)}
        found |= {key: run for key, run in taken.items() if run.id not in freed}
    if replace:
        lasts = {run.key: run for run in new if run.key is not None}
        if changes := [
            _replacing(found[key].id, run) for key, run in lasts.items() if found[key].id != run.id
        ]:
            tx.connection.execute(_REPLACE, changes)
            replaced = [run._replace(id=found[key].id) for key, run in lasts.items()]
            expectations.add(tx.connection, tx.database, replaced, tx.database.clock.now_us())
    return found


def holders(tx: Transaction, some: Sequence[str]) -> dict[str, RunRecord]:
    """Find the run that holds each of these keys."""
    return {run.key or "": run for run in keys.holders(tx, rows.SELECT_SMALL, some)}


def with_key(tx: Transaction, key: str) -> list[RunRecord]:
    """Find the run that holds a key, or else the last that was given it."""
    return keys.holders(tx, WITH_MESSAGE, [key]) or tx.look(
        _LAST_WITH_KEY, key=key, space=tx.database.namespace
    )


def named(tx: Transaction, ids: Sequence[str]) -> list[RunRecord]:
    """Find the runs that have one of these as their id or their task's id."""
    found: dict[str, RunRecord] = {}
    for some in chunks(ids):
        # MySQL refuses to compare other text with the ASCII of an id.
        plain = [id for id in some if id.isascii()]
        found |= {
            run.id: run for run in tx.look(_NAMED, ids=plain, task_ids=some, space=tx.database.namespace)
        }
    return list(found.values())


def withdraw(tx: Transaction, run: RunRecord, now_us: int, why: str) -> bool:
    """Cancel a waiting run from whose end nothing follows. Returns False if it has moved on."""
    values = {"of_attempt": run.attempt, "finished_us": now_us, "error": why}
    return _WITHDRAW.apply(tx.connection, tx.database, [run.id], **values) > 0


def park(tx: Transaction, run: RunRecord) -> None:
    """Keep every node from sending a locked, waiting run."""
    tx.connection.execute(_PARK, {"ids": [run.id], "space": tx.database.namespace})


def waiting_in(database: Database, queues: Collection[str], *columns: Query) -> Query:
    """Select from the delays and countdowns that wait to be sent, to these queues if any are given."""
    query = using(select(*columns), runs, "state").where(runs.c.state == "waiting", database.rows_of(runs))
    query = query.where(runs.c.message.is_not(None) | runs.c.retry_message.is_not(None))
    return query.where(runs.c.queue.in_(queues)) if queues else query


def count_waiting(
    connection: Connection, database: Database, queues: Collection[str]
) -> list[tuple[str, int]]:
    """Count what `waiting_in` selects, for each queue."""
    query = waiting_in(database, queues, runs.c.queue, func.count(runs.c.id)).group_by(runs.c.queue)
    return [(queue, count) for queue, count in connection.execute(query)]


def _take_keys(tx: Transaction, new: dict[str, RunRecord]) -> dict[str, RunRecord]:
    """Insert runs unless the unique index has their keys, and return the holders that can be found."""
    rows.insert(tx.connection, tx.database, list(new.values()), tx.database.clock.now_us())
    # A caller's snapshot may still show an earlier holder beside its own run.
    found = sorted(
        keys.holders(tx, rows.SELECT_SMALL, list(new)), key=lambda run: run.id == new[run.key or ""].id
    )
    taken = {run.key or "": run for run in found}
    # A node has just taken the holder for sending. That was this very run, or else its key is now free.
    sent = rows.read(tx.connection, tx.database, [run.id for key, run in new.items() if key not in taken])
    return taken | {run.key or "": run for run in sent.values()}


def _take_locked_keys(tx: Transaction, new: dict[str, RunRecord]) -> dict[str, RunRecord]:
    """Like `_take_keys`, for MySQL, where the keys are locked and an insert must not meet a holder."""
    used = keys.used(tx, list(new))
    taken = holders(tx, list(used))
    free = {key: run for key, run in new.items() if key not in taken}
    placed = keys.place(tx, list(free.values()), used - taken.keys())
    try:
        rows.insert(tx.connection, tx.database, placed, tx.database.clock.now_us(), strict=True)
    except IntegrityError:
        # A process of the first release locks no keys, and has come first.
        return taken | _take_keys(tx, free)
    return taken | free


def _replacing(id: str, new: RunRecord) -> dict[str, object]:
    task_id = new.task_id or (new.id if new.message else None)
    changes = {name: getattr(new, name) for name in _REPLACED}
    return {"replaced": id, "task_id": None if task_id == id else task_id, **changes}
