"""Keeps what is left to do about a cancellation until it has been done.

The transaction that asks for it adds a row. The same process takes that up after the commit, and a node does if
the process cannot. The first release knows nothing of these rows, and leaves them alone.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from sqlalchemy import Connection, delete, select, update

from celery_wheel.base.ids import due_of_run, run_id
from celery_wheel.base.instants import SECOND_US
from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, using
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.store.schema import revocations

AT_ONCE = 200
_TRY_AGAIN_US = 30 * SECOND_US

# "revoke" cancels the run unless it has begun, and "force" unless it has finished.
# "tell" says to the result backend and a worker that it has been cancelled.
Action = Literal["revoke", "force", "tell"]


class Revocation(NamedTuple):
    """One thing to do about one attempt of a run."""

    id: str
    partition: int
    run: str
    attempt: int
    action: Action

    @classmethod
    def of(cls, run: RunRecord, action: Action) -> "Revocation":
        # An attempt is told of once. Those who ask to cancel it must not wait for each other's rows.
        id = run_id(due_of_run(run.id), run.partition, run.ticket if action == "tell" else None)
        return cls(id, run.partition, run.id, run.attempt, action)


def add(connection: Connection, database: Database, some: Sequence[RunRecord], action: Action) -> None:
    new = [Revocation.of(run, action) for run in some]
    insert_rows(connection, revocations, new, namespace=database.namespace, next_check_us=0)


def due(database: Database, now_us: int) -> Query:
    """Select the revocations that nobody is working on."""
    query = select(*revocations.c[Revocation._fields])
    return query.where(database.rows_of(revocations), revocations.c.next_check_us <= now_us)


def lock_due(connection: Connection, database: Database, now_us: int, telling: bool) -> list[Revocation]:
    """Lock one batch of those that are to be told, or of the others. Passes over those that are locked."""
    is_telling = revocations.c.action == "tell"
    query = due(database, now_us).where(is_telling if telling else ~is_telling).limit(AT_ONCE)
    return list(map(Revocation._make, connection.execute(query.with_for_update(skip_locked=True))))


def postpone(connection: Connection, some: Sequence[Revocation], now_us: int) -> None:
    """Keep others from taking these up for a while."""
    if some:
        listed = revocations.c.id.in_([one.id for one in some])
        connection.execute(
            using(update(revocations), revocations).where(listed).values(next_check_us=now_us + _TRY_AGAIN_US)
        )


def remove(connection: Connection, some: Sequence[Revocation]) -> None:
    # One at a time, since MySQL would scan so small a table for a list, and wait for a caller's uncommitted row.
    for one in some:
        connection.execute(delete(revocations).where(revocations.c.id == one.id))
