"""A run as users see it."""

from dataclasses import dataclass
from datetime import datetime

from celery_wheel.core.runs import RunState


@dataclass(frozen=True)
class Run:
    """A run as it stood when it was read."""

    id: str
    task_id: str
    task: str
    state: RunState
    due_at: datetime
    schedule: str | None = None
