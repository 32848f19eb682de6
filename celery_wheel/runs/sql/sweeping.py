"""Finding runs that nobody will report on, and pruning old ones."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, exists, select, update

from celery_wheel.db.database import Database
from celery_wheel.db.statements.bulk import CHUNK, Query, insert_many, together, using
from celery_wheel.runs.rules.states import RunState
from celery_wheel.store.schema import namespaces, pruned_parts, runs, workers

PRUNED_AT_ONCE = 1000
_RECENT = 500


class Survey(NamedTuple):
    has_silent_workers: bool
    has_orphans: bool
    has_sent_runs: bool
    possible_loss_us: int


class Unclaimed(NamedTuple):
    id: str
    attempt: int
    sent_us: int


def survey(connection: Connection, database: Database, now_us: int, patience_us: int) -> Survey:
    """The one statement that an idle sweeper repeats."""
    questions = (
        _silent(database, now_us),
        _orphans(database, now_us, patience_us),
        _in(database, "sent", runs.c.id),
    )
    query = select(*(question.exists() for question in questions), namespaces.c.possible_loss_us)
    return Survey._make(connection.execute(query.where(database.holds(namespaces))).one())


def silent_workers(connection: Connection, database: Database, now_us: int) -> list[str]:
    return list(connection.scalars(_silent(database, now_us)))


def orphans(
    connection: Connection, database: Database, now_us: int, patience_us: int
) -> list[tuple[str, int, str]]:
    """The id, attempt and worker of each running run whose worker has no heartbeat."""
    return [
        (id, attempt, by) for id, attempt, by in connection.execute(_orphans(database, now_us, patience_us))
    ]


def lanes_of_sent(connection: Connection, database: Database) -> list[tuple[str | None, int]]:
    """Each queue and rank in which a run waits. Within one, the broker keeps their order."""
    query = _in(database, "sent", runs.c.queue, runs.c.rank).distinct()
    return [(queue, rank) for queue, rank in connection.execute(query)]


def last_started(connection: Connection, database: Database) -> dict[tuple[str | None, int], int]:
    """For each queue and rank, when the latest of its recently started runs was sent."""
    columns = (runs.c.queue, runs.c.rank, runs.c.sent_us, runs.c.attempt)
    states: tuple[RunState, ...] = ("running", "succeeded")
    recent = (
        _in(database, state, *columns).order_by(runs.c.due_us.desc()).limit(_RECENT) for state in states
    )
    rows = connection.execute(together(recent))
    # A task's own retry may have entered the queue long before its time.
    firsts = sorted((row for row in rows if row.attempt == 0 and row.sent_us), key=lambda row: row.sent_us)
    return {(row.queue, row.rank): row.sent_us for row in firsts}


def unclaimed(
    connection: Connection, database: Database, queue: str | None, rank: int, before_us: int, limit: int
) -> list[Unclaimed]:
    query = _in(database, "sent", runs.c.id, runs.c.attempt, runs.c.sent_us)
    query = query.where(runs.c.queue == queue, runs.c.rank == rank, runs.c.sent_us < before_us)
    return [Unclaimed(*row) for row in connection.execute(query.limit(limit))]


def send_again(connection: Connection, ids: Sequence[str], now_us: int) -> None:
    """As the same attempt, so that whichever copy comes first runs."""
    statement = using(update(runs), runs).where(runs.c.id.in_(ids), runs.c.state == "sent")
    connection.execute(statement.values(state="waiting", next_check_us=now_us))


def old_runs(
    connection: Connection, database: Database, states: Sequence[RunState], before_us: int
) -> list[str]:
    query = using(select(runs.c.id), runs, "state").where(database.holds(runs), runs.c.state.in_(states))
    # A step is pruned with its workflow run.
    query = query.where(
        runs.c.due_us < before_us, runs.c.finished_us < before_us, runs.c.workflow_run.is_(None)
    )
    return list(connection.scalars(query.limit(PRUNED_AT_ONCE)))


def prune(connection: Connection, database: Database, ids: Sequence[str], before_us: int) -> None:
    """Passes over a run that has been replayed or claimed since it was found."""
    query = using(select(runs.c.id, runs.c.partition, runs.c.is_part), runs).where(
        runs.c.id.in_(ids), runs.c.finished_us < before_us
    )
    locked, now_us = connection.execute(query.with_for_update()).all(), database.clock.now_us()
    parts = [(database.namespace, id, partition, now_us) for id, partition, is_part in locked if is_part]
    insert_many(connection, pruned_parts, ("namespace", "id", "partition", "pruned_us"), parts)
    connection.execute(delete(runs).where(runs.c.id.in_([row.id for row in locked])))


def forget_pruned_parts(connection: Connection, database: Database, before_us: int) -> bool:
    """One batch. Returns whether there is more."""
    query = select(pruned_parts.c.id).where(
        database.holds(pruned_parts), pruned_parts.c.pruned_us < before_us
    )
    if ids := list(connection.scalars(query.limit(CHUNK))):
        connection.execute(delete(pruned_parts).where(pruned_parts.c.id.in_(ids)))
    return len(ids) == CHUNK


def _in(database: Database, state: RunState, *columns: Query) -> Query:
    return using(select(*columns), runs, "state").where(runs.c.state == state, database.holds(runs))


def _silent(database: Database, now_us: int) -> Query:
    return select(workers.c.id).where(database.holds(workers), workers.c.expires_us <= now_us)


def _orphans(database: Database, now_us: int, patience_us: int) -> Query:
    is_alive = exists().where(
        database.holds(workers), workers.c.id == runs.c.worker, workers.c.expires_us > now_us
    )
    query = _in(database, "running", runs.c.id, runs.c.attempt, runs.c.worker)
    # An occurrence that started a workflow has no worker.
    query = query.where(runs.c.worker.is_not(None))
    # A new worker may claim a run before its first heartbeat.
    return query.where(runs.c.started_us < now_us - patience_us, ~is_alive)
