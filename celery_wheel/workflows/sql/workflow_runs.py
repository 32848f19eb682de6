"""Reads workflow runs as users see them, and prunes old ones."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, delete, select, update

from celery_wheel.cluster.sql import workers
from celery_wheel.db.database import Database
from celery_wheel.db.queries import CHUNK, chunks, using
from celery_wheel.runs.sql import rows
from celery_wheel.store.schema import runs, workflow_runs
from celery_wheel.workflows.sql import flows
from celery_wheel.workflows.workflow import WorkflowRun, first_run_ids

_PRUNED_AT_ONCE = 200


def by_id(connection: Connection, database: Database, id: str) -> Row[Any] | None:
    query = select(workflow_runs).where(database.rows_of(workflow_runs), workflow_runs.c.id == id)
    return connection.execute(query).first()


def by_key(connection: Connection, database: Database, workflow: str, key: str) -> Row[Any] | None:
    query = using(select(workflow_runs), workflow_runs, "key").where(database.rows_of(workflow_runs))
    query = query.where(workflow_runs.c.key == key, workflow_runs.c.workflow == workflow)
    return connection.execute(query).first()


def with_steps(connection: Connection, database: Database, found: Sequence[Row[Any]]) -> list[WorkflowRun]:
    """Return workflow runs as users see them, which takes reading the first run of each step."""
    first_runs = rows.read(connection, database, [id for row in found for id in first_run_ids(row)])
    unstopped = set[str]()
    if stopping := [run for run in first_runs.values() if run.stopping_until_us is not None]:
        live = workers.live(connection, database, database.clock.now_us())
        unable = {worker.id for worker in live if not worker.status.can_stop}
        unstopped = {run.id for run in stopping if run.worker in unable}
    return [WorkflowRun.from_row(row, first_runs, unstopped) for row in found]


def prune(connection: Connection, database: Database, states: Sequence[str], before_us: int) -> bool:
    """Delete one batch of workflow runs with their steps, in a transaction. Returns whether there may be more."""
    columns = workflow_runs.c
    query = using(select(columns.id), workflow_runs, "state").where(database.rows_of(workflow_runs))
    is_old = columns.finished_us < before_us
    # One that is a step of another stays for as long as that does, which may read its results or resume it.
    query = query.where(
        columns.state.in_(states), columns.created_us < before_us, is_old, columns.parent.is_(None)
    )
    if not (old := list(connection.scalars(query.limit(_PRUNED_AT_ONCE)))):
        return False
    pruned, its_runs, children = list[str](), list[str](), list[str]()
    for flow in flows.read(connection, database, old, lock=True).values():
        if len(its_runs) < CHUNK and flow.finished_us is not None and flow.finished_us < before_us:
            pruned.append(flow.id)
            its_runs += flow.all_run_ids()
            children += flow.run_ids(flow.graph[name] for name in flow.tallies if flow.graph[name].workflow)
    for some in chunks(its_runs, 500):
        connection.execute(delete(runs).where(runs.c.id.in_(some)))
    for some in chunks(children, 500):
        connection.execute(update(workflow_runs).where(columns.id.in_(some)).values(parent=None))
    connection.execute(delete(workflow_runs).where(columns.id.in_(pruned)))
    return len(old) == _PRUNED_AT_ONCE or len(pruned) < len(old) or bool(children)
