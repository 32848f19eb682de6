"""What a task can learn about the run that it serves."""

from dataclasses import dataclass
from datetime import datetime

from celery import current_task

from celery_wheel.core.instants import read_instant
from celery_wheel.core.runs import DUE_HEADER, SCHEDULE_HEADER, SHARD_HEADER


@dataclass(frozen=True)
class CurrentRun:
    due_at: datetime
    """When it was meant to run, however late it is and whatever its jitter."""
    schedule: str | None = None
    shard: int = 0
    """From 0 to `shards - 1`."""
    shards: int = 1


def current_run() -> CurrentRun | None:
    """Call it in a task. None if the task was sent in some other way than by a schedule or a delay."""
    headers = (current_task.request.headers if current_task else None) or {}
    if DUE_HEADER not in headers:
        return None
    return CurrentRun(
        read_instant(headers[DUE_HEADER]), headers.get(SCHEDULE_HEADER), *headers.get(SHARD_HEADER, ())
    )
