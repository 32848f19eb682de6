"""The REST routes of runs and delays."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, get_type_hints

from pydantic import Field, create_model

from celery_wheel.api import Wheel
from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.instants import read_instant
from celery_wheel.base.text import check_name
from celery_wheel.base.validation import Instant, Seconds
from celery_wheel.contrib.files.models import CallEntry, policy_fields
from celery_wheel.flower.web.openapi import Batch, batch_of, page_of, paged
from celery_wheel.flower.web.redacting import TaskField, answer_of
from celery_wheel.flower.web.routing import Json, Limit, Routes
from celery_wheel.runs.details import RunDetails
from celery_wheel.runs.rules.call import Call
from celery_wheel.runs.rules.policy import RunPolicy
from celery_wheel.runs.run import Attempt, Run
from celery_wheel.schedules.drafting import Drafter

routes = Routes()

DelayEntry = create_model(
    "DelayEntry",
    __base__=CallEntry,
    __doc__="A task to be sent later. By default it is sent now.",
    after=(Seconds | None, Field(None, description="How long from now to send it.")),
    at=(Instant | None, Field(None, description="When to send it, with an offset.")),
    key=(str | None, Field(None, description="A name that only one waiting run can have.")),
    group=(str | None, Field(None, description="The group by which it can be listed, held and erased.")),
    **policy_fields(*RunPolicy.model_fields, "external"),
)
Delays = Annotated[Batch, batch_of(DelayEntry)]
_DETAILS = get_type_hints(Run) | {
    name: kind for name, kind in get_type_hints(RunDetails).items() if name != "run"
}


@routes.rest("GET", "/runs", answer=page_of(Run))
def list_runs(
    wheel: Wheel,
    state: str | None = None,
    schedule: str | None = None,
    group: str | None = None,
    task: str | None = None,
    key: str | None = None,
    since: Instant | None = None,
    until: Instant | None = None,
    oldest_first: bool = False,
    after: str | None = None,
    limit: Limit = 100,
) -> Json:
    """List runs by due time, the latest first. state may name several, with commas."""
    where: Json = {
        "state": state and state.split(","),
        "schedule": schedule,
        "group": group,
        "task": task,
        "key": key,
    }
    page = wheel.runs.list(
        **where, since=since, until=until, oldest_first=oldest_first, after=after, limit=limit
    )
    return paged(page)


@routes.rest("GET", "/runs/count", answer={"counts": dict[str, int]})
def count_runs(
    wheel: Wheel,
    state: str | None = None,
    schedule: str | None = None,
    group: str | None = None,
    task: str | None = None,
    since: Instant | None = None,
    until: Instant | None = None,
) -> Json:
    """Count runs, by state. state may name several, with commas."""
    where: Json = {"state": state and state.split(","), "schedule": schedule, "group": group, "task": task}
    return {"counts": wheel.runs.count(**where, since=since, until=until)}


@routes.rest("POST", "/runs", answer=Run, takes=DelayEntry, status=201)
def delay(wheel: Wheel, /, replace: bool = False, **item: Any) -> Json:
    """Delay a task."""
    return answer_of(wheel.delay(**_delay_of(wheel, Drafter(wheel.context), item), replace=replace))


@routes.rest("POST", "/runs/batch", answer={"added": int}, status=201)
def delay_many(wheel: Wheel, items: Delays, replace: bool = False) -> Json:
    """Delay many tasks, all or none."""
    drafter, delays = Drafter(wheel.context), []
    for index, item in enumerate(items):
        try:
            delays.append(_delay_of(wheel, drafter, item))
        except InvalidError as error:
            raise InvalidError(f"Item {index}: {error}", error.field) from None
    return {"added": wheel.delay_many(delays, replace=replace)}


@routes.rest("POST", "/runs/cancel", answer={"cancelled": bool})
def cancel(wheel: Wheel, id: str | None = None, key: str | None = None, force: bool = False) -> Json:
    """Cancel a run by its id, its task's id or its key."""
    return {"cancelled": wheel.cancel(id, key=key, force=force)}


@routes.rest("POST", "/runs/cancel-all", answer={"cancelled": int})
def cancel_all(
    wheel: Wheel,
    schedule: str | None = None,
    group: str | None = None,
    task: str | None = None,
    since: Instant | None = None,
    until: Instant | None = None,
    force: bool = False,
) -> Json:
    """Cancel the waiting runs of a schedule, a group or a task. With force, all its unfinished ones."""
    where: Json = {"schedule": schedule, "group": group, "task": task}
    return {"cancelled": wheel.runs.cancel_all(**where, since=since, until=until, force=force)}


@routes.rest("POST", "/runs/replay", answer={"replayed": int})
def replay_runs(wheel: Wheel, ids: Annotated[list[str], Field(max_length=10_000)]) -> Json:
    """Send these finished runs again."""
    return {"replayed": wheel.runs.replay_many(ids)}


@routes.rest("POST", "/runs/replay-all", answer={"replayed": int})
def replay_all(
    wheel: Wheel,
    state: Annotated[str, Field(min_length=1)],
    schedule: str | None = None,
    group: str | None = None,
    task: str | None = None,
    since: Instant | None = None,
    until: Instant | None = None,
) -> Json:
    """Send every matching run again."""
    where: Json = {"state": state.split(","), "schedule": schedule, "group": group, "task": task}
    return {"replayed": wheel.runs.replay_all(**where, since=since, until=until)}


# After the fixed paths above, which its pattern would match too.
@routes.rest("GET", "/runs/{id}", answer=_DETAILS)
def get_run(wheel: Wheel, id: str) -> Json:
    """Get one run with its arguments and attempts, by its id or its task's."""
    details = RunDetails.of(wheel.context, wheel.runs.get(id))
    field = partial(TaskField, details.run.task)
    arguments = {"args": field("args", details.args), "kwargs": field("kwargs", details.kwargs)}
    return answer_of(details.run) | arguments | {"attempts": _told(details.run, details.attempts)}


@routes.rest("GET", "/runs/{id}/attempts", answer={"items": list[Attempt]})
def list_attempts(wheel: Wheel, id: str) -> Json:
    """List the attempts of a run, oldest first."""
    return {"items": _told(wheel.runs.get(id), wheel.runs.attempts(id))}


@routes.rest("POST", "/runs/{id}/replay", answer=Run)
def replay_run(wheel: Wheel, id: str) -> Json:
    """Send a finished run again."""
    return answer_of(wheel.runs.replay(id))


def _told(run: Run, attempts: list[Attempt]) -> list[Json]:
    field = partial(TaskField, run.task)
    return [
        one.to_json()
        | {"error": field("exception", one.error), "traceback": field("traceback", one.traceback)}
        for one in attempts
    ]


def _delay_of(wheel: Wheel, drafter: Drafter, item: Mapping[str, Any]) -> Json:
    """Turn an entry into the keywords of `wheel.delay`."""
    for unknown in item.keys() - (known := DelayEntry.model_fields.keys()):
        raise InvalidError(f"A delay has no keyword {unknown!r}.{suggest(unknown, known)}", unknown)
    keywords = dict(item)
    task = check_name(keywords.pop("task", None), "task")
    call = Call.of(*(keywords.pop(name, None) for name in Call._fields))
    drafter.check_task(task, call, keywords.pop("external", False) is True)
    if keywords.get("at") is not None:
        keywords["at"] = read_instant(keywords["at"], "at")
    # Through text, which applies the limits of size and nesting and reads kombu's markers.
    args, kwargs, options = Call.from_text(call.to_text())
    return {"signature": wheel.app.signature(task, args, kwargs, options), **keywords}
