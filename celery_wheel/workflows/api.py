"""`wheel.workflows`: graphs of tasks, and their runs."""

import builtins
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from sqlalchemy import Connection, Row

from celery_wheel.base.errors import ConflictError, InvalidError, NotFoundError, suggest
from celery_wheel.base.ids import PARTITIONS, partition_of, partition_of_run, run_id
from celery_wheel.base.instants import optional_us
from celery_wheel.base.page import Page, check_limit
from celery_wheel.base.text import check_name
from celery_wheel.context import Context
from celery_wheel.db.breaker import fail_fast
from celery_wheel.db.database import Database
from celery_wheel.runs.announcing import announce
from celery_wheel.runs.rules.search import Position, Search, position_of, states_of
from celery_wheel.runs.run import Run
from celery_wheel.runs.sql import endings, history, keys, paging
from celery_wheel.runs.sql.transactions import Transaction
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.definition import CODE_GROUP, Call, to_json
from celery_wheel.schedules.rules.keywords import check_group
from celery_wheel.store import schema
from celery_wheel.workflows.applying import WorkflowChanges, delete_workflow, refuse_if_in_code
from celery_wheel.workflows.drafting import draft_workflow, require_url
from celery_wheel.workflows.rules.graphs import read_graph
from celery_wheel.workflows.rules.keywords import Steps
from celery_wheel.workflows.rules.progress import WORKFLOW_STATES, Flow, WorkflowState, step_run_id
from celery_wheel.workflows.sql import definitions as workflows
from celery_wheel.workflows.sql import lifecycle, workflow_runs
from celery_wheel.workflows.sql.advancing import Advancer, KeyTakenError, Start
from celery_wheel.workflows.sql.definitions import StoredWorkflow
from celery_wheel.workflows.steps import no_run, offer, read_results
from celery_wheel.workflows.workflow import StepRun, Workflow, WorkflowRun, first_run_ids


class Workflows:
    """Every method raises `NotFoundError` for a name or an id that is not stored."""

    def __init__(self, context: Context) -> None:
        require_url(context)
        self._context, self._store = context, context.store
        self._stored_from_code: set[str] = set()

    def put(self, name: str, steps: Steps, *, group: str | None = None) -> Workflow:
        """Create a workflow or give it a new version. An identical put changes nothing."""
        draft = draft_workflow(
            Drafter(self._context), name, steps, None if group is None else check_group(group)
        )
        changes = WorkflowChanges(self._context, [draft])
        self._store.now_us()
        self._store.transact(self._store.databases, changes.apply)
        return changes.stored[name]

    def get(self, name: str) -> Workflow:
        return Workflow.from_row(self._load(self._store.of_name(check_name(name)), name))

    def list(self) -> builtins.list[Workflow]:
        """In the order of their names."""
        database = self._store.databases[0]
        found = database.execute(lambda connection: workflows.load(connection, database))
        return [Workflow.from_row(one) for one in found.values()]

    def delete(self, name: str) -> None:
        """Its runs go on. It is refused while a schedule starts the workflow."""
        refuse_if_in_code(self._context, self.get(name).name)
        self._store.transact(self._store.databases, lambda c, database: delete_workflow(c, database, name))

    def start(
        self, name: str, kwargs: Mapping[str, Any] | None = None, *, key: str | None = None
    ) -> WorkflowRun:
        """If a run of this workflow in the history has the `key`, that one is returned and nothing starts."""
        with fail_fast():
            input, store = Call.of(kwargs=kwargs).kwargs, self._store
            text = to_json(input, "kwargs")
            self._store_from_code(check_name(name))
            partition = random.SystemRandom().randrange(PARTITIONS)
            if key is not None:
                partition = partition_of(f"{name}\n{check_name(key, 'key')}")
            database = store.of_partition(partition)
            workflow, now_us = self._load(database, name), database.now_us()
            self._check_input(workflow, input)
            start = Start(workflow, run_id(now_us, partition), text, now_us, key)

            def begin(connection: Connection) -> WorkflowRun:
                if key is not None and (tx := Transaction.on(connection, database)).locks_gaps:
                    keys.lock(tx, [f"{name}\n{key}"])
                    if tx.is_callers:
                        # An insert that met the key would lock its neighbours until the caller commits.
                        with tx.searching() as searching:
                            if found := find(searching):
                                return found[0]
                advancer = Advancer(connection, database, now_us)
                advancer.start(start)
                advancer.write()
                row = SimpleNamespace(**advancer.new_row(start.id))
                return replace(WorkflowRun.from_row(row, {run.id: run for run in advancer.begun}), began=True)

            def find(connection: Connection) -> builtins.list[WorkflowRun]:
                row = workflow_runs.by_key(connection, database, name, key or "")
                return _shown(connection, database, [] if row is None else [row])

            while True:
                with suppress(KeyTakenError):
                    return database.transact(begin)
                # The run that had the key may have been pruned this instant.
                if found := database.execute(find):
                    return found[0]

    def get_run(self, id: str) -> WorkflowRun:
        database = self._database_of(id)
        with database.connect() as connection:
            if (row := workflow_runs.by_id(connection, database, id)) is None:
                raise no_run(id)
            return _shown(connection, database, [row])[0]

    def list_runs(
        self,
        workflow: str | None = None,
        *,
        state: WorkflowState | Sequence[WorkflowState] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> Page[WorkflowRun]:
        """One page, by creation time, the latest first. `since` and `until` are inclusive."""
        search = Search(
            states_of(state, WORKFLOW_STATES),
            {} if workflow is None else {"workflow": check_name(workflow, "workflow")},
            optional_us(since, "since"),
            optional_us(until, "until"),
            position_of(after),
        )
        most = check_limit(limit) + 1

        def read(connection: Connection, database: Database) -> builtins.list[WorkflowRun]:
            rows = paging.page(connection, database, schema.workflow_runs, search, most)
            return _shown(connection, database, rows)

        found = sorted(self._store.gather(read), key=lambda run: (run.created_at, run.id), reverse=True)
        return Page.of(found, limit, lambda run: Position.text_of(run.created_at, run.id))

    def cancel(self, id: str) -> WorkflowRun:
        """No further step starts. Those that are running are stopped, where the pool allows."""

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
            if not is_stopped and not any(one.failed or one.cancelled for one in flow.tallies.values()):
                raise ConflictError(
                    f"No step of workflow run {id} has failed, so there is nothing to resume."
                )
            advance.resume(flow)

        return self._change(id, resume)

    def step_runs(self, id: str, step: str, *, after: str | None = None, limit: int = 100) -> Page[Run]:
        """The run of a step, or one page of those of its shards, in their order."""
        if after is not None and not (str(after).isdecimal() and len(str(after)) < 10):
            raise InvalidError(f"after is {after!r}, but must be the `next` of an earlier page.", "after")
        shards, database = self._step(id, step).shards, self._database_of(id)
        numbers = range(0 if after is None else int(after) + 1, shards or 0)[: check_limit(limit) + 1]
        ids = [step_run_id(id, step, shard) for shard in (numbers if shards else (None,))]
        rows = database.execute(lambda connection: history.by_id(connection, database, ids))
        rows.sort(key=lambda row: row.shard or 0)
        return Page.of([Run.from_row(row) for row in rows], limit, lambda run: str(run.shard))

    def result(self, id: str, step: str) -> Any:
        """What a step returned, or for a sharded one a list of what each shard did."""
        if (found := self._step(id, step)).state != "succeeded":
            raise ConflictError(
                f"Step {step!r} of workflow run {id} has no result: its state is {found.state}."
            )
        if found.error:
            raise ConflictError(f"Step {step!r} of workflow run {id} has no result. {found.error}")
        return read_results(self._context, id, {step: found.shards})[step]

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

    def _check_input(self, workflow: StoredWorkflow, input: Mapping[str, Any]) -> None:
        """So that a missing argument is found now, and not when its step is reached."""
        app = self._context.app
        for step in read_graph(workflow.graph).values():
            if step.task in app.tasks:
                call = Call.from_text(step.call)
                kwargs = offer(app, step.task, call, input, dict.fromkeys(step.needs), dict)
                try:
                    Drafter(self._context).check_task(step.task, call._replace(kwargs=kwargs))
                except InvalidError as error:
                    raise InvalidError(
                        f"Workflow {workflow.name!r}: step {step.name!r}: {error}", "kwargs"
                    ) from None

    def _store_from_code(self, name: str) -> None:
        """The process that started last is the authority, so one that outlives a deploy changes nothing."""
        context = self._context
        if name not in context.workflows or name in self._stored_from_code:
            return
        draft = draft_workflow(Drafter(context), name, context.workflows[name], CODE_GROUP)
        started_us = self._store.now_us() - (context.clock.local_us() - context.made_local_us)

        def store(connection: Connection, database: Database) -> None:
            old = workflows.load(connection, database, [name], lock=True).get(name)
            if old is None or old.group != CODE_GROUP or old.changed_us < started_us:
                workflows.save(connection, database, [draft], started_us)

        self._store.transact(self._store.databases, store)
        self._stored_from_code.add(name)

    def _load(self, database: Database, name: str) -> StoredWorkflow:
        with database.connect() as connection:
            if found := workflows.load(connection, database, [name]):
                return found[name]
            raise NotFoundError(
                f"There is no workflow {name!r}.{suggest(name, workflows.load(connection, database))}"
            )

    def _database_of(self, id: str) -> Database:
        if (partition := partition_of_run(check_name(id, "id"))) is None:
            raise no_run(id)
        return self._store.of_partition(partition)


def _shown(connection: Connection, database: Database, rows: Sequence[Row[Any]]) -> list[WorkflowRun]:
    ids = [id for row in rows for id in first_run_ids(row)]
    first_runs = {run.id: run for run in history.by_id(connection, database, ids)}
    return [WorkflowRun.from_row(row, first_runs) for row in rows]
