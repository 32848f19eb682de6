"""Finds runs that nobody will report on, and prunes old ones."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, select

from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import CHUNK, Query, using
from celery_wheel.runs.incidents import expectations
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.sql import revocations, rows
from celery_wheel.runs.sql.moves import MoveStatement
from celery_wheel.store.schema import CAN_BE_SENT, namespaces, pruned_parts, runs, workers

PRUNED_AT_ONCE = 1000

_SEND_AGAIN = MoveStatement(
    Move.DEFER,
    runs.c.state == "sent",
    runs.c.sent_us < bindparam("before_us"),
    CAN_BE_SENT,
    resends=runs.c.resends + 1,
)
_WITH_CALL = using(rows.SELECT_SMALL.add_columns(runs.c.call), runs).where(rows.IS_LISTED)


class Survey(NamedTuple):
    """Whether there is anything to look into."""

    has_silent_workers: bool
    has_orphans: bool
    has_sent_runs: bool
    has_revocations: bool
    has_due_expectations: bool
    possible_loss_us: int


def survey(connection: Connection, database: Database, now_us: int, patience_us: int) -> Survey:
    """Ask the one statement that an idle node repeats."""
    silent = select(workers.c.id).where(database.rows_of(workers), workers.c.expires_us <= now_us)
    ids = select(runs.c.id)
    orphaned, sent = _orphans(ids, database, now_us, patience_us), _in(ids, database, "sent")
    questions = (
        silent,
        orphaned,
        sent,
        revocations.due(database, now_us),
        expectations.due(database, now_us),
    )
    query = select(*(question.exists() for question in questions), namespaces.c.possible_loss_us)
    return Survey._make(connection.execute(query.where(database.rows_of(namespaces))).one())


def orphans(connection: Connection, database: Database, now_us: int, patience_us: int) -> list[RunRecord]:
    """Return the running runs whose workers have no heartbeat."""
    return rows.records(connection.execute(_orphans(rows.SELECT_SMALL, database, now_us, patience_us)))


def queues_of_sent(connection: Connection, database: Database) -> list[str | None]:
    return list(connection.scalars(_in(select(runs.c.queue), database, "sent").distinct()))


def unclaimed(
    connection: Connection, database: Database, queue: str | None, before_us: int, limit: int
) -> list[RunRecord]:
    """Return runs that were sent to a queue before some time, and have not been claimed."""
    query = _in(rows.SELECT_SMALL, database, "sent").where(runs.c.queue == queue, runs.c.sent_us < before_us)
    return rows.records(connection.execute(query.limit(limit)))


def with_calls(connection: Connection, database: Database, ids: Sequence[str]) -> list[RunRecord]:
    """Read runs with their calls."""
    return rows.by_ids(connection, database, _WITH_CALL, ids)


def send_again(
    connection: Connection, database: Database, ids: Sequence[str], before_us: int, now_us: int
) -> int:
    """Have runs that were sent before some time sent as the same attempt, so that the first copy to come runs."""
    return _SEND_AGAIN.apply(connection, database, ids, before_us=before_us, next_check_us=now_us)


def old_runs(
    connection: Connection, database: Database, states: Sequence[RunState], before_us: int
) -> list[str]:
    """Return a batch of the runs that finished before some time. A step is pruned with its workflow run."""
    query = using(select(runs.c.id), runs, "state").where(database.rows_of(runs), runs.c.state.in_(states))
    # The index knows only when a run was due, and only a cancelled one can finish long before that.
    if list(states) != ["cancelled"]:
        query = query.where(runs.c.due_us < before_us)
    query = query.where(runs.c.finished_us < before_us, runs.c.workflow_run.is_(None))
    return list(connection.scalars(query.limit(PRUNED_AT_ONCE)))


def prune(connection: Connection, database: Database, ids: Sequence[str], before_us: int) -> None:
    """Delete runs, passing over any that is locked, or has been replayed or claimed since it was found."""
    query = using(select(runs.c.id, runs.c.partition, runs.c.is_part), runs).where(
        runs.c.id.in_(ids), runs.c.finished_us < before_us
    )
    locked = connection.execute(query.with_for_update(skip_locked=True)).all()
    parts = [{"id": row.id, "partition": row.partition} for row in locked if row.is_part]
    insert_rows(
        connection, pruned_parts, parts, namespace=database.namespace, pruned_us=database.clock.now_us()
    )
    connection.execute(delete(runs).where(runs.c.id.in_([row.id for row in locked])))


def old_pruned_parts(database: Database, before_us: int) -> Query:
    """Select the ids of the parts that were pruned before some time."""
    return select(pruned_parts.c.id).where(
        database.rows_of(pruned_parts), pruned_parts.c.pruned_us < before_us
    )


def forget_pruned_parts(connection: Connection, database: Database, before_us: int) -> bool:
    """Delete one batch of the ids of pruned parts. Returns whether there are more."""
    if ids := list(connection.scalars(old_pruned_parts(database, before_us).limit(CHUNK))):
        connection.execute(delete(pruned_parts).where(pruned_parts.c.id.in_(ids)))
    return len(ids) == CHUNK


def _in(query: Query, database: Database, state: RunState) -> Query:
    return using(query, runs, "state").where(runs.c.state == state, database.rows_of(runs))


def _orphans(query: Query, database: Database, now_us: int, patience_us: int) -> Query:
    is_alive = exists().where(
        database.rows_of(workers), workers.c.id == runs.c.worker, workers.c.expires_us > now_us
    )
    # An occurrence that started a workflow has no worker.
    query = _in(query, database, "running").where(runs.c.worker.is_not(None))
    # A new worker may claim a run before its first heartbeat.
    return query.where(runs.c.started_us < now_us - patience_us, ~is_alive)
