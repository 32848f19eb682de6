"""Every page and REST route. The handlers take their rules from this table, and the tests walk it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from celery_wheel.flower import pages, rest, workflows


class Route(NamedTuple):
    method: str
    path: str
    function: Callable[..., Any]
    status: int = 200

    @property
    def changes(self) -> bool:
        return self.method != "GET" and self.function is not rest.preview


ROUTES = [
    Route("GET", "/wheel", pages.overview),
    Route("GET", "/wheel/schedules", pages.schedules),
    Route("GET", "/wheel/schedules/{name}", pages.schedule),
    Route("GET", "/wheel/schedules/{name}/edit", pages.editor),
    Route("GET", "/wheel/new-schedule", pages.editor),
    Route("GET", "/wheel/runs", pages.runs),
    Route("GET", "/wheel/runs/{id}", pages.run),
    Route("GET", "/wheel/workflows", workflows.workflows),
    Route("GET", "/wheel/workflows/{name}", workflows.workflow),
    Route("GET", "/wheel/workflow-runs/{id}", workflows.workflow_run),
    Route("GET", "/wheel/cluster", pages.cluster),
    Route("GET", "/api/wheel/openapi.json", rest.get_openapi),
    Route("GET", "/api/wheel/status", rest.get_status),
    Route("GET", "/api/wheel/cluster", rest.get_cluster),
    Route("GET", "/api/wheel/trend", rest.get_trend),
    Route("POST", "/api/wheel/preview", rest.preview),
    Route("GET", "/api/wheel/schedules", rest.list_schedules),
    Route("POST", "/api/wheel/schedules", rest.create_schedule, 201),
    Route("PATCH", "/api/wheel/schedules", rest.put_schedules),
    Route("GET", "/api/wheel/schedules/{name}", rest.get_schedule),
    Route("PUT", "/api/wheel/schedules/{name}", rest.put_schedule),
    Route("DELETE", "/api/wheel/schedules/{name}", rest.delete_schedule),
    Route("POST", "/api/wheel/schedules/{name}/pause", rest.pause_schedule),
    Route("POST", "/api/wheel/schedules/{name}/resume", rest.resume_schedule),
    Route("POST", "/api/wheel/schedules/{name}/trigger", rest.trigger_schedule, 201),
    Route("POST", "/api/wheel/schedules/{name}/backfill", rest.backfill_schedule),
    Route("PUT", "/api/wheel/groups/{group}", rest.sync_group),
    Route("GET", "/api/wheel/runs", rest.list_runs),
    Route("POST", "/api/wheel/runs", rest.delay, 201),
    Route("POST", "/api/wheel/runs/batch", rest.delay_many, 201),
    Route("POST", "/api/wheel/runs/cancel", rest.cancel),
    Route("POST", "/api/wheel/runs/replay", rest.replay_runs),
    Route("POST", "/api/wheel/runs/replay-all", rest.replay_all),
    Route("GET", "/api/wheel/runs/{id}", rest.get_run),
    Route("POST", "/api/wheel/runs/{id}/replay", rest.replay_run),
    Route("GET", "/api/wheel/workflows", workflows.list_workflows),
    Route("GET", "/api/wheel/workflows/{name}", workflows.get_workflow),
    Route("PUT", "/api/wheel/workflows/{name}", workflows.put_workflow),
    Route("DELETE", "/api/wheel/workflows/{name}", workflows.delete_workflow),
    Route("POST", "/api/wheel/workflows/{name}/start", workflows.start_workflow, 201),
    Route("GET", "/api/wheel/workflow-runs", workflows.list_workflow_runs),
    Route("GET", "/api/wheel/workflow-runs/{id}", workflows.get_workflow_run),
    Route("POST", "/api/wheel/workflow-runs/{id}/cancel", workflows.cancel_workflow_run),
    Route("POST", "/api/wheel/workflow-runs/{id}/resume", workflows.resume_workflow_run),
    Route("GET", "/api/wheel/workflow-runs/{id}/steps/{step}/runs", workflows.list_step_runs),
    Route("GET", "/api/wheel/workflow-runs/{id}/steps/{step}/result", workflows.get_step_result),
]
