"""The pages of workflows, of their runs and of a run's steps."""

from contextlib import suppress

from celery_wheel.api import Wheel
from celery_wheel.base.errors import ConflictError, InvalidError, NotFoundError
from celery_wheel.base.page import Page
from celery_wheel.flower.runs.actions import RUNS
from celery_wheel.flower.web.routing import ROWS, Json, Routes
from celery_wheel.flower.workflows.actions import WORKFLOW_RUNS, find_workflow_runs
from celery_wheel.flower.workflows.graph import lay_out
from celery_wheel.runs.rules.call import plain_json
from celery_wheel.runs.run import Run
from celery_wheel.workflows.rules.progress import WORKFLOW_STATES, WorkflowState
from celery_wheel.workflows.searching import failed_shards

routes = Routes()


@routes.page("/workflows")
def workflows(
    wheel: Wheel, q: str | None = None, state: WorkflowState | None = None, after: str | None = None
) -> Json:
    text = (q or "").strip().lower()
    found = [one for one in wheel.workflows.list() if text in one.name.lower()]
    return {"workflows": found, **_runs(wheel, {"q": q, "state": state}, after)}


@routes.page("/workflows/{name}")
def workflow(
    wheel: Wheel,
    name: str,
    q: str | None = None,
    state: WorkflowState | None = None,
    after: str | None = None,
) -> Json:
    """Show a workflow. One that was deleted keeps a page while its runs, which link to it, are in the history."""
    shown = {"name": name, **_runs(wheel, {"q": q, "state": state, "name": name}, after)}
    try:
        found = wheel.workflows.get(name)
    except NotFoundError:
        if not wheel.workflows.list_runs(name, limit=1):
            raise
        return shown | {"workflow": None}
    graph = lay_out({step: keywords.get("needs", ()) for step, keywords in found.steps.items()}, found.steps)
    return shown | {"workflow": found, "in_code": name in wheel.context.workflows, "graph": graph}


@routes.page("/workflow-runs/{id}")
def workflow_run(wheel: Wheel, id: str) -> Json:
    run = wheel.workflows.get_run(id)
    graph = lay_out(
        {name: step.needs for name, step in run.steps.items()},
        {name: vars(step) for name, step in run.steps.items()},
    )
    return {"listing": WORKFLOW_RUNS, "run": run, "graph": graph}


@routes.page("/workflow-runs/{id}/steps/{name}")
def step(wheel: Wheel, id: str, name: str, failed: bool | None = None, after: str | None = None) -> Json:
    """Show a step's result, its wait and its runs. Of a step with failed shards, it shows those first."""
    page: Page[Run] = wheel.workflows.step_runs(id, name, limit=1)
    first, flow = next(iter(page), None), wheel.workflows.get_run(id)
    found = flow.steps[name]
    if failed := bool(found.shards and found.failed) if failed is None else failed:
        page = failed_shards(wheel.context, flow, name, after, ROWS)
    elif found.shards:
        page = wheel.workflows.step_runs(id, name, after=after, limit=ROWS)
    results = []
    # The step says itself why it has none. One that is too large to read is reported.
    with suppress(ConflictError):
        try:
            results.append(plain_json(wheel.workflows.result(id, name)))
        except InvalidError as error:
            results.append(str(error))
    ends = [flow.steps[need].finished_at for need in found.needs]
    ready_at = None if None in ends else max(filter(None, ends), default=flow.created_at)
    shown = {"flow": flow, "step": found, "first": first, "ready_at": ready_at, "results": results}
    return shown | {"runs": RUNS, "page": page, "filters": {"failed": failed}}


def _runs(wheel: Wheel, filters: Json, after: str | None) -> Json:
    page = find_workflow_runs(wheel, **filters, after=after)
    return {
        "listing": WORKFLOW_RUNS,
        "page": page,
        "filters": filters,
        "states": WORKFLOW_STATES,
        "counts": {},
    }
