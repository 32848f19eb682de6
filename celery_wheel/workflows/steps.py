"""Builds a step's message, in a worker or a node, with what its task's signature asks for."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

from celery import Celery
from kombu.utils import json as kombu_json

from celery_wheel.base.errors import NotFoundError
from celery_wheel.base.ids import partition_in
from celery_wheel.base.instants import to_datetime
from celery_wheel.broker.message import Message
from celery_wheel.context import Context
from celery_wheel.runs.building import Builder
from celery_wheel.runs.rules.call import Call
from celery_wheel.runs.rules.policy import read_run_policy
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import (
    DUE_HEADER,
    RESULT_HEADER,
    RUN_HEADER,
    SHARD_HEADER,
    STEP_HEADER,
)
from celery_wheel.settings.connections import HTTP_TASK
from celery_wheel.workflows.rules.graphs import read_graph
from celery_wheel.workflows.rules.progress import StepCall
from celery_wheel.workflows.sql import workflow_runs

Values = Mapping[str, Any]


class _Parameters(NamedTuple):
    # Those that its own `args` leave free, and that can be given by name.
    named: frozenset[str] = frozenset()
    positional: frozenset[str] = frozenset()
    takes_any: bool = True


def offer(
    app: Celery, task: str, call: Call, input: Values, needs: Values, results: Callable[[Values], Values]
) -> dict[str, Any]:
    """Return a step's keyword arguments. `results` reads those of some of the `needs`."""
    # What a call to an outside service is made of must never depend on the input.
    if task == HTTP_TASK:
        return call.kwargs
    known = app.tasks.get(task)
    named, positional, takes_any = _Parameters() if known is None else _parameters(known, len(call.args))
    given = {k: v for k, v in input.items() if k in named or (takes_any and k not in positional)}
    named -= call.kwargs.keys()
    takes_all = "results" in named and "results" not in needs and bool(needs or "results" not in input)
    wanted = {step: shards for step, shards in needs.items() if takes_all or step in named}
    found = results(wanted) if wanted else {}
    given |= {step: result for step, result in found.items() if step in named}
    return given | ({"results": found} if takes_all else {}) | call.kwargs


@lru_cache(maxsize=1024)
def _parameters(task: Any, taken: int) -> _Parameters:
    every = inspect.signature(task.run).parameters.values()
    positional = [one.name for one in every if one.kind <= one.POSITIONAL_OR_KEYWORD][:taken]
    named = frozenset(one.name for one in every if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY))
    takes_any = any(one.kind == one.VAR_KEYWORD for one in every)
    return _Parameters(named.difference(positional), frozenset(positional), takes_any)


def read_input(context: Context, id: str) -> dict[str, Any]:
    return dict(kombu_json.loads(_row(context, id).input))


def read_needed(context: Context, id: str, step: str) -> dict[str, Any]:
    graph = read_graph(_row(context, id).graph)
    return read_results(context, id, {need: graph[need].shards for need in graph[step].needs})


def read_results(context: Context, id: str, steps: Mapping[str, int | None]) -> dict[str, Any]:
    database = context.store.of_partition(partition_in(id))
    return database.execute(lambda connection: workflow_runs.results(connection, id, steps))


def _row(context: Context, id: str) -> Any:
    database = context.store.of_partition(partition_in(id))
    if (row := database.execute(lambda connection: workflow_runs.by_id(connection, database, id))) is None:
        raise no_run(id)
    return row


def no_run(id: str) -> NotFoundError:
    return NotFoundError(f"There is no workflow run {id!r}. It may have been pruned.")


class StepBuilder:
    """Builds the messages of steps. It is safe between threads."""

    def __init__(self, context: Context) -> None:
        self._context, self._app = context, context.app
        self._builder = Builder(context.app, follow_results=False)
        # The shards of a step come one after another, and differ only in a header.
        self._read = lru_cache(maxsize=8)(self._read_call)

    def build(self, run: RunRecord) -> Message:
        """Build a step's message. Raises `StoreError` if what its task asks for cannot be read."""
        (args, kwargs, options), policy = self._read(run.task, run.call), read_run_policy(run.policy)
        headers = {**options["headers"], DUE_HEADER: to_datetime(run.due_us).isoformat()}
        if run.shard is not None:
            headers[SHARD_HEADER] = [run.shard, policy.shards]
        options = {**options, **policy.options, "headers": headers, "task_id": run.id}
        known = self._app.tasks.get(run.task)
        send = partial(self._app.send_task, run.task) if known is None else known.apply_async
        message, _ = self._builder.build(send, list(args), dict(kwargs), **options)
        return message.with_headers(**{RUN_HEADER: run.ticket})

    def _read_call(self, task: str, text: str) -> Call:
        step, context = StepCall.from_text(text), self._context
        call, id = Call.from_text(step.call), step.workflow_run
        input = read_input(context, id) if step.input is None else kombu_json.loads(step.input)

        def results(wanted: Values) -> Values:
            known = step.known or {}
            if not known.keys() >= wanted.keys():
                return read_results(context, id, wanted)
            return {need: kombu_json.loads(known[need]) for need in wanted}

        kwargs = offer(self._app, task, call, input, step.needs, results)
        headers = {
            **(call.options.get("headers") or {}),
            STEP_HEADER: [step.workflow, id, step.step, step.schedule],
            RESULT_HEADER: "needed" if step.is_needed else "kept",
        }
        return Call(call.args, kwargs, call.options | {"headers": headers})
