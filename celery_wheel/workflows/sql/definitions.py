"""The definitions of workflows, of which every database has a copy."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from celery_wheel.db.bulk import insert_rows, update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.runs.rules.record import task_of_workflow
from celery_wheel.store.schema import schedules, workflows
from celery_wheel.workflows.rules.graphs import WorkflowDraft


class StoredWorkflow(NamedTuple):
    name: str
    version: int
    graph: str
    group: str | None
    changed_us: int


_ALL = select(*(workflows.c[name] for name in StoredWorkflow._fields)).order_by(workflows.c.name)


def load(
    connection: Connection, database: Database, names: Collection[str] | None = None, lock: bool = False
) -> dict[str, StoredWorkflow]:
    query = (_ALL.with_for_update() if lock else _ALL).where(database.holds(workflows))
    queries = [query.where(workflows.c.name.in_(some)) for some in chunks(sorted(names or ()))]
    return {
        row.name: StoredWorkflow(*row)
        for one in ([query] if names is None else queries)
        for row in connection.execute(one)
    }


def revised(old: StoredWorkflow | None, draft: WorkflowDraft, now_us: int) -> StoredWorkflow:
    """Only a change to the graph makes a new version."""
    if old is None or old.graph != draft.graph:
        return StoredWorkflow(draft.name, old.version + 1 if old else 1, draft.graph, draft.group, now_us)
    return old._replace(group=draft.group)


def save(connection: Connection, database: Database, drafts: Sequence[WorkflowDraft], now_us: int) -> None:
    # Inserting first leaves a row to lock, also when two callers define a new name at once.
    firsts = [revised(None, draft, now_us) for draft in sorted(drafts)]
    insert_rows(connection, workflows, firsts, namespace=database.namespace)
    found = load(connection, database, [draft.name for draft in drafts], lock=True)
    new = [revised(found.get(draft.name), draft, now_us) for draft in drafts]
    changed = [one for one in new if one != found.get(one.name)]
    update_rows(connection, workflows, changed, namespace=database.namespace)


def remove(connection: Connection, database: Database, name: str) -> None:
    connection.execute(delete(workflows).where(database.holds(workflows), workflows.c.name == name))


def schedule_of(connection: Connection, database: Database, name: str) -> str | None:
    """One of this database's schedules that may yet start the workflow."""
    query = select(schedules.c.name).where(
        database.holds(schedules),
        schedules.c.task == task_of_workflow(name),
        schedules.c.state.not_in(("retired", "finished")),
    )
    return connection.scalars(query.limit(1)).first()
