"""Work that should have been sent by now, which is the first sign that its node has stopped."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, case, func, literal_column, select, update

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.priority import RANKS
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, chunks, using
from celery_wheel.store.schema import runs, schedules

# A healthy node has sent and recorded its work this long after the due time.
OVERDUE_AFTER_US = 250_000


def any_overdue(namespace: Any, before_us: Any) -> ColumnElement[bool]:
    """A column that says whether anything in any partition was due by `before_us` and has not been sent.

    Each part reads at most one index entry. The ORDER BY keeps PostgreSQL from scanning a table instead.
    """

    def uncommitted(table: Table) -> Query:
        ranks: Any = literal_column(f"({','.join(f'{rank:d}' for rank in RANKS)})")
        query = using(select(table.c.next_check_us), table, "look").where(
            table.c.rank.bool_op("IN")(ranks),
            table.c.namespace == namespace,
            table.c.next_check_us <= before_us,
        )
        return query.order_by(table.c.rank, table.c.namespace, table.c.next_check_us)

    unsent = _sending(runs.c.due_us, namespace).where(runs.c.due_us <= before_us).order_by(runs.c.due_us)
    parts = (uncommitted(schedules), uncommitted(runs), unsent)
    return func.coalesce(*(part.limit(1).scalar_subquery() for part in parts)).is_not(None)


def resend_committed(
    connection: Connection, database: Database, some: Collection[int], grace_us: int, now_us: int
) -> None:
    """Make the runs that a failed node committed in these partitions due at their own time again.

    A committed run is otherwise left to its node for `grace_us` more. None is committed over a second ahead,
    so one that is due sooner than that may have had its grace taken off already, and is left alone.
    """
    has_grace = runs.c.next_check_us > now_us + SECOND_US
    found = _sending(runs.c.id, database.namespace).where(runs.c.partition.in_(sorted(some)), has_grace)
    own_time_us = runs.c.next_check_us - grace_us
    resend = using(update(runs), runs).values(
        next_check_us=case((own_time_us < runs.c.due_us, runs.c.due_us), else_=own_time_us)
    )
    for ids in chunks(sorted(connection.scalars(found))):
        connection.execute(resend.where(runs.c.id.in_(ids), runs.c.state == "sending", has_grace))


def _sending(column: Any, namespace: Any) -> Query:
    return using(select(column), runs, "state").where(
        runs.c.state == "sending", runs.c.namespace == namespace
    )
