"""A run and its attempts, as users see them."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from celery import current_app

from celery_wheel.base.instants import is_held, optional_datetime, to_datetime
from celery_wheel.base.records import json_fields, public_fields
from celery_wheel.context import Context
from celery_wheel.runs.rules.attempts import AttemptRecord, AttemptState
from celery_wheel.runs.rules.states import UNFINISHED, RunState

if TYPE_CHECKING:
    from celery_wheel.runs.arguments import Arguments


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
    """The number of its present attempt, from 0. Each retry and replay is a new one."""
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
    def from_row(cls, row: Any, context: Context | None = None) -> "Run":
        """Make a run of a row. Its arguments are read through `context`, or else that of Celery's current app."""
        held = row.state == "waiting" and is_held(row.next_check_us)
        run = cls(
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
        vars(run)["_context"] = context
        return run

    @property
    def args(self) -> list[Any] | None:
        """Its task's positional arguments, with nothing hidden, or None if they cannot be decoded here.

        They may be large, so they are read from the store when they are first used.
        """
        return self._arguments.args

    @property
    def kwargs(self) -> dict[str, Any] | None:
        """Its task's keyword arguments, which are read along with `args`."""
        return self._arguments.kwargs

    @cached_property
    def _arguments(self) -> "Arguments":
        # Defining an app imports this module, and must not wait for SQLAlchemy.
        from celery_wheel.runs.arguments import read_arguments

        return read_arguments(vars(self).get("_context") or Context.of(current_app), self.id)

    @property
    def is_finished(self) -> bool:
        return self.state not in UNFINISHED

    def to_json(self) -> dict[str, Any]:
        return json_fields(self)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the context out of a pickle."""
        return public_fields(self)


@dataclass(frozen=True)
class Attempt:
    """One try at a run."""

    number: int
    """Attempts are numbered from 0, as `Run.attempt` is."""
    state: AttemptState
    """It is one of a run's states, or "retried" if the task asked for a retry itself."""
    worker: str | None
    started_at: datetime | None
    finished_at: datetime | None
    error: str | None
    traceback: str | None
    """A long traceback is shortened in the middle."""
    trace_id: str | None
    """It names the trace of the attempt's message, in OpenTelemetry or Sentry."""

    @classmethod
    def of(cls, one: AttemptRecord) -> "Attempt":
        times = optional_datetime(one.started_us), optional_datetime(one.finished_us)
        return cls(one.number, one.state, one.worker, *times, one.error, one.traceback, one.trace_id)

    def to_json(self) -> dict[str, Any]:
        return json_fields(self)
