"""The pages and REST routes of workflows."""

import json

from kombu.utils import json as kombu_json

from celery_wheel.api import Wheel
from celery_wheel.base.validation import Instant
from celery_wheel.flower.graph import lay_out
from celery_wheel.flower.pages import ROWS, Shown
from celery_wheel.flower.rest import Json, Limit, paged
from celery_wheel.workflows.rules.progress import WORKFLOW_STATES, WorkflowState


def workflows(wheel: Wheel, state: WorkflowState | None = None, after: str | None = None) -> Shown:
    return {"workflows": wheel.workflows.list(), **_runs(wheel, None, state, after)}


def workflow(wheel: Wheel, name: str, state: WorkflowState | None = None, after: str | None = None) -> Shown:
    found = wheel.workflows.get(name)
    return {
        "workflow": found,
        "in_code": name in wheel.context.workflows,
        "graph": lay_out({step: keywords.get("needs", ()) for step, keywords in found.steps.items()}),
        **_runs(wheel, name, state, after),
    }


def workflow_run(wheel: Wheel, id: str) -> Shown:
    run = wheel.workflows.get_run(id)
    return {"run": run, "graph": lay_out({name: step.needs for name, step in run.steps.items()})}


def list_workflows(wheel: Wheel) -> Json:
    return {"items": [one.to_json() for one in wheel.workflows.list()]}


def get_workflow(wheel: Wheel, name: str) -> Json:
    return wheel.workflows.get(name).to_json()


def put_workflow(wheel: Wheel, name: str, steps: Json, group: str | None = None) -> Json:
    return wheel.workflows.put(name, steps, group=group).to_json()


def delete_workflow(wheel: Wheel, name: str) -> Json:
    wheel.workflows.delete(name)
    return {"deleted": name}


def start_workflow(wheel: Wheel, name: str, kwargs: Json | None = None, key: str | None = None) -> Json:
    return wheel.workflows.start(name, kwargs, key=key).to_json()


def list_workflow_runs(
    wheel: Wheel,
    workflow: str | None = None,
    state: str | None = None,
    since: Instant | None = None,
    until: Instant | None = None,
    after: str | None = None,
    limit: Limit = 100,
) -> Json:
    where: Json = {"state": state and state.split(","), "since": since, "until": until}
    return paged(wheel.workflows.list_runs(workflow, **where, after=after, limit=limit))


def get_workflow_run(wheel: Wheel, id: str) -> Json:
    return wheel.workflows.get_run(id).to_json()


def cancel_workflow_run(wheel: Wheel, id: str) -> Json:
    return wheel.workflows.cancel(id).to_json()


def resume_workflow_run(wheel: Wheel, id: str) -> Json:
    return wheel.workflows.resume(id).to_json()


def list_step_runs(wheel: Wheel, id: str, step: str, after: str | None = None, limit: Limit = 100) -> Json:
    return paged(wheel.workflows.step_runs(id, step, after=after, limit=limit))


def get_step_result(wheel: Wheel, id: str, step: str) -> Json:
    # In kombu's JSON, as arguments are. NaN becomes text, since a browser would refuse the whole answer.
    return {"result": json.loads(kombu_json.dumps(wheel.workflows.result(id, step)), parse_constant=str)}


def _runs(wheel: Wheel, name: str | None, state: WorkflowState | None, after: str | None) -> Shown:
    page = wheel.workflows.list_runs(name, state=state, after=after, limit=ROWS)
    return {"page": page, "filters": {"state": state}, "states": WORKFLOW_STATES, "counts": {}}
