"""`wheel.workflows`: graphs of tasks, and their runs."""

import builtins
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection

from celery_wheel.base.errors import ConflictError, NotFoundError, suggest
from celery_wheel.base.ids import partition_of_run
from celery_wheel.base.page import Page, bad_cursor, check_limit
from celery_wheel.base.text import check_name
from celery_wheel.context import Context
from celery_wheel.db.breaker import fail_fast
from celery_wheel.db.database import Database
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.rules.search import Position, position_of, search_of
from celery_wheel.runs.run import Run
from celery_wheel.runs.sql import endings, history, paging
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.keywords import check_group
from celery_wheel.store import schema
from celery_wheel.workflows.applying import WorkflowChanges, WorkflowSync, refuse_if_in_this_code
from celery_wheel.workflows.drafting import draft_workflow, require_url
from celery_wheel.workflows.rules.calls import step_run_id
from celery_wheel.workflows.rules.keywords import Steps
from celery_wheel.workflows.rules.progress import WORKFLOW_STATES, Flow, WorkflowState
from celery_wheel.workflows.rules.results import Shape
from celery_wheel.workflows.signalling import Signaller
from celery_wheel.workflows.sql import definitions, lifecycle, workflow_runs
from celery_wheel.workflows.sql.advancing import Advancer
from celery_wheel.workflows.starting import Starter, partition_of_key
from celery_wheel.workflows.steps import no_run, no_run_with_key, read_results
from celery_wheel.workflows.workflow import StepRun, Workflow, WorkflowRun


class Workflows:
    """Defines workflows and manages their runs.

    Every method raises `NotFoundError` for a name or an id that is not stored.
    """

    def __init__(self, context: Context) -> None:
        require_url(context)
        self._context = context
        self._starter = Starter(context)

    def put(self, name: str, steps: Steps, *, group: str | None = None) -> Workflow:
        """Create a workflow or give it a new version. An identical put changes nothing."""
        draft = draft_workflow(
            Drafter(self._context), name, steps, None if group is None else check_group(group)
        )
        changes = WorkflowChanges(self._context, [draft])
        self._context.store.now_us()
        self._context.store.transact(self._context.store.databases, changes.apply)
        return changes.stored[name]

    def get(self, name: str) -> Workflow:
        """Return the present version of a workflow."""
        database = self._context.store.of_name(check_name(name))
        return Workflow.from_row(database.call(definitions.get, name))

    def list(self) -> builtins.list[Workflow]:
        """Return every workflow, in the order of their names."""
        database = self._context.store.databases[0]
        found = database.call(definitions.load)
        return [Workflow.from_row(one) for one in found.values()]

    def delete(self, name: str) -> None:
        """Delete a workflow, whose runs go on. It is refused while a schedule or a step starts the workflow."""
        refuse_if_in_this_code(self._context, self.get(name).name)
        self._context.store.transact(
            self._context.store.databases,
            lambda sql, database: WorkflowSync(sql, database).delete_named(name),
        )

    def start(
        self,
        name: str,
        kwargs: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        group: str | None = None,
    ) -> WorkflowRun:
        """Start a run. If one in the history has this workflow and `key`, it is returned with `began` False.

        The run and its steps are in `group`, or by default in the workflow's own.
        """
        with fail_fast():
            return self._starter.start(name, kwargs, key, group)

    def find(self, name: str, key: str) -> WorkflowRun | None:
        """Return the run of a workflow that has this key, or None. It starts nothing."""
        database = self._context.store.of_partition(partition_of_key(name, key))
        with database.connect() as connection:
            row = workflow_runs.by_key(connection, database, name, key)
            return None if row is None else workflow_runs.with_steps(connection, database, [row])[0]

    def signal(self, id: str, event: str, data: Any = None, *, connection: Any = None) -> bool:
        """Give a run an event, and end the steps that wait for it with `data` as their result.

        One that comes early is kept. Returns False, and changes nothing, if the run has had this event already.
        With `connection`, or inside Django's `atomic()`, it takes effect when that transaction commits.
        """
        with fail_fast():
            return self._context.shared(Signaller).signal(self._database_of(id), id, event, data, connection)

    def get_run(self, id: str) -> WorkflowRun:
        """Return a run and its steps as they stand now."""
        database = self._database_of(id)
        with database.connect() as connection:
            if (row := workflow_runs.by_id(connection, database, id)) is None:
                raise no_run(id)
            return workflow_runs.with_steps(connection, database, [row])[0]

    def list_runs(
        self,
        workflow: str | None = None,
        *,
        group: str | None = None,
        state: WorkflowState | Sequence[WorkflowState] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> Page[WorkflowRun]:
        """Return one page of runs by creation time, the latest first. `since` and `until` are inclusive."""
        search = search_of(state, WORKFLOW_STATES, since, until, group=group, workflow=workflow)
        search = search._replace(after=position_of(after))
        most = check_limit(limit) + 1

        def read(connection: Connection, database: Database) -> builtins.list[WorkflowRun]:
            rows = paging.page(connection, database, schema.workflow_runs, search, most)
            return workflow_runs.with_steps(connection, database, rows)

        found = sorted(
            self._context.store.gather(read), key=lambda run: (run.created_at, run.id), reverse=True
        )
        return Page.of(found, limit, lambda run: Position.text_of(run.created_at, run.id))

    def cancel(self, id: str, *, key: str | None = None) -> WorkflowRun:
        """Cancel a run by its id, or by its workflow's name and its `key`.

        Only steps with `when="always"` go on. Others that are running are stopped, where the pool allows.
        """
        if key is not None:
            if (found := self.find(id, key)) is None:
                raise no_run_with_key(id, key)
            id = found.id

        def cancel(advance: Advancer, flow: Flow) -> None:
            if flow.state in ("succeeded", "failed"):
                raise ConflictError(f"Workflow run {id} has {flow.state}, so it cannot be cancelled.")
            if flow.state == "running":
                advance.cancel(flow, "It was cancelled.")

        return self._change(id, cancel)

    def resume(self, id: str) -> WorkflowRun:
        """Send the steps and shards that failed or were cancelled again, and go on from there."""

        def resume(advance: Advancer, flow: Flow) -> None:
            is_stopped = flow.state in ("failed", "cancelled")
            counted = (one for one in flow.tallies.values() if not one.is_withdrawn)
            if not is_stopped and not any(one.failed or one.cancelled for one in counted):
                raise ConflictError(
                    f"No step of workflow run {id} has failed, so there is nothing to resume."
                )
            if step := flow.cleaning_up():
                raise ConflictError(
                    f"Step {step!r} of workflow run {id} is still cleaning up. Resume the run when that has ended."
                )
            advance.resume(flow)

        return self._change(id, resume)

    def step_runs(self, id: str, step: str, *, after: str | None = None, limit: int = 100) -> Page[Run]:
        """Return the run of a step, or one page of those of its shards or elements, in their order."""
        if after is not None and not (str(after).isdecimal() and len(str(after)) < 10):
            raise bad_cursor(after)
        shards, database = self._step(id, step).shards, self._database_of(id)
        numbers = range(0 if after is None else int(after) + 1, shards or 0)[: check_limit(limit) + 1]
        ids = [step_run_id(id, step, shard) for shard in ((None,) if shards is None else numbers)]
        rows = database.call(history.by_id, ids)
        rows.sort(key=lambda row: row.shard or 0)
        return Page.of([Run.from_row(row, self._context) for row in rows], limit, lambda run: str(run.shard))

    def result(self, id: str, step: str) -> Any:
        """Return what a step returned, or for one with shards or a map the list of what each run did."""
        if (found := self._step(id, step)).state != "succeeded":
            raise ConflictError(
                f"Step {step!r} of workflow run {id} has no result: its state is {found.state}."
            )
        if found.error:
            raise ConflictError(f"Step {step!r} of workflow run {id} has no result. {found.error}")
        return read_results(self._context, id, {step: Shape(found.shards, found.workflow is not None)})[step]

    def _step(self, id: str, step: str) -> StepRun:
        if check_name(step, "step") not in (steps := self.get_run(id).steps):
            raise NotFoundError(f"Workflow run {id} has no step {step!r}.{suggest(step, steps)}")
        return steps[step]

    def _change(self, id: str, change: Callable[[Advancer, Flow], None]) -> WorkflowRun:
        database = self._database_of(id)
        now_us = database.now_us()

        def held(connection: Connection) -> builtins.list[endings.Ended]:
            advance = Advancer(connection, database, now_us)
            advance.lock_with_steps([id])
            if id not in advance.flows:
                raise no_run(id)
            change(advance, advance.flows[id])
            return lifecycle.end(connection, database, advance.write(), now_us)

        announce(database.transact(held))
        return self.get_run(id)

    def _database_of(self, id: str) -> Database:
        if (partition := partition_of_run(check_name(id, "id"))) is None:
            raise no_run(id)
        return self._context.store.of_partition(partition)
