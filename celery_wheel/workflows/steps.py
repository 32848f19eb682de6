"""Builds a step's message, in a worker or a node, with what its task's signature asks for."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from celery import Celery
from kombu.utils import json as kombu_json

from celery_wheel.base.errors import NotFoundError
from celery_wheel.base.ids import partition_in
from celery_wheel.base.instants import to_datetime
from celery_wheel.broker import tracing
from celery_wheel.broker.message import Message
from celery_wheel.context import Context
from celery_wheel.runs.building import MessageCapturer
from celery_wheel.runs.rules.call import Call
from celery_wheel.runs.rules.policy import read_run_policy
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import (
    DUE_HEADER,
    RESULT_HEADER,
    SHARD_HEADER,
    STEP_HEADER,
)
from celery_wheel.settings.connections import HTTP_TASK
from celery_wheel.workflows.rules.calls import SIGNAL_PREFIX, WAIT_PREFIX, StepCall
from celery_wheel.workflows.rules.graphs import ITEM
from celery_wheel.workflows.rules.progress import Flow
from celery_wheel.workflows.rules.results import Shape
from celery_wheel.workflows.sql import flows, results, workflow_runs

Values = Mapping[str, Any]


class _Parameters(NamedTuple):
    # Those that its own `args` leave free, and that can be given by name.
    named: frozenset[str] = frozenset()
    positional: frozenset[str] = frozenset()
    takes_any: bool = True


def offer(
    app: Celery,
    task: str,
    call: Call,
    input: Values,
    needs: Collection[str],
    results: Callable[[Sequence[str]], Values],
    failures: Values | None = None,
    is_mapped: bool = False,
) -> dict[str, Any]:
    """Return a step's keyword arguments. `results` reads those of some of the `needs`.

    A handler has `failures`. If a mapped step takes its element, `ITEM` is among them, for the caller to fill in.
    """
    # What a call to an outside service is made of must never depend on the input.
    if task == HTTP_TASK:
        return call.kwargs
    known = app.tasks.get(task)
    named, positional, takes_any = _Parameters() if known is None else _parameters(known, len(call.args))
    item = {ITEM: None} if is_mapped else {}
    given = {k: v for k, v in {**input, **item}.items() if k in named or (takes_any and k not in positional)}
    named -= call.kwargs.keys() | item.keys()
    if failures is not None and "failures" in named:
        given["failures"] = failures
    takes_all = "results" in named and "results" not in needs and bool(needs or "results" not in input)
    wanted = [step for step in needs if takes_all or step in named]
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


def read_flow(context: Context, id: str) -> Flow:
    database = context.store.of_partition(partition_in(id))
    if not (found := database.call(flows.read, [id])):
        raise no_run(id)
    return found[id]


def read_results(context: Context, id: str, shapes: results.Shapes) -> dict[str, Any]:
    database = context.store.of_partition(partition_in(id))
    return database.call(results.read, id, shapes)


def _row(context: Context, id: str) -> Any:
    database = context.store.of_partition(partition_in(id))
    if (row := database.call(workflow_runs.by_id, id)) is None:
        raise no_run(id)
    return row


def no_run(id: str) -> NotFoundError:
    return NotFoundError(f"There is no workflow run {id!r}. It may have been pruned.")


def no_run_with_key(workflow: str, key: str) -> NotFoundError:
    return NotFoundError(f"No run of the workflow {workflow!r} has the key {key!r}. It may have been pruned.")


def call_of(context: Context, run: RunRecord) -> Call:
    """Return what the run of a step is called with. Of one that starts a workflow, that is its run's input."""
    if run.workflow:
        return Call([], read_input(context, run.id), {})
    if run.task.startswith((WAIT_PREFIX, SIGNAL_PREFIX)):
        return Call([], {}, {})
    return StepBuilder(context).call_of(run)


class StepBuilder:
    """Builds the messages of steps. It is safe between threads."""

    def __init__(self, context: Context) -> None:
        self._context, self._app = context, context.app
        self._builder = MessageCapturer(context.app, follow_results=False)
        # The shards or elements of a step come one after another, and differ only in a header and their item.
        self._read = lru_cache(maxsize=8)(self._read_call)

    def build(self, run: RunRecord) -> Message:
        """Build a step's message. Raises `StoreError` if what its task asks for cannot be read."""
        args, kwargs, options = self.call_of(run)
        known = self._app.tasks.get(run.task)
        send = partial(self._app.send_task, run.task) if known is None else known.apply_async
        if run.trace is not None:
            options["headers"] |= tracing.Trace.from_text(run.trace).headers()
        with tracing.inside(run.trace):
            message, _ = self._builder.build(send, args, kwargs, **options)
        return message

    def call_of(self, run: RunRecord) -> Call:
        """Return the arguments and options with which a step's run is sent."""
        text, policy = run.call or "", read_run_policy(run.policy)
        shards, item = policy.shards, None
        if run.shard is not None and shards is None:
            step = StepCall.from_text(text)
            text, shards, item = step._replace(item=None).to_text(), step.elements, step.item
        args, kwargs, options = self._read(run.task, text, run.attempt)
        if item is not None and ITEM in kwargs:
            kwargs = kwargs | {ITEM: kombu_json.loads(item)}
        headers = {**options["headers"], DUE_HEADER: to_datetime(run.due_us).isoformat()}
        if run.shard is not None:
            headers[SHARD_HEADER] = [run.shard, shards]
        options = {**options, **policy.options, "headers": headers, "task_id": run.id}
        return Call(list(args), dict(kwargs), options)

    def _read_call(self, task: str, text: str, _attempt: int) -> Call:
        """Work out what all the runs of a step share. A handler's later attempt may follow other failures."""
        step, context = StepCall.from_text(text), self._context
        call, id = Call.from_text(step.call), step.workflow_run
        input = read_input(context, id) if step.input is None else kombu_json.loads(step.input)
        flow = read_flow(context, id) if step.reads_run else None

        def results_of(wanted: Sequence[str]) -> Values:
            known = step.known or {}
            if known.keys() >= set(wanted):
                return {need: kombu_json.loads(known[need]) for need in wanted}
            shapes = flow.shapes(wanted) if flow else {need: Shape(step.needs[need]) for need in wanted}
            return read_results(context, id, shapes)

        failures = flow.failures(step.step) if flow and flow.graph[step.step].is_handler else None
        kwargs = offer(
            self._app, task, call, input, step.needs, results_of, failures, step.elements is not None
        )
        headers = {
            **(call.options.get("headers") or {}),
            STEP_HEADER: [step.workflow, id, step.step, step.schedule],
            RESULT_HEADER: "needed" if step.is_needed else "kept",
        }
        return Call(call.args, kwargs, call.options | {"headers": headers})
