"""Work that should have been sent by now, which is the first sign that its node has stopped."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, case, func, or_, select, update

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.priority import RANKS
from celery_wheel.cluster.rules.takeover import ALERT_LASTS_US
from celery_wheel.db.database import Database
from celery_wheel.db.due import as_literals
from celery_wheel.db.queries import Query, chunks, using
from celery_wheel.store.schema import nodes, runs, schedules

# A healthy node has sent and recorded its work this long after the due time.
OVERDUE_AFTER_US = 250_000
_ALERT_US = ALERT_LASTS_US - OVERDUE_AFTER_US


def any_overdue(namespace: Any, before_us: Any) -> ColumnElement[bool]:
    """Return a column that says whether work is overdue, or another node has just raised an alert.

    Work can be overdue for moments that this node's probes miss. The alert makes sure that it hears of them.
    """
    alerts = select(nodes.c.seen_us).where(
        nodes.c.namespace == namespace,
        nodes.c.seen_us.between(before_us - _ALERT_US, before_us + SECOND_US),
        nodes.c.report.like('%"alert":true%'),
    )
    return or_(any_unsent(namespace, before_us), alerts.exists())


def any_unsent(namespace: Any, before_us: Any) -> ColumnElement[bool]:
    """Return a column that says whether anything in any partition was due by `before_us` and is unsent.

    Each part reads at most one index entry. The ORDER BY keeps PostgreSQL from scanning a table instead.
    Each selects a column outside its index, for the reason given in `db.due.range_stop`.
    """

    def uncommitted(table: Table) -> Query:
        query = using(select(table.c.created_us), table, "look").where(
            table.c.rank.bool_op("IN")(as_literals(RANKS)),
            table.c.namespace == namespace,
            table.c.next_check_us <= before_us,
        )
        return query.order_by(table.c.rank, table.c.namespace, table.c.next_check_us)

    unsent = _sending(runs.c.created_us, namespace).where(runs.c.due_us <= before_us).order_by(runs.c.due_us)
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
    for ids in chunks(sorted(connection.scalars(found.with_for_update(skip_locked=True)))):
        connection.execute(resend.where(runs.c.id.in_(ids)))


def _sending(column: Any, namespace: Any) -> Query:
    return using(select(column), runs, "state").where(
        runs.c.state == "sending", runs.c.namespace == namespace
    )
