"""What the buttons of workflows and their runs do."""

from celery_wheel.api import Wheel
from celery_wheel.base.errors import ConflictError, InvalidError
from celery_wheel.base.page import Page
from celery_wheel.flower.web.dialogs import Box, Done, Fragment, ask, read_json, search_text
from celery_wheel.flower.web.routing import ROWS, Routes
from celery_wheel.flower.web.sets import Listing, Verb, one_by_one
from celery_wheel.workflows.rules.progress import WorkflowState
from celery_wheel.workflows.searching import search_workflow_runs
from celery_wheel.workflows.workflow import WorkflowRun

routes = Routes()


def find_workflow_runs(
    wheel: Wheel,
    q: str | None = None,
    state: WorkflowState | None = None,
    name: str | None = None,
    after: str | None = None,
    limit: int = ROWS,
) -> Page[WorkflowRun]:
    """Find a page of the list, of one workflow's runs or of all."""
    if text := search_text(q):
        return search_workflow_runs(wheel.context, text, state, name, after, limit)
    return wheel.workflows.list_runs(name, state=state, after=after, limit=limit)


def _failures(run: WorkflowRun) -> int:
    return sum(step.failed for step in run.steps.values())


_VERBS: list[Verb[WorkflowRun]] = [
    Verb(
        "Resume",
        "Resumed {}.",
        lambda run: run.state in ("failed", "cancelled") or _failures(run) > 0,
        one_by_one(lambda wheel, run: wheel.workflows.resume(run.id)),
        "The steps that failed or were cancelled are sent again.",
    ),
    Verb(
        "Cancel",
        "Cancelled {}.",
        lambda run: run.state == "running",
        one_by_one(lambda wheel, run: wheel.workflows.cancel(run.id)),
        "Only steps that always run go on. Others that are running are stopped, where their worker's pool allows.",
        "danger",
    ),
]
WORKFLOW_RUNS = Listing[WorkflowRun](
    "workflow run",
    _VERBS,
    id=lambda run: run.id,
    title=lambda run: f"a run of {run.workflow}",
    # The time tells a run that was resumed and has failed again from the one that was seen.
    stamp=lambda run: f"{run.state}:{run.finished_at and run.finished_at.timestamp()}",
    get=lambda wheel, id: wheel.workflows.get_run(id),
    find=find_workflow_runs,
)
WORKFLOW_RUNS.add_actions(routes)


@routes.action("/workflows/start")
def start(
    wheel: Wheel, name: str, kwargs: str = "", key: str = "", confirmed: bool = False
) -> Done | Fragment:
    if not confirmed:
        boxes = [
            Box("kwargs", "Keyword arguments, as JSON", control="json", placeholder="{}"),
            Box("key", "Key", help="A key starts only one run, however often it is given."),
        ]
        return ask(f"Start: {name}", [], "Start", {"name": name}, boxes)
    run = wheel.workflows.start(name, read_json(kwargs, "kwargs"), key=key.strip() or None)
    if not run.began:
        raise InvalidError(
            f"Nothing was started: an earlier run has this key, and its state is {run.state}.", "key"
        )
    return Done(f"Started a run of {name}.", go_to=("workflow-runs", run.id))


@routes.action("/workflows/signal")
def signal(wheel: Wheel, id: str, event: str, data: str = "", confirmed: bool = False) -> Done | Fragment:
    if not confirmed:
        lines = ["The steps that follow it begin. This cannot be undone."]
        boxes = [
            Box("data", "Data, as JSON", control="json", help="It is the result of the step that waits.")
        ]
        return ask(f"Signal: {event}", lines, "Signal", {"id": id, "event": event}, boxes)
    if not wheel.workflows.signal(id, event, read_json(data, "data")):
        return Done(f"Nothing changed: the run has had {event} already.", "warning")
    return Done(f"Signalled {event}.")


@routes.action("/workflows/delete")
def delete(wheel: Wheel, name: str, version: int, confirmed: bool = False) -> Done | Fragment:
    if wheel.workflows.get(name).version != version:
        raise ConflictError(f"Nothing was deleted: {name} has changed since it was shown.")
    if not confirmed:
        lines = ["Its runs go on. This cannot be undone."]
        return ask(f"Delete: {name}", lines, "Delete", {"name": name, "version": version})
    wheel.workflows.delete(name)
    return Done(f"Deleted {name}.", go_to=("workflows",))
