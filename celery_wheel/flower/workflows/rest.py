"""The REST routes of workflows and their runs."""

from typing import Annotated, Any

from celery_wheel.api import Wheel
from celery_wheel.base.validation import Instant
from celery_wheel.contrib.files.models import StepEntries
from celery_wheel.flower.web.openapi import described_as, page_of, paged, shape_of
from celery_wheel.flower.web.redacting import TaskField, answer_of
from celery_wheel.flower.web.routing import Json, Limit, Routes
from celery_wheel.runs.rules.call import plain_json
from celery_wheel.runs.run import Run
from celery_wheel.workflows.steps import no_run_with_key
from celery_wheel.workflows.workflow import Workflow, WorkflowRun

routes = Routes()

Steps = Annotated[Json, described_as(StepEntries)]

_WORKFLOW = shape_of(Workflow, steps=StepEntries)
# Its input is text if `format_task` has changed it.
_RUN = shape_of(WorkflowRun, kwargs=Json | str)


@routes.rest("GET", "/workflows", answer={"items": list[_WORKFLOW]})  # type: ignore[valid-type]
def list_workflows(wheel: Wheel) -> Json:
    """List workflows by name."""
    return {"items": [one.to_json() for one in wheel.workflows.list()]}


@routes.rest("GET", "/workflows/{name}", answer=_WORKFLOW)
def get_workflow(wheel: Wheel, name: str) -> Json:
    """Get one workflow."""
    return wheel.workflows.get(name).to_json()


@routes.rest("PUT", "/workflows/{name}", answer=_WORKFLOW)
def put_workflow(wheel: Wheel, name: str, steps: Steps, group: str | None = None) -> Json:
    """Create a workflow, or give it a new version."""
    return wheel.workflows.put(name, steps, group=group).to_json()


@routes.rest("DELETE", "/workflows/{name}", answer={"deleted": str})
def delete_workflow(wheel: Wheel, name: str) -> Json:
    """Delete a workflow. Its runs go on."""
    wheel.workflows.delete(name)
    return {"deleted": name}


@routes.rest("POST", "/workflows/{name}/start", answer=_RUN, status=201)
def start_workflow(
    wheel: Wheel, name: str, kwargs: Json | None = None, key: str | None = None, group: str | None = None
) -> Json:
    """Start a run, unless one has the key. The answer's began tells which."""
    return answer_of(wheel.workflows.start(name, kwargs, key=key, group=group))


@routes.rest("GET", "/workflows/{name}/find", answer=_RUN)
def find_workflow_run(wheel: Wheel, name: str, key: str) -> Json:
    """Get the run of a workflow that has a key. It starts nothing."""
    if (run := wheel.workflows.find(name, key)) is None:
        raise no_run_with_key(name, key)
    return answer_of(run)


@routes.rest("POST", "/workflows/{name}/cancel", answer=_RUN)
def cancel_workflow_run_by_key(wheel: Wheel, name: str, key: str) -> Json:
    """Cancel the run of a workflow that has a key."""
    return answer_of(wheel.workflows.cancel(name, key=key))


@routes.rest("GET", "/workflow-runs", answer=page_of(_RUN))
def list_workflow_runs(
    wheel: Wheel,
    workflow: str | None = None,
    group: str | None = None,
    state: str | None = None,
    since: Instant | None = None,
    until: Instant | None = None,
    after: str | None = None,
    limit: Limit = 100,
) -> Json:
    """List workflow runs, the latest first. state may name several, with commas."""
    where: Json = {"state": state and state.split(","), "group": group, "since": since, "until": until}
    return paged(wheel.workflows.list_runs(workflow, **where, after=after, limit=limit))


@routes.rest("GET", "/workflow-runs/{id}", answer=_RUN)
def get_workflow_run(wheel: Wheel, id: str) -> Json:
    """Get one workflow run."""
    return answer_of(wheel.workflows.get_run(id))


@routes.rest("POST", "/workflow-runs/{id}/signal", answer={"signalled": bool})
def signal_workflow_run(wheel: Wheel, id: str, event: str, data: Any = None) -> Json:
    """Give a workflow run an event. signalled is false if it has had that event already."""
    return {"signalled": wheel.workflows.signal(id, event, data)}


@routes.rest("POST", "/workflow-runs/{id}/cancel", answer=_RUN)
def cancel_workflow_run(wheel: Wheel, id: str) -> Json:
    """Cancel a workflow run."""
    return answer_of(wheel.workflows.cancel(id))


@routes.rest("POST", "/workflow-runs/{id}/resume", answer=_RUN)
def resume_workflow_run(wheel: Wheel, id: str) -> Json:
    """Send failed and cancelled steps again."""
    return answer_of(wheel.workflows.resume(id))


@routes.rest("GET", "/workflow-runs/{id}/steps/{step}/runs", answer=page_of(Run))
def list_step_runs(wheel: Wheel, id: str, step: str, after: str | None = None, limit: Limit = 100) -> Json:
    """List the run of a step, or those of its shards."""
    return paged(wheel.workflows.step_runs(id, step, after=after, limit=limit))


@routes.rest("GET", "/workflow-runs/{id}/steps/{step}/result", answer={"result": Any})
def get_step_result(wheel: Wheel, id: str, step: str) -> Json:
    """Get what a step returned."""
    result = plain_json(wheel.workflows.result(id, step))
    return {"result": TaskField(wheel.workflows.get_run(id).steps[step].task, "result", result)}
