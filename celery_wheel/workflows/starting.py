"""Starts workflow runs for `wheel.workflows.start`."""

import random
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from sqlalchemy import Connection

from celery_wheel.base.errors import InvalidError, NotFoundError
from celery_wheel.base.ids import PARTITIONS, partition_of, run_id
from celery_wheel.base.text import check_name
from celery_wheel.broker import tracing
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.call import Call, to_json
from celery_wheel.runs.rules.record import task_of_workflow
from celery_wheel.runs.sql import keys
from celery_wheel.runs.sql.transactions import Transaction
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.definition import CODE_GROUP
from celery_wheel.workflows.drafting import draft_workflow
from celery_wheel.workflows.rules.graphs import ITEM, Step, read_graph
from celery_wheel.workflows.rules.nesting import check_nesting, children_of
from celery_wheel.workflows.sql import definitions, workflow_runs
from celery_wheel.workflows.sql.advancing import Advancer, KeyTakenError, Start
from celery_wheel.workflows.sql.definitions import StoredWorkflow
from celery_wheel.workflows.steps import offer
from celery_wheel.workflows.workflow import WorkflowRun


class Starter:
    """Checks a start, and stores the run with its first steps."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # With the store, since each of a test's timelines has a new one.
        self._stored_from_code: set[tuple[object, str]] = set()

    def start(
        self, name: str, kwargs: Mapping[str, Any] | None, key: str | None, group: str | None
    ) -> WorkflowRun:
        """Start a run, or return the one that has the key."""
        input, group = Call.of(kwargs=kwargs).kwargs, None if group is None else check_name(group, "group")
        text = to_json(input, "kwargs")
        check_name(name)
        partition = random.SystemRandom().randrange(PARTITIONS)
        if key is not None:
            partition = partition_of_key(name, key)
        database = self._context.store.of_partition(partition)
        workflow = self._definition(database, name)
        self._check_input(database, workflow, input, set())
        now_us = database.now_us()
        start = Start(
            workflow,
            run_id(now_us, partition),
            text,
            now_us,
            key,
            group=group,
            trace=tracing.capture(task_of_workflow(name)),
        )
        while True:
            with suppress(KeyTakenError):
                return database.call_in_transaction(_begin, start=start)
            # The run that had the key may have been pruned this instant.
            if found := database.call(_run_with_key, start=start):
                return found

    def _check_input(
        self, database: Database, workflow: StoredWorkflow, input: Mapping[str, Any], seen: set[Hashable]
    ) -> None:
        """Check the input against each known task, so that a missing argument is found before its step is.

        `seen` holds the workflows below the first that have been checked, each with the names in its input.
        """
        app, drafter = self._context.app, Drafter(self._context)
        for step in read_graph(workflow.graph).values():
            try:
                if step.workflow:
                    self._check_child(database, step, input, seen)
                elif step.task in app.tasks:
                    call, failures = Call.from_text(step.call), dict[str, str]() if step.is_handler else None
                    kwargs = offer(
                        app, step.task, call, input, step.needs, dict.fromkeys, failures, bool(step.map)
                    )
                    drafter.check_task(step.task, call._replace(kwargs=kwargs))
            except (InvalidError, NotFoundError) as error:
                raise InvalidError(
                    f"Workflow {workflow.name!r}: step {step.name!r}: {error}", "kwargs"
                ) from None

    def _check_child(
        self, database: Database, step: Step, input: Mapping[str, Any], seen: set[Hashable]
    ) -> None:
        names = {
            *input,
            *Call.from_text(step.call).kwargs,
            *(need for need in step.needs if need != step.map),
        }
        names |= {name for name, is_given in ((ITEM, step.map), ("failures", step.is_handler)) if is_given}
        if (checked := (step.workflow, frozenset(names))) not in seen:
            seen.add(checked)
            self._check_input(
                database, self._definition(database, step.workflow or ""), dict.fromkeys(names), seen
            )

    def _definition(self, database: Database, name: str) -> StoredWorkflow:
        self._store_from_code(name)
        return database.call(definitions.get, name=name)

    def _store_from_code(self, name: str) -> None:
        """Store a workflow that this process defines in code, unless a process that started later has."""
        context = self._context
        if name not in context.workflows or (context.store, name) in self._stored_from_code:
            return
        draft = draft_workflow(Drafter(context), name, context.workflows[name], CODE_GROUP)
        started_us = self._context.store.now_us() - (context.clock.local_us() - context.made_local_us)

        def store(connection: Connection, database: Database) -> None:
            old = definitions.load(connection, database, [name]).get(name)
            if old is not None and (old.graph, old.group) == (draft.graph, draft.group):
                # The usual case locks nothing, which matters inside a caller's transaction.
                return
            old = definitions.load(connection, database, [name], lock=True).get(name)
            if old is None or old.group != CODE_GROUP or old.changed_us < started_us:
                definitions.save(connection, database, [draft], started_us)
                if children_of(draft.graph):
                    check_nesting(definitions.graphs(connection, database), [name])

        self._context.store.transact(self._context.store.databases, store)
        self._stored_from_code.add((context.store, name))


def partition_of_key(workflow: str, key: str) -> int:
    """Return the partition of the run that a workflow has, or would have, for a key."""
    return partition_of(_full_key(check_name(workflow), check_name(key, "key")))


def _begin(connection: Connection, database: Database, start: Start) -> WorkflowRun:
    if start.key is not None and (tx := Transaction.on(connection, database)).locks_gaps:
        keys.lock(tx, [_full_key(start.workflow.name, start.key)])
        if tx.is_callers:
            # An insert that met the key would lock its neighbours until the caller commits.
            with tx.searching() as searching:
                if found := _run_with_key(searching, database, start):
                    return found
    advancer = Advancer(connection, database, start.created_us)
    advancer.start(start)
    advancer.write()
    row = SimpleNamespace(**advancer.new_row(start.id))
    return replace(WorkflowRun.from_row(row, {run.id: run for run in advancer.begun}), began=True)


def _run_with_key(connection: Connection, database: Database, start: Start) -> WorkflowRun | None:
    row = workflow_runs.by_key(connection, database, start.workflow.name, start.key or "")
    return None if row is None else workflow_runs.with_steps(connection, database, [row])[0]


def _full_key(workflow: str, key: str) -> str:
    return f"{workflow}\n{key}"
