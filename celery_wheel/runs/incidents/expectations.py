"""Stores when runs with `start_within` or `finish_within` become overdue.

They have a table of their own, so that no other run pays for a column or an index.
"""

from collections.abc import Sequence

from sqlalchemy import Connection, delete, select

from celery_wheel.db.bulk import update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, using
from celery_wheel.runs.rules.incidents import Expectation, expectations_of
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.store.schema import expectations

AT_ONCE = 1000


def add(connection: Connection, database: Database, new: Sequence[RunRecord], now_us: int) -> None:
    """Store what is expected of new runs, in place of what was expected of any earlier run with the same id."""
    # Parsing each policy would slow a burst.
    expected = {
        (one.run, one.keyword): one
        for run in new
        if '_within"' in run.policy
        for one in expectations_of(run, now_us)
    }
    update_rows(connection, expectations, list(expected.values()), namespace=database.namespace)


def due(database: Database, now_us: int) -> Query:
    """Select the expectations whose time has passed."""
    query = using(select(*expectations.c[Expectation._fields]), expectations, "by")
    return query.where(database.rows_of(expectations), expectations.c.by_us < now_us)


def lock_due(connection: Connection, database: Database, now_us: int) -> list[Expectation]:
    """Lock and return one batch of those whose time has passed."""
    query = due(database, now_us).order_by(expectations.c.by_us).limit(AT_ONCE)
    return [Expectation._make(row) for row in connection.execute(query.with_for_update(skip_locked=True))]


def keep_as_broken(
    connection: Connection, database: Database, locked: Sequence[Expectation], until_us: int
) -> None:
    """Mark expectations as broken, and let them fall due again unless they are removed by some time."""
    kept = [one._replace(by_us=until_us, is_broken=True) for one in locked]
    update_rows(connection, expectations, kept, namespace=database.namespace)


def remove(connection: Connection, database: Database, some: Sequence[Expectation]) -> None:
    """Delete expectations. One that was broken is left alone if a new one has taken its place."""
    column = expectations.c
    for keyword, is_broken in {(one.keyword, one.is_broken) for one in some}:
        ids = [one.run for one in some if (one.keyword, one.is_broken) == (keyword, is_broken)]
        is_named = column.run.in_(ids) & (column.keyword == keyword) & (column.is_broken == is_broken)
        connection.execute(delete(expectations).where(database.rows_of(expectations), is_named))
