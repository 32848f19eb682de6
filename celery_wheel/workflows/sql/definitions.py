"""The definitions of workflows, of which every database has a copy."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, select, update

from celery_wheel.base.errors import NotFoundError, suggest
from celery_wheel.db.bulk import insert_rows, update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks, using
from celery_wheel.runs.rules.record import task_of_workflow
from celery_wheel.schedules.rules.definition import CODE_GROUP
from celery_wheel.store.schema import schedules, workflows
from celery_wheel.workflows.rules.graphs import WorkflowDraft


class StoredWorkflow(NamedTuple):
    """A row of the workflows table."""

    name: str
    version: int
    graph: str
    group: str | None
    changed_us: int


_ALL = select(*(workflows.c[name] for name in StoredWorkflow._fields)).order_by(workflows.c.name)


def load(
    connection: Connection, database: Database, names: Collection[str] | None = None, lock: bool = False
) -> dict[str, StoredWorkflow]:
    """Read workflows by name, or all of them."""
    query = (_ALL.with_for_update() if lock else _ALL).where(database.rows_of(workflows))
    queries = [query.where(workflows.c.name.in_(some)) for some in chunks(sorted(names or ()))]
    return {
        row.name: StoredWorkflow(*row)
        for one in ([query] if names is None else queries)
        for row in connection.execute(one)
    }


def get(connection: Connection, database: Database, name: str) -> StoredWorkflow:
    """Read one workflow. Raises `NotFoundError` if there is none of that name."""
    if found := load(connection, database, [name]):
        return found[name]
    raise NotFoundError(f"There is no workflow {name!r}.{suggest(name, load(connection, database))}")


def revised(old: StoredWorkflow | None, draft: WorkflowDraft, now_us: int) -> StoredWorkflow:
    """Return what a draft makes of a workflow. Only a change to the graph makes a new version."""
    if old is None or old.graph != draft.graph:
        return StoredWorkflow(draft.name, old.version + 1 if old else 1, draft.graph, draft.group, now_us)
    return old if old.group == draft.group else old._replace(group=draft.group)


def save(connection: Connection, database: Database, drafts: Sequence[WorkflowDraft], now_us: int) -> None:
    # Inserting first leaves a row to lock, also when two callers define a new name at once.
    firsts = [revised(None, draft, now_us) for draft in sorted(drafts)]
    insert_rows(connection, workflows, firsts, namespace=database.namespace)
    found = load(connection, database, [draft.name for draft in drafts], lock=True)
    new = [revised(found.get(draft.name), draft, now_us) for draft in drafts]
    changed = [one for one in new if one != found.get(one.name)]
    update_rows(connection, workflows, changed, namespace=database.namespace)


def save_from_code(
    connection: Connection, database: Database, drafts: Sequence[WorkflowDraft], now_us: int
) -> None:
    """Store a deploy's workflows. One that has left the code stays, and can from now on be edited or deleted."""
    save(connection, database, drafts, now_us)
    if gone := set(names_in(connection, database, CODE_GROUP)) - {draft.name for draft in drafts}:
        named = update(workflows).where(database.rows_of(workflows), workflows.c.name.in_(gone))
        connection.execute(named.values(group=None))


def graphs(connection: Connection, database: Database) -> dict[str, str]:
    """Read the graph of every workflow."""
    return {name: one.graph for name, one in load(connection, database).items()}


def names_in(connection: Connection, database: Database, group: str) -> list[str]:
    query = select(workflows.c.name).where(database.rows_of(workflows), workflows.c.group == group)
    return list(connection.scalars(query))


def remove(connection: Connection, database: Database, name: str) -> None:
    connection.execute(delete(workflows).where(database.rows_of(workflows), workflows.c.name == name))


def starters(connection: Connection, database: Database, name: str, outside: str | None = None) -> list[str]:
    """Name a schedule that may yet start the workflow, if there is one. Those of the group `outside` do not count."""
    query = using(select(schedules.c.name), schedules, "task").where(
        database.rows_of(schedules),
        schedules.c.task == task_of_workflow(name),
        schedules.c.state.not_in(("retired", "finished")),
    )
    if outside is not None:
        query = query.where(schedules.c.group.is_distinct_from(outside))
    return list(connection.scalars(query.limit(1)))
