"""The record of a stored run, and what kind of run it is."""

from enum import Enum
from typing import NamedTuple

from celery_wheel.base.ids import run_id
from celery_wheel.runs.rules.states import RunState

# A schedule that starts a workflow, and each of its runs, stores this and the workflow's name as its task.
_WORKFLOW_PREFIX = "workflow:"


def task_of_workflow(workflow: str) -> str:
    """Return what is stored as the task of a schedule that starts this workflow."""
    return _WORKFLOW_PREFIX + workflow


def workflow_of(task: str) -> str | None:
    """Return the workflow that a stored task stands for, or None for an ordinary task."""
    return task.removeprefix(_WORKFLOW_PREFIX) if task.startswith(_WORKFLOW_PREFIX) else None


class RunKind(Enum):
    """Where a run came from."""

    # From `wheel.delay` or a countdown.
    DELAY = "delay"
    # An occurrence of a schedule that sends a task.
    OCCURRENCE = "occurrence"
    # An occurrence that starts a workflow run, which has the same id. It has no message and no worker.
    WORKFLOW = "workflow"
    # A step of a workflow run, or one shard of a step.
    STEP = "step"
    # A message that had no run until a worker received it, such as a member of a scheduled group.
    PART = "part"


class RunRecord(NamedTuple):
    """A row of the runs table, whose columns `store.schema` describes.

    A query leaves the columns that it does not need at their defaults, above all the large ones.
    """

    id: str
    partition: int
    rank: int
    attempt: int
    due_us: int
    schedule: str | None = None
    shard: int | None = None
    task: str = ""
    policy: str = "{}"
    call: str | None = None
    needs_code: bool = False
    message: bytes | None = None

    state: RunState = "waiting"
    next_check_us: int | None = None
    task_id: str | None = None
    key: str | None = None
    pending: bool | None = None
    queue: str | None = None
    is_part: bool | None = None
    group: str | None = None

    start_by_us: int | None = None
    expires_after_us: int | None = None
    exclusive: bool | None = None
    held_by: str | None = None

    retry_message: bytes | None = None
    retry_attempt: int | None = None
    own_retry_attempt: int | None = None
    replayed_attempt: int | None = None
    retried: int = 0
    resends: int = 0
    deaths: int = 0

    worker: str | None = None
    acks_late: bool | None = None
    redelivered: bool | None = None
    stopping_until_us: int | None = None

    created_us: int = 0
    sent_us: int | None = None
    started_us: int | None = None
    finished_us: int | None = None
    error: str | None = None
    trace_id: str | None = None
    trace: str | None = None

    workflow_run: str | None = None
    step: str | None = None
    counted: str | None = None
    result: str | None = None

    @property
    def kind(self) -> RunKind:
        if self.workflow_run is not None:
            return RunKind.STEP
        if self.is_part:
            return RunKind.PART
        if self.schedule is None:
            return RunKind.DELAY
        return RunKind.OCCURRENCE if self.workflow is None else RunKind.WORKFLOW

    @property
    def workflow(self) -> str | None:
        """The workflow that this run starts, if it is of that kind."""
        return workflow_of(self.task)

    @property
    def is_step(self) -> bool:
        return self.kind is RunKind.STEP

    @property
    def ticket(self) -> str:
        """The text that names this attempt in its message. Of the copies that share it, one can claim the run."""
        return f"{self.id}:{self.attempt}"

    def part_id(self, part: str) -> str:
        """Return an id for one of several messages or tasks, the same each time that this attempt is built."""
        return run_id(self.due_us, self.partition, f"{self.ticket}:{part}")
