"""Finds and erases what a group has in one database. Each function does a bounded amount of work."""

from collections.abc import Sequence

from sqlalchemy import Connection, Table, delete, func, select, update

from celery_wheel.base.instants import HELD_US
from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, chunks, using
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import FINISHED
from celery_wheel.runs.sql import rows, sweeping
from celery_wheel.runs.sql.endings import Ended
from celery_wheel.store.schema import groups, incidents, runs, schedules, workflow_runs
from celery_wheel.workflows.sql import lifecycle
from celery_wheel.workflows.sql.advancing import Advancer

# Finding the runs that lack their group reads all those of their schedules, so many are found at once.
MOST_UNGROUPED = 50_000


def count_schedules(connection: Connection, database: Database, group: str) -> list[int]:
    return list(connection.scalars(_in_group(select(func.count()), database, schedules, group)))


def some_keys(connection: Connection, database: Database, table: Table, group: str, limit: int) -> list[str]:
    """Return the names of some of a group's schedules, or the ids of some of its runs or workflow runs."""
    key = table.c.name if table is schedules else table.c.id
    return list(connection.scalars(_in_group(select(key), database, table, group).limit(limit)))


def ungrouped_runs(connection: Connection, database: Database, names: Sequence[str]) -> list[str]:
    """Find runs of these schedules that are in no group, as those made by the first release are."""
    query = using(select(runs.c.id), runs, "schedule").where(
        database.rows_of(runs), runs.c.schedule.in_(names), runs.c.group.is_(None)
    )
    return list(connection.scalars(query.limit(MOST_UNGROUPED)))


def put_in_group(connection: Connection, ids: Sequence[str], group: str) -> None:
    """Give a group to those of these runs that have none, and to the workflow runs that they started."""
    for table in (runs, workflow_runs):
        for some in chunks(sorted(ids)):
            ungrouped = using(update(table), table).where(table.c.id.in_(some), table.c.group.is_(None))
            connection.execute(ungrouped.values(group=group))


def erase_workflow_runs(
    connection: Connection, database: Database, ids: Sequence[str], group: str, why: str
) -> list[Ended]:
    """Cancel and delete workflow runs, in a transaction. Their steps are left in the group, for `erase_runs`."""
    advancer = Advancer(connection, database, now_us := database.clock.now_us())
    advancer.lock_with_steps(ids)
    for flow in list(advancer.flows.values()):
        if flow.state == "running":
            advancer.cancel(flow, why)
    ended = lifecycle.end(connection, database, advancer.write(), now_us)
    steps = [id for flow in advancer.flows.values() for id in flow.all_run_ids()]
    put_in_group(connection, steps, group)
    connection.execute(delete(workflow_runs).where(workflow_runs.c.id.in_(ids)))
    return ended


def erase_runs(connection: Connection, database: Database, ids: Sequence[str], group: str) -> int:
    """Delete those of these runs that have finished, in a transaction, and return how many.

    A worker drops a message whose run is gone. But it stops a task only on reading that its run is cancelled, so a
    run whose task may still be executing leaves a row that says so. That has no arguments and is in no group.
    """
    locked = rows.read(connection, database, ids, lock=True).values()
    finished = [run for run in locked if run.state in FINISHED and run.group == group]
    sweeping.prune(connection, database, [run.id for run in finished], HELD_US)
    stopping = [_bare(run) for run in finished if run.stopping_until_us is not None and run.worker]
    insert_rows(connection, runs, stopping, namespace=database.namespace)
    return len(finished)


def erase_incidents(connection: Connection, database: Database, names: Sequence[str]) -> None:
    """Delete the record of what has gone wrong with these schedules in the last day."""
    query = select(incidents.c.id).where(database.rows_of(incidents), incidents.c.schedule.in_(names))
    for some in chunks(connection.scalars(query).all(), 500):
        connection.execute(delete(incidents).where(incidents.c.id.in_(some)))


def forget_name(connection: Connection, database: Database, group: str) -> None:
    """Delete the row by which syncs of the group take turns."""
    connection.execute(delete(groups).where(database.rows_of(groups), groups.c.name == group))


def _bare(run: RunRecord) -> RunRecord:
    return RunRecord(
        *(run.id, run.partition, run.rank, run.attempt, run.due_us),
        task=run.task,
        state=run.state,
        worker=run.worker,
        created_us=run.created_us,
        started_us=run.started_us,
        finished_us=run.finished_us,
        stopping_until_us=run.stopping_until_us,
    )


def _in_group(query: Query, database: Database, table: Table, group: str) -> Query:
    return using(query.select_from(table), table, "group").where(
        database.rows_of(table), table.c.group == group
    )
