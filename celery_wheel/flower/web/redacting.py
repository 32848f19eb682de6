"""Marks the values of a record that came from a task, so that Flower's `format_task` can hide them."""

from dataclasses import dataclass
from typing import Any, Literal

from celery_wheel.base.secrets import hide_in_json
from celery_wheel.runs.rules.record import task_of_workflow
from celery_wheel.runs.run import Run
from celery_wheel.schedules.rules.stored import LAST_ERROR
from celery_wheel.schedules.schedule import Schedule
from celery_wheel.workflows.workflow import WorkflowRun


@dataclass(frozen=True)
class TaskField:
    """A value that must pass through `format_task` before it is shown, as this field of a task."""

    task: str
    field: Literal["args", "kwargs", "result", "exception", "traceback"]
    value: object


def error_of(record: Run | WorkflowRun) -> TaskField:
    """Mark a record's error. That of a workflow run repeats the error of a step, so it counts as that task's."""
    if isinstance(record, Run):
        return TaskField(record.task, "exception", record.error)
    text = record.error or ""
    quoted = (step.task for name, step in record.steps.items() if text.startswith(f"Step {name!r} "))
    return TaskField(next(quoted, task_of_workflow(record.workflow)), "exception", record.error)


def note_of(schedule: Schedule) -> TaskField | str | None:
    """Mark a schedule's note if it quotes an error, as that of `pause_after_failures` does."""
    note = schedule.note
    return TaskField(schedule.task, "exception", note) if LAST_ERROR in (note or "") else note


def answer_of(record: Run | WorkflowRun | Schedule, **options: Any) -> dict[str, Any]:
    """Turn a record into a REST answer. `options` are those of its `to_json`."""
    answer: dict[str, Any] = dict(record.to_json(**options))
    if isinstance(record, Schedule):
        return answer | {"note": note_of(record)}
    if isinstance(record, WorkflowRun):
        answer["kwargs"] = TaskField(
            task_of_workflow(record.workflow), "kwargs", hide_in_json(answer["kwargs"])
        )
        for step in answer["steps"].values():
            step["error"] = TaskField(step["task"], "exception", step["error"])
    return answer | {"error": error_of(record)}
