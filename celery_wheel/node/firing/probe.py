"""The one statement that an idle node repeats. It finds what is coming, and keeps the node's clock true."""

from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import Connection, Dialect, Table, bindparam, func, literal_column, select, true

from celery_wheel.cluster.sql.overdue import OVERDUE_AFTER_US, any_overdue
from celery_wheel.db.database import Database
from celery_wheel.db.due import Scope, due_in
from celery_wheel.db.functions import DatabaseNow
from celery_wheel.db.queries import Query, together
from celery_wheel.holds import sql as holds
from celery_wheel.node.firing.bursts.preparer import Reserved
from celery_wheel.store.schema import runs, schedules

# The probe counts no further, so that a backlog does not slow it.
MOST_COUNTED = 4000


class Outlook(NamedTuple):
    """How many rows of a table are coming, and the time of the first that was counted."""

    rows: int
    first_us: int | None


class Findings(NamedTuple):
    """What one probe has found."""

    outlooks: dict[Table, Outlook]
    # Something in any node's partitions should have been sent by now.
    is_overdue: bool
    # When the first hold ends or has ended, which may be never. None if there is no hold.
    holds_end_us: int | None


def probe(
    connection: Connection, database: Database, scope: Scope, until_us: int, reserved: Reserved | None = None
) -> Findings:
    """Count what is due by a time. It looks around reserved schedules, which are slow to read as they commit."""
    asked_us, overdue_us = database.clock.local_us(), database.clock.now_us() - OVERDUE_AFTER_US
    urgent_ranks, free_us = (
        (min(reserved.rank, scope.ranks), reserved.from_us - 1) if reserved else (0, until_us)
    )
    text = _statement(connection.dialect, database.namespace, scope, urgent_ranks)
    found = connection.exec_driver_sql(
        text.format(until_us=until_us, free_us=free_us, overdue_us=overdue_us)
    ).one()
    now_us, is_overdue, holds_end_us, schedules_count, first_schedule_us, runs_count, first_run_us = found
    database.observe_clock(now_us, asked_us)
    outlooks = {
        schedules: Outlook(schedules_count, first_schedule_us),
        runs: Outlook(runs_count, first_run_us),
    }
    return Findings(outlooks, bool(is_overdue), holds_end_us)


@lru_cache(maxsize=64)
def _statement(dialect: Dialect, namespace: str, scope: Scope, urgent_ranks: int) -> str:
    """Return it as text, since binding values at each call would be a fifth of its cost."""
    free = _coming(schedules, scope, "free_us")
    if urgent_ranks:
        free = together([free, _coming(schedules, scope._replace(ranks=urgent_ranks), "until_us")])
    first, second = (
        select(func.count(), func.min(some.c.next_check_us)).subquery()
        for some in (free.subquery(), _coming(runs, scope, "until_us").subquery())
    )
    is_overdue = any_overdue(bindparam("namespace"), literal_column("{overdue_us:d}"))
    query = select(
        DatabaseNow(), is_overdue, holds.first_end(bindparam("namespace")), first, second
    ).select_from(first.join(second, true()))
    return str(
        query.params(namespace=namespace).compile(dialect=dialect, compile_kwargs={"literal_binds": True})
    )


def _coming(table: Table, scope: Scope, until: str) -> Query:
    """Select the times of the rows that are due by the placeholder of this name."""
    return due_in(table, scope, table.c.next_check_us, until=literal_column(f"{{{until}:d}}")).limit(
        MOST_COUNTED
    )
