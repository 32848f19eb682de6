"""A run as users see it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from celery_wheel.base.instants import is_held, optional_datetime, to_datetime
from celery_wheel.runs.rules.states import UNFINISHED, RunState


@dataclass(frozen=True)
class Run:
    """A run as it stood when it was read."""

    id: str
    task_id: str
    task: str
    state: RunState
    due_at: datetime
    """When it was first meant to run. Retries and replays do not move it."""
    schedule: str | None = None
    key: str | None = None
    shard: int | None = None
    attempt: int = 0
    """From 0. Each retry and replay is a new one."""
    send_at: datetime | None = None
    """When a waiting run will be sent."""
    queue: str | None = None
    worker: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    error: str | None = None
    workflow_run: str | None = None
    step: str | None = None
    group: str | None = None
    is_held: bool = False
    """Whether its time has come and a hold keeps it back. It then has no `send_at`."""

    @classmethod
    def from_row(cls, row: Any) -> "Run":
        held = row.state == "waiting" and is_held(row.next_check_us)
        return cls(
            *(row.id, row.task_id or row.id, row.task, row.state, to_datetime(row.due_us)),
            schedule=row.schedule,
            key=row.key,
            shard=row.shard,
            attempt=row.attempt,
            send_at=optional_datetime(row.next_check_us if row.state == "waiting" and not held else None),
            queue=row.queue,
            worker=row.worker,
            started_at=optional_datetime(row.started_us),
            finished_at=optional_datetime(row.finished_us),
            error=row.error,
            workflow_run=row.workflow_run,
            step=row.step,
            group=row.group,
            is_held=held,
        )

    @property
    def is_finished(self) -> bool:
        return self.state not in UNFINISHED

    def to_json(self) -> dict[str, Any]:
        return {
            name: value.isoformat() if isinstance(value, datetime) else value
            for name, value in vars(self).items()
        }
