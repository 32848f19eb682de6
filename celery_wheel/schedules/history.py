"""Reads a schedule's latest runs, and keeps a few in brief as they are pruned. No run's end writes anything here."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import Connection, select

from celery_wheel.base.ids import partition_of
from celery_wheel.db.bulk import update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import using
from celery_wheel.schedules.rules.history import (
    MOST_TIMED,
    BriefRun,
    ScheduleHistory,
    history_of,
    kept_with,
    read_kept,
)
from celery_wheel.store.schema import kept_runs, runs, schedules

# How many of the latest runs are read, and among how many a success is sought if those have none.
_FIRST_READ, _MOST_READ = 100, 10_000
_BRIEF = runs.c[BriefRun._fields]


def read(connection: Connection, database: Database, name: str) -> ScheduleHistory:
    """Read the history of one schedule, along a bounded stretch of its runs."""
    query = using(select(*_BRIEF), runs, "schedule").where(database.rows_of(runs), runs.c.schedule == name)
    query = query.order_by(runs.c.due_us.desc())
    present = list(connection.execute(query.limit(_FIRST_READ)))
    if len(present) == _FIRST_READ and not any(run.state == "succeeded" for run in present):
        more = query.limit(_MOST_READ).subquery()
        successes = select(more).where(more.c.state == "succeeded").order_by(more.c.due_us.desc())
        present += connection.execute(successes.limit(MOST_TIMED))
    # After the runs, so that one which is pruned meanwhile is in one of the two.
    kept = select(kept_runs.c.runs).where(database.rows_of(kept_runs), kept_runs.c.schedule == name)
    return history_of(map(BriefRun._make, present), read_kept(connection.scalar(kept)))


def keep(connection: Connection, database: Database, ids: Sequence[str]) -> None:
    """Keep what their schedules should remember of runs that this transaction is about to prune."""
    query = using(select(runs.c.schedule, *_BRIEF), runs)
    pruned = defaultdict[str, list[BriefRun]](list)
    for name, *fields in connection.execute(query.where(runs.c.id.in_(ids))):
        if name is not None:
            pruned[name].append(BriefRun._make(fields))
    if not pruned:
        return
    # A schedule that has been deleted keeps nothing.
    is_its = database.rows_of(kept_runs) & (kept_runs.c.schedule == schedules.c.name)
    query = using(
        select(schedules.c.name, select(kept_runs.c.runs).where(is_its).scalar_subquery()), schedules
    )
    found = connection.execute(query.where(database.rows_of(schedules), schedules.c.name.in_(sorted(pruned))))
    changed = [
        {"schedule": name, "partition": partition_of(name), "runs": after}
        for name, before in found.all()
        if (after := kept_with(before, pruned[name])) != before
    ]
    update_rows(connection, kept_runs, changed, namespace=database.namespace)
