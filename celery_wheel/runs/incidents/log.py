"""Writes and prunes incidents. The overview and the alerts read them, since no index finds runs by their end."""

from collections.abc import Sequence
from typing import get_args

from sqlalchemy import Connection, delete, select

from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import CHUNK, Query, using
from celery_wheel.runs.rules.incidents import FRESH_US, Incident, IncidentKind
from celery_wheel.runs.rules.states import UNFINISHED
from celery_wheel.store.schema import incidents, runs


def add(connection: Connection, database: Database, new: Sequence[Incident]) -> None:
    """Store incidents. Call it in the transaction that writes what happened, so that none is lost or made up."""
    insert_rows(connection, incidents, new, namespace=database.namespace, is_gathered=False)


def old(database: Database, now_us: int) -> Query:
    """Select the ids of the incidents that may be pruned. That of an overdue run is kept until the run ends."""
    column = incidents.c
    unfinished = using(select(runs.c.id), runs).where(runs.c.id == column.run, runs.c.state.in_(UNFINISHED))
    return using(select(column.id), incidents, "kind").where(
        database.rows_of(incidents),
        column.kind.in_(get_args(IncidentKind)),
        column.at_us < now_us - FRESH_US,
        (column.kind != "overdue") | unfinished.scalar_subquery().is_(None),
    )


def prune(connection: Connection, database: Database, now_us: int) -> bool:
    """Delete one batch of old incidents, and return whether there are more."""
    if ids := list(connection.scalars(old(database, now_us).limit(CHUNK))):
        connection.execute(delete(incidents).where(incidents.c.id.in_(ids)))
    return len(ids) == CHUNK
