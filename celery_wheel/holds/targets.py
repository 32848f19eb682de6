"""Finds the tasks that a run would send, and their queues, without building its messages."""

from collections.abc import Iterator, Mapping
from typing import Any

from celery_wheel.broker.canvases import CANVASES
from celery_wheel.broker.message import Message
from celery_wheel.holds.rules import Target
from celery_wheel.runs.rules.call import Call
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.workflows.rules.calls import StepCall

_DESTINATION = ("queue", "exchange", "routing_key")
# Where the `kwargs` of a chain, a group, a chord and chunks have their signatures.
_MEMBERS = ("tasks", "header", "body", "task")


def targets_of(app: Any, run: RunRecord, with_queues: bool, call: Call | None = None) -> Iterator[Target]:
    """Yield a run's task, then those of its canvas, and their queues. `call` stands in for the stored one.

    A canvas goes on without the store once it is sent, so a hold on any of its members is a hold on all of it.
    """
    yield Target("task", run.task)
    if run.workflow is not None or not (with_queues or run.task in CANVASES):
        return
    try:
        if run.message is not None:
            yield Target("queue", Message.from_bytes(run.message).queue)
        else:
            yield from _of_call(app, run.task, call or _call_of(run), with_queues)
    except Exception:
        # The row is corrupt or the app's router has failed. Building the message will too, and says why.
        return


def _call_of(run: RunRecord) -> Call:
    if not run.is_step:
        return Call.from_text(run.call or "")
    step = StepCall.from_text(run.call or "")
    call = Call.from_text(step.call)
    # A router may go by the workflow's input, which the task is given too.
    input = Call.from_text(f"[[],{step.input or '{}'},{{}}]").kwargs
    return call._replace(kwargs=input | call.kwargs)


def _of_call(app: Any, task: str, call: Call, with_queues: bool) -> Iterator[Target]:
    if task in CANVASES:
        for member in _members(call.kwargs):
            yield Target("task", member["task"])
            options = call.options | (member.get("options") or {})
            own = Call.of(member.get("args"), member.get("kwargs"), options)
            yield from _of_call(app, member["task"], own, with_queues)
    elif with_queues:
        known = app.tasks.get(task)
        options = {name: getattr(known, name, None) for name in _DESTINATION} | call.options
        route = app.amqp.router.route(options, task, call.args, call.kwargs, known)
        yield Target("queue", route["queue"].name)


def _members(kwargs: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for name in _MEMBERS:
        found = kwargs.get(name) or ()
        yield from [found] if isinstance(found, Mapping) else found
