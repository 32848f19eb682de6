"""`wheel.groups`: all that one tenant has in the store."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from sqlalchemy import Connection, Table

from celery_wheel.base.errors import ConflictError
from celery_wheel.base.text import check_name
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.groups import sql
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.api import Runs
from celery_wheel.runs.rules.search import search_of
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.sql import paging
from celery_wheel.runs.sql.transactions import refuse_in_open_transaction
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.applying import ScheduleSync
from celery_wheel.schedules.rules.keywords import check_group
from celery_wheel.store import schema
from celery_wheel.workflows.applying import WorkflowChanges
from celery_wheel.workflows.rules.progress import WORKFLOW_STATES
from celery_wheel.workflows.sql import definitions

# How many rows of each table one transaction erases. A workflow run may have thousands of shards.
_AT_ONCE = {schema.schedules: 500, schema.runs: 1000, schema.workflow_runs: 50}


@dataclass(frozen=True)
class Group:
    """What a group had in the store when it was counted. Runs and workflow runs are counted by state."""

    name: str
    schedules: int
    workflows: int
    runs: dict[RunState, int]
    workflow_runs: dict[str, int]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass
class GroupDeletion:
    """How much `groups.delete` has removed."""

    schedules: int = 0
    workflows: int = 0
    runs: int = 0
    workflow_runs: int = 0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


class Groups:
    """Counts and erases groups. A group needs no creating: it is there for as long as something is in it."""

    def __init__(self, context: Context, runs: Runs) -> None:
        self._context, self._runs = context, runs

    def get(self, name: str) -> Group:
        """Count what a group has. One that was never used has nothing."""
        store = self._context.store
        search = search_of(None, WORKFLOW_STATES, None, None, group=check_name(name, "group"))
        flows = paging.count(store, schema.workflow_runs, search)
        count = sum(store.gather(sql.count_schedules, group=name))
        return Group(name, count, len(self._workflows_in(name)), self._runs.count(group=name), dict(flows))

    def delete(self, name: str) -> GroupDeletion:
        """Delete a group's schedules and workflows, cancel its unfinished work, and erase its runs.

        It works in short transactions. If it is interrupted, call it again. It changes nothing, and raises
        `ConflictError`, while a schedule or workflow outside the group starts one of its workflows.
        """
        store, done = self._context.store, GroupDeletion()
        check_group(name)
        refuse_in_open_transaction(store, "The deletion of a group")
        store.now_us()
        workflows = self._workflows_in(name)
        for workflow in workflows:
            for other in store.gather(definitions.starters, workflow, outside=name):
                raise ConflictError(
                    f"The group's workflow {workflow!r} is started by the schedule {other!r}, which is not in "
                    "the group. Delete that first."
                )
        if workflows:
            # This raises if another workflow has one of them as a step.
            store.transact(
                store.databases[:1], WorkflowChanges(self._context, prune=name, dry_run=True).apply
            )
        # First all that could send something, since erasing a long history takes a while.
        done.schedules = sum(self._delete_schedules(database, name) for database in store.databases)
        if workflows:
            store.transact(store.databases, WorkflowChanges(self._context, prune=name).apply)
            done.workflows = len(workflows)
        self._runs.cancel_all(group=name, force=True)
        for database in store.databases:
            done.workflow_runs += self._erase_workflow_runs(database, name)
            done.runs += self._erase_runs(database, name)
            database.call(sql.forget_name, group=name)
        return done

    def _workflows_in(self, group: str) -> list[str]:
        database = self._context.store.databases[0]
        return database.call(definitions.names_in, group=group)

    def _delete_schedules(self, database: Database, group: str) -> int:
        def delete(connection: Connection, names: list[str]) -> int:
            locked = [one for one in schedules.lock(connection, database, names) if one.group == group]
            ScheduleSync(connection, database).delete(locked)
            sql.erase_incidents(connection, database, [one.name for one in locked])
            return len(locked)

        count = 0
        for names in _batches(database, schema.schedules, group):
            # Beforehand, since only the schedules tell whose these runs are.
            _group_runs_of(database, names, group)
            count += database.transact(partial(delete, names=names))
        return count

    def _erase_workflow_runs(self, database: Database, group: str) -> int:
        erase = partial(sql.erase_workflow_runs, database=database, group=group, why="Its group was deleted.")
        count = 0
        for ids in _batches(database, schema.workflow_runs, group):
            announce(database.transact(partial(erase, ids=ids)))
            count += len(ids)
        return count

    def _erase_runs(self, database: Database, group: str) -> int:
        count = 0
        for ids in _batches(database, schema.runs, group):
            erase = partial(sql.erase_runs, database=database, ids=ids, group=group)
            count += (erased := database.transact(erase))
            if erased < len(ids):
                # These were added or replayed after the others had been cancelled.
                self._runs.cancel_all(group=group, force=True)
                count += database.transact(erase)
        return count


def _batches(database: Database, table: Table, group: str) -> Iterator[list[str]]:
    """Yield keys for the caller to delete. It ends at a short batch, so a busy producer cannot keep it going."""
    limit = _AT_ONCE[table]
    while keys := database.call(sql.some_keys, table=table, group=group, limit=limit):
        yield keys
        if len(keys) < limit:
            return


def _group_runs_of(database: Database, names: list[str], group: str) -> None:
    """Put the runs of these schedules in their group, where they are in none."""
    while ids := database.call(sql.ungrouped_runs, names=names):
        for some in chunks(ids):
            database.transact(partial(sql.put_in_group, ids=some, group=group))
        if len(ids) < sql.MOST_UNGROUPED:
            return
