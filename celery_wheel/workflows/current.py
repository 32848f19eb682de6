"""What a task can learn about the run that it serves."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from celery import current_task

from celery_wheel.base.instants import read_instant
from celery_wheel.context import Context
from celery_wheel.runs.rules.states import DUE_HEADER, SCHEDULE_HEADER, SHARD_HEADER, STEP_HEADER


@dataclass(frozen=True)
class CurrentRun:
    """The run that a task is serving."""

    due_at: datetime
    """When it was meant to run, however late it is and whatever its jitter."""
    schedule: str | None = None
    shard: int = 0
    """The number of its shard, from 0 to `shards - 1`."""
    shards: int = 1
    workflow: str | None = None
    workflow_run: str | None = None
    step: str | None = None

    @cached_property
    def input(self) -> dict[str, Any]:
        """The kwargs with which its workflow run was started. Like `results`, it is read from the store."""
        from celery_wheel.workflows.steps import read_input

        return read_input(Context.of(current_task.app), self.workflow_run) if self.workflow_run else {}

    @cached_property
    def results(self) -> dict[str, Any]:
        """What each step that this one needs has returned."""
        from celery_wheel.workflows.steps import read_flow, read_results

        if self.workflow_run is None or self.step is None:
            return {}
        flow = read_flow(context := Context.of(current_task.app), self.workflow_run)
        return read_results(context, flow.id, flow.shapes(flow.graph[self.step].needs))

    @cached_property
    def failures(self) -> dict[str, str]:
        """Why each step before this one has failed or was cancelled. Only a step with `when` can meet any."""
        from celery_wheel.workflows.steps import read_flow

        if self.workflow_run is None or self.step is None:
            return {}
        return read_flow(Context.of(current_task.app), self.workflow_run).failures(self.step)


def current_run() -> CurrentRun | None:
    """Return the run that the calling task serves, or None if no schedule, delay or workflow sent the task."""
    headers = (current_task.request.headers if current_task else None) or {}
    if DUE_HEADER not in headers:
        return None
    shard, shards = headers.get(SHARD_HEADER) or (0, 1)
    *step, schedule = headers.get(STEP_HEADER) or (headers.get(SCHEDULE_HEADER),)
    return CurrentRun(read_instant(headers[DUE_HEADER]), schedule, shard, shards, *step)
